"""Read and check a study, estimate its cost, and tell whether its input is what it was."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from rich.console import Console

from raypipe.clustering import clusterers as snmf
from raypipe.clustering.consensus import MOST_PAIRED
from raypipe.clustering.members import clusterer_name
from raypipe.clustering.space import MOST_CLUSTERED
from raypipe.clustering.stage import candidate_ks
from raypipe.config import PLACEMENT, Settings
from raypipe.config.study import REFERENCE_NAMES, Inputs, Study
from raypipe.data.cohort import Cohort
from raypipe.data.ingest import Ingested, read_study
from raypipe.embedding.pathme.tasks import budget
from raypipe.embedding.stage import METHODS, embedding
from raypipe.errors import InputError
from raypipe.evaluation import stage as evaluate
from raypipe.execution.work import Engine, InlineEngine
from raypipe.io import files
from raypipe.io.audit import Audit, InputFile
from raypipe.storage.artifacts import fingerprint

_PROCESS_BYTES, _BYTES_PER_SECOND = 0.4 * 2**30, 4e7


class Estimate(NamedTuple):
    """The work on one core, and the memory of all processes with two workers."""

    cpu_seconds: float
    memory_bytes: float

    def __str__(self) -> str:
        scales = ((3600, "hours"), (60, "minutes"), (0, "seconds"))
        size, unit = next(scale for scale in scales if self.cpu_seconds >= 2 * scale[0])
        return (
            f"Roughly {float(f'{self.cpu_seconds / max(size, 1):.1g}'):.0f} {unit} on one core, "
            f"and {self.memory_bytes / 2**30:.1f} GiB of memory."
        )


def estimate(cohort: Cohort, ks: Sequence[int], settings: Settings) -> Estimate:
    """Scale timings from one recent x86 core to this cohort. Expect to be off threefold."""
    n = len(cohort.samples)
    seconds, n_scores = _factor_seconds(cohort, settings), 30
    if "pathme" in settings.methods:
        seconds, n_scores = seconds + _pathme_seconds(cohort, settings), len(cohort.pathways)
    clustering = clustering_estimate(n, n_scores, ks, settings)
    seconds, pairs = seconds + clustering.cpu_seconds, clustering.memory_bytes
    data = sum(assay.values.nbytes for assay in cohort.assays.values())
    seconds += 4e-3 * n + 1e-7 * data  # Reading, explaining and evaluating.
    worker = _PROCESS_BYTES + max(settings.stack_memory_mb << 20, pairs)
    memory = 3 * data + (worker if settings.engine == "inline" else 2 * worker + 4 * _PROCESS_BYTES)
    return Estimate(8 + seconds, memory)


def clustering_estimate(n: int, n_scores: int, ks: Sequence[int], settings: Settings) -> Estimate:
    """Return the cost of clustering `n` samples alone."""
    runs, permutations = snmf.effort(settings)
    n = n if settings.preset.published_clustering else min(n, MOST_CLUSTERED)
    # The resamples and their consensus, the gap test, and the tree.
    seconds = 2 + 8e-3 * n + 2e-6 * n * sum(ks) * settings.preset.resamples
    paired, n_betas = min(n, MOST_PAIRED), len(snmf.given_betas(settings)) or 1
    if clusterer_name(settings) != "snmf":
        return Estimate(seconds, 20 * paired**2)
    seconds += 3e-9 * n * n_scores * sum(ks) * runs * (n_betas + 2 * permutations)
    seconds += 2e-8 * paired**2 * len(ks) * (n_betas + permutations)
    return Estimate(seconds, 20 * paired**2)


def _pathme_seconds(cohort: Cohort, settings: Settings) -> float:
    n, limit = len(cohort.samples), settings.pathme.max_features
    features = sum(min(len(f), limit) for found in cohort.pathways.values() for f in found.values())
    evaluations, max_epochs = budget(settings)
    fits, preset = evaluations * settings.pathme.folds, settings.preset
    if preset.published_pathme:
        return 1.2e-8 * features * n * min(max_epochs, 150) * (fits + 1)
    # A fit's steps are limited, and the search takes a sample of the pathways.
    per_epoch = 2e-4 * fits * min(1, features / 5000) + 6e-7 * features * (1 + preset.reruns)
    return per_epoch * max_epochs + 5e-8 * features * n


def _factor_seconds(cohort: Cohort, settings: Settings) -> float:
    features = sum(min(assay.discovery.sum(), 5000) for assay in cohort.assays.values())
    n, preset = len(cohort.samples), settings.preset
    if "maui" not in settings.methods:
        return 1e-7 * features * n
    if preset.published_maui:
        return 3e-5 * features * n
    return 3e-7 * features * (min(n, 10_000) + min(n, 2500) * preset.maui_evaluations)


Uri = str | os.PathLike[str]
StudySource = Uri | Mapping[str, Any] | Study


@dataclass(frozen=True)
class Check:
    """What `check` found. Printing it gives the text of `raypipe check`."""

    audit: Audit
    estimate: Estimate

    def __str__(self) -> str:
        return "\n".join([*self.audit.lines(), "Cost", f"  {self.estimate}"])


class Hashes(NamedTuple):
    """A study, hashed before it is read: a file that changes meanwhile counts as changed later.

    Attributes
    ----------
    request
        One hash for the ``inputs``, wherever they lie, and one for the ``settings``.
    """

    files: list[InputFile]
    assays: dict[str, str]
    request: dict[str, str]


def hash_study(study: Study) -> Hashes:
    """Hash every file and data frame that the study names."""
    found: dict[str, InputFile] = {}

    def hashed(source: files.Source) -> str:
        if isinstance(source, pd.DataFrame):
            return files.sha256(source)
        if source not in found and source not in REFERENCE_NAMES:
            with suppress(InputError):  # If the file is needed, its reader says what is wrong.
                found[source] = InputFile(files.describe(source), files.sha256(source))
        return found[source].sha256 if source in found else files.describe(source)

    inputs = study.model_dump(
        mode="json", include=set(Inputs.model_fields), context={"show": hashed}
    )
    settings = study.model_dump(mode="json", include=set(Settings.model_fields) - PLACEMENT)
    inputs["primary_endpoint"] = list(study.endpoints)  # A fingerprint ignores the order of keys.
    return Hashes(
        list(found.values()),
        {name: assay["path"] for name, assay in inputs["assays"].items()},
        {"inputs": fingerprint(inputs), "settings": fingerprint(settings)},
    )


@dataclass(frozen=True)
class Reading:
    """A study that is fit to run, with `method: auto` settled."""

    study: Study
    hashes: Hashes
    ingested: Ingested
    check: Check


def reading_seconds(hashes: Hashes) -> float:
    """Return a low estimate of the CPU time that parsing the study's local files takes."""
    sizes = (path.stat().st_size for file in hashes.files if (path := Path(file.name)).is_file())
    return sum(sizes) / _BYTES_PER_SECOND


