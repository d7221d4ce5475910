"""The evaluate stage: set scores and clusters against labels, survival and clinical variables."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

from raypipe.clustering import stage as cluster
from raypipe.clustering.partition import Clustering, carry_numbers
from raypipe.config import Settings
from raypipe.data.cohort import Cohort, Outcomes
from raypipe.data.pathways import MIN_PATHWAY_FEATURES, MIN_PATHWAYS
from raypipe.embedding import stage as embed
from raypipe.embedding.interface import Embedding
from raypipe.embedding.stage import METHODS, embedding, members
from raypipe.errors import FitError, InputError
from raypipe.evaluation import Subject, entries
from raypipe.evaluation.clinical import clinical, confounders, selection
from raypipe.evaluation.features import features, prognostic_enrichment, variance_explained
from raypipe.evaluation.hazards import MIN_EVENTS, complete_cases
from raypipe.evaluation.labels import agreement, classification
from raypipe.evaluation.out_of_fold import disclosure, out_of_fold
from raypipe.evaluation.prognosis import concordance, prognosis
from raypipe.evaluation.survival import (
    arms,
    compare_survival,
    holm_adjusted,
    split_survival,
    survival_by_cluster,
    treatment_effects,
)
from raypipe.execution.steps import Stage
from raypipe.execution.work import Work
from raypipe.notes import note
from raypipe.storage.records import Findings

TABLES = (
    {"label_agreement", "label_auc", "label_counts", "label_roc"}
    | {"survival_by_cluster", "survival_curves", "survival_pairs", "numbers_at_risk"}
    | {"hazard_ratios", "proportional_hazards", "cox_scores", "cox_joint", "treatment_effects"}
    | {"clinical_tests", "clinical_left_out", "patient_characteristics"}
    | {"confounders", "complete_cases"}
    | {"markers", "marker_heatmap", "score_features", "enrichment", "prognostic_enrichment"}
    | {"split_survival", "variance_explained", "variance_explained_total"}
    | {"each_assay", "each_assay_survival", "each_assay_labels", "each_assay_clusters"}
)
JOINT = "joint"


def each_assay(subject: Subject, joint: Findings, settings: Settings, work: Work) -> Findings:
    """Embed and cluster every assay by itself, blind to outcomes and at the run's k."""
    names = list(subject.cohort.assays)
    if len(names) < 2:
        return Findings()
    parts = [_tables(joint, settings, len(subject.clusters), 1.0).with_column("assay", JOINT)]

    def alone(name: str) -> Findings:
        try:
            found = _analyse(subject, name, settings, work.under(f"{name} alone"))
        except (FitError, InputError) as error:
            warning = note("assay_not_analysed_alone", assay=name, cause=str(error))
            found = Findings(warnings=[warning])
        return found.with_column("assay", name)

    return Findings.merge(parts + work.together([partial(alone, name) for name in names]))


def _tables(found: Findings, settings: Settings, n: int, ari: float) -> Findings:
    row = {"method": "+".join(settings.methods), "n": n, "ari": ari}
    tables = {"each_assay": pd.DataFrame([row])}
    survival = [
        (name, one["n"], one["p_value"], one.get("c_index"), *_interval(one))
        for name, one in entries(found, "endpoints").items()
    ]
    labels = [(name, one["ari"], one["ami"]) for name, one in entries(found, "labels").items()]
    for title, rows, keys, figures in (
        ("survival", survival, ["endpoint", "n"], ["p_value", "c_index", "lower", "upper"]),
        ("labels", labels, ["label"], ["ari", "ami"]),
    ):
        if rows:
            table = pd.DataFrame(rows, columns=keys + figures)
            tables[f"each_assay_{title}"] = table.astype(dict.fromkeys(figures, float))
    return Findings(tables)


def _interval(endpoint: Mapping[str, object]) -> list[float | None]:
    return cast(list[float | None], endpoint.get("c_index_interval", [None, None]))


