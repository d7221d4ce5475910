"""How much each cell line resembles the tumours, on the features that they share.

No statistic of the other submitted samples is used, so a panel cannot be centred, and a change of
platform lowers every correlation. Each sample therefore serves as its own control. Features that
hardly vary between tumours are mostly common to all cells, so the sample's squared error e on them
is put down to its platform. For values of variance v, that error costs e / 2v of correlation, and
most of this is given back.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from raypipe.clustering.partition import leading
from raypipe.data.cohort import Assay, Cohort, partners
from raypipe.errors import InputError
from raypipe.stats.ranks import match_quantiles, ranks
from raypipe.stats.scaling import moments, row_blocks

NEIGHBOURS = 5
MIN_FEATURES = 30
MIN_RESEMBLANCE = 0.5
FORGIVEN = 0.75
"""Not all of the platform's cost is given back, because some of that error is biology."""

THRESHOLD = 0.85
TUMOURS_REJECTED = 0.01
"""In a cohort so diverse that more of its own tumours would fail, the threshold is lowered."""

_ERROR_LIMIT = 6
"""In mean absolute errors, which for Gaussian errors is 4.8 standard deviations."""

_CHANCE_DEVIATIONS = 3
_MAX_CALIBRATION, _BLOCK = 500, 512


class Rating(NamedTuple):
    """A verdict on each sample. A typical tumour has a score and a resemblance of 1.

    Attributes
    ----------
    score
        The resemblance with the platform's cost given back. A sample fits from `threshold` up.
    correlation, resemblance
        With the nearest tumours, and the same as a share of what tumours reach among themselves.
    nearest
        The position of the most similar tumour.
    """

    fit: np.ndarray
    score: np.ndarray
    threshold: float
    correlation: np.ndarray
    resemblance: np.ndarray
    nearest: np.ndarray


class _Comparison(NamedTuple):
    correlation: np.ndarray
    cost: np.ndarray
    nearest: np.ndarray


