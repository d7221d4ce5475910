"""Each sample's sex as its assays show it: to check the records, and to find X and Y features.

Without a table of chromosomes, such features are found by what they follow. The recorded sex is
never used for that, so the cohort does not depend on the clinical table.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import expit

from raypipe.data.annotation import XIST
from raypipe.data.checks import MIN_SAMPLES, CheckedAssay
from raypipe.data.cohort import Assay
from raypipe.io.audit import Audit
from raypipe.notes import listing, note
from raypipe.stats.pca import principal_components
from raypipe.stats.scaling import group_moments, moments, standardise

# X and Y hold about 5% of all genes and fewer probes. A selection by variance enriches them.
MAX_SHARE, MAX_SHARE_SELECTED = 0.06, 0.25
MIN_RARER_SEX = 0.15
_CANDIDATES, _SEEDS = 5_000, 60


def check_sex(assays: Mapping[str, CheckedAssay], sex: pd.Series | None, audit: Audit) -> None:
    """Compare recorded sex with the leading direction of each assay's X and Y features."""
    if sex is None:
        audit.note("Checks", note("sex_not_recorded"))
        return
    checked = False
    for name, item in assays.items():
        known = item.assay.measured & sex.notna().to_numpy()
        if (signal := _maleness(item, known)) is None:
            continue
        checked = True
        wrong = np.where(sex[known] == "male", signal < 0.15, signal > 0.85)
        if wrong.any():
            found = {"n": wrong.sum(), "total": known.sum(), "samples": sex.index[known][wrong]}
            audit.warnings.append(note("sex_disagrees", assay=name, **found))
        else:
            audit.note("Checks", note("sex_agrees", assay=name))
    if not checked:
        audit.note("Checks", note("sex_without_signal"))


def exclude_sex_linked(assays: Mapping[str, CheckedAssay], audit: Audit) -> dict[str, CheckedAssay]:
    """Take out of discovery the X and Y features of the assays that no table places."""
    unplaced = [name for name, item in assays.items() if not item.placed]
    result, males = dict(assays), _males(assays) if unplaced else None
    for name in unplaced:
        assay, linked = assays[name].assay, _sex_linked(assays[name], males)
        if (linked := linked & assay.discovery).any():
            kept = replace(assay, discovery=assay.discovery & ~linked)
            result[name] = replace(assays[name], assay=kept)
            examples = listing(np.array(assay.features)[linked], 4)
            finding = note("sex_linked_features", assay=name, n=linked.sum(), genes=examples)
            if assay.traits.measures == "methylation":  # A small subtype could look the same.
                audit.warnings.append(finding)
            else:
                audit.note("Dropped", finding)
        elif assay.traits.measures == "methylation" and assay.genes.empty:
            audit.warnings.append(note("sex_probes_unknown", assay=name))
    return result


def _sex_linked(item: CheckedAssay, males: np.ndarray | None) -> np.ndarray:
    assay, none = item.assay, np.zeros(len(item.sex), bool)
    if assay.traits.segmented:
        # A chromosome is gained and lost as a whole, so its known genes lead to the others.
        linked = none.copy()
        for chromosome in "XY":
            if (known := item.sex == chromosome).sum() >= 3:
                dosage = moments(assay.values[:, known].T).mean
                linked |= _correlations(assay, np.where(assay.measured, dosage, np.nan)) > 0.7
        return linked if linked.mean() <= MAX_SHARE_SELECTED else none
    if assay.traits.abundance:
        linked = none if males is None else abs(_correlations(assay, males)) > 0.7
        return linked if linked.mean() <= 2 * MAX_SHARE else none
    if males is not None:
        strength = abs(_correlations(assay, males))
        if (strength > 0.6).sum() >= 3 and (strength > 0.3).mean() <= MAX_SHARE_SELECTED:
            return strength > 0.3
    for split in _bimodal_splits(assay) if assay.recipe.scale in ("beta", "percent", "m") else ():
        if _is_x_inactivation(assay, split, linked := abs(_correlations(assay, split)) > 0.3):
            return linked
    return none


def _correlations(assay: Assay, score: np.ndarray) -> np.ndarray:
    """Return each feature's correlation with a score that has gaps, or 0 if within chance."""
    rows = assay.measured & ~np.isnan(score)
    n, found = int(rows.sum()), np.zeros(len(assay.features))
    if n >= MIN_SAMPLES:
        scores = np.nan_to_num(standardise(assay.values[rows]), copy=False)
        found = standardise(score[rows, None].astype(np.float32))[:, 0] @ scores / n
    return np.where(found**2 * (n - 2) > 16 * (1 - found**2), found, 0)  # A t statistic of 4.


