"""Which scale an assay is on, and which of its cells and samples are on another.

Every judgement rests on the bulk of the values, so no single cell decides. Arrays have the shape
``(n_samples, n_features)``.
"""

from typing import NamedTuple

import numpy as np

from raypipe.config.kinds import KINDS
from raypipe.io.spill import Values, blocks, value_range
from raypipe.stats.scaling import moments

LARGEST_LOG = 50
RANGES = {
    "counts": (0, np.inf),
    "tpm": (0, np.inf),
    "linear": (0, np.inf),
    "copies": (0, np.inf),
    "beta": (-0.05, 1.05),
    "percent": (-0.05, 100),
}
MAX_STRAY_SHARE = 0.05
_MISSING_CODES = (99, 999, 9_999, 99_999)
_SMALLEST_STRAY_LOG = 30
_MIN_FEATURES = 20


def thin(values: Values) -> np.ndarray:
    """Return an even spread of samples and features, enough to judge a distribution."""
    return values[:: max(1, len(values) // 100), :: max(1, values.shape[1] // 5_000)]


def _bulk(values: Values) -> np.ndarray:
    """Return the sorted values of a spread, without the outer 1%, or 3 cells, on each side."""
    seen = thin(values)
    seen = np.sort(seen[~np.isnan(seen)]).astype(np.float64)
    cut = max(len(seen) // 100, min(3, len(seen) // 30))
    return seen[cut : len(seen) - cut]


def guess_scale(values: Values, kind: str) -> str:
    """Tell the scale of an assay from its values."""
    traits, spread = KINDS[kind], thin(values)
    if traits.binary:
        return "binary"
    if not len(bulk := _bulk(values)):
        return "none"
    low, median, high = bulk[[0, len(bulk) // 2, -1]]
    if traits.segmented:
        return "copies" if low >= 0 and 1.5 <= median <= 5 else "none"
    if traits.measures == "methylation":
        if low >= -0.05 and np.mean(bulk > 1.05) < MAX_STRAY_SHARE / 2:
            return "beta"
        if low >= -0.05 and high <= 100:
            return "percent" if high > 20 else "none"
        return "zscore" if _centred(spread) else "m"

    skewed = high - median > 5 * (median - low)
    if (spread < 0).sum() > max(3, len(bulk) / 1_000) or low < 0:
        if _centred(spread):
            return "zscore"
        if high > LARGEST_LOG and skewed:
            return "intensity"
        return "log" if traits.abundance else "none"
    if not traits.abundance:
        large = high > LARGEST_LOG or _has_large_feature(spread)
        return "linear" if large and skewed and median > 0 else "none"
    positive = bulk[bulk > 0]
    if high <= LARGEST_LOG and not (len(positive) and _is_unlogged(spread, positive)):
        return "log"
    # Rounded intensities never come near 1, as spectral counts do.
    intensities = traits.detection_limit and positive[0] >= 10
    return "counts" if np.mean(bulk == bulk.round()) > 0.99 and not intensities else "linear"


def _centred(values: np.ndarray) -> bool:
    """Tell whether most features have a mean near zero."""
    counts, mean, variance = moments(values)
    return bool(np.median((abs(mean) - 0.3 * np.sqrt(variance))[counts > 0]) < 0)


def _has_large_feature(values: np.ndarray) -> bool:
    """Tell whether some feature is too large for a logarithm in most samples."""
    return len(values) > 2 and bool(((values > LARGEST_LOG).mean(axis=0) > 0.5).any())


def _is_unlogged(values: np.ndarray, positive: np.ndarray) -> bool:
    """Tell small linear values from logarithms, given the sorted bulk of those above zero.

    Linear values have a long upper tail, and a feature's spread grows in step with its level. This
    is Tukey's spread-versus-level plot, whose slope is 1 for them and 0 for logarithms.
    """
    low, median, upper, high = np.quantile(positive, [0, 0.5, 0.9, 1])
    if high - median < 2.5 * (median - low):
        return False
    if _has_large_feature(values):
        return True
    values = np.where(values > LARGEST_LOG, np.nan, values)
    # Sparse logarithms are mostly near zero, where they have a long tail and a slope of 1 too.
    if _fits_logarithms_better(values):
        return False
    top = np.quantile(values[values > 0], 0.999)
    if top > 8 * upper:  # No logarithm has such a tail.
        return True
    # Near zero log(x + 1) is linear too, so small values need more evidence.
    small = high < 12
    if high < 1.7 * upper or (small and top < 1.4 * high):
        return False
    counts, mean, variance = moments(values)
    usable = (counts >= 5) & (variance > 0) & (mean > 0)
    if usable.sum() < _MIN_FEATURES:
        return False
    usable &= mean >= np.median(mean[usable])
    level, scatter = np.log(mean[usable]), np.log(variance[usable]) / 2
    level -= level.mean()
    return bool(level @ scatter > (0.85 if small else 0.6) * (level @ level))


def _fits_logarithms_better(values: np.ndarray) -> bool:
    """Tell whether values are likelier as log2(x + 1) than as x, if x is log-normal above zero.

    These are the likelihoods of Box and Cox (1964), with a mean for each feature and one variance.
    """
    given = np.where(values > 0, values, np.nan).astype(np.float64)
    given = given[:, (given > 0).sum(axis=0) >= 5]
    if not given.size:
        return False

    def likelihood(logs: np.ndarray, slopes: np.ndarray) -> float:
        counts, _, variance = moments(logs)
        return np.nanmean(np.log(slopes)) - np.log(np.average(variance, weights=counts) + 1e-12) / 2

    unlogged = np.expm1(given * np.log(2))
    as_logarithms = likelihood(np.log(unlogged), np.log(2) * (1 + 1 / unlogged))
    return as_logarithms > likelihood(np.log(given), 1 / given)


def missing_codes(values: Values, kind: str) -> list[float]:
    """Return the numbers, such as -999, that stand far from all others and mean "not measured"."""
    traits, codes = KINDS[kind], []
    for sign, extreme, code in zip((-1, 1), (np.fmin, np.fmax), value_range(values), strict=True):
        beta = code == -1 and traits.measures == "methylation"
        if not (beta or sign * code in _MISSING_CODES) or (traits.binary and sign > 0):
            continue
        others = [extreme.reduce(block[block != code], initial=np.nan) for block in blocks(values)]
        rest = sign * extreme.reduce(others)
        if rest <= (0 if beta else code / -3 if sign < 0 else min(100, code / 3)):
            codes.append(code)
    return codes


def credible_range(values: Values, kind: str, scale: str) -> tuple[float, float]:
    """Return the limits beyond which a cell cannot be on the same scale as the rest."""
    if scale in RANGES:
        return RANGES[scale]
    # Features of an unknown kind may each have a unit of their own.
    if scale in ("binary", "intensity") or KINDS[kind].measures == "unknown":
        return -np.inf, np.inf
    # Copy ratios that are not logarithms soar at an amplification.
    if not len(bulk := _bulk(values)) or (KINDS[kind].segmented and bulk[0] >= 0):
        return -np.inf, np.inf
    # Z-scores of linear values have very long tails.
    reach = (20 if scale == "zscore" else 3) * (bulk[-1] - bulk[0])
    return min(bulk[0] - reach, -_SMALLEST_STRAY_LOG), max(bulk[-1] + reach, _SMALLEST_STRAY_LOG)


def zeros_are_undetected(values: Values, kind: str, scale: str) -> bool:
    """Tell whether a 0 stands for a feature that was not quantified, as MaxQuant writes it."""
    traits = KINDS[kind]
    if traits.measures != "unknown" and not traits.detection_limit:
        return False
    bulk = _bulk(values)
    if scale not in ("linear", "intensity", "log") or not len(bulk) or bulk[0] < 0 or bulk[-1] <= 0:
        return False
    positive = bulk[bulk > 0]
    least = positive[0]
    if np.sum(positive == least) > max(3, len(positive) / 100):  # Scores, or rounded down to 0
        return False
    return bool(least > 5 if scale == "log" else traits.detection_limit or least > 100)


class MixedScales(NamedTuple):
    """Two groups of samples on different scales, and what each seems to hold."""

    first: np.ndarray
    second: np.ndarray
    first_holds: str
    second_holds: str


def mixed_scales(values: Values, kind: str, *, ranked: bool) -> MixedScales | None:
    """Return the samples on each of two scales, if there are two.

    If the samples will be `ranked`, logarithms to different bases do no harm and are not sought.
    """
    traits = KINDS[kind]
    if traits.binary or traits.measures == "unknown":
        return None
    some = np.ascontiguousarray(values[:, :: max(1, values.shape[1] // 1_000)])
    counts = (~np.isnan(some)).sum(axis=1)
    if (judged := counts >= _MIN_FEATURES).sum() < 2:
        return None
    some = some if judged.all() else some[judged]
    negative = (some < 0).sum(axis=1) / counts[judged]
    if traits.abundance:
        groups = _mixed_abundances(some, negative, ranked)
    elif traits.segmented:
        (median,) = row_quantiles(some, [0.5])
        groups = {
            "absolute copy numbers": (negative == 0) & (median >= 1.5),
            "log ratios": (negative > 0.05) & (abs(median) < 0.5),
        }
    else:
        low, high = row_quantiles(some, [0.05, 0.95])
        groups = {
            "beta values": (negative == 0) & (high > 0.5) & (high <= 1.05),
            "percentages": (negative == 0) & (high > 20),
            "M values or z-scores": (negative > 0.1) & (low < -0.5),
        }
    found = sorted((name for name in groups if groups[name].any()), key=lambda n: groups[n].sum())
    if len(found) < 2:
        return None
    first, second = (np.flatnonzero(judged)[groups[name]] for name in found[-2:])
    return MixedScales(first, second, *found[-2:])


def _mixed_abundances(
    values: np.ndarray, negative: np.ndarray, ranked: bool
) -> dict[str, np.ndarray]:
    levels = negative < (0.01 if negative.min() == 0 and negative.max() > 0.25 else 0.25)
    if values.shape[1] >= 50 and 0 < levels.sum() < len(levels):
        mean, others = moments(values.T).mean, values[~levels]
        apart = mean[levels].min() - mean[~levels].max() > 2 * mean[~levels].std()
        centred = abs(mean[~levels].mean()) < np.nanstd(others) / 2
        if apart and centred and (negative[levels].max() == 0 or _centred(others)):
            return {"levels": levels, "z-scores or log ratios": ~levels}
    if not levels.all():
        return {}
    middle, top = row_quantiles(np.where(values > 0, values, np.nan), [0.5, 0.95])
    if not (top > 0).all():
        return {}
    # The widest gap between the samples' sizes parts the two candidate groups.
    size = np.sort(np.log(top))
    at = np.diff(size).argmax()
    gap, small = size[at + 1] - size[at], np.log(top) <= size[at]
    tail = np.log(top / middle)
    shallow = np.mean(values[small] == values[small].round(), where=values[small] > 0) > 0.5
    if top[small].max() > LARGEST_LOG or shallow:
        return {}
    if gap > np.log(2) and np.median(tail[small]) < 0.6 * np.median(tail[~small]):
        return {"logarithms": small, "linear values": ~small}
    # The natural logarithm and log2 are the closest pair, a factor of 1.44 apart.
    if not ranked and top.max() <= LARGEST_LOG and min(small.sum(), (~small).sum()) >= 3:
        stretch = np.log(np.median((top - middle)[~small]) / np.median((top - middle)[small]))
        ratio = np.log(np.median(middle[~small]) / np.median(middle[small]))
        if gap > np.log(1.25) and abs(stretch - ratio) < ratio / 3:
            return {"logarithms to one base": small, "logarithms to another": ~small}
    return {}


def row_quantiles(values: np.ndarray, shares: list[float] | np.ndarray) -> np.ndarray:
    """Return each row's nearest values to the `shares`, gaps aside: ``(n_shares, n_rows)``."""
    found = []
    for block in blocks(values):
        last = (~np.isnan(block)).sum(axis=1, keepdims=True) - 1
        at = np.rint(last * np.asarray(shares)).astype(np.intp)
        found.append(np.take_along_axis(np.sort(block, axis=1), at, axis=1))
    return np.concatenate(found).T
