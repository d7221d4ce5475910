"""Turn a cohort and its settings into autoencoder fits, and spread them over workers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self, TypeVar

import numpy as np

from raypipe.config import Settings
from raypipe.config.protocols import PROTOCOLS
from raypipe.data.cohort import Cohort, Outcomes
from raypipe.embedding.interface import target_of
from raypipe.embedding.pathme.encoder import (
    PackedEncoders,
    PathwayEncoder,
    assay_weights,
    loadings,
    most_variable,
)
from raypipe.embedding.pathme.stacks import Hyperparameters, Job, Training, plan_stacks
from raypipe.embedding.search import Point
from raypipe.embedding.targets import Target
from raypipe.execution.work import Work
from raypipe.stats.scaling import mean_and_sd
from raypipe.stats.seeds import derive_seed, generator
from raypipe.storage.records import Parts, Record, Stored

_EPOCH_SAMPLES, _SEARCH_SAMPLES = 512, 1000
_SEARCH_PATIENCE_STEPS, _SEARCH_STEPS = 120, 480
_ROWS = 64

_Answer = TypeVar("_Answer")


class Budget(NamedTuple):
    """How much a protocol spends on the autoencoders."""

    evaluations: int
    max_epochs: int


def budget(settings: Settings) -> Budget:
    """Return the protocol's budget with the study's own choices in it."""
    chosen = settings.pathme.model_dump(include=set(Budget._fields), exclude_none=True)
    return Budget(settings.preset.pathme_evaluations, settings.preset.pathme_epochs)._replace(
        **chosen
    )


@dataclass(frozen=True)
class Scaling(Record):
    """For each of `assays`, the `columns` that the pathways use, with their means and SDs."""

    assays: list[str]
    columns: Sequence[np.ndarray]
    means: Sequence[np.ndarray]
    sds: Sequence[np.ndarray]

    def standardise(self, values: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """Return those columns as z-scores. An assay absent from `values` is all gaps.

        They are in Fortran order, since pathways take them feature by feature.
        """
        n_samples = len(next(iter(values.values())))
        assays = [np.full((n_samples, len(used)), np.nan, np.float32, "F") for used in self.columns]
        for j, name in enumerate(self.assays):
            for start in range(0, n_samples if name in values else 0, _ROWS):
                block = values[name][start : start + _ROWS].take(self.columns[j], axis=1)
                assays[j][start : start + _ROWS] = (block - self.means[j]) / self.sds[j]
        return assays

    def to_parts(self) -> Parts:
        """Return the parts, under the names that they have in every storage format."""
        arrays = {"columns": self.columns, "mean": self.means, "sd": self.sds}
        numbered = {f"{name}{j}": one for name in arrays for j, one in enumerate(arrays[name])}
        return {"assays": self.assays, **numbered}

    @classmethod
    def from_parts(cls, parts: Stored) -> Self:
        """Invert `to_parts`."""
        numbers = range(len(parts["assays"]))
        arrays = ([parts[f"{name}{j}"] for j in numbers] for name in ("columns", "mean", "sd"))
        return cls(parts["assays"], *arrays)


@dataclass(frozen=True)
class PathwayData:
    """What every PathME task shares.

    Attributes
    ----------
    scaling, values
        How the assays are standardised, and the cohort after that.
    pathways
        Each pathway's columns of `values`.
    target
        What supervises the final fits. The search never sees it.
    """

    scaling: Scaling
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
        scalers, columns = [], []
        for name in names:
            members = [found.get(name, np.empty(0, int)) for found in cohort.pathways.values()]
            reached = np.unique(np.concatenate(members))
            mean, sd = mean_and_sd(cohort.assays[name].values.take(reached, axis=1))
            limit = settings.pathme.max_features
            members = [most_variable(np.searchsorted(reached, m), sd, limit) for m in members]
            used = np.unique(np.concatenate(members))
            scalers.append((reached[used], mean[used], sd[used]))
            columns.append([np.searchsorted(used, m) for m in members])

        scaling = Scaling(names, *zip(*scalers, strict=True))
        values = scaling.standardise(cohort.values)
        pathways = dict(zip(cohort.pathways, zip(*columns, strict=True), strict=True))
        training = Training(
            assay_weights(values, list(pathways.values())),
            seed=derive_seed(settings.seed, "embed"),
            principal_start=not settings.preset.published_pathme,
            squared_groups=settings.pathme.penalty == "printed",
        )
        if not settings.preset.published_pathme:
            # At a high learning rate a fit needs many epochs just to get back to its start's error.
            training = replace(training, patience=30, min_gain=5e-4, epoch_samples=_EPOCH_SAMPLES)
        return cls(scaling, values, pathways, training, settings, target_of(outcomes, settings))

    @property
    def memory_bytes(self) -> int:
        """The most that one stack may take."""
        return self.settings.stack_memory_mb << 20

    @cached_property
    def _shuffled(self) -> np.ndarray:
        return generator(self.settings.seed, "embed", "folds").permutation(len(self.values[0]))

    @cached_property
    def folds(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each fold's training and held-out rows. All are of one size, and spare rows train."""
        rows = self._shuffled
        n_folds = min(self.settings.pathme.folds, len(rows))
        size = len(rows) // n_folds
        folds = [slice(fold * size, (fold + 1) * size) for fold in range(n_folds)]
        return [(np.delete(rows, fold), rows[fold]) for fold in folds]

    def for_search(self) -> "PathwayData":
        """Return what the search uses: but for the paper's, fewer patients and steps."""
        if self.settings.preset.published_pathme:
            return replace(self, target=None)
        rows = np.sort(self._shuffled[:_SEARCH_SAMPLES])
        scale = max(budget(self.settings).max_epochs / PROTOCOLS["default"].pathme_epochs, 1)
        steps = round(_SEARCH_STEPS * scale)
        training = replace(self.training, patience_steps=_SEARCH_PATIENCE_STEPS, max_steps=steps)
        values = [assay.T.take(rows, axis=1).T for assay in self.values]
        return replace(self, values=values, training=training, target=None)

    def validation(self, pathway: str, point: Point, fold: int) -> Job:
        """Return the fit that holds out one of the `folds`."""
        epochs = budget(self.settings).max_epochs
        return self._job(pathway, point, *self.folds[fold], epochs, f"fold {fold}")

    def final(self, pathway: str, point: Point) -> Job:
        """Return the fit to all samples, for as many ``epochs`` as helped held-out ones."""
        rows = self._shuffled
        monitor = rows[: self.training.epoch_samples]
        epochs = int(point["epochs"])
        if self.target is not None:
            # The search, which knows no outcome, may have found the start best.
            epochs = max(
                epochs, min(budget(self.settings).max_epochs, PROTOCOLS["quick"].pathme_epochs)
            )
        return self._job(pathway, point, rows, monitor, epochs, "final")

    def _job(
        self,
        pathway: str,
        point: Point,
        train: np.ndarray,
        monitor: np.ndarray,
        epochs: int,
        name: str,
    ) -> Job:
        features = self.pathways[pathway]
        # A width of 0 is one unit and a width of 1 is half the features, on a log scale.
        units = tuple(
            round(max(len(columns) // 2, 1) ** float(point[f"width_{assay}"]))
            if len(columns)
            else 0
            for assay, columns in zip(self.scaling.assays, features, strict=True)
        )
        rates = (float(point[key]) for key in ("learning_rate", "keep", "penalty", "lasso_share"))
        settings = Hyperparameters(units, int(point["batch_size"]), str(point["optimiser"]), *rates)
        seed = derive_seed(self.settings.seed, "embed", pathway, name)
        return Job(features, train, monitor, settings, epochs, seed)


class FittedPathway(NamedTuple):
    """An autoencoder's final fit.

    Attributes
    ----------
    error, curve
        Its reconstruction error, at its best epoch and after each.
    sd, loadings
        As `encoder.loadings` gives them.
    """

    encoder: PathwayEncoder
    error: float
    curve: np.ndarray
    sd: float
    loadings: np.ndarray


class _Validated(NamedTuple):
    errors: np.ndarray
    epochs: np.ndarray


class _Fitted(NamedTuple):
    """The `FittedPathway` of each job in a stack, in few arrays."""

    encoders: PackedEncoders
    errors: np.ndarray
    curves: np.ndarray
    sds: np.ndarray
    loadings: np.ndarray

    def pathways(self) -> list[FittedPathway]:
        ends = self.encoders.shapes[..., 1].sum(axis=1).cumsum()
        curves = [curve[~np.isnan(curve)] for curve in self.curves]
        columns = self.errors, curves, self.sds, np.split(self.loadings, ends[:-1])
        return list(map(FittedPathway, self.encoders.unpack(), *columns))


def cross_validate(problem: PathwayData, jobs: list[Job], work: Work) -> np.ndarray:
    """Return each job's lowest held-out error and its epoch, shape ``(n_jobs, 2)``."""
    results, order = _spread("folds", _validate_stack, problem, jobs, work)
    return np.concatenate([np.column_stack(result) for result in results])[order]


def fit_pathways(
    problem: PathwayData, points: Mapping[str, Point], work: Work
) -> dict[str, FittedPathway]:
    """Fit every pathway to the whole cohort."""
    jobs = [problem.final(name, points[name]) for name in problem.pathways]
    results, order = _spread("fitting pathways", _fit_stack, problem, jobs, work)
    fitted = [pathway for result in results for pathway in result.pathways()]
    return {name: fitted[i] for name, i in zip(problem.pathways, order, strict=True)}


def _spread(
    name: str,
    task: Callable[[PathwayData, list[Job], str], _Answer],
    problem: PathwayData,
    jobs: list[Job],
    work: Work,
) -> tuple[list[_Answer], np.ndarray]:
    """Return each stack's result, and where each job lies when they are put end to end."""
    stacks = plan_stacks(jobs, problem.memory_bytes, work.device)
    results = work.map(name, task, problem, [[jobs[i] for i in stack] for stack in stacks])
    return results, np.argsort(np.concatenate(stacks))


def _validate_stack(problem: PathwayData, jobs: list[Job], device: str) -> _Validated:
    from raypipe.embedding.pathme.training import train  # Only a worker imports torch.

    trained = train(problem.values, jobs, problem.training, device, keep_weights=False)
    return _Validated(trained.errors, trained.epochs)


def _fit_stack(problem: PathwayData, jobs: list[Job], device: str) -> _Fitted:
    from raypipe.embedding.pathme.training import encoders_of, train

    trained = train(problem.values, jobs, replace(problem.training, target=problem.target), device)
    encoders = [encoder.calibrated(problem.values) for encoder in encoders_of(trained.stack, jobs)]
    weights = problem.training.assay_weights
    sds, parts = zip(*(loadings(one, problem.values, weights) for one in encoders), strict=True)
    packed = PackedEncoders.of(encoders)
    return _Fitted(packed, trained.errors, trained.curves, np.array(sds), np.concatenate(parts))
