"""What a report is drawn from: a result's tables, summary, artifacts and options."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from posixpath import basename
from typing import Any

import numpy as np
import pandas as pd

from raypipe.config import FigureSettings
from raypipe.config.kinds import KINDS, AssayKind
from raypipe.data.cohort import Cohort, Outcomes, feature_labels, own_genes
from raypipe.notes import Note, note
from raypipe.storage.artifacts import Artifact
from raypipe.storage.encoding import SUMMARY, decode_frame
from raypipe.storage.location import Location
from raypipe.storage.output import Version
from raypipe.storage.records import Stored

# Okabe and Ito's colours, then Tol's: both sets are made for colour-blind readers.
_COLOURS = (
    "#0072b2 #e69f00 #009e73 #cc79a7 #56b4e9 #d55e00 #332288 #999933 #882255 #44aa99 #ddcc77 "
    "#000000"
)
UNASSIGNED = "#bbbbbb"
MAX_SHOWN, MAX_LEVELS, _MAX_TRACKS, _MAX_PER_GENE = 1000, 12, 6, 3
_DAYS = {"days": 1.0, "weeks": 7.0, "months": 365.25 / 12, "years": 365.25}
MIN_GROUP = 5
"""What is said of fewer patients than this comes close to their own clinical rows."""


class NoData(Exception):
    """The result lacks what a part of the report shows, so the rest of that part is left out."""


def colour(cluster: Any) -> str:
    """Return the colour of a cluster. It follows the number, and so outlasts a refresh."""
    colours = _COLOURS.split()
    return UNASSIGNED if pd.isna(cluster) else colours[(int(cluster) - 1) % len(colours)]


@dataclass(frozen=True)
class Source:
    """A result, whether or not it has been saved as a version yet.

    Attributes
    ----------
    record
        The command, settings, inputs, libraries and artifact keys, as a version notes them.
    anonymous
        Whether `anonymity.anonymised` has made it, for a page that tells of no single patient.
    """

    store: Location
    record: Mapping[str, Any]
    tables: Mapping[str, pd.DataFrame]
    summary: Mapping[str, Any]
    anonymous: bool = False
    artifacts: dict[str, Stored] = field(default_factory=dict)

    @classmethod
    def of(cls, version: Version) -> "Source":
        """Read a stored version."""
        tables = {
            file.removesuffix(".parquet"): decode_frame(version.read(file))
            for file in version.record["files"]
            if file.endswith(".parquet")
        }
        return cls(version.store, version.record, tables, json.loads(version.read(SUMMARY)))

    @property
    def command(self) -> str:
        """The command that made the result. A refresh counts as a run."""
        return self.record["command"]

    @cached_property
    def options(self) -> FigureSettings:
        """How the study wants its figures drawn."""
        return FigureSettings(**self.record.get("settings", {}).get("figures", {}))

    @property
    def warnings(self) -> list[Note]:
        """The summary's warnings as records. Formats 1 and 2 have only their sentences."""
        stored = self.record.get("warnings", self.summary["warnings"])
        return list(dict.fromkeys(map(Note.from_json, stored)))

    def words(self, finding: Note) -> str:
        """Return a note as a sentence, with each input file's name in place of its path."""
        sentence = str(finding)
        for file in self.record.get("inputs", []):
            sentence = sentence.replace(file["name"], basename(file["name"]))
        return sentence

    def has(self, name: str) -> bool:
        """Return whether a table exists and has rows."""
        return name in self.tables and len(self.tables[name]) > 0

    def table(self, name: str, **where: Any) -> pd.DataFrame:
        """Return the rows of a table that have these values, or raise `NoData` if none has."""
        rows = self.rows(name, **where)
        if rows.empty:
            raise NoData(name)
        return rows

    def rows(self, name: str, **where: Any) -> pd.DataFrame:
        """Return the rows of a table that have these values, however few."""
        table = self.tables.get(name, pd.DataFrame(columns=list(where)))
        wanted = [
            (table[column] == value).to_numpy(bool, na_value=False)
            for column, value in where.items()
        ]
        return table[np.logical_and.reduce(wanted)] if wanted else table

    def entry(self, name: str) -> Any:
        """Return an entry of the summary, or raise `NoData` if it is absent or empty."""
        if not self.summary.get(name):
            raise NoData(name)
        return self.summary[name]

    def artifact(self, name: str) -> Stored:
        """Return an artifact's parts, or raise `NoData` if the result was made without it."""
        if name not in self.record["artifacts"]:
            raise NoData(name)
        if name not in self.artifacts:
            self.artifacts[name] = Artifact(self.store, name, self.record["artifacts"][name]).read()
        return self.artifacts[name]

    def part(self, artifact: str, name: str) -> Any:
        """Return one part of an artifact, or raise `NoData`."""
        if name not in (parts := self.artifact(artifact)):
            raise NoData(name)
        return parts[name]

    @cached_property
    def outcomes(self) -> Outcomes:
        """What is known of the samples, in the order of `samples`."""
        if "outcomes" not in self.record["artifacts"]:
            return Outcomes(pd.DataFrame())
        return Outcomes.from_parts(self.artifact("outcomes"))

    @cached_property
    def cohort(self) -> Cohort:
        """The assays, which are large, so only a figure that was asked for reads them."""
        return Cohort.from_parts(self.artifact("cohort"))

    def traits(self, assay: str) -> AssayKind:
        """Return what kind of assay this is. The summary of formats 1 and 2 does not say."""
        kinds = self.summary.get("assay_kinds")
        return KINDS[kinds[assay]] if kinds else self.cohort.assays[assay].traits

    def telling(self, assays: Iterable[str]) -> list[str]:
        """Return the assays, first those whose single features say most about a tumour."""
        traits = {assay: self.traits(assay) for assay in assays}
        return sorted(traits, key=lambda a: traits[a].tissue_rank)

    def direction(self, assay: str, up: bool) -> str:
        """Return what up or down means in an assay, in words that also tell the assay."""
        traits = self.traits(assay)
        words, usual = traits.higher if up else traits.lower, KINDS.get(assay) is traits
        if " " not in words:
            return f"{words} {traits.title if usual else assay}"
        return words if usual else f"{words} in {assay}"

    @property
    def samples(self) -> pd.DataFrame:
        """A row for each sample, with its cluster."""
        return self.table("matches" if "matches" in self.tables else "clusters")

    @cached_property
    def clusters(self) -> np.ndarray:
        """Each sample's cluster, or 0 if it has none."""
        return self.samples["cluster"].astype(float).fillna(0).to_numpy(int)

    @cached_property
    def sizes(self) -> dict[int, int]:
        """The number of samples in each cluster, by rising number."""
        numbers, counts = np.unique(self.clusters[self.clusters > 0], return_counts=True)
        sizes = zip(numbers.tolist(), counts.tolist(), strict=True)
        return {number: n for number, n in sizes if number not in self.small_groups}

    @cached_property
    def small_groups(self) -> set[int]:
        """The clusters that an anonymous page leaves out, with 0 for the samples that have none."""
        numbers, counts = np.unique(self.clusters, return_counts=True)
        return set(numbers[counts < MIN_GROUP].tolist()) if self.anonymous else set()

    @cached_property
    def shown(self) -> np.ndarray:
        """The positions of the samples in figures with a mark for each, by cluster."""
        if self.small_groups:
            raise NoData("The marks of a small group could be counted.")
        return spread(self.clusters, -self.samples["confidence"].to_numpy(float))

    @property
    def sampling(self) -> str:
        """A sentence for a caption, if only some samples are shown."""
        shown, total = len(self.shown), len(self.clusters)
        return f" An even sample of {shown:,} of the {total:,} is shown." if shown < total else ""

    @property
    def noun(self) -> str:
        """What a cluster is called: it is a subtype unless the verdict speaks against that."""
        if self.command == "run" and self.summary.get("verdict") not in ("distinct", None):
            return "group"
        return "cluster" if self.command == "cluster" else "subtype"

    def label(self, cluster: Any) -> str:
        """Return a cluster's number with the user's name for it, if there is one."""
        if pd.isna(cluster):
            return f"No {self.noun}"
        name = self.summary.get("names", {}).get(str(int(cluster)))
        return f"{int(cluster)}: {name}" if name else f"{self.noun.capitalize()} {int(cluster)}"

    def phrase(self, cluster: int) -> str:
        """Return a cluster as a sentence speaks of it."""
        name = self.summary.get("names", {}).get(str(cluster))
        return f"{self.noun} {cluster}" + (f" ({name})" if name else "")

    @property
    def key(self) -> list[tuple[str, str]]:
        """Each cluster's label with its size, and its colour."""
        return [(f"{self.label(c)} (n = {n:,})", colour(c)) for c, n in self.sizes.items()]


