"""Say what makes each score, each subtype and each patient's place in it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol, cast, runtime_checkable

import numpy as np
import pandas as pd

from raypipe.config import Settings
from raypipe.data.cohort import Cohort
from raypipe.evaluation.activity import (
    activity_assays,
    cluster_sums,
    differences,
    differences_of_sums,
    gene_set_activity,
)
from raypipe.execution.steps import Stage
from raypipe.execution.work import Work
from raypipe.explanation.alterations import copy_number, mutations
from raypipe.explanation.differential import differential, gsea, split_markers
from raypipe.explanation.explainer import Explainer, Inputs, Part, batches
from raypipe.explanation.headlines import headlines
from raypipe.explanation.patients import margin_findings, ranked
from raypipe.stats.ranks import leading
from raypipe.storage.records import Findings

PER_SCORE = 10
JOINT = "all"
PER_SUBTYPE = 10
_TERMS_BATCH = 512
_FLAT = 1e-6
"""The spread under which a term is rounding error: the penalty has switched its assay off."""


@runtime_checkable
class _SumOverAssays(Protocol):
    """A network whose every score is a sum of one term for each assay, as a pathway's is."""

    def profile_terms(self, samples: np.ndarray, device: str) -> np.ndarray: ...


class _MeanShap(NamedTuple):
    """Some patients' mean SHAP values for each pair of a score and a feature."""

    scores: np.ndarray
    features: np.ndarray
    signed: np.ndarray
    absolute: np.ndarray


class _TermSums(NamedTuple):
    sums: np.ndarray


def score_findings(explainer: Explainer, listed: pd.DataFrame, work: Work) -> Findings:
    """Summarise every score, and within a cluster those that `listed` pairs with it.

    The means are over a sample of each cluster, weighted by the cluster's size.
    """
    numbers, sizes = np.unique(explainer.clusters, return_counts=True)
    results = work.map("explaining scores", _explain_scores, explainer, explainer.summarised())
    pairs = pd.DataFrame({"score": results[0].scores, "feature": results[0].features})
    overall = pairs.assign(mean_abs_shap=sizes / sizes.sum() @ [r.absolute for r in results])
    within = []
    for number, result in zip(numbers, results, strict=True):
        wanted = explainer.scores["score"].isin(listed["score"][listed["cluster"] == number])
        table = pairs.assign(mean_abs_shap=result.absolute, mean_shap=result.signed)
        table = _top_features(explainer, table[wanted.to_numpy()[pairs["score"]]])
        within.append(Findings({"subtype_shap": table}).with_column("cluster", number))
    tables = {
        "score_shap": _top_features(explainer, overall),
        "score_shap_assays": _shap_by_assay(explainer, overall),
    }
    return Findings.merge([Findings(tables), *within])


def _explain_scores(explainer: Explainer, rows: np.ndarray, device: str) -> _MeanShap:
    parts, mean = [], np.full(len(rows), 1 / len(rows), np.float32)
    for part in explainer.parts:
        scores, features, values, _ = explainer.of_scores(part, rows, device)
        parts.append((scores, features, values @ mean, np.abs(values) @ mean))
    return _MeanShap(*map(np.concatenate, zip(*parts, strict=True)))


def _top_features(explainer: Explainer, pairs: pd.DataFrame) -> pd.DataFrame:
    rows = pairs.groupby("score").indices
    sizes = pairs["mean_abs_shap"].to_numpy()
    best = [own[np.argsort(-sizes[own], kind="stable")[:PER_SCORE]] for own in rows.values()]
    top = pairs.iloc[np.concatenate([np.empty(0, int), *best])].reset_index(drop=True)
    names = {
        "score": explainer.scores["score"].to_numpy()[top["score"]],
        "rank": top.groupby("score").cumcount() + 1,
    }
    features = explainer.features.iloc[top["feature"]].reset_index(drop=True)
    return pd.DataFrame(names).join([features, top.iloc[:, 2:].astype(float)])


def _shap_by_assay(explainer: Explainer, pairs: pd.DataFrame) -> pd.DataFrame:
    codes, assays = pd.factorize(explainer.features["assay"])
    grouped = pairs["mean_abs_shap"].groupby([pairs["score"], codes[pairs["feature"]]])
    totals = grouped.sum()
    return pd.DataFrame(
        {
            "score": explainer.scores["score"].to_numpy()[totals.index.get_level_values(0)],
            "assay": assays[totals.index.get_level_values(1)],
            "mean_abs_shap": grouped.mean().to_numpy(),
            "share": (totals / totals.groupby(level=0).transform("sum")).fillna(0).to_numpy(),
        }
    )


def _of_scores(explainer: Explainer, work: Work) -> Findings:
    top = subtype_scores(explainer, work)
    inside = score_findings(explainer, top[top["assay"] == JOINT], work)
    return Findings.merge([Findings({"subtype_scores": top}), inside])


def subtype_scores(explainer: Explainer, work: Work) -> pd.DataFrame:
    """Rank scores by their part of the margin, and pathways by how well each assay separates."""
    tables, clusters = [], explainer.clusters
    means = pd.DataFrame(explainer.margins.contributions).groupby(clusters).mean().to_numpy()
    for part in explainer.parts:
        separation = np.abs(differences(clusters, explainer.profiles[:, part.scores]))
        tables.append(_top(explainer, part, JOINT, means[:, part.scores], separation))
        if isinstance(part.reader.network, _SumOverAssays) and len(part.reader.columns) > 1:
            tables += _by_assay(explainer, part, work)
    table = pd.concat(tables).sort_values("cluster", kind="stable", ignore_index=True)
    return table[["cluster", "assay", "kind", "rank", "score", "contribution", "separation"]]


