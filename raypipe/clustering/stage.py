"""The cluster stage: partition the samples for each k, weigh the evidence, choose, and divide."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from raypipe.clustering import findings, subgroups
from raypipe.clustering.consensus import agreement, stability
from raypipe.clustering.gaps import MOST_GROUPS
from raypipe.clustering.members import (
    Member,
    Runs,
    clusterer_name,
    clusterer_of,
    consensus_of,
    damped,
    graph_member,
    resample,
    softened,
)
from raypipe.clustering.partition import Clustering, by_size, carry_numbers, fit_assigner
from raypipe.clustering.space import (
    Block,
    Source,
    Space,
    assay_sources,
    leading_scores,
    linear_pathways,
)
from raypipe.clustering.verdict import Scope, Search, Technical, min_group
from raypipe.config import ClusterSettings, Settings
from raypipe.data.cohort import Cohort, GivenClusters
from raypipe.embedding import stage as embed
from raypipe.embedding.interface import Embedding
from raypipe.errors import FitError, InputError
from raypipe.execution.steps import Stage
from raypipe.execution.work import Work
from raypipe.notes import as_json, note
from raypipe.stats.seeds import derive_seed
from raypipe.storage.records import Findings

MIN_SAMPLES = 6
SETTINGS = {"k", "k_max", "beta", "runs", "permutations", "clusterer", "consensus"}
_SAME, _MORE_STABLE = 0.9, 0.05


class Inputs(NamedTuple):
    """Without a `cohort`, the scores stand for the measurements.

    An `earlier_clustering` passes on its k, if that is still supported, and its numbers.
    `numbered_as` passes on its numbers alone.
    """

    embedding: Embedding
    cohort: Cohort | None = None
    partition: GivenClusters | None = None
    earlier_clustering: Clustering | None = None
    numbered_as: Clustering | None = None
    technical: Technical | None = None


def candidate_ks(n_samples: int, settings: ClusterSettings, *, source: str = "") -> list[int]:
    """Return the numbers of clusters to try, or raise `InputError` if there are too few samples."""
    if n_samples < MIN_SAMPLES:
        raise InputError(
            f"{source} has {n_samples} sample(s), and clustering needs at least {MIN_SAMPLES}."
        )
    most, given = n_samples // 2, 0 if settings.k == "auto" else settings.k
    if given > most:
        raise InputError(
            f"k = {settings.k} is too large for the {n_samples} samples of {source}: clusters "
            f"would average under two samples. Set k to {most} or less, or to auto."
        )
    if given and settings.preset.published_clustering:
        return [given]  # The paper's permutations make every further k costly.
    return list(range(2, min(max(settings.k_max, given), most) + 1))


class _Discovery(NamedTuple):
    """A search of the whole cohort.

    Attributes
    ----------
    sources, weights
        Those in which gaps were sought, and the factor on each of the embedding's profiles.
    rescaled
        Whether the members damped their leading axes.
    """

    found: Search
    members: list[Member]
    runs: Runs
    sources: list[Source]
    weights: np.ndarray
    rescaled: bool = False


def _columns(embedding: Embedding, settings: Settings) -> dict[str, np.ndarray]:
    """Return the positions of each method's scores."""
    widths = embedding.widths or {settings.methods[0]: embedding.profiles.shape[1]}
    parts = np.split(np.arange(sum(widths.values())), np.cumsum(list(widths.values()))[:-1])
    return dict(zip(widths, parts, strict=True))


def _measure(inputs: Inputs, settings: Settings) -> tuple[list[Source], Space, np.ndarray]:
    """Reduce the assays and the pathways, and weigh each pathway by its reliability.

    PathME alone is judged by its pathways alone.
    """
    embedding, cohort = inputs.embedding, inputs.cohort
    everyone, weights = np.arange(len(embedding.profiles)), np.ones(embedding.profiles.shape[1])
    sources = assay_sources(cohort) if cohort else [Source("scores", embedding.profiles)]
    if not (blocks := [block for source in sources if (block := Block.fit(source, everyone))]):
        raise FitError("All samples have the same values, so there is nothing to cluster.")
    for method, columns in _columns(embedding, settings).items():
        if cohort and embed.METHODS[method].NEEDS_PATHWAYS:
            names = list(embedding.scores.columns[1:][columns])
            linear, reliability = linear_pathways(cohort, names, embedding.profiles[:, columns])
            weights[columns] = np.sqrt(reliability)
            linear[~Space(blocks, blocks, everyone < 0).informed] = np.nan
            if block := Block.fit(
                source := Source("pathways", linear * weights[columns]), everyone
            ):
                if settings.methods == [method] and not settings.in_consensus:
                    return [source], Space.of([block], blocks), weights
                return [*sources, source], Space.of([*blocks, block], blocks), weights
    return sources, Space.of(blocks), weights


