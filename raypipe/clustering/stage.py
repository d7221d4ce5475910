"""The cluster stage: partition the samples for each k, weigh the evidence and choose."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from raypipe.clustering import partition as continuity
from raypipe.clustering.consensus import cosine_silhouettes, descriptive_features, split_signs
from raypipe.clustering.partition import Clustering
from raypipe.clustering.search import Search, search
from raypipe.clustering.verdict import Candidate, min_group, stability
from raypipe.config import ClusterSettings, Settings
from raypipe.data.cohort import Cohort, GivenClusters
from raypipe.embedding import stage as embed
from raypipe.embedding.interface import Embedding
from raypipe.embedding.stage import embedding
from raypipe.errors import FitError, InputError
from raypipe.execution.steps import Stage
from raypipe.execution.work import Work
from raypipe.stats.seeds import derive_seed
from raypipe.storage.records import Findings

_SAME, _MORE_STABLE = 0.9, 0.05
SETTINGS = {"k", "k_max", "beta", "runs", "permutations", "clusterer"}


class Inputs(NamedTuple):
    """The `cohort` gives the PCA baseline. An earlier clustering's k and numbers are kept."""

    embedding: Embedding
    cohort: Cohort | None = None
    partition: GivenClusters | None = None
    earlier_clustering: Clustering | None = None


def summary_of(
    found: Search,
    k: int,
    rule: str,
    table: pd.DataFrame,
    clusters: np.ndarray,
    settings: ClusterSettings,
) -> dict[str, Any]:
    """Return the verdict on `k`, which `rule` chose, with its row of the candidates' `table`."""
    chosen, choice = found.candidates[k], found.choice
    row = table[table["k"] == k].drop(columns=["k", "chosen", "supported"]).dropna(axis=1)
    figures = row.to_dict("records")[0]
    evidence = {name: figures.get(name) for name in (*chosen.gaps._fields, "gap_needed")}
    summary = {
        "k": k,
        "verdict": found.verdict,
        "exploratory": not chosen.parted,
        "verdict_text": verdict_text(found.verdict, chosen, choice.supported),
        "k_rule": rule,
        "runner_up": next((other for other in choice.ranking if other != k), None),
        "supported_k": choice.supported,
        "evidence": {
            **evidence,
            "stability": chosen.stability,
            "p_value": found.p_value,
            "view": found.space.view,
            "n_set_apart": int(found.space.apart.sum()),
        },
        "cluster_sizes": np.unique(clusters, return_counts=True)[1].tolist(),
        "clustering": figures,
    }
    if settings.preset.published_clustering and settings.k == "auto" and "null_bound" in table:
        theirs, ours = found.paper_k, choice.ranking[0]
        summary |= {"paper_k": theirs, "recommended_k": ours}
        summary["verdict_text"] += f" The paper's rule chooses {theirs or 'no k'}, and ours {ours}."
    return summary


def warnings_of(found: Search, k: int, settings: ClusterSettings) -> list[str]:
    """Return what limits the partition for `k`."""
    warnings, least = list(found.partitions[k].warnings), min_group(len(found.among))
    if settings.k == "auto" and not found.candidates[k].large:
        warnings.append(f"A cluster has fewer than {least} samples.")
    if count := int((~found.among).sum()):
        warnings.append(
            f"{count} sample(s) lie far from the rest and had no say in the clusters. Each is "
            "given the nearest, with a confidence of 0; set_apart.tsv lists them."
        )
    return warnings


def verdict_text(verdict: str | None, chosen: Candidate, supported: list[int]) -> str:
    """Say what the verdict means for the reported partition."""
    k = chosen.k
    regions = "regions" if chosen.stable else "regions, not all of them stable,"
    if verdict == "distinct" and chosen.parted:
        text = (
            f"The cohort holds {k} distinct subtypes: few patients lie between them, and they come "
            "back when patients are resampled."
        )
    elif verdict == "distinct":
        text = f"The cohort holds distinct subtypes, but these {k} groups are not they."
    elif verdict == "continuum":
        text = (
            f"The cohort is a continuum. Its {k} groups are useful {regions} without gaps between "
            "them, and are exploratory."
        )
    elif verdict == "none":
        text = (
            "There is no sign of subtypes: one Gaussian cloud would divide as well. "
            f"The {k} groups are only the best cut, and are exploratory."
        )
    else:
        text = f"No gaps part the {k} groups, so they are exploratory. The null was skipped."
    if others := [str(other) for other in supported if other != k]:
        quality = "Gaps also support" if verdict == "distinct" else "Also stable:"
        text += f" {quality} k = {', '.join(others)}."
    return text


