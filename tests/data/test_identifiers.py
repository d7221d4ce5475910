import numpy as np
import pandas as pd
import pytest

from raypipe.data.annotation import GeneIndex, mirna_keys
from raypipe.errors import InputError

GENES = pd.DataFrame(
    [
        ("TP53", "ENSG00000141510", "7157", "17", ""),
        ("RBFOX1", "ENSG00000078328", "54715", "16", "A2BP1|FOX1"),
        ("EGFR", "ENSG00000146648", "1956", "7", "ERBB"),
        ("AR", "ENSG00000169083", "367", "X", "TP53"),
    ],
    columns=["symbol", "ensembl", "entrez", "chr", "previous"],
)


@pytest.mark.parametrize(
    ("typed", "symbol"),
    {
        "tp53": "TP53",
        "ENSG00000141510.18": "TP53",
        "7157": "TP53",
        "7157.0": "TP53",
        "TP53|7157": "TP53",
        "?|7157": "TP53",
        "P53|7157": "TP53",
        "ENSG00000000001.2|NEW1": "NEW1",
        "7157|TP53": "TP53",
        "TP53_7157": "TP53",
        "TP53_12": "TP53_12",
        "A2BP1": "RBFOX1",
        "2-Sep": "SEPTIN2",
        "Sep-02": "SEPTIN2",
        "2024-09-02 00:00:00": "SEPTIN2",
        "SEPT2": "SEPTIN2",
        "5-Mar": "MARCHF5",
        "c17ORF70": "C17orf70",
        "HLA.A": "HLA-A",
        "1000_at": "1000_at",
    }.items(),
)
def test_genes_get_one_spelling(typed, symbol):
    assert GeneIndex([GENES]).resolve([typed]).tolist() == [symbol]


@pytest.mark.parametrize("tables", [[], [GENES]])
def test_a_symbol_joined_to_its_id_is_that_gene(tables):
    names = "TP53 (7157),TP53(7157),TP53..7157.,TP53 (Unknown),TP53 [ID],TP53_ID,TP53.ID.4,ID_TP53"
    names += ",ID.18_TP53,ID.4.TP53,ID:TP53,ID TP53,ID (TP53),ID.4_PAR_Y_TP53"

    genes = GeneIndex(tables).resolve(names.replace("ID", "ENSG00000141510").split(","))

    assert genes.tolist() == ["TP53"] * 14
    assert GeneIndex(tables).resolve(["ENSG00000000007.4_PAR_Y"]).tolist() == ["ENSG00000000007"]


def test_antibodies_stay_apart_and_reach_their_genes(matrix, ingest):
    genes = {
        "AKT1": "AKT1",
        "AKT1|Akt_pS473": "AKT1",
        "AKT1 AKT2|Akt_pT308": "AKT1 AKT2",
        "HER2_pY1248-R-C": "ERBB2",
        "E-CADHERIN": "CDH1",
        "EGFR_pY1068": "EGFR",
        "MYSTERY": "MYSTERY",
    }
    table = pd.DataFrame({"symbol": ["AKT1", "AKT2", "ERBB2", "CDH1", "EGFR"]})

    read = ingest(
        {"protein": matrix(list(genes))}, gene_sets={"set": ["AKT1"]}, annotation={"genes": table}
    )

    assay = read.cohort.assays["protein"]
    found = assay.genes.groupby("feature")["gene"].agg(" ".join)
    assert dict(zip(assay.features, found, strict=True)) == genes
    assert any("6 map to a known gene and 3 lie in a" in line for line in read.audit.lines())


def test_refuted_and_foreign_targets_are_not_targets(matrix, ingest):
    targets = pd.DataFrame(
        [
            ("hsa-miR-21-5p", "PTEN", "Functional MTI"),
            ("hsa-miR-21-5p", "MYC", "Functional MTI (Weak)"),
            ("hsa-miR-21-5p", "APC", "Non-Functional MTI (Weak)"),
            ("mmu-miR-21-5p", "Egfr", "Functional MTI"),
        ],
        columns=["miRNA", "Target Gene", "Support Type"],
    )

    read = ingest({"mirna": matrix(["hsa-mir-21"])}, annotation={"mirna_targets": targets})

    assert read.cohort.assays["mirna"].genes["gene"].tolist() == ["MYC", "PTEN"]


def test_a_feature_keeps_its_other_names_and_its_repeats_are_named(matrix, ingest):
    read = ingest(matrix(["7157", "TP53 (7157)", "MYC"]), annotation={"genes": GENES})

    aliases = read.cohort.assays["expression"].aliases
    assert aliases == dict.fromkeys(["7157", "ENSG00000141510", "TP53 (7157)"], "TP53")
    assert any("were averaged in: TP53." in line for line in read.audit.lines())


