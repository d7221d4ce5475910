"""The embed stage: fit the study's methods, and score every sample with them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from raypipe.config import Settings
from raypipe.data.cohort import Cohort, Outcomes
from raypipe.embedding import pca
from raypipe.embedding.interface import (
    UNGUIDED,
    Embedded,
    Embedder,
    Embedding,
    Fit,
    Guidance,
    Method,
    embed_blocks,
)
from raypipe.embedding.maui import method as maui
from raypipe.embedding.pathme import method as pathme
from raypipe.errors import InputError
from raypipe.execution.steps import Stage
from raypipe.execution.work import Work
from raypipe.storage.records import Findings, Parts, Stored, nest, unnest

METHODS: dict[str, Method] = {"pathme": pathme, "maui": maui, "pca": pca}


class Inputs(NamedTuple):
    """`outcomes` are given only if the study asks for that, and `earlier` by a refresh."""

    cohort: Cohort
    outcomes: Outcomes | None = None
    earlier: Embedding | None = None


def run(inputs: Inputs, settings: Settings, work: Work) -> Embedding:
    """Return the scores, the profiles to cluster, and the model that gives both."""
    return embed(inputs.cohort, settings, work, Guidance(inputs.outcomes, inputs.earlier))


def _other_methods(settings: Settings) -> set[str]:
    return METHODS.keys() - settings.methods


STAGE = Stage(
    "embed",
    "embedding",
    run,
    Inputs,
    settings={"protocol", "seed", "method", "supervise", "pathme", "maui"},
    unused=_other_methods,
    tables={"pathways", "loss_curves", "search", "assay_weights"}
    | {"assay_weights_maui", "assay_weights_pca"}
    | {"maui_search", "maui_validation", "maui_training", "maui_guided_search"},
)


def embed(
    cohort: Cohort, settings: Settings, work: Work, guidance: Guidance = UNGUIDED
) -> Embedding:
    """Fit the settings' methods to a cohort, and score it."""
    method = embedding(settings.methods)
    fit = method.fit(cohort, settings, work, guidance)
    first = {name: values[:1] for name, values in cohort.values.items()}
    widths = {
        member.method: len(member.module.transform(member.model, first).names)
        for member in members(settings.methods, fit.model)
    }
    scored = Embedding.of(cohort.samples, _embedded(method, fit, cohort, work))
    findings = Findings(fit.tables, warnings=fit.warnings)
    return replace(scored, widths=widths, model=fit.model, findings=findings)


def _embedded(method: Embedder, fit: Fit, cohort: Cohort, work: Work) -> Embedded:
    return fit.embedded or embed_blocks(method.transform, fit.model, cohort.values, work)


def embedding(methods: str | Sequence[str]) -> Embedder:
    """Return one method, or several joined. Raise `InputError` for a name that is not known."""
    names = [methods] if isinstance(methods, str) else methods
    for name in set(names) - METHODS.keys():
        raise InputError(f"`method` is {name!r}. Choose from auto, {', '.join(METHODS)}.")
    return _Joint() if names[1:] else METHODS[names[0]]


class Member(NamedTuple):
    """One method of an embedding, its model, and the factor on its profiles."""

    method: str
    model: Stored
    weight: float

    @property
    def module(self) -> Method:
        """The method's functions."""
        return METHODS[self.method]


def members(methods: Sequence[str], model: Stored) -> list[Member]:
    """Take the model of `methods` apart, in the order of its scores."""
    if len(methods) == 1:
        return [Member(methods[0], model, 1.0)]
    weights = zip(methods, model["weights"], strict=True)
    return [Member(name, unnest(name, model), weight) for name, weight in weights]


def weight(profiles: np.ndarray) -> float:
    """Return the factor that gives a method's profiles a mean squared length of 1."""
    return float(1 / np.sqrt(np.square(profiles).sum(axis=1).mean()))


class _Joint:
    """Several methods side by side, weighted so that each has the same say in the clusters."""

    def check(self, cohort: Cohort, outcomes: Outcomes | None, settings: Settings) -> None:
        for name in settings.methods:
            METHODS[name].check(cohort, outcomes, settings)

    def fit(
        self, cohort: Cohort, settings: Settings, work: Work, guidance: Guidance = UNGUIDED
    ) -> Fit:
        """Fit each method as it would be fitted alone. A table that two have gets a suffix."""
        model: Parts = {"methods": settings.methods}
        tables: dict[str, pd.DataFrame] = {}
        parts, warnings = [], []

        def fit_alone(name: str) -> tuple[Fit, Embedded]:
            alone = settings.model_copy(update={"method": name})
            found = METHODS[name].fit(cohort, alone, work, guidance)
            return found, _embedded(METHODS[name], found, cohort, work)

        fits = work.together([partial(fit_alone, name) for name in settings.methods])
        for name, (found, embedded) in zip(settings.methods, fits, strict=True):
            parts.append(embedded)
            model |= nest(name, found.model)
            tables |= {
                f"{t}_{name}" if t in tables else t: rows for t, rows in found.tables.items()
            }
            warnings += found.warnings
        model["weights"] = weights = [weight(part.profiles) for part in parts]
        return Fit(model, tables, list(dict.fromkeys(warnings)), _joined(parts, weights))

    def transform(self, model: Stored, values: Mapping[str, np.ndarray]) -> Embedded:
        found = members(model["methods"], model)
        parts = [member.module.transform(member.model, values) for member in found]
        return _joined(parts, [member.weight for member in found])


def _joined(parts: Sequence[Embedded], weights: Sequence[float]) -> Embedded:
    return Embedded(
        [name for part in parts for name in part.names],
        np.hstack([part.scores for part in parts]),
        np.hstack([part.profiles * factor for part, factor in zip(parts, weights, strict=True)]),
    )
