from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from raypipe.config.study import load_study
from raypipe.data.cohort import Cohort
from raypipe.data.ingest import read_study
from raypipe.data.variables import confounder_kind, technical_columns
from raypipe.evaluation.activity import MARKERS
from raypipe.evaluation.clinical import clinical, confounders, selection
from tests.evaluation.subjects import subject_of
from tests.support.planted import clusters_of, cohort_of, follow_up, planted

CLUSTERS = np.arange(120) % 3 + 1


def found_in(cohort, k):
    return clusters_of(cohort, method="pca", k=k, permutations=0)


def test_a_messy_table_is_sorted_into_variables_and_the_rest():
    rng = np.random.default_rng(0)
    age = rng.normal(55 + 4 * CLUSTERS, 8).round()
    table = {
        "age": np.where(np.arange(120) < 6, np.nan, age),
        "ecog": rng.integers(3, size=120) * 1.0,
        "histology": ["Dr Who's case", *rng.choice(["ductal", "lobular"], 119)],
        "plateID": rng.integers(100, 108, 120) * 1.0,
        "case_uuid": rng.integers(10**6, size=120) * 1.0,
        "notes": [f"seen on visit {i}" for i in range(120)],
        "diagnosed": rng.choice(["2020-01-05", "2021-03-01"], 120),
        "tissue": "lung",
        "empty": np.nan,
        "PFI.time": rng.random(120),
        "t": rng.random(120),
    }
    subject = subject_of(CLUSTERS, table, endpoint_columns=["t"])

    found = clinical(subject, subject, 0)

    tests = found.tables["clinical_tests"].set_index("variable")
    kinds = {"age": "numeric"} | dict.fromkeys(["ecog", "histology", "plateID"], "categorical")
    assert tests["kind"].to_dict() == kinds
    assert list(found.tables["clinical_left_out"]["variable"]) == list(table)[4:]
    assert found.summary["clinical"]["associated"] == ["age"]
    expected = stats.f_oneway(*(age[6:][CLUSTERS[6:] == n] for n in (1, 2, 3)))
    assert tests.loc["age", "p_value"] == pytest.approx(expected.pvalue)
    cells = found.tables["patient_characteristics"].set_index(["variable", "level", "cluster"])
    quartiles = np.quantile(age[6:], [0.5, 0.25, 0.75])
    assert cells.loc[("age", "median (IQR)", 0), "text"] == "{:.0f} ({:.0f}–{:.0f})".format(
        *quartiles
    )
    assert cells.loc[("age", "unknown", 2), "n"] == 2
    n = (table["ecog"][CLUSTERS == 3] == 1).sum()
    assert cells.loc[("ecog", "1", 3), "text"] == f"{n} ({n / 40:.0%})"
    assert "Who" not in cells.to_string()


@pytest.mark.parametrize(
    ("kind", "headers"),
    [
        ("site", ["site", "TISSUE_SOURCE_SITE", "Centre", "sequencing_center", "hospital_id"]),
        ("batch", ["Batch", "rna_batch", "plateID", "batch2", "Sentrix_ID", "scan date"]),
        ("batch", ["RNA_library", "LibraryPrep", "capture kit", "kit", "sequencer", "TMT_plex"]),
        ("batch", ["library_type", "RNA extraction method", "protocol", "array_version"]),
        (None, ["treatment_protocol", "KIT_mutation", "histology_type", "central_necrosis"]),
        ("purity", ["purity", "TumorPurity", "ABSOLUTE.purity", "percent_tumor_nuclei"]),
        ("sex", ["SEX", "gender.demographic", "patient_gender"]),
        (None, ["tumor_site", "metastatic site", "platelet_count", "age", "sexually_active"]),
    ],
)
def test_confounders_are_known_by_their_usual_names(kind, headers):
    assert {confounder_kind(header) for header in headers} == {kind}


def test_a_column_that_describes_the_tumour_is_not_technical_whatever_its_name():
    table = {
        "KIT": np.where(CLUSTERS == 1, "exon 11", "wild type"),
        "site": np.where(CLUSTERS == 2, "Left colon", "Rectum"),
        "kit": np.where(CLUSTERS == 3, "TruSeq", "NEBNext"),
        "purity": np.linspace(0, 1, 120),
    }
    subject = subject_of(CLUSTERS, table)

    assert list(technical_columns(subject.outcomes, subject.cohort.samples)) == ["kit"]


def test_a_plate_shift_and_a_dilution_series_are_flagged_by_name():
    rng = np.random.default_rng(0)
    table = {"plate": rng.integers(2, size=120), "purity": rng.uniform(0.2, 1, 120)}
    table["sex"] = rng.choice(["female", "male"], 120)

    for name in ("plate", "purity"):
        values = rng.normal(size=(120, 80)) + 3 * table[name][:, None] * rng.normal(size=80)
        found = confounders(subject_of(found_in(cohort_of(expression=values), 2), table), 0)

        assert found.summary["confounders"]["flagged"] == [name]
        assert name in str(found.warnings[0])


