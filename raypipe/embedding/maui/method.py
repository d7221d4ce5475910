"""maui (Ronen et al. 2019): the latent factors of a variational autoencoder over all assays."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from raypipe.config import Settings
from raypipe.data.cohort import Cohort, Outcomes
from raypipe.embedding.interface import (
    UNGUIDED,
    Embedded,
    Fit,
    Guidance,
    Reader,
    check_supervision,
    in_blocks,
    reusable,
    target_of,
)
from raypipe.embedding.maui import encoder as maui
from raypipe.embedding.maui.encoder import HELD_OUT, HISTORY, Recipe, TrainingData
from raypipe.embedding.maui.reduction import Reduced, Reduction
from raypipe.embedding.maui.smoothing import Smoothing, check_network
from raypipe.embedding.pca import Preprocessing, default_limits, thinned
from raypipe.embedding.search import (
    Evaluation,
    Interval,
    Point,
    Proposal,
    Score,
    Study,
    minimise,
    round_sizes,
)
from raypipe.embedding.targets import Target
from raypipe.errors import InputError
from raypipe.execution.work import Work
from raypipe.notes import note
from raypipe.stats.seeds import derive_seed, generator
from raypipe.storage.records import Parts, Record, Stored, nest, unnest

GIVES = "the latent factors of a variational autoencoder"
NEEDS_PATHWAYS, PAPER_CLUSTERER = False, "kmeans"

PAPER = Recipe(
    hidden=1100,
    factors=100,
    epochs=600,
    batch_size=100,
    warm_up=100,
    learning_rate=1e-3,
    from_components=False,
)
SIZED = PAPER._replace(
    epochs=200,
    batch_size=64,
    warm_up=4,
    learning_rate=2e-3,
    from_components=True,
    epoch_samples=5000,
)
PAPER_GENES = 5000
PAPER_OTHER_FEATURES = 500
MIN_SAMPLES = 5
HELD_OUT_SHARE = 0.2
_SMALL_BATCHES_UP_TO, _MOST_GROWTH = 2000, 4
_SEARCH_SAMPLES = 2500
_SEARCH_TABLES = ("maui_search", "maui_validation")
_MIN_GAIN = 0.1
"""In nats per sample, over predicting the mean."""

_PER_ROUND = 2
_MARGIN = 0.02


@dataclass(frozen=True)
class MauiModel(Record):
    """A fitted maui.

    Attributes
    ----------
    vae
        The network's arrays, as `encoder.freeze` names them.
    candidates
        How many models an outcome chose this one from, if a search was guided by one.
    """

    smoothing: Smoothing
    preprocessing: Preprocessing
    vae: Mapping[str, np.ndarray]
    recipe: Recipe | None = None
    candidates: int | None = None

    def standardise(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the smoothed and standardised assays side by side, with NaN for gaps."""
        return self.preprocessing.standardise(self.smoothing.apply(values))

    def to_parts(self) -> Parts:
        """Return the parts, under the names that they have in every storage format."""
        parts = self.smoothing.to_parts() | self.preprocessing.to_parts() | nest("vae", self.vae)
        known = {"recipe": self.recipe and self.recipe._asdict(), "candidates": self.candidates}
        return parts | {name: value for name, value in known.items() if value}

    @classmethod
    def from_parts(cls, parts: Stored) -> Self:
        """Invert `to_parts`."""
        return cls(
            Smoothing.from_parts(parts),
            Preprocessing.from_parts(parts),
            unnest("vae", parts),
            Recipe(**parts["recipe"]) if "recipe" in parts else None,
            parts.get("candidates"),
        )


class Choice(NamedTuple):
    """The best recipe, cut to its best epoch, with its validation and every evaluation made."""

    recipe: Recipe
    history: np.ndarray
    evaluations: pd.DataFrame


class _Part(NamedTuple):
    """The rows of a fit, and what supervises it."""

    training: np.ndarray | slice
    held_out: np.ndarray | None
    outcome: Target | None


