"""Measure the locked classifier: its calls, its refusals, its probabilities and its speed."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import raypipe
from benchmarks.common import arguments, cpu_timed, show
from raypipe.config.study import load_study
from raypipe.data.ingest import read_study
from raypipe.data.simulate import Simulation, simulate
from tests.support.public_studies import study

Rows = list[dict[str, Any]]


def fit(cohort: Any, out: Path, **settings: Any) -> raypipe.Result:
    """Run a study in this process."""
    return raypipe.run(cohort, out, quiet=True, engine="inline", **settings)


def predict(run: Path, cohort: Any, name: str, **settings: Any) -> raypipe.Result:
    """Classify a study with the run in the folder `run`."""
    return raypipe.predict(run, cohort, run / name, quiet=True, **settings)


def majority(clusters: pd.DataFrame, classes: pd.Series) -> pd.Series:
    """Return the commonest class of each cluster."""
    return pd.crosstab(clusters["cluster"].to_numpy(), classes[clusters["sample"]]).idxmax(axis=1)


def expression(data: Path, cohort: str, **assay: Any) -> dict[str, Any]:
    """Return the study of a cohort's expression, with the reference tables."""
    tables = {key: study(data, "crc")[key] for key in ("gene_sets", "annotation")}
    path = f"{data}/{cohort}/expression.tsv.gz"
    return {"assays": {"expression": {"path": path, **assay}}, **tables}


def crc_over_genes_of(data: Path, other: str) -> dict[str, Any]:
    """Return the study of `crc`, narrowed to the genes that another cohort has."""
    cohort = read_study(load_study(expression(data, other)), needs_pathways=False).cohort
    return study(data, "crc") | expression(
        data, "crc", features=cohort.assays["expression"].features
    )


def golub(data: Path, out: Path, **settings: Any) -> Rows:
    """Fit Golub's training set, and classify the test set."""
    clinical = pd.read_csv(data / "golub/clinical.tsv", sep="\t", index_col=0)
    cohort = expression(data, "golub") | {"clinical": clinical}
    run = fit(cohort, out, samples={"where": {"set": "train"}}, **settings)
    calls, own = predict(out, cohort, "all").clusters, predict(out, cohort, "all").scores
    own = own.set_index("sample").loc[run.scores["sample"]] - run.scores.set_index("sample")
    test = calls[(clinical["set"][calls["sample"]] == "test").to_numpy()]
    made = test.dropna(subset="cluster")
    row = {"k": run.summary["k"], "own scores": own.abs().max(axis=None), "called": len(made)}
    for label in ("leukaemia", "lineage"):
        expected = majority(run.clusters, clinical[label])[made["cluster"]].to_numpy()
        row[label] = np.mean(expected == clinical[label][made["sample"]])
    return [{**row, "of": len(test), **test["reason"].value_counts()}]


def colon_array(data: Path, out: Path, **settings: Any) -> Rows:
    """Fit `crc` over the array's genes, and classify the array's tumours."""
    run = fit(crc_over_genes_of(data, "colon_array"), out, **settings).summary
    array = expression(data, "colon_array") | {
        "clinical": f"{data}/colon_array/clinical.tsv",
        "endpoints": {"OS": {"time": "OS_time", "event": "OS_event"}},
    }
    rows = []
    for name, asked in (("ranks", None), ("calibrated", "fit")):
        found = predict(out, array, name, calibration=asked).summary
        survival = found["endpoints"].get("OS", {})
        rows.append(
            {"way": name, "verdict": run["verdict"], "calls": found["cluster_sizes"]}
            | {**found["abstentions"], **found.get("validation", {})}
            | {key: survival.get(key) for key in ("p_value", "c_index")}
        )
    return rows


