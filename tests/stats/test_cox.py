import numpy as np
import pandas as pd
from lifelines import CoxPHFitter

from raypipe.stats.cox import fit_cox, score_test, screen
from raypipe.stats.survival import FollowUp
from tests.support.planted import follow_up
from tests.support.r import run_r_on_each

R_SCRIPT = """
base <- coef(coxph(d$y ~ d$c0 + d$c1))
for (f in d[startsWith(names(d), "f")]) {
  fit <- coxph(d$y ~ f + d$c0 + d$c1)
  score <- coxph(d$y ~ f + d$c0 + d$c1, init = c(0, base), iter.max = 0)$score
  show(c(coef(summary(fit))[1, c(1, 3, 5)], 1 - pchisq(score, 1)))
}
"""


def cohort(**options):
    rng = np.random.default_rng(3)
    factors, covariates = rng.normal(size=(90, 4)), rng.normal(size=(90, 2))
    outcome = follow_up(rng, 0.6 * factors[:, 0] + covariates[:, 0], **options)
    frame = pd.DataFrame(factors).add_prefix("f").join(pd.DataFrame(covariates).add_prefix("c"))
    frame = frame.assign(time=outcome.time, event=outcome.event.astype(int), entry=outcome.entry)
    return factors, covariates, outcome, frame.dropna(axis=1)


def test_screening_and_the_score_test_agree_with_r(tmp_path):
    cohorts = [cohort(), cohort(ties=True), cohort(ties=True, entry=True)]
    references = run_r_on_each(R_SCRIPT, [frame for *_, frame in cohorts], tmp_path)

    for (*data, _), expected in zip(cohorts, references, strict=True):
        fits = screen(*data)
        found = [*fits, fits.p_values, score_test(*data)]
        np.testing.assert_allclose(found, np.transpose(expected), atol=1e-5)


def test_a_ridge_fit_agrees_with_lifelines():
    factors, covariates, outcome, frame = cohort(ties=True, entry=True)
    terms = np.hstack([factors, covariates])
    # lifelines penalises standardised coefficients, per patient.
    penalty = 0.3 * len(terms) * terms.var(axis=0, ddof=1)
    expected = CoxPHFitter(penalizer=0.3).fit(frame, "time", "event", entry_col="entry")

    fits = fit_cox(terms[None], outcome, penalty=penalty)

    np.testing.assert_allclose(fits.coefficients[0], expected.params_, atol=1e-4)


def test_degenerate_factors_are_not_significant_and_leave_the_others_alone():
    factors, covariates, outcome, _ = cohort()
    without_events = ~outcome.event & (np.arange(len(outcome)) < 30)
    odd = np.column_stack([np.ones(len(outcome)), without_events, -outcome.time, covariates[:, 0]])

    fits = screen(np.hstack([odd, factors]), covariates, outcome)

    assert (fits.p_values[:4] > 0.5).all()
    np.testing.assert_allclose(fits.coefficients[4:], screen(factors, covariates, outcome)[0])


def test_the_order_of_patients_and_the_unit_of_time_do_not_matter():
    factors, covariates, outcome, _ = cohort(ties=True)
    order = np.random.default_rng(0).permutation(len(outcome))
    other = FollowUp(outcome.time / 365, outcome.event)[order]

    fits = screen(factors[order], covariates[order], other)

    np.testing.assert_allclose(fits, screen(factors, covariates, outcome), atol=1e-9)
