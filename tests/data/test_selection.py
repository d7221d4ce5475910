import numpy as np
import pandas as pd
import pytest

from raypipe.data.samples import SampleIndex
from raypipe.data.variables import TCGA_SITE
from raypipe.errors import InputError

SAMPLES = [f"P{i:02}" for i in range(12)]
PEOPLE = [f"MRN{i}" for i in range(6)] * 2


@pytest.fixture
def read(matrix, ingest):
    def cohort(columns, names=SAMPLES, **study):
        clinical = pd.DataFrame({"sample": SAMPLES, **columns})
        return ingest(matrix(samples=names), clinical=clinical, **study)

    return cohort


@pytest.mark.parametrize(
    ("header", "tumour", "normal"),
    [
        ("samples.sample_type", "Primary Tumor", "Blood Derived Normal"),
        ("Tissue Type", "LUAD", "normal"),
        ("tissue:ch1", "colon adenocarcinoma", "adjacent non-tumor tissue"),
        ("characteristics_ch1", "tissue: tumor", "tissue: normal"),
        ("shortLetterCode", "TP", "NT"),
        ("Tumor/Normal", "T", "NAT"),
        ("Gewebe", "Tumor", "Normalgewebe"),
        ("Condition", "cancer", "healthy"),
        ("sample_type_id", 1, 11),
        ("Material", "Primary Tumor", "Solid Tissue Normal"),
        ("is_tumor", True, False),
        ("tissue", "LUAD", "normal"),
        ("Type", "HCC", "Normal"),
        ("sample class", "Tumor", "Benign adjacent"),
        ("diagnosis", "carcinoma", "non-tumour"),
    ],
)
def test_normal_tissue_is_left_out_however_a_column_marks_it(read, header, tumour, normal):
    columns = {header: [tumour] * 9 + [normal] * 3}

    assert read(columns).cohort.samples == SAMPLES[:9]
    assert read(columns, samples={"normal": "keep"}).cohort.samples == SAMPLES


@pytest.mark.parametrize(
    ("header", "values", "study"),
    [
        ("PAM50", ["LumA", "Normal"], {}),
        ("class", ["Basal", "Normal"], {}),
        ("karyotype_group", ["complex", "normal"], {}),
        ("histology", ["carcinoma", "Normal-like"], {}),
        ("matched_normal_sample_type", ["Blood Derived Normal", "Solid Tissue Normal"], {}),
        ("lymph_node_pathology", ["carcinoma", "normal"], {}),
        ("cytology", ["malignant", "normal"], {}),
        ("group", ["treated", "control"], {}),
        ("cause", ["Cancer", "Non-cancer"], {}),
        ("disease_specific_death", ["Cancer", "Non-cancer"], {}),
        ("TIL location", ["intratumoral", "peritumoral"], {}),
        ("surrounding_liver_tissue", ["cirrhosis", "normal tissue"], {}),
        ("sample_type", ["EWS", "NB"], {}),
        ("sample_type", ["Tumor only", "Tumor-Normal"], {}),
        ("sample_class", ["LumA", "Normal"], {}),
        ("specimen_status", ["Y", "N"], {}),
        ("sample_type", ["Tumor", "Normal"], {"labels": ["sample_type"]}),
    ],
)
def test_other_uses_of_the_word_normal_drop_nobody(read, header, values, study):
    assert read({header: values * 6}, **study).cohort.samples == SAMPLES


@pytest.mark.parametrize(
    ("tumour", "normal"),
    [("P{}_T", "P{}_N"), ("C3L-{}", "C3L-{}.N"), ("Tumor{}", "Normal{}"), ("{}T", "{}N")],
)
def test_the_normal_half_of_named_pairs_is_left_out(matrix, ingest, tumour, normal):
    tumours = [tumour.format(i) for i in range(8)]

    read = ingest(matrix(samples=tumours + [normal.format(i) for i in range(4)]))

    assert read.cohort.samples == tumours
    assert normal.format(0) in str(read.audit.warnings[0])


def test_a_series_named_n_is_dropped_only_where_the_study_says_that_it_is_normal(matrix, ingest):
    tumours, others = [f"T{i}" for i in range(6)], [f"N{i}" for i in range(4)]
    table, centres = matrix(samples=tumours + others), [f"{c}{i}" for c in "BKNT" for i in range(3)]
    paired = pd.DataFrame({"sample": table.columns, "patient": table.columns.str[1:] + "p"})

    with pytest.raises(InputError, match=r"N0, N1, N2, N3 may be normal.*`samples\.normal: keep`"):
        ingest(table)
    assert ingest(table, samples={"normal": "keep"}).cohort.samples == others + tumours
    assert ingest(table, samples={"skip": others}).cohort.samples == tumours
    assert ingest(table, clinical=paired).cohort.samples == tumours
    assert ingest(matrix(samples=centres)).cohort.samples == centres