def spread(clusters: np.ndarray, within: np.ndarray) -> np.ndarray:
    """Return about `MAX_SHOWN` positions at most, by cluster, evenly along the order `within`."""
    order = np.lexsort((within, clusters))
    share = min(1, MAX_SHOWN / len(order))
    groups = np.split(order, np.flatnonzero(np.diff(clusters[order])) + 1)
    return np.concatenate(
        [
            g[np.linspace(0, len(g) - 1, int(np.ceil(share * len(g)))).round().astype(int)]
            for g in groups
        ]
    )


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
    return feature_labels(found, positions), found.take(positions).astype(float)


def _features(source: Source, assay: str, gene: str) -> list[int]:
    found = source.cohort.assays[assay]
    links, name = own_genes(found), gene.strip().casefold()
    named = np.flatnonzero(pd.Index(found.features).str.casefold() == name)
    columns = named if len(named) else links["feature"][links["gene"].str.casefold() == name]
    columns = np.unique(columns).astype(int)
    spread = pd.DataFrame(found.take(columns)).std().to_numpy()
    return columns[np.argsort(-spread, kind="stable")[:_MAX_PER_GENE]].tolist()


def time_unit(source: Source, endpoint: str) -> tuple[str | None, float]:
    """Return the unit in which to show an endpoint, and what its times are multiplied by."""
    own = source.summary["endpoints"][endpoint].get("unit") or source.outcomes.units.get(endpoint)
    if own and (chosen := source.options.time_unit):
        return chosen, _DAYS[own] / _DAYS[chosen]
    return own, 1.0


def unmet_options(source: Source) -> Iterator[Note]:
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
