"""Bayesian search for a network's settings, in rounds of fixed size.

The first round is drawn at random. Optuna's TPE sampler proposes each later round from all earlier
ones, and a round is evaluated side by side, so no proposal depends on which fit ended first.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self, TypeVar

from raypipe.execution.work import Work
from raypipe.storage.records import Parts, Record, Stored

_STUDIES_PER_TASK = 4

Shared = TypeVar("Shared")
Point = Mapping[str, float | str]
"""A value for each setting that is searched."""


class Interval(NamedTuple):
    """The numbers from `low` to `high`, whole ones if both are `int`."""

    low: float
    high: float
    log: bool = False


Range = Interval | list[int] | list[str]
"""What one setting may be."""


class Study(NamedTuple):
    """One search of a `space`. It starts with the point `first`, if there is one."""

    name: str
    space: Mapping[str, Range]
    seed: int
    first: Point | None = None


class Proposal(NamedTuple):
    """A point to evaluate, the name of the study that proposes it, and its `lowest` loss so far."""

    study: str
    point: Point
    lowest: float = math.inf


class Score(NamedTuple):
    """How a network did on held-out samples: its `loss` after its best number of `epochs`.

    A method may add its `gain` over predicting the mean, and the `history` of its training.
    """

    loss: float
    epochs: int
    gain: float = math.nan
    history: Sequence[Sequence[float]] = ()


class Evaluation(NamedTuple):
    """A point and its score."""

    point: Point
    score: Score


@dataclass(frozen=True)
class _Round(Record):
    proposals: list[Proposal]
    scores: list[Score]

    def to_parts(self) -> Parts:
        return {"proposals": self.proposals, "scores": self.scores}

    @classmethod
    def from_parts(cls, parts: Stored) -> Self:
        proposals, scores = map(Proposal._make, parts["proposals"]), parts["scores"]
        return cls(list(proposals), list(map(Score._make, scores)))


class _Request(NamedTuple):
    """Studies with their evaluations so far, which are each to make `size` more."""

    studies: Sequence[tuple[Study, list[Evaluation]]]
    size: int


class _Points(NamedTuple):
    by_study: Sequence[Sequence[Point]]


Objective = Callable[[Shared, Sequence[Proposal], Work], list[Score]]
"""A module-level function that scores each proposal of a round, and spreads the fits over work."""


def minimise(
    name: str,
    objective: Objective[Shared],
    shared: Shared,
    groups: Sequence[Sequence[Study]],
    round_sizes: Sequence[int],
    work: Work,
) -> dict[str, list[Evaluation]]:
    """Run every study, and return each one's evaluations in the order of their proposal.

    Parameters
    ----------
    groups
        The studies of a group are evaluated together, so that their fits can be stacked. No group
        waits for another.
    round_sizes
        How many points each study evaluates in each round.
    """
    proposers = [partial(_next_round, group, round_sizes) for group in groups]
    rounds = work.search(name, _evaluate, (objective, shared), proposers, rounds=len(round_sizes))
    return _by_study([one for group in rounds for one in group])


def round_sizes(evaluations: int, size: int) -> list[int]:
    """Cut `evaluations` into rounds of `size`. The last may be smaller."""
    return [min(size, evaluations - done) for done in range(0, evaluations, size)]


def propose(study: Study, history: Sequence[Evaluation], n: int) -> list[Point]:
    """Return the study's next `n` points."""
    import optuna  # It is slow to import, and a fit without a search has no use for it.
    from optuna import distributions

    space: dict[str, distributions.BaseDistribution] = {}
    for name, allowed in study.space.items():
        if isinstance(allowed, list):
            space[name] = distributions.CategoricalDistribution(allowed)
        elif isinstance(allowed.low, int) and isinstance(allowed.high, int):
            space[name] = distributions.IntDistribution(allowed.low, allowed.high, allowed.log)
        else:
            space[name] = distributions.FloatDistribution(*allowed)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    seed = (study.seed + len(history)) % 2**32
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=1, constant_liar=True)
    sampled = optuna.create_study(sampler=sampler)
    sampled.add_trials(
        optuna.trial.create_trial(
            params={name: point[name] for name in space},
            distributions=space,
            value=score.loss if math.isfinite(score.loss) else math.inf,
        )
        for point, score in history
    )
    first = [] if history or study.first is None else [study.first]
    return first + [sampled.ask(space).params for _ in range(n - len(first))]


def _next_round(
    studies: Sequence[Study], sizes: Sequence[int], earlier: Sequence[_Round]
) -> _Request:
    histories = _by_study(earlier)
    return _Request([(one, histories.get(one.name, [])) for one in studies], sizes[len(earlier)])


def _ask(size: int, studies: Sequence[tuple[Study, list[Evaluation]]], device: str) -> _Points:
    return _Points([propose(study, history, size) for study, history in studies])


def _evaluate(job: tuple[Objective[Shared], Shared], request: _Request, work: Work) -> _Round:
    """Propose a round and score it. Both happen in its trial, so no other search waits."""
    (objective, shared), (studies, size) = job, request
    items = [studies[i : i + _STUDIES_PER_TASK] for i in range(0, len(studies), _STUDIES_PER_TASK)]
    # Only a search for each of many pathways has enough to propose for that to be worth spreading.
    asked = (work if items[1:] else Work()).map("proposals", _ask, size, items, stacked=False)
    by_study = zip(studies, (points for one in asked for points in one.by_study), strict=True)
    proposals = [
        Proposal(study.name, point, min([math.inf, *(one.score.loss for one in history)]))
        for (study, history), points in by_study
        for point in points
    ]
    return _Round(proposals, objective(shared, proposals, work))


def _by_study(rounds: Sequence[_Round]) -> dict[str, list[Evaluation]]:
    histories: dict[str, list[Evaluation]] = {}
    for one in rounds:
        for (study, point, _), score in zip(one.proposals, one.scores, strict=True):
            histories.setdefault(study, []).append(Evaluation(point, score))
    return histories
