"""Whether survival, or a treatment's effect on it, differs between the clusters."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd

from raypipe.config import Settings
from raypipe.data.cohort import Outcomes
from raypipe.data.outcomes import as_categories, category_keys
from raypipe.errors import InputError
from raypipe.evaluation import MIN_GROUP, Subject, entries, splits
from raypipe.evaluation.hazards import (
    MIN_EVENTS,
    Patients,
    cluster_hazards,
    complete_cases,
    fit_model,
    followed,
)
from raypipe.io.tables import find_column
from raypipe.notes import listing, note
from raypipe.stats.cox import likelihood_ratio
from raypipe.stats.kaplan_meier import kaplan_meier, still_followed
from raypipe.stats.ranks import q_values
from raypipe.stats.seeds import generator
from raypipe.stats.survival import Z_95, FollowUp, LogRank, logrank_test
from raypipe.storage.records import Findings

_MAX_TICKS = 7
_DECIMAL = np.outer(10.0 ** np.arange(-3, 10), [1, 2, 5]).ravel()
_YEARS = np.array([1, 2, 3, 5, 10])
_STEPS = {"months": np.r_[1, 3, 6, 12 * _YEARS], "days": np.r_[7, 30, 90, 180, 365 * _YEARS]}
_CENSORING_PERMUTATIONS = 999
MIN_ARM, MAX_ARMS = 5, 6
_CONTROLS = ("0", "no", "n", "false", "none", "control", "placebo", "untreated", "observation")


def curves(groups: np.ndarray, follow_up: FollowUp, unit: str | None) -> Findings:
    """Return the curves and numbers at risk, and in ``survival_by_cluster`` medians and means.

    Means are restricted to the longest time to which every cluster of `MIN_GROUP` was followed.
    """
    split = {number: follow_up[groups == number] for number in np.unique(groups)}
    ends = [one.time.max() for one in split.values() if len(one) >= MIN_GROUP]
    horizon, ticks = min(ends, default=follow_up.time.max()), _ticks(follow_up.time.max(), unit)
    steps, at_risk, figures = [], [], []
    for number, one in split.items():
        curve = kaplan_meier(one)
        steps.append(pd.DataFrame({"cluster": number, **curve._asdict()}))
        counts = still_followed(one, ticks)
        at_risk.append(pd.DataFrame({"cluster": number, "time": ticks, "at_risk": counts}))
        mean, error = curve.restricted_mean(horizon) if len(one) >= MIN_GROUP else (np.nan, np.nan)
        margin = Z_95 * error if error > 0 else np.nan
        figures.append((number, *curve.median(), mean, mean - margin, mean + margin))
    columns = [f"{name}{end}" for name in ("median", "rmst") for end in ("", "_lower", "_upper")]
    tables = {
        "survival_curves": pd.concat(steps),
        "numbers_at_risk": pd.concat(at_risk),
        "survival_by_cluster": pd.DataFrame(figures, columns=["cluster", *columns]),
    }
    return Findings(tables, {"rmst_horizon": horizon})


def mean_differences(pairs: pd.DataFrame, by_cluster: pd.DataFrame) -> pd.DataFrame:
    """Add to `pairs` by how much each ``cluster``'s restricted mean exceeds the ``other``'s."""
    means = by_cluster.set_index("cluster")[["rmst", "rmst_upper"]]
    (first, first_upper), (second, second_upper) = (
        means.loc[pairs[column]].to_numpy().T for column in ("cluster", "other")
    )
    gap, margin = first - second, np.hypot(first_upper - first, second_upper - second)
    return pairs.assign(rmst_difference=gap, rmst_lower=gap - margin, rmst_upper=gap + margin)


def _ticks(end: float, unit: str | None) -> np.ndarray:
    steps = np.r_[_STEPS.get(unit or "", []), _DECIMAL, 2 * end + 1]
    step = steps[end / steps < _MAX_TICKS][0]
    return step * np.arange(end // step + 1)


def logrank_permutations(settings: Settings) -> int:
    """Return the number of permutations for a log-rank test."""
    return settings.evaluation.permutations or settings.preset.survival_permutations


def cox_permutations(settings: Settings) -> int:
    """Return the number of permutations for a test that refits a Cox model to each."""
    return max(logrank_permutations(settings) // 5, 99)


def compare_survival(
    subject: Subject, endpoint: str, settings: Settings, *, candidates: int = 1
) -> Findings:
    """Return the curves, the log-rank tests and the Cox models of the clusters on one endpoint."""
    overall = survival_by_cluster(subject, endpoint, settings, candidates=candidates)
    unit = subject.outcomes.units.get(endpoint)
    unknown = Findings(summary={"unit": unit, "cox_p_value": None})
    if not overall.tables:
        return Findings.merge([overall, unknown])
    positions, follow_up = followed(subject, endpoint)
    groups = subject.clusters[positions]
    drawn = curves(groups, follow_up, unit)
    figures = drawn.tables["survival_by_cluster"]
    pairs = _pairs(groups, follow_up, endpoint, settings, candidates)
    tables = drawn.tables | {
        "survival_by_cluster": overall.tables["survival_by_cluster"].merge(figures, on="cluster"),
        "survival_pairs": mean_differences(pairs, figures),
    }
    cox = cluster_hazards(
        subject.clusters,
        Patients(positions, pd.DataFrame(index=range(len(positions))), follow_up, []),
        complete_cases(subject, endpoint),
        endpoint,
        permutations=cox_permutations(settings),
        rng=generator(settings.seed, "likelihood ratio", endpoint),
        candidates=candidates,
    )
    summary = {**overall.summary, **unknown.summary, **drawn.summary, **cox.summary}
    return Findings(tables | cox.tables, summary, overall.warnings + cox.warnings)


def _pairs(
    groups: np.ndarray, follow_up: FollowUp, endpoint: str, settings: Settings, candidates: int
) -> pd.DataFrame:
    rows = []
    for pair in combinations(np.unique(groups).tolist(), 2):
        both, statistic, p_value = np.isin(groups, pair), np.nan, np.nan
        if follow_up.event[both].any():
            # With two clusters this repeats the overall test, draw for draw.
            only = both.all()
            statistic, p_value, *_ = logrank_test(
                follow_up[both],
                groups[both],
                permutations=logrank_permutations(settings),
                rng=generator(settings.seed, "log-rank", endpoint, *(() if only else pair)),
                stop_early=not only,
            )
        rows.append((*pair, statistic, np.minimum(1.0, candidates * p_value)))
    table = pd.DataFrame(rows, columns=["cluster", "other", "statistic", "p_value"])
    return table.assign(q_value=q_values(table["p_value"]))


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
        code = "survival_without_events" if events == 0 else "endpoint_in_one_cluster"
        warning = note(code, endpoint=endpoint)
        return Findings(summary=summary, warnings=[warning])

    def test(outcome: FollowUp, permutations: int) -> LogRank:
        rng = generator(settings.seed, "log-rank", endpoint)
        return logrank_test(outcome, groups, permutations=permutations, rng=rng)

    result = test(follow_up, logrank_permutations(settings))
    warnings = []
    censoring = FollowUp(follow_up.time, ~follow_up.event, follow_up.entry)
    if censoring.event.any() and test(censoring, _CENSORING_PERMUTATIONS).p_value <= 0.01:
        warnings.append(note("follow_up_differs", endpoint=endpoint))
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
        "permutations": result.permutations,
    }
    return Findings({"survival_by_cluster": table}, summary | tested, warnings)


def split_survival(
    subject: Subject, table: pd.DataFrame, endpoint: str, settings: Settings, *, candidates: int = 1
) -> Findings:
    """Compare survival between the subgroups of each split in the `table` of clusters."""
    positions, follow_up = followed(subject, endpoint)
    parts = []
    for split, members, subgroups in splits(table):
        known = np.isin(members, positions)
        groups, own = subgroups[known], follow_up[positions.searchsorted(members[known])]
        names, sizes = np.unique(groups, return_counts=True)
        if len(names) < 2 or not own.event.any():
            continue
        rng, permutations = (
            generator(settings.seed, "log-rank", endpoint, split),
            logrank_permutations(settings),
        )
        test = logrank_test(own, groups, permutations=permutations, rng=rng, stop_early=True)
        rows = {
            "split": split,
            "subgroup": names.astype(object),
            "n": sizes,
            "events": test.observed.astype(int),
            "expected_events": test.expected,
            "median": [kaplan_meier(own[groups == name]).median()[0] for name in names],
            "p_value": min(1.0, candidates * test.p_value),
        }
        parts.append(pd.DataFrame(rows))
    if not parts:
        return Findings()
    adjusted = q_values(np.array([part["p_value"][0] for part in parts]))
    found = pd.concat(part.assign(q_value=q) for part, q in zip(parts, adjusted, strict=True))
    return Findings({"split_survival": found})


def holm_adjusted(findings: Findings) -> Findings:
    """Adjust the log-rank tests of all endpoints but the primary one by Holm's method.

    The Cox tests of all endpoints are one family, and get q-values.
    """
    endpoints = entries(findings, "endpoints")
    p_values = pd.Series({name: e["p_value"] for name, e in endpoints.items()}, dtype=float)
    secondary = p_values.iloc[1:].dropna().sort_values()
    adjusted = (secondary * np.arange(len(secondary), 0, -1)).cummax().clip(upper=1)
    cox = q_values(np.array([e.get("cox_p_value") for e in endpoints.values()], float))
    found = {
        name: {
            "primary": position == 0,
            "p_value_adjusted": adjusted.get(name, p_values[name]),
            "cox_q_value": cox[position],
        }
        for position, name in enumerate(endpoints)
    }
    return Findings(summary={"endpoints": found})


def arms(outcomes: Outcomes, wanted: str) -> pd.Series:
    """Return each patient's arm, as a category whose first level is the control.

    Arms of under `MIN_ARM` patients count as unknown.
    """
    columns, start = outcomes.clinical.columns, f"`evaluation.treatment` names {wanted!r}"
    header = wanted if wanted in columns else find_column(columns, [wanted])
    if header is None:
        known = f"The columns are {listing(columns, 30)}" if len(columns) else "Add `clinical:`"
        raise InputError(f"{start}, which is not a clinical column. {known}.")
    if not outcomes.endpoints:
        raise InputError(f"{start}, but there is no endpoint with events. Add `endpoints:`.")
    values = as_categories(outcomes.clinical[header])
    sizes = values.value_counts().sort_index().sort_values(ascending=False, kind="stable")
    levels = pd.Series(sizes.index[sizes >= MIN_ARM], dtype=object)
    if not 2 <= len(levels) <= MAX_ARMS:
        raise InputError(
            f"{start}, which has {len(levels)} value(s) that {MIN_ARM} or more patients share. "
            f"Give a column with 2 to {MAX_ARMS} arms, such as yes and no."
        )
    control = levels[category_keys(levels).isin(_CONTROLS).idxmax()]
    order = [control, *sorted(set(levels) - {control})]
    return values.where(values.isin(order)).astype(pd.CategoricalDtype(order))


def treatment_effects(
    subject: Subject, endpoint: str, given: pd.Series, settings: Settings
) -> Findings:
    """Return each arm's hazard ratio within each cluster, and test whether those differ.

    `given` comes from `arms`. A cluster needs `MIN_ARM` controls, and as many in another arm.
    """
    covariates = [name for name in subject.outcomes.covariates if name != given.name]
    subject = replace(subject, outcomes=replace(subject.outcomes, covariates=covariates))
    patients = complete_cases(subject, endpoint)
    cells = pd.DataFrame({"cluster": subject.clusters, "arm": given.cat.codes.to_numpy()})
    cells = cells.iloc[patients.positions]
    sizes = cells[cells["arm"] >= 0].value_counts().sort_index()
    large = sizes[sizes >= MIN_ARM].reset_index(name="n")
    treated = large[(large["arm"] > 0) & large["cluster"].isin(large["cluster"][large["arm"] == 0])]
    usable = pd.MultiIndex.from_frame(cells).isin(sizes.index[sizes >= MIN_ARM])
    usable &= cells["cluster"].isin(treated["cluster"]).to_numpy()
    patients, (groups, arm) = patients.among(usable), cells[usable].to_numpy().T[..., None]
    follow_up = patients.follow_up
    if not treated["arm"].duplicated().any() or follow_up.event.sum() < MIN_EVENTS:
        needs = {"events": MIN_EVENTS, "n": MIN_ARM}
        warning = note("interaction_not_tested", variable=given.name, endpoint=endpoint, **needs)
        return Findings(summary={"interaction_p_value": None}, warnings=[warning])

    inside = groups == treated["cluster"].to_numpy()
    effects, strata = inside & (arm == treated["arm"].to_numpy()), groups == np.unique(groups)[1:]
    common = arm == np.unique(treated["arm"])
    test = likelihood_ratio(
        np.hstack([strata, common, patients.covariates.to_numpy(float)]),
        effects.astype(float),
        follow_up,
        permutations=cox_permutations(settings),
        rng=generator(settings.seed, "interaction", endpoint),
    )
    compared = effects | (inside & (arm == 0))
    about = {
        "cluster": treated["cluster"].to_numpy(),
        "treatment": given.cat.categories[treated["arm"]],
        "control": given.cat.categories[0],
        "n": compared.sum(axis=0),
        "events": compared[follow_up.event].sum(axis=0),
    }
    table = pd.DataFrame(about).join(fit_model(np.hstack([effects, strata]), patients).ratios)
    summary = {
        "interaction_p_value": test.p_value,
        "interaction_p_value_asymptotic": test.p_value_asymptotic,
    }
    return Findings(
        {"treatment_effects": table.assign(q_value=q_values(table["p_value"]))}, summary
    )
