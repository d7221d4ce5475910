"""Cox models of the scores and of the clusters, alone and beside the covariates."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from raypipe.data.cohort import Outcomes
from raypipe.data.outcomes import stage_numbers
from raypipe.evaluation import LEVEL, MIN_GROUP, Subject
from raypipe.execution.work import Work
from raypipe.notes import Note, note
from raypipe.stats.cox import CoxFits, fit_cox, likelihood_ratio, proportional_hazards, screen
from raypipe.stats.ranks import q_values
from raypipe.stats.scaling import standardise
from raypipe.stats.survival import Z_95, FollowUp
from raypipe.storage.records import Findings

MIN_EVENTS = 10
MIN_LEVEL_SIZE = 5
EVENTS_PER_SCORE = 10
_MIN_OFF_MEDIAN = 5
_SCREENED_CELLS = 1 << 19
_REDUNDANT = 0.9
_NO_ESTIMATE = 10.0
"""A standard error this large, per standard deviation, means that the estimate ran off."""
DRIFT_LEVEL = 0.01
_NO_CLUSTER_ESTIMATE = 100.0
"""A standard error this large, over a term's whole range, means that the estimate ran off."""


class Patients(NamedTuple):
    """Those with an endpoint and every covariate, at `positions` in the cohort."""

    positions: np.ndarray
    covariates: pd.DataFrame
    follow_up: FollowUp
    warnings: list[Note]

    def among(self, kept: np.ndarray) -> "Patients":
        """Return the `kept` patients, with the terms that vary among them."""
        terms = self.covariates[kept].reset_index(drop=True)
        terms = terms.loc[:, terms.nunique() > 1]
        return Patients(self.positions[kept], terms, self.follow_up[kept], self.warnings)


def followed(subject: Subject, endpoint: str) -> tuple[np.ndarray, FollowUp]:
    """Return the positions of the patients who were ever at risk, and their follow-up."""
    table = subject.outcomes.endpoints[endpoint]
    time, event = table["time"].to_numpy(float), table["event"].to_numpy(float)
    usable = np.isfinite(time) & np.isfinite(event)
    entry = table["entry"].to_numpy(float) if "entry" in table else None
    if entry is not None:
        usable &= entry < time
    return np.flatnonzero(usable), FollowUp(time, event == 1, entry)[usable]


def complete_cases(subject: Subject, endpoint: str) -> Patients:
    """Return the patients that Cox models of `endpoint` can use."""
    positions, follow_up = followed(subject, endpoint)
    terms, warnings = covariate_terms(subject.outcomes, positions)
    complete = terms.notna().all(axis=1).to_numpy()
    if (~complete).sum() > 0.1 * len(complete):
        counts = {"n": (~complete).sum(), "total": len(complete)}
        warnings.append(note("cox_lacks_covariates", endpoint=endpoint, **counts))
    return Patients(positions, terms, follow_up, warnings).among(complete)


def covariate_terms(outcomes: Outcomes, patients: np.ndarray) -> tuple[pd.DataFrame, list[Note]]:
    """Return the terms of the patients at these positions, NaN where unknown, and warnings.

    A covariate that most of the patients lack, or that does not vary, is left out.
    """
    clinical = outcomes.clinical.iloc[patients].reset_index(drop=True)
    kept, warnings = [clinical[[]]], []
    for name in outcomes.covariates:
        terms = _terms(clinical[name])
        if terms.notna().all(axis=1).mean() >= 0.5 and (terms.nunique() > 1).any():
            kept.append(terms)
        else:
            warnings.append(note("covariate_left_out", variable=name))
    return pd.concat(kept, axis=1), warnings


def _terms(column: pd.Series) -> pd.DataFrame:
    if pd.api.types.is_numeric_dtype(column):
        return column.astype(float).replace([np.inf, -np.inf], np.nan).to_frame()
    text = column.dropna().astype(str)
    stage = stage_numbers(text).dropna()
    if len(stage) > 0.8 * len(text):
        return stage.astype(float).reindex(column.index).to_frame(column.name)
    sizes = text.value_counts().sort_index().sort_values(ascending=False, kind="stable")
    levels = sizes.index[sizes >= MIN_LEVEL_SIZE][1:]
    indicators = pd.get_dummies(text, dtype=float)[levels].add_prefix(f"{column.name}=")
    return indicators.reindex(column.index)


