"""Why each patient is in their subtype: the stored leading reasons, and all of them on request."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from raypipe.config import Settings
from raypipe.data.cohort import full_names, own_genes
from raypipe.data.samples import SampleIndex
from raypipe.errors import InputError
from raypipe.execution.work import Work
from raypipe.explanation.explainer import Explainer, Inputs, batches
from raypipe.io.audit import Audit
from raypipe.stats.ranks import leading
from raypipe.stats.scaling import directions
from raypipe.storage.output import Version
from raypipe.storage.records import Findings, field_types

PER_PATIENT, PER_SUBTYPE = 5, 30
PER_ASSAY = 3
"""Of a patient's features. miRNAs, each in many pathways, would else leave no room for a gene."""

SAME_GROUP = 0.7
"""The correlation from which two features count as one piece of evidence."""
UNITS = ("score", "feature", "gene", "assay")


class _Reasons(NamedTuple):
    """Of some patients: their `top` features, and each cluster's `totals` for every feature.

    `agreement` is the cosine with the attributions against another background, for some of them.
    """

    base: np.ndarray
    top: np.ndarray
    shares: np.ndarray
    z: np.ndarray
    by_assay: np.ndarray
    totals: np.ndarray
    agreement: np.ndarray


def margin_findings(explainer: Explainer, work: Work) -> Findings:
    """Attribute every patient's margin to the scores, the features and the assays."""
    samples, clusters = np.array(explainer.cohort.samples, object), explainer.clusters
    checked = np.concatenate(explainer.summarised())
    order = np.append(checked, np.setdiff1d(np.arange(len(samples)), checked))
    shared = explainer, checked, explainer.draw_background(without=explainer.background)
    results = work.map("explaining patients", _task, shared, batches(order))
    *by_patient, by_cluster, agreement = zip(*results, strict=True)
    base, top, shares, z, by_assay = (np.concatenate(one)[order.argsort()] for one in by_patient)
    totals = np.sum(by_cluster, axis=0)
    contributions, assays = explainer.margins.contributions, list(explainer.columns)
    margins = {"cluster": clusters, "rival": explainer.margins.rivals}
    margins |= {"margin": contributions.sum(axis=1) + explainer.margins.base, "base": base}
    patient_assays = pd.DataFrame(by_assay, pd.Index(samples, name="sample"), assays)
    subtype_assays = _long(patient_assays.groupby(clusters).mean().rename_axis("cluster"))
    size = subtype_assays["contribution"].abs()
    features = ranked("sample", samples, explainer.features, top, contribution=shares, z=z)
    tables = {
        "margins": pd.DataFrame({"sample": samples, **margins}),
        "patient_scores": _patient_scores(explainer, samples),
        "patient_features": features[features["contribution"] > 0].reset_index(drop=True),
        "patient_assays": _long(patient_assays),
        "subtype_features": _subtype_features(explainer, totals),
        "subtype_assays": subtype_assays.assign(
            share=size / size.groupby(subtype_assays["cluster"]).transform("sum")
        ),
    }
    typical = float(np.median(np.concatenate(agreement)))
    return Findings(tables, {"explanation": _summary(len(explainer.background), checked, typical)})


def _summary(background: int, summarised: np.ndarray, agreement: float) -> dict[str, object]:
    text = (
        f"Attributions are Deep SHAP values against a background of {background} patients, drawn "
        f"from the subtypes in proportion. Against {background} other patients, the typical "
        f"patient's attributions agree at a cosine of {agreement:.2f}. They describe the model and "
        "not a cause, and correlated features share their credit."
    )
    return {
        "background": background,
        "summarised": len(summarised),
        "agreement": agreement,
        "text": text,
    }


def ranked(
    key: str, owners: np.ndarray, items: pd.DataFrame, top: np.ndarray, **values: np.ndarray
) -> pd.DataFrame:
    """List for each of `owners` the `items` in its row of `top`, with `values` of that shape."""
    ranks = np.tile(np.arange(1, top.shape[1] + 1), len(top))
    start = pd.DataFrame({key: owners.repeat(top.shape[1]), "rank": ranks})
    table = start.join(items.iloc[top.ravel()].reset_index(drop=True))
    return table.assign(**{name: column.ravel().astype(float) for name, column in values.items()})


