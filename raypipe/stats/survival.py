"""Censored follow-up, with the log-rank test and Harrell's c-index.

The statistic is (O − E)ᵀ V⁻ (O − E), with the hypergeometric covariance V. Its χ² approximation
fails for small groups, so the p-value comes from permuting the groups, unless each of them expects
`MANY_EVENTS`. V is recomputed for each permutation, which keeps the test valid in large cohorts
whose groups differ in censoring.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import chdtrc, ndtri

from raypipe.stats.group_tests import ENOUGH, monte_carlo, shuffles

Z_95 = float(ndtri(0.975))
MAX_COMPARED = 500
MANY_EVENTS = 100
"""From this many events, a test's χ² distribution is trusted."""


@dataclass(frozen=True)
class FollowUp:
    """Each patient is at risk after `entry`, up to and including `time`.

    Attributes
    ----------
    time, entry
        Shape ``(n_patients,)``. Without `entry`, everyone is at risk from the start.
    event
        Boolean: whether follow-up ended in the event.
    """

    time: np.ndarray
    event: np.ndarray
    entry: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.time)

    def __getitem__(self, patients: np.ndarray) -> "FollowUp":
        entry = None if self.entry is None else self.entry[patients]
        return FollowUp(self.time[patients], self.event[patients], entry)

    @cached_property
    def _ties(self) -> tuple[np.ndarray, np.ndarray]:
        return np.unique(self.time[self.event], return_counts=True)

    @property
    def event_times(self) -> np.ndarray:
        """The distinct times of events, in order."""
        return self._ties[0]

    @property
    def event_counts(self) -> np.ndarray:
        """The number of events at each of `event_times`."""
        return self._ties[1]

    @cached_property
    def event_positions(self) -> np.ndarray:
        """For each patient with an event, the position of its time in `event_times`."""
        return np.searchsorted(self.event_times, self.time[self.event])

    @cached_property
    def spans(self) -> tuple[np.ndarray | None, np.ndarray]:
        """How many of `event_times` have passed at each patient's entry, if any, and exit."""
        times = self.event_times
        first = None if self.entry is None else np.searchsorted(times, self.entry, side="right")
        return first, np.searchsorted(times, self.time, side="right")

    def count_at_risk(self, times: np.ndarray) -> np.ndarray:
        """Return the number of patients at risk at each of `times`."""
        entered = len(self) if self.entry is None else np.searchsorted(np.sort(self.entry), times)
        return entered - np.searchsorted(np.sort(self.time), times)

    @cached_property
    def events(self) -> "Events":
        """The events in order of time, and how they are tied."""
        counts = self.event_counts
        firsts, time_of = counts.cumsum() - counts, np.repeat(np.arange(len(counts)), counts)
        return Events(
            time_of, firsts, (np.arange(len(time_of)) - firsts[time_of]) / counts[time_of]
        )

    @cached_property
    def _changes(self) -> sparse.csc_array:
        """Who joins (1) and leaves (−1) the risk set, from the last event time to the first."""
        first, last = self.spans
        joining = self._by_time(len(self.event_times) - last, last > 0)
        if first is None:
            return joining
        return joining - self._by_time(len(self.event_times) - first, first > 0)

    @cached_property
    def _ending(self) -> sparse.csc_array:
        return self._by_time(self.spans[1] - 1, self.event)

    def _by_time(self, positions: np.ndarray, counted: np.ndarray) -> sparse.csc_array:
        cells = np.ones(counted.sum()), positions[counted], np.append(0, counted.cumsum())
        return sparse.csc_array(cells, shape=(len(self.event_times), len(self)))

    def sum_at_risk(self, values: np.ndarray) -> np.ndarray:
        """Sum `values`, a row for each patient, over each event time's risk set."""
        return (self._changes @ values).cumsum(axis=0)[::-1]

    def sum_at_events(self, values: np.ndarray) -> np.ndarray:
        """Sum `values`, with patients on its first axis, over each event's risk set.

        Efron's share of the events that are tied with it is taken off.
        """
        flat, (time_of, firsts, tied) = values.reshape(len(values), -1), self.events
        sums = self.sum_at_risk(flat)
        if len(firsts) < len(time_of):
            sums, shared = sums[time_of], (self._ending @ flat)[time_of]
            sums -= np.multiply(shared, tied[:, None], out=shared)
        return sums.reshape(len(sums), *values.shape[1:])

    def sum_while_at_risk(self, values: np.ndarray) -> np.ndarray:
        """Sum `values`, with event times on its first axis, over each patient's time at risk."""
        running, (first, last) = np.cumulative_sum(values, axis=0, include_initial=True), self.spans
        return running[last] if first is None else running[last] - running[first]


class Events(NamedTuple):
    """The events of a `FollowUp` in order of time.

    Attributes
    ----------
    time_of, firsts
        Each event's position in `event_times`, and the first event of each of those.
    tied
        l / d for the l-th of d events at one time, from 0.
    """

    time_of: np.ndarray
    firsts: np.ndarray
    tied: np.ndarray


