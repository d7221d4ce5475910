"""Scores and clusters of patients from embeddings that were fitted without them."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from raypipe.clustering import stage as cluster
from raypipe.config import Settings
from raypipe.data.cohort import Outcomes
from raypipe.embedding.interface import Embedded, Embedding, Guidance, target_of
from raypipe.embedding.stage import embedding
from raypipe.evaluation import Subject
from raypipe.execution.work import InlineEngine, Work
from raypipe.notes import note
from raypipe.stats.matching import match_labels
from raypipe.stats.scaling import standardise, stratified_folds
from raypipe.stats.seeds import generator
from raypipe.storage.records import Findings

_BLOCKS, _ONLY_TRAINING = 5, 2


@dataclass(frozen=True)
class FoldScores:
    """Scores of the cohort's samples at `positions`: the run's own, or refitted for each fold."""

    subject: Subject | None
    settings: Settings
    positions: np.ndarray
    scores: np.ndarray

    @classmethod
    def of(cls, subject: Subject, settings: Settings, positions: np.ndarray) -> "FoldScores":
        """Keep the cohort only if the settings ask for refits or for supervision."""
        scores = subject.scores.to_numpy(float)[positions]
        refit = settings.evaluation.refit or settings.supervise is not None
        return cls(subject if refit else None, settings, positions, scores)

    @property
    def transductive(self) -> bool:
        """Whether the embedding has seen the held-out samples' assays."""
        return self.subject is None

    def without(self, held_out: np.ndarray, device: str) -> np.ndarray:
        """Return the scores of all `positions` for the fold that holds out those in `held_out`."""
        if self.subject is None:
            return self.scores
        rows = np.setdiff1d(np.arange(len(self.subject.clusters)), self.positions[held_out])
        return (
            _refit(self.subject, self.settings, rows, device).scores[self.positions].astype(float)
        )


class _Assigned(NamedTuple):
    """Everyone's standardised scores and cluster, from 0."""

    scores: np.ndarray
    clusters: np.ndarray


def out_of_fold(subject: Subject, settings: Settings, work: Work) -> Subject:
    """Return `subject` with scores and clusters that may be tested against its outcomes.

    Unless it was supervised, that is `subject` itself. Otherwise patients are split into blocks,
    and each block is scored and assigned by a fit to the blocks before it. The first blocks only
    train, and lose their outcomes here. Ordinary folds would each depend on the outcomes of all the
    others, which makes a pooled test reject too often.

    Each fit's clusters and signs are matched to those of the fit before. The reported clusters,
    which know every outcome, give only one last renumbering of all patients alike.
    """
    if (target := target_of(subject.outcomes, settings)) is None:
        return subject
    rng = generator(settings.seed, "out of fold")
    blocks = stratified_folds(target.known, _BLOCKS, rng).argmax(axis=0)
    steps = range(_ONLY_TRAINING, _BLOCKS)
    rows = [np.flatnonzero(blocks < step) for step in steps]
    fits = work.map("supervised refits", _assign, (subject, settings), rows)

    k = len(np.unique(subject.clusters))
    scores, clusters = fits[0]
    pooled_scores, pooled = np.empty(scores.shape), np.empty(len(blocks), int)
    for step, fit in zip(steps, fits, strict=True):
        scores = np.where((fit.scores * scores).sum(axis=0) < 0, -fit.scores, fit.scores)
        clusters = match_labels(fit.clusters, clusters, k)
        unseen = blocks == step if step > _ONLY_TRAINING else blocks <= step
        pooled_scores[unseen], pooled[unseen] = scores[unseen], clusters[unseen]
    numbers, reported = np.unique(subject.clusters, return_inverse=True)
    pooled = numbers[match_labels(pooled, reported, k)]
    pooled_scores *= np.where(
        (pooled_scores * standardise(subject.scores.to_numpy())).sum(0) < 0, -1, 1
    )
    return replace(
        subject,
        outcomes=_masked(subject.outcomes, blocks >= _ONLY_TRAINING),
        scores=pd.DataFrame(pooled_scores, subject.scores.index, subject.scores.columns),
        clusters=pooled,
        partitions={k: pooled},
    )


def disclosure(subject: Subject, settings: Settings) -> Findings:
    """Say what supervised the embedding, and what follows for the results."""
    if settings.supervise is None:
        return Findings(summary={"supervised": None})
    share, n = 1 - _ONLY_TRAINING / _BLOCKS, len(subject.clusters)
    warning = note("embedding_supervised", variable=settings.supervise, share=share, n=n)
    return Findings(summary={"supervised": settings.supervise}, warnings=[warning])


def _refit(subject: Subject, settings: Settings, rows: np.ndarray, device: str) -> Embedded:
    """Embed the whole cohort with a fit to `rows`.

    Searched settings are reused unless outcomes chose them, or `evaluation.refit` asks for a fit
    that has seen nothing of the other patients.
    """
    from raypipe.evaluation.guided_search import guided  # It scores its candidates in folds too.

    method, work = embedding(settings.methods), Work(InlineEngine(device))
    reuse = not (settings.guided_by_outcomes or settings.evaluation.refit)
    guidance = Guidance(
        subject.outcomes.subset(rows) if settings.reads_outcomes else None,
        subject.embedding if reuse else None,
    )
    cohort = subject.cohort.subset(rows)
    fit = method.fit(cohort, settings, work, guided(cohort, guidance, settings, work))
    return method.transform(fit.model, subject.cohort.values)


def _assign(shared: tuple[Subject, Settings], rows: np.ndarray, device: str) -> _Assigned:
    """Embed and cluster `rows` alone. Then assign everyone to the nearest cluster mean."""
    subject, settings = shared
    names, scores, profiles = _refit(subject, settings, rows, device)
    cohort = subject.cohort.subset(rows)
    fitted = Embedding.of(cohort.samples, Embedded(names, scores[rows], profiles[rows]))
    k = min(len(np.unique(subject.clusters)), len(rows) // 2)
    briefly = {"k": k, "permutations": 0, "protocol": "quick"}
    inputs = cluster.Inputs(fitted, cohort)
    found = cluster.run_flat(
        inputs, settings.model_copy(update=briefly), Work(InlineEngine(device))
    )
    centres = pd.DataFrame(profiles[rows]).groupby(found.labels).mean().to_numpy()
    standard = pd.DataFrame(standardise(scores, rows), columns=fitted.scores.columns[1:])
    return _Assigned(
        standard.reindex(columns=subject.scores.columns, fill_value=0).to_numpy(float),
        cdist(profiles, centres).argmin(axis=1),
    )


def _masked(outcomes: Outcomes, kept: np.ndarray) -> Outcomes:
    def masked(table: pd.DataFrame) -> pd.DataFrame:
        return table.where(np.broadcast_to(kept[:, None], table.shape))

    endpoints = {name: masked(table) for name, table in outcomes.endpoints.items()}
    return replace(outcomes, clinical=masked(outcomes.clinical), endpoints=endpoints)
