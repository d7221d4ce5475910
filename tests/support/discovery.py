"""Discovery as a run does it, without the stages that follow."""

import numpy as np
from sklearn.metrics import adjusted_rand_score

from raypipe.clustering import stage as cluster
from raypipe.clustering.verdict import Technical
from raypipe.config import Settings
from raypipe.config.study import load_study
from raypipe.data.ingest import read_study
from raypipe.embedding import stage as embed
from raypipe.embedding.interface import Embedded, Embedding
from raypipe.execution.work import Work
from tests.support import simulations


def embedded(study, **settings):
    """Return the cluster stage's inputs and settings."""
    loaded = load_study(study, {"protocol": "quick", **settings})
    found = read_study(loaded, needs_pathways="pathme" in loaded.methods)
    cohort, own = (
        found.cohort,
        Settings(**{name: getattr(loaded, name) for name in Settings.model_fields}),
    )
    technical = Technical.of(found.outcomes, cohort.samples)
    fitted = embed.embed(cohort, own, Work())
    return cluster.Inputs(fitted, cohort, found.partition, technical=technical), own


def discover(study, **settings):
    """Return the clustering of a study, by the `quick` protocol unless another is named."""
    return cluster.run(*embedded(study, **settings), Work())


def as_inputs(points):
    """Return the inputs of a table with patients in rows."""
    names = [f"f{j:02}" for j in range(points.shape[1])]
    samples = [f"s{i:05}" for i in range(len(points))]
    return cluster.Inputs(Embedding.of(samples, Embedded(names, points, points)))


def discover_in(points, **settings):
    """Return the clustering of points that stand for the scores of `method: pca`."""
    chosen = Settings(**{"method": "pca", "protocol": "quick", **settings})
    return cluster.run(as_inputs(points), chosen, Work())


def of_latent(latent, n_pathways=20, **settings):
    frame = simulations.assay(np.random.default_rng(0), latent, n_pathways)
    return discover(simulations.study({"expression": frame}), **settings)


def planted(k, apart, n=90, seed=0):
    return simulations.planted(np.random.default_rng(seed), n, [1] * k, apart)


def agreement(found, truth):
    return adjusted_rand_score(truth, found.labels)


def answer(found):
    return found.findings.summary["verdict"], found.findings.summary["k"]


def check_no_subtypes(case):
    found = of_latent(simulations.NO_SUBTYPES[case](np.random.default_rng(1), 100), k_max=4)

    summary = found.findings.summary
    gaussian = case in ("correlated Gaussian", "one shared factor", "heavy tails")
    assert summary["verdict"] == ("none" if gaussian else "continuum")
    assert summary["exploratory"] and summary["p_value"] > 0.05
    assert "exploratory" in summary["verdict_text"]
    assert found.by_sample.nunique() == summary["k"] >= 2
    assert "distinct" not in set(found.findings.tables["subgroups"]["verdict"].dropna())


def check_planted(k):
    latent, truth = planted(k, 6, n=120, seed=k)

    frame = simulations.assay(np.random.default_rng(0), latent, 20)

    first = of_latent(latent, k_max=5)
    second = cluster.run_flat(
        *embedded(simulations.study({"expression": frame}), seed=1, k_max=5), Work()
    )

    summary = first.findings.summary
    assert (*answer(first), summary["exploratory"]) == ("distinct", k, False)
    assert summary["p_value"] <= 0.02
    assert agreement(first, truth) > 0.9
    assert agreement(first, second.labels) > 0.9
    assert "the same groups" in summary["baseline"]["text"]
    members = first.findings.tables["member_clusters"].set_index("sample")
    assert list(members) == ["pathme", "maui", "pca", "graph"]
    assert members.eq(first.by_sample, axis=0).mean().min() > 0.85


def check_distraction(name):
    scenario, truth = simulations.scenario(name, 3)

    assert agreement(cluster.run_flat(*embedded(scenario, k=4, k_max=5), Work()), truth) > 0.8
