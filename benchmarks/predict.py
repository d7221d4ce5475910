"""Measure the classifier beside nearest templates: calls, refusals, probabilities and speed."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import recall_score

import raypipe
from benchmarks.common import arguments, cpu_timed, show
from raypipe.data.simulate import simulate
from raypipe.pipeline.result import classifier_of
from raypipe.stats.scaling import standardise
from tests.support.public_studies import study
from tests.support.transfer import golub, labelled, majority, part, predicted, rated_lines, trained

Rows = list[dict[str, Any]]
DEVELOPED_ON = [
    ("breast_scanb", "breast_metabric", "truth"),
    ("breast_metabric", "breast_scanb", "truth"),
    ("breast_scanb", "breast_vdx", "er"),
    ("breast_scanb", "breast_nki", "er"),
    ("breast_expo", "breast_veer", "er"),
    ("breast_expo", "breast_vdx", "er"),
    ("bladder_stransky", "bladder_blaveri", "truth"),
]
OTHER_PAIRS = [
    ("breast_vdx", "breast_expo", "er"),
    ("breast_expo", "breast_scanb", "er"),
    ("breast_nki", "breast_vdx", "er"),
    ("breast_vdx", "breast_nki", "er"),
    ("breast_veer", "breast_expo", "er"),
    ("breast_metabric", "breast_vdx", "er"),
    ("bladder_blaveri", "bladder_stransky", "truth"),
    ("glioma_nutt", "glioma_freije", "truth"),
    ("ovary_ouellet", "ovary_marchini", "truth"),
]
TISSUES = ["breast_scanb", "breast_expo", "bladder_stransky", "glioma_freije", "cptac_coad"]
TISSUES += ["ovary_karlan", "tcga_uvm", "all_yeoh"]
TUMOURS = [
    "breast_scanb",
    "cptac_coad",
    "glioma_freije",
    "bladder_stransky",
    "tcga_uvm",
    "all_yeoh",
]
TUMOURS += ["bladder_erasmus", "glioma_paugh", "glioma_nutt", "ovary_ouellet", "breast_vdx"]


def fit(cohort: Any, out: Path, **settings: Any) -> raypipe.Result:
    """Run a study in this process."""
    return raypipe.run(cohort, out, quiet=True, engine="inline", **settings)


def predict(run: Path, cohort: Any, name: str, **settings: Any) -> raypipe.Result:
    """Classify a study with the run in the folder `run`."""
    return raypipe.predict(run, cohort, run / name, quiet=True, **settings)


def templates(old: pd.DataFrame, classes: pd.Series, new: pd.DataFrame) -> np.ndarray:
    """Return the centroid of highest correlation over the 200 best genes, z-scored by cohort."""
    shared = old.index.intersection(new.index)
    then, now = (np.nan_to_num(standardise(f.loc[shared].to_numpy().T)) for f in (old, new))
    centroids = pd.DataFrame(then).groupby(classes.to_numpy()).mean()
    best = (classes.value_counts().sort_index() @ centroids**2).nlargest(200).index
    correlations = np.corrcoef(now[:, best], centroids[best])[: len(now), len(now) :]
    return centroids.index[correlations.argmax(axis=1)].to_numpy()


def cuts(classes: pd.Series) -> Iterator[pd.Index]:
    """Yield each class of 20 or more alone, and as 90% of a cohort."""
    for name in classes.value_counts().loc[lambda sizes: sizes >= 20].index:
        own, others = classes.index[classes == name][:150], classes[classes != name]
        yield from (own, own.append(others.sample(round(len(own) / 9), random_state=0).index))


def transfer(data: Path, out: Path, source: str, target: str, label: str) -> dict[str, Any]:
    """Give a run one cohort's classes, and classify another: whole, and cut to one class."""
    (old, then), (new, now) = (labelled(data, cohort, label) for cohort in (source, target))
    numbers = {name: i + 1 for i, name in enumerate(sorted(set(then) & set(now)))}
    then, now = (classes.map(numbers).dropna().astype(int) for classes in (then, now))
    old, given = old[then.index], then.rename("cluster").rename_axis("sample").reset_index()
    fit({"assays": {"expression": old}, "clusters": given}, out, method="pca", protocol="quick")
    classifier, tables = classifier_of(raypipe.load(out)), []

    def both(samples: pd.Index) -> tuple[pd.DataFrame, np.ndarray]:
        tables.append(predicted(classifier, new[samples]))
        calls = tables[-1]["clusters"].loc[samples]
        return calls.fillna({"cluster": 0}), templates(old, then, new[samples])

    def balanced(calls: Any) -> float:
        return recall_score(now, np.asarray(calls, int), labels=now.unique(), average="macro")

    (calls, theirs), skewed = both(now.index), []
    for samples in cuts(now):
        (cut, others), truth = both(samples), now[samples]
        right, made = cut["cluster"] == truth, cut["cluster"] > 0
        skewed.append([right.mean(), (made & ~right).mean(), (others != truth).mean()])
    made, means = calls["cluster"] > 0, np.mean(skewed, axis=0)
    return {
        "pair": f"{source} to {target}",
        "raypipe": balanced(calls["cluster"]),
        "templates": balanced(theirs),
        "confidence": calls["confidence"][made].mean(),
        "right": (calls["cluster"] == now)[made].astype(float).mean(),
        **dict(zip(["cut right", "cut wrong", "templates wrong"], means, strict=True)),
        "replicated": tables[0]["replication"]["replicated"].mean(),
        "worst cut": np.max(skewed, axis=0)[1],
    }


