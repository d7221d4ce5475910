"""The steps from a study to its subtypes, afresh or following an earlier version."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from raypipe.clustering import stage as cluster
from raypipe.clustering.members import clusterer_name
from raypipe.clustering.partition import Clustering
from raypipe.clustering.verdict import Technical
from raypipe.config import PLACEMENT, ClusterSettings, Settings
from raypipe.data.cohort import Cohort
from raypipe.embedding import stage as embed
from raypipe.errors import InputError, StorageError
from raypipe.evaluation import guided_search
from raypipe.evaluation import stage as evaluate
from raypipe.execution.jobs import INGEST, Outcome
from raypipe.execution.steps import Stage, Step, computation, ingestion
from raypipe.explanation import stage as explain
from raypipe.io import reference
from raypipe.notes import note
from raypipe.pipeline import changes
from raypipe.pipeline.reading import Reading, settings_of
from raypipe.pipeline.result import Result, classifier_of
from raypipe.pipeline.runner import Plan
from raypipe.prediction import stage as predict
from raypipe.prediction import training as classify
from raypipe.prediction.calls import call
from raypipe.storage.artifacts import Artifact, fingerprint
from raypipe.storage.output import Output, Version
from raypipe.storage.records import Findings, Record

_DESCRIBING: list[Stage[Any, Any]] = [explain.STAGE, classify.STAGE, evaluate.STAGE]
STAGES: list[Stage[Any, Any]] = [embed.STAGE, cluster.STAGE, *_DESCRIBING]
"""Those of a first run."""

_GIVEN = {"cohort", "partition", "signatures"}


def plan_study(source: Outcome[Reading], output: Output, earlier: Version | None) -> Plan:
    """Return the plan of a study.

    It keeps the embedding and clustering of `earlier` if their input and settings are the same,
    whichever release made them. A refit reuses its searches and numbers, and is compared with it.
    Without `earlier` the fit is a fresh one, which takes only its numbers from the output.
    """
    planner = _Planner(reading := source(), output, earlier)
    planner.ingest()
    planner.discover()
    planner.describe()
    planner.compare()

    ingested, settings = reading.ingested, planner.settings
    summary = {
        **blank_summary(len(ingested.cohort.samples), settings),
        "method": settings.method,
        "names": {str(number): name for number, name in settings.names.items()},
        "assays": {name: assay.transform for name, assay in ingested.cohort.assays.items()},
        "missing_references": reference.missing(ingested.audit),
        "assay_kinds": {name: assay.kind for name, assay in ingested.cohort.assays.items()},
    }
    record = {
        "command": "run",
        "inputs": [asdict(file) for file in ingested.audit.inputs],
        "assays": reading.hashes.assays,
        "request": reading.hashes.request,
        **numbering_of(planner.steps["clustering"]),
    }
    # The plan goes to the driver, and the assays stay where they were read.
    if (cohort := planner.steps["cohort"]).given:
        planner.steps["cohort"] = replace(cohort, given=partial(_cohort, source))
    steps, seconds = list(planner.steps.values()), reading.check.estimate.cpu_seconds
    return Plan("run", steps, settings, summary, record, cpu_seconds=seconds)


def _cohort(source: Outcome[Reading]) -> Cohort:
    return source().ingested.cohort


def numbered_clustering(
    output: Output,
    stage: Stage[cluster.Inputs, Clustering],
    inputs: Mapping[str, Artifact],
    settings: ClusterSettings,
) -> Step:
    """Return the step of a clustering whose subtypes keep the numbers that they have now."""

    def step(key: str | None) -> Step:
        numbers = {"numbered_as": Artifact(output.store, "clustering", key)} if key else {}
        return computation(output.store, stage, {**inputs, **numbers}, settings)

    if (latest := output.latest()) is None:
        return step(None)
    if (again := step(latest.record.get("numbered_as"))).output == latest.artifact("clustering"):
        return again
    if not latest.artifact("clustering").is_finished():
        raise StorageError(
            f"The clusters stored in {output.root.uri} are damaged, so a new fit cannot keep their "
            "numbers. Run the command that made them again, or choose another output."
        )
    return step(latest.artifact("clustering").key)


def numbering_of(step: Step) -> dict[str, str]:
    """Return what a version records of where its numbers came from, for a repeat to find it."""
    return {"numbered_as": step.inputs["numbered_as"].key} if "numbered_as" in step.inputs else {}


def changes_nothing(plan: Plan, version: Version) -> bool:
    """Return whether `version` answers the plan's cohort, outcomes and settings already."""
    keys = plan.artifacts
    given = next(step.given for step in plan.steps if step.output.stage == "outcomes")
    now = given().to_parts() if given else {}
    then, ignored = version.artifact("outcomes"), {*PLACEMENT, "match"}
    return (
        all(keys.get(name) == version.record["artifacts"].get(name) for name in _GIVEN)
        and plan.summary["missing_references"]
        == Result(version).summary.get("missing_references", [])
        and then.is_finished()
        # An earlier release stored fewer facts of the same outcomes.
        and then.key == fingerprint({name: now.get(name) for name in then.read()})
        and plan.settings.model_dump(exclude=ignored)
        == _settings_then(version, plan.settings).model_dump(exclude=ignored)
    )


