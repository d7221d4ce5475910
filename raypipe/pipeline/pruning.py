"""Remove earlier versions, and the names of people who are not in the current cohort."""

import re
from dataclasses import dataclass, replace
from itertools import product

from raypipe.data.samples import SampleIndex
from raypipe.execution.jobs import INGEST
from raypipe.execution.steps import Step, ingestion
from raypipe.io.audit import Audit
from raypipe.notes import SENTENCE, listing, note
from raypipe.pipeline.changes import EarlierCalls
from raypipe.pipeline.result import Result
from raypipe.pipeline.runner import Plan
from raypipe.storage.artifacts import fingerprint
from raypipe.storage.location import is_partial
from raypipe.storage.output import RECORDS, Claim, Output, Version
from raypipe.storage.records import Findings, Record
from raypipe.storage.status import PRUNE

_REDRAWN = re.compile(r"reports/([^/]+)/report(-anonymous)?(-\d+)?\.html")
"""The pages that `raypipe report` writes. Any other file beside them is the user's."""

_MADE_ON_SAVING = {"format", "created", "settings", "artifacts", "libraries", "files", "warnings"}


@dataclass(frozen=True)
class Pruned:
    """What `prune` did. Printing it gives the text of `raypipe prune`.

    Attributes
    ----------
    version, n_samples
        What is left.
    removed
        The versions that are gone.
    foreign
        Files in the output that raypipe cannot vouch for, and left alone.
    """

    version: str
    n_samples: int
    removed: list[str]
    foreign: list[str]

    def __str__(self) -> str:
        lines = [
            f"Removed {len(self.removed)} version(s). Version {self.version} is left, and holds "
            f"nothing on anyone but its {self.n_samples:,} patients."
        ]
        if self.foreign:
            lines.append(f"Your own files are untouched, so check them: {listing(self.foreign)}.")
        return "\n".join(lines)


def without_outsiders(result: Result, claim: Claim) -> Plan | None:
    """Return the plan that publishes `result` without those names, or None if it has none."""
    version, cohort = result.version, SampleIndex(result.clusters.set_index("sample").index)

    def keep(field: str, text: str) -> bool:
        return field == "file" or (field == "samples" and cohort.locate([text])[0] >= 0)

    steps = {name: Step(PRUNE, version.artifact(name)) for name in version.record["artifacts"]}
    audit = version.artifact("audit").load(Audit)
    pairs: dict[str, tuple[Record, Record]] = {
        "audit": (audit, _without_sentences(audit).withheld(keep))
    }
    if "newcomers" in steps:
        calls = version.artifact("newcomers").load(EarlierCalls)
        warnings = [warning.withheld(keep) for warning in calls.findings.warnings]
        pairs["newcomers"] = calls, replace(calls, findings=Findings(warnings=warnings))
    if "changes" in steps:
        changes = version.artifact("changes").load(Findings)
        table = changes.tables["patient_changes"]
        table = table[table["sample"].isin(cohort.names)].reset_index(drop=True)
        tables = changes.tables | {"patient_changes": table}
        pairs["changes"] = changes, replace(changes, tables=tables)
    for name, (record, erased) in pairs.items():
        if fingerprint(erased.to_parts()) != fingerprint(record.to_parts()):
            steps[name] = ingestion(version.store, name, erased)
    if all(step.name != INGEST for step in steps.values()):
        return None
    about = {key: value for key, value in version.record.items() if key not in _MADE_ON_SAVING}
    summary = {**result.summary, "warnings": []}
    return Plan(PRUNE, list(steps.values()), result.settings, summary, about, claim)


def _without_sentences(audit: Audit) -> Audit:
    """Drop what formats 1 and 2 stored as sentences, in which names cannot be told from words."""
    every = [*audit.warnings, *(one for notes in audit.notes.values() for one in notes)]
    if not (count := sum(one.code == SENTENCE for one in every)):
        return audit
    dropped = [row | {"reason": note("reason_pruned")} for row in audit.dropped]
    return replace(audit, warnings=[note("audit_pruned", n=count)], notes={}, dropped=dropped)


def keep_only(output: Output, version: Version) -> tuple[list[str], list[str]]:
    """Return the versions that were removed, and the files in the output that are not raypipe's.

    The order lets a sweep that was killed be repeated, and leaves no half version readable.
    """
    store = output.store
    output.mark_pruned()
    output.copy_current()  # Its leftovers are known only while their versions exist.
    removed = [other.name for other in output.versions() if other.name != version.name]
    for name, file in product(removed, RECORDS):
        store.remove(f"versions/{name}/{file}")

    needed = {f"versions/{version.name}": [*RECORDS, *version.record["files"]]}
    for artifact in map(version.artifact, version.record["artifacts"]):
        listed = (artifact.manifest() or {}).get("files", [])
        needed[artifact.folder] = ["manifest.json", *(file["name"] for file in listed)]
    for parent in ("versions", *(f"artifacts/{stage}" for stage in store.names("artifacts"))):
        for folder in {f"{parent}/{name}" for name in store.names(parent)} - needed.keys():
            store.remove(folder)

    kept = {f"raypipe-store/{folder}/{name}" for folder, names in needed.items() for name in names}
    kept |= {f"results/{name}" for name in version.record["files"]}
    foreign = []
    for path in sorted(set(output.root.files()) - kept):
        page, ours = (
            _REDRAWN.fullmatch(path),
            ("raypipe-store/artifacts/", "raypipe-store/versions/"),
        )
        if is_partial(path) or path.startswith(ours) or (page and page[1] != version.name):
            output.root.remove(path)
        elif not (page or path.startswith("raypipe-store/")):
            foreign.append(path)
    for name in output.root.names("reports"):
        if name in removed and not output.root.files(f"reports/{name}"):
            output.root.remove(f"reports/{name}")
    return removed, foreign
