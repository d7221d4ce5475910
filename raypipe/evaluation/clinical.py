"""The clusters against clinical variables, confounders and the completeness of the data."""

import re
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pandas as pd

from raypipe.data.cohort import Outcomes
from raypipe.data.variables import (
    RARE,
    TECHNICAL,
    as_variable,
    confounder_kind,
    recorded_confounders,
    words,
)
from raypipe.evaluation import LEVEL, MIN_GROUP, Subject
from raypipe.evaluation.activity import score_markers
from raypipe.evaluation.hazards import complete_cases, followed
from raypipe.notes import note
from raypipe.stats.group_tests import DRAWS, Test, anova, contingency
from raypipe.stats.ranks import q_values
from raypipe.stats.seeds import generator
from raypipe.stats.survival import logrank_test
from raypipe.storage.records import Findings

_IDENTIFIER = r"\b(id|uuid|barcode|mrn|identifier|accession|unnamed)\b"
_OUTCOME = (
    r"\b(os|pfs|pfi|dfs|dfi|dss|rfs|efs|dmfs|ttp|vital|survival|death|dead|deceased|censor\w*"
    r"|follow ?up|last contact|last known)\b"
)
MAX_CHARACTERISTICS = 25
_USUAL = r"\b(age|sex|gender|stage|grade|race|ethnicity|histolog\w+|smoking|ecog|msi|treatment)\b"
FLAG_LEVEL = 0.01
MIN_EFFECT = 0.1
MIN_MARKER_EFFECT = 0.5
"""Scores of the genes that formed the clusters nearly always differ a little, so they need more."""


def variables(outcomes: Outcomes) -> tuple[dict[str, pd.Series], dict[str, str]]:
    """Return the variables, as floats or text, and the reason why each other column is none."""
    kept, reasons = {}, {}
    for header, column in outcomes.clinical.items():
        name = str(header)
        named = name in outcomes.labels or name in outcomes.covariates
        coded = name == outcomes.batch or confounder_kind(name, column) in TECHNICAL
        found: pd.Series | str
        if not named and (name in outcomes.endpoint_columns or re.search(_OUTCOME, words(name))):
            found = "a survival outcome"
        elif not (named or coded) and re.search(_IDENTIFIER, words(name)):
            found = "an identifier"
        else:
            found = as_variable(column, categorical=coded or name in outcomes.labels)
        if isinstance(found, str):
            reasons[name] = found
        else:
            kept[name] = found
    return kept, reasons


def compare(groups: np.ndarray, variable: pd.Series, seed: int) -> Test | None:
    """Test a variable between groups, on the patients who have it; None if nothing varies."""
    known = variable.notna().to_numpy()
    groups, values = groups[known], variable.to_numpy()[known]
    codes, levels = pd.factorize(values, sort=True)
    if len(levels) < 2 or not 2 <= len(np.unique(groups)) < len(groups):
        return None
    rng = generator(seed, "clinical", variable.name)
    if variable.dtype.kind == "f":
        return anova(groups, values, rng)
    return contingency(groups, codes, rng)


def family(tests: Iterable[tuple[Mapping[str, object], Test | None]]) -> pd.DataFrame:
    """Return the tests that could be made, each after its description, with q and best first."""
    rows = [{**about, **test._asdict()} for about, test in tests if test is not None]
    if not rows:
        return pd.DataFrame()
    table = pd.DataFrame(rows).sort_values("p_value", kind="stable", ignore_index=True)
    return table.assign(q_value=q_values(table["p_value"]))


def clinical(subject: Subject, unseen: Subject | None, seed: int) -> Findings:
    """Describe `subject` by every variable, and test it, or `unseen` if it was supervised."""
    outcomes, unseen = subject.outcomes, unseen or subject
    kept, reasons = variables(outcomes)
    known = unseen.outcomes.clinical.notna()
    tests = family(
        (
            {"variable": name, "kind": "numeric" if values.dtype.kind == "f" else "categorical"},
            compare(unseen.clusters, values.where(known[name]), seed),
        )
        for name, values in kept.items()
    )
    tables = {}
    if reasons:
        tables["clinical_left_out"] = pd.DataFrame(reasons.items(), columns=["variable", "reason"])
    if tests.empty:
        return Findings(tables)
    associated = tests["variable"][tests["q_value"] < LEVEL].tolist()
    usual = [name for name in kept if re.search(_USUAL, words(name))]
    order = dict.fromkeys([*outcomes.covariates, *outcomes.labels, *usual, *associated, *kept])
    # Clusters that were trained on outcomes would flatter the labels.
    hidden = [] if unseen is subject else outcomes.labels
    shown = [name for name in order if name in kept and name not in hidden][:MAX_CHARACTERISTICS]
    rows = [(name, *row) for name in shown for row in _describe(kept[name], subject.clusters)]
    columns = ["variable", "level", "cluster", "n", "text"]
    tables |= {
        "clinical_tests": tests,
        "patient_characteristics": pd.DataFrame(rows, None, columns),
    }
    p_values = tests.set_index("variable")["p_value"]
    summary = {
        "clinical": {
            "tested": len(tests),
            "associated": associated,
            "out_of_fold": unseen is not subject,
        },
        "labels": {label: {"p_value": p_values.get(label)} for label in outcomes.labels},
    }
    return Findings(tables, summary)


