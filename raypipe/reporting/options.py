"""The study's options for figures: its genes, clinical tracks, unit of time and width."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from raypipe.data.cohort import feature_labels, own_genes
from raypipe.notes import Note, note
from raypipe.reporting.figures import MAX_LEVELS, WIDTH, Sheet
from raypipe.reporting.source import Source

MILLIMETRES = 25.4
DAYS = {"days": 1.0, "weeks": 7.0, "months": 365.25 / 12, "years": 365.25}
_MAX_TRACKS, _MAX_PER_GENE, _NARROWEST = 6, 3, 3.3


def sheet_for(source: Source) -> Sheet:
    """Return a sheet of the chosen width, for a figure that can be laid out at any."""
    width = source.options.width
    return Sheet(max(width / MILLIMETRES, _NARROWEST) if width else WIDTH)


def clinical_tracks(source: Source, *, by_default: bool = True) -> pd.DataFrame:
    """Return the variables to show over the patients: the chosen ones, or labels and covariates."""
    outcomes, chosen = source.outcomes, source.options.tracks
    if chosen is None:
        names = (
            list(dict.fromkeys(outcomes.labels + outcomes.covariates))[:_MAX_TRACKS] * by_default
        )
    else:
        names = [column for name in chosen for column in _columns(source, name)]
    if source.anonymous or not names:
        return pd.DataFrame(index=range(len(source.clusters)))
    return outcomes.clinical[list(dict.fromkeys(names))]


def _columns(source: Source, name: str) -> list[str]:
    columns = list(source.outcomes.clinical)
    return [name] if name in columns else [c for c in columns if c.casefold() == name.casefold()]


def chosen_genes(source: Source, assay: str) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the ``feature`` and ``gene`` of each chosen gene in an assay, and their values.

    A gene with many features gives its most variable. The values have a row for each sample.
    """
    columns = [column for gene in source.options.genes for column in _features(source, assay, gene)]
    if not columns:
        return pd.DataFrame(), np.empty((len(source.clusters), 0))
    found, positions = source.cohort.assays[assay], pd.unique(np.array(columns))
    return feature_labels(found, positions), found.values[:, positions].astype(float)


def _features(source: Source, assay: str, gene: str) -> list[int]:
    found = source.cohort.assays[assay]
    links, name = own_genes(found), gene.strip().casefold()
    named = np.flatnonzero(pd.Index(found.features).str.casefold() == name)
    columns = named if len(named) else links["feature"][links["gene"].str.casefold() == name]
    columns = np.unique(columns).astype(int)
    spread = pd.DataFrame(found.values[:, columns]).std().to_numpy()
    return columns[np.argsort(-spread, kind="stable")[:_MAX_PER_GENE]].tolist()


def time_unit(source: Source, endpoint: str) -> tuple[str | None, float]:
    """Return the unit in which to show an endpoint, and what its times are multiplied by."""
    own = source.summary["endpoints"][endpoint].get("unit") or source.outcomes.units.get(endpoint)
    if own and (chosen := source.options.time_unit):
        return chosen, DAYS[own] / DAYS[chosen]
    return own, 1.0


def unmet(source: Source) -> Iterator[Note]:
    """Yield a warning for each option that this result cannot follow."""
    options = source.options
    if options.genes and "cohort" in source.record["artifacts"]:
        assays = source.cohort.assays
        if absent := [g for g in options.genes if not any(_features(source, a, g) for a in assays)]:
            yield note("figure_genes_absent", genes=absent)
    if absent := [name for name in options.tracks or [] if not _columns(source, name)]:
        yield note("figure_tracks_absent", variables=absent)
    for name, values in clinical_tracks(source).items() if options.tracks else ():
        many = values.nunique() > MAX_LEVELS and not pd.api.types.is_numeric_dtype(values)
        if many or values.nunique() < 2:
            yield note("figure_track_unfit", variable=name, k=MAX_LEVELS)
    if options.time_unit:
        endpoints = source.summary.get("endpoints", {})
        if unknown := [name for name in endpoints if not time_unit(source, name)[0]]:
            yield note("figure_unit_unknown", endpoints=unknown, term=options.time_unit)
