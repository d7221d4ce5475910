"""Subjects of an evaluation with given clusters."""

import numpy as np
import pandas as pd

from raypipe.data.cohort import Cohort, Outcomes
from raypipe.evaluation import Subject
from raypipe.evaluation.prognosis import prognosis
from raypipe.execution.work import Work
from tests.support.planted import follow_up, settings_of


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


def endpoint(rng, log_hazard, **options):
    return pd.DataFrame(vars(follow_up(rng, log_hazard, **options))).dropna(axis=1).astype(float)


def prognosis_of(scores, outcome, covariates=None):
    clinical = pd.DataFrame(covariates, index=outcome.index)
    outcomes = Outcomes(clinical, {"OS": outcome}, list(clinical))
    subject = Subject(
        None, outcomes, pd.DataFrame(scores).add_prefix("LF"), 1 + (scores[:, 0] > 0), {}
    )
    return prognosis(subject, "OS", settings_of(method="pca"), Work())
