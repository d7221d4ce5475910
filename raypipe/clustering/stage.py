"""The cluster stage: partition the samples for each k, weigh the evidence, choose, and divide."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from raypipe.clustering import findings, subgroups
from raypipe.clustering.clusterers import Partition
from raypipe.clustering.consensus import agreement, stability
from raypipe.clustering.gaps import MOST_GROUPS
from raypipe.clustering.members import (
    Member,
    Resampled,
    Runs,
    clusterer_name,
    clusterer_of,
    consensus_of,
    damped,
    pca_points,
    resample,
    softened,
)
from raypipe.clustering.partition import Clustering, by_size, carry_numbers, fit_assigner
from raypipe.clustering.space import (
    MOST_CLUSTERED,
    Block,
    PathwayPart,
    Source,
    Space,
    assay_sources,
    graph_coordinates,
    leading_scores,
    linear_pathways,
    pathway_part,
)
from raypipe.clustering.verdict import Scope, Search, Technical, min_group, null_draws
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


class _Measured(NamedTuple):
    """The cohort's linear coordinates.

    Attributes
    ----------
    sources, space
        Those in which gaps are sought.
    weights, points
        The factor on each of the embedding's profiles, and their leading components then.
    """

    sources: list[Source]
    space: Space
    weights: np.ndarray
    points: np.ndarray


class _Proposal(NamedTuple):
    """The members, their `runs` on resamples at each of `ks`, and their joint answer at each."""

    members: list[Member]
    runs: Runs
    ks: Sequence[int]
    partitions: dict[int, Partition]
    resampled: dict[int, np.ndarray]


class _Discovery(NamedTuple):
    """A search of the whole cohort."""

    found: Search
    measured: _Measured
    proposal: _Proposal


class _Job(NamedTuple):
    """What to cluster, and how. A `table` is not an embedding of a cohort."""

    inputs: Inputs
    settings: Settings
    table: bool = False

    @property
    def as_given(self) -> bool:
        """Whether the scores are clustered as they are, by their own members alone."""
        # Outcomes or a protein network tell an embedding what the measurements alone would not.
        told = self.settings.supervise or self.settings.needs_network
        return bool(self.table or self.settings.preset.published_clustering or told)

    @property
    def most_groups(self) -> int:
        """How many groups the gap test's own search may offer."""
        if self.as_given or self.inputs.partition or clusterer_name(self.settings) == "snmf":
            return 0
        k_max = self.settings.k_max
        return MOST_GROUPS if k_max == ClusterSettings().k_max else k_max

    @property
    def learnt_from(self) -> Cohort | None:
        """The cohort, if there are networks to set against PCA and to train again."""
        # Networks that have seen an outcome are stable for that reason, and cannot be refitted.
        learnt = self.settings.methods != ["pca"] and not self.settings.reads_outcomes
        return self.inputs.cohort if learnt and not self.inputs.partition else None

    @property
    def columns(self) -> dict[str, np.ndarray]:
        """The positions of each method's scores."""
        embedding = self.inputs.embedding
        widths = embedding.widths or {self.settings.methods[0]: embedding.profiles.shape[1]}
        parts = np.split(np.arange(sum(widths.values())), np.cumsum(list(widths.values()))[:-1])
        return dict(zip(widths, parts, strict=True))


def _unsquashed(table: np.ndarray) -> np.ndarray:
    """Undo a tanh, if the values could come from one. Its two ends would look like two groups."""
    if -1 <= table.min() < 0 < table.max() <= 1:
        return np.arctanh(table.astype(float).clip(-1 + 1e-7, 1 - 1e-7))
    return table


def _measure(job: _Job, work: Work, known: Space | None = None) -> _Measured:
    """Reduce the assays and the pathways, and weigh each pathway by its reliability.

    PathME alone is judged by its pathways alone. A `known` space gives the assays and outliers.
    """
    (embedding, cohort), settings = job.inputs[:2], job.settings
    profiles = embedding.profiles
    if cohort:
        sources = assay_sources(cohort)
    else:
        sources = [Source("scores", _unsquashed(profiles) if job.table else profiles)]
    steps: list[Callable[..., Any]] = []
    if not known:
        steps += [partial(_block, at=at) for at in range(len(sources))]
    n_blocks, columns, alone = len(steps), np.empty(0, int), False
    for method, own in job.columns.items():
        if cohort and embed.METHODS[method].NEEDS_PATHWAYS:
            columns, alone = own, settings.methods == [method] and not settings.in_consensus
            pathways = [cohort.pathways.get(name, {}) for name in embedding.scores.columns[1:][own]]
            scores = profiles[:, own]
            for at, source in enumerate(sources):
                members = [pathway.get(source.name, np.empty(0, int)) for pathway in pathways]
                steps.append(partial(_pathway_part, at=at, members=members, profiles=scores))
    done = work.calls("components", steps, sources) if steps else []
    if not (assays := known.assays if known else [block for block in done[:n_blocks] if block]):
        raise FitError("All samples have the same values, so there is nothing to cluster.")
    weighed = np.empty(0, int) if job.as_given else columns
    found = work.call("outliers", _join, assays, done[n_blocks:], alone, profiles, weighed)
    space = replace(found.space, outliers=known.outliers) if known else found.space
    sources = found.sources if alone and found.sources else sources + found.sources
    return found._replace(sources=sources, space=space)


