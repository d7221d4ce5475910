"""How much each cell line resembles the tumours, on the features that they share.

No statistic of the other submitted samples is used, so a verdict does not depend on the panel. The
tumours set the threshold: a line must be about as close to its nearest tumours as the least alike
tumours are to each other, and closer where its stable features show that the platform costs little.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from raypipe.data.cohort import Assay, Cohort, partners
from raypipe.errors import InputError
from raypipe.notes import Note, note
from raypipe.stats.ranks import leading, ranks
from raypipe.stats.scaling import moments, row_blocks

NEIGHBOURS = 5
MIN_FEATURES, MIN_TELLING_FEATURES = 30, 100
MIN_CONTROLS = 20
LOWEST_THRESHOLD, USUAL_THRESHOLD = 2 / 3, 0.76
"""The tumours' span sets the threshold if it lies between these. Otherwise it is the usual one."""

_MIN_AGREEMENT = 0.65
"""Where not even the stable features reach this score, a platform may hide any tissue."""

_MIN_COMMON_PROFILE = 0.3
_MAX_REFERENCE = 500
_ABSOLUTE = 0.05
"""An assay with a smaller share of negative values holds levels, not differences from a mean."""


class Rating(NamedTuple):
    """A verdict on each sample. A typical tumour has a score of 1.

    Attributes
    ----------
    fit
        Whether `score` reaches `threshold`, or null where the features cannot tell.
    correlation
        Spearman's, with the nearest tumours. `score` is this as a share of a typical tumour's.
    nearest
        The position of the most similar tumour.
    """

    fit: pd.arrays.BooleanArray
    score: np.ndarray
    threshold: np.ndarray
    correlation: np.ndarray
    nearest: np.ndarray


