import numpy as np
import pandas as pd
import pytest

from raypipe.errors import InputError
from raypipe.storage.artifacts import fingerprint

SAMPLES = [f"P{i:02}" for i in range(12)]


def table(labels, samples=SAMPLES, header="cluster"):
    return pd.DataFrame({"sample": samples, header: labels})


@pytest.mark.parametrize(
    ("labels", "numbers", "names"),
    [
        ([2, 5, 1], [2, 5, 1], {}),
        ([2.0, 1.0, 1.0], [2, 1, 1], {}),
        ([1, 0, 2], [2, 1, 3], {1: "0", 2: "1", 3: "2"}),
        (["C10", "C2", "Basal"], [3, 2, 1], {1: "Basal", 2: "C2", 3: "C10"}),
    ],
)
def test_own_numbers_are_kept_and_other_labels_become_names(ingest, matrix, labels, numbers, names):
    read = ingest(matrix(), clusters=table(labels * 4).sample(frac=1, random_state=0))

    assert read.partition.clusters.tolist() == numbers * 4
    assert read.names == names


def test_a_series_a_results_table_and_a_lone_column_are_all_partitions(ingest, matrix, write):
    labels = [1, 2] * 6
    results = table(labels).assign(confidence=0.5).to_csv(sep="\t", index=False)
    sources = [pd.Series(labels, SAMPLES), write("c.tsv", results), table(labels, header="pam50")]

    for source in sources:
        assert ingest(matrix(), clusters=source).partition.clusters.tolist() == labels


def test_neither_clusters_nor_signatures_change_the_cohort(ingest, matrix):
    plain = ingest(matrix())
    read = ingest(matrix(), clusters=table([1, 2] * 6), signatures={"s": ["GENE001"]})

    assert (plain.partition, plain.signatures) == (None, None)
    assert fingerprint(read.cohort.to_parts()) == fingerprint(plain.cohort.to_parts())


def test_omitted_samples_are_left_out_and_strangers_ignored_both_by_name(ingest, matrix):
    given = table(["a", "b"] * 5 + [None, "c"], [*SAMPLES[:11], "Q7"])

    read = ingest(matrix(), clusters=given)

    assert read.cohort.samples == SAMPLES[:10]
    assert read.names == {1: "a", 2: "b"}
    assert [row["sample"] for row in read.audit.dropped] == ["P10", "P11"]
    assert all(
        any(name in str(text) for text in read.audit.warnings) for name in ("P10, P11", "Q7")
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (table([1] * 12), "1 cluster"),
        (table(np.linspace(0, 1, 12)), "12 cluster"),
        (table([np.nan] * 12), "0 cluster"),
        (table([1, 2] * 6, [f"Q{i}" for i in range(12)]), "no column holds the samples"),
        (table([1, 2] * 6, header="k2").assign(k3=1), "no column is named 'cluster'"),
        (pd.concat([table([1, 2] * 6), table([2], ["P00"])]), "'P00' has several rows"),
        (pd.DataFrame({"P00": SAMPLES[1:], "a": ["a", "b"] * 5 + ["a"]}), "with a header"),
    ],
)
def test_what_is_no_partition_is_refused(ingest, matrix, given, message):
    with pytest.raises(InputError, match=message):
        ingest(matrix(), clusters=given)


def test_signatures_are_spelt_as_the_assays_spell_genes(ingest, matrix, write):
    genes = matrix(["SEPTIN2", "CD8A", *(f"G{i}" for i in range(20))])
    gmt = write("s.gmt", "immune\tx\tcd8a\tSEPT2\tGZMB\nabsent\tx\tNOPE\n")

    for source in (gmt, {"immune": ["cd8a", "SEPT2", "GZMB"], "absent": "NOPE"}):
        read = ingest(genes, signatures=source)

        assert read.signatures.sets == {"immune": ["CD8A", "GZMB", "SEPTIN2"]}
        assert any("absent" in str(warning) for warning in read.audit.warnings)


@pytest.mark.parametrize("signatures", [{"s": ["925"]}, {"s": []}])
def test_signatures_without_a_measured_gene_are_refused(ingest, matrix, signatures):
    with pytest.raises(InputError, match="`signatures`"):
        ingest(matrix(), signatures=signatures)
