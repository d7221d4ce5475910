"""The verdict on each level of the cohort or of one subgroup, and the choice among the levels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from raypipe.clustering import gaps
from raypipe.clustering.clusterers import Partition
from raypipe.clustering.consensus import cosine_silhouettes, draw_subsets, stability
from raypipe.clustering.gaps import Bootstrap, Gaps, Groups, Parted
from raypipe.clustering.space import Space, centred_within
from raypipe.config import ClusterSettings
from raypipe.data.cohort import Outcomes
from raypipe.data.variables import confounder_kind, technical_columns
from raypipe.execution.work import Work
from raypipe.stats.matching import overlaps
from raypipe.storage.records import Record

LEVEL, FIRM, NEAR_MISS = 0.05, 0.02, 0.1
"""A split passes the test at `LEVEL`. From `FIRM` to `NEAR_MISS` the result is borderline."""

STABLE = 0.6
"""The mean Jaccard index below which Hennig (2007) does not trust a cluster."""

FEW_RESAMPLES, GAUSSIAN_DRAWS = 20, 39
_FOLLOWS, _MANY_SITES = 0.5, 4


def min_group(n_samples: int) -> int:
    """Return the size of the smallest subtype: 2% of the cohort, but from 4 to 10."""
    return int(np.clip(n_samples // 50, 4, 10))


def null_draws(settings: ClusterSettings) -> int:
    """Return the most draws of the gap test in the whole cohort."""
    return max(settings.preset.null_draws, settings.permutations or 0)


@dataclass(frozen=True)
class Technical(Record):
    """All that discovery sees of the clinical table: every sample's batches, sites and sex."""

    strata: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, outcomes: Outcomes, samples: Sequence[str]) -> Self:
        """Number each column's values from 0. Unknown ones are a stratum of their own."""
        columns = technical_columns(outcomes, samples).items()
        return cls({str(name): pd.factorize(of, use_na_sentinel=False)[0] for name, of in columns})


class Scope(NamedTuple):
    """What a search must know of the whole cohort.

    Attributes
    ----------
    min_size, strata
        The patients that a subtype needs, and those of `Technical`.
    share
        Of the cohort's patients. p-values are divided by it, so that the whole tree keeps the
        test's level (Meinshausen 2008).
    """

    min_size: int
    strata: Mapping[str, np.ndarray]
    share: float = 1.0


class GapTest(NamedTuple):
    """The bootstrap of the search for gaps, and the groups that it found if it passed firmly."""

    null: Bootstrap
    groups: Parted | None = None


class Level(NamedTuple):
    """One partition of every patient.

    Attributes
    ----------
    rows, partition, resampled
        The patients who were clustered, their clusters, and those in each resample.
    labels, confidence, silhouettes, unplaced
        Of everyone. A patient is unplaced if their assays do little better than a guess.
    jaccard
        Each cluster's stability.
    confounders
        The technical columns that it follows, and within whose strata it fails the test.
    """

    rows: np.ndarray
    partition: Partition
    resampled: np.ndarray
    labels: np.ndarray
    confidence: np.ndarray
    silhouettes: np.ndarray
    unplaced: np.ndarray
    jaccard: np.ndarray
    gaps: Gaps
    confounders: list[str]
    from_gap_search: bool = False

    @property
    def smallest(self) -> int:
        """The patients in its smallest cluster."""
        return int(np.bincount(self.labels).min())

    @property
    def stable(self) -> bool:
        """Whether every cluster comes back when patients are resampled."""
        return bool(self.jaccard.min() >= STABLE)

    @property
    def firm(self) -> bool:
        """Whether it passes the test, and is not borderline."""
        return self.gaps.p_value <= FIRM

    def stability_of(self, numbers: np.ndarray) -> np.ndarray:
        """Return `jaccard` in the order of the `numbers` that the patients were given."""
        return self.jaccard[self.labels[np.unique(numbers, return_index=True)[1]]]


def _gap_test(points: np.ndarray, null: Bootstrap, scope: Scope, most: int, work: Work) -> GapTest:
    if most < 2 or null.p_value > (level := FIRM * scope.share):
        return GapTest(null)
    subsets = draw_subsets(np.random.default_rng(0), FEW_RESAMPLES, len(points))
    groups = work.call("gap search", gaps.parted_groups, points, null, level, most, subsets)
    return GapTest(null, groups)


