"""Scores and clusters of patients from embeddings that were fitted without them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from raypipe.clustering import stage as cluster
from raypipe.config import Settings
from raypipe.data.cohort import Outcomes
from raypipe.embedding.interface import Embedded, Embedding, Guidance, target_of
from raypipe.embedding.stage import embedding
from raypipe.evaluation import Subject
from raypipe.execution.work import InlineEngine, Result, Work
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


def out_of_fold(subject: Subject, settings: Settings, work: Work) -> Subject:
    """Return `subject` with scores and clusters that may be tested against its outcomes.

    Unless it was supervised, that is `subject` itself. Otherwise patients are dealt into blocks,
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
    scores, clusters = fits[0]["scores"], fits[0]["clusters"]
    pooled_scores, pooled = np.empty(scores.shape), np.empty(len(blocks), int)
    for step, fit in zip(steps, fits, strict=True):
        scores = np.where((fit["scores"] * scores).sum(axis=0) < 0, -fit["scores"], fit["scores"])
        clusters = _matched(fit["clusters"], clusters, k)
        unseen = blocks == step if step > _ONLY_TRAINING else blocks <= step
        pooled_scores[unseen], pooled[unseen] = scores[unseen], clusters[unseen]
    numbers, reported = np.unique(subject.clusters, return_inverse=True)
    pooled = numbers[_matched(pooled, reported, k)]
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
    warning = (
        f"The embedding was trained to predict {settings.supervise}, so these patients' scores and "
        "clusters follow it even where it is noise: do not test them against it. Every figure here "
        "about a label or an endpoint comes from refits without the patients in question, and "
        f"those about the clusters use {1 - _ONLY_TRAINING / _BLOCKS:.0%} of the "
        f"{len(subject.clusters)} patients."
    )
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


def _assign(shared: tuple[Subject, Settings], rows: np.ndarray, device: str) -> Result:
    """Embed and cluster `rows` alone. Return everyone's standardised scores and cluster, from 0."""
    subject, settings = shared
    names, scores, profiles = _refit(subject, settings, rows, device)
    cohort = subject.cohort.subset(rows)
    fitted = Embedding.of(cohort.samples, Embedded(names, scores[rows], profiles[rows]))
    k = min(len(np.unique(subject.clusters)), len(rows) // 2)
    briefly: dict[str, Any] = {"k": k, "permutations": 0, "protocol": "quick"}
    inputs = cluster.Inputs(fitted, cohort)
    found = cluster.run(inputs, settings.model_copy(update=briefly), Work(InlineEngine(device)))
    standard = pd.DataFrame(standardise(scores, rows), columns=fitted.scores.columns[1:])
    return {
        "scores": standard.reindex(columns=subject.scores.columns, fill_value=0).to_numpy(float),
        "clusters": found.assigner.similarities(profiles).argmax(axis=1),
    }


def _matched(labels: np.ndarray, others: np.ndarray, k: int) -> np.ndarray:
    """Return `labels`, from 0 to k − 1, renumbered to agree best with `others`."""
    shared = np.bincount(labels * k + others, minlength=k * k).reshape(k, k)
    return linear_sum_assignment(shared, maximize=True)[1][labels]


def _masked(outcomes: Outcomes, kept: np.ndarray) -> Outcomes:
    def masked(table: pd.DataFrame) -> pd.DataFrame:
        return table.where(np.broadcast_to(kept[:, None], table.shape))

    endpoints = {name: masked(table) for name, table in outcomes.endpoints.items()}
    return replace(outcomes, clinical=masked(outcomes.clinical), endpoints=endpoints)