def _settings_then(version: Version, now: ClusterSettings) -> Settings:
    """Return a version's settings. If it is older than `consensus`, that setting is no change."""
    then = Result(version).settings
    if "consensus" in version.record["settings"]:
        return then
    return then.model_copy(update={"consensus": dict(now).get("consensus")})


def blank_summary(n_samples: int, settings: Settings) -> dict[str, object]:
    """Return the entries that every clustering's summary has."""
    return {
        "n_samples": n_samples,
        "k": None,
        "verdict": None,
        "warnings": [],
        "endpoints": {},
        "protocol": settings.protocol,
        "clusterer": clusterer_name(settings),
        "seed": settings.seed,
    }


class _Planner:
    """The steps so far, by the name of their artifact."""

    def __init__(self, reading: Reading, output: Output, earlier: Version | None) -> None:
        self.reading, self.settings = reading, settings_of(reading.study)
        self.output, self.store, self.earlier = output, output.store, earlier
        self.before: Mapping[str, str] = earlier.record["artifacts"] if earlier else {}
        self.steps: dict[str, Step] = {}

    def ingest(self) -> None:
        ingested, earlier = self.reading.ingested, self.earlier
        given: dict[str, Record | None] = {
            "cohort": ingested.cohort,
            "outcomes": ingested.outcomes,
            "audit": ingested.audit,
            "technical": Technical.of(ingested.outcomes, ingested.cohort.samples),
            "partition": ingested.partition,
            "signatures": ingested.signatures,
        }
        for name, record in given.items():
            if record is not None:
                self.steps[name] = ingestion(self.store, name, record)
        if earlier and not self._unchanged("cohort"):
            self._keep_the_fit_of_the_same_values(earlier.artifact("cohort"))
        # The same input keeps its audit, from which names may have been pruned.
        if last := earlier or (self.output.last_prune() and self.output.latest()):
            inputs, audit = last.record.get("request", {}).get("inputs"), last.artifact("audit")
            if (
                inputs == self.reading.hashes.request["inputs"]
                and last.artifact("cohort") == self.steps["cohort"].output
                and audit.is_finished()
                and not Result(last).summary.get("missing_references")
            ):
                self.steps["audit"] = Step(INGEST, audit)

    def _keep_the_fit_of_the_same_values(self, stored: Artifact) -> None:
        then, now = stored.load(Cohort), self.reading.ingested.cohort
        if not now.has_measurements_of(then):
            return
        # Formats 1 and 2 describe the assays in fewer ways, and that alone is no change.
        older = (stored.manifest() or {})["format"] < 3
        if older and not any(assay.territory for assay in now.assays.values()):
            self._keep(INGEST, "cohort")
        else:
            self.before = {**self.before, "cohort": self.steps["cohort"].output.key}

    def discover(self) -> None:
        settings = self.settings
        self._fit(
            guided_search.STAGE if settings.guided_by_outcomes else embed.STAGE,
            ("cohort", "outcomes") if settings.reads_outcomes else ("cohort",),
            self._earlier(earlier="embedding"),
        )
        reads = ("cohort", "embedding", "partition", "technical")
        if "partition" in self.steps:  # The numbers are the study's own.
            self._fit(cluster.STAGE, reads, {})
        elif self.earlier:
            self._fit(cluster.STAGE, reads, self._earlier(earlier_clustering="clustering"))
        else:
            step = numbered_clustering(self.output, cluster.STAGE, self._made(*reads), settings)
            self.steps["clustering"] = step

    def describe(self) -> None:
        for stage in _DESCRIBING:
            self._compute(stage, self._made(*self.steps))

    def compare(self) -> None:
        if (earlier := self.earlier) is None:
            return
        if self._unchanged("clustering", "outcomes"):
            # The comparison that led to this fit and these outcomes still stands.
            for stage, name in ((INGEST, "newcomers"), (changes.STAGE.name, "changes")):
                if name in self.before and earlier.artifact(name).is_finished():
                    self._keep(stage, name)
            return
        known = earlier.artifact("clustering").load(Clustering).by_sample.index
        if added := set(self.reading.ingested.cohort.samples) - set(known):
            calls = ingestion(self.store, "newcomers", self._calls(earlier, added))
            self.steps = {"newcomers": calls, **self.steps}
        then = self._earlier(earlier_cohort="cohort", earlier_clustering="clustering")
        self._compute(changes.STAGE, self._made(*self.steps) | then)

    def _calls(self, earlier: Version, samples: set[str]) -> changes.EarlierCalls:
        """Return what the classifier of `earlier` says of `samples`, or why it cannot read them."""
        try:
            classifier = classifier_of(Result(earlier))
            query, _ = predict.read(classifier, self.reading.study)
        except InputError as error:
            warning = note("new_patients_not_classified", cause=str(error))
            return changes.EarlierCalls(findings=Findings(warnings=[warning]))
        calls = call(classifier, query.samples, query.assays).clusters
        return changes.EarlierCalls(calls[calls["sample"].isin(samples)].reset_index(drop=True))

    def _fit(
        self, stage: Stage[Any, Any], reads: tuple[str, ...], follows: Mapping[str, Artifact]
    ) -> None:
        then = self.earlier and stage.reads(_settings_then(self.earlier, self.settings))
        # An earlier release stored no technical columns, and its clusters stand.
        known = [name for name in reads if name != "technical" or name in self.before]
        if then == stage.reads(self.settings) and self._unchanged(*known):
            self._keep(stage.name, stage.artifact)
        else:
            self._compute(stage, {**self._made(*reads), **follows})

    def _compute(self, stage: Stage[Any, Any], available: Mapping[str, Artifact]) -> None:
        self.steps[stage.artifact] = computation(self.store, stage, available, self.settings)

    def _keep(self, stage: str, name: str) -> None:
        self.steps[name] = Step(stage, Artifact(self.store, name, self.before[name]))

    def _made(self, *names: str) -> dict[str, Artifact]:
        return {name: self.steps[name].output for name in names if name in self.steps}

    def _earlier(self, **roles: str) -> dict[str, Artifact]:
        earlier = self.earlier
        return {role: earlier.artifact(name) for role, name in roles.items()} if earlier else {}

    def _unchanged(self, *names: str) -> bool:
        keys = {name: artifact.key for name, artifact in self._made(*names).items()}
        return all(keys.get(name) == self.before.get(name) for name in names)
