"""Decide how each sample can be compared with the training cohort, and calibrate a platform."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from raypipe.config.kinds import KINDS
from raypipe.errors import InputError
from raypipe.io.files import Source
from raypipe.io.tables import open_table, read_columns, to_numbers
from raypipe.notes import Note, listing, note
from raypipe.prediction import platforms
from raypipe.prediction.classifier import Classifier, Subtypes
from raypipe.prediction.discriminant import ClassStatistics
from raypipe.prediction.platforms import MIN_COHORT
from raypipe.prediction.query import MIN_RANKED, RANKS, Converted, FrozenAssay
from raypipe.stats.scaling import LIMIT, moments

Asked: TypeAlias = Literal["fit"] | pd.DataFrame | None
"""The study's `calibration`, with a saved one read."""

TRAINING, ALONE, CALIBRATED = "training", "another, within the sample", "another, calibrated"
ERROR, COEXPRESSION, LEVELS, TOO_FEW = "error", "co-expression", "levels", "too few samples"
_COLUMNS = ["assay", "feature", "gain", "shift", "classifier"]
_DEFAULTS = {"noise": 1.0, "error_limit": np.nan, "doubt": 0.0}
_RIVAL = "shift_if_"
_MOST_FOR_LIMIT = 2000
_ANY_COEXPRESSION, _FOREIGN_COEXPRESSION = 0.1, 0.45


@dataclass
class Bridge:
    """One assay of the query samples, as the classifier reads it.

    Attributes
    ----------
    features, columns
        Those that some sample has, as positions in the classifier's statistics and in the assay.
    values, standard
        All of the assay's features on the fitted scale, and the `features` in the model's units.
    checks
        The assay's rows of the table `typicality`. ``fault`` says why a sample cannot be compared.
    foreign
        The samples that do not look like the training cohort's as they are.
    bias, noise
        For each sample, the variance of its platform's error, and that of a calibrated sample
        within its class.
    rivals, doubt
        What to add to a calibrated sample's `standard` if its cohort is nearly all one subtype,
        and how far its call must withstand that.
    """

    frozen: FrozenAssay
    given: Converted
    model: ClassStatistics
    features: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    standard: np.ndarray
    checks: pd.DataFrame
    foreign: np.ndarray
    bias: np.ndarray
    noise: np.ndarray
    rivals: dict[str, np.ndarray] = field(default_factory=dict)
    doubt: float = 0.0

    @property
    def names(self) -> pd.Series:
        """Of the `features`."""
        return pd.Series(np.array(self.frozen.features, object)[self.columns])

    def ranked(self) -> np.ndarray:
        """Return the foreign samples' `features`. Abundances have lost all but their order."""
        values = self.values[self.foreign]
        if KINDS[self.frozen.kind].abundance:
            enough = (~np.isnan(values)).sum(axis=1) >= MIN_RANKED
            rows = slice(None) if enough.all() else enough
            values[rows] = self.frozen.by_rank(values[rows])
            self.checks.loc[np.flatnonzero(self.foreign)[enough], "read_as"] = RANKS
        return values[:, self.columns]

    def refuse(self, fault: str, rows: np.ndarray | None = None) -> None:
        """Mark the foreign samples, or those of them in `rows`."""
        foreign = np.flatnonzero(self.foreign)
        self.checks.loc[foreign if rows is None else foreign[rows], "fault"] = fault


class Bridged(NamedTuple):
    """The assays that some sample has, with the calibration that was fitted to them, if any."""

    assays: dict[str, Bridge]
    calibration: pd.DataFrame | None
    warnings: list[Note]


