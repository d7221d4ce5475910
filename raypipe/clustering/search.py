"""The search over views and k: every partition with its evidence.

Both choices turn on thresholds. They are made on the PCA baseline and from fixed starts, so that
no seed can tip them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from raypipe.clustering import verdict
from raypipe.clustering import verdict as null
from raypipe.clustering.clusterers import CLUSTERERS, Partition
from raypipe.clustering.consensus import cosine_silhouettes
from raypipe.clustering.partition import Assigner, directions, fit_centroids
from raypipe.clustering.verdict import (
    MOST_DRAWN,
    Candidate,
    choose,
    cluster_gaps,
    draw_subsets,
    gap_needed,
    isolated,
    min_group,
    stability,
)
from raypipe.config import ClusterSettings, Settings
from raypipe.embedding.interface import Embedding
from raypipe.embedding.stage import METHODS
from raypipe.errors import FitError
from raypipe.execution.work import Result, Work
from raypipe.stats.pca import principal_components
from raypipe.stats.seeds import derive_seed, generator

VIEWS = (("angle", "distance"), ("softened", "first axis damped"))
"""The second pair is used only where the first shows no gaps and it does."""

MIN_DIMENSIONS = 10
_FAR_AWAY = 3
_RIDGES = np.logspace(-4, 0, 9)


@dataclass(frozen=True)
class Space:
    """An affine map of an embedding's profiles.

    Attributes
    ----------
    linear
        The coordinates as a linear function of the measurements gives them. No network has bent
        these, so none can have made a gap in them.
    baseline
        The PCA baseline's own coordinates, under the same view.
    apart
        The patients who had no say in the map: outliers and remote tiny groups.
    """

    profiles: np.ndarray
    centre: np.ndarray
    axes: np.ndarray
    offset: np.ndarray
    linear: np.ndarray
    baseline: np.ndarray
    apart: np.ndarray
    view: str = "angle"

    @classmethod
    def fit(
        cls, profiles: np.ndarray, baseline: np.ndarray | None, widths: Sequence[int] = ()
    ) -> Self:
        """Find the principal axes of the profiles or, given `widths`, of what they predict.

        Most pathways repeat the cohort's main axis, so among raw scores it drowns all others.
        Anchoring measures distance in the principal components that the scores predict instead.
        Each method, whose scores are so many columns wide, predicts them alone, and has equal say.
        """
        profiles = np.asarray(profiles, float)
        if baseline is None:
            centred = profiles - profiles.mean(axis=0)
            baseline = centred @ principal_components(centred, MIN_DIMENSIONS).axes
        apart = isolated(baseline, min_group(len(baseline)))
        centre, baseline = profiles[~apart].mean(axis=0), baseline - baseline[~apart].mean(axis=0)
        baseline = baseline @ principal_components(baseline[~apart], baseline.shape[1]).axes
        kept = profiles[~apart] - centre
        if widths:
            methods = np.split(kept, np.cumsum(widths)[:-1], axis=1)
            axes = np.vstack([_ridge(scores, baseline[~apart]) for scores in methods]) / len(widths)
            axes = axes @ principal_components(kept @ axes, axes.shape[1]).axes
        else:
            axes = principal_components(kept, baseline.shape[1]).axes
        linear = baseline @ np.linalg.lstsq(baseline[~apart], kept @ axes)[0]
        return cls(profiles, centre, axes, np.zeros(axes.shape[1]), linear, baseline, apart)

    @property
    def coordinates(self) -> np.ndarray:
        """Where each patient lies. Clusters are found among the directions of these."""
        return (self.profiles - self.centre) @ self.axes + self.offset

    def seen(self, view: str) -> Self:
        """Return the space under one of `VIEWS`."""
        coordinates = self.coordinates[~self.apart]
        axes, offset = _viewed(self.axes, coordinates, view)
        baseline, shift = _viewed(self.baseline, self.baseline[~self.apart], view)
        linear = self.linear * _weights(coordinates, view)
        return replace(
            self, axes=axes, offset=offset, linear=linear, baseline=baseline + shift, view=view
        )

    def as_scores(self) -> np.ndarray:
        """Return the coordinates, distances unchanged, turned to lie closest to the profiles."""
        coordinates = self.coordinates - self.offset
        left, _, right = np.linalg.svd(coordinates.T @ self.profiles, full_matrices=False)
        return coordinates @ left @ right

    def assigner(self, clusters: np.ndarray, among: np.ndarray) -> Assigner:
        """Return the rule that the `clusters` of the patients marked in `among` give."""
        centroids = fit_centroids(self.coordinates[among], clusters)
        return Assigner(self.centre, self.axes, centroids, np.unique(clusters), self.offset)


def _weights(coordinates: np.ndarray, view: str) -> np.ndarray:
    spread = coordinates.std(axis=0)
    if view == "softened":
        return np.sqrt(spread[0] / spread)
    if view == "first axis damped":
        return np.minimum(spread, spread[:2].min()) / spread
    return np.ones_like(spread)


def _viewed(
    columns: np.ndarray, coordinates: np.ndarray, view: str
) -> tuple[np.ndarray, np.ndarray]:
    """Weigh the columns, and add one along which the cohort can be moved away from the origin."""
    height = _FAR_AWAY * np.sqrt(coordinates.var(axis=0).sum()) * (view == "distance")
    weighted = np.pad(columns * _weights(coordinates, view), ((0, 0), (0, 1)))
    return weighted, np.append(np.zeros(columns.shape[1]), height)


def _ridge(scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Regress with the penalty that best predicts a left-out patient, and undo its shrinkage.

    A target that the scores hardly predict is stretched no more than twofold.
    """
    from sklearn.linear_model import RidgeCV

    penalties = _RIDGES * np.square(scores).sum() / min(scores.shape) * 10
    slopes = np.atleast_2d(RidgeCV(penalties).fit(scores, targets).coef_).T
    return slopes / ((scores @ slopes).std(axis=0) / targets.std(axis=0)).clip(min=0.5)


