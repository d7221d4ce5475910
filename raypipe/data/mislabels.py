"""Sample names that disagree between assays: shifted by a few places, swapped, or unrelated.

Two assays of one tumour share structure. Each assay is reduced to its leading principal
components, and the names are judged by how well those of one assay predict the other's.
"""

from collections import Counter
from collections.abc import Mapping
from itertools import combinations

import numpy as np
import pandas as pd

from raypipe.data.audit import Audit, listing

MIN_SHARED = 20
MAX_SHIFT = 3
MAX_SWAP_SAMPLES = 5_000
# Agreement, in standard deviations above that of unrelated assays, that counts as real.
CLEAR = 6.0


def check_labels(profiles: Mapping[str, pd.DataFrame], audit: Audit) -> None:
    """Warn of mislabelled samples. Each profile has z-scores, with samples in its file's order."""
    pairs = [
        (a, b)
        for a, b in combinations(profiles, 2)
        if profiles[a].index.isin(profiles[b].index).sum() >= MIN_SHARED
    ]
    if not pairs:
        audit.note("Checks", "Shifts and swaps were not checked: that takes two sizeable assays.")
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
        audit.warnings.append(
            f"The sample names of {' or '.join(suspects)} look shifted by {places} place(s): moved "
            "along, they agree far better with the rest of the cohort. Check the file's header."
        )
    for name in sorted(components.keys() - {*suspects}):
        own = [agreement[pair] for pair in pairs if name in pair]
        if vouched and len(own) > 1 and max(own) < CLEAR / 3:
            audit.warnings.append(
                f"The samples of {name} show no likeness to those of the same names in the other "
                "assays. Either the names are mixed up or the assay holds other information."
            )
    _check_swaps(components, sound, audit)
    if len(audit.warnings) == before:
        audit.note(
            "Checks",
            f"No shifts or swaps were found among {listing(sorted(vouched))}."
            if vouched
            else "The assays share too little structure to show shifts or swaps.",
        )


def _components(profile: pd.DataFrame) -> pd.DataFrame:
    """Return the leading principal components, each with unit variance."""
    scores = profile.sort_index().clip(-4, 4)
    x = scores.to_numpy()
    x = x - x.mean(axis=0)
    rank = min(max(3, len(x) // 6), 20, min(x.shape) - 1)
    basis = x @ np.random.default_rng(0).standard_normal((x.shape[1], 2 * rank), np.float32)
    for _ in range(3):
        basis = np.linalg.qr(x @ (x.T @ basis))[0]
    projected = (basis.T @ x).astype(np.float64)
    leading = basis @ np.linalg.eigh(projected @ projected.T)[1][:, ::-1][:, :rank]
    return pd.DataFrame(leading * np.sqrt(len(x)), scores.index).loc[profile.index]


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

    found: dict[tuple[str, str], set[str]] = {}
    for a, b in pairs:
        x, y, names = _shared(components[a], components[b])
        if len(names) > MAX_SWAP_SAMPLES:
            audit.note("Checks", f"Swaps are not sought among over {MAX_SWAP_SAMPLES:,} samples.")
            return
        cost = (_mismatch(x, y) + _mismatch(y, x).T) / 2
        # Each renaming must outweigh the number of others that could have been tried.
        cost[np.diag_indices_from(cost)] -= np.log(len(names)) + 2
        partner = linear_sum_assignment(cost)[1]
        found[a, b] = set(names[partner != np.arange(len(names))])

    blamed: dict[str, list[str]] = {}
    for sample in sorted(set().union(*found.values())):
        involved = [pair for pair in found if sample in found[pair]]
        common = set(involved[0]).intersection(*involved[1:]) or set().union(*involved)
        blamed.setdefault(" or ".join(sorted(common)), []).append(sample)
    for assays, samples in blamed.items():
        audit.warnings.append(
            f"{len(samples)} sample(s) look swapped in {assays}, as they match the other assays "
            f"far better under one another's names: {listing(samples)}. Correct the names, or "
            "list them in `samples.exclude`."
        )
