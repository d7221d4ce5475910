"""Clusters and scores against known classes: agreement, and a nested cross-validated SVM."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg.lapack import dposv

from raypipe.config import Settings
from raypipe.evaluation import Subject
from raypipe.evaluation.out_of_fold import FoldScores
from raypipe.execution.work import Work
from raypipe.notes import note
from raypipe.stats.group_tests import fisher_greater
from raypipe.stats.ranks import q_values
from raypipe.stats.scaling import standardise, stratified_folds
from raypipe.stats.seeds import generator
from raypipe.storage.records import Findings

COSTS = (0.001, 0.01, 0.1, 1.0)
MAX_TUNING = 300
MIN_CLASS_SIZE = 5
_MIN_TUNING_CLASS = 20
_MAX_STEPS = 50


def held_out_decisions(
    features: np.ndarray,
    classes: np.ndarray,
    held_out: np.ndarray,
    *,
    inner_folds: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return one-against-all decisions, shape ``(n_held_out, n_classes)``, for `classes` from 0.

    The cost is the one with the best mean AUC in an inner cross-validation, on a sample of
    about `MAX_TUNING` if there are more.
    """
    if (width := features.shape[1]) > len(features):
        # A rotation onto the samples' own span changes no distance, and leaves fewer columns.
        features = np.transpose(np.linalg.qr(features.T, mode="r"))
    tuning = np.flatnonzero(~held_out)
    if len(tuning) > MAX_TUNING:
        sizes = np.bincount(classes[tuning])
        chances = np.maximum(MAX_TUNING / len(tuning), _MIN_TUNING_CLASS / sizes)
        tuning = tuning[rng.random(len(tuning)) < chances[classes[tuning]]]
    training, known = features[tuning], classes[tuning]
    inner = np.empty((len(COSTS), len(known), known.max() + 1))
    for fold in stratified_folds(known, min(inner_folds, len(known)), rng):
        inner[:, fold] = _decisions(training, known[~fold], fold, COSTS, width)
    best = np.argmax([class_aucs(decisions, known).mean() for decisions in inner])
    return _decisions(features, classes[~held_out], held_out, [COSTS[best]], width)[0]


