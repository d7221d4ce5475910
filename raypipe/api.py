"""The commands, as Python functions."""

import os
import warnings
from dataclasses import asdict, replace
from itertools import chain, count
from pathlib import Path
from posixpath import basename, dirname
from typing import Any

import numpy as np
import pandas as pd

from raypipe.clustering.stage import SETTINGS, TABLE_STAGE, candidate_ks
from raypipe.config import ClusterSettings, Settings
from raypipe.config.study import load_study, validate
from raypipe.data.cohort import Cohort
from raypipe.data.ingest import read_study
from raypipe.embedding.interface import Embedded, Embedding
from raypipe.errors import InputError, StorageError
from raypipe.execution.steps import computation, ingestion
from raypipe.io import files
from raypipe.io.matrix import read_sample_table
from raypipe.pipeline.planning import blank_summary
from raypipe.pipeline.pruning import Pruned, keep_only, without_outsiders
from raypipe.pipeline.reading import (
    Check,
    StudySource,
    Uri,
    hash_study,
    read,
    settings_of,
    terminal,
)
from raypipe.pipeline.result import Result, load
from raypipe.pipeline.runner import Plan, carry_out, require_usable
from raypipe.pipeline.versions import follow, load_overridden, stands, unchanged
from raypipe.prediction import stage
from raypipe.prediction.classifier import Classifier, from_bytes, to_bytes
from raypipe.reporting.anonymity import anonymised
from raypipe.reporting.page import REPORT, draw
from raypipe.reporting.source import Source
from raypipe.storage.artifacts import checksum
from raypipe.storage.location import Location
from raypipe.storage.output import Output
from raypipe.storage.status import PRUNE, StatusWriter


def check(study: StudySource, **overrides: Any) -> Check:
    """Read and audit a study, and estimate what running it costs. Nothing is fitted."""
    study = load_study(study, overrides)
    return read(study, hash_study(study)).check


def run(study: StudySource, out: Uri, *, quiet: bool = False, **overrides: Any) -> Result:
    """Find the subtypes of a study. Run again, it takes up whatever is finished under `out`.

    Parameters
    ----------
    study
        A study file, a cBioPortal folder, or a mapping in which any table may be a data frame.
    overrides
        Keys of the study file, such as ``k=4`` or ``**{"pathme.evaluations": 12}``.
    """
    output, console = Output(out), terminal(quiet)
    turn = output.turn()
    study, remembered = load_overridden(study, overrides)
    require_usable(output, "run")
    reading = read(study, hash_study(study))
    console.print(str(reading.check))
    return follow("run", reading, remembered, output, turn, console)


def cluster(
    matrix: Uri | pd.DataFrame, out: Uri, *, quiet: bool = False, **overrides: Any
) -> Result:
    """Cluster any table with samples in rows by consensus sparse NMF.

    Parameters
    ----------
    overrides
        Settings such as `k`, `beta`, `runs`, `permutations`, `protocol` and `engine`.
    """
    settings, output = validate(ClusterSettings, overrides, "cluster settings"), Output(out)
    require_usable(output, "cluster")
    table = read_sample_table(matrix)
    name = files.describe(matrix if isinstance(matrix, pd.DataFrame) else os.fspath(matrix))
    candidate_ks(len(table), settings, source=name)
    values = table.to_numpy()
    if not np.ptp(values, axis=0).any():
        raise InputError(f"{name}: all rows are the same, so there is nothing to cluster.")

    embedded = Embedding.of(list(table.index), Embedded(list(table.columns), values, values))
    given = ingestion(output.store, "embedding", embedded)
    clustering = computation(output.store, TABLE_STAGE, {"embedding": given.output}, settings)
    summary = blank_summary(len(table), Settings(**dict(settings), clusterer="snmf"))
    plan = Plan("cluster", [given, clustering], settings, summary, {})
    return carry_out(plan, output, terminal(quiet))


def match(
    run: Uri, study: StudySource, out: Uri, *, quiet: bool = False, **overrides: Any
) -> Result:
    """Rate the samples of `study`, usually cell lines, as models of the tumours of `run`."""
    from raypipe.cell_lines import stage

    fitted, output, console = load(run).version, Output(out), terminal(quiet)
    if fitted.record["command"] != "run":
        raise InputError(f"{os.fspath(run)} holds no embedding. Give the output of `raypipe run`.")
    require_usable(output, "match")
    study = load_study(study, overrides)
    ingested = read_study(study, needs_pathways=False)
    sources = {name: fitted.artifact(name) for name in ("cohort", "embedding", "clustering")}
    own = study.model_dump(include=set(ClusterSettings.model_fields) - SETTINGS | {"match"})
    settings = Settings.model_validate({**fitted.record["settings"], **own})
    tumours = sources["cohort"].load(Cohort)
    stage.check(tumours, ingested.cohort, settings, ingested.outcomes)
    console.print("\n".join(ingested.audit.lines()))

    lines = ingestion(output.store, "lines", ingested.cohort)
    audit = ingestion(output.store, "audit", ingested.audit)
    outcomes = ingestion(output.store, "outcomes", ingested.outcomes)
    sources |= {"lines": lines.output, "line_outcomes": outcomes.output}
    matching = computation(output.store, stage.STAGE, sources, settings)
    summary = {"n_samples": len(ingested.cohort.samples), "protocol": settings.protocol}
    record = {"run": fitted.name, "inputs": [asdict(file) for file in ingested.audit.inputs]}
    plan = Plan("match", [lines, outcomes, audit, matching], settings, summary, record)
    return carry_out(plan, output, console)