def read(study: Study, hashes: Hashes, engine: Engine | None = None) -> Reading:
    """Ingest a study, or raise `InputError` for whatever would stop a later stage."""
    embedding(study.methods)  # An unknown method is refused before any file is read.
    engine = engine or InlineEngine()
    ingested = read_study(
        study,
        needs_pathways=any(METHODS[name].NEEDS_PATHWAYS for name in study.methods),
        needs_network=study.needs_network,
        may_lack=study.method == "auto" and len(study.methods) > 1,
        hashed=hashes.files,
        spread=engine.spread,
        together=engine.together,
    )
    cohort, outcomes = ingested.cohort, ingested.outcomes
    usable = [m for m in study.methods if cohort.pathways or not METHODS[m].NEEDS_PATHWAYS]
    settled: dict[str, object] = {"method": usable if usable[1:] else usable[0]}
    settled["names"] = ingested.names | study.names
    if len(usable) < len(study.methods):
        settled["consensus"] = study.in_consensus
    study = study.model_copy(update=settled)
    ks = candidate_ks(len(cohort.samples), study, source="the cohort")
    embedding(study.methods).check(cohort, outcomes, study)
    evaluate.check(outcomes, study)
    return Reading(study, hashes, ingested, Check(ingested.audit, estimate(cohort, ks, study)))


def name_of(study: StudySource) -> str | None:
    """Return what the report calls a study: its file, or the folder of a study.yaml."""
    if not isinstance(study, str | os.PathLike):
        return None
    path = Path(files.redact(os.fspath(study))).absolute()
    return path.parent.name if path.stem == "study" else path.stem


def settings_of(study: Study) -> Settings:
    """Return the settings alone: workers get neither the input's addresses nor its frames."""
    return Settings(**{name: getattr(study, name) for name in Settings.model_fields})


def terminal(quiet: bool) -> Console:
    """Return where a command reports its progress, as plain text."""
    return Console(
        stderr=True, quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True
    )