def _task(
    shared: tuple[Explainer, np.ndarray, np.ndarray], rows: np.ndarray, device: str
) -> _Reasons:
    explainer, checked, others = shared
    shares = explainer.of_margin(rows, explainer.background, device)
    values = np.ascontiguousarray(shares.values.T)
    again, agreement = np.isin(rows, checked), np.empty(0, np.float32)
    if again.any():
        second = explainer.of_margin(rows[again], others, device).values.T
        agreement = np.vecdot(directions(values[again]), directions(second))
    starts = np.cumsum([0, *map(len, explainer.columns.values())])[:-1]
    limit = PER_ASSAY if len(starts) > 1 else PER_PATIENT
    blocks = zip(starts, np.split(values, starts[1:], axis=1), strict=True)
    best = np.hstack([start + leading(block, limit) for start, block in blocks])
    order = leading(np.take_along_axis(values, best, axis=1), PER_PATIENT)
    top = np.take_along_axis(best, order, axis=1)
    return _Reasons(
        base=shares.base,
        top=top,
        shares=np.take_along_axis(values, top, axis=1),
        z=explainer.z(top, rows[:, None]),
        by_assay=np.add.reduceat(values, starts, axis=1, dtype=float),
        totals=explainer.membership(rows) @ values,
        agreement=agreement,
    )


def _long(by_assay: pd.DataFrame) -> pd.DataFrame:
    return by_assay.rename_axis(columns="assay").stack().reset_index(name="contribution")


def _patient_scores(explainer: Explainer, samples: np.ndarray) -> pd.DataFrame:
    tables = []
    for part in explainer.parts:
        values = explainer.margins.contributions[:, part.scores]
        top, items = leading(values, PER_PATIENT), explainer.scores.iloc[part.scores]
        shares = np.take_along_axis(values, top, axis=1)
        tables.append(ranked("sample", samples, items, top, contribution=shares))
    table = pd.concat(tables).query("contribution > 0")
    return table.sort_values("sample", kind="stable", ignore_index=True)


def _subtype_features(explainer: Explainer, totals: np.ndarray) -> pd.DataFrame:
    numbers, sizes = np.unique(explainer.clusters, return_counts=True)
    top = leading(totals, PER_SUBTYPE)
    z = explainer.z(top[:, None], np.arange(len(explainer.clusters))[:, None])
    means = [pd.DataFrame(z[i, explainer.clusters == n]).mean() for i, n in enumerate(numbers)]
    shares = np.take_along_axis(totals, top, axis=1) / sizes[:, None]
    table = ranked(
        "cluster", numbers, explainer.features, top, contribution=shares, z=np.array(means)
    )
    leaders = np.concatenate([row[_leaders(values)] for row, values in zip(top, z, strict=True)])
    return table.assign(group=full_names(explainer.features.iloc[leaders]).to_numpy())


def _leaders(z: np.ndarray) -> np.ndarray:
    """Return for each column the first that it correlates with, of those that follow no other."""
    unit = directions(np.nan_to_num(z).T)
    leaders = np.arange(len(unit))
    for i, alike in enumerate(np.abs(unit @ unit.T) >= SAME_GROUP):
        earlier = leaders[:i][leaders[:i] == np.arange(i)]
        leaders[i] = next(iter(earlier[alike[earlier]]), i)
    return leaders


class _Attributions(NamedTuple):
    """Patients in rows and `items` in columns. `data` holds the items' values, if they have any."""

    items: pd.DataFrame
    values: np.ndarray
    base: np.ndarray
    data: np.ndarray | None


def explanation(version: Version, score: str | None = None, *, by: str = "feature") -> Any:
    """Return the `shap.Explanation` of a pathway or factor, or else of the subtype margin.

    Parameters
    ----------
    by
        What gets the credit: feature, gene, assay, or for the margin also score.
    """
    try:
        import shap
    except ImportError:
        raise InputError(
            "A shap.Explanation needs the extra `shap`. In raypipe's folder, run: "
            "pip install '.[shap]'"
        ) from None
    explainer = _explainer(version)
    found = _attribute(explainer, np.arange(len(explainer.clusters)), score, by)
    names = full_names(found.items) if by == "feature" else found.items[by]
    return shap.Explanation(
        found.values,
        found.base,
        found.data,
        feature_names=names.tolist(),
        instance_names=explainer.cohort.samples,
    )


