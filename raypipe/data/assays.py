"""From the raw values of one assay to an `Assay`: transformed, filtered and linked to genes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from math import ceil
from typing import cast

import numpy as np
import pandas as pd

from raypipe.config.kinds import KINDS
from raypipe.config.study import AssayInput, Inputs
from raypipe.data import scales
from raypipe.data.cohort import Assay
from raypipe.data.features import Links, tidy_links
from raypipe.data.transforms import (
    MIN_QUANTILE_FEATURES,
    Recipe,
    faint_features,
    fit_batch_effects,
    fit_recipe,
)
from raypipe.errors import InputError
from raypipe.io import spill
from raypipe.io.audit import Audit
from raypipe.io.matrix import Matrix
from raypipe.io.parallel import Spread
from raypipe.io.spill import Values
from raypipe.notes import listing, note
from raypipe.stats.matching import equal_rows
from raypipe.stats.scaling import moments

MIN_MUTATED_SHARE = 0.03
MIN_VARYING_SHARE = 0.02
MIN_OBSERVED_SHARE = 0.2


def gather(
    raw: Values, names: pd.Series, columns: np.ndarray, *, any_of: bool
) -> tuple[pd.Series, np.ndarray]:
    """Return the sorted names and their values, shape ``(len(columns), n_names)``.

    `names` is indexed by the rows of `raw`. Rows that share a name are averaged or, with
    `any_of`, reduced to their largest value.
    """
    features, values = _gather(raw, names, columns, any_of, in_memory=True)
    return features, values[:]


def _gather(
    raw: Values, names: pd.Series, columns: np.ndarray, any_of: bool, *, in_memory: bool
) -> tuple[pd.Series, Values]:
    codes, features = pd.factorize(names, sort=True)
    order = np.argsort(codes, kind="stable")
    rows, sizes = names.index.to_numpy()[order], np.bincount(codes)
    first = rows[np.cumsum(sizes) - sizes]
    values = spill.select(raw.T, columns, first, in_memory=in_memory)

    repeated = sizes > 1
    members, starts = rows[np.repeat(repeated, sizes)], np.cumsum(sizes[repeated]) - sizes[repeated]
    for start in range(0, len(columns) if repeated.any() else 0, 64):
        block = raw[np.ix_(members, columns[start : start + 64])]
        if any_of:
            merged = np.fmax.reduceat(block, starts)
        else:
            counts = np.add.reduceat(~np.isnan(block), starts, dtype=np.int32)
            totals = np.add.reduceat(np.nan_to_num(block), starts, dtype=np.float64)
            merged = np.where(counts > 0, totals / np.maximum(counts, 1), np.nan)
        values[start : start + 64, repeated] = merged.T
    return pd.Series(features), values


def first_equal(values: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Return for each feature the first one `among` the chosen with the very same values."""
    first = np.arange(values.shape[1])
    # A checksum leaves few features to compare in full.
    checksum = np.zeros(values.shape[1], np.uint64)
    for block in np.array_split(values.view(np.uint32), min(8, len(values))):
        checksum = checksum * np.uint64(1_000_003) + block.sum(axis=0, dtype=np.uint64)
    chosen = np.flatnonzero(among)
    suspects = chosen[pd.Index(checksum[chosen]).duplicated(keep=False)]
    twins = equal_rows(values[:, suspects].T)
    first[suspects] = suspects[twins.first[twins.kind]]
    return first


@dataclass(frozen=True)
class RawAssay:
    """The values of one assay as its `file` has them, shape ``(n_samples, n_features)``."""

    name: str
    file: str
    samples: pd.Index
    features: pd.Series
    values: Values


def raw_assay(
    name: str, inputs: Inputs, matrix: Matrix, names: pd.Series, columns: pd.Series
) -> RawAssay:
    """Gather the `columns` of a matrix, by sample. Values that will be cut may stay on disk."""
    binary, columns = KINDS[inputs.assays[name].kind].binary, columns.sort_index()
    whole = binary or names.nunique() <= inputs.max_features
    features, values = _gather(matrix.values, names, columns.to_numpy(), binary, in_memory=whole)
    return RawAssay(name, matrix.name, columns.index, features, values)


