"""PathME (Lemsara et al. 2020): one score per pathway, from an autoencoder of its features.

A study is one Bayesian search. The paper's protocol has a study for every pathway. The default has
one for each band of pathway sizes, scored on a few pathways of the band. Studies form groups, and a
whole round of a group's proposals is fitted as stacks.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from raypipe.config import Settings
from raypipe.data.cohort import Cohort, Outcomes
from raypipe.embedding.interface import (
    UNGUIDED,
    Embedded,
    Embedding,
    Fit,
    Guidance,
    Reader,
    check_supervision,
    in_blocks,
    reusable,
)
from raypipe.embedding.pathme.encoder import PackedEncoders, redundancy
from raypipe.embedding.pathme.stacks import OPTIMISERS, Job, Race
from raypipe.embedding.pathme.tasks import (
    FittedPathway,
    PathwayData,
    Scaling,
    budget,
    cross_validate,
    fit_pathways,
)
from raypipe.embedding.search import (
    Interval,
    Point,
    Proposal,
    Range,
    Score,
    Study,
    minimise,
    round_sizes,
)
from raypipe.errors import FitError
from raypipe.execution.work import Work
from raypipe.notes import note
from raypipe.stats.seeds import derive_seed
from raypipe.storage.records import Parts, Record, Stored, from_parts, to_parts

GIVES = "one score per pathway from a multi-modal sparse autoencoder"
NEEDS_PATHWAYS, PAPER_CLUSTERER = True, "snmf"

_BANDS, _PATHWAYS_PER_BAND, _STUDIES_PER_GROUP = 2, 12, 50
_BATCH_SIZES = [4, 8, 16, 32]


@dataclass(frozen=True)
class PathmeModel(Record):
    """A fitted PathME: an encoder for each of `pathways`, and the factor on its profile."""

    scaling: Scaling
    pathways: list[str]
    encoders: PackedEncoders
    profile_scale: np.ndarray

    def side_by_side(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the standardised assays as one matrix."""
        return np.hstack(self.scaling.standardise(values))

    def to_parts(self) -> Parts:
        """Return the parts, under the names that they have in every storage format."""
        own = {"pathways": self.pathways, "profile_scale": self.profile_scale}
        return self.scaling.to_parts() | to_parts(self.encoders) | own

    @classmethod
    def from_parts(cls, parts: Stored) -> Self:
        """Invert `to_parts`."""
        encoders = from_parts(PackedEncoders, parts)
        return cls(Scaling.from_parts(parts), parts["pathways"], encoders, parts["profile_scale"])


class Band(NamedTuple):
    """The `pathways` that share one study's winner. The study is scored on a `sample` of them."""

    name: str
    sample: list[str]
    pathways: list[str]


def space(assays: Sequence[str]) -> dict[str, Range]:
    """Return the paper's search space."""
    return {
        "batch_size": _BATCH_SIZES,
        "optimiser": list(OPTIMISERS),
        "learning_rate": Interval(1e-5, 1e-1, log=True),
        "keep": Interval(0.5, 1.0),
        "penalty": Interval(1e-9, 1e-1, log=True),
        "lasso_share": Interval(0.0, 1.0),
        **{f"width_{assay}": Interval(0.0, 1.0) for assay in assays},
    }


def usual_point(assays: Sequence[str]) -> dict[str, float | str]:
    """Return the settings used without a search, which the default search tries first."""
    return {
        "batch_size": 32,
        "optimiser": "adam",
        "learning_rate": 2e-3,
        "keep": 0.9,
        "penalty": 1e-5,
        "lasso_share": 0.5,
        **{f"width_{assay}": 0.4 for assay in assays},
    }


def choose(
    problem: PathwayData, work: Work, earlier: Embedding | None = None
) -> tuple[dict[str, Point], pd.DataFrame | None]:
    """Return each pathway's settings, with ``epochs``, and every evaluation if there were any."""
    evaluations, max_epochs = budget(problem.settings)
    if evaluations == 0:
        point: Point = {**usual_point(problem.scaling.assays), "epochs": max_epochs}
        return dict.fromkeys(problem.pathways, point), None
    _, tables = reusable(earlier, "pathme", problem.settings)
    if "search_loss" in tables.get("pathways", ()):
        return _reused(problem, tables["pathways"]), tables["search"].assign(reused=True)

    problem = problem.for_search()
    groups = plan_bands(problem)
    bands = {band.name: band for group in groups for band in group}
    studies = [[study_of(problem, band) for band in group] for group in groups]
    sizes = round_sizes(evaluations, problem.settings.preset.pathme_round_size)
    found = minimise("searching settings", score_round, (problem, bands), studies, sizes, work)
    chosen: dict[str, Point] = {}
    rows = []
    for name, history in found.items():
        tried = [{**point, "loss": score.loss, "epochs": score.epochs} for point, score in history]
        chosen |= dict.fromkeys(bands[name].pathways, min(tried, key=lambda row: row["loss"]))
        rows += [{"study": name, "evaluation": i, **row} for i, row in enumerate(tried, 1)]
    return chosen, pd.DataFrame(rows)