def _describe(variable: pd.Series, clusters: np.ndarray) -> Iterator[tuple[str, int, int, str]]:
    """Yield the level, cluster, count and text of each cell. Cluster 0 is the whole cohort."""
    known, values = variable.notna().to_numpy(), variable.to_numpy()
    groups = {0: np.ones(len(known), bool)} | {n: clusters == n for n in np.unique(clusters)}
    parts = {number: values[members & known] for number, members in groups.items()}
    if variable.dtype.kind == "f":
        digits = max(0, 1 - int(np.floor(np.log10(np.std(parts[0]) * 2))))
        for number, part in parts.items():
            quartiles = np.quantile(part, [0.5, 0.25, 0.75]).tolist() if len(part) else []
            cells = [f"{quartile:z.{digits}f}" for quartile in quartiles]
            dash = " to " if parts[0].min() < 0 else "–"
            text = f"{cells[0]} ({cells[1]}{dash}{cells[2]})" if cells else ""
            yield "median (IQR)", number, len(part), text
    else:
        for level in sorted(set(parts[0]), key=lambda level: (level == RARE, level)):
            for number, part in parts.items():
                n = int((part == level).sum())
                yield level, number, n, f"{n:,} ({n / len(part):.0%})" if len(part) else ""
    if not known.all():
        for number, members in groups.items():
            n = int((members & ~known).sum())
            yield "unknown", number, n, f"{n:,}"


def confounders(subject: Subject, seed: int, supervised: str | None = None) -> Findings:
    """Test the clusters against each confounder that the study knows, and warn by name.

    The label that `supervised` the clusters is none.
    """
    table = family(
        (
            {"kind": kind, "variable": values.name, "descriptive": descriptive},
            compare(subject.clusters, values, seed),
        )
        for kind, values, descriptive in _suspects(subject)
        if values.name != supervised
    )
    if table.empty:
        return Findings(summary={"confounders": {"tested": [], "flagged": []}})
    table["descriptive"] = table.pop("descriptive")
    least = np.where(table["descriptive"], MIN_MARKER_EFFECT, MIN_EFFECT)
    table["flagged"] = (table["q_value"] < FLAG_LEVEL) & (table["effect"] >= least)
    flagged, warnings = table[table["flagged"]], []
    for kind, name, effect, q in flagged[["kind", "variable", "effect", "q_value"]].to_numpy():
        if kind in ("composition", "proliferation"):
            warnings.append(note(f"clusters_follow_{kind}", variable=name, effect=effect))
            continue
        named = name if kind in words(name).split() else f"{name} ({kind})"
        advice = note(f"confounder_{'corrected' if name == subject.outcomes.batch else kind}")
        warnings.append(
            note("clusters_confounded", variable=named, effect=effect, q=q, advice=advice)
        )
    summary = {"tested": sorted(table["variable"]), "flagged": flagged["variable"].tolist()}
    return Findings({"confounders": table}, {"confounders": summary}, warnings)


def _suspects(subject: Subject) -> Iterator[tuple[str, pd.Series, bool]]:
    """Yield each confounder's kind and values, and whether its assay shaped the clusters."""
    cohort = subject.cohort
    gaps = (
        ("missingness", pd.Series(assay.measured, name=f"missingness of {name}"))
        for name, assay in cohort.assays.items()
    )
    recorded = list(recorded_confounders(subject.outcomes, cohort.samples, gaps))
    yield from ((kind, values, False) for kind, values in recorded)
    if "purity" not in dict(recorded) and (scores := score_markers(cohort)):
        shaped = bool(cohort.assays[scores.assay].discovery.any())
        for name, values in zip(scores.names, scores.values.T.astype(float), strict=True):
            kind = "proliferation" if name == "proliferation" else "composition"
            yield kind, pd.Series(values, name=f"{name} score"), shaped


def selection(subject: Subject, seed: int) -> Findings:
    """Compare each set of complete cases with the rest on cluster, covariates and survival."""
    table = family(
        ({"kept": who, "n_kept": kept.sum(), "n_others": (~kept).sum(), "variable": name}, test)
        for who, kept in _complete(subject)
        if MIN_GROUP <= kept.sum() <= len(kept) - MIN_GROUP
        for name, test in _comparisons(subject, kept, seed)
    )
    if table.empty:
        return Findings()
    warnings = [
        note("complete_cases_differ", term=who, variables=rows["variable"])
        for who, rows in table[table["q_value"] < FLAG_LEVEL].groupby("kept")
    ]
    return Findings({"complete_cases": table.drop(columns=["n", "effect"])}, warnings=warnings)


def _complete(subject: Subject) -> Iterator[tuple[str, np.ndarray]]:
    measured = [assay.measured for assay in subject.cohort.assays.values()]
    yield "with every assay", np.logical_and.reduce(measured)
    for endpoint in list(subject.outcomes.endpoints)[:1]:
        positions = complete_cases(subject, endpoint).positions
        yield f"in the Cox models of {endpoint}", np.isin(range(len(subject.clusters)), positions)


def _comparisons(
    subject: Subject, kept: np.ndarray, seed: int
) -> Iterator[tuple[str, Test | None]]:
    outcomes = subject.outcomes
    yield "cluster", compare(kept, pd.Series(subject.clusters, name="cluster"), seed)
    for name in outcomes.covariates:
        if not isinstance(values := as_variable(outcomes.clinical[name]), str):
            yield name, compare(kept, values, seed)
    for endpoint in list(outcomes.endpoints)[:1]:
        positions, follow_up = followed(subject, endpoint)
        if follow_up.event.any() and len(np.unique(kept[positions])) == 2:
            rng = generator(seed, "complete cases", endpoint)
            found = logrank_test(
                follow_up, kept[positions], permutations=DRAWS, rng=rng, stop_early=True
            )
            yield endpoint, Test("log-rank", len(positions), found.statistic, np.nan, found.p_value)