class _Trained(NamedTuple):
    vae: dict[str, np.ndarray]
    history: np.ndarray
    baseline: float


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
    earlier, searches = reusable(guidance.earlier, "maui", settings)
    outcome, candidates = target_of(guidance.outcomes, settings), guidance.candidates
    if candidates is not None:
        settings = winner(candidates, settings)
    if outcome is None and not settings.preset.published_maui:
        cohort = thinned(cohort, settings.seed)
    smoothing = Smoothing.fit(cohort, float(settings.maui.smoothing))
    cohort = smoothing.smoothed(cohort)
    inputs = Preprocessing.fit(cohort, _limits(cohort, settings), work)
    recipe = _recipe(inputs, len(cohort.samples), settings)
    tables = {"assay_weights": inputs.table()}
    budget = settings.maui.evaluations
    budget = settings.preset.maui_evaluations if budget is None else budget
    n_inputs = 2 * recipe.factors if recipe.from_components else None
    task = partial(work.call, "maui's inputs", _reduce, inputs, cohort.values, n_inputs)
    pieces: list[Callable[[], Any]] = [partial(task, _Part(slice(None), None, outcome))]
    if "maui_search" in searches:
        recipe = MauiModel.from_parts(earlier).recipe or recipe
        tables |= {name: searches[name].assign(reused=True) for name in _SEARCH_TABLES}
    elif budget or not settings.preset.published_maui:
        part = _split(len(cohort.samples), settings.seed)
        pieces.append(lambda: choose(task(part)[1], recipe, budget, settings, work))
    (reduction, reduced), *choices = work.together(pieces)
    for choice in choices:
        recipe = choice.recipe
        tables |= {"maui_search": choice.evaluations, "maui_validation": _epochs(choice.history)}
    (result,) = work.map("maui", _train, reduced, [(recipe, settings.seed)])
    weights = reduction.expand(result.vae)
    vae = maui.freeze(reduced.training.inputs, reduction.projection, weights, outcome)
    history = _epochs(result.history).drop(columns=HELD_OUT)
    warnings = inputs.warnings(cohort)
    gain = result.baseline - history["reconstruction"].iloc[-1]
    if (search := tables.get("maui_search")) is not None:
        gain = search["gain"][search["chosen"]].item()
    if gain < _MIN_GAIN:
        warnings.append(note("maui_no_better_than_mean"))
    model = MauiModel(smoothing, inputs, vae, recipe)
    tables["maui_training"] = history
    if candidates is not None:
        model, tables["maui_guided_search"] = replace(model, candidates=len(candidates)), candidates
    return Fit(model.to_parts(), tables, warnings)


@in_blocks
def transform(model: Stored, values: Mapping[str, np.ndarray]) -> Embedded:
    """Return the rectified mean of each sample's factors."""
    fitted = MauiModel.from_parts(model)
    fused = fitted.preprocessing.fusion.fuse(fitted.standardise(values))
    scores, profiles = maui.encode(fitted.vae, fused)
    return Embedded([f"LF{i + 1}" for i in range(scores.shape[1])], scores, profiles)


def columns(model: Stored) -> dict[str, np.ndarray]:
    """Return the features that the model reads."""
    return Preprocessing.from_parts(model).columns


def reader(model: Stored) -> Reader:
    """Return the encoder as attributions need it."""
    from raypipe.embedding.deep_shap import FactorNetwork

    fitted = MauiModel.from_parts(model)
    network = FactorNetwork.of_vae(fitted.preprocessing.fusion, fitted.vae)
    return Reader("factor", len(network.second), columns(model), fitted.standardise, network)


def _split(n_samples: int, seed: int) -> _Part:
    """Hold out a fifth of the samples that a search takes."""
    order = generator(seed, "maui", "split").permutation(n_samples)[:_SEARCH_SAMPLES]
    cut = max(1, round(HELD_OUT_SHARE * len(order)))
    return _Part(order[cut:], order[:cut], None)


def _reduce(
    inputs: Preprocessing, values: Mapping[str, np.ndarray], n_inputs: int | None, part: _Part
) -> tuple[Reduction, Reduced]:
    def problem(rows: np.ndarray | slice) -> TrainingData:
        return problem_of(inputs, {name: values[name][rows] for name in inputs.scalers})

    held_out = None if part.held_out is None else problem(part.held_out)
    return Reduction.fit(problem(part.training)._replace(outcome=part.outcome), n_inputs, held_out)


