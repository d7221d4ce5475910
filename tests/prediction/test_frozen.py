import numpy as np
import pandas as pd
import pytest

from raypipe.config.study import load_study
from raypipe.data.ingest import read_study
from raypipe.errors import InputError
from raypipe.prediction.query import FrozenAssay, read_query_samples
from raypipe.storage.encoding import decode_values, encode_values
from raypipe.storage.records import from_parts, to_parts


def logs(n_features, *, level=8.0, axis=0.0, seed=0):
    rng = np.random.default_rng(seed)
    values = rng.normal(level, 2, (n_features, 1)) + rng.normal(0, 0.7, (n_features, 40))
    values += axis * rng.normal(size=(n_features, 1)) * rng.normal(size=40)
    names = [f"GENE{i:04}" for i in range(n_features)], [f"P{i:02}" for i in range(40)]
    return pd.DataFrame(values, *names)


def counts(n_features, **options):
    depths = np.random.default_rng(1).uniform(0.5, 2, 40)
    return (2 ** logs(n_features, **options) * depths).round()


def fitted(kind, frame, **study):
    cohort = read_study(load_study({"assays": {kind: frame}, **study}), needs_pathways=False).cohort
    parts = decode_values(encode_values(to_parts(FrozenAssay.of(cohort.assays[kind]))))
    return cohort.assays[kind], {kind: from_parts(FrozenAssay, parts)}


def converted(frozen, frame, **study):
    (kind,) = frozen
    return read_query_samples(load_study({"assays": {kind: frame}, **study}), frozen).assays[kind]


def with_gaps(frame):
    return frame.mask(np.random.default_rng(2).random(frame.shape) < 0.1)


M_VALUES = logs(200, level=0)
BETA = 1 / (1 + 2**-M_VALUES)
ASSAYS = {
    "quantiles": ("expression", counts(600), {}),
    "quantiles with gaps": ("expression", with_gaps(logs(600)), {}),
    "cut to the most variable": ("expression", counts(900), {"max_features": 500}),
    "centred": ("expression", counts(600, axis=1.5), {}),
    "depth alone": ("mirna", counts(150), {}),
    "z-scores": ("protein", logs(60).sub(logs(60).mean(axis=1), axis=0), {}),
    "beta": ("methylation", with_gaps(BETA), {}),
    "mutations": ("mutations", (logs(50) > 10).astype(int), {}),
}


@pytest.mark.parametrize("name", ASSAYS)
def test_a_fitted_sample_gets_its_values_back_alone_and_in_either_orientation(name):
    kind, frame, study = ASSAYS[name]
    assay, frozen = fitted(kind, frame, **study)

    together = converted(frozen, frame)

    np.testing.assert_array_equal(together.values, assay.values)
    assert not together.off_scale.any()
    for one in (frame[["P07"]], frame[["P07"]].T, frame[["P07"]].dropna()):
        if name != "quantiles with gaps" or len(one) == len(frame):
            np.testing.assert_array_equal(converted(frozen, one).values[0], assay.values[7])