def _pca_member(cohort: Cohort, rows: np.ndarray, k_max: int, settings: Settings) -> Member:
    pca = embed.METHODS["pca"]
    profiles = pca.transform(pca.fit(cohort, settings, Work()).model, cohort.values).profiles
    return Member("pca", softened(profiles[rows], k_max), settings.clusterer or "kmeans")


def _discover(inputs: Inputs, settings: Settings, work: Work, table: bool) -> _Discovery:
    """Return the levels of the members' consensus, of one member, or of the user's clusters."""
    profiles, published = inputs.embedding.profiles, settings.preset.published_clustering
    n, strata = len(profiles), dict(inputs.technical.strata if inputs.technical else {})
    strata.pop(settings.supervise or "", None)
    sources, space, weights = _measure(inputs, settings)
    # Outcomes or a protein network tell an embedding what the measurements alone would not.
    as_given = bool(table or published or settings.supervise or settings.needs_network)
    most = MOST_GROUPS if settings.k_max == ClusterSettings().k_max else settings.k_max
    most = 0 if as_given or inputs.partition or clusterer_name(settings) == "snmf" else most
    weights = np.ones_like(weights) if as_given else weights
    points = leading_scores(profiles * weights)
    found = Search.start(space, points, Scope(min_group(n), strata), most, settings, work)
    if inputs.partition:
        found = found.with_given(np.unique(inputs.partition.clusters, return_inverse=True)[1])
        return _Discovery(found, [], Runs(np.arange(n), {}), sources, weights)

    rows, members = np.arange(n) if published else found.space.clustered, []
    ks, groups = candidate_ks(n, settings), found.test.groups
    ks += range(ks[-1] + 1, groups.labels.max() + 2 if groups else 0)
    ks = [k for k in ks if k <= max(2, len(rows) - 1)] or [2]
    for method, columns in _columns(inputs.embedding, settings).items():
        own, clusterer = profiles[np.ix_(rows, columns)], clusterer_of(method, settings)
        if not as_given:
            own = own * weights[columns]
            own = damped(own) if clusterer == "snmf" else softened(own, ks[-1])
        members.append(Member(method, own, clusterer))
    if settings.in_consensus and inputs.cohort and not as_given:
        members += (
            []
            if "pca" in settings.methods
            else [_pca_member(inputs.cohort, rows, ks[-1], settings)]
        )
        members.append(graph_member(found.space, settings.clusterer or "kmeans"))

    runs = resample(members, rows, ks, settings.preset.resamples, settings.seed, work)
    if members[1:]:
        found = found.with_partitions(rows, *consensus_of(runs, ks, work))
    else:
        partitions = members[0].partition(ks, settings, work)
        found = found.with_partitions(rows, partitions, runs.labels[members[0].name])
    if not found.levels or settings.k not in ("auto", *found.levels):
        raise FitError(
            f"The data do not hold {2 if settings.k == 'auto' else settings.k} clusters: every fit "
            "ended with fewer. Try a smaller k or beta."
        )
    return _Discovery(found, members, runs, sources, weights, not as_given)


def _choose(found: Search, inputs: Inputs, settings: Settings) -> tuple[int, str]:
    """Return k and the rule that chose it."""
    best = found.ranking[0]
    if inputs.partition:
        return best, "your own clusters"
    if settings.k != "auto":
        return settings.k, "given"
    if found.paper_k is not None:
        return found.paper_k, "smallest k above the permutation bound"
    before = inputs.earlier_clustering.by_sample.nunique() if inputs.earlier_clustering else 0
    if before != best and before in (found.supported or found.levels):
        return before, "as before the refresh"
    return best, "clearest gaps" if found.levels[best].firm else "highest silhouette"


