"""Read query samples, and put each on the scale of the training cohort."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.special import ndtr

from raypipe.config.kinds import KINDS
from raypipe.config.study import AssayInput, Inputs
from raypipe.data.annotation import Annotation, namespace
from raypipe.data.assays import gather
from raypipe.data.clinical import Clinical
from raypipe.data.cohort import Assay, Outcomes, partners
from raypipe.data.features import name_rows, naming
from raypipe.data.measurements import without_clinical_features
from raypipe.data.mutations import mask_panels, mask_unsequenced
from raypipe.data.outcomes import build_outcomes
from raypipe.data.readers import orient, read_assays, read_names
from raypipe.data.samples import loose_keys
from raypipe.data.scales import LARGEST_LOG, RANGES, missing_codes
from raypipe.data.selection import match_samples
from raypipe.data.transforms import BatchEffects, Recipe
from raypipe.errors import InputError
from raypipe.io.audit import Audit
from raypipe.io.matrix import Matrix
from raypipe.notes import listing, note
from raypipe.prediction.discriminant import BLOCK
from raypipe.stats.ranks import match_quantiles
from raypipe.stats.scaling import moments, row_blocks

MIN_GROUP = 3
"""No mean over fewer patients is kept, since it would be nearly one patient's measurement."""

MIN_RANKED = 30
AS_FITTED, RANKS = "as fitted", "ranks"
_LINEAR, _AS_GIVEN = ("counts", "tpm", "linear"), ("log", "m", "zscore", "none")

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


