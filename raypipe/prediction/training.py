"""The classify stage: fit the statistics of the subtypes, and try them on held-out patients.

The features that a later sample will have are unknown. So the classifier is cross-validated on
sets of features from all to a few, and a later set is rated as those that separate the classes
equally well.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from raypipe.clustering.partition import Clustering
from raypipe.config import Settings
from raypipe.data.cohort import Cohort, GivenClusters
from raypipe.embedding.interface import Embedding
from raypipe.execution.steps import Stage
from raypipe.execution.work import Work
from raypipe.notes import note
from raypipe.prediction.classifier import MIN_MARGIN, About, Classifier, Split, Subtypes
from raypipe.prediction.discriminant import (
    ClassStatistics,
    HeldOut,
    fit_statistics,
    summarise,
    trial,
)
from raypipe.prediction.platforms import Likeness, fit_limits, likeness
from raypipe.prediction.query import MIN_GROUP, FrozenAssay
from raypipe.stats.scaling import LIMIT, directions, group_moments, stratified_folds
from raypipe.stats.seeds import generator
from raypipe.storage.output import Version
from raypipe.storage.records import Findings, Stored

MAX_PATIENTS = 1000
"""A larger cohort is sampled, from its largest groups, so that the cost is fixed."""

_FOLDS, _FEATURE_SETS, _FEWEST_FEATURES = 5, 5, 8
_FOR_SUBGROUPS = slice(0, 3, 2)
"""The sets of features on which subgroups are tried. Between them, accuracy is understated."""

_BLOCK, _MOST_ASKED = 512, 2000


class Inputs(NamedTuple):
    """The artifacts of a fit."""

    cohort: Cohort
    embedding: Embedding
    clustering: Clustering
    partition: GivenClusters | None = None


def run(inputs: Inputs, settings: Settings, work: Work) -> Subtypes:
    """Return all that classifies a new sample."""
    table, assays = inputs.clustering.clusters, inputs.cohort.assays
    frozen = {name: FrozenAssay.of(one) for name, one in assays.items() if one.discovery.any()}
    columns = {n: np.flatnonzero(assays[n].discovery & (one.sd > 0)) for n, one in frozen.items()}
    groups = table.get("subgroup", table["cluster"]).to_numpy(str)
    staying = None
    if inputs.partition is None and inputs.clustering.resampled is not None:
        # A patient with a reason could not be placed, and says nothing of the next one.
        placed = table["reason"].isna() if "reason" in table else True
        staying = (table["confidence"] * placed).to_numpy(float)
    values = {name: assays[name].values for name in frozen}
    rng = generator(settings.seed, "classify")
    return train(frozen, columns, values, groups, inputs.embedding.profiles, staying, rng, work)


STAGE = Stage("classify", "classifier", run, Inputs, settings={"seed"}, tables={"template"})


class _Problem(NamedTuple):
    """What all folds share. `sets` marks features, shape ``(n_curves, n_sets, n_features)``."""

    z: np.ndarray
    assay: np.ndarray
    mean: np.ndarray
    scale: np.ndarray
    members: np.ndarray
    splits: list[Split]
    sets: np.ndarray

    @property
    def assays(self) -> list[np.ndarray]:
        return np.split(self.z, np.flatnonzero(np.diff(self.assay)) + 1, axis=1)

    def fit(self, patients: np.ndarray | bool) -> ClassStatistics:
        return fit_statistics(self.assays, self.mean, self.scale, self.members & patients)

    def within(self, split: Split) -> np.ndarray:
        """Mark the patients among whom `split` chooses."""
        return split.members.any(axis=0) @ self.members

    def sets_for(self, split: Split) -> np.ndarray:
        return (self.sets[:, _FOR_SUBGROUPS] if split.parent else self.sets).reshape(
            -1, len(self.assay)
        )


class _Fold(NamedTuple):
    """Of the held-out patients: each split's `trial` on each set, and each assay's `Likeness`."""

    trials: list[np.ndarray]
    likeness: np.ndarray


def _try_fold(problem: _Problem, held: np.ndarray, device: str) -> _Fold:
    fold, trials = problem.fit(~held), []
    for split in problem.splits:
        model, tested = fold.merged(split.members), problem.z[held & problem.within(split)]
        found = [trial(model.discriminant(seen), tested) for seen in problem.sets_for(split)]
        trials.append(np.array(found))
    judged = [
        likeness(fold.marginal(fold.assay == position), values[held])
        for position, values in enumerate(problem.assays)
    ]
    return _Fold(trials, np.array(judged))


def _fit_all(problem: _Problem) -> tuple[ClassStatistics, list[list[float]]]:
    """Return the statistics of all patients, and each split's separation on each set."""
    whole = problem.fit(True)
    few = whole.counts < MIN_GROUP
    whole, separations = (
        replace(whole, counts=whole.counts * ~few, centroids=whole.centroids * ~few),
        [],
    )
    for split in problem.splits:
        model, sets = whole.merged(split.members), problem.sets_for(split)
        separations.append([model.separation(model.discriminant(seen)) for seen in sets])
    return whole, separations


