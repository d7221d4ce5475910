"""What the scores add to the covariates in predicting the survival of held-out patients."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from raypipe.config import Settings
from raypipe.evaluation import Subject
from raypipe.evaluation.hazards import MIN_EVENTS, Patients, complete_cases, hazards
from raypipe.evaluation.out_of_fold import FoldScores
from raypipe.execution.work import Work
from raypipe.notes import note
from raypipe.stats.cox import fit_cox, score_test
from raypipe.stats.scaling import row_blocks, standardise, stratified_folds
from raypipe.stats.seeds import generator
from raypipe.stats.survival import FollowUp, pair_counts
from raypipe.storage.records import Findings

FOLDS = 5
PENALTIES = np.array([10_000.0, 1000.0, 100.0, 10.0, 1.0])
COVARIATE_PENALTY = 1.0
SELECTION_LEVEL = 0.05
MAX_SELECTED = 30
RESAMPLES = 1000
_FITTING = 2**0.5
"""By how much the resampled standard error is widened, since it takes the fitted models as given.

Of two patients in different folds, each trains the model that scores the other. Where the model is
mostly noise those two terms are one, so the variance is twice that of independent terms.
"""


def held_out_risks(
    factors: np.ndarray,
    covariates: np.ndarray,
    follow_up: FollowUp,
    held_out: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the risks of the `held_out` patients from both kinds of term, then from each alone.

    The ridge penalty is the one with most concordant pairs in an inner cross-validation, which
    repeats the scaling and the selection of factors.

    Returns
    -------
    Shape ``(3, n_held_out)``: from both, from the covariates, and from the factors.
    """
    training = ~held_out
    known = follow_up[training]
    concordant = np.zeros(len(PENALTIES))
    for inner in stratified_folds(known.event, FOLDS, rng):
        risks = _fold_risks(
            factors[training], covariates[training], known[~inner], inner, PENALTIES
        )
        concordant += pair_counts(risks, known[inner])[0][:, 0]
    chosen = PENALTIES[concordant.argmax(), None]
    models = (factors, covariates), (factors[:, :0], covariates), (factors, covariates[:, :0])
    return np.vstack([_fold_risks(*terms, known, held_out, chosen) for terms in models])


def _fold_risks(
    factors: np.ndarray,
    covariates: np.ndarray,
    known: FollowUp,
    held_out: np.ndarray,
    penalties: np.ndarray,
) -> np.ndarray:
    """Return the held-out risks under each penalty. `known` is the other patients' follow-up."""
    training = ~held_out
    factors, covariates = standardise(factors, training), standardise(covariates, training)
    fitted = fit_cox(covariates[None, training], known, penalty=COVARIATE_PENALTY).coefficients
    terms = covariates
    if factors.shape[1]:
        p_values = score_test(
            factors[training], covariates[training], known, penalty=COVARIATE_PENALTY, fitted=fitted
        )
        best = np.argsort(p_values, kind="stable")[:MAX_SELECTED]
        terms = np.hstack([covariates, factors[:, best[p_values[best] < SELECTION_LEVEL]]])
    coefficients = np.zeros((len(penalties), terms.shape[1]))
    coefficients[:, : covariates.shape[1]] = fitted
    if terms.shape[1] > covariates.shape[1]:
        is_covariate = np.arange(terms.shape[1]) < covariates.shape[1]
        ridge = np.where(is_covariate, COVARIATE_PENALTY, penalties[:, None])
        designs = np.broadcast_to(terms[training], (len(penalties), *terms[training].shape))
        coefficients = fit_cox(designs, known, penalty=ridge, start=coefficients).coefficients
    # A matrix product may round equal rows differently, which would break their ties.
    return (coefficients[:, None] * terms[held_out]).sum(axis=2)


class _SurvivalData(NamedTuple):
    scores: FoldScores
    patients: Patients
    clusters: np.ndarray | None
    folds: np.ndarray
    resamples: np.ndarray


class _Pairs(NamedTuple):
    concordant: np.ndarray
    comparable: np.ndarray


