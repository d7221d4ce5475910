"""The commands, as Python functions."""

import os
import warnings
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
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
from raypipe.io import files, reference
from raypipe.io.matrix import read_sample_table
from raypipe.pipeline.planning import blank_summary, numbered_clustering, numbering_of
from raypipe.pipeline.pruning import Pruned, keep_only, without_outsiders
from raypipe.pipeline.reading import (
    Check,
    StudySource,
    Uri,
    clustering_estimate,
    hash_study,
    name_of,
    read,
    settings_of,
    terminal,
)
from raypipe.pipeline.result import Result, classifier_of, load
from raypipe.pipeline.runner import Plan, carry_out, require_usable
from raypipe.pipeline.versions import add_version, is_current_and_whole, load_overridden, unchanged
from raypipe.prediction import stage
from raypipe.prediction.classifier import Classifier
from raypipe.prediction.exported import from_bytes, to_bytes
from raypipe.reporting.source import Source
from raypipe.storage.artifacts import checksum
from raypipe.storage.location import Location
from raypipe.storage.output import Output
from raypipe.storage.status import PRUNE, StatusWriter


def check(study: StudySource, **overrides: Any) -> Check:
    """Read and audit a study, and estimate what running it costs. Nothing is fitted.

    Parameters
    ----------
    study
        A study file, a folder from cBioPortal or the GDC, or a mapping of the same keys in which
        any table may be a data frame.
    overrides
        Keys of the study file, such as ``k=4`` or ``**{"pathme.evaluations": 12}``.

    Returns
    -------
    The audit and the estimate. Print it for the text of ``raypipe check``.

    Examples
    --------
    >>> from raypipe.data.simulate import simulate
    >>> study = simulate(n_samples=40, n_subtypes=2, n_pathways=6).study()
    >>> print(raypipe.check(study))
    Samples
      40 samples...
    """
    study = load_study(study, overrides)
    return read(study, hash_study(study)).check


def fetch(study: StudySource | None = None, **overrides: Any) -> list[Path]:
    """Download and verify the reference data that a study needs, for working offline.

    Where some cannot be had, the error lists every missing file with its address.

    Parameters
    ----------
    study
        As for `run`. Without one, every published table that raypipe knows is fetched.
    overrides
        Keys of the study file.

    Returns
    -------
    The files in the cache, to be copied to the same folder on the machine that is offline.

    Examples
    --------
    >>> from raypipe.data.simulate import simulate
    >>> raypipe.fetch(simulate(n_samples=40, n_pathways=6).study())  # It brings its own tables.
    []
    """
    return reference.fetch(None if study is None else check(study, **overrides).audit)


def run(study: StudySource, out: Uri, *, quiet: bool = False, **overrides: Any) -> Result:
    """Find the subtypes of a cohort, and write their tables and the report.

    Run again, it takes up whatever is finished under `out`. With other settings it adds a version
    there, in which the subtypes keep their numbers.

    Parameters
    ----------
    study
        A study file, a folder from cBioPortal or the GDC, or a mapping of the same keys in which
        any table may be a data frame.
    out
        The folder or ``s3://`` prefix to write to.
    quiet
        Print no progress.
    overrides
        Keys of the study file, such as ``k=4`` or ``**{"pathme.evaluations": 12}``.

    Returns
    -------
    The result, whose files are also in ``out/results``.

    Examples
    --------
    >>> from raypipe.data.simulate import simulate
    >>> study = simulate(n_samples=40, n_subtypes=2, n_pathways=6).study()
    >>> result = raypipe.run(study, "out", protocol="quick", quiet=True)
    >>> result.summary["k"], result.summary["verdict"]
    (2, 'distinct')
    """
    output, console = Output(out), terminal(quiet)
    claim = output.claim()
    loaded, remembered = load_overridden(study, overrides)
    require_usable(output, "run")
    about = {"overrides": remembered, "study": name_of(study)}
    return add_version("run", loaded, hash_study(loaded), about, output, claim, console)