_PER_TASK = 50


class _Resamples(NamedTuple):
    clusterer: str
    profiles: np.ndarray
    subsets: np.ndarray
    seed: int


def candidate(space: Space, k: int, labels: np.ndarray, stability: float = 1.0) -> Candidate:
    """Measure the partition, given for the patients who are not set apart, in linear space."""
    points = space.linear[~space.apart]
    gaps, needed = cluster_gaps(points, labels), gap_needed(k, *points.shape)
    smallest = int(np.bincount(labels, minlength=k).min())
    return Candidate(k, gaps, needed, smallest, min_group(len(space.apart)), stability)


def resampled(
    name: str,
    profiles: np.ndarray,
    ks: Sequence[int],
    settings: ClusterSettings,
    work: Work,
) -> dict[int, np.ndarray]:
    """Return, for each k, every patient's cluster in each resample, by the clusterer `name`."""
    count = settings.preset.resamples
    subsets = draw_subsets(generator(settings.seed, "resamples"), count, len(profiles))
    shared = _Resamples(name, profiles, subsets, derive_seed(settings.seed, "resample starts"))
    items = [(k, slice(at, at + _PER_TASK)) for k in ks[::-1] for at in range(0, count, _PER_TASK)]
    labels = np.concatenate([r["labels"] for r in work.map("resamples", _resample, shared, items)])
    return dict(zip(ks[::-1], np.split(labels, len(ks)), strict=True))


def _resample(shared: _Resamples, item: tuple[int, slice], device: str) -> Result:
    name, profiles, subsets, seed = shared
    labels = CLUSTERERS[name].resample(profiles, item[0], subsets[item[1]], seed, device)
    return {"labels": labels.astype(np.int16)}


def tightness(
    space: Space, ks: Sequence[int], settings: ClusterSettings, work: Work
) -> np.ndarray | None:
    """Return `null.tightness` of the cohort and then of each draw, unless the null is skipped."""
    if settings.permutations == 0:
        return None
    draws = range(1 + max(settings.preset.null_draws, settings.permutations or 0))
    items = [draws[at : at + _PER_TASK] for at in draws[::_PER_TASK]]
    shared = space.linear[~space.apart], ks, settings.seed
    return np.concatenate([r["tightness"] for r in work.map("null", _tightness, shared, items)])


def _tightness(shared: tuple[np.ndarray, Sequence[int], int], draws: range, device: str) -> Result:
    points, ks, seed = shared
    return {"tightness": null.tightness(points, ks, draws, seed, device)}