def _flat(discovery: _Discovery, inputs: Inputs, k: int) -> Clustering:
    """Return the level `k` under its numbers, with the rule that assigns a sample to it."""
    found, embedding = discovery.found, inputs.embedding
    level, samples = found.levels[k], embedding.scores[["sample"]]
    clusters, before = by_size(level.labels), inputs.earlier_clustering or inputs.numbered_as
    if inputs.partition:
        clusters = inputs.partition.clusters
    elif before:
        clusters = carry_numbers(samples["sample"], clusters, before.by_sample, before.last_number)
    resampled = np.full((len(level.resampled), len(clusters)), -1, np.int16)
    resampled[:, level.rows] = level.resampled
    reasons = findings.reasons(found, k).array
    return Clustering(
        samples.assign(cluster=clusters, confidence=level.confidence, reason=reasons),
        fit_assigner(embedding.profiles[level.rows], discovery.weights, clusters[level.rows]),
        list(found.levels),
        np.array([clusters if j == k else by_size(one.labels) for j, one in found.levels.items()]),
        resampled,
        before.highest_number if before else 0,
    )


def run_flat(inputs: Inputs, settings: Settings, work: Work, *, table: bool = False) -> Clustering:
    """Return the clusters and their assigner alone, for analyses that repeat the clustering."""
    discovery = _discover(inputs, settings, work, table)
    return _flat(discovery, inputs, _choose(discovery.found, inputs, settings)[0])


def run(inputs: Inputs, settings: Settings, work: Work, *, table: bool = False) -> Clustering:
    """Return the clusters, numbered by size, with their subgroups and the evidence on every k."""
    discovery = _discover(inputs, settings, work, table)
    found = discovery.found.with_gaussian_null(settings, work)
    discovery, (k, rule) = discovery._replace(found=found), _choose(found, inputs, settings)
    flat, verdict = _flat(discovery, inputs, k), found.verdict(k)
    whole = subgroups.Whole(discovery.sources, found.scope, settings)
    stable, distinct = found.levels[k].stability_of(flat.labels), verdict == "distinct"
    paths, tree = subgroups.grow(whole, flat.labels, stable, distinct, work)
    flat.clusters.insert(3, "subgroup", paths)

    notes, tables = list(findings.verdict_notes(found, k)), {"subgroups": tree}
    confounders = found.confounders(k) if verdict == "confounded" else []
    if confounders and (adjusted := subgroups.without(whole, confounders[0], work)).max() > 1:
        tables["adjusted_clusters"] = flat.clusters[["sample"]].assign(cluster=adjusted)
        notes.append(note("verdict_adjusted", k=adjusted.max()))
    notes += findings.split_notes(tree)
    summary = {"k_rule": rule, "k_given": settings.k != "auto", "confounded_by": confounders}
    permuted = "null_bound" in found.levels[k].partition.statistics
    if settings.preset.published_clustering and settings.k == "auto" and permuted:
        theirs, ours = found.paper_k, found.ranking[0]
        summary |= {"paper_k": theirs, "recommended_k": ours}
        notes.append(note("papers_k" if theirs else "papers_no_k", theirs=theirs, ours=ours))
    summary |= {"verdict_text": " ".join(map(str, notes)), "verdict_notes": as_json(notes)}

    parts = [
        Findings(tables, summary),
        findings.evidence(found, discovery.runs, k, flat, inputs.embedding),
    ]
    if discovery.members:
        further = [partial(_members, discovery, flat, settings, work)]
        # Networks that have seen an outcome are stable for that reason, and cannot be refitted.
        if inputs.cohort and settings.methods != ["pca"] and not settings.reads_outcomes:
            further.append(partial(_baseline, discovery, flat, inputs.cohort, settings, work))
            if inputs.embedding.model and not inputs.earlier_clustering:
                further.append(
                    partial(_reruns, flat, inputs.embedding, inputs.cohort, settings, work)
                )
        parts += work.together(further)
    return replace(flat, findings=Findings.merge(parts))


