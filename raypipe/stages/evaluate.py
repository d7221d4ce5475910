"""Set the scores and clusters against labels, survival and the features themselves."""

from collections.abc import Mapping

from raypipe.config import Settings
from raypipe.data.cohort import Cohort, Outcomes
from raypipe.stages.evaluation import Findings, Subject
from raypipe.stages.evaluation.agreement import agreement
from raypipe.stages.evaluation.survival import holm_adjusted, survival_by_cluster
from raypipe.stages.work import Work
from raypipe.storage.artifacts import Parts


def run(inputs: Mapping[str, Parts], settings: Settings, work: Work) -> Parts:
    """Return the tables, summary and warnings of a run's evaluation."""
    clustering = inputs["clustering"]
    subject = Subject(
        Cohort.from_parts(inputs["cohort"]),
        Outcomes.from_parts(inputs["outcomes"]),
        inputs["embedding"]["scores"].iloc[:, 1:],
        clustering["clusters"]["cluster"].to_numpy(int),
        dict(zip(clustering["ks"], clustering["partitions"], strict=True)),
    )
    parts = [Findings(summary={"endpoints": {}, "labels": {}})]
    for label in subject.outcomes.labels:
        parts.append(agreement(subject, label).about("labels", "label", label))
    for endpoint in subject.outcomes.endpoints:
        found = [survival_by_cluster(subject, endpoint, settings), Findings({}, {"c_index": None})]
        parts.append(Findings.merge(found).about("endpoints", "endpoint", endpoint))
    findings = Findings.merge(parts)
    return Findings.merge([findings, holm_adjusted(findings)]).to_parts()