def test_kinds_of_donor_merge_nobody(matrix, ingest, read):
    kinds = ["sibling", "MUD 10/10", "MMUD 9/10", "haplo", "cord", "autologous"]
    table = matrix(samples=24)

    found = ingest(table, clinical=pd.DataFrame({"sample": table.columns, "donor": kinds * 4}))

    assert len(found.cohort.samples) == 24
    assert set(found.outcomes.clinical["donor"]) == set(kinds)
    for unclear in (kinds * 2, [1, 2, 3, 4] * 3):
        with pytest.raises(
            InputError, match=r"'donor' may name patients.*`samples\.patient: none`"
        ):
            read({"donor": unclear})
    assert len(read({"donor": kinds * 2}, samples={"patient": "donor"}).cohort.samples) == 6


def test_the_sites_in_tcga_barcodes_can_be_the_batch(matrix, ingest, table_of):
    sites = np.array(["AA"] * 8 + ["BB"] * 6 + ["CC"] * 3 + ["DD"])
    table = matrix(samples=[f"TCGA-{site}-{i:04}" for i, site in enumerate(sites)])

    study = {"clinical": pd.DataFrame({"age": 60}, table.columns), "batch": TCGA_SITE}

    read = ingest(table + 3 * (sites == "BB"), **study)

    batches = read.outcomes.clinical[read.outcomes.batch]
    assert batches.value_counts().to_dict() == {"AA": 8, "BB": 6, "(rare values)": 4}
    assert table_of(read).T.groupby(batches).mean().std().max() < 1e-4


def test_an_assay_is_missing_where_its_batch_is_too_small_to_correct(matrix, ingest):
    clinical = pd.DataFrame({"sample": SAMPLES, "plate": [*"aaaabbbbcccc"]})
    protein, study = matrix(samples=SAMPLES[:10], seed=1), {"clinical": clinical, "batch": "plate"}

    read = ingest({"expression": matrix(), "protein": protein}, **study)

    assert read.cohort.assays["protein"].measured.tolist() == [True] * 8 + [False] * 4
    assert "protein is taken as missing for P08, P09" in str(read.audit.warnings[0])
    with pytest.raises(InputError, match="nothing of P08, P09, P10, P11 can be corrected"):
        ingest({"expression": matrix().drop(columns=["P08", "P09"]), "protein": protein}, **study)


def test_target_barcodes_of_any_length(matrix, ingest):
    names = ["TARGET-15-SJMPAL043508-04B-01R", "TARGET.20.PANLXK.09A", "TARGET-00-RO02327-14A-01R"]

    read = ingest(matrix(samples=[*names, "TARGET-00-BM3897"]))

    assert read.cohort.samples == ["TARGET-15-SJMPAL043508", "TARGET-20-PANLXK"]


def test_a_barcode_overrules_the_clinical_row_of_another_sample(matrix, ingest):
    patients = ["TCGA-AA-0001", "TCGA-AA-0002"]
    clinical = pd.DataFrame({"patient": patients, "sample_type": ["Solid Tissue Normal", "Tumor"]})

    read = ingest(matrix(samples=[f"{p}-01A" for p in patients]), clinical=clinical)

    assert read.cohort.samples == patients


@pytest.mark.parametrize(
    "header",
    ["PATIENT_ID", "Subject", "case_submitter_id", "donor", "Patienten-Nr.", "ID paciente"],
)
def test_a_patient_counts_once_by_their_primary_tumour(read, header):
    columns = {header: PEOPLE, "Sample type": ["Metastasis"] * 2 + ["Primary"] * 10}

    found = read(columns)

    assert found.cohort.samples == SAMPLES[2:8]
    assert header not in found.outcomes.clinical
    assert SampleIndex(pd.Index(SAMPLES[2:8]), found.audit.spellings).locate(["MRN0"]) == [4]
    assert read(columns, samples={"patient": "none"}).cohort.samples == SAMPLES


@pytest.mark.parametrize(
    "columns",
    [
        {"case": [0, 1] * 6},
        {"pT": [1, 2, 3, 4] * 3},
        {"patient_id": ["NA"] * 12},
        {"case_id": [0, 1] * 6},
        {"patient_id": [*SAMPLES[:8], *"----"]},
    ],
)
def test_a_column_that_names_no_patients_merges_nobody(read, columns):
    assert read(columns).cohort.samples == SAMPLES


