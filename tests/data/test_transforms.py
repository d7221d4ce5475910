import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, logit
from scipy.stats import rankdata

from raypipe.data.scales import guess_scale
from raypipe.data.transforms import Recipe, fit_recipe
from raypipe.errors import InputError

RNG = np.random.default_rng(0)
LOG = RNG.normal(6, 2.5, 600) + RNG.normal(0, 1, (40, 600))
NOISE = RNG.normal(0, 1, LOG.shape)
SCALES = [
    ("expression", RNG.poisson(2**LOG), "counts"),
    ("expression", 2**LOG, "linear"),
    ("expression", 2**LOG / 1e4, "linear"),
    ("expression", np.log2(2**LOG + 1), "log"),
    ("expression", np.log2(RNG.poisson(2 ** (LOG - 7)) + 1), "log"),
    ("expression", NOISE, "zscore"),
    ("expression", 1_000 * NOISE, "zscore"),
    ("expression", 2**LOG + 30 * NOISE, "intensity"),
    ("methylation", expit(LOG - 6), "beta"),
    ("methylation", 100 * expit(LOG - 6), "percent"),
    ("methylation", LOG - 6, "m"),
    ("copy_number", RNG.poisson(2.2, LOG.shape), "copies"),
    ("copy_number", NOISE.round().clip(-2, 2), "none"),
    ("other", 100 + 10 * NOISE, "none"),
]


@pytest.mark.parametrize(("kind", "values", "scale"), SCALES, ids=[s[2] for s in SCALES])
def test_the_scale_is_recognised_and_a_sample_transforms_the_same_alone(kind, values, scale):
    values = values.astype(np.float32)

    assert guess_scale(values, kind) == scale
    recipe = fit_recipe(values, kind, scale)
    np.testing.assert_array_equal(recipe.apply(values[7:8])[0], recipe.apply(values)[7])


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([-3.5, -1, -0.0, 0, 2, 2.5, 1e6, np.nan]), min_size=2))
def test_quantile_normalisation_follows_scipys_ranks(values):
    values = np.array([1, 7, *values], np.float32)
    rank = np.where(values == np.nanmin(values), 0, rankdata(values, nan_policy="omit") - 1)

    matched = Recipe(quantiles=[10, 20]).apply(values[None])[0]

    np.testing.assert_allclose(matched, 10 + 10 * rank / (np.isfinite(values).sum() - 1), 1e-6)


def test_wide_assays_lose_their_brightness_and_narrow_ones_keep_their_values(matrix, ingest):
    wide = matrix(600)
    brighter = wide.assign(P03=wide["P03"] * 1.3 + 2)

    before, after = (ingest(frame).cohort.assays["expression"].values for frame in (wide, brighter))

    np.testing.assert_allclose(np.sort(after), np.tile(np.sort(after[0]), (12, 1)), rtol=1e-2)
    np.testing.assert_array_equal(before.argsort(kind="stable"), after.argsort(kind="stable"))
    narrow = ingest(brighter[:50]).cohort.assays["expression"].values
    np.testing.assert_allclose(narrow, brighter[:50].T, rtol=1e-6)


def test_counts_are_freed_of_depth():
    counts = np.outer([1, 2, 4], np.arange(200) * 10).astype(np.float32)

    values = fit_recipe(counts, "expression", "counts").apply(counts)

    np.testing.assert_allclose(values, np.tile(np.log2(counts[1] + 1), (3, 1)), rtol=1e-6)


def test_beta_values_become_m_values():
    beta = np.array([[0.05, 0.5, 0.8]])

    np.testing.assert_allclose(Recipe("beta").apply(beta), logit(beta) / np.log(2), atol=1e-6)


def test_a_stated_scale_is_followed_unless_it_is_impossible(matrix, ingest, table_of):
    read = ingest({"expression": {"path": matrix(), "scale": "tpm"}})

    np.testing.assert_allclose(table_of(read), np.log2(matrix() + 1), rtol=1e-6)
    with pytest.raises(InputError, match="scale` is counts, but the values run from -"):
        ingest({"expression": {"path": matrix() - 8, "scale": "counts"}})


@pytest.fixture
def plates(matrix):
    frame = matrix(samples=40)
    clinical = pd.DataFrame(
        {"plate": np.repeat([1, 2], 20), "type": ["a", "b"] * 20}, frame.columns
    )
    return frame + 3 * (clinical["plate"] == 2) + 2 * (clinical["type"] == "b"), clinical


def test_a_batch_shift_is_removed_and_the_biology_kept(plates, ingest, table_of):
    frame, clinical = plates

    read = ingest(frame, clinical=clinical, batch="plate", labels=["type"])

    values = table_of(read).T
    np.testing.assert_allclose(values.groupby(clinical["plate"]).mean().diff()[1:], 0, atol=1e-5)
    assert values.groupby(clinical["type"]).mean().diff().mean(axis=None) == pytest.approx(2, 0.1)
    assay = read.cohort.assays["expression"]
    alone = assay.batch.remove(assay.recipe.apply(frame.T.to_numpy()[-1:]), np.array(["2"]))
    np.testing.assert_array_equal(alone[0], assay.values[-1])


@pytest.mark.parametrize(
    ("plate", "message"),
    [
        ([1, 2] * 20, "confounded with 'type'"),
        ([1, 2] * 18 + [2, 1] * 2, "would erase 63% of what sets the class"),
        ([None] + [1] * 19 + [2] * 20, "no value for P00"),
        (range(40), "fewer than 3 samples"),
    ],
)
def test_a_batch_that_cannot_be_corrected_is_refused(plates, ingest, plate, message):
    frame, clinical = plates

    with pytest.raises(InputError, match=message):
        ingest(frame, clinical=clinical.assign(plate=plate), batch="plate", labels=["type"])


def test_a_dominant_axis_is_not_pressed_into_two_modes():
    rng = np.random.default_rng(0)
    factor = rng.normal(size=200)
    values = (np.outer(factor, rng.normal(size=600)) + rng.normal(size=(200, 600))).astype("f4")

    normalised = fit_recipe(values, "expression", "zscore").apply(values + factor[::-1, None])

    leading = np.linalg.svd(normalised - normalised.mean(axis=0), full_matrices=False)[0][:, 0]
    assert abs(np.corrcoef(leading, factor)[0, 1]) > 0.998
