"""Time the screening of 100 factors beside a loop over lifelines, and calibrate the statistics."""

from typing import Any

import numpy as np
import pandas as pd
from lifelines import CoxPHFitter
from threadpoolctl import threadpool_limits

from benchmarks.common import arguments, cpu_timed, show
from raypipe.config import Settings
from raypipe.data.cohort import Cohort, Outcomes
from raypipe.evaluation import Subject
from raypipe.evaluation.prognosis import prognosis
from raypipe.execution.work import Work
from raypipe.stats.cox import screen
from raypipe.stats.survival import FollowUp

FACTORS = 100


def simulate(n: int, seed: int, effect: float) -> tuple[np.ndarray, np.ndarray, FollowUp]:
    """Return factors, three covariates, and follow-up whose hazard the first factor sets."""
    rng = np.random.default_rng(seed)
    factors, covariates = rng.normal(size=(n, FACTORS)), rng.normal(size=(n, 3))
    death = rng.exponential(1500 * np.exp(-effect * factors[:, 0]))
    lost = rng.exponential(1000, n)
    return factors, covariates, FollowUp(np.ceil(np.minimum(death, lost)), death < lost)


def lifelines_loop(factors: np.ndarray, covariates: np.ndarray, follow_up: FollowUp) -> np.ndarray:
    """Return each factor's coefficient from a model of its own."""
    frame = pd.DataFrame(covariates).add_prefix("c").assign(T=follow_up.time, E=follow_up.event)
    fits = (CoxPHFitter().fit(frame.assign(factor=factor), "T", "E") for factor in factors.T)
    return np.array([fit.params_["factor"] for fit in fits])


def speed(n: int) -> dict[str, Any]:
    """Compare the two on one cohort."""
    data = simulate(n, 0, 0.7)
    (fits, seconds), (expected, loop) = cpu_timed(screen, *data), cpu_timed(lifelines_loop, *data)
    difference = np.abs(fits.coefficients - expected).max()
    row = {"stacked s": seconds, "lifelines s": loop, "speed-up": loop / seconds}
    return {"patients": n, **row, "largest difference": difference}


def calibration(effect: float, seeds: int) -> dict[str, Any]:
    """Evaluate many cohorts of 120 patients, as a default run does."""
    found = []
    for seed in range(seeds):
        factors, covariates, follow_up = simulate(120, seed, effect)
        clinical = pd.DataFrame(covariates).add_prefix("c")
        endpoint = pd.DataFrame({"time": follow_up.time, "event": follow_up.event})
        outcomes = Outcomes(clinical, {"OS": endpoint}, list(clinical))
        clusters = 1 + (factors[:, 0] > 0)
        subject = Subject(Cohort([], {}), outcomes, pd.DataFrame(factors), clusters, {})
        found.append(prognosis(subject, "OS", Settings(seed=seed), Work()).summary)
    table = pd.DataFrame(found)
    return {
        "log hazard ratio": effect,
        "seeds": seeds,
        "mean c-index": table["c_index"].mean(),
        "its standard error": table["c_index"].sem(),
        "interval covers 0.5": np.mean([a <= 0.5 <= b for a, b in table["c_index_interval"]]),
        "gain above 0": np.mean([low > 0 for low, _ in table["c_index_gain_interval"]]),
        "first factor relevant": np.mean([0 in names for names in table["relevant_scores"]]),
        "any relevant": table["relevant_scores"].astype(bool).mean(),
    }


def main() -> None:
    """Print the two tables."""
    parser = arguments(__doc__)
    parser.add_argument("--seeds", type=int, default=200)
    seeds = parser.parse_args().seeds
    with threadpool_limits(1):
        show(f"Screening {FACTORS} factors", [speed(n) for n in (106, 573)])
        show("Nested c-index", [calibration(0, seeds), calibration(0.8, max(2, seeds // 4))])


if __name__ == "__main__":
    main()