def bridge(classifier: Classifier, assays: Mapping[str, Converted], asked: Asked) -> Bridged:
    """Take each sample as it is if it can be, else with its cohort, else by its own levels."""
    subtypes = classifier.subtypes
    bridges = {n: _as_given(subtypes, n, assays[n]) for n in subtypes.assays if n in assays}
    measured = {n: one for n, one in bridges.items() if one.frozen.recipe.scale != "binary"}
    if isinstance(asked, pd.DataFrame):
        cohorts = [n for n in measured if (_plain(asked["assay"]) == n.lstrip("'")).any()]
    elif asked == "fit":
        cohorts = list(measured)
        _require_cohort(measured)
    else:
        cohorts = [name for name, one in measured.items() if _is_foreign_cohort(one)]
    for name in cohorts if asked is not None else ():
        bridges[name].foreign = bridges[name].checks["coverage"].to_numpy() > 0
    ranked = {name: one.ranked() for name, one in measured.items() if one.foreign.any()}
    for name in ranked.keys() - cohorts:
        _alone(bridges[name], ranked[name])

    warnings: list[Note] = []
    together = {name: ranked[name] for name in cohorts if name in ranked}
    if isinstance(asked, pd.DataFrame):
        table, fitted = asked, None
    else:
        table = fitted = _fit(classifier, bridges, together, asked == "fit", warnings)
    for name, values in together.items() if table is not None else ():
        _apply(bridges[name], values, table[_plain(table["assay"]) == name.lstrip("'")])
    return Bridged(bridges, fitted, warnings)


def _as_given(subtypes: Subtypes, name: str, assay: Converted) -> Bridge:
    seen, n = ~np.isnan(assay.values)[:, subtypes.columns[name]], len(assay.values)
    present, own = seen.any(axis=0), subtypes.statistics.assay == list(subtypes.assays).index(name)
    features, columns = np.flatnonzero(own)[present], subtypes.columns[name][present]
    model = subtypes.statistics.marginal(features).merged(subtypes.splits[0].members)
    standard = model.standardise(assay.values[:, columns])
    error, most, structure, least = np.full((4, n), np.nan)
    if (limits := subtypes.limits.get(name)) and len(features):
        finest = subtypes.statistics.marginal(features)
        error, structure, counts = platforms.likeness(finest, standard)
        most, least = limits.for_samples(counts, finest.total_loadings(finest.shares).shape[1])
        error = error / limits.typical_error
    checks = pd.DataFrame(
        {
            "coverage": seen.mean(axis=1),
            "read_as": np.where(assay.off_scale, "no known scale", assay.read_as),
            "platform": TRAINING,
            "error": error,
            "error_limit": most,
            "structure": structure,
            "structure_limit": least,
            **dict.fromkeys(("correlation", "coexpression"), np.nan),
            "fault": "",
        }
    )
    foreign = (error > most) | (structure < least) | assay.off_scale | assay.centred
    return Bridge(
        subtypes.assays[name],
        assay,
        model,
        features,
        columns,
        assay.values,
        standard,
        checks,
        foreign & seen.any(axis=1),
        np.zeros(n),
        np.ones(n),
    )


def _is_foreign_cohort(one: Bridge) -> bool:
    """Tell whether most samples are foreign, counting those that show it only together."""
    has = one.checks["coverage"].to_numpy() > 0
    if has.sum() < (enough := max(MIN_COHORT, has.sum() / 2)):
        return False
    foreign = one.foreign | platforms.sharing_an_offset(one.model, one.standard)
    # Centred values have no levels that would give away another tissue, or each foreign sample.
    if one.frozen.recipe.scale == "zscore" and (
        foreign.sum() >= enough or _agreement(one.model, one.standard[has]) < _FOREIGN_COEXPRESSION
    ):
        foreign = has
    if foreign.sum() >= enough:
        one.foreign = foreign
    return bool(foreign.sum() >= enough)


def _agreement(model: ClassStatistics, standard: np.ndarray) -> float:
    """Return the agreement in co-expression of samples that are taken as they are."""
    rule = model.discriminant(np.ones(len(model.assay), bool))
    nearest = rule.log_likelihoods(standard, 1).argmax(axis=1)
    shares = np.bincount(nearest, minlength=len(model.shares)) / len(standard)
    return platforms.coexpression(model, standard, shares).agreement


