"""An outcome that supervises a network, and its term in the loss."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

SUPERVISION = 1.0
"""The term's weight, beside half the squared error of a feature of variance 1."""

_PULL_PER_PATIENT, _MOST_PULL = 0.1, 100


class Target(NamedTuple):
    """Samples in rows.

    Attributes
    ----------
    known
        Whether a sample has the outcome. One that has not adds nothing to the loss.
    indicators
        A column of 0 and 1 for each class, or one for the event.
    time, entry
        As in `FollowUp`, or None for classes.
    """

    known: np.ndarray
    indicators: np.ndarray
    time: np.ndarray | None = None
    entry: np.ndarray | None = None

    @classmethod
    def of_classes(cls, codes: np.ndarray) -> Target:
        """Take classes from 0, with −1 where unknown."""
        classes = np.arange(max(codes.max(), 0) + 1)
        return cls(codes >= 0, (codes[:, None] == classes).astype(np.float32))

    @classmethod
    def of_follow_up(cls, time: np.ndarray, event: np.ndarray, entry: np.ndarray) -> Target:
        """Take follow-up with NaN where unknown."""
        known = (entry < time) & ~np.isnan(event)
        return cls(known, (known & (event == 1))[:, None].astype(np.float32), time, entry)

    @property
    def rates(self) -> np.ndarray:
        """The share of samples in each class, or with the event. It is never 0."""
        return (self.indicators.sum(axis=0) + 0.5) / len(self.known)

    def rows(self, positions: np.ndarray) -> Target:
        """Return some of the samples."""
        return Target._make(None if part is None else part[positions] for part in self)

    def residuals(self) -> np.ndarray:
        """Return `indicators` less what is expected of anyone, with a total variance of 1.

        For follow-up these are martingale residuals. They are 0 where the outcome is unknown.
        """
        seen, residuals = self.indicators[self.known], np.zeros_like(self.indicators)
        if not seen.any():
            return residuals
        expected = seen.mean(axis=0)
        if self.time is not None and self.entry is not None:
            from raypipe.stats.survival import FollowUp  # scipy.stats is slow to import.

            follow_up = FollowUp(self.time, self.indicators[:, 0] == 1, self.entry)[self.known]
            hazard = follow_up.event_counts / follow_up.sum_at_risk(np.ones(len(seen)))
            expected = follow_up.sum_while_at_risk(hazard)[:, None]
        residuals[self.known] = seen - expected
        return residuals / max(float(np.square(residuals).sum(axis=1).mean()) ** 0.5, 1e-6)

    def pull(self) -> np.ndarray:
        """Return the P of supervised PCA, which takes the components of ``Xᵀ (I + P Pᵀ) X``.

        Variance along the outcome counts more the more patients have it, so that a chance
        association draws no more than a tenth of the total variance.
        """
        pull = min(_PULL_PER_PATIENT * int(self.known.sum()), _MOST_PULL)
        return self.residuals() * (pull / len(self.known)) ** 0.5


def outcome_gradient(logits: Tensor, target: Target) -> Tensor:
    """Return the gradient of −log likelihood per sample of a batch, in the shape of `logits`.

    Samples without the outcome add nothing. Risk sets lie within the batch, with Breslow's ties.

    Parameters
    ----------
    logits
        Shape ``(n, n_classes, n_models)``. Follow-up has one class, the log of the hazard ratio.
    """
    known, indicators = logits.new_tensor(target.known), logits.new_tensor(target.indicators)
    if target.time is None or target.entry is None:
        expected = logits.softmax(dim=1) * known[:, None, None]
    else:
        times = target.time[target.indicators[:, 0] == 1, None]
        at_risk = logits.new_tensor((target.entry < times) & (times <= target.time)) * known
        risks = (logits - logits.amax(dim=0)).clamp_min(-60).exp()[:, 0]
        expected = (risks * (at_risk.T @ (at_risk @ risks).reciprocal()))[:, None]
    return (expected - indicators[:, :, None]) / len(logits)


def first_head(scores: Tensor, target: Target, *, jointly: bool = False) -> tuple[Tensor, Tensor]:
    """Return slopes and intercepts after one Newton step from zero, for each score alone.

    Parameters
    ----------
    scores
        Shape ``(n, n_scores)``. The results are ``(n_classes, n_scores)``.
    jointly
        Take the scores as the uncorrelated terms of one model, with one intercept for each class.
    """
    rates = scores.new_tensor(target.rates)[:, None]
    mean = scores.mean(dim=0)
    gradient = outcome_gradient(rates.log().expand(len(scores), -1, 1), target)[:, :, 0]
    information = rates * (scores.var(dim=0, correction=0) + 1e-4)
    slopes = -(gradient.T @ (scores - mean)) / information
    return slopes, rates[:, 0].log() - slopes @ mean if jointly else rates.log() - slopes * mean
