"""maui (Ronen et al. 2019): the latent factors of a variational autoencoder over all assays."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from raypipe.config import Settings
from raypipe.data.cohort import Cohort, Outcomes
from raypipe.embedding.interface import (
    UNGUIDED,
    Embedded,
    Fit,
    Guidance,
    Interval,
    Reader,
    ask,
    check_supervision,
    reusable,
    target_of,
)
from raypipe.embedding.maui import encoder as maui
from raypipe.embedding.maui.encoder import HELD_OUT, HISTORY, Recipe, TrainingData
from raypipe.embedding.maui.smoothing import apply_smoothing, check_network, fit_smoothing
from raypipe.embedding.pca import Inputs, default_limits
from raypipe.embedding.targets import Target
from raypipe.errors import InputError
from raypipe.execution.work import Result, Work
from raypipe.stats.seeds import derive_seed
from raypipe.storage.records import Stored, nest, unnest

GIVES = "the latent factors of a variational autoencoder"
NEEDS_PATHWAYS, PAPER_CLUSTERER = False, "kmeans"

_PER_ROUND = 4
_MARGIN = 0.02


class Choice(NamedTuple):
    """The best recipe, cut to its best epoch, with its validation and every evaluation made."""

    recipe: Recipe
    gain: float
    history: np.ndarray
    evaluations: pd.DataFrame


class _Search(NamedTuple):
    problem: TrainingData
    first: Recipe
    settings: Settings
    budget: int


def choose(
    problem: TrainingData, first: Recipe, budget: int, settings: Settings, work: Work
) -> Choice:
    """Validate the `first` recipe, then `budget` others of sizes that Optuna proposes."""
    search = _Search(problem, first, settings, budget if _ranges(first, settings) else 0)
    if search.budget:
        rounds = -(-budget // _PER_ROUND)
        (state,) = work.search("maui's sizes", _step, search, [None], rounds=rounds)
    else:
        state = _step(search, None, None, work)
    best = _best(state["evaluations"])
    recipe = first._replace(**{name: best[name] for name in ("hidden", "factors", "epochs")})
    table = pd.DataFrame({**one, "chosen": one is best} for one in state["evaluations"])
    return Choice(recipe, best["gain"], state["history"], table)


def _best(evaluations: list[dict[str, Any]]) -> dict[str, Any]:
    """Keep the first sizes unless others are clearly better, so that seeds seldom disagree."""
    first, lowest = evaluations[0], min(evaluations, key=lambda one: one["loss"])
    return lowest if first["loss"] - lowest["loss"] > _MARGIN * abs(first["gain"]) else first


def _ranges(first: Recipe, settings: Settings) -> dict[str, Interval]:
    """Return the bounds of each size that the user has not fixed."""
    ranges = {
        "hidden": Interval(max(1, first.hidden // 2), 2 * first.hidden, log=True),
        "factors": Interval(max(1, first.factors // 2), 2 * first.factors, log=True),
    }
    return {name: ends for name, ends in ranges.items() if getattr(settings.maui, name) is None}


def _step(search: _Search, item: None, state: Result | None, work: Work) -> Result:
    state = state or {"evaluations": [], "round": 0}
    evaluations = list(state["evaluations"])
    count = min(_PER_ROUND, search.budget - _PER_ROUND * state["round"])
    recipes = ([] if evaluations else [search.first]) + _propose(search, evaluations, count)
    results = work.map("maui's epochs", _validate, search, recipes)
    for recipe, result in zip(recipes, results, strict=True):
        tried = {"hidden": recipe.hidden, "factors": recipe.factors, "epochs": result["epoch"]}
        evaluations.append({**tried, "loss": result["loss"], "gain": result["gain"]})
        if _best(evaluations) is evaluations[-1]:
            state = state | {"history": result["history"]}
    done = len(evaluations) > search.budget
    return state | {"evaluations": evaluations, "round": state["round"] + 1, "done": done}


def _propose(search: _Search, evaluations: list[dict[str, Any]], count: int) -> list[Recipe]:
    if count == 0:
        return []
    space = _ranges(search.first, search.settings)
    seed = derive_seed(search.settings.seed, "maui", "search")
    return [search.first._replace(**sizes) for sizes in ask(space, evaluations, count, seed)]


def _validate(search: _Search, recipe: Recipe, device: str) -> Result:
    from raypipe.embedding.maui.training import validate  # Only a worker imports torch.

    return validate(search.problem, recipe, search.settings.seed, device)


PAPER = Recipe(
    hidden=1100,
    factors=100,
    epochs=600,
    batch_size=100,
    warm_up=100,
    learning_rate=1e-3,
    from_components=False,
)
SIZED = PAPER._replace(epochs=200, batch_size=64, warm_up=4, from_components=True)
PAPER_GENES = 5000
PAPER_OTHER_FEATURES = 500
MIN_SAMPLES = 5
_SMALL_BATCHES_UP_TO, _MOST_GROWTH = 2000, 4
_SEARCH_TABLES = ("maui_search", "maui_validation")
_MIN_GAIN = 0.1
"""In nats per sample, over predicting the mean."""


def check(cohort: Cohort, outcomes: Outcomes | None, settings: Settings) -> None:
    """Raise `InputError` if maui cannot be fitted as the settings ask."""
    check_supervision(outcomes, settings)
    options = settings.maui
    if len(cohort.samples) < MIN_SAMPLES:
        raise InputError(
            f"maui needs at least {MIN_SAMPLES} samples, and the cohort has "
            f"{len(cohort.samples)}. Add samples, or use method: pca."
        )
    named = options.max_features if isinstance(options.max_features, dict) else {}
    if unknown := sorted(named.keys() - cohort.assays.keys()):
        raise InputError(
            f"maui.max_features names {', '.join(unknown)}, which is no assay of the study. "
            f"Choose from {', '.join(cohort.assays)}."
        )
    if settings.needs_network:
        check_network(cohort)
    has_guide = outcomes is not None and bool(
        outcomes.endpoints or (outcomes.labels and options.smoothing != "c_index")
    )
    if settings.guided_by_outcomes and not has_guide:
        raise InputError(
            "maui.smoothing: c_index needs an endpoint, and maui.search: compound needs an "
            "endpoint or a label. Name one in the study, or leave out that setting."
        )


def fit(cohort: Cohort, settings: Settings, work: Work, guidance: Guidance = UNGUIDED) -> Fit:
    """Learn the factors from the assays, with the settings that outcomes choose if so asked."""
    model, tables = reusable(guidance.earlier, "maui", settings)
    outcome = target_of(guidance.outcomes, settings)
    if (candidates := guidance.candidates) is None:
        return _fit(cohort, outcome, settings, work, model, tables)
    found = _fit(cohort, outcome, winner(candidates, settings), work, model, tables)
    tables = found.tables | {"maui_guided_search": candidates}
    return Fit(found.model | {"candidates": len(candidates)}, tables, found.warnings)


def _fit(
    cohort: Cohort,
    outcome: Target | None,
    settings: Settings,
    work: Work,
    earlier: Stored,
    searches: Mapping[str, pd.DataFrame],
) -> Fit:
    smoothing, cohort = fit_smoothing(cohort, float(settings.maui.smoothing))
    inputs = Inputs.fit(cohort, _limits(cohort, settings))
    problem = problem_of(inputs, cohort.values)
    recipe = _recipe(inputs, len(cohort.samples), settings)
    tables = {"assay_weights": inputs.table()}
    budget = settings.maui.evaluations
    budget = settings.preset.maui_evaluations if budget is None else budget
    if "maui_search" in searches:
        recipe = Recipe(**earlier["recipe"])
        tables |= {name: searches[name].assign(reused=True) for name in _SEARCH_TABLES}
    elif budget or not settings.preset.published_maui:
        choice = choose(problem, recipe, budget, settings, work)
        recipe = choice.recipe
        tables |= {"maui_search": choice.evaluations, "maui_validation": _epochs(choice.history)}
    (result,) = work.map(
        "maui", _train, problem._replace(outcome=outcome), [(recipe, settings.seed)]
    )
    history = _epochs(result["history"]).drop(columns=HELD_OUT)
    warnings = inputs.warnings(cohort)
    gain = result["baseline"] - history["reconstruction"].iloc[-1]
    if (search := tables.get("maui_search")) is not None:
        gain = search["gain"][search["chosen"]].item()
    if gain < _MIN_GAIN:
        warnings.append(
            "maui predicts the assays no better than their mean does, so its factors may be noise."
        )
    model = {**smoothing, **inputs.to_model(), **nest("vae", unnest("vae", result))}
    return Fit(model | {"recipe": recipe._asdict()}, tables | {"maui_training": history}, warnings)


def transform(model: Mapping[str, Any], values: Mapping[str, np.ndarray]) -> Embedded:
    """Return the rectified mean of each sample's factors."""
    fused = Inputs.from_model(model).fuse(apply_smoothing(model, values))
    scores, profiles = maui.encode(unnest("vae", model), fused)
    return Embedded([f"LF{i + 1}" for i in range(scores.shape[1])], scores, profiles)


