"""Checks on a cohort's samples: duplicates, outliers, and mislabelled or copied assays.

Two assays of one tumour share structure. Each assay is reduced to its leading principal
components, and the names are judged by how well those of one assay predict the other's.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from raypipe.data.cohort import Assay
from raypipe.errors import InputError
from raypipe.io.audit import Audit
from raypipe.io.parallel import Together, each, in_turn
from raypipe.io.spill import blocks, select
from raypipe.notes import listing, note
from raypipe.stats.matching import best_matches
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
_COPY_CORRELATION = 0.98  # Two platforms do not agree so well on a typical feature.
_ALL_PAIRS, _TREES, _LEAF = 2_000, 12, 64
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


def check_samples(
    assays: Mapping[str, CheckedAssay],
    samples: pd.Index,
    audit: Audit,
    together: Together = in_turn,
) -> set[str]:
    """Add to the audit what is odd about the samples. Return the assays unfit for discovery."""
    names = [
        name
        for name, item in assays.items()
        if not item.assay.traits.binary
        and item.assay.discovery.sum() >= MIN_FEATURES
        and len(item.file_order) >= MIN_SAMPLES
    ]
    profiles = each(together, lambda name: _profile(assays[name], samples), names)
    before = len(audit.warnings)
    # Tumours with few copy-number changes are alike, and those with many are far from all others.
    screened = [name for name in profiles if not assays[name].assay.traits.alterations]
    _require_distinct({name: profiles[name] for name in screened}, len(assays))
    with threadpool_limits(1):  # Threads only slow down hundreds of small factorisations.
        with audit.divided(screened) as own:
            each(together, lambda n: _check_neighbours(n, profiles[n], own[n]), screened)
        if not screened:
            audit.note("Checks", note("duplicates_not_checked"))
        elif len(audit.warnings) == before:
            audit.note("Checks", note("no_duplicates", assays=screened))
        unfit = _check_copies(profiles, audit)
        unfit |= _check_labels(assays, profiles, samples, audit, together)
    audit.warnings += [note("assay_kept_out", assay=name) for name in sorted(unfit)]
    return unfit


def _profile(item: CheckedAssay, samples: pd.Index) -> pd.DataFrame:
    """Return z-scores of the most variable features, for the sorted samples that have the assay."""
    assay, rows = item.assay, np.sort(item.file_order)
    if len(chosen := np.flatnonzero(assay.discovery)) > MAX_FEATURES:
        spread = moments(assay.values[:: max(1, len(samples) // 200)]).variance[chosen]
        chosen = np.sort(chosen[np.argsort(-spread, kind="stable")[:MAX_FEATURES]])
    scores = standardise(select(assay.values, rows, chosen, in_memory=True)[:])
    scores[np.isnan(scores)] = 0
    return pd.DataFrame(scores, samples[rows], copy=False)


def _require_distinct(profiles: Mapping[str, pd.DataFrame], n_assays: int) -> None:
    """Refuse a cohort most of whose samples are one sample again, in every assay."""
    copies = []
    for profile in profiles.values():
        typical = np.median(profile[:: max(1, len(profile) // 100)], axis=0)
        apart = [np.square(block - typical).mean(axis=1) for block in blocks(profile.to_numpy())]
        copies.append(profile.index[np.concatenate(apart) < _SAME**2])
    most = [2 * len(names) > len(p) for names, p in zip(copies, profiles.values(), strict=True)]
    if sum(most) == n_assays:
        raise InputError(
            f"In {' and '.join(profiles)}, {len(copies[0]):,} samples are identical or nearly so "
            f"({listing(copies[0])}), which leaves too few to compare. Export the table again."
        )


def _check_copies(profiles: Mapping[str, pd.DataFrame], audit: Audit) -> set[str]:
    """Return the assays that copy another, under any name and scale; warn of a second platform."""
    copies = set()
    for a, b in combinations(profiles, 2):
        names = profiles[a].index.intersection(profiles[b].index).sort_values()[:200]
        if len(names) < MIN_SHARED:
            continue
        x, y = (standardise(profiles[name].loc[names].to_numpy()) for name in (a, b))
        x, y = sorted((x, y), key=lambda scores: scores.shape[1])
        alike = abs(x[:, :: max(1, x.shape[1] // 50)].T @ y) / len(names)
        second, best = np.sort(alike, axis=1)[:, -2:].T
        # Features that follow one strong subtype are as like many others as they are like one.
        if np.mean((best > DUPLICATE_CORRELATION) & (1 - best <= 0.3 * (1 - second))) <= 0.5:
            continue
        if np.median(best) > _COPY_CORRELATION:
            copies.add(b)
        code = "assay_copied" if b in copies else "assays_alike"
        audit.warnings.append(note(code, assays=[a, b]))
    return copies


def _neighbourhoods(scores: np.ndarray) -> Iterator[np.ndarray]:
    """Yield groups of samples among which near neighbours are likely to meet at least once.

    A small cohort is one group. A large one is cut into the leaves of several random projection
    trees (Dasgupta and Freund, 2008), so the time grows with the samples and not with their pairs.
    """
    if (n := len(scores)) <= _ALL_PAIRS:
        yield np.arange(n)
        return
    rng, depth = np.random.default_rng(0), int(np.log2(n / _LEAF))
    ends = scores[rng.integers(n, size=(2, _TREES * depth))]
    for tree in ((ends[0] - ends[1]) @ scores.T).reshape(_TREES, depth, n):
        groups = [np.arange(n)]
        for along in tree:
            groups = [h for g in groups for h in np.array_split(g[np.argsort(along[g])], 2)]
        yield from groups


def _check_neighbours(name: str, profile: pd.DataFrame, audit: Audit) -> None:
    """Warn of samples that are much closer to another, or further from all, than is usual."""
    # A large cohort is seen through fewer features.
    n, step = len(profile), -(-profile.size // _NEIGHBOUR_CELLS)
    scores = np.ascontiguousarray(profile.to_numpy()[:, :: min(step, _MOST_THINNING)])
    norms = (scores**2).sum(axis=1)
    nearest, (first, fifth) = np.empty(n, np.intp), np.full((2, n), np.inf)
    for group in _neighbourhoods(scores):
        members = scores[group]
        squared = norms[group, None] + norms[group] - 2 * (members @ members.T)
        np.fill_diagonal(squared, np.inf)
        closer = squared.min(axis=1) < first[group]
        nearest[group[closer]] = group[squared.argmin(axis=1)[closer]]
        squared.partition(4, axis=1)
        first[group] = np.minimum(first[group], squared[:, :5].min(axis=1))
        fifth[group] = np.minimum(fifth[group], squared[:, 4])

    own, first, fifth = np.arange(n), np.sqrt(first.clip(min=0)), np.sqrt(fifth.clip(min=0))
    correlation = 1 - first**2 / np.maximum(norms + norms[nearest], 1e-12)
    twins = (correlation > DUPLICATE_CORRELATION) & (first <= 0.4 * fifth)
    pairs = np.unique(np.sort(np.c_[own, nearest][twins]), axis=0)
    if len(pairs):
        names = [[note("sample_name", samples=profile.index[at]) for at in pair] for pair in pairs]
        worded = [note("sample_pair", first=first, second=second) for first, second in names]
        audit.warnings.append(note("duplicate_samples", assay=name, n=len(pairs), pairs=worded))
    # With many features distances vary little, so a smaller ratio is as telling.
    isolation = fifth / max(np.median(fifth), 1e-12)
    deviation = 1.48 * np.median(abs(isolation - 1))
    far = isolation > np.clip(1 + OUTLIER_DEVIATIONS * deviation, *OUTLIER_RATIOS)
    if far.any():
        audit.warnings.append(
            note("outlying_samples", assay=name, n=far.sum(), samples=profile.index[far])
        )


class _Components(NamedTuple):
    """An assay's leading components in its file's order, and the `rows` of the cohort named."""

    rows: np.ndarray
    scores: np.ndarray


def _check_labels(
    assays: Mapping[str, CheckedAssay],
    profiles: Mapping[str, pd.DataFrame],
    samples: pd.Index,
    audit: Audit,
    together: Together,
) -> set[str]:
    """Warn of mislabelled samples. Return the assay whose names are shifted, if that is plain."""
    pairs = [
        (a, b)
        for a, b in combinations(profiles, 2)
        if profiles[a].index.isin(profiles[b].index).sum() >= MIN_SHARED
    ]
    if not pairs:
        audit.note("Checks", note("swaps_not_checked"))
        return set()
    before = len(audit.warnings)
    components = each(together, lambda n: _components(profiles[n], assays[n].file_order), profiles)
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
    _check_swaps(components, sound, samples, audit)
    if len(audit.warnings) == before:
        code = "no_swaps" if vouched else "swaps_without_structure"
        audit.note("Checks", note(code, assays=sorted(vouched)))
    return set() if suspects[1:] else set(suspects)


def _components(profile: pd.DataFrame, file_order: np.ndarray) -> _Components:
    """Return the leading principal components, each with unit variance."""
    whole = profile.to_numpy()
    # The axes of a large cohort are learnt from an even spread of its samples.
    x = whole[:: -(-len(whole) // MAX_SWAP_SAMPLES)].clip(-4, 4)
    x -= (centre := x.mean(axis=0))
    rank = min(max(3, len(x) // 6), 20, min(x.shape) - 1)
    axes, variances = principal_components(x, rank)
    scores = np.concatenate([(block.clip(-4, 4) - centre) @ axes for block in blocks(whole)])
    return _Components(file_order, (scores / np.sqrt(variances))[file_order.argsort().argsort()])


def _shared(a: _Components, b: _Components) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return both assays' centred components on the samples that they share, and those rows."""
    at = np.full((2, max(a.rows.max(), b.rows.max()) + 1), -1)
    at[0, a.rows], at[1, b.rows] = np.arange(len(a.rows)), np.arange(len(b.rows))
    rows = np.flatnonzero((at >= 0).all(axis=0))
    rank = max(3, len(rows) // 6)
    x, y = (own.scores[:, :rank].take(at[i, rows], axis=0) for i, own in enumerate((a, b)))
    return x - x.mean(axis=0), y - y.mean(axis=0), rows


def _agreement(a: _Components, b: _Components) -> float:
    """Return the summed squared canonical correlations, standardised for unrelated assays."""
    if np.isin(a.rows, b.rows).sum() < MIN_SHARED // 2:
        return 0.0
    x, y, rows = _shared(a, b)
    n, p, q, cross = len(rows) - 1, x.shape[1], y.shape[1], x.T @ y
    xx, yy = (np.linalg.pinv(z.T @ z, 1e-6, hermitian=True) for z in (x, y))
    variance = 2 * p * q * (n - p) * (n - q) / (n**2 * (n - 1) * (n + 2))
    return float(((xx @ cross * (cross @ yy)).sum() - p * q / n) / np.sqrt(variance))


def _best_shift(own: _Components, other: _Components, as_named: float) -> int:
    """Return by how many places the names of `own` should move, all or from some point; or 0."""
    n = len(own.rows)
    trials = [(shift, slice(n)) for shift in range(-MAX_SHIFT, MAX_SHIFT + 1) if shift]
    for cut in (n // 4, n // 2, 3 * n // 4):
        trials += [(shift, part) for shift in (-1, 1) for part in (slice(cut), slice(cut, n))]
    moved = []
    for shift, part in trials:
        rows = own.rows.copy()
        rows[part] = np.roll(rows[part], shift)
        moved.append(_agreement(own._replace(rows=rows), other))
    # Files sorted by centre or class agree somewhat at any small shift, but best at none.
    best = int(np.argmax(moved))
    return trials[best][0] if moved[best] > max(CLEAR, as_named + CLEAR / 2) else 0


def _mismatch(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return minus the log-likelihood that row i of `x` and row j of `y` are one tumour."""
    n = len(x)
    leverage = (x**2).sum(axis=1, keepdims=True) + 1 / n
    residual = (y - x @ (x.T @ y)) / np.maximum(1 - leverage, 0.05)  # As if left out of the fit.
    spread, axes = np.linalg.eigh(residual.T @ residual / n)
    whiten = axes / np.sqrt(np.maximum(spread, 1e-3 / n))
    fitted, own = (y - residual) @ whiten, y @ whiten
    distance = (fitted**2).sum(axis=1, keepdims=True) + (own**2).sum(axis=1) - 2 * fitted @ own.T
    # Student's tails keep one odd tumour from looking mislabelled.
    freedom = 8
    return (freedom + y.shape[1]) / 2 * np.log1p(distance.clip(min=0) / freedom)


def _cheapest_matching(cost: np.ndarray) -> np.ndarray:
    """Return each row's column. Most cohorts are shown to be in order without a slow import."""
    # Only a cycle of renamings can lower the cost, and Bellman and Ford's rounds end if none does.
    change, best = cost - np.diag(cost)[:, None], np.zeros(len(cost), cost.dtype)
    for _ in range(5):
        if np.array_equal(best, best := (best[:, None] + change).min(axis=0)):
            return np.arange(len(cost))
    return best_matches(-cost)


def _check_swaps(
    components: Mapping[str, _Components],
    pairs: list[tuple[str, str]],
    cohort: pd.Index,
    audit: Audit,
) -> None:
    """Warn of samples that fit much better once their names are exchanged."""

    def costs(a: str, b: str) -> tuple[np.ndarray, pd.Index]:
        x, y, rows = _shared(components[a], components[b])
        x, y = np.linalg.qr(x)[0], np.linalg.qr(y)[0]
        return (_mismatch(x, y) + _mismatch(y, x).T) / 2, cohort[rows]

    partners: dict[str, str] = {}
    involved: dict[str, set[tuple[str, str]]] = {}
    for a, b in pairs:
        if np.isin(components[a].rows, components[b].rows).sum() > MAX_SWAP_SAMPLES:
            audit.note("Checks", note("swaps_too_many_samples", n=MAX_SWAP_SAMPLES))
            return
        cost, names = costs(a, b)
        # Each renaming must outweigh the number of others that could have been tried.
        cost[np.diag_indices_from(cost)] -= np.log(len(names)) + 2
        for own, other in zip(names, names[_cheapest_matching(cost)], strict=True):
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