def _by_assay(explainer: Explainer, part: Part, work: Work) -> list[pd.DataFrame]:
    rows = batches(np.arange(len(explainer.clusters)), _TERMS_BATCH)
    results = work.map("pathways by assay", _sums, (explainer, part), rows)
    sums = np.sum([result.sums for result in results], axis=0)
    separation, shares = np.abs(differences_of_sums(sums[:3], _FLAT)), sums[3]
    means = shares / np.unique(explainer.clusters, return_counts=True)[1][:, None, None]
    return [
        _top(explainer, part, assay, means[..., j], separation[..., j])
        for j, assay in enumerate(part.reader.columns)
    ]


def _sums(shared: tuple[Explainer, Part], rows: np.ndarray, device: str) -> _TermSums:
    """Sum some patients' terms by cluster, pathway and assay."""
    explainer, part = shared
    network = cast(_SumOverAssays, part.reader.network)
    terms = network.profile_terms(explainer.inputs(part, rows), device) * part.weight
    members, flat = explainer.membership(rows), terms.swapaxes(0, 1)
    shares = np.nan_to_num(flat) * explainer.margins.weights[rows, part.scores, None]
    plain = cluster_sums(members, flat.reshape(len(rows), -1)).reshape(3, -1, *flat.shape[1:])
    return _TermSums(np.concatenate([plain, np.tensordot(members, shares, 1)[None]]))


def _top(
    explainer: Explainer, part: Part, assay: str, contribution: np.ndarray, separation: np.ndarray
) -> pd.DataFrame:
    found = {"contribution": contribution, "separation": separation}
    measure = "contribution" if assay == JOINT else "separation"
    top, items = leading(found[measure], PER_SUBTYPE), explainer.scores.iloc[part.scores]
    chosen = {name: np.take_along_axis(values, top, axis=1) for name, values in found.items()}
    table = ranked("cluster", np.unique(explainer.clusters), items, top, **chosen).assign(
        assay=assay
    )
    return table[table[measure] > 0]


def _signed(cohort: Cohort, table: pd.DataFrame, activity: pd.DataFrame | None) -> np.ndarray:
    """Return each listed pathway's difference in its assay, or jointly in expression or protein."""
    if activity is None:
        return np.full(len(table), np.nan)
    scored = set(activity["assay"])
    best = next((name for name in activity_assays(cohort) if name in scored), JOINT)
    keys = [table["cluster"], table["assay"].replace(JOINT, best), table["score"]]
    known = activity.set_index(["cluster", "assay", "gene_set"])["difference"]
    return np.where(table["kind"] == "pathway", known.reindex(keys), np.nan)


def describe(inputs: Inputs, seed: int, work: Work) -> Findings:
    """Say how the clusters differ in their measurements, whatever model found them."""
    cohort, clustering = inputs.cohort, inputs.clustering
    clusters, own = clustering.labels, inputs.signatures.sets if inputs.signatures else {}
    structured = clustering.findings.summary.get("verdict") != "none"
    sets = cohort.gene_sets | own
    altered: list[Callable[[Cohort], Findings]] = []
    for name, assay in cohort.assays.items():
        given: dict[str, Any] = {"name": name, "clusters": clusters, "seed": seed}
        if assay.traits.binary:
            altered.append(partial(mutations, structured=structured, **given))
        elif assay.traits.segmented:
            altered.append(partial(copy_number, **given))

    def ranked_features() -> Findings:
        table = differential(cohort, clusters, work)
        enriched = gsea(cohort, clusters, table, sets, seed, work)
        return Findings({"differential": table, **enriched.tables})

    pieces = [
        ranked_features,
        lambda: split_markers(cohort, clustering.clusters, work),
        lambda: gene_set_activity(cohort, clusters, own, seed, work),
        lambda: Findings.merge(work.calls("alterations", altered, cohort) if altered else []),
    ]
    found = Findings.merge(work.together(pieces))
    chosen = headlines(cohort, clusters, found.tables, sets, structured=structured)
    return replace(found, tables=found.tables | {"headlines": chosen})


def run(inputs: Inputs, settings: Settings, work: Work) -> Findings:
    """Return the leading attributions, and the differences between the clusters."""

    def attributed() -> Findings:
        explainer = Explainer(inputs, settings)
        pieces = [partial(piece, explainer, work) for piece in (margin_findings, _of_scores)]
        return Findings.merge(work.together(pieces))

    found = Findings.merge(
        work.together([attributed, partial(describe, inputs, settings.seed, work)])
    )
    top = found.tables["subtype_scores"]
    top = top.assign(activity=_signed(inputs.cohort, top, found.tables.get("activity")))
    return replace(found, tables=found.tables | {"subtype_scores": top})


STAGE = Stage(
    "explain",
    "explanation",
    run,
    Inputs,
    settings={"protocol", "seed", "method"},
    tables={"margins", "patient_scores", "patient_features", "patient_assays"}
    | {"subtype_scores", "subtype_features", "subtype_assays", "subtype_shap"}
    | {"score_shap", "score_shap_assays", "activity", "signature_scores", "signature_activity"}
    | {"differential", "gsea", "gene_set_scores", "headlines", "split_markers"}
    | {"marker_scores", "marker_score_activity"}
    | {"genome_altered", "copy_number_frequency", "arm_tests"}
    | {"mutation_burden", "mutation_load", "mutation_enrichment", "pathway_burden"}
    | {"oncoprint", "oncoprint_cells"},
)
