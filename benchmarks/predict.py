"""Measure the classifier beside nearest templates: calls, refusals, probabilities and speed."""

import tempfile
import tracemalloc
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import recall_score

import raypipe
from benchmarks.common import arguments, cpu_timed, show
from raypipe.cell_lines import stage as match
from raypipe.data.cohort import Outcomes
from raypipe.data.simulate import simulate
from raypipe.execution.work import Work
from raypipe.prediction import training
from raypipe.prediction.calls import call
from raypipe.prediction.classifier import About, Classifier
from raypipe.prediction.stage import validate
from raypipe.stats.scaling import standardise
from tests.support.planted import cohort_of, partitioned, settings_of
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
SEEN_ONCE = [
    ("breast_nki", "breast_veer", "er"),
    ("breast_veer", "breast_scanb", "er"),
    ("breast_nki", "breast_expo", "er"),
    ("breast_metabric", "breast_nki", "er"),
    ("breast_scanb", "breast_veer", "er"),
    ("breast_vdx", "breast_metabric", "er"),
    ("ovary_ouellet", "ovary_karlan", "truth"),
    ("ovary_marchini", "ovary_karlan", "truth"),
    ("ovary_karlan", "ovary_ouellet", "truth"),
    ("ovary_karlan", "ovary_marchini", "truth"),
]
SET_ASIDE = [
    (f"breast_{source}", f"breast_{target}", "er")
    for source, targets in {
        "veer": ("nki", "vdx"),
        "scanb": ("expo",),
        "expo": ("nki", "metabric"),
        "nki": ("scanb", "metabric"),
        "metabric": ("expo", "veer"),
        "vdx": ("veer",),
    }.items()
    for target in targets
]
TISSUES = ["breast_scanb", "breast_expo", "bladder_stransky", "glioma_freije", "cptac_coad"]
TISSUES += ["ovary_karlan", "tcga_uvm", "all_yeoh"]
TISSUES_SET_ASIDE = ["bladder_erasmus", "breast_veer", "prostate_lapointe", "dlbcl_rosenwald"]
TISSUES_SET_ASIDE += ["srbct_khan", "cns_pomeroy"]
TUMOURS = ["breast_scanb", "cptac_coad", "glioma_freije", "bladder_stransky", "tcga_uvm"]
TUMOURS += ["all_yeoh", "bladder_erasmus", "glioma_paugh", "glioma_nutt", "ovary_ouellet"]
TUMOURS += ["breast_vdx", "crc", "golub"]
TUMOURS_SET_ASIDE = ["breast_expo", "colon_array", "cns_pomeroy"]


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
        few = others.sample(min(round(len(own) / 9), len(others)), random_state=0)
        yield from (own, own.append(few.index))


def transfer(data: Path, source: str, target: str, label: str) -> dict[str, Any]:
    """Train on one cohort's classes, and classify another: whole, and cut to one class."""
    (old, then), (new, now) = (labelled(data, cohort, label) for cohort in (source, target))
    numbers = {name: i + 1 for i, name in enumerate(sorted(set(then) & set(now)))}
    then, now = (classes.map(numbers).dropna().astype(int) for classes in (then, now))
    old = old[then.index]
    classifier, tables = trained({"expression": old}, then), []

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
        uncut = (calls["cluster"][samples] > 0) & (calls["cluster"][samples] != truth)
        skewed.append([x.mean() for x in (right, made & ~right, others != truth, uncut)])
    made, skewed = calls["cluster"] > 0, skewed or [[np.nan] * 4]
    heads = ["cut right", "cut wrong", "templates wrong", "wrong before the cut"]
    return {
        "pair": f"{source} to {target}",
        "raypipe": balanced(calls["cluster"]),
        "templates": balanced(theirs),
        "called": made.mean(),
        "confidence": calls["confidence"][made].mean(),
        "right": (calls["cluster"] == now)[made].astype(float).mean(),
        **dict(zip(heads, np.mean(skewed, axis=0), strict=True)),
        "replicated": tables[0]["replication"]["replicated"].mean(),
        "worst cut": np.max(skewed, axis=0)[1],
    }


def _with_mean(rows: Rows) -> Rows:
    table = pd.DataFrame(rows)
    return [*table.round(3).to_dict("records"), table.mean(numeric_only=True).round(3).to_dict()]


def pairs(data: Path, out: Path, **settings: Any) -> Rows:
    """Balanced accuracy on the seven pairs that the method was built on. No call is a wrong one."""
    return _with_mean([transfer(data, *pair) for pair in DEVELOPED_ON])


def other_pairs(data: Path, out: Path, **settings: Any) -> Rows:
    """The same on nine pairs that later changes were developed on."""
    return _with_mean([transfer(data, *pair) for pair in OTHER_PAIRS])


def pairs_seen_once(data: Path, out: Path, **settings: Any) -> Rows:
    """The same on ten pairs that were set aside, and then led to two corrections."""
    return _with_mean([transfer(data, *pair) for pair in SEEN_ONCE])


def pairs_set_aside(data: Path, out: Path, **settings: Any) -> Rows:
    """The same on ten pairs that it was not developed on, though their cohorts were."""
    return _with_mean([transfer(data, *pair) for pair in SET_ASIDE])


