"""Give each sample of a study a subtype with probabilities, or the reason for none."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax

from raypipe.clustering.partition import leading, split_margins
from raypipe.embedding.interface import Embedded
from raypipe.prediction.classifier import (
    MIN_COVERAGE,
    MIN_MARGIN,
    Classifier,
    Judgement,
    LockedAssay,
)
from raypipe.prediction.query import Converted

LOW_COVERAGE, UNLIKE, LOW_MARGIN = "low coverage", "unlike the training cohort", "low margin"
_LEADING = 3


class Calls(NamedTuple):
    """A row of `clusters` for each sample, and of `typicality` for each assay of each."""

    clusters: pd.DataFrame
    typicality: pd.DataFrame
    embedded: Embedded


def call(classifier: Classifier, samples: list[str], assays: Mapping[str, Converted]) -> Calls:
    """Classify samples, each on its own."""
    assigner = classifier.assigner
    checks = {name: _check(classifier.assays[name], assay) for name, assay in assays.items()}
    shares, unlike = (
        pd.DataFrame({name: table[column] for name, table in checks.items()})
        for column in ("coverage", "unlike")
    )
    covered = shares.reindex(columns=list(classifier.assays), fill_value=0).to_numpy()
    widths = np.array([len(assay.read) for assay in classifier.assays.values()])
    coverage = covered @ widths / widths.sum()

    embedded = classifier.embed({name: assay.values for name, assay in assays.items()})
    cosines = assigner.similarities(embedded.profiles)
    probabilities = softmax(_sharpness(classifier, covered)[:, None] * cosines, axis=1)
    second, best = np.sort(probabilities, axis=1)[:, -2:].T
    closest = assigner.numbers[cosines.argmax(axis=1)]

    faults = [coverage < MIN_COVERAGE, unlike.any(axis=1).to_numpy(), best - second < MIN_MARGIN]
    details = [
        pd.Series(coverage).map("It has {:.0%} of the features, and needs a third.".format),
        "Its " + unlike.idxmax(axis=1) + " values are not like those of the training cohort.",
        pd.Series(best).map("Its closest subtype has a probability of {:.0%} only.".format),
    ]
    called, judged = ~np.logical_or.reduce(faults), ~(faults[0] | faults[1])
    # The probabilities hold for patients like the training cohort's, and for no others.
    table = pd.DataFrame(
        {
            "sample": samples,
            "cluster": pd.Series(closest, dtype="Int64").where(called),
            "confidence": np.where(judged, best, 0),
            "closest": pd.Series(closest, dtype="Int64").where(judged),
            "margin": np.where(judged, best - second, np.nan),
            "coverage": coverage,
            "reason": np.select(faults, [LOW_COVERAGE, UNLIKE, LOW_MARGIN], ""),
            "detail": np.select(faults, details, ""),
            "leading_pathways": np.where(called, _leading(classifier, embedded, closest), ""),
        }
    )
    for column in ("reason", "detail", "leading_pathways"):
        table[column] = table[column].astype(object).where(table[column] != "", None)
    table[[f"probability_{n}" for n in assigner.numbers]] = np.where(
        judged[:, None], probabilities, np.nan
    )
    stacked = pd.concat(
        pd.DataFrame({"sample": samples, "assay": name}).join(found)
        for name, found in checks.items()
    )
    return Calls(table, stacked[stacked["coverage"] > 0].reset_index(drop=True), embedded)


def _check(locked: LockedAssay, assay: Converted) -> pd.DataFrame:
    judgement = Judgement(*np.full((4, len(assay.values)), np.nan))
    if locked.typicality is not None:
        judgement = locked.typicality.judge(assay.values[:, locked.watched])
    return pd.DataFrame(
        {
            "coverage": (~np.isnan(assay.values))[:, locked.read].mean(axis=1),
            "read_as": np.where(assay.off_scale, "no known scale", assay.read_as),
            **judgement._asdict(),
            "unlike": judgement.unlike | assay.off_scale,
        }
    )


def _sharpness(classifier: Classifier, covered: np.ndarray) -> np.ndarray:
    """Return each sample's factor on its cosines, which falls with what the sample lacks."""
    whole, thinned, alone = (
        classifier.parts[f"sharpness/{n}"] for n in ("whole", "thinned", "alone")
    )

    def kept(coverage: np.ndarray) -> np.ndarray:
        return np.interp(coverage, [0, MIN_COVERAGE, 1], [0, thinned / max(whole, 1e-12), 1])

    # Both are lower bounds: all assays as thin as the thinnest, and the best assay alone.
    return np.maximum(whole * kept(covered.min(axis=1)), (alone * kept(covered)).max(axis=1))


def _leading(classifier: Classifier, embedded: Embedded, closest: np.ndarray) -> np.ndarray:
    """Name the pathways, or else factors, that speak most for each sample's subtype."""
    assigner, width = classifier.assigner, classifier.parts["widths"].get("pathme")
    contributions = split_margins(assigner, embedded.profiles, closest).contributions[:, :width]
    columns = leading(contributions, _LEADING)
    words = np.array(embedded.names, object)[columns] + "; "
    words[np.take_along_axis(contributions, columns, axis=1) <= 0] = ""
    return pd.Series(words.sum(axis=1)).str.removesuffix("; ").to_numpy()