class Converted(NamedTuple):
    """Samples on the fitted scale.

    Attributes
    ----------
    read_as, off_scale
        How each was read, and whether no reading of it was credible.
    relative
        Whether each one's values lie around 0, as ratios and z-scores do.
    centred
        Whether each feature had been centred on these very samples.
    """

    values: np.ndarray
    read_as: np.ndarray
    off_scale: np.ndarray
    relative: np.ndarray
    centred: bool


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
    aliases
        The features' other names, from the tables that the run had.
    """

    kind: str
    features: list[str]
    recipe: Recipe
    batch: BatchEffects | None
    mean: np.ndarray
    sd: np.ndarray
    fewest: int
    farthest: np.ndarray
    aliases: Mapping[str, str] = field(default_factory=dict)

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
        return replace(frozen, farthest=distances.max(axis=0), aliases=assay.aliases)

    def departures(self, values: np.ndarray) -> np.ndarray:
        """Return how far each sample is from the cohort in three ways, in features' SDs.

        They are its level, its spread, and its slope on the features' means.
        """
        gaps, filled = np.isnan(values), values.astype(float)
        mean, variance = self.mean.astype(float), np.square(self.sd, dtype=float)
        filled[gaps], some = 0, gaps.any(axis=0)
        lacking, terms = gaps[:, some], np.column_stack([mean, mean**2, variance])
        counts = (len(mean) - lacking.sum(axis=1)).clip(1)
        level, squares, noise = (terms.sum(axis=0) - lacking @ terms[some]).T / counts
        own, between = filled.sum(axis=1) / counts, (squares - level**2).clip(1e-12)
        noise = noise.clip(0)  # A sample without any value leaves only rounding.
        spread = np.sqrt((np.vecdot(filled, filled) / counts - own**2).clip(0))
        tilt = (filled @ mean / counts - own * level - between) / np.sqrt(between + noise)
        apart = np.column_stack([own - level, spread - np.sqrt(between + noise), tilt])
        return np.abs(apart) / np.sqrt(max(variance.mean(), 1e-12))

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
    ) -> Converted:
        """Transform each sample as the fitted ones were, or else by what makes it comparable.

        Parameters
        ----------
        raw, positions
            All the features of the new samples, and the column of each of `features`, or -1.
        scale
            What the user states of `raw`.
        """
        if self.recipe.zeros_undetected:
            raw = np.where(raw == 0, np.float32(np.nan), raw)
        blocks = [
            self._converted(raw[rows], positions, scale, None if batches is None else batches[rows])
            for rows in (slice(start, start + BLOCK) for start in range(0, len(raw), BLOCK))
        ]
        values, read_as, off_scale, relative = map(np.concatenate, zip(*blocks, strict=True))
        del blocks
        levels = self.recipe.scale != "binary" and not KINDS[self.kind].alterations
        centred = levels and _centred_on_itself(raw, positions[positions >= 0])
        return Converted(values, read_as, off_scale, relative, centred)

    def _converted(
        self, raw: np.ndarray, positions: np.ndarray, scale: str, batches: np.ndarray | None
    ) -> tuple[np.ndarray, ...]:
        """Return the fields of `Converted` that each sample has by itself."""
        known = _picked(raw, positions)
        counts = (~np.isnan(known)).sum(axis=1)
        read_as, plain = np.full(len(raw), AS_FITTED, object), np.zeros(len(raw), bool)
        if self.recipe.scale == "binary":
            return self.recipe.apply(known), read_as, plain, plain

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
                recipe = Recipe(other, centred=self.recipe.centred, reference=self.recipe.reference)
                tried, valid = self._applied(recipe, known[rows], whole[rows])
                distance = np.where(valid, self._distance(corrected(tried, rows)), np.inf)
                rows, tried, distance = (a[distance < best[rows]] for a in (rows, tried, distance))
                values[rows], best[rows], read_as[rows] = tried, distance, other
            rankable = (counts >= MIN_RANKED) & KINDS[self.kind].abundance
            settled = best <= 1
        if (rows := np.flatnonzero(rankable & ~settled & (counts > 0))).size:
            values[rows] = corrected(self.by_rank(known[rows]), rows)
            read_as[rows] = RANKS
        off_scale = ~settled & ~rankable
        _, level, variance = moments(known.T)
        relative = level**2 < variance / 2
        if self.recipe.scale == "zscore" and np.median(self.mean - self.sd) < 0:
            levels = (counts >= MIN_RANKED) & ~relative
            off_scale |= levels & (~settled | bool(self.recipe.quantiles))
            # Ranks would hide that ratios and z-scores differ in their spread.
            spread = np.sqrt(variance / np.mean(self.sd**2)).clip(1e-6)
            off_scale |= (counts >= MIN_RANKED) & (np.abs(np.log(spread)) > np.log(3))
        return values, read_as, off_scale & (counts > 0), relative

    def by_rank(self, values: np.ndarray) -> np.ndarray:
        """Give each sample the cohort's distribution over the features that it has."""
        return by_rank(values, self.mean, self.sd, [] if self._was_cut else self.recipe.quantiles)

    @property
    def _was_cut(self) -> bool:
        """Whether `max_features` dropped some of the features that the recipe saw."""
        if self.recipe.n_features is None:
            return len(self.features) == Inputs.model_fields["max_features"].default
        return len(self.features) < self.recipe.n_features

    def _other_scales(self, stated: str) -> list[str]:
        """Return the scales that a plain formula takes to the one that the recipe ends on."""
        scales = KINDS[self.kind].scales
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
        if recipe.scale in _LINEAR and raw.shape[1] == len(self.mean):
            # Scaled to a common depth, log values could pass for counts.
            large = (raw[:, self.mean > np.log2(LARGEST_LOG)] > 0).sum(axis=1) >= MIN_RANKED
            valid &= ~large | (raw > LARGEST_LOG).any(axis=1)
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


def _centred_on_itself(values: np.ndarray, columns: np.ndarray) -> bool:
    """Tell whether the columns' means or medians are nearer 0 than sampling would leave them."""
    counts, mean, variance = moments(values)
    if not len(varied := columns[((counts > 2) & (variance > 0))[columns]]):
        return False
    errors = np.abs(mean[varied]) * np.sqrt(counts[varied] / variance[varied])
    above, below = (values > 0).sum(axis=0)[varied], (values < 0).sum(axis=0)[varied]
    halved = (np.abs(above - below) <= 1) & (below > 0)
    return bool(np.median(errors) < 0.2 or halved.mean() > 0.95)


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


