"""Subjects of an evaluation with given clusters."""

import numpy as np
import pandas as pd

from raypipe.data.cohort import Cohort, Outcomes
from raypipe.evaluation import Subject


def subject_of(clusters, clinical=None, endpoints=None, *, cohort=None, **outcomes):
    """`endpoints` holds `FollowUp`s."""
    index = range(len(clusters))
    cohort = cohort or Cohort([f"P{i:04}" for i in index], {})
    frames = {
        name: pd.DataFrame({"time": e.time, "event": e.event, "entry": e.entry})
        .dropna(axis=1)
        .astype(float)
        for name, e in (endpoints or {}).items()
    }
    known = Outcomes(pd.DataFrame(clinical, index=index), frames, **outcomes)
    return Subject(cohort, known, pd.DataFrame(index=index), np.asarray(clusters), {})
