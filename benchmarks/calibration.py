"""How often the verdict is `distinct`, on cohorts with subtypes and on cohorts with none.

A draw is read as in a run. The part `test` then runs only the gap test on its assays, and counts
the draws that pass firmly. The parts `quick` and `default` analyse it under that protocol.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.common import arguments, engine, show
from raypipe.clustering.gaps import bootstrap_gaps
from raypipe.clustering.space import Block, Space, assay_sources
from raypipe.clustering.verdict import FIRM
from raypipe.config.protocols import PROTOCOLS
from raypipe.config.study import load_study
from raypipe.data.ingest import read_study
from raypipe.execution.work import Work
from tests.support import simulations
from tests.support.discovery import discover
from tests.support.simulations import Rng

Assays = Callable[[Rng], dict[str, pd.DataFrame]]
DRAWS = {"test": 100, "quick": 10, "default": 2}


def expression(latent: Callable[[Rng], np.ndarray], n_pathways: int = 20) -> Assays:
    """Return a case whose genes follow these coordinates."""
    return lambda rng: {"expression": simulations.assay(rng, latent(rng), n_pathways)}


def planted(k: int, n: int) -> Assays:
    """Return `k` subtypes that lie 5 SD apart, with enough genes to measure that."""
    return expression(lambda rng: simulations.planted(rng, n, [1] * k, 5)[0], max(20, 5 * k))


def minority(n_rare: int) -> Assays:
    """Return 200 patients, of whom a few lie far away."""
    return lambda rng: {"expression": simulations.remote_minority(rng, 200, n_rare)[0]}


def mixed(rng: Rng) -> dict[str, pd.DataFrame]:
    """Return a gradient in expression, which a fifth of the patients lack, beside mutations."""
    values = simulations.assay(rng, rng.uniform(-6, 6, (100, 1)), 20).iloc[:, 20:]
    return {"expression": values, "mutations": simulations.mutations(rng, 100)}


CASES: dict[str, tuple[int, Assays]] = {
    **{
        name: (1, expression(lambda rng, draw=draw: draw(rng, 100)))
        for name, draw in simulations.NO_SUBTYPES.items()
    },
    "uniform, 10 dimensions": (1, expression(lambda rng: rng.uniform(-6, 6, (100, 10)))),
    "uniform, 50 dimensions": (1, expression(lambda rng: rng.uniform(-6, 6, (150, 50)), 60)),
    "log-normal, 25 dimensions": (1, expression(lambda rng: 2 * rng.lognormal(size=(100, 25)), 30)),
    "gradient, 1,000 patients": (1, expression(lambda rng: rng.uniform(-6, 6, (1000, 1)))),
    "mutations": (1, lambda rng: {"mutations": simulations.mutations(rng, 100, burden=1)}),
    "gradient and mutations": (1, mixed),
    "detection limits": (
        1,
        lambda rng: {"protein": simulations.proteomics(rng, rng.normal(size=(80, 2)))},
    ),
    **{f"{k} subtypes": (k, planted(k, n)) for k, n in {2: 100, 4: 100, 6: 100, 15: 300}.items()},
    **{f"minority of {share}%": (2, minority(2 * share)) for share in (2, 10)},
}
"""By name, the number of subtypes and how to draw the assays."""


class Outcome(NamedTuple):
    distinct: bool
    right_k: float = np.nan
    false_split: float = np.nan


def draw(seed: int, item: tuple[str, str, int], device: str) -> Outcome:
    """Analyse one draw. A split is false if it is distinct, and adds to the true subtypes."""
    part, case, number = item
    k, assays = CASES[case]
    study = simulations.study(
        assays(np.random.default_rng([seed, list(CASES).index(case), number]))
    )
    if "expression" in study["assays"]:  # A far tail could be taken for another scale.
        study["assays"]["expression"] = {"path": study["assays"]["expression"], "scale": "log"}
    if part == "test":
        cohort = read_study(load_study(study, {"method": "pca"}), needs_pathways=False).cohort
        sources, rows = assay_sources(cohort), np.arange(len(cohort.samples))
        space = Space.of([block for source in sources if (block := Block.fit(source, rows))])
        null = bootstrap_gaps(space.points, PROTOCOLS["quick"].null_draws, Work())
        return Outcome(null.p_value <= FIRM)
    found = discover(study, protocol=part).findings
    distinct, splits = found.summary["verdict"] == "distinct", found.tables["subgroups"]["verdict"]
    groups = found.summary["k"] * distinct + splits.eq("distinct").sum()
    return Outcome(distinct, float(found.summary["k"] == k) if k > 1 else np.nan, float(groups > k))


def main() -> None:
    """Print a table for each part."""
    parser = arguments(__doc__, engine=True)
    parser.add_argument("--parts", nargs="+", choices=list(DRAWS), default=["quick"])
    parser.add_argument("--draws", type=int, help=f"per case, in place of {DRAWS}")
    parser.add_argument("--cases", nargs="+", type=int, default=range(len(CASES)))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with engine(options) as work:
        for part in options.parts:
            rows, count = [], options.draws or DRAWS[part]
            for case in (list(CASES)[i] for i in options.cases):
                items = [(part, case, number) for number in range(count)]
                shares = pd.DataFrame(work.map(f"{part}: {case}", draw, options.seed, items)).mean()
                rows.append({"data": case, "draws": count, **shares.round(3)})
            show(part, rows)


if __name__ == "__main__":
    main()