def refusals(data: Path, out: Path, **settings: Any) -> Rows:
    """Offer other tissues, shuffled names and wrong scales to a fit on two thirds of `crc`."""
    counts = pd.read_csv(data / "crc/expression.tsv.gz", sep="\t", index_col=0)
    held_out, rng, rows = counts.iloc[:, ::3], np.random.default_rng(0), []
    logs = np.log2(held_out + 1)
    variants = {
        "held-out tumours": held_out,
        "shuffled names": held_out.set_axis(rng.permutation(held_out.index)),
        "log values": logs,
        "per million": held_out / held_out.sum() * 1e6,
        "z-scores": logs.sub(logs.mean(axis=1), axis=0).div(logs.std(axis=1) + 0.01, axis=0),
    }
    for other in ("gbm", "golub"):
        cohort = crc_over_genes_of(data, other)
        cohort["assays"]["expression"]["path"] = counts.drop(columns=held_out.columns)
        fit(cohort, out / other, **settings)
        offered = {name: expression(data, "crc", path=f) for name, f in variants.items()}
        found = {
            name: predict(out / other, one, name).clusters
            for name, one in {**offered, "the other tissue": expression(data, other)}.items()
        }
        for name, calls in found.items():
            row = {"genes of": other, "offered": name, **_refused(calls)}
            if name in variants:
                row["same call"] = (calls["cluster"] == found["held-out tumours"]["cluster"]).sum()
            rows.append(row)
    return rows


def _refused(calls: pd.DataFrame) -> dict[str, Any]:
    return {
        "samples": len(calls),
        "coverage": calls["coverage"].mean(),
        "refused": calls["cluster"].isna().mean(),
        "as unlike": (calls["reason"] == "unlike the training cohort").mean(),
    }


def part(cohort: Simulation, samples: slice) -> Simulation:
    """Return some of a simulation's patients."""
    assays = {name: frame.iloc[:, samples] for name, frame in cohort.assays.items()}
    return Simulation(**vars(cohort) | assays | {"clinical": cohort.clinical[samples]})


def probabilities(data: Path, out: Path, **settings: Any) -> Rows:
    """Set held-out patients' probabilities against a refit on all, and the planted subtypes."""
    rows = []
    for separation in (8, 5, 4, 3):
        cohort, folder = simulate(600, separation=separation, seed=1), out / str(separation)
        given = {"k": 4, "permutations": 0, "endpoints": None, "labels": None, **settings}
        run = fit(part(cohort, slice(150)).study(), folder, **given).clusters
        refit = fit(cohort.study(), folder / "refit", **given).clusters.set_index("sample")
        calls = predict(folder, part(cohort, slice(150, None)).study(), "new").clusters
        judged = calls.dropna(subset="closest")
        row = {"separation": separation, **_refused(calls), "stated": judged["confidence"].mean()}
        for name, classes in (("refit", refit["cluster"]), ("planted", cohort.clinical["subtype"])):
            expected = majority(run, classes)[judged["closest"]].to_numpy()
            row[name] = np.mean(expected == classes[judged["sample"]])
        rows.append(row)
    return rows


def speed(data: Path, out: Path, **settings: Any) -> Rows:
    """Time runs on 150 and 1,000 patients, and the prediction of 1,000 more from their files."""
    cohort, rows = simulate(2_000), []
    new = part(cohort, slice(1_000, None)).write(out / "new")
    fit(part(cohort, slice(60)).study(), out / "imports", protocol="quick")
    predict(out / "imports", new, "new")
    alone = dict.fromkeys(("clinical", "endpoints", "covariates", "labels"))
    for size in (150, 1_000):
        old, run = part(cohort, slice(size)).write(out / f"old {size}"), out / str(size)
        _, fitting = cpu_timed(fit, old, run, **settings)
        for name, without in (("calls", alone), ("with outcomes", {})):
            found, seconds = cpu_timed(predict, run, new, name, **without)
            times = {"fit s": fitting, "predict s": seconds, "share": seconds / fitting}
            rows.append({"fitted on": size, "what": name, **times, **_refused(found.clusters)})
    return rows


def main() -> None:
    """Print each table."""
    tables: list[Callable[..., Rows]] = [golub, colon_array, refusals, probabilities, speed]
    parser = arguments(__doc__)
    parser.add_argument("--only", nargs="+", choices=[table.__name__ for table in tables])
    parser.add_argument("--protocol", default="default")
    options = parser.parse_args()
    for table in tables:
        if not options.only or table.__name__ in options.only:
            with tempfile.TemporaryDirectory() as out:
                rows = table(options.data.resolve(), Path(out), protocol=options.protocol)
            show(str(table.__doc__), rows)


if __name__ == "__main__":
    main()