def cluster(
    matrix: Uri | pd.DataFrame, out: Uri, *, quiet: bool = False, **overrides: Any
) -> Result:
    """Cluster any table by consensus sparse NMF.

    Parameters
    ----------
    matrix
        A file or a data frame, with samples in rows.
    out
        The folder or ``s3://`` prefix to write to.
    quiet
        Print no progress.
    overrides
        Settings such as `k`, `beta`, `runs`, `permutations`, `protocol` and `engine`.

    Returns
    -------
    The result, with the clusters and the verdict on them.

    Examples
    --------
    >>> scores = raypipe.load("out").scores.set_index("sample")
    >>> result = raypipe.cluster(scores, "nmf", k=2, protocol="quick", quiet=True)
    >>> result.clusters["cluster"].nunique()
    2
    """
    settings, output = validate(ClusterSettings, overrides, "cluster settings"), Output(out)
    require_usable(output, "cluster")
    table = read_sample_table(matrix)
    name = files.describe(matrix if isinstance(matrix, pd.DataFrame) else os.fspath(matrix))
    ks = candidate_ks(len(table), settings, source=name)
    values = table.to_numpy()
    if not np.ptp(values, axis=0).any():
        raise InputError(f"{name}: all rows are the same, so there is nothing to cluster.")

    embedded = Embedding.of(list(table.index), Embedded(list(table.columns), values, values))
    given = ingestion(output.store, "embedding", embedded)
    clustering = numbered_clustering(output, TABLE_STAGE, {"embedding": given.output}, settings)
    by_nmf = Settings(**dict(settings), clusterer="snmf")
    summary, cost = (
        blank_summary(len(table), by_nmf),
        clustering_estimate(len(values), values.shape[1], ks, by_nmf),
    )
    steps, record = [given, clustering], numbering_of(clustering)
    plan = Plan("cluster", steps, settings, summary, record, cpu_seconds=cost.cpu_seconds)
    return carry_out(plan, output, terminal(quiet))


def match(
    run: Uri, study: StudySource, out: Uri, *, quiet: bool = False, **overrides: Any
) -> Result:
    """Rate cell lines as models of the tumours of a run, and give each a subtype.

    Parameters
    ----------
    run
        The output of `run`.
    study
        The cell lines, given as for `run`.
    out
        The folder or ``s3://`` prefix to write to.
    quiet
        Print no progress.
    overrides
        Keys of the study file, such as ``k=4`` or ``**{"pathme.evaluations": 12}``.

    Returns
    -------
    The result. Its `matches` has a row for each line.

    Examples
    --------
    >>> from raypipe.data.simulate import simulate
    >>> study = simulate(n_samples=40, n_subtypes=2, n_pathways=6).study()
    >>> lines = {"assays": {"expression": study["assays"]["expression"].iloc[:, :8]}}
    >>> len(raypipe.match("out", lines, "lines", quiet=True).matches)
    8
    """
    from raypipe.cell_lines import stage

    fitted, output, console = load(run).version, Output(out), terminal(quiet)
    if fitted.record["command"] != "run":
        raise InputError(f"{os.fspath(run)} holds no embedding. Give the output of `raypipe run`.")
    require_usable(output, "match")
    study = load_study(study, overrides)
    ingested = read_study(study, needs_pathways=False)
    sources = {name: fitted.artifact(name) for name in ("cohort", "clustering")}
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
    """Write a simulated cohort and its study.yaml to `out`, and run it there.

    Parameters
    ----------
    out
        The folder or ``s3://`` prefix to write to.
    quiet
        Print no progress.
    overrides
        Keys of the study file, such as ``k=4`` or ``**{"pathme.evaluations": 12}``.

    Returns
    -------
    The result, as from `run`.

    Examples
    --------
    >>> result = raypipe.demo("demo", method="pca", k_max=4, protocol="quick", quiet=True)
    >>> result.summary["n_samples"]
    150
    """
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
    """Give each sample of a study a subtype of a run, or the reason for none. Ray is not used.

    Parameters
    ----------
    run
        The output of `run`, or the file that `export` wrote.
    study
        The new samples, given as for `run`. With endpoints or labels, the calls are also set
        against those.
    out
        The folder or ``s3://`` prefix to write to.
    quiet
        Print no progress.
    overrides
        Keys of the study file, such as ``k=4`` or ``**{"pathme.evaluations": 12}``.

    Returns
    -------
    The result. Its `clusters` has a row for each sample.

    Examples
    --------
    >>> from raypipe.data.simulate import simulate
    >>> study = simulate(n_samples=40, n_subtypes=2, n_pathways=6).study()
    >>> calls = raypipe.predict("out", study, "calls", quiet=True).clusters
    >>> int(calls["cluster"].nunique())
    2
    """
    classifier, output, console = _open(run), Output(out), terminal(quiet)
    require_usable(output, "predict")
    study = load_study(study, overrides)
    query, prediction = stage.predict(classifier, study)
    console.print("\n".join(query.audit.lines()))
    settings, store = settings_of(study), output.store
    steps = [
        ingestion(store, "outcomes", query.outcomes),
        ingestion(store, "audit", replace(query.audit, sample_assays=query.sample_assays)),
        ingestion(store, "prediction", prediction),
    ]
    record = {"run": classifier.name, "inputs": [asdict(file) for file in query.audit.inputs]}
    return carry_out(Plan("predict", steps, settings, {}, record), output, console)


def export(run: Uri, out: Uri) -> str:
    """Save a run's classifier as one file, which holds no patient's name or measurements.

    Parameters
    ----------
    run
        The output of `run`.
    out
        The file to write. One that exists is not replaced.

    Returns
    -------
    The file's address, which `predict` takes in place of the run.

    Examples
    --------
    >>> raypipe.export("out", "classifier.parquet")
    '...classifier.parquet'
    """
    content, uri = to_bytes(_open(run)), Location.of(out).uri
    place, name = Location.split(uri)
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
    return classifier_of(Result(version))


