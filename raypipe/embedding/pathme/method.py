"""PathME (Lemsara et al. 2020): one score per pathway, from an autoencoder of its features.

A study is one Bayesian search. The paper's protocol has a study for every pathway. The default has
one for each band of pathway sizes, scored on a few pathways of the band. A trial owns some studies
and fits a whole round of their proposals as stacks.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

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
    Interval,
    Range,
    Reader,
    ask,
    check_supervision,
    reusable,
)
from raypipe.embedding.pathme import encoder as pathway_encoder
from raypipe.embedding.pathme.stacks import OPTIMISERS, Job
from raypipe.embedding.pathme.tasks import PathwayData, budget, fit_all, fit_pathways, standardised
from raypipe.errors import FitError
from raypipe.execution.work import Result, Work
from raypipe.stats.seeds import derive_seed

GIVES = "one score per pathway from a multi-modal sparse autoencoder"
NEEDS_PATHWAYS, PAPER_CLUSTERER = True, "snmf"

_BANDS, _PATHWAYS_PER_BAND, _STUDIES_PER_TRIAL = 4, 6, 100


class Study(NamedTuple):
    """A search that is scored on `sample` and whose winner serves all of `pathways`."""

    name: str
    sample: list[str]
    pathways: list[str]


def space(assays: Sequence[str]) -> dict[str, Range]:
    """Return the paper's search space."""
    return {
        "batch_size": [4, 8, 16, 32],
        "optimiser": list(OPTIMISERS),
        "learning_rate": Interval(1e-5, 1e-1, log=True),
        "keep": Interval(0.5, 1.0),
        "penalty": Interval(1e-9, 1e-1, log=True),
        "lasso_share": Interval(0.0, 1.0),
        **{f"width_{assay}": Interval(0.0, 1.0) for assay in assays},
    }


def usual_point(assays: Sequence[str]) -> dict[str, Any]:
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
) -> tuple[dict[str, dict[str, Any]], pd.DataFrame | None]:
    """Return each pathway's settings, with ``epochs``, and every evaluation if there were any."""
    evaluations, max_epochs = budget(problem.settings)
    if evaluations == 0:
        point = {**usual_point(problem.scaling["assays"]), "epochs": max_epochs}
        return dict.fromkeys(problem.pathways, point), None
    _, tables = reusable(earlier, "pathme", problem.settings)
    if "search_loss" in tables.get("pathways", ()):
        return _reused(problem, tables["pathways"]), tables["search"].assign(reused=True)

    trials = plan_trials(problem)
    rounds = math.ceil(evaluations / problem.settings.preset.pathme_round_size)
    states = work.search("searching settings", search_round, problem, trials, rounds=rounds)
    chosen: dict[str, dict[str, Any]] = {}
    rows = []
    for trial, state in zip(trials, states, strict=True):
        for study, history in zip(trial, state["histories"], strict=True):
            chosen |= dict.fromkeys(study.pathways, min(history, key=lambda row: row["loss"]))
            rows += [{"study": study.name, "evaluation": i, **r} for i, r in enumerate(history, 1)]
    return chosen, pd.DataFrame(rows)


