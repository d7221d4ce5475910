"""The paper's two searches that look at outcomes: over the sizes, and over the smoothing."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import NamedTuple, cast

import numpy as np
import pandas as pd

from raypipe.clustering import clusterers as kmeans
from raypipe.clustering import stage as cluster
from raypipe.config import Settings
from raypipe.data.cohort import Cohort, Outcomes
from raypipe.embedding import stage as embed
from raypipe.embedding.interface import Embedding, Guidance, reusable
from raypipe.embedding.maui.method import unguided
from raypipe.embedding.stage import embedding
from raypipe.errors import InputError
from raypipe.evaluation import Subject
from raypipe.evaluation.hazards import MIN_EVENTS, complete_cases
from raypipe.evaluation.labels import agreement, classification
from raypipe.evaluation.prognosis import concordance
from raypipe.evaluation.survival import survival_by_cluster
from raypipe.execution.work import InlineEngine, Work
from raypipe.notes import as_json

ALPHAS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
COMPOUND = ["auc", "ami", "minus_log10_p", "c_index"]
_K_WITHOUT_LABELS = 4


class _Guide(NamedTuple):
    cohort: Cohort
    outcomes: Outcomes
    settings: Settings


class _Quality(NamedTuple):
    """How well one candidate follows the outcomes. A figure that they cannot give is None."""

    auc: float | None
    ami: float | None
    minus_log10_p: float | None
    c_index: float | None
    c_index_fold_sd: float | None


def run(inputs: embed.Inputs, settings: Settings, work: Work) -> Embedding:
    """Embed as the embed stage does, with the settings of maui that outcomes choose."""
    guidance = guided(inputs.cohort, Guidance(inputs.outcomes, inputs.earlier), settings, work)
    return embed.embed(inputs.cohort, settings, work, guidance)


STAGE = replace(embed.STAGE, run=run, settings=embed.STAGE.settings | cluster.SETTINGS)


def guided(cohort: Cohort, guidance: Guidance, settings: Settings, work: Work) -> Guidance:
    """Return `guidance` with the table of candidates, if the settings ask for such a search."""
    if not settings.guided_by_outcomes or guidance.outcomes is None:
        return guidance
    candidates = reusable(guidance.earlier, "maui", settings)[1].get("maui_guided_search")
    if candidates is None:
        candidates = guide(cohort, guidance.outcomes, settings, work)
    return guidance._replace(candidates=candidates)


def guide(cohort: Cohort, outcomes: Outcomes, settings: Settings, work: Work) -> pd.DataFrame:
    """Score the whole grid against the first label and the primary endpoint.

    For each size, the smoothing is the lowest α whose c-index is within one standard deviation
    of the best. The sizes then compete on the compound score.

    Returns
    -------
    The table of candidates.
    """
    options = settings.maui
    by_size, by_alpha = options.search == "compound", options.smoothing == "c_index"
    grid = [
        {"hidden": hidden, "factors": factors, "smoothing": alpha}
        for hidden, factors, alpha in product(
            options.grid_hidden if by_size and not options.hidden else [options.hidden],
            options.grid_factors if by_size and not options.factors else [options.factors],
            ALPHAS if by_alpha else [options.smoothing],
        )
    ]
    scores = work.map("maui's guided search", _score, _Guide(cohort, outcomes, settings), grid)
    table = pd.concat([pd.DataFrame(grid), pd.DataFrame(scores)], axis=1).astype(float)
    table["compound"] = table[COMPOUND].dropna(axis=1, how="all").fillna(0).mean(axis=1)
    if table["c_index" if by_alpha else "compound"].isna().any():
        raise InputError(
            f"maui's guided search has nothing to go by: a c-index needs {MIN_EVENTS} events of "
            "the primary endpoint, and a label needs two classes. Leave out maui.search and "
            "maui.smoothing: c_index."
        )
    finalists = table.index
    if by_alpha:
        sizes = table.groupby(table.index // len(ALPHAS))
        finalists = pd.Index([_least_smoothing(candidates) for _, candidates in sizes])
    best = table.loc[finalists, "compound"].idxmax()
    return table.assign(chosen=table.index == best, guided_by_outcomes=True)


def _least_smoothing(candidates: pd.DataFrame) -> int:
    best = candidates.loc[candidates["c_index"].idxmax()]
    return int((candidates["c_index"] >= best["c_index"] - best["c_index_fold_sd"]).idxmax())


def _score(shared: _Guide, candidate: Mapping[str, object], device: str) -> _Quality:
    settings = unguided(shared.settings, dict(candidate)).model_copy(update={"supervise": None})
    work = Work(InlineEngine(device))
    subject = _analyse(shared, settings, work)
    scores: dict[str, object] = {}
    for label in shared.outcomes.labels[:1]:
        scores |= agreement(subject, label).summary
        scores |= classification(subject, label, settings, work).summary
    for endpoint in list(shared.outcomes.endpoints)[:1]:
        if p_value := survival_by_cluster(subject, endpoint, settings).summary["p_value"]:
            scores["minus_log10_p"] = -math.log10(cast(float, p_value))
        patients = complete_cases(subject, endpoint)
        if patients.follow_up.event.sum() >= MIN_EVENTS:
            scores |= concordance(subject, endpoint, patients, settings, work)
    return _Quality(*(cast(float | None, as_json(scores.get(name))) for name in _Quality._fields))


def _analyse(shared: _Guide, settings: Settings, work: Work) -> Subject:
    cohort, outcomes, maui = shared.cohort, shared.outcomes, embedding("maui")
    model = maui.fit(cohort, settings, work).model
    embedded = maui.transform(model, {name: one.values for name, one in cohort.assays.items()})
    classes = outcomes.clinical[outcomes.labels[0]].nunique() if outcomes.labels else 0
    k = settings.k
    if k == "auto":
        k = min(classes, settings.k_max) if classes > 1 else _K_WITHOUT_LABELS
    found = kmeans.kmeans_partition(embedded.profiles, [k], settings, work)
    clusters = found[k].labels + 1 if found else np.ones(len(cohort.samples), dtype=int)
    scores = pd.DataFrame(embedded.scores, columns=embedded.names)
    return Subject(cohort, outcomes, scores, clusters, {k: clusters})
