"""The k-sample log-rank test, with its p-value by permutation.

The statistic is (O − E)ᵀ V⁻ (O − E), with the hypergeometric covariance V. Its χ² approximation
fails for small groups, so the p-value comes from permuting the groups. V is recomputed for each
permutation, which keeps the test valid in large cohorts whose groups differ in censoring.
"""

from typing import NamedTuple

import numpy as np
from scipy.stats import chi2

from raypipe.methods.survival import FollowUp

_BLOCK_ELEMENTS = 1 << 20


class LogRank(NamedTuple):
    """A test's result. `observed` and `expected` count events in each group, in sorted order."""

    statistic: float
    p_value: float
    p_value_asymptotic: float
    observed: np.ndarray
    expected: np.ndarray


def logrank_test(
    follow_up: FollowUp, groups: np.ndarray, *, permutations: int, rng: np.random.Generator
) -> LogRank:
    """Test whether two or more groups, with at least one event among them, share one hazard."""
    names, codes = np.unique(groups, return_inverse=True)
    statistic, observed, expected = (part[0] for part in _statistics(follow_up, codes[:, None]))
    block = max(1, _BLOCK_ELEMENTS // (len(codes) * len(names)))
    as_large = 0
    for start in range(0, permutations, block):
        shuffled = rng.permuted(np.tile(codes, (min(block, permutations - start), 1)), axis=1)
        as_large += int((_statistics(follow_up, shuffled.T)[0] >= statistic - 1e-8).sum())
    freedom = max(int((expected > 0).sum()) - 1, 1)
    return LogRank(
        float(statistic),
        (as_large + 1) / (permutations + 1),
        float(chi2.sf(statistic, freedom)),
        observed,
        expected,
    )


def _statistics(follow_up: FollowUp, codes: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the statistic, O and E for each column of `codes`."""
    members = np.eye(codes.max() + 1)[codes]
    at_risk = follow_up.sum_at_risk(np.ones(len(follow_up)))
    share = (follow_up.sum_at_risk(members) / at_risk[:, None, None]).transpose(1, 2, 0)
    events = follow_up.event_counts
    observed, expected = members[follow_up.event].sum(axis=0), share @ events
    weighted = share * (events * (at_risk - events) / np.maximum(at_risk - 1, 1))
    # V is singular, and O − E lies in its range: a slight ridge gives the pseudo-inverse's answer.
    diagonal = (weighted.sum(axis=2, keepdims=True) + 1e-10) * np.eye(share.shape[1])
    excess = (observed - expected)[..., None]
    solved = np.linalg.solve(diagonal - weighted @ share.mT, excess)
    return (excess * solved).sum(axis=(1, 2)), observed, expected