def test_a_second_table_supplies_the_symbols_of_its_time():
    old = pd.DataFrame({"symbol": ["HER1"], "ensembl": ["ENSG00000146648"]})

    assert GeneIndex([GENES, old]).resolve(["HER1"]).tolist() == ["EGFR"]


def test_mirnas_match_with_or_without_species_and_arm():
    names = ["hsa-miR-125b-5p", "hsa-mir-125b-1", "MIR125B1", "hsa.miR.125b", "miR-125b*"]

    assert set(mirna_keys(pd.Series(names))) == {"mir-125b"}
    assert set(mirna_keys(pd.Series(["hsa-let-7a-2", "MIRLET7A2", "let-7a"]))) == {"let-7a"}


def test_symbols_in_the_data_meet_ensembl_in_the_gene_sets(matrix, ingest):
    read = ingest(
        matrix(["EGFR", "A2BP1", "TP53", "AR", "OTHER"]),
        gene_sets={"set": GENES["ensembl"].tolist()},
        annotation={"genes": GENES},
        pathways=True,
    )

    features = np.array(read.cohort.assays["expression"].features)
    assert features[read.cohort.pathways["set"]["expression"]].tolist() == [
        "EGFR",
        "RBFOX1",
        "TP53",
    ]


def test_repeated_symbols_are_averaged_and_ambiguous_dates_left_out(matrix, ingest, table_of):
    frame = matrix(["TP53", "1-Mar", "MYC", "tp53", "1-Mar"])
    frame.iloc[0, 0] = np.nan

    read = table_of(ingest(frame))

    assert list(read.index) == ["MYC", "TP53"]
    np.testing.assert_allclose(read.loc["TP53"], frame.iloc[[0, 3]].mean(), rtol=1e-6)


def test_barcodes_give_one_primary_tumour_per_patient(matrix, ingest, table_of):
    barcodes = ["TCGA.AA.0001.06A", "TCGA.AA.0001.01B.11R", "TCGA.AA.0001.11A", "TCGA.AA.0002.10"]
    expression = matrix(samples=[*barcodes, "TCGA.AA.0003.06A.11R.A084.07", "TCGA.AA.0001.01A"])
    protein = matrix(samples=["tcga-aa-0003", "TCGA-AA-0001-01"])

    read = ingest({"expression": expression, "protein": protein})

    assert read.cohort.samples == ["TCGA-AA-0001", "TCGA-AA-0003"]
    np.testing.assert_allclose(table_of(read), expression.iloc[:, [5, 4]], rtol=1e-6)
    assert sorted(row["sample"] for row in read.audit.dropped) == sorted(barcodes)


def test_names_come_back_as_typed_and_match_their_mangled_forms(matrix, ingest, table_of):
    names = ["007", "NA", "Zoë-1", "a b"]
    mangled = matrix(samples=["X007", "NA", "Zoe\u0308.1", "a.b"], seed=1)

    read = ingest({"expression": mangled, "protein": matrix(samples=names)})

    assert read.cohort.samples == names
    np.testing.assert_allclose(table_of(read), mangled, rtol=1e-6)


def test_names_that_one_file_tells_apart_stay_apart(matrix, ingest):
    names = ["007", "7", "A-1", "A.1", "a-1"]

    read = ingest({"expression": matrix(samples=names), "protein": matrix(samples=names[1:])})

    assert read.cohort.samples == names
    assert read.cohort.assays["protein"].measured.tolist() == [False, True, True, True, True]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("features", "samples", "study"),
    [
        (["TP53", "ABC", "XYZ"], ["a", "b"], {}),
        (["cg00000001", "cg00000002"], ["a", "b", "c"], {}),
        (["u", "v"], ["TCGA-AA-0001", "TCGA-AA-0002"], {}),
        (["AAA", "BBB"], ["a", "b"], {"gene_sets": {"set": ["AAA"]}}),
        (["u", "v"], ["a", "b"], {"clinical": pd.DataFrame({"id": ["a", "b"], "age": [1, 2]})}),
    ],
)
def test_orientation_follows_the_identifiers(matrix, ingest, transposed, features, samples, study):
    frame = matrix(features, samples).rename_axis(None)

    assert ingest(frame.T if transposed else frame, **study).cohort.samples == samples


def test_samples_that_look_like_genes_do_not_turn_a_matrix(matrix, ingest):
    frame = matrix(["u", "v", "w"], ["1956", "7157"]).rename_axis("metabolite")

    assert ingest(frame, annotation={"genes": GENES}).cohort.samples == ["1956", "7157"]


def test_an_ambiguous_orientation_is_an_error_until_it_is_set(matrix, ingest):
    frame = matrix(["u", "v", "w"], ["a", "b"]).rename_axis(None)

    with pytest.raises(InputError, match=r"ambiguous.*`assays\.expression\.orientation`"):
        ingest(frame)
    stated = {"path": frame, "orientation": "samples_in_rows"}
    assert ingest({"expression": stated}).cohort.samples == ["u", "v", "w"]
