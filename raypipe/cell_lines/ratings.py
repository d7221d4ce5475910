"""How much each cell line resembles the tumours, on the features that they share.

No statistic of the other submitted samples is used, so a verdict does not depend on the panel. The
tumours set the threshold: a line must be about as close to its nearest tumours as the least alike
tumours are to each other, and closer where its stable features show that the platform costs little.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from raypipe.data.cohort import Assay, Cohort, partners
from raypipe.errors import InputError
from raypipe.notes import Note, note
from raypipe.stats.ranks import ranks
from raypipe.stats.scaling import directions, moments, row_blocks

NEIGHBOURS = 5
MIN_FEATURES, MIN_TELLING_FEATURES = 30, 100
MIN_CONTROLS = 20
LOWEST_THRESHOLD, USUAL_THRESHOLD = 2 / 3, 0.76
"""The tumours' span sets the threshold if it lies between these.

Otherwise a line must reach the usual one, and is rejected only under the lowest: between the two,
the platform decides a score as much as the tissue does.
"""

_MIN_AGREEMENT = 0.65
"""Where not even the stable features reach this score, a platform may hide any tissue."""

_MIN_COMMON_PROFILE = 0.3
_MAX_REFERENCE, _BLOCK = 500, 256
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
    stable = np.argsort(variance, kind="stable")[: len(variance) // 2]
    # Tumours are compared with the others only, and a few hundred fix the scale well enough.
    some = np.arange(0, len(tumours), -(-len(tumours) // _MAX_REFERENCE))
    count = min(NEIGHBOURS, len(tumours) - 1)

    def closest(correlations: np.ndarray) -> np.ndarray:
        return np.partition(correlations, -count, axis=1)[:, -count:].mean(axis=1, dtype=float)

    def compare(features: np.ndarray | slice) -> tuple[np.ndarray, ...]:
        """Return the tumours' pairs, and each sample's `closest` and its nearest tumour."""
        filled = (np.where(np.isnan(block), mean, block) for block in row_blocks(tumours))
        ranked = np.vstack([centred_ranks(block[:, features]) for block in filled])
        own = np.vstack(list(spearman(ranked[some], ranked)))
        others = own[np.arange(len(tumours)) != some[:, None]].reshape(len(some), -1)
        found = [(closest(b), b.argmax(axis=1)) for b in spearman(samples[:, features], ranked)]
        return others, *map(np.concatenate, zip(*found, strict=True))

    pairs, correlation, nearest = compare(slice(None))
    typical = max(np.median(closest(pairs)), 0.01)
    score, span = correlation / typical, np.quantile(pairs, 0.01) / typical
    own_range = np.quantile(closest(pairs), 0.05) / typical
    among_tumours, with_tumours, _ = compare(stable)
    agreement = (with_tumours / max(np.median(closest(among_tumours)), 0.01)).clip(0, 1)

    counts = (~np.isnan(samples)).sum(axis=1).clip(1)
    spanned = LOWEST_THRESHOLD <= span <= USUAL_THRESHOLD
    least, enough = (span, span) if spanned else (LOWEST_THRESHOLD, USUAL_THRESHOLD)
    # The variable features may lose twice what the platform costs the stable ones.
    floor, threshold = np.maximum(
        np.minimum([[least], [enough]], own_range), agreement**2 * own_range
    )
    threshold[counts < MIN_TELLING_FEATURES] = own_range
    above_chance = correlation > 3 / np.sqrt(counts)
    fit = (score >= threshold) & above_chance
    hidden = (np.maximum(agreement, score) < _MIN_AGREEMENT) | (counts < MIN_TELLING_FEATURES)
    hidden |= score >= floor
    unknown = (hidden & above_chance & ~fit) | (np.median(pairs) < _MIN_COMMON_PROFILE)
    verdict = pd.arrays.BooleanArray(fit, unknown)
    return Rating(verdict, score, threshold, correlation, nearest)


def centred_ranks(values: np.ndarray) -> np.ndarray:
    """Return each row's ranks less their mean, with 0 for a gap."""
    counts = (~np.isnan(values)).sum(axis=1, keepdims=True, dtype=np.float32)
    return np.nan_to_num(ranks(values) - (counts - 1) / 2, copy=False)


def spearman(samples: np.ndarray, ranked: np.ndarray) -> Iterator[np.ndarray]:
    """Correlate blocks of samples with complete tumours' `centred_ranks`, over a sample's features.

    A tumour is ranked once, so with gaps the result is a close approximation. A flat row gives 0.
    """
    total = np.einsum("ij,ij->i", ranked, ranked, dtype=float)
    for start in range(0, len(samples), _BLOCK):
        block, squares = samples[start : start + _BLOCK], total
        x, gaps = directions(centred_ranks(block)), np.isnan(block)
        if (some := gaps.any(axis=0)).any():
            lacking, their = gaps[:, some].astype(float), ranked[:, some].T.astype(float)
            counts = (~gaps).sum(axis=1, keepdims=True).clip(1)
            squares = total - lacking @ their**2 - (lacking @ their) ** 2 / counts
        yield x @ ranked.T / np.sqrt(squares.clip(0.1), dtype=np.float32)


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
    lines = partner.values.take(positions[columns], axis=1)
    lines[:, positions[columns] < 0] = wild_type
    return Shared(assay, partner, columns, assay.values.take(columns, axis=1), lines)


def check_scales(shared: Mapping[str, Shared]) -> None:
    """Raise `InputError` if one side of an assay was centred by feature and the other was not."""

    def mismatched(one: Assay, other: Assay) -> bool:
        if one.recipe.scale != "zscore" or other.recipe.scale == "zscore":
            return False
        return bool((other.values < 0).sum() < _ABSOLUTE * (~np.isnan(other.values)).sum())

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
    tables, rated = [], np.zeros(len(lines.samples), bool)
    for name, pair in sorted(shared.items(), key=lambda item: item[1].assay.traits.tissue_rank):
        rows = np.flatnonzero((~np.isnan(pair.lines)).sum(axis=1) >= MIN_FEATURES)
        known = np.flatnonzero(~np.isnan(pair.tumours).all(axis=1))
        if not rated[rows].all() and len(known) >= 3:
            rated[rows] = True
            rating = rate(_rows(pair.lines, rows), _rows(pair.tumours, known))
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


def _rows(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return values if len(rows) == len(values) else values[rows]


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