def _block(sources: Sequence[Source], at: int) -> Block | None:
    return Block.fit(sources[at], np.arange(len(sources[at].values)))


def _pathway_part(
    sources: Sequence[Source], at: int, members: Sequence[np.ndarray], profiles: np.ndarray
) -> PathwayPart:
    return pathway_part(sources[at], members, profiles)


def _join(
    assays: Sequence[Block],
    parts: Sequence[PathwayPart],
    alone: bool,
    profiles: np.ndarray,
    weighed: np.ndarray,
) -> _Measured:
    """Return the assays' space with any pathways, which are the only `sources` of the result."""
    everyone, weights = np.arange(len(profiles)), np.ones(profiles.shape[1])
    blocks, sources = assays, []
    if parts:
        linear, reliability = linear_pathways(parts)
        if len(weighed):
            weights[weighed] = np.sqrt(reliability)
        linear[~Space(assays, assays, everyone < 0).informed] = np.nan
        if block := Block.fit(
            source := Source("pathways", linear * np.sqrt(reliability)), everyone
        ):
            blocks, sources = [block] if alone else [*assays, block], [source]
    return _Measured(sources, Space.of(blocks, assays), weights, leading_scores(profiles * weights))


def _rows_and_ks(job: _Job, space: Space, n_groups: int = 0) -> tuple[np.ndarray, list[int]]:
    """Return the patients whom the members cluster, and each k, up to that of the gap search."""
    n = len(space.outliers)
    rows = np.arange(n) if job.settings.preset.published_clustering else space.clustered
    ks = candidate_ks(n, job.settings)
    ks += range(ks[-1] + 1, n_groups + 1)
    return rows, [k for k in ks if k <= max(2, len(rows) - 1)] or [2]


def _propose(
    job: _Job,
    measured: _Measured,
    rows: np.ndarray,
    ks: Sequence[int],
    work: Work,
    first: _Proposal | None = None,
) -> _Proposal:
    """Let the members cluster. Those that read no embedding are taken from any `first` proposal."""
    (embedding, cohort), settings = job.inputs[:2], job.settings
    count, usual = settings.preset.resamples, settings.clusterer or "kmeans"

    def of_scores(method: str) -> Member:
        columns, clusterer = job.columns[method], clusterer_of(method, settings)
        own = embedding.profiles[np.ix_(rows, columns)]
        if not job.as_given:
            shape = damped if clusterer == "snmf" else partial(softened, k_max=ks[-1])
            own = work.call(f"{method} points", shape, own * measured.weights[columns])
        return Member(method, own, clusterer)

    def heard(name: str) -> tuple[Member, dict[int, Resampled]]:
        if name in job.columns:
            member = of_scores(name)
        elif first:
            member = next(member for member in first.members if member.name == name)
            runs = first.runs.members[name]
            return member, {k: runs[k]._replace(labels=runs[k].labels[:count]) for k in ks}
        elif name == "pca" and cohort:
            member = Member(name, pca_points(cohort, rows, ks[-1], work), usual)
        else:
            points = work.call("graph points", graph_coordinates, measured.space.assays, rows)
            member = Member(name, points, usual)
        return member, resample(member, ks, count, settings.seed, work)

    linear = ["pca", "graph"] if settings.in_consensus and cohort and not job.as_given else []
    names = list(dict.fromkeys([*job.columns, *linear]))
    if not names[1:]:
        member = of_scores(names[0])
        pieces: list[Callable[[], Any]] = [
            partial(member.partition, ks, settings, work),
            partial(resample, member, ks, count, settings.seed, work),
        ]
        partitions, own = work.together(pieces)
        runs = Runs(rows, {member.name: own})
        return _Proposal([member], runs, ks, partitions, runs.labels(member.name))
    found = work.together([partial(heard, name) for name in names])
    runs = Runs(rows, {member.name: own for member, own in found})
    return _Proposal([member for member, _ in found], runs, ks, *consensus_of(runs, ks, work))


