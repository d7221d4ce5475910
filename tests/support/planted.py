"""Small cohorts with planted subtypes, and the stages run on them in this process."""

import numpy as np
import pandas as pd

from raypipe.clustering import stage as cluster
from raypipe.clustering.partition import Assigner, Clustering
from raypipe.config import Settings
from raypipe.data.cohort import Assay, Cohort
from raypipe.embedding import stage as embed
from raypipe.execution.work import Work
from raypipe.explanation.explainer import Inputs
from raypipe.stats.scaling import directions
from raypipe.stats.survival import FollowUp


def assay(values, kind="other"):
    names = [f"G{i:05}" for i in range(values.shape[1])]
    genes = pd.DataFrame({"feature": np.arange(len(names)), "gene": names})
    return Assay(kind, names, values.astype(np.float32), np.ones(len(names), bool), genes, "")


def cohort_of(**matrices):
    """An assay named after a kind has that kind."""
    kinds = ("expression", "mutations", "copy_number")
    assays = {k: assay(v, k if k in kinds else "other") for k, v in sorted(matrices.items())}
    return Cohort([f"P{i:04}" for i in range(len(next(iter(matrices.values()))))], assays)


def planted(rng, subtypes, width, effect):
    centres = effect * rng.normal(size=(subtypes.max() + 1, width))
    return centres[subtypes] + rng.normal(size=(len(subtypes), width))


def values_of(cohort):
    return {name: one.values for name, one in cohort.assays.items()}


def follow_up(rng, log_hazard, *, ties=False, entry=False):
    death, lost = rng.exponential(30 * np.exp(-log_hazard)), rng.exponential(40, len(log_hazard))
    time = np.minimum(death, lost)
    time = np.ceil(time) if ties else time
    return FollowUp(time, death < lost, np.floor(time * rng.random(len(time))) if entry else None)


def settings_of(**options):
    return Settings.model_validate({"method": "maui", "protocol": "quick", **options})


def discover(cohort, settings):
    """Return what the later stages get of a run."""
    fitted = embed.embed(cohort, settings, Work())
    return Inputs(cohort, fitted, cluster.run(cluster.Inputs(fitted, cohort), settings, Work()))


def partitioned(cohort, settings, clusters):
    """The same, with the given clusters in place of discovered ones."""
    fitted, numbers = embed.embed(cohort, settings, Work()), np.unique(clusters)
    centre = fitted.profiles.mean(axis=0)
    centroids = directions((clusters == numbers[:, None]) @ directions(fitted.profiles - centre))
    assigner = Assigner(centre, np.eye(len(centre)), centroids, numbers, 0 * centre + 0.01)
    table = pd.DataFrame({"sample": cohort.samples, "cluster": clusters})
    return Inputs(cohort, fitted, Clustering(table, assigner, [len(numbers)], clusters[None]))


def clusters_of(cohort, **options):
    return discover(cohort, settings_of(**options)).clustering.labels
