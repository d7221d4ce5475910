import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from scipy.stats import zscore

from raypipe.data.scales import guess_scale
from raypipe.errors import InputError


def draw(features=300, samples=40, seed=0, between=1.5):
    """Return log2 values whose features differ in level."""
    rng = np.random.default_rng(seed)
    values = rng.normal(8, between, (features, 1)) + rng.normal(0, 0.6, (features, samples))
    genes = pd.Index([f"GENE{i:04}" for i in range(features)], name="gene")
    return pd.DataFrame(values, genes, [f"P{i:02}" for i in range(samples)])


def on_scale(scale, logs):
    return {
        "log": logs,
        "ln": logs * np.log(2),
        "zscore": logs.apply(zscore, axis=1, result_type="broadcast"),
        "linear": 2**logs,
        "counts": (2**logs).round(),
        "beta": expit(logs - 8),
        "percent": 100 * expit(logs - 8),
        "m": logs - 8,
        "copies": (2 * 2 ** ((logs - 8) / 4)).round(),
        "none": (logs - 8) / 4,
    }[scale]


def separation(assay, group):
    """Return how far two groups lie apart in discovery, against what noise alone would give."""
    values = pd.DataFrame(assay.values[:, assay.discovery])
    a, b = values[group], values[~group]
    return np.mean((a.mean() - b.mean()) ** 2 / (a.var() / a.count() + b.var() / b.count()))


@pytest.mark.parametrize(
    ("kind", "scale", "stray"),
    [
        ("methylation", "beta", 71.2),
        ("methylation", "beta", -3),
        ("methylation", "percent", 712),
        ("methylation", "m", 4100),
        ("expression", "log", 1042),
        ("expression", "counts", -7),
        ("expression", "zscore", 12_345),
        ("copy_number", "none", 310),
        ("copy_number", "copies", -4),
    ],
)
def test_a_stray_cell_is_a_named_gap_and_changes_nothing_else(ingest, table_of, kind, scale, stray):
    frame = on_scale(scale, draw(60, 20))
    frame.iloc[3, 5] = np.nan
    expected = table_of(ingest({kind: frame}), kind)
    frame.iloc[3, 5] = stray

    read = ingest({kind: frame})

    assert read.cohort.assays[kind].recipe.scale == scale
    pd.testing.assert_frame_equal(table_of(read, kind), expected)
    assert any(f"{stray} for GENE0003 in P05" in str(warning) for warning in read.audit.warnings)


@pytest.mark.parametrize(
    ("kind", "scale", "code"),
    [("expression", "log", 9999), ("expression", "counts", -999), ("methylation", "beta", -1)],
)
def test_a_code_for_missing_values_is_a_gap(ingest, table_of, kind, scale, code):
    gappy = on_scale(scale, draw(60)).mask(np.random.default_rng(1).random((60, 40)) < 0.1)

    coded, plain = (table_of(ingest({kind: f}), kind) for f in (gappy.fillna(code), gappy))

    pd.testing.assert_frame_equal(coded, plain)


@pytest.mark.parametrize("top", [3, 15, 45])
@pytest.mark.parametrize("between", [1, 2.5])
def test_small_linear_values_are_told_from_their_logarithms(top, between):
    linear = 2 ** draw(between=between).to_numpy().T

    assert guess_scale(linear * top / linear.max(), "expression") == "linear"
    assert guess_scale(np.log2(linear * top / 15 + 1), "expression") == "log"


@pytest.mark.parametrize("seed", range(5))
def test_a_small_panel_of_mostly_silent_features_is_told_on_either_scale(seed):
    linear = 2 ** (draw(40, 60, seed, between=5) + draw(40, 60, seed + 9, between=0)).to_numpy().T
    linear *= 45 / linear.max()

    assert guess_scale(linear, "mirna") == "linear"
    assert guess_scale(np.log2(linear + 1), "mirna") == "log"


@pytest.mark.parametrize("features", [150, 700])
@pytest.mark.parametrize("form", ["estimated counts", "logarithms", "sparse counts"])
def test_depth_parts_no_samples(ingest, features, form):
    rng, deep = np.random.default_rng(0), np.arange(40) % 2 == 0
    level = draw(features, between=3) - 3 if form == "sparse counts" else draw(features)
    counts = level * 0 + rng.poisson(2**level * np.where(deep, 5, 1))
    frame = {
        "estimated counts": counts * rng.uniform(0.9, 1.1, counts.shape),
        "logarithms": np.log2(counts + 1),
        "sparse counts": counts,
    }[form]

    assay = ingest(frame).cohort.assays["expression"]

    assert separation(assay, deep) < 1.6
    alone = assay.recipe.apply(frame.T.to_numpy()[7:8])
    np.testing.assert_array_equal(alone[0], assay.values[7])


