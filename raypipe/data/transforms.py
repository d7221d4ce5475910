"""Transforms by data type. Each acts on one sample at a time, with parameters frozen at fitting."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from raypipe.config.kinds import KINDS
from raypipe.errors import InputError
from raypipe.notes import listing
from raypipe.stats.ranks import match_quantiles
from raypipe.stats.scaling import group_moments, moments, row_blocks

ABUNDANCES = ("expression", "mirna", "protein")
MIN_QUANTILE_FEATURES = 500
MIN_DEPTH_FEATURES = 100
MAX_QUANTILE_GAPS = 0.2
MAX_QUANTILE_AXIS = 0.1
BETA_MARGIN = 0.01
LARGEST_LOG = 50
RANGES = {
    "counts": (0, np.inf),
    "tpm": (0, np.inf),
    "linear": (0, np.inf),
    "copies": (0, np.inf),
    "beta": (-0.05, 1.05),
    "percent": (-0.05, 100),
}
MIN_BATCH = 3
# A batch's variance is shrunk towards the pooled one as if by this many more samples.
_PRIOR_SAMPLES = 20
_KNOTS = 1_001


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
    """

    scale: str = "none"
    offset: float = 1.0
    depth: float | None = None
    quantiles: list[float] = field(default_factory=list)
    centred: bool = False
    n_features: int | None = None

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Return raw values, shape ``(n_samples, n_features)``, transformed.

        Depths and ranks count over all the features given, so select features afterwards.
        """
        result = np.array(values, np.float32)
        self.apply_in_place(result)
        return result

    def apply_in_place(self, values: np.ndarray) -> None:
        """Transform float32 values with little extra memory."""
        for block in row_blocks(values):
            block[:] = self._rescale(block)
            if self.quantiles:
                block[:] = match_quantiles(block, np.array(self.quantiles))
            if self.centred:
                block[:] = _less_row_means(block)

    def _rescale(self, values: np.ndarray) -> np.ndarray:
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
            "linear": f"linear values such as TPM, {log}",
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
        if self.centred:
            return f"{words}, centred within each sample"
        return words + (", quantile-normalised within each sample" if self.quantiles else "")


def _thin(values: np.ndarray) -> np.ndarray:
    """Return an even spread of samples and features, enough to judge a distribution."""
    return values[:: max(1, len(values) // 100), :: max(1, values.shape[1] // 5_000)]


def guess_scale(values: np.ndarray, kind: str) -> str:
    """Tell the scale of an assay, shape ``(n_samples, n_features)``, from its values."""
    measures = KINDS[kind].measures
    if measures == "mutation":
        return "binary"
    low, high = np.fmin.reduce(values, axis=None), np.fmax.reduce(values, axis=None)
    spread = _thin(values)
    seen = spread[~np.isnan(spread)].astype(np.float64)
    if not len(seen):
        return "none"
    q01, median, q99 = np.quantile(seen, [0.01, 0.5, 0.99])
    skewed = q99 - median > 5 * (median - q01)
    if measures == "copy_number":
        return "copies" if low >= 0 and 1.5 <= median <= 5 else "none"
    if measures == "methylation":
        if low >= -0.05 and high <= 100:
            return "beta" if high <= 1.05 else "percent" if high > 20 else "none"
        return "zscore" if _centred(spread) else "m"
    if low < 0:
        if _centred(spread):
            return "zscore"
        if q99 > LARGEST_LOG and skewed:
            return "intensity"
    elif measures == "unknown":
        return "linear" if high > LARGEST_LOG and skewed and median > 0 else "none"
    elif high > LARGEST_LOG:
        return "counts" if (seen == np.round(seen)).mean() > 0.99 else "linear"
    elif (seen > 0).any():
        top, bulk = np.quantile(seen[seen > 0], [0.999, 0.9])
        if top > 8 * bulk:  # No logarithm has such a tail.
            return "linear"
    return "none" if measures == "unknown" else "log"


def _centred(values: np.ndarray) -> bool:
    """Tell whether most features have a mean near zero."""
    counts, mean, variance = moments(values)
    return bool(np.median((abs(mean) - 0.3 * np.sqrt(variance))[counts > 0]) < 0)


def fit_recipe(values: np.ndarray, kind: str, scale: str, normalize: str = "auto") -> Recipe:
    """Choose and freeze the transform of raw values, shape ``(n_samples, n_features)``."""
    spread, n_features = _thin(values), values.shape[1]
    recipe = Recipe(scale, n_features=n_features)
    if scale == "intensity" and (spread < 0).any():
        recipe = replace(recipe, offset=float(np.median(-spread[spread < 0])))
    elif scale == "linear" and 0 < np.fmax.reduce(spread, axis=None) <= LARGEST_LOG:
        recipe = replace(recipe, offset=float(np.quantile(spread[spread > 0], 0.1)))
    elif scale == "counts" and n_features >= MIN_DEPTH_FEATURES:
        totals = [np.nansum(block, axis=1, dtype=np.float64) for block in row_blocks(values)]
        recipe = replace(recipe, depth=float(np.median(np.concatenate(totals))))

    sound = (
        KINDS[kind].abundance
        and n_features >= MIN_QUANTILE_FEATURES
        and np.isnan(spread).mean() <= MAX_QUANTILE_GAPS
    )
    if normalize == "quantile" or (normalize == "auto" and sound and scale != "none"):
        some = recipe.apply(values[:: max(1, len(values) // 100)])
        ordered = np.sort(some, axis=1)
        last = (~np.isnan(ordered)).sum(axis=1, keepdims=True) - 1
        knots = np.rint(last * np.linspace(0, 1, _KNOTS)).astype(np.intp)
        quantiles = np.take_along_axis(ordered, knots, axis=1).mean(axis=0, dtype=np.float64)
        if normalize == "auto" and _leading_share(some, quantiles) > MAX_QUANTILE_AXIS:
            # Giving all samples one spread would press both ends of that axis into false modes.
            return replace(recipe, centred=True)
        recipe = replace(recipe, quantiles=quantiles.tolist())
    return recipe


def _less_row_means(values: np.ndarray) -> np.ndarray:
    return values - moments(values.T).mean[:, None]


def _leading_share(values: np.ndarray, quantiles: np.ndarray) -> float:
    """Return the share of the normalised samples' spread by which their main axis stands out."""
    within = _less_row_means(match_quantiles(np.ascontiguousarray(_thin(values)), quantiles))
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
    """Refuse batches that are unknown, tiny, or the same thing as one of the `known` classes."""
    start = f"{source}: the batch column {batches.name!r}"
    if batches.isna().any():
        raise InputError(
            f"{start} has no value for {listing(batches.index[batches.isna()])}. Fill it in, or "
            "leave those samples out with `samples.exclude`."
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
        if table.shape[1] > 1 and ((table > 0).sum(axis=1) <= 1).all():
            raise InputError(
                f"{start} is confounded with {label!r}: each batch holds one class only, so a "
                "correction would erase the difference between the classes. Remove `batch`."
            )
