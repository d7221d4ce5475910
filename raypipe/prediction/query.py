"""Read query samples, and put them on the scale of the training cohort.

It is the one step that looks at several samples. It is fitted once, to a cohort with about the
training cohort's mix of subtypes, and saved as a table that then serves for single samples.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.special import ndtr

from raypipe.config.study import AssayInput, Inputs
from raypipe.data.annotation import Annotation, namespace
from raypipe.data.assays import gather
from raypipe.data.clinical import Clinical
from raypipe.data.cohort import Assay, Outcomes, partners
from raypipe.data.features import name_rows, naming
from raypipe.data.mutations import mask_panels
from raypipe.data.outcomes import build_outcomes
from raypipe.data.readers import orient, read_assays
from raypipe.data.samples import loose_keys
from raypipe.data.scales import RANGES
from raypipe.data.selection import match_samples
from raypipe.data.transforms import ABUNDANCES, BatchEffects, Recipe
from raypipe.errors import InputError
from raypipe.io.audit import Audit
from raypipe.io.files import Source
from raypipe.io.matrix import Matrix
from raypipe.io.tables import open_table, read_columns, to_numbers
from raypipe.notes import listing
from raypipe.stats.ranks import match_quantiles
from raypipe.stats.scaling import moments, row_blocks

_KNOTS = 128


def by_rank(
    values: np.ndarray, mean: np.ndarray, sd: np.ndarray, quantiles: Sequence[float]
) -> np.ndarray:
    """Give each row the cohort's distribution over the features that it has. Each needs one.

    That distribution is a mixture of a normal one for each feature, so a panel of highly expressed
    genes stays high. If the cohort was normalised to `quantiles`, the mixture only carries a rank
    among some features to the rank among all, and a complete row gets those quantiles.
    """
    values, sd = values.copy(), sd.clip(1e-6)
    grid = np.linspace((mean - 3 * sd).min(), (mean + 3 * sd).max(), _KNOTS)
    below = ndtr((grid - mean[:, None]) / sd[:, None])
    targets = below.mean(axis=0) if quantiles else grid
    for block in row_blocks(values):
        seen = ~np.isnan(block)
        counts = seen.sum(axis=1, keepdims=True)
        shares = match_quantiles(block, np.array([0.0, 1.0])).clip(0.1 / counts, 1 - 0.1 / counts)
        cumulative = seen @ below / counts
        # Each row gets a stretch of its own, so that one call interpolates them all.
        apart = 2 * np.arange(len(block))[:, None]
        shares = shares.clip(cumulative[:, :1], cumulative[:, -1:]) + apart
        block[:] = np.interp(shares, (cumulative + apart).ravel(), np.tile(targets, len(block)))
        if quantiles:
            block[:] = np.interp(block, np.linspace(0, 1, len(quantiles)), quantiles)
    return values


MIN_GROUP = 3
"""No mean over fewer patients is kept, since it would be nearly one patient's measurement."""

MIN_RANKED = 30
AS_FITTED, RANKS = "as fitted", "ranks"
_LINEAR, _AS_GIVEN = ("counts", "tpm", "linear"), ("log", "m", "zscore", "none")
_CONVERTIBLE = {"methylation": ("beta", "percent", "m"), "copy_number": ("copies", "none")}
_NEGATIVE_LEVELS = 0.1
"""A sample with a smaller share of negative values holds levels, and no z-scores."""


class Converted(NamedTuple):
    """Samples on the fitted scale, how each was read, and whether no reading of it was credible."""

    values: np.ndarray
    read_as: np.ndarray
    off_scale: np.ndarray


