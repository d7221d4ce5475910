"""Stacked Deep SHAP against `shap.DeepExplainer`, and how far attributions repeat across seeds.

Both explain every patient's every score, against one background, on one thread. shap is timed in
single precision, as ours runs, and compared in double.
"""

import tempfile

import numpy as np
import torch

import raypipe
from benchmarks.common import arguments, cpu_timed, show
from raypipe.config import Settings
from raypipe.embedding.stage import members
from raypipe.execution.work import Work, one_thread
from raypipe.explanation import stage as explain
from raypipe.explanation.explainer import Explainer, Inputs
from raypipe.explanation.patients import stored_inputs
from raypipe.stats.scaling import directions
from raypipe.storage.records import unnest
from tests.support.plain_encoders import (
    deep_explainer,
    factor_module,
    pathway_columns,
    pathway_module,
)
from tests.support.public_studies import study


def against_shap(inputs: Inputs, settings: Settings) -> list[dict]:
    """Time and compare the two for each method. Ours includes building the stacks."""
    explainer, rows = Explainer(inputs, settings), []
    found = members(settings.methods, inputs.embedding.model)
    for member, part in zip(found, explainer.parts, strict=True):
        samples = explainer.inputs(part, np.arange(len(explainer.clusters)))
        samples = np.nan_to_num(samples)  # shap takes no gaps.
        background, network = samples[explainer.background], part.reader.network
        _, building = cpu_timed(member.module.reader, member.model)
        ours, seconds = cpu_timed(network.of_scores, samples, background, "cpu")
        if member.method == "pathme":
            modules = [
                (pathway_module(e), pathway_columns(e, network.widths)) for e in network.encoders
            ]
        else:
            modules = [(factor_module(network.fusion, unnest("vae", member.model)), slice(None))]
        expected, reference = [], 0.0
        for module, at in modules:
            given = module, samples[:, at], background[:, at]
            expected.append(deep_explainer(*given, torch.float64).T.reshape(-1, len(samples)))
            reference += cpu_timed(deep_explainer, *given, torch.float32)[1]
        values = ours.values[np.lexsort((ours.features, ours.scores))]
        rows.append(
            {
                "method": member.method,
                "scores": part.reader.n_scores,
                "shap_s": reference,
                "stacked_s": building + seconds,
                "speed_up": reference / (building + seconds),
                "largest_difference": np.abs(values - np.vstack(expected)).max(),
            }
        )
    return rows


def across_seeds(first: Explainer, second: Explainer) -> dict:
    """Compare the margins' attributions of two runs, whose networks and backgrounds differ."""
    rows = np.arange(len(first.clusters))
    one, other = (directions(e.of_margin(rows, e.background).values.T) for e in (first, second))
    cosines = np.quantile((one * other).sum(axis=1), [0.1, 0.5])
    return {"cosine_lowest_tenth": cosines[0], "cosine_median": cosines[1]}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--cohort", default="lusc")
    parser.add_argument("--protocol", default="default")
    options = parser.parse_args()
    chosen = {"engine": "inline", "protocol": options.protocol, "permutations": 0, "k": 4}
    runs = []
    with tempfile.TemporaryDirectory() as out:
        for seed in (0, 1):
            given = study(options.data, options.cohort)
            version = raypipe.run(given, out, quiet=True, seed=seed, **chosen).version
            inputs = stored_inputs(version)
            runs.append((inputs, Settings(**version.record["settings"])))
    with one_thread():
        show("Every score of every patient", against_shap(*runs[0]))
        found, seconds = cpu_timed(explain.run, *runs[0], Work())
        agreement = found.summary["explanation"]["agreement"]
        show("The whole stage", [{"seconds": seconds, "cosine_across_backgrounds": agreement}])
        described = cpu_timed(explain.describe, runs[0][0], 0, Work())[1]
        show("Of which the tests and gene-set scores", [{"seconds": described}])
        show("Two seeds", [across_seeds(*(Explainer(*run) for run in runs))])


if __name__ == "__main__":
    main()