def _with_mean(rows: Rows) -> Rows:
    table = pd.DataFrame(rows)
    return [*table.round(3).to_dict("records"), table.mean(numeric_only=True).round(3).to_dict()]


def pairs(data: Path, out: Path, **settings: Any) -> Rows:
    """Balanced accuracy on the pairs that the method was developed on. No call counts as wrong."""
    return _with_mean([transfer(data, out / str(i), *p) for i, p in enumerate(DEVELOPED_ON)])


def other_pairs(data: Path, out: Path, **settings: Any) -> Rows:
    """The same on pairs that it was not developed on."""
    return _with_mean([transfer(data, out / str(i), *p) for i, p in enumerate(OTHER_PAIRS)])


def refusals(data: Path, out: Path, **settings: Any) -> Rows:
    """The share of samples that get a call, of other tissues and with shuffled gene names."""
    cohorts, rows = {name: labelled(data, name, "truth") for name in TISSUES}, []
    for name in TISSUES[:5]:
        values, classes = cohorts[name]
        classifier = trained({"expression": values}, classes.rank(method="dense").astype(int))
        offered = {n: v for n, (v, _) in cohorts.items() if n[:4] != name[:4]}
        offered["shuffled"] = values.set_axis(np.random.default_rng(0).permutation(values.index))
        for size in (150, 15):
            found = {
                n: predicted(classifier, v.iloc[:, :size])["clusters"] for n, v in offered.items()
            }
            shares = {n: round(calls["cluster"].notna().mean(), 2) for n, calls in found.items()}
            rows.append({"trained on": name, "at most": size, **shares})
    return rows


def colon(data: Path, out: Path, **settings: Any) -> Rows:
    """Run on all assays of `cptac_coad`, and classify the expression of `crc` and `colon_array`."""
    folder, rows = data / "cohorts/cptac_coad", []
    assays = {n: f"{folder}/{n}.tsv.gz" for n in ("expression", "protein", "mirna", "mutations")}
    tables = {key: study(data, "crc")[key] for key in ("gene_sets", "annotation")}
    verdict = fit({"assays": assays, **tables}, out, **settings).summary["verdict"]
    for name in ("crc", "colon_array"):
        found = predict(out, {"assays": {"expression": f"{data}/{name}/expression.tsv.gz"}}, name)
        row = {key: found.summary[key] for key in ("n_samples", "cluster_sizes", "replicated")}
        rows.append(
            {
                "cohort": name,
                "verdict": verdict,
                **row,
                "accuracy": found.summary["classifier"]["accuracy"],
            }
        )
    return rows


def cell_lines(data: Path, out: Path, **settings: Any) -> Rows:
    """Rate the lines of `ccle` against cohorts, beside the mean Spearman correlation."""
    return [{"tumours": name, **pd.Series(rated_lines(data, name)).round(3)} for name in TUMOURS]


def _refused(calls: pd.DataFrame) -> dict[str, Any]:
    return {"samples": len(calls), "refused": calls["cluster"].isna().mean()}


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
    tables: list[Callable[..., Rows]] = [pairs, other_pairs, refusals, golub, colon, cell_lines]
    tables += [probabilities, speed]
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
