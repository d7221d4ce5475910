"""Checks on a cohort's samples: duplicates, outliers, and mislabelled or copied assays.

Two assays of one tumour share structure. Each assay is reduced to its leading principal
components, and the names are judged by how well those of one assay predict the other's.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from raypipe.data.cohort import Assay
from raypipe.errors import InputError
from raypipe.io.audit import Audit
from raypipe.notes import listing, note
from raypipe.stats.pca import principal_components
from raypipe.stats.scaling import moments, standardise

MIN_SHARED = 20
MAX_SHIFT = 3
MAX_SWAP_SAMPLES = 5_000
# Agreement, in standard deviations above that of unrelated assays, that counts as real.
CLEAR = 6.0
MIN_SAMPLES = 10
MIN_FEATURES = 20
MAX_FEATURES = 2_000
DUPLICATE_CORRELATION = 0.9
OUTLIER_DEVIATIONS = 10
OUTLIER_RATIOS = (1.5, 2.5)
_SAME = 0.05
_BLOCK = 1_000
_NEIGHBOUR_CELLS, _MOST_THINNING = 4_000_000, 8


@dataclass(frozen=True)
class CheckedAssay:
    """An assay, its samples in the order of its file, and X, Y or "" for each feature.

    It is `placed` if no other feature can be on X or Y, or none could differ by sex.
    """

    assay: Assay
    file_order: np.ndarray
    sex: np.ndarray
    placed: bool


def check_samples(assays: Mapping[str, CheckedAssay], samples: pd.Index, audit: Audit) -> None:
    """Add to the audit what is odd about the samples."""
    profiles = {}
    for name, item in assays.items():
        assay, order = item.assay, item.file_order
        chosen = np.flatnonzero(assay.discovery)
        if assay.traits.binary or len(chosen) < MIN_FEATURES or len(order) < MIN_SAMPLES:
            continue
        if len(chosen) > MAX_FEATURES:
            spread = moments(assay.values[:: max(1, len(samples) // 200)]).variance[chosen]
            chosen = np.sort(chosen[np.argsort(-spread, kind="stable")[:MAX_FEATURES]])
        scores = np.nan_to_num(standardise(assay.values.take(chosen, axis=1)[order]))
        profiles[name] = pd.DataFrame(scores, samples[order])

    before = len(audit.warnings)
    # Tumours with few copy-number changes are alike, and those with many are far from all others.
    screened = [name for name in profiles if not assays[name].assay.traits.alterations]
    _require_distinct({name: profiles[name] for name in screened}, len(assays))
    for name in screened:
        _check_neighbours(name, profiles[name].sort_index(), audit)
    if not screened:
        audit.note("Checks", note("duplicates_not_checked"))
    elif len(audit.warnings) == before:
        audit.note("Checks", note("no_duplicates", assays=screened))
    _check_copies(profiles, audit)
    with threadpool_limits(1):  # Threads only slow down hundreds of small factorisations.
        check_labels(profiles, audit)


def _require_distinct(profiles: Mapping[str, pd.DataFrame], n_assays: int) -> None:
    """Refuse a cohort most of whose samples are one sample again, in every assay."""
    copies = [
        profile.index[np.square(profile.to_numpy() - typical).mean(axis=1) < _SAME**2]
        for profile in profiles.values()
        for typical in [np.median(profile[:: max(1, len(profile) // 100)], axis=0)]
    ]
    most = [2 * len(names) > len(p) for names, p in zip(copies, profiles.values(), strict=True)]
    if sum(most) == n_assays:
        raise InputError(
            f"In {' and '.join(profiles)}, {len(copies[0]):,} samples are identical or nearly so "
            f"({listing(copies[0])}), which leaves too few to compare. Export the table again."
        )


def _check_copies(profiles: Mapping[str, pd.DataFrame], audit: Audit) -> None:
    """Warn of an assay most of whose features are in another, under any name and scale."""
    for a, b in combinations(profiles, 2):
        names = profiles[a].index.intersection(profiles[b].index).sort_values()[:200]
        if len(names) < MIN_SHARED:
            continue
        x, y = (standardise(profiles[name].loc[names].to_numpy()) for name in (a, b))
        x, y = sorted((x, y), key=lambda scores: scores.shape[1])
        alike = abs(x[:, :: max(1, x.shape[1] // 50)].T @ y) / len(names)
        second, best = np.sort(alike, axis=1)[:, -2:].T
        # Features that follow one strong subtype are as like many others as they are like one.
        if np.mean((best > DUPLICATE_CORRELATION) & (1 - best <= 0.3 * (1 - second))) > 0.5:
            audit.warnings.append(note("assay_copied", assays=[a, b]))


def _check_neighbours(name: str, profile: pd.DataFrame, audit: Audit) -> None:
    """Warn of samples that are much closer to another, or further from all, than is usual."""
    # Every pair is compared, so a large cohort is seen through fewer features.
    n, step = len(profile), -(-profile.size // _NEIGHBOUR_CELLS)
    scores = np.ascontiguousarray(profile.to_numpy()[:, :: min(step, _MOST_THINNING)])
    norms = (scores**2).sum(axis=1)
    nearest, distances = np.empty(n, np.intp), np.empty((n, 5))
    for start in range(0, n, _BLOCK):
        rows = slice(start, start + _BLOCK)
        squared = norms[rows, None] + norms - 2 * scores[rows] @ scores.T
        np.fill_diagonal(squared[:, start:], np.inf)
        nearest[rows] = squared.argmin(axis=1)
        distances[rows] = np.sqrt(np.sort(np.partition(squared, 4, axis=1)[:, :5]).clip(min=0))

    own = np.arange(n)
    correlation = 1 - distances[:, 0] ** 2 / np.maximum(norms + norms[nearest], 1e-12)
    twins = (correlation > DUPLICATE_CORRELATION) & (distances[:, 0] <= 0.4 * distances[:, 4])
    pairs = np.unique(np.sort(np.c_[own, nearest][twins]), axis=0)
    if len(pairs):
        names = [[note("sample_name", samples=profile.index[at]) for at in pair] for pair in pairs]
        worded = [note("sample_pair", first=first, second=second) for first, second in names]
        audit.warnings.append(note("duplicate_samples", assay=name, n=len(pairs), pairs=worded))
    # With many features distances vary little, so a smaller ratio is as telling.
    isolation = distances[:, 4] / max(np.median(distances[:, 4]), 1e-12)
    deviation = 1.48 * np.median(abs(isolation - 1))
    far = isolation > np.clip(1 + OUTLIER_DEVIATIONS * deviation, *OUTLIER_RATIOS)
    if far.any():
        audit.warnings.append(
            note("outlying_samples", assay=name, n=far.sum(), samples=profile.index[far])
        )


def check_labels(profiles: Mapping[str, pd.DataFrame], audit: Audit) -> None:
    """Warn of mislabelled samples. Each profile has z-scores, with samples in its file's order."""
    pairs = [
        (a, b)
        for a, b in combinations(profiles, 2)
        if profiles[a].index.isin(profiles[b].index).sum() >= MIN_SHARED
    ]
    if not pairs:
        audit.note("Checks", note("swaps_not_checked"))
        return
    before = len(audit.warnings)
    components = {name: _components(profile) for name, profile in profiles.items()}
    agreement = {(a, b): _agreement(components[a], components[b]) for a, b in pairs}
    shifts = {
        (own, other): shift
        for pair in pairs
        for own, other in (pair, pair[::-1])
        if (shift := _best_shift(components[own], components[other], agreement[pair]))
    }
    sound = [p for p in pairs if agreement[p] > CLEAR and not {p, p[::-1]} & shifts.keys()]
    vouched = {name for pair in sound for name in pair}

    # The assay at odds with the most others is the likely culprit.
    votes = Counter(own for own, _ in shifts)
    ranks = {name: (name not in vouched, count) for name, count in votes.items()}
    suspects = sorted(name for name in ranks if ranks[name] == max(ranks.values()))
    if suspects:
        places = next(abs(shift) for (own, _), shift in shifts.items() if own == suspects[0])
        audit.warnings.append(note("names_shifted", assay=" or ".join(suspects), places=places))
    for name in sorted(components.keys() - {*suspects}):
        own = [agreement[pair] for pair in pairs if name in pair]
        if vouched and len(own) > 1 and max(own) < CLEAR / 3:
            audit.warnings.append(note("names_unrelated", assay=name))
    _check_swaps(components, sound, audit)
    if len(audit.warnings) == before:
        code = "no_swaps" if vouched else "swaps_without_structure"
        audit.note("Checks", note(code, assays=sorted(vouched)))


