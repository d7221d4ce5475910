import numpy as np

from raypipe.embedding.search import Evaluation, Interval, Score, Study, propose

STUDY = Study("line", {"x": Interval(0.0, 1.0)}, seed=1)


def test_proposals_follow_the_history_and_nothing_else():
    history = [Evaluation({"x": x}, Score(abs(x - 0.2), 1)) for x in np.linspace(0, 1, 30).tolist()]
    history[-1] = history[-1]._replace(score=Score(np.nan, 1))

    proposals = propose(STUDY, history, 5)

    assert proposals == propose(STUDY, history, 5)
    assert len({point["x"] for point in proposals}) == 5
    assert np.median([abs(point["x"] - 0.2) for point in proposals]) < 0.15
