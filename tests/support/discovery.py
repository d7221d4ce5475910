"""Discovery as a run does it, without the stages that follow."""

from raypipe.clustering import stage as cluster
from raypipe.clustering.verdict import Technical
from raypipe.config import Settings
from raypipe.config.study import load_study
from raypipe.data.ingest import read_study
from raypipe.embedding import stage as embed
from raypipe.embedding.interface import Embedded, Embedding
from raypipe.execution.work import Work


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