def rate(samples: np.ndarray, tumours: np.ndarray) -> Rating:
    """Rate each row of `samples` against three or more `tumours`. NaN marks a gap in either."""
    _, mean, variance = moments(tumours)
    tumours = np.where(np.isnan(tumours), mean, tumours)
    stable = np.argsort(variance, kind="stable")[: len(variance) // 2]
    # Tumours are compared with the others only, and a few hundred fix the scale well enough.
    some = np.arange(0, len(tumours), -(-len(tumours) // _MAX_REFERENCE))

    def compare(features: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
        own = spearman(tumours[some][:, features], tumours[:, features])
        others = own[np.arange(len(tumours)) != some[:, None]].reshape(len(some), -1)
        return others, spearman(samples[:, features], tumours[:, features])

    def closest(correlations: np.ndarray) -> np.ndarray:
        nearest = leading(correlations, min(NEIGHBOURS, len(tumours) - 1))
        return np.take_along_axis(correlations, nearest, axis=1).mean(axis=1)

    pairs, found = compare(slice(None))
    typical, correlation = max(np.median(closest(pairs)), 0.01), closest(found)
    score, span = correlation / typical, np.quantile(pairs, 0.01) / typical
    own_range = np.quantile(closest(pairs), 0.05) / typical
    among_tumours, with_tumours = map(closest, compare(stable))
    agreement = (with_tumours / max(np.median(among_tumours), 0.01)).clip(0, 1)

    counts = (~np.isnan(samples)).sum(axis=1).clip(1)
    least = span if LOWEST_THRESHOLD <= span <= USUAL_THRESHOLD else USUAL_THRESHOLD
    # The variable features may lose twice what the platform costs the stable ones.
    threshold = np.maximum(min(least, own_range), agreement**2 * own_range)
    threshold[counts < MIN_TELLING_FEATURES] = own_range
    above_chance = correlation > 3 / np.sqrt(counts)
    fit = (score >= threshold) & above_chance
    hidden = (np.maximum(agreement, score) < _MIN_AGREEMENT) | (counts < MIN_TELLING_FEATURES)
    unknown = (hidden & above_chance & ~fit) | (np.median(pairs) < _MIN_COMMON_PROFILE)
    verdict = pd.arrays.BooleanArray(fit, unknown)
    return Rating(verdict, score, threshold, correlation, found.argmax(axis=1))


def spearman(samples: np.ndarray, tumours: np.ndarray) -> np.ndarray:
    """Correlate the ranks of each sample with each complete tumour's, over the sample's features.

    A tumour is ranked once, so with gaps the result is a close approximation. A flat row gives 0.
    """
    y = ranks(tumours).astype(float) - (tumours.shape[1] - 1) / 2
    found = []
    for block in row_blocks(samples):
        gaps = np.isnan(block)
        counts, some = (~gaps).sum(axis=1, keepdims=True).clip(1), gaps.any(axis=0)
        x, lacking, their = np.nan_to_num(ranks(block) - (counts - 1) / 2), gaps[:, some], y.T[some]
        squares = np.vecdot(y, y) - lacking @ their**2 - (lacking @ their) ** 2 / counts
        found.append(x @ y.T / np.sqrt((np.vecdot(x, x)[:, None] * squares).clip(1e-12)))
    return np.vstack(found)


class Shared(NamedTuple):
    """One assay of both cohorts, over the tumours' discovery features that the lines have.

    Attributes
    ----------
    columns
        Positions among the features of `assay`, the tumours'.
    tumours, lines
        The values in those columns.
    """

    assay: Assay
    line_assay: Assay
    columns: np.ndarray
    tumours: np.ndarray
    lines: np.ndarray

    @property
    def coverage(self) -> float:
        """The share of the tumours' discovery features."""
        return len(self.columns) / int(self.assay.discovery.sum())

    def widen(self, values: np.ndarray) -> np.ndarray:
        """Return shared columns in their places among all the tumours' features, the rest NaN."""
        wide = np.full((len(values), len(self.assay.features)), np.nan, dtype=np.float32)
        wide[:, self.columns] = values
        return wide


def share(tumours: Cohort, lines: Cohort) -> dict[str, Shared]:
    """Pair the assays, by name or else by kind, or raise `InputError` if too little is shared."""
    shared = {}
    kinds = ({name: one.kind for name, one in side.assays.items()} for side in (tumours, lines))
    for name, partner in partners(*kinds).items():
        if len((pair := _pair(tumours.assays[name], lines.assays[partner])).columns):
            shared[name] = pair
    if max((len(pair.columns) for pair in shared.values()), default=0) < MIN_FEATURES:
        raise InputError(
            f"The cell lines share under {MIN_FEATURES} features of any one assay with the run's "
            f"tumours. The tumours have {_examples(tumours)}, and the lines {_examples(lines)}. "
            "Give the lines an assay of the same kind, and if the genes are named differently, "
            "add a gene table under annotation.genes to both studies."
        )
    return shared


def _examples(cohort: Cohort) -> str:
    return "; ".join(f"{k} ({', '.join(one.features[:2])}, …)" for k, one in cohort.assays.items())


def _pair(assay: Assay, partner: Assay) -> Shared:
    # What the lines' own `discovery` leaves out depends on the panel, so it is not consulted.
    named = {assay.aliases.get(name, name): i for i, name in enumerate(partner.features)}
    named |= {name: i for i, name in enumerate(partner.features)}
    positions = np.array([named.get(name, -1) for name in assay.features])
    available = positions >= 0
    if assay.traits.binary and (available & assay.discovery).any():
        # A list of mutations names a gene only if some line has one in it.
        available[:] = True
    columns = np.flatnonzero(available & assay.discovery)
    wild_type = np.where(partner.measured, 0, np.nan).astype(np.float32)[:, None]
    lines = np.where(positions[columns] >= 0, partner.values[:, positions[columns]], wild_type)
    return Shared(assay, partner, columns, assay.values[:, columns], lines)


def check_scales(shared: Mapping[str, Shared]) -> None:
    """Raise `InputError` if one side of an assay was centred by feature and the other was not."""

    def mismatched(one: Assay, other: Assay) -> bool:
        negative = (other.values < 0).sum() / (~np.isnan(other.values)).sum()
        return (
            one.recipe.scale == "zscore" and other.recipe.scale != "zscore" and negative < _ABSOLUTE
        )

    for name, pair in shared.items():
        if mismatched(pair.assay, pair.line_assay) or mismatched(pair.line_assay, pair.assay):
            side = "tumours" if pair.assay.recipe.scale == "zscore" else "cell lines"
            raise InputError(
                f"{name} is centred gene by gene for the {side} only, so a line cannot be compared "
                "with a tumour. Give both as levels (counts, TPM or log values), or set "
                "protocol: paper in the lines' study, which centres each cohort."
            )


def ratings(
    shared: Mapping[str, Shared], tumours: Cohort, lines: Cohort, controls: np.ndarray | None = None
) -> pd.DataFrame:
    """Rate each line on the assay that best tells tissues apart, of those that it has enough of.

    Lines that are known to come from other tissues, the `controls`, set the threshold instead of
    the tumours if there are enough of them.
    """
    tables = []
    for name, pair in sorted(shared.items(), key=lambda item: item[1].assay.traits.tissue_rank):
        rows = np.flatnonzero((~np.isnan(pair.lines)).sum(axis=1) >= MIN_FEATURES)
        known = np.flatnonzero(~np.isnan(pair.tumours).all(axis=1))
        if len(rows) and len(known) >= 3:
            rating = rate(pair.lines[rows], pair.tumours[known])
            table = pd.DataFrame(rating._asdict(), index=rows).assign(assay=name)
            if controls is not None and controls[rows].sum() >= MIN_CONTROLS:
                table["threshold"] = np.quantile(rating.score[controls[rows]], 0.95)
                table["fit"] = (table["score"] > table["threshold"]).astype("boolean")
            tables.append(table.assign(nearest=np.array(tumours.samples)[known[rating.nearest]]))
    if not tables:
        raise InputError(
            f"No cell line has {MIN_FEATURES} values among the features that it shares with the "
            "tumours. Check the lines' matrices for gaps."
        )
    table = pd.concat(tables).groupby(level=0).head(1).reindex(range(len(lines.samples)))
    table = table.fillna({"score": 0.0}).rename(columns={"nearest": "nearest_tumour"})
    return table.assign(resemblance=table["score"])


def cautions(shared: Mapping[str, Shared], table: pd.DataFrame) -> list[Note]:
    """Return what limits the ratings in `table`."""
    warnings = []
    for name in table["assay"].dropna().unique():
        if shared[name].assay.recipe.scale == "zscore":
            warnings.append(note("lines_rated_on_centred", assay=name))
        if shared[name].assay.traits.alterations:
            warnings.append(note("lines_rated_on_alterations", assay=name))
    if n := table["fit"].isna().sum():
        warnings.append(note("lines_not_judged", n=n, n_samples=len(table), least=MIN_CONTROLS))
    return warnings