class LogRank(NamedTuple):
    """A test's result. `observed` and `expected` count events in each group, in sorted order.

    `permutations` is the most that were allowed, or 0 if the p-value is the asymptotic one.
    """

    statistic: float
    p_value: float
    p_value_asymptotic: float
    observed: np.ndarray
    expected: np.ndarray
    permutations: int


def logrank_test(
    follow_up: FollowUp,
    groups: np.ndarray,
    *,
    permutations: int,
    rng: np.random.Generator,
    stop_early: bool = False,
) -> LogRank:
    """Test whether two or more groups, with at least one event among them, share one hazard.

    With `stop_early`, a large p-value is taken from fewer permutations.
    """
    names, codes = np.unique(groups, return_inverse=True)
    statistic, observed, expected = (part[0] for part in _statistics(follow_up, codes[None]))
    asymptotic = float(chdtrc(max(int((expected > 0).sum()) - 1, 1), max(statistic, 0)))
    if expected.min() >= MANY_EVENTS:
        return LogRank(float(statistic), asymptotic, asymptotic, observed, expected, 0)
    (p_value,) = monte_carlo(
        statistic,
        lambda size, _: _statistics(follow_up, shuffles(codes, size, rng))[0],
        limit=permutations,
        elements=4 * len(codes) * len(names),
        enough=ENOUGH if stop_early else permutations,
    )
    return LogRank(float(statistic), float(p_value), asymptotic, observed, expected, permutations)


def _statistics(follow_up: FollowUp, codes: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the statistic, O and E for each row of `codes`."""
    events, (first, last) = follow_up.event_counts, follow_up.spans
    shape, n_times = (len(codes), codes[0].max() + 1), len(events)
    cells = codes + shape[1] * np.arange(shape[0])[:, None]

    def beyond(passed: np.ndarray) -> np.ndarray:
        """Count each group's patients for whom each event time is among those `passed`."""
        bins = (cells * (n_times + 1) + (n_times - passed)).ravel()
        counts = np.bincount(bins, minlength=shape[0] * shape[1] * (n_times + 1))
        return counts.reshape(*shape, -1)[..., :-1].cumsum(axis=2)[..., ::-1]

    members = beyond(last) if first is None else beyond(last) - beyond(first)
    at_risk = members[0].sum(axis=0)
    share = members / at_risk
    observed = np.bincount(cells[:, follow_up.event].ravel(), minlength=shape[0] * shape[1])
    observed, expected = observed.reshape(shape), share @ events.astype(float)
    weighted = share * (events * (at_risk - events) / np.maximum(at_risk - 1, 1))
    # V is singular, and O − E lies in its range: a slight ridge gives the pseudo-inverse's answer.
    diagonal = (weighted.sum(axis=2, keepdims=True) + 1e-10) * np.eye(share.shape[1])
    excess = (observed - expected)[..., None]
    solved = np.linalg.solve(diagonal - weighted @ share.mT, excess)
    return (excess * solved).sum(axis=(1, 2)), observed, expected


def comparable_pairs(follow_up: FollowUp) -> np.ndarray:
    """Return whether j was at risk at i's event and outlived it, ``(n_events, n_patients)``."""
    when = follow_up.time[follow_up.event, None]
    pairs = (follow_up.time > when) | ((follow_up.time == when) & ~follow_up.event)
    return pairs if follow_up.entry is None else pairs & (follow_up.entry < when)


def pair_counts(
    risks: np.ndarray, follow_up: FollowUp, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Count the concordant pairs, a tie in risk as half, and the comparable pairs.

    The index is their ratio. Adding the counts of several folds compares no patients across folds.
    Over `MAX_COMPARED` patients are split into groups of at most that many and compared within
    those, which keeps time and memory linear and costs next to no precision.

    Parameters
    ----------
    risks
        Higher for an earlier event, shape ``(n_models, n_patients)``.
    weights
        How often each patient counts in each resample, shape ``(n_resamples, n_patients)``.

    Returns
    -------
    Shapes ``(n_models, n_resamples)`` and ``(n_resamples,)``; one resample without `weights`.
    """
    # Single precision is exact for the pairs of one group.
    counts = (np.ones((1, len(follow_up))) if weights is None else weights).astype(np.float32)
    n_groups = max(1, -(-len(follow_up) // MAX_COMPARED))
    groups = (np.arange(first, len(follow_up), n_groups) for first in range(n_groups))
    found = [_within(risks[:, group], follow_up[group], counts[:, group]) for group in groups]
    concordant, pairs = (np.sum(part, axis=0, dtype=float) for part in zip(*found, strict=True))
    return concordant, pairs


def _within(
    risks: np.ndarray, follow_up: FollowUp, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    pairs = comparable_pairs(follow_up)

    def total(scores: np.ndarray) -> np.ndarray:
        return np.vecdot(counts[:, follow_up.event] @ scores.astype(np.float32), counts)

    ordered = (np.sign(risk[follow_up.event, None] - risk) for risk in risks)
    return np.array([total(pairs * (sign + 1) / 2) for sign in ordered]), total(pairs)
