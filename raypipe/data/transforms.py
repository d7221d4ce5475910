"""Transforms by data type. Each acts on one sample at a time, with parameters frozen at fitting."""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pandas as pd

from raypipe.config.kinds import KINDS
from raypipe.data.scales import LARGEST_LOG, row_quantiles, thin, zeros_are_undetected
from raypipe.errors import InputError
from raypipe.io.parallel import Spread
from raypipe.io.spill import Values, blocks, row_slices, slices, update
from raypipe.notes import listing
from raypipe.stats.ranks import match_quantiles
from raypipe.stats.scaling import group_moments, moments

MIN_QUANTILE_FEATURES = 500
MIN_DEPTH_FEATURES = 100
MAX_QUANTILE_GAPS = 0.2
MAX_QUANTILE_AXIS = 0.1
BETA_MARGIN = 0.01
MIN_BATCH = 3
MAX_ERASED_SHARE = 0.5
# A batch's variance is shrunk towards the pooled one as if by this many more samples.
_PRIOR_SAMPLES = 20
_KNOTS = 1_001
_FEW_GAPS = 0.02
_RANKED_IN_A_TASK = 2**21


@dataclass(frozen=True)
class Recipe:
    """How the values of a sample are transformed.

    Attributes
    ----------
    scale
        The scale of the input.
    offset
        Added before a logarithm; for intensities, the level of the background noise.
    depth
        The total to which each sample's counts are scaled, if they are.
    quantiles
        The distribution that each sample is given, at evenly spaced ranks; empty for none.
    centred
        Whether each sample's mean is subtracted instead.
    n_features
        How many features the depth, the ranks and the mean counted, where that was recorded.
    zeros_undetected
        Whether a 0 is a gap.
    reference
        The usual value of each feature that is nearly always detected, and None for the others.
        Each sample is moved so that its median difference from these is 0. Empty for no move.
    """

    scale: str = "none"
    offset: float = 1.0
    depth: float | None = None
    quantiles: list[float] = field(default_factory=list)
    centred: bool = False
    n_features: int | None = None
    zeros_undetected: bool = False
    reference: list[float | None] = field(default_factory=list)

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Return raw values, shape ``(n_samples, n_features)``, transformed.

        Depths and ranks count over all the features given, so select features afterwards.
        """
        result = np.array(values, np.float32)
        self.apply_in_place(result)
        return result

    def apply_in_place(self, values: Values, spread: Spread = map) -> None:
        """Transform float32 values with little extra memory. Only ranks are worth a `spread`."""
        parts = list(slices(len(values), max(1, _RANKED_IN_A_TASK // max(1, values.shape[1]))))
        run = spread if self.quantiles and len(parts) > 1 else map
        done = run(partial(Recipe._transformed, self), (values[rows] for rows in parts))
        for rows, block in zip(parts, done, strict=True):
            values[rows] = block
        self.match_reference(values)

    def _transformed(self, values: np.ndarray) -> np.ndarray:
        quantiles, result = np.array(self.quantiles), np.empty(values.shape, np.float32)
        for rows in row_slices(values):
            block = self._rescale(values[rows]).astype(np.float32, copy=False)
            block = match_quantiles(block, quantiles) if self.quantiles else block
            result[rows] = _less_row_means(block) if self.centred else block
        return result

    def match_reference(self, values: Values) -> None:
        """Move each sample of transformed values to the level of `reference`, in place."""
        usual = np.array(self.reference, np.float32)
        anchors = np.flatnonzero(~np.isnan(usual))

        def levelled(block: np.ndarray) -> np.ndarray:
            return block - np.nan_to_num(row_quantiles(block[:, anchors] - usual[anchors], [0.5]).T)

        if len(anchors):
            update(values, levelled)

    def _rescale(self, values: np.ndarray) -> np.ndarray:
        if self.zeros_undetected:
            values = np.where(values == 0, np.nan, values)
        if self.depth is not None:
            totals = np.nansum(values, axis=1, keepdims=True, dtype=np.float64)
            values = values * (self.depth / np.maximum(totals, 1)).astype(np.float32)
        match self.scale:
            case "counts" | "tpm" | "linear":
                return np.log2(values + self.offset)
            case "intensity":
                return np.arcsinh(values / self.offset) / np.float32(np.log(2))
            case "beta" | "percent":
                beta = values / 100 if self.scale == "percent" else values
                beta = np.clip(beta, BETA_MARGIN, 1 - BETA_MARGIN)
                return np.log2(beta / (1 - beta))
            case "copies":
                return np.log2(np.maximum(values, 0.5) / 2)
            case "binary":
                return np.where(np.isnan(values), np.nan, values > 0)
        return values + np.float32(0)  # Gives -0 the bits of 0.

    def describe(self) -> str:
        """Say what the recipe does."""
        log = f"log2(x + {self.offset:.3g})"
        depth = "scaled to a common depth, " if self.depth else ""
        words = {
            "counts": f"counts, {depth}{log}",
            "tpm": f"TPM, {log}",
            "linear": f"linear values, {depth}{log}",
            "intensity": f"raw intensities, generalised log2 with background {self.offset:.3g}",
            "beta": "beta values, converted to M values",
            "percent": "per cent methylated, converted to M values",
            "copies": "absolute copy numbers, converted to log2 ratios",
            "binary": "mutated or not, as 1 or 0",
            "log": "log values, no further logarithm",
            "zscore": "z-scores or centred values, no logarithm",
            "m": "M values, as given",
            "none": "values as given",
        }[self.scale]
        words += ", zeros taken as not detected" if self.zeros_undetected else ""
        if self.reference:
            return f"{words}, median-normalised on the well-detected features"
        if self.centred:
            return f"{words}, centred within each sample"
        return words + (", quantile-normalised within each sample" if self.quantiles else "")


def fit_recipe(
    values: Values, kind: str, scale: str, normalize: str = "auto", *, cut: bool = False
) -> Recipe:
    """Choose and freeze the transform of raw values, shape ``(n_samples, n_features)``.

    If the assay will be `cut` to fewer features, a recipe has a depth or a reference, not both.
    """
    spread, n_features = thin(values), values.shape[1]
    zeros = zeros_are_undetected(values, kind, scale)
    recipe = Recipe(scale, n_features=n_features, zeros_undetected=zeros)
    if scale == "intensity" and (spread < 0).any():
        recipe = replace(recipe, offset=float(np.median(-spread[spread < 0])))
    elif scale == "linear" and 0 < np.fmax.reduce(spread, axis=None) <= LARGEST_LOG:
        recipe = replace(recipe, offset=float(np.quantile(spread[spread > 0], 0.1)))

    automatic = normalize == "auto" and KINDS[kind].abundance and scale != "none"
    if not (automatic or normalize == "quantile" or scale == "counts"):
        return recipe
    raw = values[:: max(1, len(values) // 100)]
    if n_features >= MIN_DEPTH_FEATURES and (
        scale == "counts" or (automatic and scale == "linear" and _varies_in_depth(recipe, raw))
    ):
        totals = [np.nansum(block, axis=1, dtype=np.float64) for block in blocks(values)]
        recipe = replace(recipe, depth=float(np.median(np.concatenate(totals))))
    if normalize != "quantile" and not (automatic and n_features >= MIN_DEPTH_FEATURES):
        return recipe

    some, wide = recipe.apply(raw), n_features >= MIN_QUANTILE_FEATURES
    centred = replace(recipe, centred=True)
    levelled = centred if cut and recipe.depth else replace(recipe, reference=_reference(some))
    if automatic and not wide:
        return levelled if scale != "zscore" and _levels_differ(some) else recipe
    if automatic and _has_uneven_gaps(some):
        return levelled  # Ranks among the detected features would follow the detection rate.
    knots = row_quantiles(some, np.linspace(0, 1, _KNOTS))
    quantiles = moments(knots.T).mean
    if automatic and _leading_share(some, quantiles) > MAX_QUANTILE_AXIS:
        # Giving all samples one spread would press both ends of that axis into false modes.
        return levelled if np.mean((raw == 0) | np.isnan(raw)) > _FEW_GAPS else centred
    return replace(recipe, quantiles=quantiles.tolist())


def _anchors(values: np.ndarray) -> np.ndarray:
    """Return the more abundant half of the features that most samples have."""
    counts, mean, _ = moments(values)
    usable = counts >= max(3, np.median(counts))
    return usable & (mean >= np.median(mean[usable])) if usable.any() else usable


def _reference(values: np.ndarray) -> list[float | None]:
    means = moments(values).mean.round(4).astype(object)
    means[~_anchors(values)] = None
    return means.tolist()


def _residuals(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the anchors less their means, with gaps at 0, and each sample's median of them."""
    residuals = values[:, _anchors(values)]
    residuals = residuals - moments(residuals).mean
    if not residuals.size:
        return residuals, np.zeros(len(values))
    level = np.nan_to_num(row_quantiles(residuals, [0.5])[0])
    return np.nan_to_num(residuals), level - level.mean()