def report(
    run: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    anonymous: bool = False,
) -> str:
    """Draw the report of a result again, from what it stored. No file is ever replaced.

    Parameters
    ----------
    run
        The output of any command that writes a report.
    out
        The file to write, or its folder. By default it is under ``reports/`` in the run's output,
        unless the page is the very one that belongs in ``results/``.
    anonymous
        Leave out identifiers, paths and all that tells of a single patient.

    Returns
    -------
    The page's address.

    Examples
    --------
    >>> raypipe.report("out", anonymous=True)
    '...report-anonymous.html'
    """
    from raypipe.reporting.anonymity import anonymised
    from raypipe.reporting.page import REPORT, draw  # matplotlib is slow to import.

    version, output = load(run).version, Output(run)
    source = Source.of(version)
    drawn = draw(anonymised(source) if anonymous else source)
    if not anonymous and out is None:  # Only beside its tables can a page link to them.
        page, path = drawn.html.encode(), f"results/{REPORT}"
        recorded = version.record["files"].get(REPORT) == checksum(page)
        if recorded and output.root.read(path) in (None, page):
            output.root.write_new({path: page})
            return f"{output.root.uri}/{path}"
    page = drawn.without_links.encode()
    for warning in drawn.warnings:
        warnings.warn(str(warning), stacklevel=2)
    stem = "report-anonymous" if anonymous else "report"
    if out is not None:
        uri = Location.of(out).uri
        if Path(uri).is_dir() or not Path(uri).suffix:
            uri += f"/{stem}.html"
        folder, name = Location.split(uri)
        folder.write_new({name: page})
        return uri
    paths = (f"reports/{version.name}/{stem}{f'-{i}' if i > 1 else ''}.html" for i in count(1))
    path = next(path for path in paths if output.root.read(path) in (None, page))
    output.root.write_new({path: page})
    return f"{output.root.uri}/{path}"


def refresh(study: StudySource, out: Uri, *, quiet: bool = False, **overrides: Any) -> Result:
    """Bring a run up to date with its study, as a new version. The subtypes keep their numbers.

    Only what has changed is redone, and an empty output gets a first run.

    Parameters
    ----------
    study
        A study file, a folder from cBioPortal or the GDC, or a mapping of the same keys in which
        any table may be a data frame.
    out
        The folder or ``s3://`` prefix to write to.
    quiet
        Print no progress.
    overrides
        As for `run`. Settings that were overridden for the current version stay so.

    Returns
    -------
    The current result. ``summary["refresh"]`` says what has changed.

    Examples
    --------
    >>> from raypipe.data.simulate import simulate
    >>> study = {"assays": {"expression": simulate(40, n_subtypes=2, n_pathways=6).expression}}
    >>> first = raypipe.refresh(study, "nightly", method="pca", protocol="quick", quiet=True)
    >>> study["samples"] = {"exclude": ["P07"]}
    >>> raypipe.refresh(study, "nightly", quiet=True).summary["refresh"]["withdrawn"]
    1
    """
    output, console = Output(out), terminal(quiet)
    require_usable(output, "run")
    claim, latest = output.claim(), output.latest()
    loaded, remembered = load_overridden(study, overrides, latest)
    hashes = hash_study(loaded)
    if (
        latest
        and latest.record.get("request") == hashes.request
        and is_current_and_whole(latest, output)
        and not Result(latest).summary.get("missing_references")
    ):
        return unchanged(latest, output, console)
    about = {"overrides": remembered, "study": name_of(study)}
    return add_version("refresh", loaded, hashes, about, output, claim, console)


def prune(run: Uri) -> Pruned:
    """Remove every version but the current one, and all traces of people outside its cohort.

    This cannot be undone.

    Parameters
    ----------
    run
        The output of `run`.

    Returns
    -------
    What was removed, and which files of your own were left for you to check.

    Examples
    --------
    >>> raypipe.prune("out").n_samples
    40
    """
    output, result = Output(run), load(run)
    version, claim = result.version, output.claim(reads_input=False)
    if version.record["command"] != "run":
        raise InputError(
            f"{output.root.uri} holds the results of `raypipe {version.record['command']}`, and "
            "only a run can be pruned. Delete this output, and make it again without the patient."
        )
    if plan := without_outsiders(result, claim._replace(follows=version.name)):
        version = carry_out(plan, output, terminal(quiet=True)).version
    with StatusWriter(output.store, PRUNE):
        if not is_current_and_whole(version, output):
            raise StorageError(
                f"The current version of {output.root.uri} has just changed or is damaged, so "
                "nothing was removed. Refresh it, then prune again."
            )
        removed, foreign = keep_only(output, version)
    return Pruned(version.name, result.summary["n_samples"], removed, foreign)
