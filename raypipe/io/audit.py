"""What ingestion found and did, for the user to read."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Self, TypedDict

import pandas as pd

from raypipe.io import files
from raypipe.notes import WITHHELD, Keep, Note, as_json, note
from raypipe.storage.records import Findings, Parts, Record, Stored

SECTIONS = ("Samples", "Assays", "Dropped", "Pathways", "Clinical data", "Checks")


@dataclass(frozen=True)
class InputFile:
    """A file that was read. Published reference data has a licence."""

    name: str
    sha256: str
    licence: str | None = None


class Dropped(TypedDict):
    """A sample that was left out of one assay or, with None, of the cohort."""

    sample: str | None
    assay: str | None
    reason: Note


@dataclass
class Audit(Record):
    """Findings about a cohort. Ingestion fills it in as it goes.

    Attributes
    ----------
    warnings
        What may make the result wrong.
    notes
        By section, one of `SECTIONS`.
    dropped
        Every sample that was left out.
    sample_assays
        Which assays each sample of the cohort has.
    spellings
        Every other name that the input gives a sample of the cohort, and that sample.
    """

    warnings: list[Note] = field(default_factory=list)
    inputs: list[InputFile] = field(default_factory=list)
    notes: dict[str, list[Note]] = field(default_factory=dict)
    dropped: list[Dropped] = field(default_factory=list)
    sample_assays: pd.DataFrame = field(default_factory=pd.DataFrame)
    spellings: dict[str, str] = field(default_factory=dict)

    def note(self, section: str, finding: Note) -> None:
        """Add a finding that needs no action."""
        self.notes.setdefault(section, []).append(finding)

    def drop(self, samples: Iterable[str], reason: Note, *, assay: str | None = None) -> None:
        """Record samples that are left out of one assay, or of the cohort."""
        if names := sorted(samples):
            self.dropped += [Dropped(sample=name, assay=assay, reason=reason) for name in names]
            finding = note("samples_dropped", n=len(names), reason=reason, samples=names)
            self.note(
                "Dropped", note("about_assay", assay=assay, finding=finding) if assay else finding
            )

    @contextmanager
    def divided(self, names: Iterable[str]) -> Iterator[dict[str, "Audit"]]:
        """Yield an audit for each of some concurrent jobs, and add them to this one in order."""
        parts = {name: Audit(inputs=list(self.inputs)) for name in names}
        yield parts
        for part in parts.values():
            self.warnings += part.warnings
            self.dropped += part.dropped
            self.inputs += [file for file in part.inputs if file not in self.inputs]
            for section, findings in part.notes.items():
                self.notes.setdefault(section, []).extend(findings)

    @property
    def dropped_table(self) -> pd.DataFrame:
        """The samples that were left out, with each reason in words."""
        rows = [(row["sample"], row["assay"], str(row["reason"])) for row in self.dropped]
        return pd.DataFrame(rows, columns=["sample", "assay", "reason"], dtype="string")

    def record(self, source: files.Source, *, name: str = "", licence: str | None = None) -> None:
        """Record a file that was read, with its hash."""
        name = name or files.describe(source)
        if not isinstance(source, str) or all(known.name != name for known in self.inputs):
            self.inputs.append(InputFile(name, files.sha256(source), licence))

    def lines(self) -> list[str]:
        """Return the audit as plain text, free of control characters."""
        references = [f"{file.name} ({file.licence})" for file in self.inputs if file.licence]
        sections: dict[str, Sequence[object]] = {
            section: self.notes.get(section, []) for section in SECTIONS
        }
        sections |= {"Reference data": references, "Warnings": self.warnings}
        lines = []
        for title, sentences in sections.items():
            if sentences:
                lines += [title, *(f"  {sentence}" for sentence in sentences)]
        return [re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda m: repr(m[0])[1:-1], x) for x in lines]

    def withheld(self, keep: Keep) -> Self:
        """Return the audit without its private text, but for what `keep` allows."""
        present = self.sample_assays
        if len(present) and not all(kept := [keep("samples", name) for name in present["sample"]]):
            present = present.assign(sample=present["sample"].where(kept))
        return replace(
            self,
            sample_assays=present,
            inputs=[
                file if file.licence or keep("file", file.name) else replace(file, name=WITHHELD)
                for file in self.inputs
            ],
            warnings=[warning.withheld(keep) for warning in self.warnings],
            notes={title: [n.withheld(keep) for n in notes] for title, notes in self.notes.items()},
            dropped=[
                Dropped(
                    sample=row["sample"] if keep("samples", row["sample"] or "") else None,
                    assay=row["assay"],
                    reason=row["reason"].withheld(keep),
                )
                for row in self.dropped
            ],
            spellings={
                typed: sample for typed, sample in self.spellings.items() if keep("samples", sample)
            },
        )

    def to_parts(self) -> Parts:
        """Return the audit as tables and JSON values."""
        names = sorted((sample, typed) for typed, sample in self.spellings.items())
        tables = {
            "sample_assays": self.sample_assays,
            "sample_names": pd.DataFrame(names, columns=["sample", "name"], dtype="string"),
            "dropped": self.dropped_table,
        }
        return Findings(tables, warnings=self.warnings).to_parts() | {
            "inputs": [asdict(file) for file in self.inputs],
            "notes": as_json(self.notes),
            "dropped": as_json(self.dropped),
            "spellings": self.spellings,
        }

    @classmethod
    def from_parts(cls, parts: Stored) -> Self:
        """Invert `to_parts`."""
        findings = Findings.from_parts(parts)
        return cls(
            findings.warnings,
            [InputFile(**file) for file in parts["inputs"]],
            {title: list(map(Note.from_json, notes)) for title, notes in parts["notes"].items()},
            [
                Dropped(
                    sample=row["sample"], assay=row["assay"], reason=Note.from_json(row["reason"])
                )
                for row in parts["dropped"]
            ],
            findings.tables["sample_assays"],
            dict(parts.get("spellings", {})),
        )