def train(
    frozen: Mapping[str, FrozenAssay],
    columns: Mapping[str, np.ndarray],
    values: Mapping[str, np.ndarray],
    groups: np.ndarray,
    profiles: np.ndarray,
    staying: np.ndarray | None,
    rng: np.random.Generator,
    work: Work,
) -> Subtypes:
    """Fit and cross-validate the classifier of `groups`, which are names such as 2 or 2.1.

    Parameters
    ----------
    columns
        The features of each assay that may be read.
    staying
        Each patient's chance of the same subtype in another run, if that was measured.
    """
    clusters = np.array([int(name.partition(".")[0]) for name in groups])
    numbers, sizes = np.unique(clusters, return_counts=True)
    columns = {name: at for name, at in columns.items() if len(at)}
    frozen = {name: frozen[name] for name in columns}
    staying = np.ones(len(groups)) if staying is None else staying
    groups = _pooled(groups, clusters)
    rows = _sampled(groups, staying > 0, rng)
    names, classes = np.unique(groups[rows], return_inverse=True)
    members = classes == np.arange(len(names))[:, None]

    mean = np.concatenate([frozen[name].mean[at] for name, at in columns.items()])
    # A feature that hardly varies here may do so a little elsewhere.
    sds = [frozen[name].sd[at] for name, at in columns.items()]
    scale = np.concatenate([np.sqrt(sd**2 + np.float32(0.1) * np.median(sd) ** 2) for sd in sds])
    z = np.hstack([values[name][np.ix_(rows, at)] for name, at in columns.items()])
    z = ((z - mean) / scale).clip(-LIMIT, LIMIT)
    assay = np.repeat(np.arange(len(sds)), [len(sd) for sd in sds])
    sets = np.reshape(list(_feature_sets(assay, rng)), (-1, _FEATURE_SETS, len(assay)))
    problem = _Problem(z, assay, mean, scale, members, list(_splits(names)), sets)
    held = [fold for fold in stratified_folds(classes, _FOLDS, rng) if fold.any()]
    pieces: list[Callable[[], Any]] = [
        lambda: work.map("folds", _try_fold, problem, held, stacked=False),
        lambda: _fit_all(problem),
        lambda: in_group_proportions(profiles, clusters, numbers),
    ]
    folds, (statistics, separations), in_group = work.together(pieces)

    splits, order = [], np.nonzero(held)[1]
    for position, split in enumerate(problem.splits):
        tested = order[problem.within(split)[order]]
        own = split.members.argmax(axis=0)[classes[tested]]
        sure = np.ones(len(tested)) if split.parent else staying[rows[tested]]
        trials = np.concatenate([fold.trials[position] for fold in folds], axis=1)
        points = [
            summarise(found, own, sure, separation)
            for found, separation in zip(trials, separations[position], strict=True)
        ]
        splits.append(split._replace(curves=np.reshape(points, (len(sets), -1, len(points[0])))))

    judged = np.concatenate([fold.likeness for fold in folds], axis=2)
    limits = {
        name: fit_limits(Likeness(*found))
        for name, found in zip(columns, judged, strict=True)
        if frozen[name].recipe.scale != "binary"
    }
    belongs = clusters == numbers[:, None]
    subtypes = Subtypes(
        frozen,
        columns,
        {name: found for name, found in limits.items() if found},
        statistics,
        splits,
        numbers,
        sizes,
        in_group,
        group_moments(profiles, belongs & (sizes >= MIN_GROUP)[:, None]).mean,
    )
    summary = {
        "n_samples": len(groups),
        "held_out_agreement": HeldOut(*splits[0].curves[-1, 0]).accuracy,
        "min_margin": MIN_MARGIN,
    }
    uncalled = [number for number in numbers if str(number) not in splits[0].children]
    warnings = [note("subtype_too_small_to_call", clusters=uncalled)] if uncalled else []
    findings = Findings(
        {"template": subtypes.template().reset_index(drop=True)}, {"classifier": summary}, warnings
    )
    return replace(subtypes, findings=findings)


