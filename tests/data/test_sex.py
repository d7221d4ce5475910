import numpy as np
import pandas as pd
import pytest

from raypipe.data.annotation import Annotation, GeneIndex

MALE = np.arange(80) % 5 < 2
PROBES = [f"cg{i:08}" for i in range(3_000)]


@pytest.fixture
def m_values(matrix):
    levels = np.random.default_rng(1).normal(-2, 2, (len(PROBES), 1))
    return 0.6 * (matrix(PROBES, 80) - 8) + levels


def shift(frame, rows, samples, inside, outside):
    centred = frame.iloc[rows].sub(frame.iloc[rows].mean(axis=1), axis=0)
    frame.iloc[rows] = centred + np.where(samples, inside, outside)


def left_out(read, name):
    assay = read.cohort.assays[name]
    return set(np.array(assay.features)[~assay.discovery])


def test_x_inactivation_is_found_beside_a_larger_methylator_subtype(m_values, ingest):
    shift(m_values, slice(70), MALE, -4, -0.6)
    shift(m_values, slice(100, 600), np.arange(80) < 25, -0.5, -3)

    read = ingest({"methylation": 1 / (1 + 2**-m_values)})

    found = left_out(read, "methylation")
    assert set(PROBES[:70]) <= found
    assert len(found) <= 72  # By chance, a probe may follow any split.
    assert "feature(s) that behave as if on X or Y" in str(read.audit.warnings[0])


@pytest.mark.parametrize(
    ("n", "inside", "outside"), [(400, -0.5, -4), (70, 3, -4), (70, 3, 0), (70, -3, -5)]
)
def test_a_subtype_that_is_wide_or_not_half_methylated_stays(m_values, ingest, n, inside, outside):
    shift(m_values, slice(n), MALE, inside, outside)

    assert not left_out(ingest({"methylation": m_values}), "methylation")


def test_the_sex_that_expression_shows_finds_other_genes_and_probes(m_values, matrix, ingest):
    expression = matrix(["RPS4Y1", "DDX3Y", "KDM5D", "ZFY-AS1", *map("G{}".format, range(90))], 80)
    shift(expression, slice(4), MALE, 9, 2)
    shift(m_values, slice(200), MALE, -2, 0)
    z_scores = m_values.sub(m_values.mean(axis=1), axis=0)
    assays = {"expression": expression, "methylation": z_scores}

    read = ingest(assays)

    assert left_out(read, "expression") == set(expression.index[:4])
    assert left_out(read, "methylation") == set(PROBES[:200])
    assert not left_out(ingest(assays, sex_chromosomes="keep"), "methylation")


def test_known_genes_lead_to_the_rest_of_x_in_copy_number(matrix, ingest):
    on_x = ["DMD", "BTK", "MECP2", "MAGEA4", "FAM120C"]
    frame = (matrix([*on_x, *map("G{}".format, range(60))], 80) - 8) / 10
    shift(frame, slice(5), MALE, -0.8, 0)
    shift(frame, slice(5, 20), np.arange(80) < 40, -0.8, 0)

    assert left_out(ingest({"copy_number": frame}), "copy_number") == set(on_x)


def test_a_probe_table_is_believed(m_values, ingest):
    shift(m_values, slice(70), MALE, -4, -0.6)
    probes = pd.DataFrame({"probe": PROBES, "gene": "", "chr": "7"})

    assert not left_out(
        ingest({"methylation": m_values}, annotation={"probes": probes}), "methylation"
    )


def test_the_table_that_comes_with_published_gene_sets_places_genes(matrix, ingest, monkeypatch):
    hgnc = pd.DataFrame({"symbol": ["BAP1", "MAGEA4"], "chr": ["3p21.1", "Xq28"]})
    monkeypatch.setattr(Annotation, "current_symbols", GeneIndex([hgnc]))

    read = ingest({"copy_number": matrix(["BAP1", "MAGEA4"]) - 8}, gene_sets="pid")

    assert left_out(read, "copy_number") == {"MAGEA4"}
    assert read.cohort.assays["copy_number"].loci["arm"].tolist() == ["3p", "Xq"]