def run_on_table(inputs: Inputs, settings: Settings, work: Work) -> Clustering:
    """Cluster a table of any values by sparse NMF, as they are."""
    embedding = replace(inputs.embedding, widths={"scores": inputs.embedding.profiles.shape[1]})
    by_nmf = settings.model_copy(update={"clusterer": "snmf", "consensus": False})
    return run(inputs._replace(embedding=embedding), by_nmf, work, table=True)


def _members(discovery: _Discovery, flat: Clustering, settings: Settings, work: Work) -> Findings:
    """Return each member's own answer at the reported k, under the clusters' numbers."""
    found, members, runs = discovery[:3]
    k, weights, table, about = flat.by_sample.nunique(), runs.weights, flat.clusters[["sample"]], {}
    for member in members:
        labels = flat.labels
        if members[1:]:
            if not (own := member.partition([k], settings, work)):
                continue
            labels = found.space.place(runs.rows, own[k].labels, found.points)[0]
        table = table.assign(
            **{member.name: carry_numbers(table["sample"], labels, flat.by_sample)}
        )
        figures = {"weight": weights[member.name], "ari": agreement(flat.labels, labels)}
        about[member.name] = {"clusterer": member.clusterer, **figures}
    return Findings(
        {"member_clusters": table}, {"members": about, "evidence": {"rescaled": discovery.rescaled}}
    )


def _baseline(
    discovery: _Discovery, flat: Clustering, cohort: Cohort, settings: Settings, work: Work
) -> Findings:
    """Set the clusters beside those of PCA alone, on the same resamples of patients."""
    found, members, (rows, _) = discovery[:3]
    k, work = flat.by_sample.nunique(), work.under("baseline")
    pca = next((m for m in members if m.name == "pca"), None) or _pca_member(
        cohort, rows, flat.ks[-1], settings
    )
    if not (alone := pca.partition([k], settings.model_copy(update={"runs": None}), work)):
        return Findings()
    again = resample([pca], rows, [k], settings.preset.resamples, settings.seed, work)
    ari, own = agreement(flat.labels[rows], alone[k].labels), found.levels[k].jaccard.mean()
    theirs = stability(alone[k].labels, again.labels["pca"][k]).jaccard.mean()
    adds = found.verdict(k) != "none" and ari < _SAME and own > theirs + _MORE_STABLE
    code = "networks_add" if adds else "networks_same" if ari >= _SAME else "networks_differ"
    text = note(code, ari=ari, own=own, theirs=theirs)
    summary = {"ari": ari, "stability": own, "baseline_stability": theirs, "networks_add": adds}
    table = pd.DataFrame(
        {"sample": flat.by_sample.index[rows], "cluster": by_size(alone[k].labels)}
    )
    return Findings({"baseline_clusters": table}, {"baseline": summary | {"text": str(text)}})


def _reruns(
    flat: Clustering, embedding: Embedding, cohort: Cohort, settings: Settings, work: Work
) -> Findings:
    """Train the networks again from other seeds, which resampling their scores leaves out."""

    def rerun(number: int) -> float | None:
        seed, place = derive_seed(settings.seed, "rerun", number), work.under(f"rerun {number}")
        own = settings.model_copy(update={"seed": seed, "k": flat.by_sample.nunique()})
        again = Inputs(embed.run(embed.Inputs(cohort, earlier=embedding), own, place), cohort)
        try:
            found = run_flat(again, own.model_copy(update={"protocol": "quick"}), place)
        except FitError:  # A rerun that finds fewer clusters has nothing to compare.
            return None
        return agreement(flat.labels, found.labels)

    found = work.together([partial(rerun, i + 1) for i in range(settings.preset.reruns)])
    return Findings(summary={"evidence": {"rerun_ari": [ari for ari in found if ari is not None]}})


STAGE = Stage(
    "cluster",
    "clustering",
    run,
    Inputs,
    settings=SETTINGS | embed.STAGE.settings,
    tables={"candidates", "levels", "subgroups", "member_clusters", "adjusted_clusters"}
    | {"silhouettes", "consensus_matrix", "set_apart", "top_features", "baseline_clusters"},
)
TABLE_STAGE = replace(STAGE, run=run_on_table)