def _varies_in_depth(recipe: Recipe, raw: np.ndarray) -> bool:
    """Tell estimated counts, whose features rise and fall with their total, from TPM."""
    totals = raw.sum(axis=1, dtype=np.float64)
    if recipe.zeros_undetected or not (totals > 1_000).all():
        return False
    level, depth = _residuals(recipe.apply(thin(raw)))[1], np.log2(totals)
    return bool(depth.std() > 0.1 and (level - depth).var() < level.var() / 2)


def _levels_differ(values: np.ndarray) -> bool:
    """Tell whether samples differ by a shift that all features share, as depth or loading gives."""
    residuals, level = _residuals(values)
    if not residuals.size or level.var() <= 0.03 * np.median(residuals.var(axis=0)):
        return False
    slopes = level @ residuals / (level @ level)
    by_chance = (residuals - np.outer(level, slopes)).var() / (level @ level)
    return bool(slopes.var() - 1.5 * by_chance < 0.25)


def _has_uneven_gaps(values: np.ndarray) -> bool:
    """Tell whether gaps are many, or commoner among the faint features."""
    counts, mean, _ = moments(values)
    gaps = 1 - counts[counts > 0][np.argsort(mean[counts > 0], kind="stable")] / len(values)
    faint, _, abundant = np.array_split(gaps, 3)
    return bool(gaps.mean() > MAX_QUANTILE_GAPS or faint.mean() - abundant.mean() > _FEW_GAPS)