@dataclass(frozen=True)
class Transformed:
    """An assay on the samples that have it, cut to its most variable features.

    `faults` marks the features that say too little to inform subtypes, by reason.
    """

    features: pd.Series
    values: np.ndarray
    faults: dict[str, np.ndarray]
    recipe: Recipe


def transform_assay(
    raw: RawAssay, inputs: Inputs, batches: pd.Series | None, audit: Audit, spread: Spread = map
) -> Transformed:
    """Transform the values in place, and keep at most `max_features` of them."""
    spec, features, values = inputs.assays[raw.name], raw.features, raw.values
    for code in scales.missing_codes(values, spec.kind):
        n_coded = _blank_out(values, partial(np.equal, code))
        audit.note("Assays", note("missing_code", assay=raw.name, code=code, n=n_coded))
    # The samples are compared first, as the cells of those on another scale would pass for strays.
    _require_one_scale(raw, spec, batches, audit)
    scale = scales.guess_scale(values, spec.kind) if spec.scale == "auto" else spec.scale
    if spec.scale != "none":
        _remove_strays(raw, spec, scale, audit)
    cut = len(features) > inputs.max_features and scale != "binary"
    recipe = fit_recipe(values, spec.kind, scale, spec.normalize, cut=cut)
    if recipe.zeros_undetected:
        _blank_out(values, partial(np.equal, 0))
    if scale == "binary":
        recipe.apply_in_place(values)
        return Transformed(features, values[:], _faults(values, recipe), recipe)

    faults = _faults(values, recipe)  # Normalising makes a constant feature vary.
    if spec.normalize != "none":
        faults["detected mostly in the deeper samples"] = faint_features(values, spec.kind, recipe)
    recipe.apply_in_place(values, spread)
    if cut:
        usable = ~np.logical_or.reduce(list(faults.values()))
        variance = moments(cast(np.ndarray, values)).variance  # It reads only blocks of rows.
        best = np.argsort(-variance * usable, kind="stable")[: inputs.max_features]
        audit.note("Dropped", note("assay_cut", assay=raw.name, n=len(best), total=len(features)))
        best.sort()
        features = features[best].reset_index(drop=True)
        values = spill.select(values, np.arange(len(values)), best, in_memory=True)
        faults = {reason: fault[best] for reason, fault in faults.items()}
        if recipe.reference:  # New samples will have only the features that are kept.
            reference = [recipe.reference[at] for at in best]
            recipe = replace(recipe, reference=reference, n_features=len(best))
            recipe.match_reference(values)
    return Transformed(features, np.ascontiguousarray(values), faults, recipe)


def _blank_out(values: Values, test: Callable[[np.ndarray], np.ndarray]) -> int:
    """Turn the cells that pass a test into gaps, and count them."""
    count = 0
    for rows in spill.row_slices(values):
        if (found := test(block := values[rows])).any():
            values[rows] = np.where(found, np.nan, block)
            count += int(found.sum())
    return count


def _require_one_scale(
    raw: RawAssay, spec: AssayInput, batches: pd.Series | None, audit: Audit
) -> None:
    """Refuse samples on two scales, unless the study states the scale or corrects for them."""
    wide = len(raw.features) >= MIN_QUANTILE_FEATURES and spec.normalize == "auto"
    mixed = scales.mixed_scales(raw.values, spec.kind, ranked=wide or spec.normalize == "quantile")
    if mixed is None:
        return
    first, second = raw.samples[mixed.first], raw.samples[mixed.second]
    finding = note(
        "mixed_scales",
        assay=raw.name,
        n=len(first),
        samples=first,
        others=len(second),
        terms=[mixed.first_holds, mixed.second_holds],
    )
    corrected = batches is not None and not batches[first].isin(batches[second]).any()
    if spec.scale == "auto" and not corrected:
        raise InputError(
            f"{raw.file}: {finding} Put them on one scale, or list one group in `samples.skip`. "
            f"If they are on one scale, state it in `assays.{raw.name}.scale`."
        )
    audit.warnings.append(finding)