_FIXED_SEED, _SURVEY_STARTS = 0, 16
_HEADROOM = 0.05
"""A preferred k is stable by this much more than it need be, so that any seed finds it stable."""


def frame(
    space: Space, ks: Sequence[int], settings: ClusterSettings, work: Work
) -> tuple[str, int | None]:
    """Return the view, and the k of the distinct subtypes that it shows, if any."""
    space, k = best_view(space, ks, work)
    if k is None or len(ks) == 1:
        return space.view, None
    fixed = settings.model_copy(update={"seed": _FIXED_SEED, "runs": None})
    points, work = space.coordinates[~space.apart], work.under("linear")
    found = CLUSTERERS["mixture"].partition(points, ks, fixed, work)
    measured = [candidate(space, k, one.labels) for k, one in found.items()]
    parted = {one.k: one for one in measured if one.parted}
    if not parted:
        return space.view, None
    choice = choose(
        [
            parted[k]._replace(
                stability=stability(found[k].labels, again).jaccard.min() - _HEADROOM
            )
            for k, again in resampled("mixture", points, list(parted), fixed, work).items()
        ]
    )
    return space.view, choice.ranking[0] if choice.distinct else None


def best_view(space: Space, ks: Sequence[int], work: Work) -> tuple[Space, int | None]:
    """Return the view that shows gaps, and at which k; or the view by angle and None."""
    views = {name: space.seen(name) for pair in VIEWS for name in pair}
    points = np.array([directions(v.coordinates[~space.apart]) for v in views.values()], np.float32)
    surveys = work.map("views", _survey, points, ks[::-1])[::-1]
    labels = dict(zip(views, zip(*(s["labels"] for s in surveys), strict=True), strict=True))
    for pair in VIEWS:
        found = {}
        for name in pair:
            options = {k: candidate(views[name], k, labels[name][i]) for i, k in enumerate(ks)}
            if (choice := choose(list(options.values()))).distinct:
                found[name] = choice.ranking[0], options[choice.ranking[0]].surplus
        if found:
            name = max(found, key=found.__getitem__)
            return views[name], found[name][0]
    return views["angle"], None


