"""Classify a study's samples, and test whether the subtypes hold among them."""

from dataclasses import dataclass

import pandas as pd

from raypipe.config.study import Study
from raypipe.embedding.interface import Embedding
from raypipe.notes import Note, note
from raypipe.prediction.bridging import ALONE, Asked, read_calibration
from raypipe.prediction.calls import NO_CALIBRATION, REASONS, UNCERTAIN_MIX, UNLIKE, Calls, call
from raypipe.prediction.classifier import Classifier
from raypipe.prediction.query import AS_FITTED, QuerySamples, read_query_samples
from raypipe.prediction.validation import validate
from raypipe.storage.records import Findings, Record

TABLES = {"clusters", "typicality", "calibration", "template", "validation", "replication"}
_MANY = 0.25


@dataclass(frozen=True)
class Prediction(Record):
    """The artifact of `predict`. `scores` and `widths` are as in `Embedding`."""

    scores: pd.DataFrame
    widths: dict[str, int]
    findings: Findings


def read(classifier: Classifier, study: Study) -> tuple[QuerySamples, Asked]:
    """Return the study's samples on the fitted scale, and the calibration that it asks for."""
    query, asked = read_query_samples(study, classifier.subtypes.assays), study.calibration
    if asked is None or (isinstance(asked, str) and asked == "fit"):
        return query, None if asked is None else "fit"
    query.audit.record(asked)
    return query, read_calibration(asked, classifier.name)


def predict(classifier: Classifier, study: Study) -> tuple[QuerySamples, Prediction]:
    """Return what was read, and the tables, summary and warnings of the prediction."""
    query, asked = read(classifier, study)
    calls = call(classifier, query.samples, query.assays, asked)
    table, numbers, about = calls.clusters, classifier.subtypes.numbers, classifier.about
    tables = {"clusters": table, "typicality": calls.typicality}
    calibration = "saved" if isinstance(asked, pd.DataFrame) else None
    if calls.bridged.calibration is not None:
        tables["calibration"], calibration = calls.bridged.calibration, "fitted"
    judged = table["closest"].notna()
    accuracy = table["accuracy"][judged].median() if judged.any() else None
    summary = {
        "n_samples": len(table),
        "n_called": table["cluster"].count(),
        "k": len(numbers),
        "subtypes": numbers,
        "cluster_sizes": table["cluster"].value_counts().reindex(numbers, fill_value=0).tolist(),
        "abstentions": {reason: (table["reason"] == reason).sum() for reason in REASONS},
        **about._asdict(),
        "calibration": calibration,
        "shared_features": {name: len(one.features) for name, one in calls.bridged.assays.items()},
        "classifier": {"id": classifier.name, "accuracy": accuracy},
        "endpoints": {},
        "labels": {},
    }
    found = [
        Findings(summary=classifier.subtypes.findings.summary),
        Findings(tables, summary, _warnings(classifier, calls)),
        validate(classifier, calls, query.outcomes, study),
    ]
    scores = Embedding.of(query.samples, calls.embedded).scores
    return query, Prediction(scores, classifier.widths, Findings.merge(found))


def _warnings(classifier: Classifier, calls: Calls) -> list[Note]:
    warnings, checks, table = list(calls.bridged.warnings), calls.typicality, calls.clusters
    if classifier.about.verdict not in ("distinct", None):
        warnings.append(note("calls_exploratory", term=classifier.about.verdict))
    if absent := [name for name in classifier.subtypes.assays if name not in set(checks["assay"])]:
        warnings.append(note("assays_absent_from_query", assays=absent))
    ways: pd.Series = checks[checks["read_as"] != AS_FITTED].value_counts(["assay", "read_as"])
    warnings += [
        note("samples_read_as", n=n, assay=assay, term=way)
        for (assay, way), n in ways.sort_index().items()
    ]
    if calls.bridged.calibration is not None:
        warnings.append(
            note("calibration_fitted", assays=calls.bridged.calibration["assay"].unique())
        )
    if n := checks["sample"][checks["platform"] == ALONE].nunique():
        warnings.append(note("called_within_sample", n=n))
    for reason, code in [
        (UNLIKE, "many_unlike"),
        (NO_CALIBRATION, "many_uncalibrated"),
        (UNCERTAIN_MIX, "many_of_uncertain_mix"),
    ]:
        if (refused := table["reason"] == reason).mean() > _MANY:
            warnings.append(note(code, n=refused.sum(), n_samples=len(table)))
    return warnings