def _remove_strays(raw: RawAssay, spec: AssayInput, scale: str, audit: Audit) -> None:
    """Turn the few cells that cannot be on the scale into gaps, and name them."""
    values, (least, most) = raw.values, scales.credible_range(raw.values, spec.kind, scale)
    low, high = spill.value_range(values)
    if not (low < least or high > most):
        return

    def is_stray(block: np.ndarray) -> np.ndarray:
        return (block < least) | (block > most)

    cells = [
        note("cell", gene=raw.features[j], samples=raw.samples[i], values=f"{values[i, j]:g}")
        for i, j in islice(spill.find(values, is_stray), 5)
    ]
    n_strays = _blank_out(values, is_stray)
    if spec.scale != "auto" and n_strays > max(1, scales.MAX_STRAY_SHARE * values.size):
        raise InputError(
            f"{raw.file}: `assays.{raw.name}.scale` is {scale}, but the values run from {low:.4g} "
            f"to {high:.4g}. Correct the setting, or remove it to have the scale detected."
        )
    audit.warnings.append(note("stray_cells", assay=raw.name, n=n_strays, term=scale, cells=cells))


def _faults(values: Values, recipe: Recipe) -> dict[str, np.ndarray]:
    """Return the features that are too rare or too constant to inform subtypes, by reason."""
    (low, high), n_samples = spill.extremes(values), len(values)
    observed, above, below = np.zeros((3, values.shape[1]), np.int32)
    for block in spill.blocks(values):
        observed += (block == block).sum(axis=0, dtype=np.int32)
        above += (block > low).sum(axis=0, dtype=np.int32)
        below += (block < high).sum(axis=0, dtype=np.int32)
    varying = np.minimum(above, below)  # The samples that are not at the commoner extreme
    faults = {
        "mostly missing": observed < MIN_OBSERVED_SHARE * n_samples,
        "constant": (varying == 0) & (n_samples > 1),
    }
    if recipe.scale == "binary":
        least = max(ceil(MIN_MUTATED_SHARE * n_samples), 3 if n_samples >= 30 else 1)
        return faults | {f"mutated in fewer than {least} samples": varying < least}
    return faults | {"nearly constant": varying < int(MIN_VARYING_SHARE * n_samples)}


def finish_assay(
    name: str,
    inputs: Inputs,
    data: Transformed,
    links: Links,
    measured: np.ndarray,
    batches: pd.Series | None,
    audit: Audit,
) -> Assay:
    """Choose the features for discovery, correct for batches, and give every sample a row."""
    values, transform = data.values, data.recipe.describe()
    values[np.isnan(values)] = np.nan  # One bit pattern for every gap.
    faults = dict(data.faults)
    if inputs.sex_chromosomes == "exclude":
        faults = {"on a sex chromosome": links.sex != ""} | faults
    discovery = ~np.logical_or.reduce(list(faults.values()))
    keeper = first_equal(values, discovery & (len(values) > 2))
    faults["identical to another"] = keeper != np.arange(len(keeper))
    inherited = links.genes[faults["identical to another"][links.genes["feature"]]]
    inherited = inherited.assign(feature=keeper[inherited["feature"]])
    genes = tidy_links(pd.concat([links.genes, inherited])) if len(inherited) else links.genes

    discovery[:] = True
    for reason, fault in faults.items():
        if (new := fault & discovery).any():
            examples = listing(data.features[new], 4)
            audit.note(
                "Dropped",
                note("features_left_out", assay=name, n=new.sum(), term=reason, genes=examples),
            )
        discovery &= ~fault

    effects = None
    if batches is not None and data.recipe.scale != "binary":
        own = batches[measured]
        effects = fit_batch_effects(values, own.to_numpy())
        values = effects.remove(values, own.to_numpy())
        transform += f", corrected for {own.nunique()} batches"
    gaps = sum(np.isnan(block).sum() for block in spill.blocks(values)) / values.size
    code = "assay_summary_with_gaps" if gaps else "assay_summary"
    counts = {"n": len(discovery), "discovery": discovery.sum(), "gaps": gaps}
    audit.note("Assays", note(code, assay=name, term=transform, **counts))
    if not measured.all():
        everyone = np.full((len(measured), values.shape[1]), np.nan, np.float32)
        everyone[measured] = values
        values = everyone
    kind = inputs.assays[name].kind
    return Assay(
        kind, data.features.tolist(), values, discovery, genes, transform, data.recipe, effects
    )
