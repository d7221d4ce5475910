"""What ingestion found and did, for the user to read."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from raypipe.data import files

SECTIONS = ("Samples", "Assays", "Dropped", "Pathways", "Clinical data", "Checks")


def listing(names: Iterable[Any], most: int = 8) -> str:
    """Return the first names in a sentence's form."""
    names = [str(name) for name in names]
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


@dataclass(frozen=True)
class InputFile:
    """A file that was read. Published reference data has a licence."""

    name: str
    sha256: str
    licence: str | None = None


@dataclass
class Audit:
    """Findings about a cohort. Ingestion fills it in as it goes.

    Attributes
    ----------
    warnings
        Sentences on what may make the result wrong.
    notes
        Sentences by section, one of `SECTIONS`.
    dropped
        Every sample that was left out, as ``sample``, ``assay`` (None for all) and ``reason``.
    """

    warnings: list[str] = field(default_factory=list)
    inputs: list[InputFile] = field(default_factory=list)
    notes: dict[str, list[str]] = field(default_factory=dict)
    dropped: list[dict[str, str | None]] = field(default_factory=list)

    def note(self, section: str, sentence: str) -> None:
        """Add a finding that needs no action."""
        self.notes.setdefault(section, []).append(sentence)

    def drop(self, samples: Iterable[str], reason: str, *, assay: str | None = None) -> None:
        """Record samples that are left out of one assay, or of the cohort."""
        if names := sorted(samples):
            self.dropped += [{"sample": name, "assay": assay, "reason": reason} for name in names]
            where = f"{assay}: " if assay else ""
            self.note("Dropped", f"{where}{len(names):,} sample(s), {reason}: {listing(names)}.")

    def record(self, source: files.Source, *, name: str = "", licence: str | None = None) -> None:
        """Record a file that was read, with its hash."""
        name = name or files.describe(source)
        if not isinstance(source, str) or all(known.name != name for known in self.inputs):
            self.inputs.append(InputFile(name, files.sha256(source), licence))

    def lines(self) -> list[str]:
        """Return the audit as plain text, free of control characters."""
        references = [f"{file.name} ({file.licence})" for file in self.inputs if file.licence]
        sections = {section: self.notes.get(section, []) for section in SECTIONS}
        sections |= {"Reference data": references, "Warnings": self.warnings}
        lines = []
        for title, sentences in sections.items():
            if sentences:
                lines += [title, *(f"  {sentence}" for sentence in sentences)]
        return [re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda m: repr(m[0])[1:-1], x) for x in lines]

    def to_parts(self) -> dict[str, Any]:
        """Return the audit as named JSON values."""
        return asdict(self)

    @classmethod
    def from_parts(cls, parts: Mapping[str, Any]) -> Self:
        """Invert `to_parts`."""
        inputs = [InputFile(**file) for file in parts["inputs"]]
        return cls(list(parts["warnings"]), inputs, dict(parts["notes"]), list(parts["dropped"]))
