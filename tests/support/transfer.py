"""Public cohorts as pairs for the classifier, and as tumours for the cell lines."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score

import raypipe
from raypipe.cell_lines.ratings import ratings, share
from raypipe.config import Settings
from raypipe.config.study import load_study
from raypipe.data.cohort import Cohort
from raypipe.data.ingest import read_study
from raypipe.data.simulate import Simulation
from raypipe.embedding.stage import embed
from raypipe.execution.work import Work
from raypipe.prediction import stage
from raypipe.prediction.classifier import About, Classifier
from raypipe.prediction.query import FrozenAssay
from raypipe.prediction.training import train
from tests.support.public_studies import study

BLOOD, SKIN, BRAIN, COLON = "HAEMATOPOIETIC", "SKIN", "CENTRAL_NERVOUS", "LARGE_INTESTINE"
CARCINOMAS = (COLON, "BREAST", "STOMACH")
OWN_AND_REMOTE = {
    "breast": ("BREAST", (BLOOD, SKIN, BRAIN)),
    "cptac": (COLON, (BLOOD, SKIN, BRAIN)),
    "crc": (COLON, (BLOOD, SKIN, BRAIN)),
    "colon": (COLON, (BLOOD, SKIN, BRAIN)),
    "cns": ("AUTONOMIC", (BLOOD, *CARCINOMAS)),
    "golub": (BLOOD, (SKIN, BRAIN, COLON, "BREAST")),
    "bladder": ("URINARY", (BLOOD, SKIN, BRAIN)),
    "ovary": ("OVARY", (BLOOD, SKIN, BRAIN)),
    "glioma": (BRAIN, (BLOOD, *CARCINOMAS)),
    "tcga": (SKIN, (BLOOD, *CARCINOMAS)),
    "all": (BLOOD, (SKIN, BRAIN, COLON, "BREAST")),
}
"""The tissues of cell lines, by the first word of a cohort's name."""


def cohort_in(assays: dict[str, Any], **keys: Any) -> Cohort:
    """Return the cohort that a run makes of these assays."""
    return read_study(load_study({"assays": assays, **keys}), needs_pathways=False).cohort


def trained(assays: dict[str, pd.DataFrame], groups: pd.Series) -> Classifier:
    """Return the classifier of a run on these assays whose subgroups, such as 2.1, are given."""
    cohort = cohort_in(assays)
    fitted = embed(cohort, Settings(method="pca"), Work())
    frozen = {name: FrozenAssay.of(assay) for name, assay in cohort.assays.items()}
    columns = {
        n: np.flatnonzero(cohort.assays[n].discovery & (one.sd > 0)) for n, one in frozen.items()
    }
    given = groups[cohort.samples].to_numpy(str), fitted.profiles, None, np.random.default_rng(0)
    subtypes = train(frozen, columns, cohort.values, *given, Work())
    return Classifier.of(subtypes, fitted, ["pca"], About())


def predicted(
    classifier: Classifier, expression: pd.DataFrame, **keys: Any
) -> dict[str, pd.DataFrame]:
    """Return the tables of `predict`, with `clusters` by sample."""
    given = load_study({"assays": {"expression": expression}, **keys})
    tables = stage.predict(classifier, given)[1].findings.tables
    return tables | {"clusters": tables["clusters"].set_index("sample")}


@cache
def labelled(data: Path, cohort: str, label: str) -> tuple[pd.DataFrame, pd.Series]:
    """Return a cohort's expression and its classes, "er" or "truth", for 450 patients at most."""
    values, clinical = (
        pd.read_csv(data / "cohorts" / cohort / name, sep="\t", index_col=0)
        for name in ("expression.tsv.gz", "clinical.tsv")
    )
    classes = clinical.get(label, clinical["truth"]).dropna().astype(str).str.lower()
    if label == "er":
        classes = classes.str[:3].replace({"1": "pos", "1.0": "pos", "0": "neg", "0.0": "neg"})
    classes = classes.sample(min(len(classes), 450), random_state=0).rename(str)
    return values[classes.index].add_prefix("s-"), classes.add_prefix("s-")


@cache
def _expression(data: Path, cohort: str) -> Cohort:
    folder = data / cohort if (data / cohort).is_dir() else data / "cohorts" / cohort
    names = {"annotation": study(data, "crc")["annotation"]} if cohort == "crc" else {}
    return cohort_in({"expression": str(folder / "expression.tsv.gz")}, **names)


def rated_lines(data: Path, cohort: str) -> dict[str, float]:
    """Rate the lines of `ccle` against a cohort, beside their mean Spearman correlation."""
    tumours, lines = _expression(data, cohort), _expression(data, "ccle")
    shared, n = share(tumours, lines), len(lines.samples)
    table, pair = ratings(shared, tumours, lines), shared["expression"]
    baseline = spearmanr(pair.lines, pair.tumours, axis=1).statistic[:n, n:].mean(axis=1)
    tissue = pd.read_csv(data / "ccle/lines.tsv", sep="\t", index_col=0)["tissue"][lines.samples]
    own, remote = (
        tissue.str.startswith(t).to_numpy() for t in OWN_AND_REMOTE[cohort.split("_")[0]]
    )
    fit, either = table["fit"].fillna(False), own | remote
    return {
        "genes": len(pair.columns),
        "AUC": roc_auc_score(own[either], table["score"][either]),
        "baseline AUC": roc_auc_score(own[either], baseline[either]),
        "own kept": fit[own].mean(),
        "own rejected": (~table["fit"].fillna(True))[own].mean(),
        "remote fit": fit[remote].mean(),
        "not judged": table["fit"].isna().mean(),
    }


def majority(clusters: pd.DataFrame, classes: pd.Series) -> pd.Series:
    """Return the commonest class of each cluster."""
    return pd.crosstab(clusters["cluster"].to_numpy(), classes[clusters["sample"]]).idxmax(axis=1)


def part(cohort: Simulation, samples: slice) -> Simulation:
    """Return some of a simulation's patients."""
    assays = {name: frame.iloc[:, samples] for name, frame in cohort.assays.items()}
    return Simulation(**vars(cohort) | assays | {"clinical": cohort.clinical[samples]})


def golub(data: Path, out: Path, **settings: Any) -> list[dict[str, Any]]:
    """Fit Golub's training set, and classify the test set."""
    clinical = pd.read_csv(data / "golub/clinical.tsv", sep="\t", index_col=0)
    cohort = {key: study(data, "crc")[key] for key in ("gene_sets", "annotation")}
    cohort |= {"assays": {"expression": f"{data}/golub/expression.tsv.gz"}, "clinical": clinical}
    training = {"samples": {"where": {"set": "train"}}, "engine": "inline", **settings}
    run = raypipe.run(cohort, out, quiet=True, **training)
    found = raypipe.predict(out, cohort, out / "all", quiet=True)
    own = found.scores.set_index("sample").loc[run.scores["sample"]] - run.scores.set_index(
        "sample"
    )
    test = found.clusters[(clinical["set"][found.clusters["sample"]] == "test").to_numpy()]
    made = test.dropna(subset="cluster")
    row = {"k": run.summary["k"], "own scores": own.abs().max(axis=None), "called": len(made)}
    for label in ("leukaemia", "lineage"):
        expected = majority(run.clusters, clinical[label])[made["cluster"]].to_numpy()
        row[label] = np.mean(expected == clinical[label][made["sample"]])
    return [{**row, "of": len(test), **test["reason"].value_counts()}]