def _explained(counts: np.ndarray) -> float:
    """Return the share of the columns' variation that the rows explain, beyond chance.

    It is Goodman and Kruskal's tau, or 0 unless Light and Margolin's test finds it above 0.
    """
    counts = counts[counts.any(axis=1)][:, counts.any(axis=0)]
    n, (rows, columns) = counts.sum(), counts.shape
    if min(rows, columns) < 2 or rows == n:
        return 0.0
    within = n - (np.square(counts).sum(axis=1) / counts.sum(axis=1)).sum()
    tau = 1 - within / (n - np.square(counts.sum(axis=0)).sum() / n)
    chance = chdtrc((rows - 1) * (columns - 1), (n - 1) * (columns - 1) * tau)
    return float(1 - (1 - tau) * (n - 1) / (n - rows)) if chance <= FIRM else 0.0


def _following(counts: np.ndarray, sites: bool) -> float:
    """Return how closely a cluster follows the strata, or the strata follow the clusters.

    A cluster that is seen at many `sites`, of which none holds half, is no site's own quirk.
    """
    local = ((counts > 2).sum(axis=1) < _MANY_SITES) | (
        2 * counts.max(axis=1) >= counts.sum(axis=1)
    )
    suspects = counts[local] if sites else counts
    shares = [_explained(np.column_stack([own, counts.sum(axis=0) - own])) for own in suspects]
    return max(*shares, _explained(counts)) if shares else 0.0