def plan_bands(problem: PathwayData) -> list[list[Band]]:
    """Sort the pathways by size into bands, and the bands into groups, the largest first."""
    names = sorted(problem.pathways, key=lambda name: -sum(map(len, problem.pathways[name])))
    if problem.settings.preset.published_pathme:
        groups = _split(names, math.ceil(len(names) / _STUDIES_PER_GROUP))
        return [[Band(name, [name], [name]) for name in group] for group in groups]
    parts = _split(names, min(_BANDS, math.ceil(len(names) / _PATHWAYS_PER_BAND)))
    bands = [
        Band(f"size band {i}", [p[len(p) // 2] for p in _split(part, _PATHWAYS_PER_BAND)], part)
        for i, part in enumerate(parts, 1)
    ]
    return [bands]


def study_of(problem: PathwayData, band: Band) -> Study:
    """Return the search for a band's settings."""
    assays, settings = problem.scaling.assays, problem.settings
    seed = derive_seed(settings.seed, "embed", "search", band.name)
    if settings.preset.published_pathme:
        return Study(band.name, space(assays), seed)
    # Smaller batches than these take several times the steps, and fit no better.
    n_train = len(problem.folds[0][0])
    sizes = [size for size in _BATCH_SIZES if size <= max(n_train / 2, _BATCH_SIZES[1])][-2:]
    first = usual_point(assays) | {"batch_size": sizes[-1]}
    return Study(band.name, space(assays) | {"batch_size": sizes}, seed, first)


def jobs_of(problem: PathwayData, band: Band, point: Point) -> list[Job]:
    """Return the fits that score a point, the same pathways and folds for every point.

    Pathways differ more than folds do, so a full sample takes one fold of each pathway, in turn.
    A smaller sample takes more, and a single pathway all.
    """
    n_folds = len(problem.folds)
    wanted = math.ceil(_PATHWAYS_PER_BAND / len(band.sample)) if band.sample[1:] else n_folds
    pathways = [pathway for pathway in band.sample for _ in range(min(wanted, n_folds))]
    return [problem.validation(name, point, i % n_folds) for i, name in enumerate(pathways)]


def score_round(
    shared: tuple[PathwayData, Mapping[str, Band]], proposals: Sequence[Proposal], work: Work
) -> list[Score]:
    """Cross-validate all proposals together, and return each one's mean error and best epoch."""
    problem, bands = shared
    jobs = [jobs_of(problem, bands[study], point) for study, point, _ in proposals]
    if problem.settings.preset.published_pathme:
        # From a random start, a low rate creeps on to the last epoch without coming near the best.
        races = [Race(trial, min(one.lowest, 1)) for trial, one in enumerate(proposals)]
        jobs = [
            [replace(job, race=race) for job in fits]
            for fits, race in zip(jobs, races, strict=True)
        ]
    outcomes = cross_validate(problem, [job for fits in jobs for job in fits], work)
    means = (part.mean(axis=0) for part in np.split(outcomes, np.cumsum([*map(len, jobs)])[:-1]))
    return [Score(float(error), math.ceil(epochs)) for error, epochs in means]


def _reused(problem: PathwayData, earlier: pd.DataFrame) -> dict[str, Point]:
    """Give each pathway its earlier settings, or else those of the pathway nearest in size."""
    usual = usual_point(problem.scaling.assays)
    rows = earlier.rename(columns={"search_loss": "loss"}).filter([*usual, "loss", "epochs"])
    points = [usual | row for row in rows.to_dict("records")]
    sizes = earlier.filter(regex="^features_").sum(axis=1).to_numpy()
    nearest = {
        name: points[np.abs(sizes - sum(map(len, features))).argmin()]
        for name, features in problem.pathways.items()
    }
    own = dict(zip(earlier["pathway"], points, strict=True))
    return {name: own.get(name, point) for name, point in nearest.items()}


def _split(names: list[str], n_parts: int) -> list[list[str]]:
    parts = np.array_split(np.arange(len(names)), min(n_parts, len(names)))
    return [names[part[0] : part[-1] + 1] for part in parts]


def check(cohort: Cohort, outcomes: Outcomes | None, settings: Settings) -> None:
    """Raise `InputError` if PathME cannot be fitted as the settings ask."""
    check_supervision(outcomes, settings)


def fit(cohort: Cohort, settings: Settings, work: Work, guidance: Guidance = UNGUIDED) -> Fit:
    """Search the settings, then fit every pathway's autoencoder to the whole cohort."""
    problem = PathwayData.of(cohort, settings, guidance.outcomes)
    points, evaluations = choose(problem, work, guidance.earlier)
    fits = fit_pathways(problem, points, work)
    fitted = {name: one for name, one in fits.items() if one.error < 1}
    if not fitted:
        raise FitError(
            "No pathway's autoencoder reconstructs its features better than their mean. "
            "Run `raypipe check` to see what was read, or try `method: pca`."
        )
    failed = [name for name in fits if name not in fitted]
    warnings = [note("pathways_not_fitted", n=len(failed), pathway=name) for name in failed[:1]]

    encoders = [one.encoder for one in fitted.values()]
    overlap = redundancy(encoders, np.concatenate([one.loadings for one in fitted.values()]))
    scale = 1 / np.sqrt(overlap) / [one.sd for one in fitted.values()]
    model = PathmeModel(problem.scaling, list(fitted), PackedEncoders.of(encoders), scale)
    tables = _tables(fitted, overlap, problem, points)
    if evaluations is not None:
        tables["search"] = evaluations
    return Fit(model.to_parts(), tables, warnings)


@in_blocks
def transform(model: Stored, values: Mapping[str, np.ndarray]) -> Embedded:
    """Return the pathway scores, from −1 to 1, and their weighted profiles."""
    fitted = PathmeModel.from_parts(model)
    inputs = fitted.scaling.standardise(values)
    deviations = np.column_stack([one.deviations(inputs) for one in fitted.encoders.unpack()])
    scores = np.tanh(fitted.encoders.centre + deviations)
    return Embedded(fitted.pathways, scores, deviations * fitted.profile_scale)


def columns(model: Stored) -> dict[str, np.ndarray]:
    """Return the features that any pathway reads."""
    scaling = Scaling.from_parts(model)
    return dict(zip(scaling.assays, scaling.columns, strict=True))


def reader(model: Stored) -> Reader:
    """Return all encoders as attributions need them."""
    from raypipe.embedding.pathme.attributions import PathwayNetworks

    fitted = PathmeModel.from_parts(model)
    widths = [len(columns) for columns in fitted.scaling.columns]
    network = PathwayNetworks(fitted.encoders.unpack(), widths, fitted.profile_scale)
    return Reader("pathway", len(fitted.pathways), columns(model), fitted.side_by_side, network)


def _tables(
    fitted: Mapping[str, FittedPathway],
    overlap: np.ndarray,
    problem: PathwayData,
    points: Mapping[str, Point],
) -> dict[str, pd.DataFrame]:
    names, errors = list(fitted), [one.error for one in fitted.values()]
    pathways = pd.concat(
        [
            pd.DataFrame({"pathway": names, "error": errors, "redundancy": overlap}),
            pd.DataFrame(
                [map(len, problem.pathways[name]) for name in names],
                columns=[f"features_{assay}" for assay in problem.scaling.assays],
            ),
            pd.DataFrame([points[name] for name in names]).rename(columns={"loss": "search_loss"}),
        ],
        axis=1,
    )
    lengths = [len(one.curve) for one in fitted.values()]
    curves = {
        "pathway": np.repeat(np.array(names, object), lengths),
        "epoch": np.concatenate(list(map(np.arange, lengths))),
        "error": np.concatenate([one.curve for one in fitted.values()], dtype=float),
    }
    weights = {"assay": problem.scaling.assays, "weight": problem.training.assay_weights}
    return {
        "pathways": pathways,
        "loss_curves": pd.DataFrame(curves),
        "assay_weights": pd.DataFrame(weights),
    }