def _alone(one: Bridge, ranked: np.ndarray) -> None:
    """Read the foreign samples each by its own levels, if they are a platform's."""
    levels = platforms.compare_levels(one.model, ranked)
    alike = (levels.correlation >= platforms.MIN_CORRELATION) & (not one.given.centred)
    usable = alike & ~levels.excess
    rows = np.flatnonzero(one.foreign)[usable]
    one.standard[rows], one.bias[rows] = (
        levels.values[usable].clip(-LIMIT, LIMIT),
        levels.bias[usable],
    )
    one.checks.loc[one.foreign, "correlation"] = levels.correlation
    one.checks.loc[rows, "platform"] = ALONE
    # Ratios and z-scores have no levels to compare, and only a cohort can place them.
    fitted_relative = one.model.mean.std() < 1.5 * np.median(one.model.scale)
    relative = one.given.relative[one.foreign] | one.given.centred | fitted_relative
    misnamed = (one.checks["structure"] < one.checks["structure_limit"]) & ~one.given.off_scale
    misnamed = misnamed.to_numpy()[one.foreign] & one.given.relative[one.foreign] & fitted_relative
    one.refuse(ERROR, ~usable)
    one.refuse(TOO_FEW, ~alike & relative & ~misnamed)


def _require_cohort(assays: Mapping[str, Bridge]) -> None:
    if not assays:
        raise InputError("Mutations need no calibration. Leave out `calibration`.")
    for name, one in assays.items():
        if (n := (one.checks["coverage"] > 0).sum()) < MIN_COHORT:
            raise InputError(
                f"`calibration: fit` needs {MIN_COHORT} samples of {name}, and the study has {n}. "
                "Give the calibration.tsv that a larger cohort from the same platform saved, or "
                "leave out `calibration`."
            )


def _fit(
    classifier: Classifier,
    bridges: Mapping[str, Bridge],
    ranked: Mapping[str, np.ndarray],
    vouched: bool,
    warnings: list[Note],
) -> pd.DataFrame | None:
    """Calibrate these assays together, and refuse those that show another tissue.

    With `calibration: fit` the user has `vouched` for the tissue.
    """
    subtypes, kept, parts = classifier.subtypes, {}, []
    for name, values in ranked.items():
        one, (counts, _, variance) = bridges[name], moments(values)
        levels = platforms.compare_levels(one.model, values)
        one.checks.loc[one.foreign, "correlation"] = levels.correlation
        shifted = (levels.correlation >= platforms.MIN_CORRELATION) & levels.excess
        usable = (counts >= max(MIN_COHORT / 2, len(values) / 5)) & (variance > 1e-8)
        one.refuse(LEVELS if usable.any() else TOO_FEW)
        if usable.any() and (vouched or one.given.centred or shifted.mean() <= 0.5):
            kept[name] = usable
            parts.append(np.full((len(one.foreign), usable.sum()), np.nan, np.float32))
            parts[-1][one.foreign] = values[:, usable]
    if not kept:
        return None

    split, features = (
        subtypes.splits[0],
        np.hstack([bridges[n].features[at] for n, at in kept.items()]),
    )
    model, values = subtypes.statistics.marginal(features).merged(split.members), np.hstack(parts)
    discriminant = model.discriminant(np.ones(len(features), bool))
    assay = np.array(list(subtypes.assays), object)[model.assay]
    centred = np.isin(assay, [name for name in kept if bridges[name].given.centred])
    values = values[~np.isnan(values).all(axis=1)]
    held_out = split.held_out(model, discriminant)
    found = platforms.calibrate(model, values, discriminant, held_out, centred)

    table = pd.DataFrame({"assay": assay, "feature": subtypes.features[features]})
    table = table.assign(gain=found.gain, shift=found.shift, classifier=classifier.name)
    table = table.assign(noise=found.noise, error_limit=np.nan, doubt=found.doubt)
    for position, shift in found.rivals.items():
        table[_RIVAL + split.children[position]] = shift
    for name in kept:
        own, one = assay == name, bridges[name]
        part, given = model.marginal(own), ranked[name][:, kept[name]]
        alike = platforms.coexpression(part, given, found.shares)
        one.checks.loc[one.foreign, "coexpression"] = alike.agreement
        correlation = one.checks["correlation"].fillna(0)[one.foreign].median()
        same = alike.same_tissue(correlation, found.doubt)
        if not same and (not vouched or alike.agreement < _ANY_COEXPRESSION):
            one.refuse(COEXPRESSION)
            table = table[table["assay"] != name]
            continue
        if not same or alike.agreement < platforms.MIN_AGREEMENT:
            warnings.append(note("tissue_in_doubt", assay=name, agreement=alike.agreement))
        standard = part.standardise(
            platforms.evenly(given, _MOST_FOR_LIMIT) * found.gain[own] + found.shift[own]
        )
        if len(errors := pd.Series(platforms.likeness(part, standard).error).dropna()):
            limit = platforms.error_limit(errors.to_numpy(), deviations=3.5, allowance=2)
            table.loc[table["assay"] == name, "error_limit"] = limit
    return table.reset_index(drop=True) if len(table) else None


