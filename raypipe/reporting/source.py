"""What a report is drawn from: a result's tables and summary, and the artifacts behind them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from posixpath import basename
from typing import Any

import numpy as np
import pandas as pd

from raypipe.config import FigureSettings
from raypipe.config.kinds import KINDS, AssayKind
from raypipe.data.cohort import Cohort, Outcomes
from raypipe.notes import Note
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
MAX_SHOWN = 1000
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
        for column, value in where.items():
            table = table[table[column] == value]
        return table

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
