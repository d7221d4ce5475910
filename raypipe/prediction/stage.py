"""Classify a study's samples, and test whether the subtypes hold among them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from raypipe.clustering.partition import directions
from raypipe.config import Settings
from raypipe.config.study import Study
from raypipe.data.cohort import Cohort
from raypipe.embedding.interface import Embedding
from raypipe.evaluation import Subject
from raypipe.prediction.calls import LOW_COVERAGE, LOW_MARGIN, UNLIKE, Calls, call
from raypipe.prediction.classifier import Classifier
from raypipe.prediction.query import (
    AS_FITTED,
    MIN_GROUP,
    Converted,
    QuerySamples,
    calibrated,
    fit_calibration,
    read_calibration,
    read_query_samples,
)
from raypipe.stats.survival import pair_counts
from raypipe.storage.records import Findings, Record

_BLOCK = 512
_MOST_ASKED = 2000


def in_group_proportions(points: np.ndarray, groups: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Return the proportion of each group in `numbers`, by cosine; NaN for an empty one.

    In a large cohort an even spread of the samples is asked, and all can be their neighbours.
    """
    unit = directions(points).astype(np.float32)
    asked = np.arange(0, len(unit), -(-len(unit) // _MOST_ASKED))
    nearest = []
    for rows in np.array_split(asked, -(-len(asked) // _BLOCK)):
        cosines = unit[rows] @ unit.T
        cosines[np.arange(len(rows)), rows] = -np.inf
        nearest.append(cosines.argmax(axis=1))
    members = groups[asked] == numbers[:, None]
    sizes = members.sum(axis=1)
    kept = (members & (groups[np.concatenate(nearest)] == groups[asked])).sum(axis=1)
    return np.where(sizes > 0, kept / sizes.clip(1), np.nan)


MIN_CALLS = 10


def group_means(values: np.ndarray, belongs: np.ndarray) -> np.ndarray:
    """Return each group's mean of each feature, or NaN if too few of its samples have a value."""
    weights = belongs.T.astype(np.float32)
    counts = weights @ ~np.isnan(values)
    return np.where(counts >= MIN_GROUP, weights @ np.nan_to_num(values) / counts.clip(1), np.nan)


def validate(
    classifier: Classifier, newcomers: QuerySamples, calls: Calls, settings: Settings
) -> Findings:
    """Set the samples that got a call against the training cohort and their own outcomes."""
    outcomes, called = newcomers.outcomes, calls.clusters["cluster"].notna().to_numpy()
    if called.sum() < MIN_CALLS:
        warning = f"Fewer than {MIN_CALLS} samples have a subtype, so nothing was validated."
        return Findings(warnings=[warning] if outcomes.endpoints or outcomes.labels else [])
    clusters = calls.clusters["cluster"][called].to_numpy(int)
    parts = [_reproducibility(classifier, newcomers.assays, calls, called, clusters)]
    if outcomes.endpoints or outcomes.labels:
        subject = Subject(
            Cohort(calls.clusters["sample"][called].tolist(), {}),
            outcomes.subset(np.flatnonzero(called)),
            pd.DataFrame(calls.embedded.scores[called], columns=calls.embedded.names),
            clusters,
            {len(classifier.assigner.numbers): clusters},
        )
        parts.append(_against_outcomes(subject, classifier.parts["about"]["risks"], settings))
    return Findings.merge(parts)


def _reproducibility(
    classifier: Classifier,
    assays: Mapping[str, Converted],
    calls: Calls,
    called: np.ndarray,
    clusters: np.ndarray,
) -> Findings:
    assigner, trained = classifier.assigner, classifier.parts["sizes"]
    belongs = clusters[:, None] == assigner.numbers
    sizes, points = belongs.sum(axis=0), calls.embedded.profiles[called] - assigner.centre
    then, now = [np.empty((len(sizes), 0))], [np.empty((len(sizes), 0))]
    for name, assay in assays.items():
        if (locked := classifier.assays[name]).typicality is not None:
            standard = locked.typicality.standardise(assay.values[:, locked.watched][called])
            then.append(locked.centroids)
            now.append(group_means(standard, belongs))
    table = pd.DataFrame(
        {
            "cluster": assigner.numbers,
            "n": sizes,
            "share": sizes / sizes.sum(),
            "training_share": trained / trained.sum(),
            "in_group_proportion": in_group_proportions(points, clusters, assigner.numbers),
            "in_group_by_chance": (sizes - 1).clip(0) / (sizes.sum() - 1),
            "training_in_group_proportion": classifier.parts["in_group"],
            "centroid_correlation": pd.DataFrame(np.hstack(then).T).corrwith(
                pd.DataFrame(np.hstack(now).T)
            ),
        }
    )
    summary = table[["in_group_proportion", "centroid_correlation"]].mean().to_dict()
    return Findings({"validation": table}, {"validation": summary})


def _against_outcomes(
    subject: Subject, risks: Mapping[str, Mapping[str, float]], settings: Settings
) -> Findings:
    from raypipe.evaluation.labels import agreement
    from raypipe.evaluation.survival import compare_survival, followed, holm_adjusted

    parts = [agreement(subject, label).about("label", label) for label in subject.outcomes.labels]
    for endpoint in subject.outcomes.endpoints:
        patients, follow_up = followed(subject, endpoint)
        c_index = None
        if endpoint in risks:
            risk = pd.Series(subject.clusters[patients]).astype(str).map(dict(risks[endpoint]))
            concordant, pairs = pair_counts(risk.fillna(1).to_numpy()[None], follow_up)
            c_index = concordant.item() / pairs.item() if pairs.item() else None
        found = [
            compare_survival(subject, endpoint, settings),
            Findings(summary={"c_index": c_index}),
        ]
        parts.append(Findings.merge(found).about("endpoint", endpoint))
    findings = Findings.merge(parts)
    return Findings.merge([findings, holm_adjusted(findings)])


_MANY_UNLIKE = 0.25


def read(classifier: Classifier, study: Study) -> tuple[QuerySamples, Findings]:
    """Return the study's samples on the fitted scale, and what their calibration found."""
    asked, frozen = study.calibration, classifier.frozen
    newcomers = read_query_samples(study, frozen, ranked=asked is not None)
    if asked is None:
        return newcomers, Findings(summary={"calibration": None})
    if isinstance(asked, str) and asked == "fit":
        table = fit_calibration(frozen, newcomers.assays, classifier.name)
        warning = (
            "The calibration was fitted to these samples, so each call depends on the others. It "
            "assumes the training cohort's tissue and mix of subtypes, and can hide a difference "
            "in either. Give the saved calibration.tsv as `calibration` for later samples."
        )
        found = Findings({"calibration": table}, {"calibration": "fitted"}, [warning])
    else:
        table = read_calibration(asked, classifier.name)
        newcomers.audit.record(asked)
        found = Findings(summary={"calibration": "saved"})
    return replace(newcomers, assays=calibrated(frozen, newcomers.assays, table)), found


@dataclass(frozen=True)
class Prediction(Record):
    """The artifact of `predict`. `scores` and `widths` are as in `Embedding`."""

    scores: pd.DataFrame
    widths: dict[str, int]
    findings: Findings


def predict(classifier: Classifier, study: Study) -> tuple[QuerySamples, Prediction]:
    """Return what was read, and the tables, summary and warnings of the prediction."""
    newcomers, calibration = read(classifier, study)
    calls = call(classifier, newcomers.samples, newcomers.assays)
    table, numbers, about = calls.clusters, classifier.assigner.numbers, classifier.parts["about"]
    summary = {
        "n_samples": len(table),
        "n_called": table["cluster"].count(),
        "k": len(numbers),
        "subtypes": numbers,
        "cluster_sizes": table["cluster"].value_counts().reindex(numbers, fill_value=0).tolist(),
        "abstentions": {
            reason: (table["reason"] == reason).sum()
            for reason in (LOW_MARGIN, LOW_COVERAGE, UNLIKE)
        },
        **{key: about[key] for key in ("verdict", "verdict_text", "names", "method")},
        "classifier": {"id": classifier.name, **classifier.parts["summary"]["classifier"]},
        "endpoints": {},
        "labels": {},
    }
    tables = {"clusters": table, "typicality": calls.typicality}
    own = Findings(tables, summary, _warnings(classifier, calls, study))
    found = [own, calibration, validate(classifier, newcomers, calls, study)]
    scores = Embedding.of(newcomers.samples, calls.embedded).scores
    return newcomers, Prediction(scores, classifier.parts["widths"], Findings.merge(found))


def _warnings(classifier: Classifier, calls: Calls, study: Study) -> list[str]:
    warnings, checks = [], calls.typicality
    if classifier.parts["about"]["verdict"] in ("continuum", "none"):
        warnings.append(
            "The run found no distinct subtypes, so a call places a sample in one of its "
            "exploratory clusters, and no more."
        )
    if absent := [name for name in classifier.assays if name not in set(checks["assay"])]:
        warnings.append(f"No sample has {' or '.join(absent)}, which the classifier reads.")
    ways: pd.Series = checks[checks["read_as"] != AS_FITTED].value_counts(["assay", "read_as"])
    warnings += [
        f"{n:,} sample(s) of {assay} differ from the run's in their scale or their features, and "
        f"were read as {way}."
        for (assay, way), n in ways.sort_index().items()
    ]
    unlike = calls.clusters["reason"] == UNLIKE
    if unlike.mean() > _MANY_UNLIKE and study.calibration is None:
        warnings.append(
            f"{unlike.sum():,} of {len(unlike):,} samples are unlike the training cohort. Check "
            "their tissue and their features' names. If they come from another platform, set "
            "`calibration: fit` on a cohort of it."
        )
    return warnings