def _apply(one: Bridge, ranked: np.ndarray, table: pd.DataFrame) -> None:
    """Calibrate the foreign samples of an assay. A feature that the table lacks becomes a gap."""
    if not len(table):
        return
    table = table.set_index(_plain(table["feature"]))
    noise, limit = table["noise"].median(), table["error_limit"].max()
    one.doubt = table["doubt"].median()
    table, rows = table.reindex(_plain(one.names)), np.flatnonzero(one.foreign)
    values = ranked * table["gain"].to_numpy(np.float32) + table["shift"].to_numpy(np.float32)
    one.standard[rows] = standard = one.model.standardise(values)
    one.noise[rows] = noise
    one.rivals = {
        name.removeprefix(_RIVAL): ((table[name] - table["shift"]) / one.model.scale).to_numpy()
        for name in table.filter(like=_RIVAL)
    }
    # Z-scores that look like the run's, such as its own, give truer scores as they came.
    moved = ~(one.checks["error"] <= one.checks["error_limit"]).to_numpy()[rows]
    moved |= not one.given.centred
    one.values = one.values.copy()
    one.values[rows[moved]] = np.nan
    one.values[np.ix_(rows[moved], one.columns)] = values[moved]
    error = platforms.likeness(one.model, standard).error
    one.checks.loc[rows, ["platform", "error_limit", "fault"]] = CALIBRATED, limit, ""
    one.checks.loc[rows, "error"] = error
    one.checks.loc[rows, ["structure", "structure_limit"]] = np.nan
    one.refuse(ERROR, error > limit)


def read_calibration(source: Source, classifier: str) -> pd.DataFrame:
    """Return a saved calibration, if it was fitted for this classifier."""
    with open_table(source) as file:
        more = [n for n in file.columns if n in _DEFAULTS or n.startswith(_RIVAL)]
        table = read_columns(file, {name: [name] for name in _COLUMNS + more}, required=_COLUMNS)
    numbers = {name: to_numbers(table[name], file.name) for name in ["gain", "shift", *more]}
    table = table.assign(**_DEFAULTS | numbers)
    if (table["classifier"] != classifier).any():
        raise InputError(
            f"{file.name} was fitted for the classifier {listing(table['classifier'].unique())}, "
            f"and this is {classifier}. Fit it again with `calibration: fit`."
        )
    needed = table[["gain", "shift", "noise", "doubt", *table.filter(like=_RIVAL)]]
    if table.duplicated(["assay", "feature"]).any() or not np.isfinite(needed).all(axis=None):
        raise InputError(
            f"{file.name}: a feature is repeated or lacks a number. Give the table as it was saved."
        )
    return table


def _plain(names: pd.Series) -> pd.Series:
    """Drop the apostrophe that a TSV file has before a name that a spreadsheet would run."""
    return names.str.lstrip("'")