def why(version: Version, sample: str, *, by: str = "score") -> pd.DataFrame:
    """Return each score's, feature's, gene's or assay's part of a margin, the largest first."""
    explainer = _explainer(version)
    samples = explainer.cohort.samples
    if sample in samples:
        position = samples.index(sample)
    else:
        typed = str(sample).strip()
        spellings = version.artifact("audit").load(Audit).spellings
        (position,) = SampleIndex(pd.Index(samples)).locate([spellings.get(typed, typed)])
    if position < 0:
        raise InputError(
            f"This run has no sample {sample!r}. Spell it as the input or the table `clusters` "
            f"does, such as {samples[0]!r}."
        )
    found = _attribute(explainer, np.array([position]), None, by)
    table = found.items.assign(contribution=found.values[0].astype(float))
    if found.data is not None:
        table["value"] = found.data[0]
    return table.sort_values("contribution", ascending=False, kind="stable", ignore_index=True)


def stored_inputs(version: Version) -> Inputs:
    """Return the artifacts that a run's explanations are computed from."""
    if version.record["command"] not in ("run", "refresh"):
        raise InputError(
            f"This is a result of `raypipe {version.record['command']}`, and only subtypes that "
            "were found from a study's assays can be explained. Load the output of `raypipe run`."
        )
    kinds = field_types(Inputs)
    return Inputs(*(version.artifact(name).load(kinds[name]) for name in Inputs._fields[:3]))


def _explainer(version: Version) -> Explainer:
    return Explainer(stored_inputs(version), Settings(**version.record["settings"]))


def _attribute(explainer: Explainer, rows: np.ndarray, score: str | None, by: str) -> _Attributions:
    units = UNITS if score is None else UNITS[1:]
    if by not in units:
        raise InputError(f"`by` is {by!r}. Choose from {', '.join(units)}.")
    if by == "score":
        values, data = explainer.margins.contributions[rows], explainer.outputs[rows]
        return _Attributions(explainer.scores, values, explainer.margins.base[rows], data)
    parts: list[Any]
    if score is None:
        parts = [explainer.of_margin(batch, explainer.background) for batch in batches(rows)]
        features = np.arange(len(explainer.features))
    else:
        part = explainer.part_of(_position(explainer, score))
        parts = [explainer.of_scores(part, batch) for batch in batches(rows)]
        features = parts[0].features
    values = np.hstack([shares.values for shares in parts]).T
    base = np.hstack([shares.base for shares in parts]).ravel()
    if by == "feature":
        data = np.vstack([explainer.values(batch)[:, features] for batch in batches(rows)])
        return _Attributions(explainer.features.iloc[features], values, base, data)
    owners = _genes(explainer) if by == "gene" else explainer.features["assay"]
    return _Attributions(*_summed(values, owners.loc[features].rename(by), features), base, None)


def _position(explainer: Explainer, score: str) -> int:
    names = explainer.scores["score"].tolist()
    if score not in names:
        raise InputError(
            f"This run has no score {score!r}. Choose a column of the table `scores`, such as "
            f"{names[0]!r}."
        )
    return names.index(score)


def _genes(explainer: Explainer) -> pd.Series:
    """Return, by feature, each gene that it measures, or its own name if there is none."""
    genes = [
        own_genes(explainer.cohort.assays[name]).assign(assay=name) for name in explainer.columns
    ]
    keys = explainer.features[["assay"]].assign(feature=np.hstack([*explainer.columns.values()]))
    linked = keys.join(pd.concat(genes).set_index(["assay", "feature"]), on=["assay", "feature"])
    return linked["gene"].fillna(explainer.features["feature"])


def _summed(
    values: np.ndarray, owners: pd.Series, features: np.ndarray
) -> tuple[pd.DataFrame, np.ndarray]:
    """Add up the columns, `features`, by owner. One with several owners is split equally."""
    rows, (codes, names) = pd.Index(features).get_indexer(owners.index), pd.factorize(owners)
    matrix = sparse.csr_array((1 / np.bincount(rows)[rows], (rows, codes)))
    return pd.DataFrame({owners.name: names}), values @ matrix
