"""How often the verdict is `distinct`, on cohorts with subtypes and on cohorts with none.

End to end, a draw is read, embedded and clustered as in a run. The rule alone gets ten
coordinates per patient, as it would from an embedding, and leaves out the demand for stability,
which can only lower the rate.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from raypipe.clustering.search import Space, best_view

from benchmarks.common import arguments, discover, engine, show
from raypipe.execution.work import Result, Work
from tests.support import simulations

PLANTED = {f"{k} subtypes, 5 SD apart": k for k in range(2, 7)}
CASES = [*simulations.NO_SUBTYPES, *PLANTED]
DRAWS = {"quick": 200, "default": 5, "1000": 200, "5000": 200}


def latent(case: str, rng: np.random.Generator, n: int) -> np.ndarray:
    """Draw the patients' coordinates."""
    if case in PLANTED:
        return simulations.planted(rng, n, [1] * PLANTED[case], 5)[0]
    return simulations.NO_SUBTYPES[case](rng, n)


def end_to_end(part: str, case: str, rng: np.random.Generator) -> dict[str, Any]:
    """Return the summary for 100 patients and 20 pathways, under the protocol `part`."""
    study = simulations.study({"expression": simulations.assay(rng, latent(case, rng, 100), 20)})
    return discover(study, protocol=part)[0]["summary"]


def rule_alone(part: str, case: str, rng: np.random.Generator) -> dict[str, Any]:
    """Return whether the search over views and k finds gaps among `part` patients."""
    signal = latent(case, rng, int(part))
    points = np.hstack([signal, 0.7 * rng.standard_normal((int(part), 10 - signal.shape[1]))])
    k = best_view(Space.fit(points, None), range(2, 10), Work())[1]
    return {"verdict": k and "distinct", "k": k}


def draw(seed: int, item: tuple[str, str, int], device: str) -> Result:
    """Analyse one draw."""
    part, case, number = item
    analyse: Callable[..., dict[str, Any]] = rule_alone if part.isdigit() else end_to_end
    summary = analyse(part, case, np.random.default_rng([seed, CASES.index(case), number]))
    return {
        "distinct": summary["verdict"] == "distinct",
        "continuum": np.nan if part.isdigit() else summary["verdict"] == "continuum",
        "right k": summary["k"] == PLANTED[case] if case in PLANTED else np.nan,
    }


def main() -> None:
    """Print a table for each part."""
    parser = arguments(__doc__, engine=True)
    parser.add_argument("--parts", nargs="+", choices=list(DRAWS), default=list(DRAWS))
    parser.add_argument("--draws", type=int, help="per case, in place of 200 or 5")
    parser.add_argument("--cases", nargs="+", type=int, default=range(len(CASES)))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with engine(options) as work:
        for part in options.parts:
            rows = []
            for case in (CASES[i] for i in options.cases):
                count = options.draws or DRAWS[part]
                if case in PLANTED and not options.draws:
                    count //= len(PLANTED)  # Together, the planted cases are one.
                items = [(part, case, number) for number in range(count)]
                shares = pd.DataFrame(work.map(case, draw, options.seed, items)).mean().round(3)
                rows.append({"data": case, "draws": count, **shares})
            show(f"{part} patients, the rule alone" if part.isdigit() else part, rows)


if __name__ == "__main__":
    main()