def _discover(job: _Job, work: Work, *, gaussian: bool) -> _Discovery:
    """Return the levels of the members' consensus, of one member, or of the user's clusters."""
    (inputs, settings, _), measured = job, _measure(job, work)
    n, strata = len(measured.points), dict(inputs.technical.strata if inputs.technical else {})
    strata.pop(settings.supervise or "", None)

    def test() -> Search:
        scope, draws = Scope(min_group(n), strata), null_draws(settings)
        found = Search.start(measured.space, measured.points, scope, job.most_groups, draws, work)
        return found.with_gaussian_null(settings, work) if gaussian else found

    if inputs.partition:
        found = test().with_given(np.unique(inputs.partition.clusters, return_inverse=True)[1])
        return _Discovery(found, measured, _Proposal([], Runs(np.arange(n), {}), [], {}, {}))

    # The test seldom sets patients apart or calls for more k, so the members do not wait for it.
    rows, ks = _rows_and_ks(job, measured.space)
    pieces: list[Callable[[], Any]] = [test, partial(_propose, job, measured, rows, ks, work)]
    found, proposal = work.together(pieces)
    groups = found.test.groups
    final = _rows_and_ks(job, found.space, int(groups.labels.max()) + 1 if groups else 0)
    if final[1] != ks or not np.array_equal(final[0], rows):
        proposal = _propose(job, measured, *final, work.under("second"))
    found = found.with_partitions(proposal.runs.rows, proposal.partitions, proposal.resampled, work)
    if not found.levels or settings.k not in ("auto", *found.levels):
        raise FitError(
            f"The data do not hold {2 if settings.k == 'auto' else settings.k} clusters: every fit "
            "ended with fewer. Try a smaller k or beta."
        )
    return _Discovery(found, measured, proposal)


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
    found, weights, embedding = discovery.found, discovery.measured.weights, inputs.embedding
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
        fit_assigner(embedding.profiles[level.rows], weights, clusters[level.rows]),
        list(found.levels),
        np.array([clusters if j == k else by_size(one.labels) for j, one in found.levels.items()]),
        resampled,
        before.highest_number if before else 0,
    )


def run_flat(inputs: Inputs, settings: Settings, work: Work, *, table: bool = False) -> Clustering:
    """Return the clusters and their assigner alone, for analyses that repeat the clustering."""
    discovery = _discover(_Job(inputs, settings, table), work, gaussian=False)
    return _flat(discovery, inputs, _choose(discovery.found, inputs, settings)[0])


def run(inputs: Inputs, settings: Settings, work: Work, *, table: bool = False) -> Clustering:
    """Return the clusters, numbered by size, with their subgroups and the evidence on every k."""
    job = _Job(inputs, settings, table)
    discovery = _discover(job, work, gaussian=True)
    found, measured, proposal = discovery
    k, rule = _choose(found, inputs, settings)
    flat, level, verdict = _flat(discovery, inputs, k), found.levels[k], found.verdict(k)
    whole = subgroups.Whole(measured.sources, found.scope, settings)
    confounders = level.confounders if verdict == "confounded" else []
    stable, scores = level.stability_of(flat.labels), replace(inputs.embedding, model={})
    pieces: list[Callable[[], Any]] = [
        partial(subgroups.grow, whole, flat.labels, stable, verdict == "distinct", work),
        lambda: subgroups.without(whole, confounders[0], work) if confounders else np.ones(1),
        lambda: work.call("evidence", findings.evidence, found, proposal.runs, k, flat, scores),
        lambda: _members(job, discovery, flat, work) if proposal.members else Findings(),
        partial(_reruns, job, discovery, flat, work),
    ]
    (paths, tree), adjusted, *parts = work.together(pieces)
    flat.clusters.insert(3, "subgroup", paths)

    notes, tables = list(findings.verdict_notes(found, k)), {"subgroups": tree}
    if adjusted.max() > 1:
        tables["adjusted_clusters"] = flat.clusters[["sample"]].assign(cluster=adjusted)
        notes.append(note("verdict_adjusted", k=adjusted.max()))
    notes += findings.split_notes(tree)
    summary = {"k_rule": rule, "k_given": settings.k != "auto", "confounded_by": confounders}
    permuted = "null_bound" in level.partition.statistics
    if settings.preset.published_clustering and settings.k == "auto" and permuted:
        theirs, ours = found.paper_k, found.ranking[0]
        summary |= {"paper_k": theirs, "recommended_k": ours}
        notes.append(note("papers_k" if theirs else "papers_no_k", theirs=theirs, ours=ours))
    summary |= {"verdict_text": " ".join(map(str, notes)), "verdict_notes": as_json(notes)}
    return replace(flat, findings=Findings.merge([Findings(tables, summary), *parts]))


def run_on_table(inputs: Inputs, settings: Settings, work: Work) -> Clustering:
    """Cluster a table of any values by sparse NMF, as they are."""
    embedding = replace(inputs.embedding, widths={"scores": inputs.embedding.profiles.shape[1]})
    by_nmf = settings.model_copy(update={"clusterer": "snmf", "consensus": False})
    return run(inputs._replace(embedding=embedding), by_nmf, work, table=True)