def _pooled(groups: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """Move the patients of a tiny subgroup to the largest of their subtype."""
    names = pd.Series(groups)
    largest = names.groupby(clusters).transform(lambda own: own.mode()[0])
    return names.where(names.map(names.value_counts()) >= MIN_GROUP, largest).to_numpy(str)


def _sampled(groups: np.ndarray, placed: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the patients to learn from: those who were placed, in groups that are not tiny."""
    sizes = pd.Series(placed).groupby(groups).transform("sum").to_numpy()
    usable = placed & (sizes >= MIN_GROUP)
    rows = rng.permutation(np.flatnonzero(usable) if usable.any() else len(groups))
    turn = pd.Series(rows).groupby(groups[rows]).cumcount().to_numpy()
    return np.sort(rows[np.argsort(turn, kind="stable")[:MAX_PATIENTS]])


def _splits(names: np.ndarray) -> Iterator[Split]:
    """Yield the choice among the subtypes, and each choice among the subgroups of one parent."""
    paths = [tuple(map(int, name.split("."))) for name in names]
    for parent in sorted({path[:depth] for path in paths for depth in range(len(path))}):
        depth = len(parent) + 1
        children = sorted({p[:depth] for p in paths if p[: depth - 1] == parent and p != parent})
        if len(children) > 1 or not parent:
            members = np.array([[path[:depth] == child for path in paths] for child in children])
            named = [".".join(map(str, path)) for path in (parent, *children)]
            yield Split(named[0], named[1:], members, np.empty(0))


def _feature_sets(assay: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield ever fewer features of each assay alone and, if there are several, of all together."""
    assays = [assay == position for position in np.unique(assay)]
    for among in assays + [np.ones(len(assay), bool)] * (len(assays) > 1):
        order = rng.permutation(np.flatnonzero(among))
        for count in np.geomspace(len(order), min(len(order), _FEWEST_FEATURES), _FEATURE_SETS):
            yield np.isin(np.arange(len(assay)), order[: round(count)])


def in_group_proportions(points: np.ndarray, groups: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Return the share of each group in `numbers` whose nearest neighbour by cosine is in it too.

    In a large cohort an even spread of the samples is asked, and all can be their neighbours.
    An empty group gets NaN.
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


def classifier_of(
    version: Version, settings: Settings, summary: Stored, survival: pd.DataFrame | None
) -> Classifier:
    """Return a run's classifier. That of an earlier format is trained now, on the stored cohort."""
    fitted = version.artifact("embedding").load(Embedding)
    stored = (
        version.artifact("classifier").read() if "classifier" in version.record["artifacts"] else {}
    )
    if "splits" in stored:
        subtypes = Subtypes.from_parts(stored)
    else:
        cohort = version.artifact("cohort").load(Cohort)
        clustering = version.artifact("clustering").load(Clustering)
        subtypes = run(Inputs(cohort, fitted, clustering), settings, Work())
    said = {key: summary.get(key) for key in ("verdict", "verdict_text", "method")}
    about = About(**said, names=summary.get("names", {}), risks=_risks(survival))
    return Classifier.of(subtypes, fitted, settings.methods, about)


def relative_risks(survival: pd.DataFrame) -> pd.Series:
    """Return each row's events over those expected of it, drawn towards 1."""
    return (survival["events"] + 0.5) / (survival["expected_events"] + 0.5)


def _risks(table: pd.DataFrame | None) -> dict[str, dict[str, float]]:
    if table is None:
        return {}
    ratios = relative_risks(table).round(3).set_axis(table["cluster"].astype(str))
    return {
        str(name): part.to_dict() for name, part in ratios.groupby(table["endpoint"].to_numpy())
    }