def read_query_samples(study: Inputs, frozen: Mapping[str, FrozenAssay]) -> QuerySamples:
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
        note("assay_not_classified", assay=name)
        for name in study.assays
        if name not in pairs.values()
    ]
    study = study.model_copy(update={"assays": {n: study.assays[n] for n in pairs.values()}})
    annotation, clinical = Annotation(study.annotation, audit), Clinical(study.clinical, audit)
    by_gene = any(
        KINDS[assay.kind].segmented
        and naming(assay.kind, pd.Index(assay.features), annotation) == "gene"
        for assay in frozen.values()
    )
    matrices = read_assays(study, annotation, audit, needs_genes=by_gene)
    for name, own in pairs.items():
        matrices[own] = _oriented(matrices[own], frozen[name])
    matrices = orient(matrices, annotation.genes.names, clinical.possible_names)
    for own, spec in study.assays.items():
        if KINDS[spec.kind].binary:
            mask_unsequenced(own, spec, read_names(spec.sequenced, audit), matrices[own], audit)
    columns, table = match_samples(study, matrices, clinical, audit, every_assay=False)
    matrices, table = without_clinical_features(
        study, matrices, columns, clinical, table, annotation.genes.names, audit
    )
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
        assays[name] = frozen[name].convert(raw, positions, scale=spec.scale, batches=batches)
    outcomes = build_outcomes(study, clinical, table, audit)
    return QuerySamples(table.index.tolist(), assays, outcomes, audit)


def _oriented(matrix: Matrix, frozen: FrozenAssay) -> Matrix:
    """Settle the orientation by the fitted features, which works for a single sample too."""
    if matrix.features_in_rows is not None:
        return matrix
    names = [*frozen.features, *frozen.aliases]
    rows, columns = (axis.isin(names).sum() for axis in (matrix.rows, matrix.columns))
    if max(rows, columns) < min(len(frozen.features) / 10, MIN_RANKED) or rows == columns:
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
            audit.warnings.append(note("run_had_no_batches"))
        return None
    names = pd.Series("", table.index, object)
    if study.batch:
        names = clinical.column(table, study.batch, "batch").fillna("")
        # Whether 01 became batch 1 depended on the other rows of the run's table.
        loose = loose_keys(names).map(dict(zip(loose_keys(fitted), fitted, strict=True)))
        names = names.where(names.isin(fitted), loose.to_numpy())
    if (strangers := ~names.isin(fitted)).any():
        audit.warnings.append(note("batch_not_fitted", values=fitted, n=strangers.sum()))
    return names.fillna("").to_numpy(str)


def _named_apart(names: pd.Series, fitted: pd.Series) -> bool:
    few = names.isin(fitted).sum() < min(len(names), len(fitted)) / 10
    return bool(few) and namespace(names) != namespace(fitted)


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
    fitted, mutations = pd.Series(frozen.features), KINDS[spec.kind].binary
    what = naming(spec.kind, matrix.rows, annotation)

    def named() -> tuple[pd.Series, pd.Series]:
        names = name_rows(name, spec, matrix, what, annotation, audit)
        if what == "gene" and frozen.aliases:
            names = names.where(names.isin(fitted), names.map(frozen.aliases).fillna(names))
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
    values[np.isin(values, missing_codes(values, spec.kind) if values.size else [])] = np.nan
    positions = pd.Index(features).get_indexer(pd.Index(wanted))
    found = note("features_found", assay=name, n=(positions >= 0).sum(), n_features=len(fitted))
    audit.note("Assays", found)
    if (positions >= 0).sum() < min(MIN_RANKED, len(fitted) / 10):
        examples = {"fitted": frozen.features[:2], "given": features[:2]}
        audit.warnings.append(note("few_features_found", finding=found, **examples))
    return values, positions