def _members(job: _Job, discovery: _Discovery, flat: Clustering, work: Work) -> Findings:
    """Return each member's own answer at the reported k, under the clusters' numbers."""
    found, (members, runs, *_) = discovery.found, discovery.proposal
    k, weights, about = flat.by_sample.nunique(), runs.weights, {}
    table = flat.clusters[["sample"]].copy()

    def answer(member: Member) -> np.ndarray | None:
        if not members[1:]:
            return flat.labels
        if not (own := member.partition([k], job.settings, work)):
            return None
        placing = found.space.place, runs.rows, own[k].labels, found.points
        return work.call(f"{member.name} placing", *placing)[0]

    def baseline() -> Findings:
        cohort = job.learnt_from
        return _baseline(discovery, flat, cohort, job.settings, work) if cohort else Findings()

    pieces: list[Callable[[], Any]] = [partial(answer, member) for member in members]
    pieces.append(baseline)
    *answers, compared = work.together(pieces)
    for member, labels in zip(members, answers, strict=True):
        if labels is not None:
            table[member.name] = carry_numbers(table["sample"], labels, flat.by_sample)
            figures = {"weight": weights[member.name], "ari": agreement(flat.labels, labels)}
            about[member.name] = {"clusterer": member.clusterer, **figures}
    summary = {"members": about, "evidence": {"rescaled": not job.as_given}}
    return Findings.merge([Findings({"member_clusters": table}, summary), compared])


def _baseline(
    discovery: _Discovery, flat: Clustering, cohort: Cohort, settings: Settings, work: Work
) -> Findings:
    """Set the clusters beside those of PCA alone, on the same resamples of patients."""
    found, (members, runs, *_) = discovery.found, discovery.proposal
    k, rows, work = flat.by_sample.nunique(), runs.rows, work.under("baseline")
    if pca := next((member for member in members if member.name == "pca"), None):
        again = runs.members["pca"]
    else:
        points = pca_points(cohort, rows, flat.ks[-1], work)
        pca, again = Member("pca", points, settings.clusterer or "kmeans"), {}
    if not (alone := pca.partition([k], settings.model_copy(update={"runs": None}), work)):
        return Findings()
    if k not in again:
        again = resample(pca, [k], settings.preset.resamples, settings.seed, work)
    ari, own = agreement(flat.labels[rows], alone[k].labels), found.levels[k].jaccard.mean()
    theirs = stability(alone[k].labels, again[k].labels).jaccard.mean()
    adds = found.verdict(k) != "none" and ari < _SAME and own > theirs + _MORE_STABLE
    code = "networks_add" if adds else "networks_same" if ari >= _SAME else "networks_differ"
    text = note(code, ari=ari, own=own, theirs=theirs)
    summary = {"ari": ari, "stability": own, "baseline_stability": theirs, "networks_add": adds}
    table = pd.DataFrame(
        {"sample": flat.by_sample.index[rows], "cluster": by_size(alone[k].labels)}
    )
    return Findings({"baseline_clusters": table}, {"baseline": summary | {"text": str(text)}})


def _reruns(job: _Job, first: _Discovery, flat: Clustering, work: Work) -> Findings:
    """Train the networks again from other seeds, which resampling their scores leaves out.

    In a large cohort they see only the patients who were clustered. What does not depend on the
    networks is kept, and the members do as much as under `quick`.
    """
    (inputs, settings, _), cohort = job, job.learnt_from
    if not cohort or not inputs.embedding.model or inputs.earlier_clustering:
        return Findings()
    space, rows, labels = first.found.space, first.proposal.runs.rows, flat.labels
    if len(labels) > MOST_CLUSTERED and settings.preset.reruns:
        cohort, space, labels = cohort.subset(rows), space.subset(rows), labels[rows]
        rows = np.arange(len(rows))
    again = embed.Inputs(cohort, earlier=inputs.embedding)

    def rerun(number: int) -> float | None:
        seed, place = derive_seed(settings.seed, "rerun", number), work.under(f"rerun {number}")
        embedding = embed.run(again, settings.model_copy(update={"seed": seed}), place)
        own = _Job(Inputs(embedding, cohort), settings.model_copy(update={"protocol": "quick"}))
        measured = _measure(own, place, space)
        pieces: list[Callable[[], Any]] = [
            partial(first.found.again, measured.space, measured.points, own.most_groups, place),
            partial(_propose, own, measured, rows, first.proposal.ks, place, first.proposal),
        ]
        found, proposal = place.together(pieces)
        found = found.with_partitions(rows, proposal.partitions, proposal.resampled, place)
        level = found.levels.get(flat.by_sample.nunique())
        return agreement(labels, level.labels) if level else None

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