def _components(profile: pd.DataFrame) -> pd.DataFrame:
    """Return the leading principal components, each with unit variance."""
    scores = profile.sort_index().clip(-4, 4)
    x = scores.to_numpy()
    x = x - x.mean(axis=0)
    rank = min(max(3, len(x) // 6), 20, min(x.shape) - 1)
    axes, variances = principal_components(x, rank)
    return pd.DataFrame(x @ axes / np.sqrt(variances), scores.index).loc[profile.index]


def _shared(a: pd.DataFrame, b: pd.DataFrame) -> tuple[np.ndarray, np.ndarray, pd.Index]:
    """Return orthonormal bases of both assays' components on the samples that they share."""
    names = a.index.intersection(b.index).sort_values()
    rank = max(3, len(names) // 6)
    x, y = (frame.loc[names].to_numpy()[:, :rank] for frame in (a, b))
    return np.linalg.qr(x - x.mean(axis=0))[0], np.linalg.qr(y - y.mean(axis=0))[0], names


def _agreement(a: pd.DataFrame, b: pd.DataFrame) -> float:
    """Return the summed squared canonical correlations, standardised for unrelated assays."""
    if a.index.isin(b.index).sum() < MIN_SHARED // 2:
        return 0.0
    x, y, names = _shared(a, b)
    n, p, q = len(names) - 1, x.shape[1], y.shape[1]
    variance = 2 * p * q * (n - p) * (n - q) / (n**2 * (n - 1) * (n + 2))
    return float((((x.T @ y) ** 2).sum() - p * q / n) / np.sqrt(variance))


def _best_shift(own: pd.DataFrame, other: pd.DataFrame, as_named: float) -> int:
    """Return by how many places the names of `own` should move, all or from some point; or 0."""
    n = len(own)
    trials = [(shift, slice(n)) for shift in range(-MAX_SHIFT, MAX_SHIFT + 1) if shift]
    for cut in (n // 4, n // 2, 3 * n // 4):
        trials += [(shift, part) for shift in (-1, 1) for part in (slice(cut), slice(cut, n))]
    moved = []
    for shift, part in trials:
        names = own.index.to_numpy(copy=True)
        names[part] = np.roll(names[part], shift)
        moved.append(_agreement(own.set_axis(names), other))
    # Files sorted by centre or class agree somewhat at any small shift, but best at none.
    best = int(np.argmax(moved))
    return trials[best][0] if moved[best] > max(CLEAR, as_named + CLEAR / 2) else 0


def _mismatch(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return minus the log-likelihood that row i of `x` and row j of `y` are one tumour."""
    from scipy.spatial.distance import cdist

    n = len(x)
    leverage = (x**2).sum(axis=1, keepdims=True) + 1 / n
    residual = (y - x @ (x.T @ y)) / np.maximum(1 - leverage, 0.05)  # As if left out of the fit.
    spread, axes = np.linalg.eigh(residual.T @ residual / n)
    whiten = axes / np.sqrt(np.maximum(spread, 1e-3 / n))
    distance = cdist((y - residual) @ whiten, y @ whiten, "sqeuclidean")
    # Student's tails keep one odd tumour from looking mislabelled.
    freedom = 8
    return (freedom + y.shape[1]) / 2 * np.log1p(distance / freedom)


def _check_swaps(
    components: Mapping[str, pd.DataFrame], pairs: list[tuple[str, str]], audit: Audit
) -> None:
    """Warn of samples that fit much better once their names are exchanged."""
    from scipy.optimize import linear_sum_assignment

    def costs(a: str, b: str) -> tuple[np.ndarray, pd.Index]:
        x, y, names = _shared(components[a], components[b])
        return (_mismatch(x, y) + _mismatch(y, x).T) / 2, names

    partners: dict[str, str] = {}
    involved: dict[str, set[tuple[str, str]]] = {}
    for a, b in pairs:
        if components[a].index.isin(components[b].index).sum() > MAX_SWAP_SAMPLES:
            audit.note("Checks", note("swaps_too_many_samples", n=MAX_SWAP_SAMPLES))
            return
        cost, names = costs(a, b)
        # Each renaming must outweigh the number of others that could have been tried.
        cost[np.diag_indices_from(cost)] -= np.log(len(names)) + 2
        for own, other in zip(names, names[linear_sum_assignment(cost)[1]], strict=True):
            if own != other:
                partners[own] = other
                involved.setdefault(own, set()).add((a, b))
    # Once a swap is known, a third assay needs less evidence to tell which of the two has it.
    for pair in pairs if partners and len(pairs) > 1 else ():
        cost, names = costs(*pair)
        for own, other in partners.items():
            i, j = names.get_indexer(pd.Index([own, other]))
            if min(i, j) >= 0 and cost[i, j] + cost[j, i] < cost[i, i] + cost[j, j]:
                involved[own].add(pair)

    blamed: dict[str, list[str]] = {}
    for sample, among in sorted(involved.items()):
        common = set.intersection(*map(set, among)) or set().union(*among)
        blamed.setdefault(" or ".join(sorted(common)), []).append(sample)
    for assays, samples in blamed.items():
        audit.warnings.append(note("names_swapped", n=len(samples), assay=assays, samples=samples))