def _offered(data: Path, sources: list[str], targets: list[str]) -> Rows:
    rows = []
    for name in sources:
        values, classes = labelled(data, name, "truth")
        classifier = trained({"expression": values}, classes.rank(method="dense").astype(int))
        offered = {n: labelled(data, n, "truth")[0] for n in targets if n[:4] != name[:4]}
        offered["shuffled"] = values.set_axis(np.random.default_rng(0).permutation(values.index))
        for size in (150, 15):
            calls = {n: predicted(classifier, v.iloc[:, :size]) for n, v in offered.items()}
            shares = {n: found["clusters"]["cluster"].notna().mean() for n, found in calls.items()}
            called = ", ".join(f"{n} {share:.0%}" for n, share in shares.items() if share)
            row = {"trained on": name, "at most": size, "other tissues": len(offered) - 1}
            rows.append({**row, "called": called or "none"})
    return rows


def refusals(data: Path, out: Path, **settings: Any) -> Rows:
    """Which cohorts of other tissues, or with shuffled gene names, get any calls."""
    return _offered(data, TISSUES[:5], TISSUES)


def refusals_set_aside(data: Path, out: Path, **settings: Any) -> Rows:
    """The same from classifiers that the check of the tissue was not developed on."""
    return _offered(data, TISSUES_SET_ASIDE, [*TISSUES_SET_ASIDE, *TISSUES[3:6]])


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
    return [
        {"tumours": name, **pd.Series(rated_lines(data, name)).round(3)}
        | {"set aside": name in TUMOURS_SET_ASIDE}
        for name in TUMOURS + TUMOURS_SET_ASIDE
    ]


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
    """CPU seconds and peak GiB of the stages alone, for patients with 2,000 genes in 16 groups."""
    rng, rows = np.random.default_rng(0), []
    centres = rng.normal(8, 2, 2000) + rng.normal(size=(4, 2000)).repeat(4, axis=0) / 2
    centres = (centres + rng.normal(size=centres.shape) / 4).astype(np.float32)
    for size in (1_000, 10_000, 50_000):
        groups = np.arange(size) % 16
        values = centres[groups] + rng.standard_normal((size, 2000), np.float32)
        rows += [{"patients": size, **row} for row in _timed_stages(values, groups)]
    return rows


def _timed_stages(values: np.ndarray, groups: np.ndarray) -> Rows:
    settings, rows = settings_of(method="pca"), []

    def timed(what: str, function: Callable[..., Any], *given: Any) -> Any:
        tracemalloc.start()
        result, seconds = cpu_timed(function, *given)
        peak = tracemalloc.get_traced_memory()[1] / 2**30
        tracemalloc.stop()
        rows.append(
            {"what": what, "CPU s": round(seconds, 1), "GiB beside the input": round(peak, 2)}
        )
        return result

    def classified(new: np.ndarray) -> None:
        converted = subtypes.assays["expression"].convert(new, np.arange(new.shape[1]))
        calls = call(classifier, cohort.samples, {"expression": converted})
        validate(classifier, calls, Outcomes(pd.DataFrame()), settings)

    cohort, clusters = cohort_of(expression=values), groups // 4 + 1
    small = partitioned(cohort_of(expression=values[:1000]), settings, clusters[:1000])
    names = [f"{group // 4 + 1}.{group % 4 + 1}" for group in groups]
    table = pd.DataFrame({"sample": cohort.samples, "cluster": clusters, "subgroup": names})
    clustering = replace(small.clustering, clusters=table)
    fitted = replace(small.embedding, profiles=values[:, :50])
    subtypes = timed(
        "classify", training.run, training.Inputs(cohort, fitted, clustering), settings, Work()
    )
    profiles = np.zeros((4, small.embedding.profiles.shape[1]))
    classifier = Classifier.of(
        replace(subtypes, profiles=profiles), small.embedding, ["pca"], About()
    )
    timed("predict, as many", classified, values)
    if len(values) <= 10_000:
        shift = np.random.default_rng(1).standard_normal(values.shape[1], np.float32)
        timed("predict, as many of another platform", classified, values + shift)
    lines = match.Inputs(cohort, clustering, cohort_of(expression=values[:1000]))
    timed("match, 1,000 lines", match.run, lines, settings, Work())
    return rows


def main() -> None:
    """Print each table."""
    tables: list[Callable[..., Rows]] = [pairs, other_pairs, pairs_seen_once]
    tables += [pairs_set_aside, refusals, refusals_set_aside]
    tables += [golub, colon, cell_lines, probabilities, speed]
    parser = arguments(__doc__)
    parser.add_argument("--only", nargs="+", choices=[table.__name__ for table in tables])
    parser.add_argument("--protocol", default="quick")
    options = parser.parse_args()
    for table in tables:
        if not options.only or table.__name__ in options.only:
            with tempfile.TemporaryDirectory() as out:
                rows = table(options.data.resolve(), Path(out), protocol=options.protocol)
            show(str(table.__doc__), rows)


if __name__ == "__main__":
    main()