def test_marker_scores_stand_in_for_a_purity_that_is_not_given():
    values = np.random.default_rng(0).normal(size=(120, 30))
    values[:, :8] += 2 * (CLUSTERS == 1)[:, None]
    cohort = cohort_of(expression=values)
    cohort.assays["expression"].genes.loc[:15, "gene"] = (
        MARKERS["stromal"][:8] + MARKERS["immune"][:8]
    )

    inferred = confounders(subject_of(CLUSTERS, cohort=cohort), 0)
    given = confounders(subject_of(CLUSTERS, {"purity": np.linspace(0, 1, 120)}, cohort=cohort), 0)

    tested = ["immune score", "stromal score"]
    assert inferred.summary["confounders"] == {"tested": tested, "flagged": ["stromal score"]}
    assert "model-compiled" in str(inferred.warnings[0])
    assert given.summary["confounders"]["tested"] == ["purity"]


def test_the_site_in_a_barcode_and_the_studys_batch_count_once_each():
    samples = [f"TCGA-A{n}-{i:04}" for i, n in enumerate(CLUSTERS)]
    subject = subject_of(CLUSTERS, {"day": CLUSTERS % 2}, cohort=Cohort(samples, {}), batch="day")
    with_column = subject_of(CLUSTERS, {"site": CLUSTERS + 20}, cohort=subject.cohort)

    flagged = confounders(subject, 0).summary["confounders"]["flagged"]

    assert set(flagged) == {"day", "TCGA tissue source site"}
    assert confounders(with_column, 0).summary["confounders"]["tested"] == ["site"]


def test_clean_cohorts_are_rarely_warned_of():
    rng, warned = np.random.default_rng(0), []
    for _ in range(200):
        table = {name: rng.integers(n, size=120) for name, n in (("sex", 2), ("site", 9))}
        subject = subject_of(CLUSTERS, table | {"purity": rng.random(120)})
        warned.append(bool(confounders(subject, 0).warnings))

    assert np.mean(warned) <= 0.03


def test_no_cluster_follows_an_assay_missing_at_random_and_one_that_did_would_be_named():
    rng = np.random.default_rng(0)
    first, second = (planted(rng, CLUSTERS - 1, 100, 0.5) for _ in range(2))
    second[rng.random(120) < 0.3] = np.nan
    cohort = cohort_of(expression=first, protein=second + 10)

    found = confounders(subject_of(found_in(cohort, 3), cohort=cohort), 0)
    following = confounders(subject_of(1 + cohort.assays["protein"].measured, cohort=cohort), 0)

    assert found.summary["confounders"] == {"tested": ["missingness of protein"], "flagged": []}
    assert "missingness of protein" in str(following.warnings[0])


def test_complete_cases_that_are_a_selected_group_are_pointed_out():
    rng = np.random.default_rng(0)
    lacking = rng.random(120) < 0.3
    table = {"age": np.where(lacking, np.nan, rng.normal(60, 10, 120))}
    cohort = cohort_of(expression=np.ones((120, 1)))

    def warnings(effect):
        endpoints = {"OS": follow_up(rng, effect * lacking)}
        subject = subject_of(CLUSTERS, table, endpoints, cohort=cohort, covariates=["age"])
        return selection(subject, 0).warnings

    assert "differ from the others in OS" in str(warnings(2.0)[0])
    assert not warnings(0.0)


def test_repeats_normals_and_sex_genes_reach_neither_clusters_nor_folds():
    rng, patients = np.random.default_rng(0), [f"TCGA-AA-{i:04}" for i in range(40)]
    genes = [f"G{i}" for i in range(50)]
    clean = pd.DataFrame(rng.normal(8, 1, (50, 40)), genes, [f"{p}-01A" for p in patients])
    repeats = clean.iloc[:, :15].rename(columns=lambda name: name[:-1] + "B")
    normals = (clean.iloc[:, 20:] + 3).rename(columns=lambda name: name[:-3] + "11A")
    dirty = pd.concat([clean, repeats, normals], axis=1)
    for gene in ("XIST", "RPS4Y1", "DDX3Y", "KDM5D"):
        dirty.loc[gene] = 2.0 + 12 * (np.arange(75) % 2)

    plain, planted_in = (
        read_study(load_study({"assays": {"expression": frame}}), needs_pathways=False).cohort
        for frame in (clean, dirty)
    )

    assay = planted_in.assays["expression"]
    assert planted_in.samples == patients
    np.testing.assert_array_equal(assay.values[:, assay.discovery], plain.values["expression"])
    np.testing.assert_array_equal(found_in(planted_in, 2), found_in(plain, 2))


def test_clusters_trained_on_outcomes_are_tested_out_of_fold_only():
    rng = np.random.default_rng(0)
    subject = subject_of(CLUSTERS, {"label": CLUSTERS, "grade": CLUSTERS}, labels=["label"])
    known = subject.outcomes.clinical.where(pd.Series(np.arange(120) >= 48), axis=0)
    outcomes = replace(subject.outcomes, clinical=known)
    unseen = replace(subject, outcomes=outcomes, clusters=rng.permutation(CLUSTERS))

    found = clinical(subject, unseen, 0)

    assert found.summary["clinical"] == {"tested": 2, "associated": [], "out_of_fold": True}
    assert found.tables["clinical_tests"]["n"].eq(72).all()
    assert set(found.tables["patient_characteristics"]["variable"]) == {"grade"}