def test_a_rise_in_half_the_genes_is_not_taken_for_depth(ingest, table_of):
    frame = draw(200)
    frame.iloc[::2, :20] += 2

    np.testing.assert_allclose(table_of(ingest(frame)), frame, rtol=1e-6)


def detected(limits, features=1_200):
    level = draw(features, len(limits), between=2) + 17
    noise = np.random.default_rng(1).logistic(0, 0.7, level.shape)
    return level.where(level + noise > limits)


@pytest.mark.parametrize("form", ["log", "log, zeros", "linear, zeros", "whole, zeros", "floor"])
def test_the_detection_limit_parts_no_samples(ingest, form):
    poor = np.arange(60) % 3 == 0
    logs = detected(np.where(poor, 23.5, 22))
    frame = {
        "log": logs,
        "log, zeros": logs.fillna(0),
        "linear, zeros": (2**logs).fillna(0),
        "whole, zeros": (2**logs).fillna(0).round(),
        "floor": logs.fillna(logs.min(axis=None)),
    }[form]

    assay = ingest({"protein": frame}).cohort.assays["protein"]

    assert separation(assay, poor) < 1.3
    assert assay.discovery.mean() > 0.25
    if form != "floor":
        np.testing.assert_array_equal(np.isnan(assay.values), logs.T.isna())


def test_gaps_at_random_cost_no_feature_and_spectral_counts_keep_their_zeros(ingest):
    rng = np.random.default_rng(0)
    gappy = draw(600).mask(rng.random((600, 40)) < np.repeat([0.05, 0.4], 20))
    spectra = 0 * draw() + rng.poisson(2 ** (draw(between=2) - 6))

    assert ingest({"protein": gappy}).cohort.assays["protein"].discovery.all()
    assay = ingest({"protein": spectra}).cohort.assays["protein"]
    assert assay.recipe.scale == "counts"
    assert not np.isnan(assay.values).any()


def test_a_cut_assay_levels_a_new_sample_on_the_features_that_it_kept(ingest):
    logs = detected(np.linspace(21, 24, 30))

    assay = ingest({"protein": logs}, max_features=300).cohort.assays["protein"]

    again = assay.recipe.apply(logs.loc[assay.features].T.to_numpy() + 3)
    np.testing.assert_allclose(again, assay.values, atol=1e-4)


@pytest.mark.parametrize("odd", [1, 20])
@pytest.mark.parametrize(
    ("kind", "usual", "other"),
    [
        ("expression", "log", "zscore"),
        ("expression", "linear", "log"),
        ("protein", "log", "linear"),
        ("methylation", "beta", "percent"),
        ("methylation", "beta", "m"),
        ("copy_number", "none", "copies"),
    ],
)
def test_samples_on_two_scales_are_refused_by_name(ingest, kind, usual, other, odd):
    logs = draw(samples=50)
    frame = on_scale(other, logs).iloc[:, :odd].join(on_scale(usual, logs).iloc[:, odd:])

    with pytest.raises(InputError, match=rf"two scales: {odd} hold .*\(P00.*`assays.{kind}.scale`"):
        ingest({kind: frame})


def test_two_bases_of_logarithm_matter_only_where_samples_are_not_ranked(ingest):
    logs, first = draw(600), np.arange(40) < 15
    frame = logs.where(np.tile(first, (600, 1)), on_scale("ln", logs))

    assert separation(ingest(frame).cohort.assays["expression"], first) < 1.3
    with pytest.raises(InputError, match="15 hold logarithms to another"):
        ingest(frame[:300])
    stated = ingest({"expression": {"path": frame[:300], "scale": "log"}})
    assert "two scales" in str(stated.audit.warnings[0])


def test_a_failed_library_is_not_on_another_scale(ingest):
    counts = on_scale("counts", draw())
    counts["P00"] = np.random.default_rng(0).poisson(counts["P00"] / 200)

    assert ingest(counts).cohort.assays["expression"].recipe.scale == "counts"


def test_large_values_stay_where_the_scale_allows_them(ingest, table_of):
    ratios = 2 ** on_scale("none", draw(60))
    ratios.iloc[3, 5] = 45
    assays = {"copy_number": ratios, "expression": {"path": ratios, "scale": "none"}}

    read = {name: table_of(ingest({name: assay}), name) for name, assay in assays.items()}

    assert [table.iloc[3, 5] for table in read.values()] == [45, 45]


def test_a_staining_score_of_zero_is_a_value(ingest):
    scores = 0 * draw(30) + np.random.default_rng(0).choice([0, 10, 100, 300], (30, 40))

    assert not np.isnan(ingest({"protein": scores}).cohort.assays["protein"].values).any()