def prognosis(
    subject: Subject, endpoint: str, settings: Settings, work: Work, unseen: Subject | None = None
) -> Findings:
    """Return the cross-validated c-index, and the clinically relevant scores.

    The latter come from `unseen`, if `subject`'s own scores were trained on outcomes.
    """
    patients = complete_cases(subject, endpoint)
    events = int(patients.follow_up.event.sum())
    summary: dict[str, object] = {
        "c_index": None,
        "n_cox": len(patients.positions),
        "events_cox": events,
    }
    if events < MIN_EVENTS:
        warning = note("too_few_events", endpoint=endpoint, n=events, needed=MIN_EVENTS)
        return Findings(summary=summary, warnings=[*patients.warnings, warning])
    indices, relevant = work.together(
        [
            lambda: Findings(summary=concordance(subject, endpoint, patients, settings, work)),
            lambda: _relevant(subject if unseen is None else unseen, endpoint, work),
        ]
    )
    found = Findings(summary=summary | dict(indices.summary), warnings=patients.warnings)
    return Findings.merge([found, relevant])


def _relevant(subject: Subject, endpoint: str, work: Work) -> Findings:
    patients = complete_cases(subject, endpoint)
    if patients.follow_up.event.sum() < MIN_EVENTS:
        return Findings()
    scores = subject.scores.iloc[patients.positions].reset_index(drop=True)
    return hazards(scores, patients.covariates, patients.follow_up, endpoint, work)


def concordance(
    subject: Subject, endpoint: str, patients: Patients, settings: Settings, work: Work
) -> dict[str, object]:
    """Return the c-index of the scores with the covariates, of each alone, and of the clusters.

    Clusters that were supervised have seen the outcomes, and get none.
    """
    rng = generator(settings.seed, "c-index", endpoint)
    repeats = settings.evaluation.repeats or settings.preset.c_index_repeats
    events = patients.follow_up.event
    folds = np.vstack([stratified_folds(events, FOLDS, rng) for _ in range(repeats)])
    clusters = subject.clusters[patients.positions] if settings.supervise is None else None
    scores = FoldScores.of(subject, settings, patients.positions)
    data = _SurvivalData(scores, patients, clusters, folds, _resamples(len(events), rng))
    refit = not data.scores.transductive
    results = work.map(f"c-index of {endpoint}", _pairs, data, range(len(folds)), stacked=refit)
    indices = _indices(results, int(events.sum()))
    return {**indices, "c_index_terms": list(patients.covariates), "transductive": not refit}


def _pairs(data: _SurvivalData, fold: int, device: str) -> _Pairs:
    held_out, patients = data.folds[fold], data.patients
    risks = held_out_risks(
        data.scores.without(held_out, device),
        patients.covariates.to_numpy(float),
        patients.follow_up,
        held_out,
        generator(data.scores.settings.seed, "c-index", "inner", fold),
    )
    if data.clusters is not None:
        members = (data.clusters[:, None] == np.unique(data.clusters)).astype(float)
        known = patients.follow_up[~held_out]
        of_clusters = _fold_risks(members[:, :0], members, known, held_out, PENALTIES[:1])
        risks = np.vstack([risks, of_clusters])
    return _Pairs(*pair_counts(risks, patients.follow_up[held_out], data.resamples[:, held_out]))


def _resamples(n: int, rng: np.random.Generator) -> np.ndarray:
    """Return how often each patient counts: in the cohort, then in each resample of it."""
    weights = np.ones((RESAMPLES + 1, n), np.uint8)
    for block in row_blocks(weights[1:]):
        drawn = rng.integers(n, size=block.shape) + n * np.arange(len(block))[:, None]
        block[:] = np.bincount(drawn.ravel(), minlength=block.size).reshape(block.shape)
    return weights


def _indices(counts: Sequence[tuple[np.ndarray, np.ndarray]], events: int) -> dict[str, object]:
    """Add up the `pair_counts` of the folds, so that no pair is compared across folds."""
    concordant, pairs = (np.array(part) for part in zip(*counts, strict=True))
    if not pairs.any():
        return {"c_index": None}
    defined, informative = pairs.any(axis=0), pairs[:, 0] > 0
    names = ("c_index", "c_index_covariates", "c_index_scores", "c_index_clusters")
    resampled = concordant.sum(axis=0)[:, defined] / pairs.sum(axis=0)[defined]
    indices = dict(zip(names, resampled, strict=False))
    indices["c_index_gain"] = indices["c_index"] - indices["c_index_covariates"]
    reach = _FITTING * stdtrit(events - 1, 0.975) * np.array([-1, 1])
    intervals = {
        f"{name}_interval": (values[0] + reach * values.std()).clip(-(name == "c_index_gain"), 1)
        for name, values in indices.items()
    }
    return {
        **{name: values[0] for name, values in indices.items()},
        **intervals,
        "c_index_fold_sd": np.std(concordant[informative, 0, 0] / pairs[informative, 0]),
    }
