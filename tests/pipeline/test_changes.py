import numpy as np
import pandas as pd
import pytest

from raypipe.clustering.partition import Clustering
from raypipe.config import Settings
from raypipe.data.cohort import Assay, Cohort
from raypipe.execution.work import Work
from raypipe.pipeline import changes

GROUPS = np.tile([1, 2, 3], 60)


def measured(seed, n_features=400):
    """Weak subtypes, whose centres are so noisy that an uncorrected distance would flag them."""
    rng = np.random.default_rng(seed)
    centres = rng.normal(0, 0.3, (4, n_features))
    values = centres[GROUPS] + rng.normal(size=(len(GROUPS), n_features))
    return np.where(rng.random(values.shape) < 0.05, np.nan, values), centres


def compared(values, then, now):
    """Compare two numberings, in which 0 marks a patient who is absent."""
    inputs = {}
    for role, numbers in {"earlier_": then, "": now}.items():
        at = np.flatnonzero(numbers)
        samples, features = [f"p{i:03}" for i in at], [f"f{i:03}" for i in range(values.shape[1])]
        used = np.ones(len(features), bool)
        assay = Assay("other", features, values[at].astype(np.float32), used, pd.DataFrame(), "")
        inputs[f"{role}cohort"] = Cohort(samples, {"other": assay})
        clusters = pd.DataFrame({"sample": samples, "cluster": numbers[at]})
        inputs[f"{role}clustering"] = Clustering(clusters, None, [], np.empty(0))
    return changes.run(changes.Inputs(**inputs), Settings(), Work())


@pytest.mark.parametrize("seed", range(3))
def test_drift_is_the_planted_shift_and_not_the_noise_of_new_patients(seed):
    (values, centres), early = measured(seed), np.arange(180) < 90
    values[~early & (GROUPS == 2)] += 0.5

    found = compared(values, GROUPS * early, GROUPS)

    nearest = min(np.linalg.norm(centres[2] - centres[other]) for other in (1, 3))
    planted = np.linalg.norm(np.full(400, 0.5 / 2)) / nearest
    assert found.tables["subtype_changes"]["drift"][1] == pytest.approx(planted, rel=0.2)
    assert found.summary["refresh"]["drifted"] == [2]
    assert "Subtype 2 has drifted" in str(found.warnings[0])


def test_patients_splits_and_merges_are_told_apart():
    then, now = GROUPS.copy(), np.where(GROUPS == 3, 2, GROUPS)
    now[0:60:3] = 4
    then[177], now[178] = 0, 0

    found = compared(measured(0)[0], then, now)

    summary, flows = found.summary["refresh"], found.tables["transitions"]
    assert [summary[kind] for kind in ("added", "withdrawn", "moved")] == [1, 1, 80]
    assert summary["splits"] == [{"from": 1, "into": [1, 4]}]
    assert summary["merges"] == [{"from": [2, 3], "into": 2}]
    assert found.tables["subtype_changes"]["change"].tolist() == ["kept", "kept", "ended", "new"]
    expected = pd.DataFrame({"then": then, "now": now}).value_counts().to_dict()
    assert {(a, b): n for a, b, n in flows.fillna(0).to_numpy()} == expected


def test_a_few_patients_who_move_are_no_event():
    now = GROUPS.copy()
    now[:3] = [2, 3, 1]

    found = compared(measured(0)[0], GROUPS, now)

    assert found.tables["patient_changes"]["sample"].tolist() == ["p000", "p001", "p002"]
    assert found.warnings == []