def columns(model: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Return the features that the model reads."""
    return Inputs.from_model(model).columns


def reader(model: Mapping[str, Any]) -> Reader:
    """Return the encoder as attributions need it."""
    from raypipe.embedding.deep_shap import FactorNetwork

    inputs = Inputs.from_model(model)
    network = FactorNetwork.of_vae(inputs.fusion, unnest("vae", model))
    return Reader(
        "factor", len(network.second), inputs.columns, partial(_smoothed, model, inputs), network
    )


def _smoothed(
    model: Mapping[str, Any], inputs: Inputs, values: Mapping[str, np.ndarray]
) -> np.ndarray:
    return inputs.standardise(apply_smoothing(model, values))


def problem_of(inputs: Inputs, values: Mapping[str, np.ndarray]) -> TrainingData:
    """Return samples as the autoencoder reads and predicts them."""
    standard = inputs.standardise(values)
    binary = np.repeat([scaler.binary for scaler in inputs.scalers.values()], inputs.fusion.widths)
    targets = np.where(binary & ~np.isnan(standard), standard > 0, standard)
    return TrainingData(inputs.fusion.fuse(standard), targets, binary, inputs.fusion.widths)


def _recipe(inputs: Inputs, n_samples: int, settings: Settings) -> Recipe:
    """Return the paper's model or one sized to the cohort, with what the user has fixed."""
    options, recipe = settings.maui, PAPER
    if not settings.preset.published_maui:
        supported = min(inputs.n_dimensions, n_samples // 2, int(inputs.fusion.widths.sum()))
        factors = options.factors or supported
        recipe = SIZED._replace(hidden=4 * factors, factors=factors)
        if options.batch_size is None:
            # Larger batches cost less per patient, and reach the same loss at a higher rate.
            growth = min(max(n_samples / _SMALL_BATCHES_UP_TO, 1), _MOST_GROWTH)
            size, rate = round(SIZED.batch_size * growth), SIZED.learning_rate * growth**0.5
            recipe = recipe._replace(batch_size=size, learning_rate=rate)
    fixed = options.model_dump(include={"hidden", "factors", "batch_size"}, exclude_none=True)
    return recipe._replace(**fixed, epochs=options.max_epochs or recipe.epochs)


def _limits(cohort: Cohort, settings: Settings) -> dict[str, int]:
    limits, asked = default_limits(cohort), settings.maui.max_features
    if settings.preset.published_maui:
        limits = {
            name: PAPER_GENES if assay.kind == "expression" else PAPER_OTHER_FEATURES
            for name, assay in cohort.assays.items()
        }
    return dict.fromkeys(limits, asked) if isinstance(asked, int) else limits | (asked or {})


def _train(problem: TrainingData, item: tuple[Recipe, int], device: str) -> Result:
    from raypipe.embedding.maui import training as maui_fitting  # `transform` needs no torch.

    projection, trained = maui_fitting.fit(problem, *item, device)
    return {
        **nest("vae", maui.freeze(problem, projection, trained.model.to_arrays())),
        "history": trained.history,
        "baseline": trained.baseline,
    }


def _epochs(history: np.ndarray) -> pd.DataFrame:
    table = pd.DataFrame(history, columns=HISTORY).astype({"active_factors": int})
    table.insert(0, "epoch", table.index + 1)
    return table


def winner(candidates: pd.DataFrame, settings: Settings) -> Settings:
    """Return the settings of the chosen candidate, which need no guide."""
    row = candidates[candidates["chosen"]].iloc[0]
    sizes = {name: int(row[name]) for name in ("hidden", "factors") if pd.notna(row[name])}
    return unguided(settings, {**sizes, "smoothing": float(row["smoothing"])})


def unguided(settings: Settings, candidate: dict[str, Any]) -> Settings:
    """Return the settings of one candidate of a search that outcomes guide."""
    return settings.model_copy(
        update={
            "maui": settings.maui.model_copy(update={**candidate, "search": "likelihood"}),
            "evaluation": type(settings.evaluation)(),
        }
    )
