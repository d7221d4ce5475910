import numpy as np

from raypipe.embedding.search import Evaluation, Interval, Score, Study, minimise, propose
from raypipe.execution.work import Work

STUDY = Study("line", {"x": Interval(0.0, 1.0)}, seed=1)


def test_proposals_follow_the_history_and_nothing_else():
    history = [Evaluation({"x": x}, Score(abs(x - 0.2), 1)) for x in np.linspace(0, 1, 30).tolist()]
    history[-1] = history[-1]._replace(score=Score(np.nan, 1))

    proposals = propose(STUDY, history, 5)

    assert proposals == propose(STUDY, history, 5)
    assert len({point["x"] for point in proposals}) == 5
    assert np.median([abs(point["x"] - 0.2) for point in proposals]) < 0.15


def distance_from_a_corner(_, proposals, work):
    return [
        Score(float(np.hypot(point["x"] - 0.8, point["y"] - 0.1)), 1) for _, point, _ in proposals
    ]


def test_the_search_beats_random_draws_at_the_same_budget():
    square = dict.fromkeys("xy", Interval(0.0, 1.0))
    studies = [Study(str(seed), square, 100 * seed) for seed in range(20)]

    found = minimise("corner", distance_from_a_corner, None, [studies], [6] * 4, Work())

    losses = np.array([[score.loss for _, score in history] for history in found.values()])
    draws = np.hypot(*(np.random.default_rng(0).random((2000, 24, 2)) - [0.8, 0.1]).T)
    assert losses.min(axis=1).mean() < 0.7 * draws.min(axis=0).mean()


def test_the_second_round_already_depends_on_the_losses_of_the_first():
    def second_round(sign):
        history = [Evaluation({"x": x}, Score(sign * x, 1)) for x in (0.1, 0.5, 0.9)]
        seeds = (STUDY._replace(seed=seed) for seed in range(20))
        return np.mean([propose(study, history, 1)[0]["x"] for study in seeds])

    assert second_round(1) < 0.4 < 0.6 < second_round(-1)
