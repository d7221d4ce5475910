"""Cohorts with a weak signal for `supervise` to find, and what a run reports of them.

Each cohort has 20 pathways of 25 genes, all led by factors that have nothing to do with the
outcome. Two classes differ a little in six pathways, and one has four times the other's hazard.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from raypipe.clustering import stage as cluster
from raypipe.config import Settings
from raypipe.data.cohort import Assay, Cohort, Outcomes
from raypipe.embedding import stage as embed
from raypipe.embedding.interface import Guidance
from raypipe.evaluation import Subject
from raypipe.evaluation.labels import agreement, classification
from raypipe.evaluation.out_of_fold import out_of_fold
from raypipe.evaluation.prognosis import prognosis
from raypipe.evaluation.survival import survival_by_cluster
from raypipe.execution.work import Work

_PATHWAYS, _GENES, _CARRIERS = 20, 25, 6


def simulate(seed: int, *, shuffled: bool = False, n: int = 150) -> tuple[Cohort, Outcomes]:
    """Return a cohort with the label ``class`` and the endpoint ``OS``."""
    rng, width = np.random.default_rng(seed), _PATHWAYS * _GENES
    classes = rng.integers(2, size=n)
    values = rng.normal(size=(n, width)) + rng.normal(size=(n, 15)) @ rng.normal(
        0, 0.15, (15, width)
    )
    values += rng.normal(size=(n, _PATHWAYS)).repeat(_GENES, axis=1) * rng.normal(0, 0.6, width)
    values[:, : _CARRIERS * _GENES] += classes[:, None] * rng.normal(0, 0.4, _CARRIERS * _GENES)
    names, samples = [f"G{j:03}" for j in range(width)], [f"P{i:04}" for i in range(n)]
    genes = pd.DataFrame({"feature": range(width), "gene": names})
    assay = Assay("expression", names, values.astype(np.float32), np.ones(width, bool), genes, "")
    members = np.arange(width).reshape(_PATHWAYS, _GENES)
    pathways = {f"pathway {i:02}": {"expression": columns} for i, columns in enumerate(members)}

    classes = rng.permutation(classes) if shuffled else classes
    death, lost = rng.exponential(4.0**-classes), rng.exponential(3, n)
    endpoint = pd.DataFrame(
        {"time": np.minimum(death, lost), "event": death < lost}, samples, dtype=float
    )
    outcomes = Outcomes(pd.DataFrame({"class": classes}, samples), {"OS": endpoint}, [], ["class"])
    return Cohort(samples, {"expression": assay}, pathways), outcomes


def settings_of(method: str | Sequence[str], supervise: str | None) -> Settings:
    """Return the settings of a quick run with two clusters."""
    chosen = {"method": method, "supervise": supervise, "k_max": 2}
    return Settings.model_validate({"protocol": "quick", "k": 2, "permutations": 0, **chosen})


def discover(cohort: Cohort, outcomes: Outcomes, settings: Settings) -> Subject:
    """Embed and cluster."""
    guidance = Guidance(outcomes if settings.supervise else None)
    fitted = embed.embed(cohort, settings, Work(), guidance)
    clusters = cluster.run_flat(cluster.Inputs(fitted, cohort), settings, Work()).labels
    return Subject(cohort, outcomes, fitted.scores.iloc[:, 1:], clusters, {2: clusters}, fitted)


def reported(subject: Subject, outcome: str, settings: Settings) -> dict[str, Any]:
    """Return what a run reports of one outcome, and what its clusters would show in sample."""
    unseen = out_of_fold(subject, settings, Work())
    if outcome in subject.outcomes.labels:
        return {
            "auc": classification(subject, outcome, settings, Work()).summary["auc"],
            "ari": agreement(unseen, outcome).summary["ari"],
            "ari in sample": agreement(subject, outcome).summary["ari"],
        }
    return {
        "c_index": prognosis(subject, outcome, settings, Work(), unseen).summary["c_index"],
        "p": survival_by_cluster(unseen, outcome, settings).summary["p_value"],
        "p in sample": survival_by_cluster(subject, outcome, settings).summary["p_value"],
    }