@dataclass(frozen=True)
class Search:
    """The `levels` of one `space` by k.

    Attributes
    ----------
    points
        Everyone's coordinates, for silhouettes and for placing those who were not clustered.
    gaussian
        The bootstrap that tells a continuum from one cloud, if it was needed.
    """

    space: Space
    points: np.ndarray
    scope: Scope
    test: GapTest
    levels: dict[int, Level] = field(default_factory=dict)
    gaussian: Bootstrap | None = None

    @classmethod
    def start(
        cls, space: Space, points: np.ndarray, scope: Scope, most: int, draws: int, work: Work
    ) -> Self:
        """Test for gaps, and find at most `most` groups that they part.

        Groups too small to be subtypes are set apart if two others remain, and it is tested again.
        `draws` are those of a whole cohort; a share of one needs as many more.
        """

        def test_of(space: Space, work: Work) -> GapTest:
            null = gaps.bootstrap_gaps(space.points, round((draws + 1) / scope.share) - 1, work)
            return _gap_test(space.points, null, scope, most, work)

        if (test := test_of(space, work)).groups is not None:
            labels = space.place(space.tested, test.groups.labels)[0]
            small = np.bincount(labels) < scope.min_size
            if small.any() and (~small).sum() > 1:
                space = replace(space, outliers=space.outliers | small[labels])
                test = test_of(space, work.under("second"))
        return cls(space, points, scope, test)

    def again(self, space: Space, points: np.ndarray, most: int, work: Work) -> Self:
        """Start a search of nearly the same coordinates, for which the same null will do."""
        test = _gap_test(space.points, self.test.null, self.scope, most, work)
        return type(self)(space, points, self.scope._replace(strata={}), test)

    def _level(self, rows: np.ndarray, partition: Partition, resampled: np.ndarray) -> Level:
        """Weigh a partition of the patients at `rows`, and place the others."""
        space, (jaccard, staying) = self.space, stability(partition.labels, resampled)
        labels, chance = space.place(rows, partition.labels, self.points)
        typical = np.bincount(partition.labels, staying) / np.bincount(partition.labels)
        confidence = np.where(space.outliers, 0, chance * typical[labels])
        confidence[rows] = np.minimum(staying, np.where(space.complete, 1, chance)[rows])
        unplaced = ~space.complete & (space.mean_by_assays(chance) < (1 + 1 / len(jaccard)) / 2)
        found = gaps.measure(space.points, labels[space.tested], self.test.null)
        found = found._replace(p_value=min(1.0, found.p_value / self.scope.share))
        widths = cosine_silhouettes(self.points, labels)
        figures = confidence, widths, unplaced, jaccard, found, self._confounders(labels)
        return Level(rows, partition, resampled, labels, *figures)

    def with_partitions(
        self,
        rows: np.ndarray,
        found: Mapping[int, Partition],
        resampled: Mapping[int, np.ndarray],
        work: Work,
    ) -> Self:
        """Add the levels. The test's own groups take their k, unless a level has as much merit.

        Nor do they if they are confounded, and the best level is sound and is not: a batch can
        leave a sharp gap in a direction that is too slight to sway any member.
        """
        cuts = [(rows, partition, resampled[k]) for k, partition in found.items()]
        if (groups := self.test.groups) is not None:
            cuts.append((self.space.tested, Partition(groups.labels), groups.resampled))
        steps = [partial(Search._level, rows=r, partition=p, resampled=s) for r, p, s in cuts]
        weighed = work.calls("levels", steps, self)
        levels = dict(zip(found, weighed, strict=False))
        if groups is not None:
            own = weighed[-1]
            # The search that found them is what was tested.
            p_value = min(own.gaps.p_value, self.test.null.p_value / self.scope.share)
            merits = [level.gaps.merit for level in levels.values() if self.parted(level)]
            best = [levels[k] for k in replace(self, levels=levels).ranking[:1]]
            outdone = own.confounders and any(self.sound(b) and not b.confounders for b in best)
            if not outdone and own.gaps.merit > max(merits, default=-np.inf):
                levels[len(own.jaccard)] = own._replace(
                    gaps=own.gaps._replace(p_value=p_value), from_gap_search=True
                )
        return replace(self, levels=dict(sorted(levels.items())))

    def with_given(self, labels: np.ndarray) -> Self:
        """Add the user's clusters. Each resample trains a classifier, which calls everyone."""
        rows, k = np.arange(len(labels)), labels.max() + 1
        subsets = draw_subsets(np.random.default_rng(0), FEW_RESAMPLES, len(rows))
        called = Groups.fit(self.points[subsets], labels[subsets], k).likelihoods(self.points)
        level = self._level(rows, Partition(labels), called.argmax(axis=2))
        return replace(self, levels={int(k): level})

    @property
    def _has_gaps(self) -> bool:
        return self.test.null.p_value <= LEVEL * self.scope.share

    def with_gaussian_null(self, settings: ClusterSettings, work: Work) -> Self:
        """Add the Gaussian null, unless gaps have refuted it already or the study skips it."""
        if settings.permutations == 0 or self._has_gaps:
            return self
        null = gaps.bootstrap_tightness(self.space.points, GAUSSIAN_DRAWS, work)
        return replace(self, gaussian=null)

    def sound(self, level: Level) -> bool:
        """Whether its clusters are large and stable enough."""
        return level.stable and level.smallest >= self.scope.min_size

    def parted(self, level: Level) -> bool:
        """Whether it is sound, and passes the test firmly."""
        return self.sound(level) and level.firm

    @property
    def ranking(self) -> list[int]:
        """Every k, best first: by merit among those that pass firmly, and else by silhouette."""

        def rank(k: int) -> tuple[bool, bool, float]:
            level = self.levels[k]
            figure = level.gaps.merit if level.firm else level.silhouettes.mean()
            return level.firm, self.sound(level), figure

        return sorted(self.levels, key=rank, reverse=True)

    @property
    def supported(self) -> list[int]:
        """Every k with gaps; or without any, every sound k of a continuum."""
        return [k for k, level in self.levels.items() if self.parted(level)] or [
            k for k, level in self.levels.items() if self.sound(level) and self.verdict(k) != "none"
        ]

    @property
    def paper_k(self) -> int | None:
        """The paper's choice of k, if its rule was run and any k passed it."""
        return next((k for k, level in self.levels.items() if level.partition.preferred), None)

    def _confounders(self, labels: np.ndarray) -> list[str]:
        space, found = self.space, {}
        for name, strata in self.scope.strata.items():
            share = _following(overlaps(labels, strata), confounder_kind(name) == "site")
            if share < _FOLLOWS:
                continue
            within = centred_within(space.points, strata[space.tested])
            if gaps.measure(within, labels[space.tested], self.test.null).p_value > LEVEL:
                found[name] = share
        return sorted(found, key=found.__getitem__, reverse=True)

    def verdict(self, k: int) -> str | None:
        """Name a level. It is None if it has no gaps and the Gaussian null was skipped."""
        if self.levels[k].gaps.p_value <= LEVEL:
            found = "distinct" if self.parted(self.levels[k]) else "inconclusive"
        elif self._has_gaps or (self.gaussian and self.gaussian.p_value <= LEVEL):
            found = "continuum"
        else:
            return "none" if self.gaussian else None
        return "confounded" if self.levels[k].confounders else found
