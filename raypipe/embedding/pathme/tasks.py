"""Turn a cohort and its settings into autoencoder fits, and spread them over workers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from raypipe.config import Settings
from raypipe.config.protocols import PROTOCOLS
from raypipe.data.cohort import Cohort, Outcomes
from raypipe.embedding.interface import target_of
from raypipe.embedding.pathme import encoder as pathway_encoder
from raypipe.embedding.pathme.encoder import assay_weights, widest
from raypipe.embedding.pathme.stacks import Hyperparameters, Job, Training, plan_stacks
from raypipe.embedding.targets import Target
from raypipe.execution.work import Result, Task, Work
from raypipe.stats.scaling import mean_and_sd
from raypipe.stats.seeds import derive_seed, generator


class Budget(NamedTuple):
    """How much a protocol spends on the autoencoders."""

    evaluations: int
    max_epochs: int


_EPOCH_SAMPLES, _SEARCH_SAMPLES = 512, 1000


def budget(settings: Settings) -> Budget:
    """Return the protocol's budget with the study's own choices in it."""
    chosen = settings.pathme.model_dump(include=set(Budget._fields), exclude_none=True)
    return Budget(settings.preset.pathme_evaluations, settings.preset.pathme_epochs)._replace(
        **chosen
    )


def standardised(scaling: Mapping[str, Any], values: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """Return the features that the pathways use. An assay absent from `values` is all gaps."""
    n_samples = len(next(iter(values.values())))
    return [
        (values[name][:, scaling[f"columns{j}"]] - scaling[f"mean{j}"]) / scaling[f"sd{j}"]
        if name in values
        else np.full((n_samples, len(scaling[f"columns{j}"])), np.nan, np.float32)
        for j, name in enumerate(scaling["assays"])
    ]


@dataclass(frozen=True)
class PathwayData:
    """What every PathME task shares.

    Attributes
    ----------
    scaling, values
        The arguments and the result of `standardised`.
    pathways
        Each pathway's columns of `values`.
    target
        What supervises the final fits. The search never sees it.
    """

    scaling: dict[str, Any]
    values: list[np.ndarray]
    pathways: dict[str, tuple[np.ndarray, ...]]
    training: Training
    settings: Settings
    target: Target | None

    @classmethod
    def of(
        cls, cohort: Cohort, settings: Settings, outcomes: Outcomes | None = None
    ) -> "PathwayData":
        """Select, standardise and weigh the features that the cohort's pathways reach."""
        names = sorted({name for members in cohort.pathways.values() for name in members})
        scaling: dict[str, Any] = {"assays": names}
        columns = []
        for j, name in enumerate(names):
            members = [found.get(name, np.empty(0, int)) for found in cohort.pathways.values()]
            reached = np.unique(np.concatenate(members))
            mean, sd = mean_and_sd(cohort.assays[name].values[:, reached])
            limit = settings.pathme.max_features
            members = [widest(np.searchsorted(reached, m), sd, limit) for m in members]
            used = np.unique(np.concatenate(members))
            scaling |= {f"columns{j}": reached[used], f"mean{j}": mean[used], f"sd{j}": sd[used]}
            columns.append([np.searchsorted(used, m) for m in members])

        values = standardised(scaling, {name: cohort.assays[name].values for name in names})
        pathways = dict(zip(cohort.pathways, zip(*columns, strict=True), strict=True))
        schedule: dict[str, Any] = {}
        if not settings.preset.published_pathme:
            # At a high learning rate a fit needs many epochs just to get back to its start's error.
            schedule = {"patience": 30, "min_gain": 5e-4, "epoch_samples": _EPOCH_SAMPLES}
        training = Training(
            assay_weights(values, list(pathways.values())),
            seed=derive_seed(settings.seed, "embed"),
            principal_start=not settings.preset.published_pathme,
            squared_groups=settings.pathme.penalty == "printed",
            **schedule,
        )
        return cls(scaling, values, pathways, training, settings, target_of(outcomes, settings))

    @property
    def memory_bytes(self) -> int:
        """The most that one stack may take."""
        return self.settings.stack_memory_mb << 20

    @cached_property
    def _shuffled(self) -> np.ndarray:
        return generator(self.settings.seed, "embed", "folds").permutation(len(self.values[0]))

    def cross_validation(self, pathway: str, point: Mapping[str, Any]) -> list[Job]:
        """Return one fit per fold. The folds are of one size, and spare samples always train."""
        rows = self._shuffled[: None if self.settings.preset.published_pathme else _SEARCH_SAMPLES]
        n_folds = min(self.settings.pathme.folds, len(rows))
        size, epochs = len(rows) // n_folds, budget(self.settings).max_epochs
        folds = [slice(fold * size, (fold + 1) * size) for fold in range(n_folds)]
        return [
            self._job(pathway, point, np.delete(rows, fold), rows[fold], epochs, f"fold {i}")
            for i, fold in enumerate(folds)
        ]

    def final(self, pathway: str, point: Mapping[str, Any]) -> Job:
        """Return the fit to all samples, for as many ``epochs`` as helped held-out ones."""
        rows = self._shuffled
        monitor = rows[: self.training.epoch_samples]
        epochs = point["epochs"]
        if self.target is not None:
            # The search, which knows no outcome, may have found the start best.
            epochs = max(
                epochs, min(budget(self.settings).max_epochs, PROTOCOLS["quick"].pathme_epochs)
            )
        return self._job(pathway, point, rows, monitor, epochs, "final")

    def _job(
        self,
        pathway: str,
        point: Mapping[str, Any],
        train: np.ndarray,
        monitor: np.ndarray,
        epochs: int,
        name: str,
    ) -> Job:
        features = self.pathways[pathway]
        # A width of 0 is one unit and a width of 1 is half the features, on a log scale.
        units = tuple(
            round(max(len(columns) // 2, 1) ** point[f"width_{assay}"]) if len(columns) else 0
            for assay, columns in zip(self.scaling["assays"], features, strict=True)
        )
        shared = {key: value for key, value in point.items() if key in _SHARED_KEYS}
        seed = derive_seed(self.settings.seed, "embed", pathway, name)
        return Job(features, train, monitor, Hyperparameters(units, **shared), epochs, seed)


_SHARED_KEYS = set(Hyperparameters.__annotations__) - {"units"}


def fit_all(problem: PathwayData, jobs: list[Job], work: Work) -> np.ndarray:
    """Return each job's lowest held-out error and its epoch, shape ``(n_jobs, 2)``."""
    results, order = _spread("folds", validate_stack, problem, jobs, work)
    return np.concatenate([result["outcomes"] for result in results])[order]


def fit_pathways(
    problem: PathwayData, points: Mapping[str, Mapping[str, Any]], work: Work
) -> tuple[list[pathway_encoder.PathwayEncoder], pd.DataFrame]:
    """Fit every pathway to the whole cohort. Return the encoders, and a row of facts for each."""
    jobs = [problem.final(name, points[name]) for name in problem.pathways]
    results, order = _spread("fitting pathways", fit_stack, problem, jobs, work)
    encoders = [encoder for result in results for encoder in pathway_encoder.unpack(result)]
    facts = [row for result in results for row in result["facts"]]
    rows = [{"pathway": name, **facts[i]} for name, i in zip(problem.pathways, order, strict=True)]
    return [encoders[i] for i in order], pd.DataFrame(rows)


def _spread(
    name: str, task: Task, problem: PathwayData, jobs: list[Job], work: Work
) -> tuple[list[Result], np.ndarray]:
    """Return each stack's result, and where each job lies when they are put end to end."""
    stacks = plan_stacks(jobs, problem.memory_bytes)
    results = work.map(name, task, problem, [[jobs[i] for i in stack] for stack in stacks])
    return results, np.argsort(np.concatenate(stacks))


def validate_stack(problem: PathwayData, jobs: list[Job], device: str) -> Result:
    """Train one stack, and return each model's lowest held-out error and its epoch."""
    from raypipe.embedding.pathme.training import train

    trained = train(problem.values, jobs, problem.training, device, keep_weights=False)
    return {"outcomes": np.column_stack([trained.errors, trained.epochs])}


def fit_stack(problem: PathwayData, jobs: list[Job], device: str) -> Result:
    """Train one stack, and return its encoders with what is known of each."""
    from raypipe.embedding.pathme.training import encoders_of, train

    trained = train(problem.values, jobs, replace(problem.training, target=problem.target), device)
    encoders = [encoder.calibrated(problem.values) for encoder in encoders_of(trained.stack, jobs)]
    facts = []
    for encoder, error, curve in zip(encoders, trained.errors, trained.curves, strict=True):
        weights = problem.training.assay_weights
        sd, loadings = pathway_encoder.loadings(encoder, problem.values, weights)
        curve = curve[~np.isnan(curve)].tolist()
        facts.append({"error": error, "sd": sd, "loadings": loadings.tolist(), "curve": curve})
    return {**pathway_encoder.pack(encoders), "facts": facts}