def hazards(
    scores: pd.DataFrame, covariates: pd.DataFrame, follow_up: FollowUp, endpoint: str, work: Work
) -> Findings:
    """Return each score's hazard ratio per standard deviation, and a joint model of the best."""
    scores = scores.loc[:, (scores != scores.median()).sum() >= _MIN_OFF_MEDIAN]
    if scores.empty:
        return Findings(summary={"relevant_scores": []})
    scores = pd.DataFrame(standardise(scores.to_numpy(float)), columns=scores.columns)
    step, terms = max(1, _SCREENED_CELLS // len(scores)), standardise(covariates.to_numpy(float))
    blocks = [partial(_screen, columns=slice(i, i + step)) for i in range(0, scores.shape[1], step)]
    shared = scores.to_numpy(), terms, follow_up
    fits = CoxFits(*np.hstack(work.calls(f"hazards of {endpoint}", blocks, shared)))
    adjusted = q_values(fits.p_values)
    fits = CoxFits(*np.where(fits.errors < _NO_ESTIMATE, fits, np.nan))
    table = ratios(fits).assign(q_value=adjusted, relevant=adjusted < LEVEL)
    table.insert(0, "score", scores.columns)
    table = table.sort_values("p_value", kind="stable")
    relevant = table.loc[table["relevant"], "score"].tolist()
    found = Findings({"cox_scores": table}, {"relevant_scores": relevant})
    if not relevant:
        return found
    chosen = scores[relevant].to_numpy()
    repeats_a_better = np.triu(np.abs(chosen.T @ chosen) > _REDUNDANT * len(chosen), 1).any(axis=0)
    distinct = scores[relevant].loc[:, ~repeats_a_better]
    best = distinct.iloc[:, : follow_up.event.sum() // EVENTS_PER_SCORE]
    fit = partial(_joint_model, follow_up=follow_up, endpoint=endpoint)
    both = pd.concat([best, covariates], axis=1)
    return Findings.merge([found, *work.calls(f"joint model of {endpoint}", [fit], both)])


def _screen(data: tuple[np.ndarray, np.ndarray, FollowUp], columns: slice) -> np.ndarray:
    scores, covariates, follow_up = data
    return np.array(screen(scores[:, columns], covariates, follow_up))


def ratios(fits: CoxFits) -> pd.DataFrame:
    """Return hazard ratios with their 95% intervals and Wald's test."""
    margin = Z_95 * fits.errors
    return pd.DataFrame(
        {
            "coefficient": fits.coefficients,
            "standard_error": fits.errors,
            "hazard_ratio": np.exp(fits.coefficients),
            "lower": np.exp(fits.coefficients - margin),
            "upper": np.exp(fits.coefficients + margin),
            "p_value": fits.p_values,
        }
    )


def _joint_model(terms: pd.DataFrame, follow_up: FollowUp, endpoint: str) -> Findings:
    spread = terms.to_numpy(float).std(axis=0)
    fits = np.array(fit_cox(terms.to_numpy(float)[None] / spread, follow_up))[:, 0]
    if not (fits[1] < _NO_ESTIMATE).all():
        return Findings(warnings=[note("joint_cox_diverged", endpoint=endpoint)])
    table = ratios(CoxFits(*fits / spread))
    table.insert(0, "term", terms.columns)
    return Findings({"cox_joint": table})


class Model(NamedTuple):
    """Terms that each span 1, their coefficients, and a table of ratios per unit of each."""

    design: np.ndarray
    coefficients: np.ndarray
    ratios: pd.DataFrame


def fit_model(terms: np.ndarray, patients: Patients) -> Model:
    """Fit `terms`, followed by the covariates. A term with no finite estimate has a row of NaN."""
    design = np.hstack([terms, patients.covariates.to_numpy(float)])
    spans = np.ptp(design, axis=0).clip(1e-12)
    (coefficients,), (errors,) = fit_cox(design[None] / spans, patients.follow_up)
    estimates = np.where(errors < _NO_CLUSTER_ESTIMATE, [coefficients, errors], np.nan) / spans
    table = ratios(CoxFits(*estimates)).drop(columns=["coefficient", "standard_error"])
    return Model(design / spans, coefficients, table)


def cluster_hazards(
    clusters: np.ndarray,
    everyone: Patients,
    complete: Patients,
    endpoint: str,
    *,
    permutations: int,
    rng: np.random.Generator,
    candidates: int = 1,
) -> Findings:
    """Return the hazard ratios against one cluster, and test the clusters beside the covariates.

    `everyone` has no covariates. Clusters of under `MIN_GROUP` patients are left out. The p-value
    is multiplied by the number of `candidates` among which outcomes chose the embedding.
    """
    untested = Findings(summary={"cox_p_value": None})
    adjusts, complete = not complete.covariates.empty, _in_large_clusters(clusters, complete)
    groups, follow_up = clusters[complete.positions], complete.follow_up
    numbers, sizes = np.unique(groups, return_counts=True)
    if len(numbers) < 2 or follow_up.event.sum() < MIN_EVENTS:
        return untested
    reference = numbers[(sizes * np.isin(numbers, groups[follow_up.event])).argmax()]
    others = numbers[numbers != reference]
    model, table = _forest(clusters, complete, reference)
    tables = [table.assign(model="adjusted" if adjusts else "unadjusted")]
    if adjusts:
        plain = _forest(clusters, _in_large_clusters(clusters, everyone), reference)[1]
        tables.insert(0, plain.assign(model="unadjusted"))
    base, further = np.split(model.design, [len(others)], axis=1)[::-1]
    test = likelihood_ratio(base, further, follow_up, permutations=permutations, rng=rng)
    summary = {
        "cox_p_value": np.minimum(1.0, candidates * test.p_value),
        "cox_p_value_asymptotic": test.p_value_asymptotic,
        "cox_statistic": test.statistic,
        "cox_covariates": list(complete.covariates),
        "reference_cluster": reference,
    }
    forest = pd.concat(tables)[["model", *table.columns]]
    drift = _drift(model, ["cluster"] * len(others), complete, endpoint)
    return Findings.merge([Findings({"hazard_ratios": forest}, summary), drift])


def _in_large_clusters(clusters: np.ndarray, patients: Patients) -> Patients:
    groups = clusters[patients.positions]
    return patients.among(np.bincount(groups)[groups] >= MIN_GROUP)


def _forest(clusters: np.ndarray, patients: Patients, reference: int) -> tuple[Model, pd.DataFrame]:
    groups, event = clusters[patients.positions], patients.follow_up.event
    numbers = np.unique(groups)
    members, others = groups[:, None] == numbers, numbers != reference
    model = fit_model(members[:, others], patients)
    table = model.ratios[: others.sum()].set_axis(numbers[others]).reindex(numbers)
    table.loc[reference, "hazard_ratio"] = 1.0
    table["q_value"] = q_values(table["p_value"])
    covariates = patients.covariates.to_numpy(float)
    # An indicator's row counts those who have it, and a number's row counts everyone.
    counted = np.hstack([members, (covariates == 1) | ~np.isin(covariates, [0, 1]).all(axis=0)])
    blank = [None] * covariates.shape[1]
    about = {
        "term": ["cluster"] * len(numbers) + list(patients.covariates),
        "cluster": pd.array([*numbers, *blank], "Int64"),
        "reference": np.append(~others, np.zeros(len(blank), bool)),
        "n": counted.sum(axis=0),
        "events": counted[event].sum(axis=0),
    }
    table = pd.concat([table, model.ratios[others.sum() :]], ignore_index=True)
    return model, pd.DataFrame(about).join(table)


def _drift(model: Model, first_terms: list[str], patients: Patients, endpoint: str) -> Findings:
    terms, estimated = np.array([*first_terms, *patients.covariates]), model.ratios["upper"].notna()
    sets = {t: np.flatnonzero(estimated & (terms == t)) for t in dict.fromkeys(terms[estimated])}
    if not sets:
        return Findings()
    every = [*sets.values(), np.flatnonzero(estimated)]
    statistics = proportional_hazards(model.design, model.coefficients, patients.follow_up, every)
    freedom = list(map(len, every))
    table = pd.DataFrame({"term": [*sets, "all"], "statistic": statistics, "freedom": freedom})
    table["p_value"] = chdtrc(freedom, statistics.clip(0))
    p_value = table["p_value"][0] if estimated[: len(first_terms)].any() else np.nan
    warning = note("hazards_not_proportional", endpoint=endpoint, p=p_value)
    summary = {"proportional_hazards_p_value": p_value}
    return Findings(
        {"proportional_hazards": table}, summary, [warning] * int(p_value < DRIFT_LEVEL)
    )