def against_baseline(
    labels: np.ndarray,
    resampled: np.ndarray,
    baseline: np.ndarray,
    baseline_resampled: np.ndarray,
    verdict: str | None,
) -> Mapping[str, Any]:
    """Set a partition beside the PCA baseline's, on the same resamples of patients."""
    from sklearn.metrics import adjusted_rand_score

    ari = float(adjusted_rand_score(labels, baseline))
    own = float(stability(labels, resampled).jaccard.mean())
    theirs = float(stability(baseline, baseline_resampled).jaccard.mean())
    adds = verdict != "none" and ari < _SAME and own > theirs + _MORE_STABLE
    figures = f"ARI {ari:.2f}; mean stability {own:.2f} against {theirs:.2f}"
    if adds:
        text = f"The networks give more stable clusters than PCA alone ({figures})."
    elif verdict == "none":
        text = f"With no sign of subtypes, neither the networks nor PCA do better ({figures})."
    else:
        how = "the same groups" if ari >= _SAME else "groups that are about as stable or more"
        text = f"The networks add nothing to the clusters: PCA alone finds {how} ({figures})."
    return {
        "ari": ari,
        "stability": own,
        "baseline_stability": theirs,
        "networks_add": adds,
        "text": text,
    }


def cluster_markers(found: Search, k: int, names: pd.Index, clusters: np.ndarray) -> pd.DataFrame:
    """Return the `top_features` of the partition for `k`, under the numbers in `clusters`."""
    labels, basis = found.partitions[k].labels, found.partitions[k].basis
    members = labels[:, None] == np.arange(k)
    if basis is None:
        basis = split_signs(found.space.profiles[found.among]) @ (members / members.sum(axis=0))
    markers = top_features(basis, list(names))
    markers["cluster"] = clusters[found.among][members.argmax(axis=0)][markers["cluster"]]
    return markers.sort_values("cluster", kind="stable", ignore_index=True)


def top_features(basis: np.ndarray, names: Sequence[str]) -> pd.DataFrame:
    """Rank the rows of `basis`, which has a column per cluster, from 0.

    It has a row for each of `names`, or their positive parts and then their negative.
    """
    ranked = descriptive_features(basis)
    rows, lengths = np.concatenate(ranked), list(map(len, ranked))
    clusters = np.repeat(np.arange(len(ranked)), lengths)
    return pd.DataFrame(
        {
            "cluster": clusters,
            "rank": np.concatenate([np.arange(1, length + 1) for length in lengths]),
            "feature": np.asarray(names, object)[rows % len(names)],
            "side": np.where(rows < len(names), "high", "low"),
            "weight": basis[rows, clusters].astype(float),
        }
    )


def rerun_agreement(
    earlier: embed.Inputs,
    baseline: np.ndarray,
    labels: np.ndarray,
    view: str,
    settings: Settings,
    work: Work,
) -> list[float]:
    """Return the ARI of `labels` with each rerun, which keeps k, the view and searched settings."""
    from sklearn.metrics import adjusted_rand_score

    found, k = [], int(labels.max() + 1)
    for i in range(1, settings.preset.reruns + 1):
        seed, place = derive_seed(settings.seed, "rerun", i), work.under(f"rerun {i}")
        own = settings.model_copy(update={"seed": seed, "k": k, "permutations": 0})
        again = embed.run(earlier, own, place)
        brief = own.model_copy(update={"protocol": "quick", "runs": own.runs or 200})
        with suppress(FitError):  # A rerun that finds fewer clusters has nothing to compare.
            theirs = search(again, baseline, [k], brief, place, view=view).partitions[k].labels
            found.append(float(adjusted_rand_score(labels, theirs)))
    return found


MIN_SAMPLES = 6


def candidate_ks(n_samples: int, settings: ClusterSettings, *, source: str = "") -> list[int]:
    """Return the numbers of clusters to try, or raise `InputError` if there are too few samples."""
    if n_samples < MIN_SAMPLES:
        raise InputError(
            f"{source} has {n_samples} sample(s), and clustering needs at least {MIN_SAMPLES}."
        )
    most = n_samples // 2
    if settings.k == "auto":
        return list(range(2, min(settings.k_max, most) + 1))
    if settings.k > most:
        raise InputError(
            f"k = {settings.k} is too large for the {n_samples} samples of {source}: clusters "
            f"would average under two samples. Set k to {most} or less, or to auto."
        )
    return [settings.k]


