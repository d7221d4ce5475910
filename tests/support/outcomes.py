"""Outcomes with gaps, and their losses as one would write them for autograd."""

import numpy as np
import torch

from raypipe.embedding.targets import Target
from tests.support.planted import follow_up


def random_target(kind, n):
    """Three classes, or follow-up with ties and late entry. About a quarter is unknown."""
    rng = np.random.default_rng(0)
    unknown = rng.random(n) < 0.25
    if kind == "classes":
        return Target.of_classes(np.where(unknown, -1, rng.integers(3, size=n)))
    followed = follow_up(rng, np.zeros(n), ties=True, entry=True)
    columns = np.where(unknown, np.nan, [followed.time, followed.event, followed.entry])
    return Target.of_follow_up(*columns)


def plain_outcome_loss(logits, target):
    seen, logits_seen = target.rows(target.known), logits[torch.tensor(target.known)]
    if target.time is None:
        classes = torch.tensor(seen.indicators.argmax(axis=1))
        total = torch.nn.functional.cross_entropy(logits_seen, classes, reduction="sum")
    else:
        total = sum(
            logits_seen[torch.tensor((seen.entry < time) & (time <= seen.time)), 0].logsumexp(0)
            - logits_seen[i, 0]
            for i, time in enumerate(seen.time)
            if seen.indicators[i, 0]
        )
    return total / len(logits)