@pytest.mark.parametrize(
    "name", ["quantiles", "cut to the most variable", "centred", "depth alone"]
)
def test_a_panel_of_the_highest_genes_keeps_their_levels(name):
    kind, frame, study = ASSAYS[name]
    assay, frozen = fitted(kind, frame, **study)
    panel = frame.loc[frame.mean(axis=1).nlargest(len(frame) // 2).index]

    errors = converted(frozen, panel).values - assay.values

    assert abs(np.nanmean(errors)) < 0.05
    assert np.nanstd(errors) < 0.25  # Of a feature's own SD of 0.7 or more.


def test_features_that_the_run_never_had_change_nothing():
    assay, frozen = fitted("expression", counts(600))
    wider = pd.concat([counts(600), counts(300, level=14).rename(index="NEW{}".format)])

    np.testing.assert_array_equal(converted(frozen, wider).values, assay.values)


@pytest.mark.parametrize(
    ("kind", "frame", "offered", "tolerance"),
    [
        ("expression", logs(600), 2 ** logs(600), 1e-3),
        ("expression", counts(600), np.log2(counts(600) + 1) - 9, 0.02),
        ("expression", counts(600, axis=1.5), np.log10(counts(600, axis=1.5) + 1), 0.4),
        ("mirna", logs(100), 2 ** logs(100) - 1, 0.02),
        ("mirna", logs(100), logs(100) * np.log(2), 0.2),
        ("methylation", BETA, BETA * 100, 1e-4),
        ("methylation", BETA, M_VALUES, 0.02),
        ("methylation", M_VALUES, BETA, 0.02),
        ("copy_number", M_VALUES / 5, 2 * 2 ** (M_VALUES / 5), 1e-4),
    ],
)
def test_each_sample_on_another_scale_is_converted_on_its_own(kind, frame, offered, tolerance):
    assay, frozen = fitted(kind, frame)
    mixed = pd.concat([frame.iloc[:, :20], offered.iloc[:, 20:]], axis=1)

    found = converted(frozen, mixed)

    np.testing.assert_array_equal(found.values[:20], assay.values[:20])
    assert np.abs(found.values - assay.values)[20:].mean() < tolerance
    assert not found.off_scale.any()


@pytest.mark.parametrize(
    ("name", "offered"), [("beta", M_VALUES * 10), ("z-scores", logs(60)), ("beta", BETA * 1000)]
)
def test_a_scale_that_cannot_be_converted_is_marked(name, offered):
    assert converted(fitted(*ASSAYS[name][:2])[1], offered).off_scale.all()


def test_a_known_batch_is_corrected_as_at_fitting_and_another_is_reported():
    frame = logs(100) + np.outer(np.linspace(-1, 1, 100), np.arange(40) % 2)
    clinical = pd.DataFrame({"plate": ["01", "02"] * 20}, frame.columns.rename("sample"))
    assay, frozen = fitted("protein", frame, clinical=clinical, batch="plate")

    alone = converted(frozen, frame[["P03"]], clinical=clinical.loc[["P03"]], batch="plate")
    unknown = read_query_samples(load_study({"assays": {"protein": frame}}), frozen)

    np.testing.assert_array_equal(alone.values[0], assay.values[3])
    np.testing.assert_allclose(unknown.assays["protein"].values, frame.T, rtol=1e-6)
    assert "40 sample(s) are in none of them" in str(unknown.audit.warnings[0])


def test_one_patients_maf_is_wild_type_in_the_genes_that_it_does_not_name():
    assay, frozen = fitted(*ASSAYS["mutations"][:2])
    genes = np.array(assay.features)[assay.values[5] == 1]
    maf = pd.DataFrame({"Tumor_Sample_Barcode": "P05", "Hugo_Symbol": genes})
    panel = {
        "path": maf,
        "panels": {"small": assay.features[:10]},
        "sample_panels": {"P05": "small"},
    }

    np.testing.assert_array_equal(converted(frozen, maf).values[0], assay.values[5])
    seen = ~np.isnan(converted(frozen, panel).values[0])
    np.testing.assert_array_equal(seen, (np.arange(50) < 10) | (assay.values[5] == 1))


def test_a_feature_that_one_patient_has_leaves_no_value_behind():
    frame = logs(60)
    frame.iloc[0, 1:] = np.nan

    assert abs(fitted("protein", frame)[1]["protein"].mean[0] - frame.iloc[0, 0]) > 0.01


def test_a_study_without_any_fitted_assay_is_refused():
    with pytest.raises(InputError, match="the classifier reads mirna"):
        read_query_samples(
            load_study({"assays": {"protein": logs(60)}}), fitted("mirna", logs(60))[1]
        )


def test_log_values_are_not_scaled_to_the_depth_of_counts():
    assay, frozen = fitted("mirna", counts(150, axis=2))

    found = converted(frozen, np.log2(counts(150, axis=2) + 1))

    assert "as fitted" not in found.read_as
    assert np.abs(found.values - assay.values).mean() < 0.5


@pytest.mark.parametrize("centre", [pd.DataFrame.mean, pd.DataFrame.median])
def test_a_cohort_that_was_centred_on_itself_is_told_from_a_part_of_a_centred_one(centre):
    frame = logs(60).sub(centre(logs(60), axis=1), axis=0)
    _, frozen = fitted("protein", frame)

    assert converted(frozen, frame.round(2)).centred
    assert not converted(frozen, frame.iloc[:, :20]).centred


def test_ids_that_the_runs_gene_table_knew_need_no_table_again():
    frame, ids = logs(300), [str(1000 + i) for i in range(300)]
    genes = pd.DataFrame({"symbol": frame.index, "entrez": ids})
    assay, frozen = fitted("expression", frame[:60], annotation={"genes": genes})

    np.testing.assert_array_equal(converted(frozen, frame.set_axis(ids)).values, assay.values)