def _males(assays: Mapping[str, CheckedAssay]) -> np.ndarray | None:
    """Return 1 for each male and 0 for each female, by the first assay that shows it clearly."""
    for item in assays.values():
        measured = item.assay.measured
        if (signal := _maleness(item, measured)) is not None:
            males = np.full(len(measured), np.nan)
            males[measured] = signal > 0.5
            # Loss of XIST alone also parts a cohort of women in two.
            if (abs(_correlations(item.assay, males))[item.sex != ""] > 0.7).sum() >= 3:
                return males
    return None


def _maleness(item: CheckedAssay, known: np.ndarray) -> np.ndarray | None:
    """Score samples from 0 (a typical female) to 1 (male), if they fall into two clear groups."""
    assay, names = item.assay, pd.Index(item.assay.features)
    if assay.traits.transcriptome:
        # Without a table Y holds the well-known genes; with one, also many that are never on.
        sign = (item.sex == "Y") * 1.0 - names.isin(XIST)
    elif assay.traits.measures == "methylation":
        sign = -1.0 * (item.sex == "X")  # The inactive X is methylated at its promoters.
    else:
        return None
    if not sign.any() or known.sum() < MIN_SAMPLES:
        return None
    values = assay.values.take(np.flatnonzero(sign), axis=1)[known]
    weight = sign[sign != 0] * np.sqrt(moments(values).variance)
    scores = np.nan_to_num(standardise(values))
    score = scores @ (weight * abs(weight))
    for _ in range(5):  # Lean on the features that move together.
        score = scores @ (score @ scores)
        score /= max(score.std(), 1e-12)
    return _two_groups(score)


def _best_cuts(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the size of the low group of each column's best cut, and the variance it explains."""
    n, totals = len(scores), np.cumsum(np.sort(scores - scores.mean(axis=0), axis=0), axis=0)
    sizes = np.arange(1, n)[:, None]
    between = totals[:-1] ** 2 / (sizes * (n - sizes))
    return between.argmax(axis=0) + 1, between.max(axis=0) / (scores.var(axis=0) + 1e-12)


def _two_groups(score: np.ndarray) -> np.ndarray | None:
    """Rescale a score so that its two groups lie at 0 and 1, if it has two clear groups."""
    (cut,), (explained,) = _best_cuts(score[:, None].astype(float))
    if explained <= 0.8:  # The best cut of a single normal group explains 64% of its variance.
        return None
    low, high = map(np.median, np.split(np.sort(score), [cut]))
    return (score - low) / (high - low)


def _beta(m_values: np.ndarray) -> np.ndarray:
    return expit(np.log(2) * m_values)


def _bimodal_splits(assay: Assay) -> Iterator[np.ndarray]:
    """Yield the partitions on which the probes that are either off or half methylated agree."""
    rows = assay.measured
    _, mean, variance = moments(assay.values)
    eligible = (variance > 0.25) & (_beta(mean + np.sqrt(variance)) < 0.75)
    chosen = np.flatnonzero(eligible)[np.argsort(-variance[eligible], kind="stable")[:_CANDIDATES]]
    if len(chosen) < 5 or rows.sum() < 2 * MIN_SAMPLES:
        return
    scores = np.nan_to_num(standardise(assay.values.take(chosen, axis=1)[rows]))
    sizes, explained = _best_cuts(scores)
    explained[np.minimum(sizes, len(scores) - sizes) < MIN_RARER_SEX * len(scores)] = 0
    seeds = scores[:, np.argsort(-explained, kind="stable")[:_SEEDS]]
    for score in (seeds @ principal_components(seeds, 3).axes).T:
        for _ in range(3):  # Keep only the probes that agree, which frees it of other splits.
            strength = score @ scores / (len(score) * score.std())
            score = scores @ (strength * (abs(strength) > 0.8 * abs(strength).max()))
        if (signal := _two_groups(score)) is not None:
            split = np.full(len(rows), np.nan)
            split[rows] = signal > 0.5
            yield split


def _is_x_inactivation(assay: Assay, split: np.ndarray, linked: np.ndarray) -> bool:
    """Tell whether a few probes are unmethylated in one group and half methylated in the other."""
    everything = assay.recipe.n_features or len(linked)
    if linked.sum() > min(MAX_SHARE * everything, MAX_SHARE_SELECTED * len(linked)):
        return False
    if abs(np.nanmean(split) - 0.5) > 0.5 - MIN_RARER_SEX:
        return False
    means = group_moments(_beta(assay.values[:, linked]), split == np.array([[0], [1]])).mean
    means = means[:, abs(means[0] - means[1]) > 0.15]
    typical = (means < 0.25) & (abs(means[::-1] - 0.45) < 0.25)
    return bool(typical.sum(axis=1).max() >= max(5, means.shape[1] / 2))
