"""Classify a study's samples, and test whether the subtypes hold among them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from raypipe.clustering.partition import fit_centroids
from raypipe.config import Settings
from raypipe.config.study import Study
from raypipe.data.cohort import Cohort, Outcomes
from raypipe.embedding.interface import Embedding
from raypipe.evaluation import Subject
from raypipe.notes import Note, note
from raypipe.prediction.bridging import ALONE, Asked, read_calibration
from raypipe.prediction.calls import (
    LOW_COVERAGE,
    NO_CALIBRATION,
    REASONS,
    UNCERTAIN_MIX,
    UNLIKE,
    Calls,
    call,
)
from raypipe.prediction.classifier import Classifier, Subtypes
from raypipe.prediction.discriminant import WATCHED
from raypipe.prediction.query import AS_FITTED, MIN_GROUP, QuerySamples, read_query_samples
from raypipe.prediction.training import in_group_proportions
from raypipe.stats.pca import noise_edge, principal_components
from raypipe.stats.scaling import directions, group_moments, moments
from raypipe.stats.seeds import generator
from raypipe.stats.survival import pair_counts
from raypipe.storage.records import Findings, Record

TABLES = {"clusters", "typicality", "calibration", "template", "validation", "replication"}
MIN_CALLS, MIN_REPLICATION = 10, 30
MIN_JACCARD = 0.5
"""At or below this a cluster has dissolved (Hennig 2007)."""

_BEST_MARKERS = 100
_MIN_MEMBERS, _MOST_CLUSTERED, _COMPONENTS, _PERMUTATIONS = 5, 2000, 10, 999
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


def validate(
    classifier: Classifier, calls: Calls, outcomes: Outcomes, settings: Settings
) -> Findings:
    """Set the calls against the training cohort, the cohort's own clusters and its outcomes."""
    subtypes, called = classifier.subtypes, calls.clusters["cluster"].notna().to_numpy()
    parts = [_replication(subtypes, calls, generator(settings.seed, "replication"))]
    if called.sum() < MIN_CALLS:
        asked = outcomes.endpoints or outcomes.labels
        warnings = [note("too_few_calls_to_validate", n=MIN_CALLS)] if asked else []
        return Findings.merge([*parts, Findings(warnings=warnings)])
    clusters = calls.clusters["cluster"][called].to_numpy(int)
    parts.append(_reproducibility(subtypes, calls, called, clusters))
    if outcomes.endpoints or outcomes.labels:
        subject = Subject(
            Cohort(calls.clusters["sample"][called].tolist(), {}),
            outcomes.subset(np.flatnonzero(called)),
            pd.DataFrame(calls.embedded.scores[called], columns=calls.embedded.names),
            clusters,
            {len(subtypes.numbers): clusters},
        )
        parts.append(_against_outcomes(subject, classifier.about.risks, settings))
    return Findings.merge(parts)


def _reproducibility(
    subtypes: Subtypes, calls: Calls, called: np.ndarray, clusters: np.ndarray
) -> Findings:
    numbers, bridges = subtypes.numbers, calls.bridged.assays.values()
    belongs, features = clusters == numbers[:, None], np.hstack([one.features for one in bridges])
    members = np.zeros((len(numbers), len(called)), bool)
    members[:, called] = belongs
    counts, means, _ = np.concatenate(
        [group_moments(one.standard, members) for one in bridges], axis=2
    )
    markers = subtypes.template(features)
    here = pd.DataFrame(np.where(counts >= MIN_GROUP, means, np.nan).T, features, numbers)
    here = here.loc[markers.index]
    then = markers.reindex(columns=[f"centroid_{n}" for n in numbers]).set_axis(numbers, axis=1)
    best = markers["f_ratio"].nlargest(_BEST_MARKERS).index
    sizes, points = belongs.sum(axis=1), calls.embedded.profiles[called]
    table = pd.DataFrame(
        {
            "cluster": numbers,
            "n": sizes,
            "share": sizes / sizes.sum(),
            "training_share": subtypes.sizes / subtypes.sizes.sum(),
            "in_group_proportion": in_group_proportions(points, clusters, numbers),
            "in_group_by_chance": (sizes - 1).clip(0) / (sizes.sum() - 1),
            "training_in_group_proportion": subtypes.in_group,
            "centroid_correlation": then.loc[best].corrwith(here.loc[best]).to_numpy(),
        }
    )
    summary = table[["in_group_proportion", "centroid_correlation"]].mean().to_dict()
    template = markers.join(here.add_prefix("here_")).reset_index(drop=True)
    return Findings({"validation": table, "template": template}, {"validation": summary})