def _survey(views: np.ndarray, k: int, device: str) -> Result:
    from raypipe.clustering.kmeans import (
        classify,
        mixture,  # Only workers need torch.
    )

    starts = generator(_FIXED_SEED, "views", k).random((_SURVEY_STARTS, k))
    draws = np.tile(starts, (len(views), 1, 1))
    rules, _ = mixture(views[:, :: -(-views.shape[1] // MOST_DRAWN)], draws, device=device)
    return {"labels": classify(views, rules)}


def clusterer_name(settings: Settings) -> str:
    """Return the study's clusterer, or else the usual one for its settings."""
    published = METHODS[settings.methods[0]].PAPER_CLUSTERER
    usual = published if settings.preset.published_clustering else "mixture"
    return settings.clusterer or (usual if settings.beta is None else "snmf")


@dataclass(frozen=True)
class Search:
    """The partitions of the patients marked in `among`, and their resamples, by k.

    Attributes
    ----------
    tightness
        Of the cohort and then of each Gaussian draw, for each k; None if the null was skipped.
    preferred
        The k of the distinct subtypes that the PCA baseline shows, if any.
    """

    space: Space
    among: np.ndarray
    partitions: dict[int, Partition]
    resampled: dict[int, np.ndarray]
    tightness: np.ndarray | None
    preferred: int | None

    @property
    def ks(self) -> list[int]:
        """The values of k that the data could be cut into."""
        return list(self.partitions)

    @cached_property
    def candidates(self) -> dict[int, verdict.Candidate]:
        """What the rule needs to know of each partition."""
        return {
            k: candidate(
                self.space,
                k,
                partition.labels[~self.space.apart[self.among]],
                float(stability(partition.labels, self.resampled[k]).jaccard.min()),
            )
            for k, partition in self.partitions.items()
        }

    @cached_property
    def choice(self) -> verdict.Choice:
        """Our choice of k."""
        return verdict.choose(list(self.candidates.values()), self.p_value, self.preferred)

    @property
    def paper_k(self) -> int | None:
        """The paper's choice of k, if its rule was run and any k passed it."""
        return min((k for k, found in self.partitions.items() if found.preferred), default=None)

    @property
    def p_value(self) -> float | None:
        """Of the Gaussian null, over all k."""
        return None if self.tightness is None else null.p_value(self.tightness)

    @property
    def verdict(self) -> str | None:
        """Distinct, continuum or none."""
        return verdict.verdict(self.choice.distinct, self.p_value)

    def for_everyone(self, k: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return labels, confidence and resampled labels. Those set apart go to the nearest."""
        found, assigner = self.partitions[k], self.space.assigner
        labels = assigner(found.labels, self.among).similarities(self.space.profiles).argmax(axis=1)
        labels[self.among], confidence = found.labels, np.zeros(len(labels))
        confidence[self.among] = stability(found.labels, self.resampled[k]).confidence
        resampled = np.tile(labels.astype(np.int16), (len(self.resampled[k]), 1))
        resampled[:, self.among] = self.resampled[k]
        # A resample numbers its clusters as it likes, so those set apart follow a typical member.
        typical = [np.argmax(confidence * (labels == label) * self.among) for label in range(k)]
        resampled[:, ~self.among] = resampled[:, np.take(typical, labels[~self.among])]
        return labels, confidence, resampled

    def by_baseline(
        self, k: int, settings: ClusterSettings, work: Work
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the PCA baseline's labels, and its labels in the same resamples."""
        points = self.space.baseline[self.among]
        usual = settings.model_copy(update={"runs": None})
        if not (
            found := CLUSTERERS["mixture"].partition(points, [k], usual, work.under("baseline"))
        ):
            return None
        again = resampled("mixture", points, [k], settings, work.under("baseline"))
        return found[k].labels, again[k]

    def table(self) -> pd.DataFrame:
        """Return a row of evidence for each k."""
        coordinates = self.space.coordinates[self.among]
        table = pd.DataFrame(
            {
                "k": k,
                "silhouette": cosine_silhouettes(coordinates, partition.labels).mean(),
                "smallest_cluster": np.bincount(partition.labels).min(),
                "stability": self.candidates[k].stability,
                **self.candidates[k].gaps._asdict(),
                "gap_needed": self.candidates[k].gap_needed,
                "supported": k in self.choice.supported,
                **partition.statistics,
            }
            for k, partition in self.partitions.items()
        )
        if self.tightness is None:
            return table
        low, high = np.quantile(self.tightness[1:], [0.025, 0.975], axis=0)
        own = self.tightness[0]
        return table.assign(tightness=own, null_tightness_low=low, null_tightness_high=high)


def search(
    embedded: Embedding,
    baseline: np.ndarray | None,
    ks: list[int],
    settings: Settings,
    work: Work,
    *,
    own: np.ndarray | None = None,
    view: str | None = None,
    as_given: bool = False,
) -> Search:
    """Cluster for each of `ks`, or only weigh the user's `own` partition. `view` may be fixed."""
    name = clusterer_name(settings) if own is None else "mixture"
    # The paper clusters the scores as they are, and so does sparse NMF of a plain matrix.
    as_given = as_given or settings.preset.published_clustering
    # Outcomes or a network tell an embedding what the measurements alone would not.
    informed = settings.supervise or settings.needs_network
    profiles = embedded.profiles
    widths = list(embedded.widths.values()) or [profiles.shape[1]]
    anchor = None if as_given or informed else baseline
    space, preferred = Space.fit(profiles, baseline, () if anchor is None else widths), None
    if as_given or own is not None:
        space, points = space.seen("angle"), space.profiles
    else:
        if view is None:
            linear = space if anchor is None else Space.fit(anchor, anchor)
            view, preferred = frame(linear, ks, settings, work)
        space = space.seen(view)
        points = space.as_scores() if name == "snmf" else space.coordinates

    everyone = own is not None or settings.k != "auto" or settings.preset.published_clustering
    among = ~space.apart | everyone
    if own is None:
        partitions = CLUSTERERS[name].partition(points[among], ks, settings, work)
    else:
        points = space.coordinates
        partitions = {ks[0]: Partition(np.unique(own, return_inverse=True)[1])}
    if not partitions:
        raise FitError(
            f"The data do not hold {ks[0]} clusters: every fit ended with fewer. "
            "Try a smaller k or beta."
        )
    ks = list(partitions)
    again = resampled(name, points[among], ks, settings, work)
    return Search(space, among, partitions, again, tightness(space, ks, settings, work), preferred)