@dataclass(frozen=True)
class FrozenAssay:
    """An `Assay` without its samples.

    Attributes
    ----------
    mean, sd
        Of each transformed feature.
    fewest
        The fewest values that a fitted sample had.
    farthest
        The largest of each of the fitted samples' `departures`.
    """

    kind: str
    features: list[str]
    recipe: Recipe
    batch: BatchEffects | None
    mean: np.ndarray
    sd: np.ndarray
    fewest: int
    farthest: np.ndarray

    @classmethod
    def of(cls, assay: Assay) -> Self:
        """Summarise a fitted assay."""
        counts, mean, variance = moments(assay.values)
        many, rows = counts >= MIN_GROUP, (~np.isnan(assay.values)).sum(axis=1)
        mean = np.where(many, mean, np.average(mean, weights=counts)).astype(np.float32)
        sd = (np.sqrt(variance) * many).astype(np.float32)
        fewest = int(rows[rows > 0].min())
        frozen = cls(
            assay.kind, assay.features, assay.recipe, assay.batch, mean, sd, fewest, np.zeros(3)
        )
        distances = np.concatenate([frozen.departures(block) for block in row_blocks(assay.values)])
        return replace(frozen, farthest=distances.max(axis=0))

    def to_parts(self) -> dict[str, Any]:
        """Return named arrays and JSON values."""
        batch = {f"batch_{k}": v for k, v in vars(self.batch).items()} if self.batch else {}
        return {**vars(self), "recipe": asdict(self.recipe), "batch": bool(batch), **batch}

    @classmethod
    def from_parts(cls, parts: Mapping[str, Any]) -> Self:
        """Invert `to_parts`."""
        fields = {name: parts[name] for name in cls.__dataclass_fields__}
        effects = (parts[f"batch_{name}"] for name in BatchEffects.__dataclass_fields__)
        batch = BatchEffects(*effects) if parts["batch"] else None
        return replace(cls(**fields), recipe=Recipe(**parts["recipe"]), batch=batch)

    def departures(self, values: np.ndarray) -> np.ndarray:
        """Return how far each sample is from the cohort in three ways, in features' SDs.

        They are its level, its spread, and its slope on the features' means.
        """
        seen = ~np.isnan(values)
        mean, variance = self.mean.astype(float), np.square(self.sd, dtype=float)
        filled, counts = np.where(seen, values, 0).astype(float), seen.sum(axis=1).clip(1)
        level, squares, noise = (seen @ np.column_stack([mean, mean**2, variance])).T / counts
        own, between = filled.sum(axis=1) / counts, (squares - level**2).clip(1e-12)
        spread = np.sqrt((np.vecdot(filled, filled) / counts - own**2).clip(0))
        tilt = (filled @ mean / counts - own * level - between) / np.sqrt(between + noise)
        gaps = np.column_stack([own - level, spread - np.sqrt(between + noise), tilt])
        return np.abs(gaps) / np.sqrt(max(variance.mean(), 1e-12))

    def _distance(self, values: np.ndarray) -> np.ndarray:
        """Return the worst departure, as a share of what is allowed."""
        counts = (~np.isnan(values)).sum(axis=1, keepdims=True).clip(1)
        return (self.departures(values) / (1.5 * self.farthest + 3 / np.sqrt(counts))).max(axis=1)

    def convert(
        self,
        raw: np.ndarray,
        positions: np.ndarray,
        *,
        scale: str = "auto",
        batches: np.ndarray | None = None,
        ranked: bool = False,
    ) -> Converted:
        """Transform each sample as the fitted ones were, or else by what makes it comparable.

        Parameters
        ----------
        raw, positions
            All the features of the new samples, and the column of each of `features`, or -1.
        scale
            What the user states of `raw`.
        ranked
            Read abundances by their ranks even where their scale looks right.
        """
        known = _picked(raw, positions)
        counts = (~np.isnan(known)).sum(axis=1)
        read_as, plain = np.full(len(raw), AS_FITTED, object), np.zeros(len(raw), bool)
        if self.recipe.scale == "binary":
            return Converted(self.recipe.apply(known), read_as, plain)

        def corrected(values: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
            if self.batch is None or batches is None:
                return values
            fitted = np.isin(batches[rows], self.batch.names)
            values[fitted] = self.batch.remove(values[fitted], batches[rows][fitted])
            return values

        # Depth, ranks and mean count over the features that they counted at fitting.
        width = self.recipe.n_features or raw.shape[1]
        uncut = self._was_cut and abs(raw.shape[1] / width - 1) < 0.1
        whole = (counts >= self.fewest) & (uncut or not self._was_cut)
        values, valid = self._applied(self.recipe, known, whole)
        if uncut:
            wide = self._applied(self.recipe, raw[whole], whole[whole])[0]
            values[whole] = _picked(wide, positions)
        values = corrected(values)
        if self.recipe.quantiles:
            settled, rankable = valid & whole, ~plain
        else:
            best = np.where(
                valid & _alike(scale, self.recipe.scale), self._distance(values), np.inf
            )
            for other in self._other_scales(scale):
                rows = np.flatnonzero(best > 1)
                recipe = Recipe(other, centred=self.recipe.centred)
                tried, valid = self._applied(recipe, known[rows], whole[rows])
                distance = np.where(valid, self._distance(corrected(tried, rows)), np.inf)
                rows, tried, distance = (a[distance < best[rows]] for a in (rows, tried, distance))
                values[rows], best[rows], read_as[rows] = tried, distance, other
            rankable = (counts >= MIN_RANKED) & (self.kind in ABUNDANCES)
            settled = (best <= 1) & ~(rankable & ranked)
        if (rows := np.flatnonzero(rankable & ~settled & (counts > 0))).size:
            quantiles = [] if self._was_cut else self.recipe.quantiles
            values[rows] = corrected(by_rank(known[rows], self.mean, self.sd, quantiles), rows)
            read_as[rows] = RANKS
        off_scale = ~settled & ~rankable
        if self.recipe.scale == "zscore" and np.median(self.mean - self.sd) < 0:
            levels = (counts >= MIN_RANKED) & ((known < 0).sum(axis=1) < _NEGATIVE_LEVELS * counts)
            off_scale |= levels & (~settled | bool(self.recipe.quantiles))
        return Converted(values, read_as, off_scale & (counts > 0))

    @property
    def _was_cut(self) -> bool:
        """Whether `max_features` dropped some of the features that the recipe saw."""
        if self.recipe.n_features is None:
            return len(self.features) == Inputs.model_fields["max_features"].default
        return len(self.features) < self.recipe.n_features

    def _other_scales(self, stated: str) -> list[str]:
        """Return the scales that a plain formula takes to the one that the recipe ends on."""
        scales = _CONVERTIBLE.get(self.kind, ("linear", "log"))
        if self.recipe.scale not in (*scales, *_LINEAR):
            return []
        return [scale for scale in scales if _alike(stated, scale)]

    def _applied(
        self, recipe: Recipe, raw: np.ndarray, whole: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the transformed values, and which samples lie in the range of the scale.

        A sample that is not `whole` gets the depth and the mean that its features have here.
        """
        least, most = RANGES.get(recipe.scale, (-np.inf, np.inf))
        valid = np.asarray(~((raw < least) | (raw > most)).any(axis=1))
        raw = raw.clip(least, most)
        if whole.all():
            return recipe.apply(raw), valid
        values = np.full_like(raw, np.nan)
        values[whole] = recipe.apply(raw[whole])
        if not recipe.quantiles:
            part = raw[~whole]
            seen = ~np.isnan(part)
            if recipe.depth:
                expected = np.exp2(
                    self.mean + np.log(2) / 2 * self.sd.clip(max=2) ** 2, dtype=float
                )
                depths = recipe.depth * (seen @ expected) / expected.sum()
                part = part * (depths / np.nansum(part, axis=1, dtype=float).clip(1))[:, None]
            values[~whole] = replace(recipe, depth=None).apply(part)
            if recipe.centred:
                values[~whole] += (seen @ self.mean / seen.sum(axis=1).clip(1))[:, None]
        return values, valid


def _picked(values: np.ndarray, positions: np.ndarray) -> np.ndarray:
    picked = values.take(positions, axis=1)
    picked[:, positions < 0] = np.nan
    return picked


def _alike(stated: str, scale: str) -> bool:
    groups = (_LINEAR, _AS_GIVEN)
    return stated in ("auto", scale) or any({stated, scale} <= set(group) for group in groups)


@dataclass(frozen=True)
class QuerySamples:
    """Samples with the assay names, the features and the scale of a fitted cohort."""

    samples: list[str]
    assays: dict[str, Converted]
    outcomes: Outcomes
    audit: Audit

    @property
    def sample_assays(self) -> pd.DataFrame:
        """A table of which assays each sample has."""
        has = {f"has_{n}": ~np.isnan(assay.values).all(axis=1) for n, assay in self.assays.items()}
        return pd.DataFrame({"sample": self.samples, **has})


def read_query_samples(
    study: Inputs, frozen: Mapping[str, FrozenAssay], *, ranked: bool = False
) -> QuerySamples:
    """Read the assays of `study` that the fitted cohort had, or raise `InputError`."""
    kinds = {name: assay.kind for name, assay in frozen.items()}
    pairs = partners(kinds, {name: spec.kind for name, spec in study.assays.items()})
    if not pairs:
        raise InputError(
            f"The study has {listing(study.assays)}, and the classifier reads {listing(frozen)}. "
            "Give at least one of those, under the same name."
        )
    audit = Audit()
    audit.warnings += [
        f"The classifier does not read {name}."
        for name in study.assays
        if name not in pairs.values()
    ]
    study = study.model_copy(update={"assays": {n: study.assays[n] for n in pairs.values()}})
    annotation, clinical = Annotation(study.annotation, audit), Clinical(study.clinical, audit)
    by_gene = any(
        assay.kind == "copy_number"
        and naming(assay.kind, pd.Index(assay.features), annotation) == "gene"
        for assay in frozen.values()
    )
    matrices = read_assays(study, annotation, audit, needs_genes=by_gene)
    for name, own in pairs.items():
        matrices[own] = _oriented(matrices[own], frozen[name].features)
    matrices = orient(matrices, annotation.genes.names, clinical.possible_names)
    columns, table = match_samples(study, matrices, clinical, audit, every_assay=False)
    batches = _batches(study, clinical, table, {name: frozen[name] for name in pairs}, audit)

    assays = {}
    for name, own in pairs.items():
        spec, at = study.assays[own], columns[own].reindex(table.index)
        raw, positions = _values(
            own, spec, matrices.pop(own), at.dropna().to_numpy(int), frozen[name], annotation, audit
        )
        if at.hasnans:
            everyone = np.full((len(at), raw.shape[1]), np.nan, np.float32)
            everyone[at.notna()] = raw
            raw = everyone
        assays[name] = frozen[name].convert(
            raw, positions, scale=spec.scale, batches=batches, ranked=ranked
        )
    outcomes = build_outcomes(study, clinical, table, audit)
    return QuerySamples(table.index.tolist(), assays, outcomes, audit)


def _oriented(matrix: Matrix, features: list[str]) -> Matrix:
    """Settle the orientation by the fitted features, which works for a single sample too."""
    if matrix.features_in_rows is not None:
        return matrix
    rows, columns = (axis.isin(features).sum() for axis in (matrix.rows, matrix.columns))
    if max(rows, columns) < len(features) / 10 or rows == columns:
        return matrix
    return replace(matrix, features_in_rows=bool(rows > columns))


def _batches(
    study: Inputs,
    clinical: Clinical,
    table: pd.DataFrame,
    frozen: Mapping[str, FrozenAssay],
    audit: Audit,
) -> np.ndarray | None:
    fitted = sorted({name for one in frozen.values() if one.batch for name in one.batch.names})
    if not fitted:
        if study.batch:
            audit.warnings.append("The run corrected for no batches, so `batch` is not used.")
        return None
    names = pd.Series("", table.index, object)
    if study.batch:
        names = clinical.column(table, study.batch, "batch").fillna("")
        # Whether 01 became batch 1 depended on the other rows of the run's table.
        loose = loose_keys(names).map(dict(zip(loose_keys(fitted), fitted, strict=True)))
        names = names.where(names.isin(fitted), loose.to_numpy())
    if (strangers := ~names.isin(fitted)).any():
        audit.warnings.append(
            f"The run corrected for the batches {listing(fitted)}. {strangers.sum():,} "
            "sample(s) are in none of them by the study's `batch`, and are not corrected."
        )
    return names.fillna("").to_numpy(str)


def _named_apart(names: pd.Series, fitted: pd.Series) -> bool:
    return names.isin(fitted).mean() < 0.5 and namespace(names) != namespace(fitted)


def _values(
    name: str,
    spec: AssayInput,
    matrix: Matrix,
    columns: np.ndarray,
    frozen: FrozenAssay,
    annotation: Annotation,
    audit: Audit,
) -> tuple[np.ndarray, np.ndarray]:
    """Return an assay's raw values, and the column of each fitted feature or -1."""
    fitted, mutations = pd.Series(frozen.features), spec.kind == "mutations"
    what = naming(spec.kind, matrix.rows, annotation)

    def named() -> tuple[pd.Series, pd.Series]:
        names = name_rows(name, spec, matrix, what, annotation, audit)
        if what != "gene" or (found := fitted.isin(names)).all():
            return names, fitted
        # The run may have had another gene table, or none.
        return names, fitted.where(found, annotation.genes.resolve(fitted))

    names, wanted = named()
    if what == "gene" and not annotation.genes.tables and _named_apart(names, wanted):
        annotation.require_genes()
        names, wanted = named()
    if mutations and spec.features is None and not _named_apart(names, wanted):
        # A list of mutations names a gene only if some sample has one in it.
        absent = wanted[~wanted.isin(names)]
        wild_type = np.where(np.isnan(matrix.values).all(axis=0), np.nan, 0).astype(np.float32)
        names = pd.concat([names, absent.set_axis(len(matrix.rows) + np.arange(len(absent)))])
        values = np.vstack([matrix.values, np.tile(wild_type, (len(absent), 1))])
        matrix = replace(matrix, rows=matrix.rows.append(pd.Index(absent)), values=values)
    mask_panels(matrix, spec.panels, spec.sample_panels, audit)
    features, values = gather(matrix.values, names, columns, any_of=mutations)
    positions = pd.Index(features).get_indexer(pd.Index(wanted))
    found = f"{name}: {(positions >= 0).sum():,} of the {len(fitted):,} fitted features were found."
    audit.note("Assays", found)
    if (positions >= 0).mean() < 0.1:
        audit.warnings.append(
            f"{found} The run has {listing(fitted, 2)}, and this study {listing(features, 2)}. If "
            "they are named in different ways, give the run's tables under `annotation`."
        )
    return values, positions


MIN_SAMPLES = 20
_COLUMNS = ["assay", "feature", "gain", "shift", "classifier"]


def fit_calibration(
    frozen: Mapping[str, FrozenAssay], assays: Mapping[str, Converted], classifier: str
) -> pd.DataFrame:
    """Return what gives each feature the training cohort's mean and spread."""
    tables = []
    for name in (name for name in assays if frozen[name].recipe.scale != "binary"):
        (counts, mean, variance), fitted = moments(assays[name].values), frozen[name]
        if counts.max() < MIN_SAMPLES:
            raise InputError(
                f"`calibration: fit` needs {MIN_SAMPLES} samples of {name}, and the study has "
                f"{counts.max():.0f}. Give the calibration.tsv that a larger cohort from the same "
                "platform saved, or leave out `calibration`."
            )
        usable = (counts >= MIN_SAMPLES) & (variance > 1e-8)
        gain = fitted.sd[usable] / np.sqrt(variance[usable])
        features = np.array(fitted.features, object)[usable]
        columns = name, features, gain, fitted.mean[usable] - gain * mean[usable], classifier
        tables.append(pd.DataFrame(dict(zip(_COLUMNS, columns, strict=True))))
    if not tables:
        raise InputError("Mutations need no calibration. Leave out `calibration`.")
    return pd.concat(tables, ignore_index=True)


def read_calibration(source: Source, classifier: str) -> pd.DataFrame:
    """Return a saved calibration, if it was fitted for this classifier."""
    with open_table(source) as file:
        table = read_columns(file, {name: [name] for name in _COLUMNS}, required=_COLUMNS)
    table = table.assign(**{name: to_numbers(table[name], file.name) for name in ("gain", "shift")})
    if (table["classifier"] != classifier).any():
        raise InputError(
            f"{file.name} was fitted for the classifier {listing(table['classifier'].unique())}, "
            f"and this is {classifier}. Fit it again with `calibration: fit`."
        )
    if table.duplicated(["assay", "feature"]).any() or not np.isfinite(
        table[["gain", "shift"]]
    ).all(axis=None):
        raise InputError(
            f"{file.name}: a feature is repeated or lacks a number. Give the table as it was saved."
        )
    return table


def calibrated(
    frozen: Mapping[str, FrozenAssay], assays: Mapping[str, Converted], table: pd.DataFrame
) -> dict[str, Converted]:
    """Apply a calibration. In an assay that it covers, a feature that it lacks becomes a gap."""
    result = dict(assays)
    for name, assay in assays.items():
        if len(own := table[_plain(table["assay"]) == name.lstrip("'")]):
            own = own.set_index(_plain(own["feature"]))[["gain", "shift"]]
            gain, shift = own.reindex(_plain(pd.Series(frozen[name].features))).to_numpy().T
            values = assay.values * gain.astype(np.float32) + shift.astype(np.float32)
            result[name] = assay._replace(values=values, off_scale=np.zeros_like(assay.off_scale))
    return result


def _plain(names: pd.Series) -> pd.Series:
    """Drop the apostrophe that a TSV file has before a name that a spreadsheet would run."""
    return names.str.lstrip("'")