def rate(samples: np.ndarray, tumours: np.ndarray) -> Rating:
    """Rate each row of `samples` against three or more `tumours`. NaN marks a gap in either."""
    samples, tumours = on_scale_of(tumours, samples), on_scale_of(tumours, _filled(tumours))
    # Tumours are compared with the others only, and a few hundred fix the scale well enough.
    some = np.arange(0, len(tumours), -(-len(tumours) // _MAX_CALIBRATION))
    panel = _Panel(tumours)
    own, theirs = panel.compare(tumours[some], themselves=some), panel.compare(samples)
    typical = max(np.median(own.correlation), 0.01)

    def corrected(comparison: _Comparison) -> np.ndarray:
        cost = np.minimum(comparison.cost - np.median(own.cost), typical - comparison.correlation)
        return (comparison.correlation + FORGIVEN * cost.clip(0)) / typical

    lowest = np.quantile(corrected(own), TUMOURS_REJECTED)
    threshold = float(lowest.clip(MIN_RESEMBLANCE, THRESHOLD))
    chance = _CHANCE_DEVIATIONS / np.sqrt((~np.isnan(samples)).sum(axis=1).clip(1))
    # Shuffled values would be put down to the platform, so some resemblance must be there as it is.
    ceiling = threshold * theirs.correlation / np.maximum(MIN_RESEMBLANCE * typical, chance)
    score = np.minimum(corrected(theirs), ceiling)
    resemblance = theirs.correlation / typical
    return Rating(score >= threshold, score, threshold, theirs[0], resemblance, theirs.nearest)


def on_scale_of(tumours: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Give each sample the tumours' mean distribution of values, in the sample's own order."""
    quantiles = np.sort(_filled(tumours[~np.isnan(tumours).all(axis=1)]), axis=1).mean(axis=0)
    return np.vstack(
        [match_quantiles(rows, quantiles) for rows in row_blocks(samples)], dtype=float
    )


def without_platform(samples: np.ndarray, tumours: np.ndarray) -> np.ndarray:
    """Return what each sample, already on the tumours' scale, may show on their platform.

    Noise pulls ranks towards the middle, which is undone. Each feature's deviation from the
    tumours' mean is then shrunk to the share of it that is not the platform's error.
    """
    _, centre, variance = moments(tumours)
    level, deviations = centre - centre.mean(), samples - centre
    slope = np.nansum(deviations * level, axis=1) / (~np.isnan(samples) @ level**2).clip(1e-12)
    deviations -= slope[:, None] * level
    error = _on_stable_features(deviations**2 - variance, variance).clip(0)
    return centre + deviations * variance / (variance + error[:, None]).clip(1e-12)


def _filled(tumours: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(tumours), moments(tumours).mean, tumours)


def _on_stable_features(values: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Average each row, with weights that fall with the cube of the features' rank in variance."""
    weights = (1 - (ranks(variance[None])[0] + 0.5) / len(variance)) ** 3
    return np.nan_to_num(values) @ weights / (~np.isnan(values) @ weights).clip(1e-12)


class _Panel:
    """Complete tumours, against which samples are compared a block at a time."""

    def __init__(self, tumours: np.ndarray) -> None:
        self.tumours, self.variance = tumours, moments(tumours).variance
        self.spread = max(tumours.var(), 1e-12)
        self.centred = tumours - tumours.mean(axis=1, keepdims=True)
        self.squares = np.vecdot(self.centred, self.centred)

    def compare(self, samples: np.ndarray, themselves: np.ndarray | None = None) -> _Comparison:
        """Compare each sample with its nearest tumours, but for the one that it is itself."""
        blocks = [slice(start, start + _BLOCK) for start in range(0, len(samples), _BLOCK)]
        found = [
            self._block(samples[rows], None if themselves is None else themselves[rows])
            for rows in blocks
        ]
        return _Comparison(*map(np.concatenate, zip(*found, strict=True)))

    def _block(self, samples: np.ndarray, themselves: np.ndarray | None) -> _Comparison:
        correlations = self._pearson(samples)
        if themselves is not None:
            correlations[np.arange(len(samples)), themselves] = -np.inf
        nearest = leading(correlations, min(NEIGHBOURS, len(self.tumours) - 1))
        errors = (samples - sum(self.tumours[rows] for rows in nearest.T) / nearest.shape[1]) ** 2
        # A few features far off are a tissue's markers rather than its platform.
        limit = _ERROR_LIMIT * _on_stable_features(np.sqrt(errors), self.variance)
        errors = np.minimum(errors, limit[:, None] ** 2)
        cost = _on_stable_features(errors, self.variance) / (2 * self.spread)
        correlation = np.take_along_axis(correlations, nearest, axis=1).mean(axis=1)
        return _Comparison(correlation, cost, nearest[:, 0])

    def _pearson(self, samples: np.ndarray) -> np.ndarray:
        """Correlate over the features that each sample has. A flat row gives 0."""
        gaps = np.isnan(samples)
        counts = (~gaps).sum(axis=1, keepdims=True).clip(1)
        x = np.nan_to_num(samples - np.nansum(samples, axis=1, keepdims=True) / counts)
        some = gaps.any(axis=0)
        lacking, y = gaps[:, some].astype(float), self.centred[:, some].T
        squares = self.squares - lacking @ y**2 - (lacking @ y) ** 2 / counts
        return x @ self.centred.T / np.sqrt((np.vecdot(x, x)[:, None] * squares).clip(1e-12))


_MIN_PATHWAY_FEATURES = 3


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
    positions = pd.Index(partner.features).get_indexer(assay.features)
    available = positions >= 0
    if assay.kind == "mutations" and (available & assay.discovery).any():
        # A list of mutations names a gene only if some line has one in it.
        available[:] = True
    columns = np.flatnonzero(available & assay.discovery)
    wild_type = np.where(partner.measured, 0, np.nan).astype(np.float32)[:, None]
    lines = np.where(positions[columns] >= 0, partner.values[:, positions[columns]], wild_type)
    return Shared(assay, partner, columns, assay.values[:, columns], lines)


def narrowed(tumours: Cohort, shared: Mapping[str, Shared]) -> Cohort:
    """Return the tumours with only the shared features open to discovery."""
    assays = {
        name: replace(
            pair.assay,
            values=pair.widen(pair.tumours),
            discovery=np.isin(np.arange(len(pair.assay.features)), pair.columns),
        )
        for name, pair in shared.items()
    }
    pathways = {}
    for pathway, members in tumours.pathways.items():
        kept = {k: at[assays[k].discovery[at]] for k, at in members.items() if k in assays}
        if sum(map(len, kept.values())) >= _MIN_PATHWAY_FEATURES:
            pathways[pathway] = {name: at for name, at in kept.items() if len(at)}
    return replace(tumours, assays=assays, pathways=pathways, network=None)


PREFERENCE = ("expression", "protein", "mirna", "methylation", "other", "copy_number", "mutations")
_ABSOLUTE = 0.05
"""An assay with a smaller share of negative values holds levels, not differences from a mean."""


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


def ratings(shared: Mapping[str, Shared], tumours: Cohort, lines: Cohort) -> pd.DataFrame:
    """Rate each line on the first assay, in order of preference, of which it has enough."""
    tables = []
    for name, pair in sorted(shared.items(), key=lambda item: PREFERENCE.index(item[1].assay.kind)):
        rows = np.flatnonzero((~np.isnan(pair.lines)).sum(axis=1) >= MIN_FEATURES)
        known = np.flatnonzero(~np.isnan(pair.tumours).all(axis=1))
        if len(rows) and len(known) >= 3:
            rating = rate(pair.lines[rows], pair.tumours[known])
            table = pd.DataFrame(rating._asdict(), index=rows).assign(assay=name)
            tables.append(table.assign(nearest=np.array(tumours.samples)[known[rating.nearest]]))
    if not tables:
        raise InputError(
            f"No cell line has {MIN_FEATURES} values among the features that it shares with the "
            "tumours. Check the lines' matrices for gaps."
        )
    table = pd.concat(tables).groupby(level=0).head(1).reindex(range(len(lines.samples)))
    table["fit"] = table["fit"].eq(True)
    return table.fillna({"score": 0.0}).rename(columns={"nearest": "nearest_tumour"})


def cautions(shared: Mapping[str, Shared], table: pd.DataFrame) -> list[str]:
    """Return what limits the ratings in `table`."""
    warnings = []
    for name in table["assay"].dropna().unique():
        assay = shared[name].assay
        if assay.recipe.scale == "zscore":
            warnings.append(
                f"{name} is centred gene by gene, which removes what marks a tissue, so a line "
                "from another tissue may pass. Uncentred values give a stricter verdict."
            )
        if assay.kind in ("mutations", "copy_number"):
            warnings.append(
                f"Some lines are rated on {name} alone, which says little about their tissue. "
                "Expression gives a surer verdict."
            )
    return warnings