def faint_features(values: Values, kind: str, recipe: Recipe) -> np.ndarray:
    """Return the features of raw values whose detection follows the samples' detection rate.

    The features are put in bins by their level where they are detected. A bin is too faint if the
    tenth of the samples that detect least miss more of it than the better half do, by more than
    they do among the abundant features. A gap, a zero and an imputed floor are all misses.
    """
    traits, (n, width) = KINDS[kind], values.shape
    faint, spread = np.zeros(width, bool), thin(values)
    if not traits.abundance or n < 10 or width < MIN_DEPTH_FEATURES:
        return faint
    floor = np.fmin.reduce(spread, axis=None)
    floor = floor if floor == 0 or traits.detection_limit else -np.inf
    if np.mean(spread > floor) > 1 - _FEW_GAPS / 2:
        return faint
    rate, counts, totals = [], np.zeros(width), np.zeros(width)
    for block in blocks(values):
        seen = block > floor
        rate.append(seen.sum(axis=1))
        counts += seen.sum(axis=0)
        totals += block.sum(axis=0, where=seen, dtype=np.float64)
    ranked = np.argsort(np.concatenate(rate), kind="stable")
    poor, good = (
        1 - (values[rows[:: max(1, len(rows) // 200)]] > floor).mean(axis=0)
        for rows in (ranked[: max(3, n // 10)], ranked[n // 2 :])
    )
    order = np.flatnonzero(counts)
    order = order[np.argsort(totals[order] / counts[order], kind="stable")]
    if len(order) < MIN_DEPTH_FEATURES / 2:
        return faint
    abundant = order[3 * len(order) // 4 :]
    bins = np.array_split(order[: -len(abundant)], np.clip(len(order) // 70, 3, 15))
    missed = np.array([poor[at].mean() for at in bins])
    excess = missed - [good[at].mean() for at in bins] - (poor - good)[abundant].mean()
    worst = last = int(excess.argmax())
    # Where the depth is gone from the values, what a sample lacks is mostly its biology.
    limit = 0.1 if traits.detection_limit or recipe.depth else 0.5
    # Genes that a subtype switches off are no detection limit: fainter ones would be missed too.
    if excess[worst] > limit and missed[: worst + 1].min() >= missed[worst] / 2:
        while last + 1 < len(bins) and excess[last + 1] > 0.05:
            last += 1
        faint[np.concatenate(bins[: last + 1])] = True
    return faint & (counts < n)


def _less_row_means(values: np.ndarray) -> np.ndarray:
    return values - moments(values.T).mean[:, None]


def _leading_share(values: np.ndarray, quantiles: np.ndarray) -> float:
    """Return the share of the normalised samples' spread by which their main axis stands out."""
    within = _less_row_means(match_quantiles(np.ascontiguousarray(thin(values)), quantiles))
    between = np.nan_to_num(_less_row_means(within.T))
    variances = np.linalg.eigvalsh(between.T @ between)
    return (variances[-1] - np.median(variances)) / max(np.nansum(within**2), 1e-12)


@dataclass(frozen=True)
class BatchEffects:
    """A linear map for each batch and feature; both arrays are ``(n_batches, n_features)``."""

    names: list[str]
    gain: np.ndarray
    shift: np.ndarray

    def remove(self, values: np.ndarray, batches: np.ndarray) -> np.ndarray:
        """Correct samples, shape ``(n_samples, n_features)``, given the name of each's batch."""
        codes = pd.Index(self.names).get_indexer(pd.Index(batches))
        if (codes < 0).any():
            raise InputError(
                f"Batch {batches[codes < 0][0]!r} was not in the fitted cohort, so it cannot be "
                f"corrected. The known batches are {listing(self.names)}."
            )
        return values * self.gain[codes] + self.shift[codes]


def fit_batch_effects(values: np.ndarray, batches: np.ndarray) -> BatchEffects:
    """Estimate the effects. A batch with too few values of a feature is left as it is."""
    names, codes = np.unique(batches, return_inverse=True)
    count, mean, variance = group_moments(values, codes == np.arange(len(names))[:, None])
    variance *= count / np.maximum(count - 1, 1)
    count = np.where(count >= MIN_BATCH, count, 0)
    freedom = np.maximum(count - 1, 0)
    centre = (count * mean).sum(axis=0) / np.maximum(count.sum(axis=0), 1)
    pooled = (freedom * variance).sum(axis=0) / np.maximum(freedom.sum(axis=0), 1)
    shrunk = (freedom * variance + _PRIOR_SAMPLES * pooled) / (freedom + _PRIOR_SAMPLES)
    gain = np.sqrt(np.divide(pooled, shrunk, out=np.ones_like(shrunk), where=shrunk > 0))
    shift = np.where(count > 0, centre - gain * mean, 0)
    return BatchEffects(names.tolist(), gain.astype(np.float32), shift.astype(np.float32))


def require_correctable(batches: pd.Series, known: pd.DataFrame, source: str) -> None:
    """Refuse batches that are unknown, tiny, or much the same thing as a `known` class."""
    start = f"{source}: the batch column {batches.name!r}"
    if batches.isna().any():
        raise InputError(
            f"{start} has no value for {listing(batches.index[batches.isna()])}. Fill it in, or "
            "leave those samples out with `samples.skip`."
        )
    sizes = batches.value_counts().sort_index()
    if (sizes < MIN_BATCH).any():
        raise InputError(
            f"{start} has batches of fewer than {MIN_BATCH} samples "
            f"({listing(sizes.index[sizes < MIN_BATCH])}), whose effect cannot be told from the "
            "samples' own biology. Merge them, leave them out, or remove `batch`."
        )
    for label, classes in known.items():
        table = pd.crosstab(batches, classes)
        if table.shape[1] < 2:
            continue
        # The share of a class's difference from the rest that the correction removes is the R² of
        # its indicator on the batches. It is adjusted, since many batches explain much by chance.
        n, sizes, members = table.to_numpy().sum(), table.sum(axis=1), table.sum()
        by_chance = members**2 / n
        explained = ((table**2).div(sizes, axis=0).sum() - by_chance) / (members - by_chance)
        erased = 1 - (1 - explained) * (n - 1) / max(n - len(table), 1)
        erased = erased[(members >= 5) | ((table > 0).sum(axis=1) <= 1).all()]
        if (erased > MAX_ERASED_SHARE).any():
            raise InputError(
                f"{start} is confounded with {label!r}: a correction would erase "
                f"{erased.max():.0%} of what sets the class {erased.idxmax()!r} apart. Remove "
                f"`batch`, or take {label!r} out of `labels` to correct all the same."
            )