def run_on_table(inputs: Inputs, settings: Settings, work: Work) -> Clustering:
    """Cluster a table of any values by sparse NMF, as they are."""
    return run(inputs, settings.model_copy(update={"clusterer": "snmf"}), work, as_given=True)


def run(inputs: Inputs, settings: Settings, work: Work, *, as_given: bool = False) -> Clustering:
    """Return the clusters, numbered by size, with the verdict and the evidence on every k."""
    scores = inputs.embedding.scores
    samples, earlier = scores[["sample"]], inputs.earlier_clustering
    own = inputs.partition.clusters if inputs.partition else None
    ks = candidate_ks(len(scores), settings) if own is None else [len(np.unique(own))]
    baseline = _baseline(inputs, settings, work)
    found = search(inputs.embedding, baseline, ks, settings, work, own=own, as_given=as_given)
    k, rule = _choose(found, settings, earlier) if own is None else (ks[0], "your own clusters")

    labels, confidence, resampled = found.for_everyone(k)
    clusters = _by_size(labels) if own is None else own
    if earlier is not None and own is None:
        clusters = continuity.carry_numbers(
            scores["sample"], labels, earlier.by_sample, earlier.last_number
        )
    silhouettes = cosine_silhouettes(found.space.coordinates, labels)
    reason = f"an outlier, or one of a remote group of fewer than {min_group(len(samples))}"
    tables = {
        "candidates": found.table().assign(chosen=lambda table: table["k"] == k),
        "silhouettes": samples.assign(cluster=clusters, silhouette=silhouettes),
        "set_apart": samples[found.space.apart].assign(reason=reason).reset_index(drop=True),
        "top_features": cluster_markers(found, k, scores.columns[1:], clusters),
    }
    summary = summary_of(found, k, rule, tables["candidates"], clusters, settings)
    # Networks that have seen an outcome are stable for that reason, and cannot be refitted here.
    if baseline is not None and own is None and not settings.reads_outcomes:
        if other := found.by_baseline(k, settings, work):
            ours = found.partitions[k].labels, found.resampled[k]
            summary["baseline"] = against_baseline(*ours, *other, found.verdict)
            tables["baseline_clusters"] = samples[found.among].assign(cluster=_by_size(other[0]))
        if earlier is None and inputs.cohort and inputs.embedding.model:
            again = embed.Inputs(inputs.cohort, earlier=inputs.embedding)
            summary["evidence"]["rerun_ari"] = rerun_agreement(
                again, baseline, labels, found.space.view, settings, work
            )
    partitions = [clusters if j == k else _by_size(found.for_everyone(j)[0]) for j in found.ks]
    return Clustering(
        samples.assign(cluster=clusters, confidence=confidence),
        found.space.assigner(clusters[found.among], found.among),
        found.ks,
        np.array(partitions),
        resampled,
        earlier.highest_number if earlier else 0,
        Findings(tables, summary, warnings_of(found, k, settings)),
    )


STAGE = Stage(
    "cluster",
    "clustering",
    run,
    Inputs,
    settings=SETTINGS | embed.STAGE.settings,
    tables={"candidates", "silhouettes", "set_apart", "top_features", "baseline_clusters"},
)
TABLE_STAGE = replace(STAGE, run=run_on_table)


def _baseline(inputs: Inputs, settings: Settings, work: Work) -> np.ndarray | None:
    """Return the PCA baseline's scores, unless the profiles are linear themselves."""
    if (cohort := inputs.cohort) is None or settings.methods == ["pca"]:
        return None
    pca = embedding("pca")
    return pca.transform(pca.fit(cohort, settings, work).model, cohort.values).profiles


def _choose(
    found: Search, settings: ClusterSettings, earlier: Clustering | None
) -> tuple[int, str]:
    """Return k and the rule that chose it."""
    choice = found.choice
    if settings.k != "auto":
        return settings.k, "given"
    if found.paper_k is not None:
        return found.paper_k, "smallest k above the permutation bound"
    before = earlier.by_sample.nunique() if earlier else 0
    if before != choice.ranking[0] and before in (choice.supported or found.ks):
        return before, "as before the refresh"
    if choice.distinct:
        return choice.ranking[0], "finest partition with gaps"
    return choice.ranking[0], "finest stable partition" if choice.supported else "most stable"


def _by_size(labels: np.ndarray) -> np.ndarray:
    """Number the clusters from 1, by falling size, then by their first sample."""
    _, first, sizes = np.unique(labels, return_index=True, return_counts=True)
    return (np.lexsort((first, -sizes)).argsort() + 1)[labels]