def demo(out: Uri, *, quiet: bool = False, **overrides: Any) -> Result:
    """Write a simulated cohort and its study.yaml to `out`, and run it there."""
    from raypipe.data.simulate import simulate

    output = Output(out)
    require_usable(output, "run")
    study = simulate().write(output.root.uri)
    terminal(quiet).print(
        f"This cohort is simulated, with planted subtypes, survival and mutations.\n"
        f"Copy {study} to describe your own."
    )
    return run(study, out, quiet=quiet, **overrides)


def predict(
    run: Uri, study: StudySource, out: Uri, *, quiet: bool = False, **overrides: Any
) -> Result:
    """Give each sample of `study` a subtype of `run`, or the reason for none. Ray is not used.

    Parameters
    ----------
    run
        The output of `raypipe.run`, or the file that `export` wrote.
    study
        As for `raypipe.run`. With endpoints or labels, the calls are also set against them.
    """
    classifier, output, console = _open(run), Output(out), terminal(quiet)
    require_usable(output, "predict")
    study = load_study(study, overrides)
    newcomers, parts = stage.predict(classifier, study)
    console.print("\n".join(newcomers.audit.lines()))
    settings, store = settings_of(study), output.store
    steps = [
        ingestion(store, "outcomes", newcomers.outcomes),
        ingestion(store, "audit", replace(newcomers.audit, sample_assays=newcomers.sample_assays)),
        ingestion(store, "prediction", parts),
    ]
    record = {"run": classifier.name, "inputs": [asdict(file) for file in newcomers.audit.inputs]}
    return carry_out(Plan("predict", steps, settings, {}, record), output, console)


def export(run: Uri, out: Uri) -> str:
    """Write the classifier of `run` as the one file `out`, and return where it lies."""
    content, uri = to_bytes(_open(run)), Location.of(out).uri
    folder, _, name = uri.rpartition("/")
    place = Location(folder)
    if name in place.names("") and not (files.is_file(uri) and place.read(name) == content):
        raise InputError(f"{uri} exists and is not overwritten. Name a new file.")
    place.write(name, content)
    return uri


def _open(run: Uri) -> Classifier:
    uri = Location.of(run).uri
    if files.is_file(uri):
        with files.open_bytes(uri) as stream:
            return from_bytes(stream.read(), uri)
    version = load(run).version
    if version.record["command"] != "run":
        raise InputError(
            f"{os.fspath(run)} holds the results of `raypipe {version.record['command']}`, and no "
            "classifier. Give the output of `raypipe run`, or the file from `raypipe export`."
        )
    return Result(version).classifier()


def report(
    run: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    anonymous: bool = False,
) -> str:
    """Write the page of a result, and return its address. No file is ever replaced.

    Parameters
    ----------
    out
        The file to write, or its folder. By default it is under ``reports/`` in the run's output,
        unless the page is the very one that belongs in ``results/``.
    anonymous
        Leave out identifiers, paths and all that tells of a single patient.
    """
    version, output = load(run).version, Output(run)
    source = Source.of(version)
    drawn = draw(anonymised(source) if anonymous else source)
    page = drawn.html.encode()
    for warning in drawn.warnings:
        warnings.warn(warning, stacklevel=2)
    stem = "report-anonymous" if anonymous else "report"
    if out is not None:
        uri = Location.of(out).uri
        if Path(uri).is_dir() or not Path(uri).suffix:
            uri += f"/{stem}.html"
        Location(dirname(uri)).write_new({basename(uri): page})
        return uri
    paths = (f"reports/{version.name}/{stem}{f'-{i}' if i > 1 else ''}.html" for i in count(1))
    own = [f"results/{REPORT}"] * (version.record["files"].get(REPORT) == checksum(page))
    path = next(path for path in chain(own, paths) if output.root.read(path) in (None, page))
    output.root.write_new({path: page})
    return f"{output.root.uri}/{path}"


def refresh(study: StudySource, out: Uri, *, quiet: bool = False, **overrides: Any) -> Result:
    """Redo what has changed since the current version under `out`, keeping its subtypes' numbers.

    An empty output gets a first run.

    Parameters
    ----------
    overrides
        As for `run`. Settings that were overridden for the current version stay so.
    """
    output, console = Output(out), terminal(quiet)
    require_usable(output, "run")
    turn, latest = output.turn(), output.latest()
    study, remembered = load_overridden(study, overrides, latest)
    hashes = hash_study(study)
    if latest and latest.record.get("request") == hashes.request and stands(latest, output):
        return unchanged(latest, output, console)
    reading = read(study, hashes)
    console.print(str(reading.check))
    return follow("refresh", reading, remembered, output, turn, console)


def prune(run: Uri) -> Pruned:
    """Remove every version but the current one, and all traces of people outside its cohort."""
    output, result = Output(run), load(run)
    version, turn = result.version, output.turn(reads_input=False)
    if version.record["command"] != "run":
        raise InputError(
            f"{output.root.uri} holds the results of `raypipe {version.record['command']}`, and "
            "only a run can be pruned. Delete this output, and make it again without the patient."
        )
    if plan := without_outsiders(result, turn._replace(follows=version.name)):
        version = carry_out(plan, output, terminal(quiet=True)).version
    with StatusWriter(output.store, PRUNE):
        if not stands(version, output):
            raise StorageError(
                f"The current version of {output.root.uri} has just changed or is damaged, so "
                "nothing was removed. Refresh it, then prune again."
            )
        removed, foreign = keep_only(output, version)
    return Pruned(version.name, result.summary["n_samples"], removed, foreign)
