"""Kaplan-Meier curves by lifelines, with medians and restricted means as R's `survfit` has them."""

import warnings
from typing import NamedTuple

import numpy as np

from raypipe.stats.survival import FollowUp

_NEGLIGIBLE_WEIGHT = 2.0**-36


class Curve(NamedTuple):
    """Survival at time 0 and just after each distinct time, with a log-log Greenwood interval."""

    time: np.ndarray
    survival: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    at_risk: np.ndarray
    events: np.ndarray
    censored: np.ndarray

    def median(self) -> tuple[float, float, float]:
        """Return the median and its 95% interval, NaN where a curve stays above a half."""

        def crossing(curve: np.ndarray) -> float:
            reached, passed = self.time[curve <= 0.5 + 1e-9], self.time[curve < 0.5 - 1e-9]
            end = passed[0] if len(passed) else self.time[-1]
            return float(reached[0] + end) / 2 if len(reached) else np.nan

        return crossing(self.survival), crossing(self.lower), crossing(self.upper)

    def restricted_mean(self, horizon: float) -> tuple[float, float]:
        """Return the area under the curve up to `horizon`, and its standard error."""
        areas = self.survival * np.diff(self.time.clip(max=horizon), append=horizon)
        remaining = areas[::-1].cumsum()[::-1]
        left = self.at_risk - self.events
        variance = remaining**2 @ (self.events / np.where(left > 0, self.at_risk * left, np.inf))
        return float(remaining[0]), float(np.sqrt(variance))


def kaplan_meier(follow_up: FollowUp) -> Curve:
    """Estimate the survival of one group of patients."""
    from lifelines import KaplanMeierFitter  # Slow to import.

    times, at, leaving = np.unique(follow_up.time, return_inverse=True, return_counts=True)
    time, event, entry, weights = follow_up.time, follow_up.event, follow_up.entry, None
    if entry is not None:
        # lifelines refuses late entry if a risk set empties, so a weightless patient stays in all.
        time, event, entry = np.append(time, times[-1]), np.append(event, 0), np.append(entry, -1)
        weights = np.append(np.ones(len(follow_up)), _NEGLIGIBLE_WEIGHT)
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        fit = KaplanMeierFitter().fit(time, event, times, entry, weights=weights)
    survival = np.append(1, fit.survival_function_).round(10)
    interval = np.vstack([[1, 1], fit.confidence_interval_]).T
    lower, upper = np.where(survival > 0, interval, np.nan)
    events = np.append(0, np.bincount(at[follow_up.event], minlength=len(times)))
    at_risk = np.append(still_followed(follow_up, np.zeros(1)), follow_up.count_at_risk(times))
    censored = np.append(0, leaving) - events
    return Curve(np.append(0, times), survival, lower, upper, at_risk, events, censored)


def still_followed(follow_up: FollowUp, times: np.ndarray) -> np.ndarray:
    """Return the numbers at risk as a figure shows them: with those who enter at that very time."""
    entering = 0 if follow_up.entry is None else (follow_up.entry == times[:, None]).sum(axis=1)
    return follow_up.count_at_risk(times) + entering
