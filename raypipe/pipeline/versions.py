"""Add a study's result to an output that has earlier versions, or other commands writing to it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from pydantic import BaseModel
from rich.console import Console

from raypipe.config import PLACEMENT, Settings
from raypipe.config.study import Study, load_study, study_content
from raypipe.errors import InputError, StorageError
from raypipe.execution.jobs import INGEST, Outcome, Placement, answer
from raypipe.notes import listing
from raypipe.pipeline.planning import STAGES, changes_nothing, plan_study
from raypipe.pipeline.reading import (
    Hashes,
    Reading,
    StudySource,
    read,
    reading_seconds,
    settings_of,
)
from raypipe.pipeline.result import Result
from raypipe.pipeline.runner import Plan, carry_out, modules
from raypipe.storage.artifacts import fingerprint
from raypipe.storage.output import Claim, Output, Version
from raypipe.storage.status import StatusWriter, read_status

Remembered = dict[str, dict[str, Any]]
"""By dotted key: a hash of what the study file had ``written`` there, and a setting's ``value``.

The values of inputs are not kept, as they may hold identifiers, credentials or whole tables.
"""


def load_overridden(
    source: StudySource, overrides: Mapping[str, Any], earlier: Version | None = None
) -> tuple[Study, Remembered]:
    """Return the study and what to remember of its overrides.

    Those of `earlier` hold until they are given anew, or the study file changes at their key.
    """
    content = study_content(source)[0]
    inherited = {}
    for key, entry in (_remembered(earlier) if earlier else {}).items():
        if entry["written"] != _hash(_at(content, key)):
            continue
        if any(f"{key}.".startswith(f"{given}.") for given in overrides):
            continue
        if "value" not in entry:
            raise InputError(
                f"The current version was made with `--set {key}=...`, and such input is not "
                f"stored. Give it again, or write it into the study file. To go by the file as it "
                f"is, give `--set {key}=` once, followed by what the file has there, if anything."
            )
        inherited[key] = entry["value"]
    overrides = {**inherited, **overrides}
    study = load_study(source, overrides)

    settings = study.model_dump(mode="json", include=set(Settings.model_fields))
    remembered: Remembered = {}
    for key, value in overrides.items():
        section, written = key.partition(".")[0], _hash(_at(content, key))
        if section not in PLACEMENT and _hash(value) != written:
            kept = {"value": _at(settings, key)} if section in settings else {}
            remembered[key] = {"written": written, **kept}
    return study, remembered


def _remembered(version: Version) -> Remembered:
    if "overrides" in version.record:
        return version.record["overrides"]
    # Format 1 has only the settings. They hold wherever the study file is silent.
    defaults = Settings().model_dump(mode="json")
    return {
        key: {"written": _hash(None), "value": value}
        for key, value in _flattened(version.record["settings"])
        if key not in PLACEMENT and value != _at(defaults, key)
    }


def _flattened(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from ((f"{key}.{name}", inner) for name, inner in value.items())
        else:
            yield key, value


def _at(content: Mapping[str, Any], key: str) -> Any:
    def within(section: Any, name: str) -> Any:
        entries = dict(section) if isinstance(section, Mapping | BaseModel) else {}
        return next((value for k, value in entries.items() if str(k) == name), None)

    return reduce(within, key.split("."), content)


def _hash(value: Any) -> str:
    return fingerprint({"value": repr(value)})


_FIT = ("cohort", "embedding", "clustering")


def add_version(
    command: str,
    study: Study,
    hashes: Hashes,
    about: Mapping[str, object],
    output: Output,
    claim: Claim,
    console: Console,
) -> Result:
    """Read the study and return its result. If another command publishes first, plan again.

    `about` goes into the version's record.
    """
    refreshing = command == "refresh"
    with Placement(settings_of(study)) as place:
        reading = _start_reading(study, hashes, output.latest(), place)
        console.print(answer(place.executor, INGEST, partial(_checked, reading)))
        while True:
            latest = output.latest()
            claim = claim._replace(follows=output.current_name())
            if refreshing and latest and output.is_overtaken(claim):
                console.print(
                    "A command that read its input later has finished first, and stays current."
                )
                return Result(latest)
            planning = partial(_plan, reading, output, latest, refreshing)
            plan = answer(place.executor, INGEST, planning)
            if (
                refreshing
                and latest
                and changes_nothing(plan, latest)
                and is_current_and_whole(latest, output)
            ):
                return unchanged(latest, output, console)
            plan = replace(plan, command=command, record={**plan.record, **about}, claim=claim)
            result = carry_out(plan, output, console, place)
            if output.current_name() == result.version.name:
                return result
            if not refreshing and output.is_overtaken(claim):
                console.print(f"A later run is current. This one is version {result.version.name}.")
                return result


def _start_reading(
    study: Study, hashes: Hashes, latest: Version | None, place: Placement
) -> Outcome[Reading]:
    # A request that has been answered before seldom leaves work that would repay starting Ray.
    if latest is None or latest.record.get("request") != hashes.request:
        place.prepare(reading_seconds(hashes), fits=False)
    reading = place.executor.submit(INGEST, lambda engine, _: read(study, hashes, engine))
    if latest is None:
        place.executor.expect(modules([None, *STAGES]))
    return reading


def _checked(reading: Outcome[Reading], *_: object) -> str:
    return str(reading().check)


def is_current_and_whole(version: Version, output: Output) -> bool:
    """Return whether `version` is current and none of its files is damaged."""
    return version.name == output.current_name() and version.is_whole()


def unchanged(version: Version, output: Output, console: Console) -> Result:
    """Return `version`, after completing whatever a killed command left undone in publishing it."""
    console.print(
        f"Nothing has changed. The version of {version.record['created'][:10]} is current."
    )
    if (read_status(output.store) or {}).get("state") == "finished":
        output.copy_current()
    else:
        with StatusWriter(output.store, "refresh"):
            output.copy_current()
    return Result(version)


def _plan(
    source: Outcome[Reading], output: Output, latest: Version | None, refreshing: bool, *_: object
) -> Plan:
    if latest is None:
        return plan_study(source, output, None)
    reading = source()
    refreshed = "changes" in latest.record["artifacts"]
    earlier = _last_whole_fit(latest, output) if refreshing or refreshed else None
    if earlier:
        _require_shared_patients(reading, earlier, output)
    plan = plan_study(source, output, earlier)
    cohort = next(step.output for step in plan.steps if step.output.stage == "cohort")
    same_cohort = cohort == latest.artifact("cohort")
    if not refreshing and not same_cohort:
        _require_same_assays(reading, latest, output)
    if earlier is None and (refreshed or (refreshing and not same_cohort)):
        raise StorageError(
            f"The fit stored in {output.root.uri} is damaged, so its subtypes cannot be carried "
            "on. Restore it from a backup, or `raypipe run` the study into a new output."
        )
    return plan


def _last_whole_fit(latest: Version, output: Output) -> Version | None:
    """Return `latest`, or if its fit is damaged, the newest version from which to make it again."""
    for version in (latest, *reversed(output.versions())):
        if all(version.artifact(name).is_finished() for name in _FIT):
            return version
    return None


def _require_shared_patients(reading: Reading, earlier: Version, output: Output) -> None:
    before = earlier.artifact("clustering").read()["clusters"]["sample"]
    if not before.isin(samples := reading.ingested.cohort.samples).any():
        raise InputError(
            f"The study ({listing(samples, 2)}) shares no patient with the run in "
            f"{output.root.uri}, so it cannot carry on those subtypes. Name the patients as "
            "before, give this cohort an output of its own, or classify it with `raypipe predict`."
        )


def _require_same_assays(reading: Reading, current: Version, output: Output) -> None:
    """Refuse to let other measurements take the place of a result that people may be citing."""
    for name, sha256 in current.record["assays"].items():
        if reading.hashes.assays.get(name, sha256) != sha256:
            raise InputError(
                f"{output.root.uri} holds a finished run on other {name} data. "
                "Use `raypipe refresh`, which reports what has changed, "
                "or give the changed cohort an output of its own."
            )