def class_aucs(decisions: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return the area under each class's ROC curve, from the Mann-Whitney statistic."""
    from scipy.stats import rankdata  # Slow to import, like scikit-learn below.

    members = classes[:, None] == np.arange(decisions.shape[1])
    sizes = members.sum(axis=0)
    wins = (rankdata(decisions, axis=0) * members).sum(axis=0) - sizes * (sizes + 1) / 2
    return wins / (sizes * (len(classes) - sizes))


def _decisions(
    features: np.ndarray,
    known: np.ndarray,
    held_out: np.ndarray,
    costs: Sequence[float],
    width: int,
) -> np.ndarray:
    """Return each cost's decisions on the training samples' scale, so that folds can be pooled."""
    # One scale for all `width` scores: scaling each alone would magnify the nearly idle ones.
    training = features[~held_out]
    scale = max((training.var(axis=0).sum() / width) ** 0.5, 1e-10)
    features = (features - training.mean(axis=0)) / scale
    n_classes = known.max() + 1
    signs = np.where(known == np.arange(n_classes)[int(n_classes == 2) :, None], 1.0, -1.0)
    weights = linear_svm(features[~held_out], signs, costs)[..., :-1]
    decisions = standardise(features @ weights.reshape(-1, features.shape[1]).T, ~held_out)
    found = decisions[held_out].reshape(-1, len(costs), len(signs)).swapaxes(0, 1)
    return np.concatenate([-found, found], axis=2) if n_classes == 2 else found


def linear_svm(features: np.ndarray, signs: np.ndarray, costs: Sequence[float]) -> np.ndarray:
    """Minimise ½ ‖w‖² + cost Σ max(0, 1 − y w·x)², which is scikit-learn's `LinearSVC`.

    Each step of Newton's method is a ridge regression on the samples inside the margin, and the
    fit is exact once they stay the same (Keerthi and DeCoste 2005).

    Parameters
    ----------
    signs
        1 or −1, shape ``(n_problems, n_samples)``.

    Returns
    -------
    Shape ``(n_costs, n_problems, n_features + 1)``, with the intercept last.
    """
    x = np.hstack([features, np.ones((len(features), 1))])
    products = x @ x.T if len(x) <= 2 * x.shape[1] else None

    def ridge(inside: np.ndarray, y: np.ndarray, cost: float) -> np.ndarray:
        own = x[inside]
        dual = products is not None and len(own) < x.shape[1]
        matrix = products[inside][:, inside] if products is not None and dual else own.T @ own
        matrix.flat[:: len(matrix) + 1] += 0.5 / cost
        solved = dposv(matrix.T, y[inside] if dual else y[inside] @ own, overwrite_a=True)[1]
        return solved @ own if dual else solved

    def loss(w: np.ndarray, slack: np.ndarray, cost: float) -> float:
        return float(w @ w / 2 + cost * (slack @ np.maximum(slack, 0)))

    found = np.empty((len(costs), len(signs), x.shape[1]))
    for problem, y in enumerate(signs):
        w, slack = np.zeros(x.shape[1]), np.ones(len(x))
        for position, cost in enumerate(costs):  # Each starts from the one before.
            for _ in range(_MAX_STEPS):
                inside, before = slack > 0, loss(w, slack, cost)
                trial = ridge(inside, y, cost) if inside.any() else 0 * w
                left = 1 - y * (x @ trial)
                exact = ((left > 0) == inside).all()
                while not exact and loss(trial, left, cost) > before * (1 + 1e-9):
                    trial, left = (w + trial) / 2, (slack + left) / 2
                w, slack = trial, left
                if exact:
                    break
            found[position, problem] = w
    return found


def known_classes(subject: Subject, label: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of the samples that have `label`, and their classes as text."""
    column = subject.outcomes.clinical[label]
    return np.flatnonzero(column.notna()), column.dropna().convert_dtypes().to_numpy(dtype=str)


def agreement(subject: Subject, label: str) -> Findings:
    """Compare the clusters, and the partition at every k, with one label."""
    from sklearn.metrics import adjusted_mutual_info_score, adjusted_rand_score

    labelled, classes = known_classes(subject, label)
    if len(set(classes)) < 2:
        return Findings(
            summary={"n": len(labelled), "ari": None, "ami": None},
            warnings=[note("label_has_one_class", label=label)],
        )

    def indices(clusters: np.ndarray) -> dict[str, float]:
        return {
            "ari": adjusted_rand_score(classes, clusters[labelled]),
            "ami": adjusted_mutual_info_score(classes, clusters[labelled]),
        }

    by_k = pd.DataFrame([{"k": k, **indices(found)} for k, found in subject.partitions.items()])
    pairs = pd.DataFrame({"cluster": subject.clusters[labelled], "class": classes})
    counts = pairs.value_counts().sort_index().reset_index(name="n")
    sizes, totals = (counts.groupby(key)["n"].transform("sum") for key in ("cluster", "class"))
    counts["expected"] = sizes * totals / len(pairs)
    counts["p_value"] = fisher_greater(counts["n"], sizes, totals, len(pairs))
    empty = np.ones(pairs.nunique().prod() - len(counts))
    counts["q_value"] = q_values(np.append(counts["p_value"], empty))[: len(counts)]
    return Findings(
        {"label_agreement": by_k, "label_counts": counts},
        {"n": len(labelled), **indices(subject.clusters)},
    )


class _LabelledScores(NamedTuple):
    scores: FoldScores
    classes: np.ndarray
    folds: np.ndarray


class _Decisions(NamedTuple):
    decisions: np.ndarray


def classification(subject: Subject, label: str, settings: Settings, work: Work) -> Findings:
    """Return each class's out-of-fold ROC curve, and the mean of their areas."""
    from sklearn.metrics import roc_curve

    labelled, classes = known_classes(subject, label)
    names, sizes = np.unique(classes, return_counts=True)
    common = sizes >= MIN_CLASS_SIZE
    if common.sum() < 2:
        warning = note("label_has_no_auc", label=label, n=MIN_CLASS_SIZE)
        return Findings(summary={"auc": None}, warnings=[warning] * (len(names) > 1))
    names, kept = names[common], np.isin(classes, names[common])
    codes = np.searchsorted(names, classes[kept])
    rng = generator(settings.seed, "svm", label)
    folds = stratified_folds(codes, settings.preset.svm_folds[0], rng)
    data = _LabelledScores(FoldScores.of(subject, settings, labelled[kept]), codes, folds)
    results = work.map(
        f"predict {label}",
        _decide,
        data,
        range(len(folds)),
        stacked=not data.scores.transductive,
    )
    decisions = np.empty((len(codes), len(names)))
    for held_out, result in zip(folds, results, strict=True):
        decisions[held_out] = result.decisions

    aucs = class_aucs(decisions, codes)
    curves = []
    for code, name in enumerate(names):
        false, true, _ = roc_curve(codes == code, decisions[:, code])
        curves.append(
            pd.DataFrame({"class": name, "false_positive_rate": false, "true_positive_rate": true})
        )
    by_class = pd.DataFrame({"class": names, "n": sizes[common], "auc": aucs})
    return Findings(
        {"label_auc": by_class, "label_roc": pd.concat(curves)},
        {"auc": aucs.mean(), "n_auc": len(codes), "transductive": data.scores.transductive},
    )


def _decide(data: _LabelledScores, fold: int, device: str) -> _Decisions:
    settings, held_out = data.scores.settings, data.folds[fold]
    decisions = held_out_decisions(
        data.scores.without(held_out, device),
        data.classes,
        held_out,
        inner_folds=settings.preset.svm_folds[1],
        rng=generator(settings.seed, "svm", "inner", fold),
    )
    return _Decisions(decisions)