def plan_trials(problem: PathwayData) -> list[list[Study]]:
    """Group the pathways by size into studies, and the studies into trials, the largest first."""
    names = sorted(problem.pathways, key=lambda name: -sum(map(len, problem.pathways[name])))
    if problem.settings.preset.published_pathme:
        groups = _split(names, math.ceil(len(names) / _STUDIES_PER_TRIAL))
        return [[Study(name, [name], [name]) for name in group] for group in groups]
    bands = _split(names, min(_BANDS, math.ceil(len(names) / (2 * _PATHWAYS_PER_BAND))))
    studies = [
        Study(f"size band {i}", [p[len(p) // 2] for p in _split(band, _PATHWAYS_PER_BAND)], band)
        for i, band in enumerate(bands, 1)
    ]
    return [studies]


def search_round(
    problem: PathwayData, trial: list[Study], state: Result | None, work: Work
) -> Result:
    """Ask every study of a trial for proposals, cross-validate them all, and record the errors."""
    state = state or {"round": 0, "histories": [[] for _ in trial]}
    histories = [list(history) for history in state["histories"]]
    proposals = propose_round(problem, trial, histories)
    outcomes = fit_all(problem, [job for *_, jobs in proposals for job in jobs], work)
    for history, point, jobs in proposals:
        (error, epochs), outcomes = outcomes[: len(jobs)].mean(axis=0), outcomes[len(jobs) :]
        history.append({**point, "loss": float(error), "epochs": math.ceil(epochs)})
    done = len(histories[0]) == budget(problem.settings).evaluations
    return {"round": state["round"] + 1, "done": done, "histories": histories}


def propose_round(
    problem: PathwayData, trial: list[Study], histories: list[list[Any]]
) -> list[tuple[list[Any], dict[str, Any], list[Job]]]:
    """Return the next proposals, each with its study's history and the fits that will score it."""
    n_points = min(
        problem.settings.preset.pathme_round_size,
        budget(problem.settings).evaluations - len(histories[0]),
    )
    return [
        (history, point, [job for p in study.sample for job in problem.cross_validation(p, point)])
        for study, history in zip(trial, histories, strict=True)
        for point in _propose(problem, study, history, n_points)
    ]


def _reused(problem: PathwayData, earlier: pd.DataFrame) -> dict[str, dict[str, Any]]:
    """Give each pathway its earlier settings, or else those of the pathway nearest in size."""
    usual = usual_point(problem.scaling["assays"])
    rows = earlier.rename(columns={"search_loss": "loss"}).filter([*usual, "loss", "epochs"])
    points = [usual | row for row in rows.to_dict("records")]
    sizes = earlier.filter(regex="^features_").sum(axis=1).to_numpy()
    nearest = {
        name: points[np.abs(sizes - sum(map(len, features))).argmin()]
        for name, features in problem.pathways.items()
    }
    own = dict(zip(earlier["pathway"], points, strict=True))
    return {name: own.get(name, point) for name, point in nearest.items()}


def _propose(
    problem: PathwayData, study: Study, history: list[Any], n: int
) -> list[dict[str, Any]]:
    assays = problem.scaling["assays"]
    first = [] if history or problem.settings.preset.published_pathme else [usual_point(assays)]
    seed = derive_seed(problem.settings.seed, "embed", "search", study.name)
    return first + ask(space(assays), history, n - len(first), seed)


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
    encoders, table = fit_pathways(problem, points, work)
    failed = ~(table["error"] < 1)
    if failed.all():
        raise FitError(
            "No pathway's autoencoder reconstructs its features better than their mean. "
            "Run `raypipe check` to see what was read, or try `method: pca`."
        )
    warnings = [
        f"{failed.sum()} pathway(s) are left out because their fit is not finite or no better "
        f"than the mean, starting with {name}."
        for name in table["pathway"][failed][:1]
    ]

    table, encoders = table[~failed], [encoders[i] for i in np.flatnonzero(~failed)]
    table = table.assign(
        redundancy=pathway_encoder.redundancy(encoders, np.concatenate(table["loadings"].tolist()))
    )
    model = {
        **problem.scaling,
        **pathway_encoder.pack(encoders),
        "pathways": table["pathway"].tolist(),
        "profile_scale": (1 / np.sqrt(table["redundancy"]) / table["sd"]).to_numpy(),
    }
    tables = _tables(table, problem, points)
    return Fit(
        model, tables if evaluations is None else {**tables, "search": evaluations}, warnings
    )


def transform(model: Mapping[str, Any], values: Mapping[str, np.ndarray]) -> Embedded:
    """Return the pathway scores, from −1 to 1, and their weighted profiles."""
    inputs = [np.asfortranarray(assay) for assay in standardised(model, values)]
    deviations = np.column_stack([e.deviations(inputs) for e in pathway_encoder.unpack(model)])
    scores = np.tanh(model["centre"] + deviations)
    return Embedded(model["pathways"], scores, deviations * model["profile_scale"])


def columns(model: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Return the features that any pathway reads."""
    return {name: model[f"columns{j}"] for j, name in enumerate(model["assays"])}


def reader(model: Mapping[str, Any]) -> Reader:
    """Return all encoders as attributions need them."""
    from raypipe.embedding.pathme.attributions import PathwayNetworks

    encoders, read = pathway_encoder.unpack(model), columns(model)
    network = PathwayNetworks(encoders, [len(at) for at in read.values()], model["profile_scale"])
    return Reader("pathway", len(encoders), read, partial(_side_by_side, model), network)


def _side_by_side(model: Mapping[str, Any], values: Mapping[str, np.ndarray]) -> np.ndarray:
    return np.hstack(standardised(model, values))


def _tables(
    fitted: pd.DataFrame, problem: PathwayData, points: Mapping[str, Mapping[str, Any]]
) -> dict[str, pd.DataFrame]:
    names = fitted["pathway"].tolist()
    pathways = pd.concat(
        [
            fitted[["pathway", "error", "redundancy"]].reset_index(drop=True),
            pd.DataFrame(
                [map(len, problem.pathways[name]) for name in names],
                columns=[f"features_{assay}" for assay in problem.scaling["assays"]],
            ),
            pd.DataFrame([points[name] for name in names]).rename(columns={"loss": "search_loss"}),
        ],
        axis=1,
    )
    lengths = list(map(len, fitted["curve"]))
    curves = {
        "pathway": np.repeat(np.array(names, object), lengths),
        "epoch": np.concatenate(list(map(np.arange, lengths))),
        "error": np.concatenate(fitted["curve"].tolist(), dtype=float),
    }
    weights = {"assay": problem.scaling["assays"], "weight": problem.training.assay_weights}
    return {
        "pathways": pathways,
        "loss_curves": pd.DataFrame(curves),
        "assay_weights": pd.DataFrame(weights),
    }
