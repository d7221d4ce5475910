"""Say what makes each score, each subtype and each patient's place in it."""

from dataclasses import replace
from typing import NamedTuple, Protocol, cast, runtime_checkable

import numpy as np
import pandas as pd

from raypipe.config import Settings
from raypipe.evaluation.activity import activity_assays, differences, gene_set_activity
from raypipe.execution.steps import Stage
from raypipe.execution.work import Work
from raypipe.explanation.alterations import copy_number, mutations
from raypipe.explanation.differential import differential, gsea, split_markers
from raypipe.explanation.explainer import Explainer, Inputs, Part, batches
from raypipe.explanation.headlines import headlines
from raypipe.explanation.patients import margin_tables, ranked
from raypipe.stats.ranks import leading
from raypipe.stats.scaling import directions
from raypipe.stats.seeds import generator
from raypipe.storage.records import Findings

PER_SCORE = 10
JOINT = "all"
PER_SUBTYPE = 10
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
    agreement: np.ndarray


class _TermSums(NamedTuple):
    sums: np.ndarray


def score_findings(explainer: Explainer, listed: pd.DataFrame, work: Work) -> Findings:
    """Summarise every score, and within a cluster those that `listed` pairs with it.

    The means are over a sample of each cluster, weighted by the cluster's size.
    """
    numbers, sizes = np.unique(explainer.clusters, return_counts=True)
    rng = generator(explainer.settings.seed, "explain", "patients")
    order = rng.permutation(len(explainer.clusters))
    limit = explainer.settings.preset.shap_patients_per_cluster
    groups = [np.sort(order[explainer.clusters[order] == number][:limit]) for number in numbers]
    results = work.map("explaining scores", _explain_scores, explainer, groups)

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
    agreement = float(np.median(np.concatenate([result.agreement for result in results])))
    summary = _summary(len(explainer.background), sum(map(len, groups)), agreement)
    return Findings.merge([Findings(tables, {"explanation": summary}), *within])


def _explain_scores(explainer: Explainer, rows: np.ndarray, device: str) -> _MeanShap:
    """Average some patients' SHAP values, and try their margins against another background."""
    parts = []
    for part in explainer.parts:
        scores, features, values, _ = explainer.of_scores(part, rows, device)
        parts.append((scores, features, values.mean(axis=1), np.abs(values).mean(axis=1)))
    backgrounds = explainer.background, explainer.draw_background(without=explainer.background)
    first, second = (
        directions(explainer.of_margin(rows, background, device).values.T)
        for background in backgrounds
    )
    scores, features, signed, absolute = map(np.concatenate, zip(*parts, strict=True))
    return _MeanShap(scores, features, signed, absolute, (first * second).sum(axis=1))


def _top_features(explainer: Explainer, pairs: pd.DataFrame) -> pd.DataFrame:
    pairs = pairs.iloc[np.lexsort((-pairs["mean_abs_shap"], pairs["score"]))]
    top = pairs.groupby("score").head(PER_SCORE).reset_index(drop=True)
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


def _summary(background: int, summarised: int, agreement: float) -> dict[str, object]:
    text = (
        f"Attributions are Deep SHAP values against a background of {background} patients, drawn "
        f"from the subtypes in proportion. Against {background} other patients, the typical "
        f"patient's attributions agree at a cosine of {agreement:.2f}. They describe the model and "
        "not a cause, and correlated features share their credit."
    )
    return {
        "background": background,
        "summarised": summarised,
        "agreement": agreement,
        "text": text,
    }


def subtype_scores(explainer: Explainer, activity: pd.DataFrame | None, work: Work) -> pd.DataFrame:
    """Rank scores by their part of the margin, and pathways by how well each assay separates."""
    tables, clusters = [], explainer.clusters
    means = pd.DataFrame(explainer.margins.contributions).groupby(clusters).mean().to_numpy()
    for part in explainer.parts:
        separation = np.abs(differences(clusters, explainer.profiles[:, part.scores]))
        tables.append(_top(explainer, part, JOINT, means[:, part.scores], separation))
        if isinstance(part.reader.network, _SumOverAssays) and len(part.reader.columns) > 1:
            tables += _by_assay(explainer, part, work)
    table = pd.concat(tables).sort_values("cluster", kind="stable", ignore_index=True)
    table = table.assign(activity=_signed(explainer, table, activity))
    names = ["cluster", "assay", "kind", "rank", "score", "contribution", "separation", "activity"]
    return table[names]


def _by_assay(explainer: Explainer, part: Part, work: Work) -> list[pd.DataFrame]:
    rows = batches(np.arange(len(explainer.clusters)))
    results = work.map("pathways by assay", _sums, (explainer, part), rows)
    counts, totals, squares, shares = np.sum([result.sums for result in results], axis=0)
    n, total = counts.sum(axis=0), totals.sum(axis=0)
    with np.errstate(invalid="ignore", divide="ignore"):
        spread = np.sqrt(squares.sum(axis=0) / n - (total / n) ** 2)
        separation = np.abs(totals / counts - (total - totals) / (n - counts)) / spread
    separation[(np.minimum(counts, n - counts) < 2) | ~(spread > _FLAT)] = 0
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
    filled, weights = np.nan_to_num(terms), explainer.margins.weights[rows, part.scores]
    addends = np.stack([~np.isnan(terms), filled, filled**2, filled * weights.T[..., None]])
    return _TermSums((explainer.membership(rows) @ addends).swapaxes(1, 2))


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


def _signed(explainer: Explainer, table: pd.DataFrame, activity: pd.DataFrame | None) -> np.ndarray:
    """Return each listed pathway's difference in its assay, or jointly in expression or protein."""
    if activity is None:
        return np.full(len(table), np.nan)
    scored = set(activity["assay"])
    best = next((name for name in activity_assays(explainer.cohort) if name in scored), JOINT)
    keys = [table["cluster"], table["assay"].replace(JOINT, best), table["score"]]
    known = activity.set_index(["cluster", "assay", "gene_set"])["difference"]
    return np.where(table["kind"] == "pathway", known.reindex(keys), np.nan)


def describe(inputs: Inputs, seed: int, work: Work) -> Findings:
    """Say how the clusters differ in their measurements, whatever model found them."""
    cohort, clustering = inputs.cohort, inputs.clustering
    clusters, own = clustering.labels, inputs.signatures.sets if inputs.signatures else {}
    structured = clustering.findings.summary.get("verdict") != "none"
    table, sets = differential(cohort, clusters), cohort.gene_sets | own
    parts = [
        Findings({"differential": table}),
        gsea(cohort, table, sets, seed, work),
        split_markers(cohort, clustering.clusters),
        gene_set_activity(cohort, clusters, own, seed),
    ]
    for name, assay in cohort.assays.items():
        if assay.traits.binary:
            parts.append(mutations(cohort, name, clusters, seed, structured=structured))
        elif assay.traits.segmented:
            parts.append(copy_number(cohort, name, clusters, seed))
    found = Findings.merge(parts)
    chosen = headlines(cohort, clusters, found.tables, sets, structured=structured)
    return replace(found, tables=found.tables | {"headlines": chosen})


def run(inputs: Inputs, settings: Settings, work: Work) -> Findings:
    """Return the leading attributions, and the differences between the clusters."""
    explainer, described = Explainer(inputs, settings), describe(inputs, settings.seed, work)
    top = subtype_scores(explainer, described.tables.get("activity"), work)
    margins = Findings({**margin_tables(explainer, work), "subtype_scores": top})
    scores = score_findings(explainer, top[top["assay"] == JOINT], work)
    return Findings.merge([margins, scores, described])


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