def _analyse(whole: Subject, name: str, settings: Settings, work: Work) -> Findings:
    from sklearn.metrics import adjusted_rand_score  # Slow to import.

    rows = np.flatnonzero(whole.cohort.assays[name].measured)
    cohort = _only(whole.cohort, name, rows)
    settings = _alone(settings, cohort, len(np.unique(whole.clusters)))
    cluster.candidate_ks(len(rows), settings, source=name)
    if not cohort.assays[name].discovery.any():
        raise InputError("None of its features informs the subtypes.")
    embedding(settings.methods).check(cohort, None, settings)
    fitted = embed.embed(cohort, settings, work)
    labels = cluster.run_flat(cluster.Inputs(fitted, cohort), settings, work).labels
    labels = carry_numbers(cohort.samples, labels, pd.Series(whole.clusters, whole.cohort.samples))
    outcomes, scores = whole.outcomes.subset(rows), fitted.scores.iloc[:, 1:]
    subject = Subject(cohort, outcomes, scores, labels, {len(set(labels)): labels}, fitted)
    endpoints = {}
    for endpoint in outcomes.endpoints:
        endpoints[endpoint] = dict(survival_by_cluster(subject, endpoint, settings).summary)
        patients = complete_cases(subject, endpoint)
        if patients.follow_up.event.sum() >= MIN_EVENTS:
            endpoints[endpoint] |= concordance(subject, endpoint, patients, settings, work)
    known = {label: agreement(subject, label).summary for label in outcomes.labels}
    found = Findings(summary={"endpoints": endpoints, "labels": known})
    tables = _tables(found, settings, len(rows), adjusted_rand_score(whole.clusters[rows], labels))
    clusters = pd.DataFrame({"sample": cohort.samples, "cluster": labels})
    return Findings(tables.tables | {"each_assay_clusters": clusters})


def _only(cohort: Cohort, name: str, rows: np.ndarray) -> Cohort:
    pathways = {
        pathway: {name: members[name]}
        for pathway, members in cohort.pathways.items()
        if len(members.get(name, ())) >= MIN_PATHWAY_FEATURES
    }
    pathways = pathways if len(pathways) >= MIN_PATHWAYS else {}
    return replace(cohort, assays={name: cohort.assays[name]}, pathways=pathways).subset(rows)


def _alone(settings: Settings, cohort: Cohort, k: int) -> Settings:
    """Return the settings without what needs outcomes, other assays or absent pathways."""
    ((name, assay),) = cohort.assays.items()
    methods = [m for m in settings.methods if cohort.pathways or not METHODS[m].NEEDS_PATHWAYS]
    limits, smoothing = settings.maui.max_features, settings.maui.smoothing
    maui = {
        "search": "likelihood",
        "smoothing": smoothing if assay.traits.binary and smoothing != "c_index" else 0.0,
        "max_features": limits.get(name) if isinstance(limits, dict) else limits,
    }
    changes = {"method": methods or "maui", "k": k, "permutations": 0, "supervise": None}
    return settings.model_copy(update=changes | {"maui": settings.maui.model_copy(update=maui)})


def check(outcomes: Outcomes, settings: Settings) -> None:
    """Raise `InputError` if the evaluation asks for what the clinical table cannot give."""
    if settings.evaluation.treatment is not None:
        arms(outcomes, settings.evaluation.treatment)


class Inputs(NamedTuple):
    """The artifacts of a fit, and the outcomes that it did not see."""

    cohort: Cohort
    embedding: Embedding
    clustering: Clustering
    outcomes: Outcomes


