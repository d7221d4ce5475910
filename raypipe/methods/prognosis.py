"""Predict held-out patients' risk from factors, with every choice made on the others."""

import numpy as np

from raypipe.methods.concordance import pair_counts
from raypipe.methods.cox import fit_cox, score_test
from raypipe.methods.folds import standardise, stratified_folds
from raypipe.methods.survival import FollowUp

FOLDS = 5
PENALTIES = np.array([10_000.0, 1000.0, 100.0, 10.0, 1.0])
COVARIATE_PENALTY = 1.0
SELECTION_LEVEL = 0.05
MAX_SELECTED = 30


def held_out_risks(
    factors: np.ndarray,
    covariates: np.ndarray,
    follow_up: FollowUp,
    held_out: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the risks of the `held_out` patients with the factors, and from covariates alone.

    The ridge penalty is the one with most concordant pairs in an inner cross-validation, which
    repeats the scaling and the selection of factors.

    Returns
    -------
    Shape ``(2, n_held_out)``.
    """
    training = ~held_out
    known = follow_up[training]
    concordant = np.zeros(len(PENALTIES))
    for inner in stratified_folds(known.event, FOLDS, rng):
        risks = _risks(factors[training], covariates[training], known[~inner], inner, PENALTIES)
        concordant += pair_counts(risks, known[inner])[0][:, 0]
    chosen = PENALTIES[concordant.argmax(), None]
    return np.vstack(
        [_risks(terms, covariates, known, held_out, chosen) for terms in (factors, factors[:, :0])]
    )


def _risks(
    factors: np.ndarray,
    covariates: np.ndarray,
    known: FollowUp,
    held_out: np.ndarray,
    penalties: np.ndarray,
) -> np.ndarray:
    """Return the held-out risks under each penalty. `known` is the other patients' follow-up."""
    training = ~held_out
    factors, covariates = standardise(factors, training), standardise(covariates, training)
    p_values = score_test(factors[training], covariates[training], known, penalty=COVARIATE_PENALTY)
    best = np.argsort(p_values, kind="stable")[:MAX_SELECTED]
    terms = np.hstack([covariates, factors[:, best[p_values[best] < SELECTION_LEVEL]]])
    is_covariate = np.arange(terms.shape[1]) < covariates.shape[1]
    ridge = np.where(is_covariate, COVARIATE_PENALTY, penalties[:, None])
    designs = np.broadcast_to(terms[training], (len(penalties), *terms[training].shape))
    coefficients = fit_cox(designs, known, penalty=ridge).coefficients
    # A matrix product may round equal rows differently, which would break their ties.
    return (coefficients[:, None] * terms[held_out]).sum(axis=2)
