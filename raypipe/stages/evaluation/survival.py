"""Whether survival differs between the clusters."""

import numpy as np
import pandas as pd

from raypipe.config import Settings
from raypipe.methods.logrank import LogRank, logrank_test
from raypipe.methods.seeds import generator
from raypipe.methods.survival import FollowUp
from raypipe.stages.evaluation import Findings, Subject

PERMUTATIONS = {"quick": 1999, "default": 9999, "paper": 9999}
_CENSORING_PERMUTATIONS = 999


def followed(subject: Subject, endpoint: str) -> tuple[np.ndarray, FollowUp]:
    """Return the positions of the patients who were ever at risk, and their follow-up."""
    table = subject.outcomes.endpoints[endpoint]
    time, event = table["time"].to_numpy(float), table["event"].to_numpy(float)
    usable = np.isfinite(time) & np.isfinite(event)
    entry = table["entry"].to_numpy(float) if "entry" in table else None
    if entry is not None:
        usable &= entry < time
    return np.flatnonzero(usable), FollowUp(time, event == 1, entry)[usable]


def survival_by_cluster(
    subject: Subject, endpoint: str, settings: Settings, *, candidates: int = 1
) -> Findings:
    """Run the log-rank test of one endpoint across the clusters.

    If outcomes chose the embedding among several `candidates`, the p-value is multiplied by
    their number. No candidate itself depends on outcomes, so Bonferroni's bound holds.
    """
    patients, follow_up = followed(subject, endpoint)
    groups, events = subject.clusters[patients], int(follow_up.event.sum())
    names, sizes = np.unique(groups, return_counts=True)
    summary = {"n": len(patients), "events": events, "p_value": None}
    if events == 0 or len(names) < 2:
        reason = "has no events" if events == 0 else "is known in only one cluster"
        warning = f"Endpoint {endpoint} {reason}, so survival was not compared between clusters."
        return Findings(summary=summary, warnings=[warning])

    def test(outcome: FollowUp, permutations: int) -> LogRank:
        rng = generator(settings.seed, "log-rank", endpoint)
        return logrank_test(outcome, groups, permutations=permutations, rng=rng)

    permutations = settings.evaluation.permutations or PERMUTATIONS[settings.protocol]
    result = test(follow_up, permutations)
    warnings = []
    censoring = FollowUp(follow_up.time, ~follow_up.event, follow_up.entry)
    if censoring.event.any() and test(censoring, _CENSORING_PERMUTATIONS).p_value <= 0.01:
        warnings.append(
            f"The clusters differ in how long {endpoint} was followed up, which can distort the "
            "log-rank test. Check whether they follow the centre or the year of diagnosis."
        )
    table = pd.DataFrame(
        {
            "cluster": names,
            "n": sizes,
            "events": result.observed.astype(int),
            "expected_events": result.expected,
        }
    )
    tested = {
        "p_value": min(1.0, candidates * result.p_value),
        "p_value_asymptotic": result.p_value_asymptotic,
        "logrank_statistic": result.statistic,
        "permutations": permutations,
    }
    return Findings({"survival_by_cluster": table}, summary | tested, warnings)


def holm_adjusted(findings: Findings) -> Findings:
    """Return the p-values of all endpoints but the primary one, adjusted by Holm's method."""
    endpoints = findings.summary.get("endpoints", {})
    p_values = pd.Series({name: e["p_value"] for name, e in endpoints.items()}, dtype=float)
    secondary = p_values.iloc[1:].dropna().sort_values()
    adjusted = (secondary * np.arange(len(secondary), 0, -1)).cummax().clip(upper=1)
    entries = {
        name: {"primary": position == 0, "p_value_adjusted": adjusted.get(name, p_values[name])}
        for position, name in enumerate(endpoints)
    }
    return Findings(summary={"endpoints": entries})