def choose(problem: Reduced, first: Recipe, budget: int, settings: Settings, work: Work) -> Choice:
    """Validate the `first` recipe, then `budget` others of sizes that the search proposes."""
    shared, start = (
        (problem, first, settings.seed),
        {"hidden": first.hidden, "factors": first.factors},
    )
    space = {
        name: Interval(max(1, size // 2), 2 * size, log=True)
        for name, size in start.items()
        if getattr(settings.maui, name) is None
    }
    study = Study("maui", space, derive_seed(settings.seed, "maui", "search"), start)
    if budget and space:
        sizes = round_sizes(budget, _PER_ROUND)
        sizes[0] += 1
        (evaluations,) = minimise(
            "maui's sizes", _score_round, shared, [[study]], sizes, work
        ).values()
    else:
        evaluations = [Evaluation(start, *_score_round(shared, [Proposal("maui", start)], work))]
    best = _best(evaluations)
    table = pd.DataFrame(
        {**start, **point, "epochs": score.epochs, "loss": score.loss, "gain": score.gain}
        for point, score in evaluations
    )
    table["chosen"] = [one is best for one in evaluations]
    recipe = _resized(first, best.point)._replace(epochs=best.score.epochs)
    return Choice(recipe, np.array(best.score.history), table)


def _best(evaluations: Sequence[Evaluation]) -> Evaluation:
    """Keep the first sizes unless others are clearly better, so that seeds seldom disagree."""
    first, lowest = evaluations[0], min(evaluations, key=lambda one: one.score.loss)
    is_clear = first.score.loss - lowest.score.loss > _MARGIN * abs(first.score.gain)
    return lowest if is_clear else first


def _resized(recipe: Recipe, point: Point) -> Recipe:
    hidden, factors = point.get("hidden", recipe.hidden), point.get("factors", recipe.factors)
    return recipe._replace(hidden=int(hidden), factors=int(factors))


def _score_round(
    shared: tuple[Reduced, Recipe, int], proposals: Sequence[Proposal], work: Work
) -> list[Score]:
    problem, first, seed = shared
    recipes = [(_resized(first, proposal.point), seed) for proposal in proposals]
    return work.map("maui's epochs", _validate, problem, recipes)


def _validate(problem: Reduced, item: tuple[Recipe, int], device: str) -> Score:
    from raypipe.embedding.maui.training import validate  # Only a worker imports torch.

    found = validate(problem, *item, device)
    return Score(found.loss, found.epoch, found.gain, found.history.tolist())


def problem_of(inputs: Preprocessing, values: Mapping[str, np.ndarray]) -> TrainingData:
    """Return samples as the autoencoder reads and predicts them."""
    standard = inputs.standardise(values)
    binary = np.repeat([scaler.binary for scaler in inputs.scalers.values()], inputs.fusion.widths)
    targets = np.where(binary & ~np.isnan(standard), standard > 0, standard)
    return TrainingData(inputs.fusion.fuse(standard), targets, binary, inputs.fusion.widths)


def _recipe(inputs: Preprocessing, n_samples: int, settings: Settings) -> Recipe:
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
            name: PAPER_GENES if assay.traits.transcriptome else PAPER_OTHER_FEATURES
            for name, assay in cohort.assays.items()
        }
    return dict.fromkeys(limits, asked) if isinstance(asked, int) else limits | (asked or {})


def _train(problem: Reduced, item: tuple[Recipe, int], device: str) -> _Trained:
    from raypipe.embedding.maui import training

    trained = training.fit(problem, *item, device)
    return _Trained(trained.model.to_arrays(), trained.history, trained.baseline)


def _epochs(history: np.ndarray) -> pd.DataFrame:
    table = pd.DataFrame(history, columns=HISTORY).astype({"active_factors": int})
    table.insert(0, "epoch", table.index + 1)
    return table


def winner(candidates: pd.DataFrame, settings: Settings) -> Settings:
    """Return the settings of the chosen candidate, which need no guide."""
    row = candidates[candidates["chosen"]].iloc[0]
    sizes = {name: int(row[name]) for name in ("hidden", "factors") if pd.notna(row[name])}
    return unguided(settings, {**sizes, "smoothing": float(row["smoothing"])})


def unguided(settings: Settings, candidate: Mapping[str, object]) -> Settings:
    """Return the settings of one candidate of a search that outcomes guide."""
    return settings.model_copy(
        update={
            "maui": settings.maui.model_copy(update={**candidate, "search": "likelihood"}),
            "evaluation": type(settings.evaluation)(),
        }
    )