def run(inputs: Inputs, settings: Settings, work: Work) -> Findings:
    """Return the tables, summary and warnings of a run's evaluation."""
    clustering = inputs.clustering
    subject = Subject(
        inputs.cohort,
        inputs.outcomes,
        inputs.embedding.scores.iloc[:, 1:],
        clustering.labels,
        dict(zip(clustering.ks, clustering.partitions, strict=True)),
        inputs.embedding,
    )
    unseen = out_of_fold(subject, settings, work)
    fitted = members(settings.methods, inputs.embedding.model)
    candidates = max(member.model.get("candidates", 1) for member in fitted)
    parts = [Findings(summary={"endpoints": {}, "labels": {}}), _guidance(settings, candidates)]
    parts.append(disclosure(subject, settings))
    outcomes, assays, seed = subject.outcomes, subject.cohort.assays, settings.seed
    checks = [
        partial(confounders, seed=seed, supervised=settings.supervise),
        partial(selection, seed=seed),
        partial(clinical, unseen=None if unseen is subject else _lean(unseen), seed=seed),
        *(partial(variance_explained, name=name) for name in assays),
    ]
    measured = replace(subject, embedding=None)
    tree = clustering.clusters if unseen is subject else None
    parts += work.together(
        [
            *(partial(_label, subject, unseen, name, settings, work) for name in outcomes.labels),
            *(
                partial(_endpoint, subject, unseen, name, settings, work, tree, candidates)
                for name in outcomes.endpoints
            ),
            lambda: Findings.merge(work.calls("clinical variables", checks, measured)),
            *(partial(features, subject, name, work) for name in assays),
        ]
    )
    findings = Findings.merge(parts)
    parts = [findings, holm_adjusted(findings)]
    relevant = {
        name: cast(list[str], one.get("relevant_scores", []))
        for name, one in entries(findings, "endpoints").items()
    }
    if (table := findings.tables.get("score_features")) is not None and any(relevant.values()):
        enriched = partial(prognostic_enrichment, correlated=table, relevant=relevant)
        calls = [partial(enriched, name=name) for name in assays]
        parts += work.calls("gene sets of prognostic scores", calls, measured)
    if settings.evaluation.each_assay:
        parts.append(each_assay(subject, findings, settings, work))
    return Findings.merge(parts)


def _lean(subject: Subject) -> Subject:
    """Return the clusters and outcomes alone, for tasks that need nothing large."""
    cohort = Cohort(subject.cohort.samples, {})
    return replace(subject, cohort=cohort, scores=subject.scores.iloc[:, :0], embedding=None)


def _label(
    subject: Subject, unseen: Subject, label: str, settings: Settings, work: Work
) -> Findings:
    found = work.together(
        [lambda: agreement(unseen, label), lambda: classification(subject, label, settings, work)]
    )
    marked = Findings(summary={"out_of_fold": unseen is not subject})
    return Findings.merge([*found, marked]).about("label", label)


def _endpoint(
    subject: Subject,
    unseen: Subject,
    endpoint: str,
    settings: Settings,
    work: Work,
    tree: pd.DataFrame | None,
    candidates: int,
) -> Findings:
    """Refits have no `tree` of subgroups, and a supervised one has seen the outcomes."""
    given: dict[str, Any] = {"endpoint": endpoint, "settings": settings}
    tests = [partial(compare_survival, candidates=candidates, **given)]
    if tree is not None:
        tests.append(partial(split_survival, table=tree, candidates=candidates, **given))
    if (column := settings.evaluation.treatment) is not None:
        tests.append(partial(treatment_effects, given=arms(subject.outcomes, column), **given))
    (compared, *others), predicted = work.together(
        [
            lambda: work.calls(f"survival by {endpoint}", tests, _lean(unseen)),
            lambda: [prognosis(subject, endpoint, settings, work, unseen)],
        ]
    )
    marked = Findings(summary={"out_of_fold": unseen is not subject})
    return Findings.merge([compared, *predicted, marked, *others]).about("endpoint", endpoint)


def _guidance(settings: Settings, candidates: int) -> Findings:
    summary = {"guided_by_outcomes": settings.guided_by_outcomes}
    if not settings.guided_by_outcomes:
        return Findings(summary=summary)
    flattered = "agreement with labels and the hazard ratios"
    if not settings.evaluation.refit:
        flattered = f"the c-index, the AUC, {flattered}"
    warning = note("embedding_chosen_by_outcomes", n=candidates, term=flattered)
    return Findings(summary=summary, warnings=[warning])


STAGE = Stage(
    "evaluate",
    "evaluation",
    run,
    Inputs,
    settings={"evaluation", *cluster.STAGE.settings},
    tables=TABLES,
)
