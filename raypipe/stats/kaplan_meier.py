"""Kaplan-Meier curves, with medians and restricted means as R's `survfit` has them."""

from typing import NamedTuple

import numpy as np

from raypipe.stats.survival import Z_95, FollowUp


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
        variance = remaining**2 @ _greenwood(self.at_risk, self.events)
        return float(remaining[0]), float(np.sqrt(variance))


def _greenwood(at_risk: np.ndarray, events: np.ndarray) -> np.ndarray:
    """Return what each time adds to the variance of the log of survival."""
    return events / np.where(at_risk > events, at_risk * (at_risk - events), np.inf)


def kaplan_meier(follow_up: FollowUp) -> Curve:
    """Estimate the survival of one group of patients."""
    times, at, leaving = np.unique(follow_up.time, return_inverse=True, return_counts=True)
    events = np.append(0, np.bincount(at[follow_up.event], minlength=len(times)))
    at_risk = np.append(still_followed(follow_up, np.zeros(1)), follow_up.count_at_risk(times))
    survival = np.cumprod(1 - events / at_risk.clip(1)).round(10)
    with np.errstate(all="ignore"):
        error = np.sqrt(_greenwood(at_risk, events).cumsum()) / -np.log(survival)
        interval = survival ** np.exp([Z_95 * error, -Z_95 * error])
    lower, upper = np.where(survival > 0, interval, np.nan)
    censored = np.append(0, leaving) - events
    return Curve(np.append(0, times), survival, lower, upper, at_risk, events, censored)


def still_followed(follow_up: FollowUp, times: np.ndarray) -> np.ndarray:
    """Return the numbers at risk as a figure shows them: with those who enter at that very time."""
    entering = 0 if follow_up.entry is None else (follow_up.entry == times[:, None]).sum(axis=1)
    return follow_up.count_at_risk(times) + entering