def _replication(subtypes: Subtypes, calls: Calls, rng: np.random.Generator) -> Findings:
    """Cluster the samples afresh, blind to the run, and look for each subtype among the groups."""
    table = calls.clusters
    if len(table) < MIN_REPLICATION:
        return Findings()
    judged = np.flatnonzero(~table["reason"].isin([UNLIKE, LOW_COVERAGE, NO_CALIBRATION]))
    rows = np.sort(rng.permutation(judged)[:_MOST_CLUSTERED])
    labels = table["cluster"].fillna(0).to_numpy(int)[rows]
    members = labels[labels > 0] == subtypes.numbers[:, None]
    sizes = np.array([(table["cluster"] == number).sum() for number in subtypes.numbers])
    jaccard, p_value = np.full((2, len(sizes)), np.nan)
    if len(rows) >= MIN_REPLICATION and members.any(axis=1).sum() > 1:
        assays = [one.values[np.ix_(rows, one.columns)] for one in calls.bridged.assays.values()]
        groups = fresh_groups(assays, len(sizes))[:, labels > 0]
        jaccard, p_value = recovery(members, groups, rng)
        jaccard[sizes == 0] = p_value[sizes == 0] = np.nan
    level = 0.05 / len(sizes)
    replicated = (jaccard > MIN_JACCARD) & (p_value <= level) & (sizes >= _MIN_MEMBERS)
    found = {"cluster": subtypes.numbers, "n": sizes, "jaccard": jaccard, "p_value": p_value}
    summary = {"replicated": subtypes.numbers[replicated]}
    return Findings({"replication": pd.DataFrame(found).assign(replicated=replicated)}, summary)


def fresh_groups(assays: list[np.ndarray], k: int) -> np.ndarray:
    """Return the groups in Ward's tree of 2k leaves, and those that k-means makes of its cuts."""
    from scipy.cluster.hierarchy import fcluster, linkage

    blocks = []
    for values in assays:
        _, mean, variance = moments(values)
        widest = np.argsort(-variance)[:WATCHED]
        block = np.nan_to_num(values[:, widest] - mean[widest])
        blocks.append(block / max(np.linalg.norm(block), 1e-12))
    centred = np.hstack(blocks)
    axes, variances = principal_components(centred, _COMPONENTS + k)
    points = directions(centred @ axes[:, : max((variances > noise_edge(centred)).sum(), k)])
    tree = linkage(points, "ward")
    cuts = [fcluster(tree, leaves, "maxclust") for leaves in range(2, 2 * k + 1)]
    for cut in cuts.copy():
        for _ in range(10):
            cut = (points @ fit_centroids(points, cut).T).argmax(axis=1)
        cuts.append(cut)
    return np.unique([cut == label for cut in cuts for label in np.unique(cut)], axis=0)


def recovery(
    members: np.ndarray, groups: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return each subtype's best Jaccard index with a group, and a p-value from shuffled calls."""
    offered, sizes = groups.T.astype(np.float32), members.sum(axis=1, keepdims=True)

    def best(shared: np.ndarray) -> np.ndarray:
        return np.asarray((shared / (sizes + offered.sum(axis=0) - shared).clip(1)).max(axis=1))

    found = best(members @ offered)
    null = [best(members @ rng.permutation(offered)) for _ in range(_PERMUTATIONS)]
    return found, (1 + (null >= found).sum(axis=0)) / (1 + _PERMUTATIONS)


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