def test_numbers_that_several_people_share_are_refused(read):
    with pytest.raises(InputError, match=r"'patient'.*both sexes.*`samples\.patient`"):
        read({"patient": PEOPLE, "sex": ["F"] * 6 + ["M"] * 6})
    with pytest.raises(InputError, match=r"'patient'.*differ in 'e'.*`samples\.patient`"):
        read(
            {"patient": PEOPLE, "t": 5, "e": [0] * 6 + [1] * 6},
            endpoints={"OS": {"time": "t", "event": "e"}},
        )


def test_a_table_of_patients_joins_in_either_order_and_under_another_header(matrix, ingest):
    patients = pd.DataFrame({"Patient ID": PEOPLE[:6], "age": range(6)})
    samples = pd.DataFrame({"sample": SAMPLES, "subject": PEOPLE})

    read = ingest(matrix(), clinical=[patients, samples])

    assert read.outcomes.clinical["age"].tolist() == list(range(6))


@pytest.mark.parametrize("setting", [{}, {"patient": "donor"}])
@pytest.mark.parametrize(
    ("name", "names"),
    [
        ("MRN0", SAMPLES),
        ("mrn0", SAMPLES),
        ("P00", SAMPLES),
        ("P06", SAMPLES),
        ("P00", SAMPLES[1:]),
    ],
)
def test_any_name_of_a_patient_withdraws_all_their_samples(read, setting, name, names):
    found = read({"donor": PEOPLE}, names, samples={"exclude": [name], **setting})

    assert found.cohort.samples == SAMPLES[1:6]
    kept = found.audit.withheld(lambda field, text: field == "samples" and text in SAMPLES[1:6])
    assert not any(gone in str(kept.to_parts()) for gone in ("MRN0", "mrn0", "P00", "P06"))


def test_a_patients_id_may_vary_in_letter_case(read):
    columns = {"donor": [*PEOPLE[:6], *map(str.lower, PEOPLE[6:])]}

    assert read(columns, samples={"exclude": ["mrn0"]}).cohort.samples == SAMPLES[1:6]
    assert (
        read({"donor": None}, samples={"patient": "donor", "exclude": ["P00"]}).cohort.samples
        == SAMPLES[1:]
    )


def test_a_skipped_sample_makes_way_for_the_patients_next(read):
    assert read({"donor": PEOPLE}, samples={"skip": ["P00"]}).cohort.samples == SAMPLES[1:7]


def test_a_name_that_is_a_sample_and_another_patient_is_refused(read):
    with pytest.raises(InputError, match=r"'P01' in `samples\.exclude` is both a sample and"):
        read({"donor": np.roll(SAMPLES, 1)}, samples={"exclude": ["P01"]})


def test_assays_are_joined_only_for_one_tumour(matrix, ingest, table_of):
    expression = matrix(samples=["TCGA-AA-0001-06A", "TCGA-AA-0002-01A", "TCGA-AA-0002-06A"])
    protein = matrix(samples=["TCGA-AA-0001-01A", "TCGA-AA-0002-06A"], seed=1)
    assays = {"expression": expression, "protein": protein}

    read, joined = ingest(assays), ingest(assays, samples={"tumours": "any"})

    assert read.cohort.assays["expression"].measured.tolist() == [False, True]
    np.testing.assert_allclose(table_of(read).iloc[:, 1], expression.iloc[:, 2], rtol=1e-6)
    assert "TCGA-AA-0001" in str(read.audit.warnings[0])
    assert joined.cohort.assays["expression"].measured.all()


def test_no_value_or_name_survives_withholding(matrix, ingest, write):
    table = matrix(samples=[f"secret{i}" for i in range(12)])
    table = table.assign(secret_text="secret", **{"secret0 Detection Pval": 0.01})
    clinical = pd.DataFrame({"sample": [f"secret{i}" for i in range(1, 14)], "tissue": "tumour"})
    clinical["record"] = clinical["subject"] = clinical["sample"] + "r"
    choice = {
        "where": {"record": [*clinical["record"][1:], "secret?"]},
        "exclude": ["secret3", "secret!"],
    }

    audit = ingest(table, clinical=clinical, samples=choice).audit

    assert "secret" in str(audit.to_parts())
    withheld = audit.withheld(lambda field, text: False)
    assert "secret" not in str(withheld.to_parts()) + "".join(withheld.lines())
