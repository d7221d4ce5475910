"""Give each sample a subtype and a subgroup with probabilities, or the reason for none."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax

from raypipe.config.kinds import KINDS
from raypipe.embedding.interface import Embedded
from raypipe.notes import note
from raypipe.prediction import bridging
from raypipe.prediction.bridging import CALIBRATED, Asked, Bridge, Bridged, bridge
from raypipe.prediction.classifier import MIN_MARGIN, Classifier, Split, Subtypes
from raypipe.prediction.discriminant import ClassStatistics, HeldOut, alike_rows
from raypipe.prediction.platforms import MIN_COHORT, lopsided_mix
from raypipe.prediction.query import Converted
from raypipe.stats.matching import equal_rows
from raypipe.stats.ranks import leading

LOW_COVERAGE, UNLIKE, LOW_MARGIN = "low coverage", "unlike the training cohort", "low margin"
NO_CALIBRATION, UNCERTAIN_MIX = "needs a calibration", "uncertain mix"
REASONS = (LOW_MARGIN, LOW_COVERAGE, UNLIKE, NO_CALIBRATION, UNCERTAIN_MIX)
_LEADING = 3
_UNLIKE_DETAILS = {
    bridging.ERROR: "unlike_in_error",
    bridging.LEVELS: "unlike_in_levels",
    bridging.COEXPRESSION: "unlike_in_coexpression",
}


class Calls(NamedTuple):
    """A row of `clusters` for each sample, and of `typicality` for each assay of each."""

    clusters: pd.DataFrame
    typicality: pd.DataFrame
    embedded: Embedded
    bridged: Bridged


class _Samples(NamedTuple):
    """The assays side by side. `bias` and `calibrated` have a column for each fitted assay.

    Samples with the same `pattern` have the same features.
    """

    model: ClassStatistics
    values: np.ndarray
    pattern: np.ndarray
    bias: np.ndarray
    calibrated: np.ndarray
    noise: np.ndarray
    rivals: dict[str, np.ndarray]
    doubt: float


class _Choice(NamedTuple):
    """Each sample's probabilities, its classifier's accuracy, and whether a rival mix disagrees."""

    probabilities: np.ndarray
    accuracy: np.ndarray
    disputed: np.ndarray

    @property
    def margin(self) -> np.ndarray:
        ordered = np.sort(self.probabilities, axis=1)
        return ordered[:, -1] - ordered[:, -2:-1].sum(axis=1)


def call(
    classifier: Classifier,
    samples: list[str],
    assays: Mapping[str, Converted],
    calibration: Asked = None,
) -> Calls:
    """Classify samples by the features that each has."""
    subtypes, bridged = classifier.subtypes, bridge(classifier, assays, calibration)
    split, query = subtypes.splits[0], _side_by_side(subtypes, bridged.assays)
    choice = _choose(split, query, np.arange(len(samples)))
    position, best = choice.probabilities.argmax(axis=1), choice.probabilities.max(axis=1)
    closest = np.array(split.children, int)[position]

    faults = pd.DataFrame({name: one.checks["fault"] for name, one in bridged.assays.items()})
    unlike, unplaced = faults.isin(list(_UNLIKE_DETAILS)), faults == bridging.TOO_FEW
    # An odd assay is only left out where one that tells tissues apart better is in order.
    ranks = pd.Series({n: KINDS[one.frozen.kind].tissue_rank for n, one in bridged.assays.items()})
    has = pd.DataFrame({name: one.checks["coverage"] > 0 for name, one in bridged.assays.items()})
    vouching = np.where(has & (faults == ""), ranks, np.inf).min(axis=1, keepdims=True)
    refusing = unlike & (ranks.to_numpy() <= vouching)
    whole, enough, above_chance = _accuracies(subtypes, split)
    lacking = (choice.accuracy < enough) | np.isnan(query.values).all(axis=1)
    checks = [
        (UNLIKE, refusing.any(axis=1).to_numpy()),
        (NO_CALIBRATION, lacking & unplaced.any(axis=1).to_numpy()),
        (LOW_COVERAGE, lacking),
        (LOW_MARGIN, choice.accuracy < above_chance),
        (UNCERTAIN_MIX, choice.disputed),
        # Leaving the doubtful out of a validation cohort would flatter its shares and outcomes.
        (LOW_MARGIN, (choice.margin < MIN_MARGIN) & ~query.calibrated.any(axis=1)),
    ]
    failed = np.select([rows for _, rows in checks], range(len(checks)), len(checks))
    called, judged = failed == len(checks), failed > 2

    blamed = np.where(failed[:, None] == 0, refusing, unplaced).argmax(axis=1)
    its_fault = faults.to_numpy()[np.arange(len(samples)), blamed]

    def detail(row: int) -> str:
        assay = faults.columns[blamed[row]]
        codes = [_UNLIKE_DETAILS.get(its_fault[row], ""), "too_few_to_calibrate"]
        codes += ["features_too_few", "no_better_than_chance", "mix_uncertain", "margin_low"]
        facts = {"accuracy": choice.accuracy[row], "whole": whole, "probability": best[row]}
        return str(note(codes[failed[row]], assay=assay, n=MIN_COHORT, **facts))

    embedded = classifier.embed({name: one.values for name, one in bridged.assays.items()})
    widths = np.array([len(subtypes.columns[name]) for name in bridged.assays])
    shares = np.column_stack([one.checks["coverage"] for one in bridged.assays.values()])
    reasons = np.array([reason for reason, _ in checks] + [None], object)
    # The probabilities hold for patients like the training cohort's, and for no others.
    probabilities = pd.DataFrame(choice.probabilities, columns=np.array(split.children, int))
    probabilities = probabilities.reindex(columns=subtypes.numbers, fill_value=0.0)
    probabilities[~judged] = np.nan
    pathways = _leading(classifier, embedded, probabilities)
    table = pd.DataFrame(
        {
            "sample": samples,
            "cluster": pd.Series(closest, dtype="Int64").where(called),
            "subgroup": _subgroups(subtypes, query, closest, called),
            "confidence": np.where(judged, best, 0),
            "closest": pd.Series(closest, dtype="Int64").where(judged),
            "margin": np.where(judged, choice.margin, np.nan),
            "coverage": shares @ widths / len(subtypes.statistics.assay),
            "accuracy": choice.accuracy,
            "reason": reasons[failed],
            "detail": [None if ok else detail(row) for row, ok in enumerate(called)],
            "leading_pathways": pathways.where(called & (pathways != ""), None),
        }
    ).join(probabilities.add_prefix("probability_"))
    stacked = pd.concat(
        pd.DataFrame({"sample": samples, "assay": name})
        .join(one.checks)
        .assign(unlike=unlike[name])
        for name, one in bridged.assays.items()
    )
    return Calls(table, stacked[stacked["coverage"] > 0].reset_index(drop=True), embedded, bridged)


def _accuracies(subtypes: Subtypes, split: Split) -> tuple[float, float, float]:
    """Return the accuracy with all features, the least that is enough, and the most by chance.

    Features are too few if they lose half of what all of them gain over chance.
    """
    chance, whole = 1 / len(split.children), HeldOut(*split.curves[-1, 0]).accuracy
    sizes = (split.members @ subtypes.statistics.counts.max(axis=1)).clip(1)
    by_luck = chance + 2 * chance * np.sqrt((chance * (1 - chance) / sizes).sum())
    return whole, max((whole + chance) / 2, by_luck) if whole >= by_luck else 0, by_luck


def _side_by_side(subtypes: Subtypes, assays: Mapping[str, Bridge]) -> _Samples:
    bridges = list(assays.values())
    model = subtypes.statistics.marginal(np.hstack([one.features for one in bridges]))
    values = np.hstack([one.standard for one in bridges])
    bias = np.zeros((len(values), len(subtypes.assays)))
    calibrated = np.zeros(bias.shape, bool)
    for name, one in assays.items():
        position = list(subtypes.assays).index(name)
        bias[:, position], calibrated[:, position] = one.bias, one.checks["platform"] == CALIBRATED
        values[np.ix_(one.checks["fault"] != "", model.assay == position)] = np.nan
    rivals = {
        name: np.hstack([one.rivals.get(name, np.zeros(len(one.features))) for one in bridges])
        for name in {name for one in bridges for name in one.rivals}
    }
    noise = np.column_stack([one.noise for one in bridges])
    noise = np.where((noise != 1).any(axis=1), np.where(noise != 1, noise, 0).max(axis=1), 1)
    pattern = equal_rows(np.isnan(values)).kind if values.size else np.zeros(len(values))
    doubt = max(one.doubt for one in bridges)
    return _Samples(model, values, pattern, bias, calibrated, noise, rivals, doubt)


def _choose(split: Split, query: _Samples, rows: np.ndarray) -> _Choice:
    """Fit a discriminant to each distinct set of features among `rows`, and apply it."""
    model, k = query.model.merged(split.members), len(split.children)
    found = _Choice(
        np.full((len(rows), k), 1 / k), np.full(len(rows), 1 / k), np.zeros(len(rows), bool)
    )
    if not len(model.assay):
        return found
    for own in alike_rows(np.column_stack([query.pattern[rows], query.bias[rows]])):
        if not (seen := ~np.isnan(query.values[rows[own[0]]])).any():
            continue
        bias = query.bias[rows[own[0]], model.assay] / model.scale**2
        discriminant = model.discriminant(seen, bias)
        held_out, values = split.held_out(model, discriminant), query.values[rows[own]]
        sharpness = held_out.sharpness / query.noise[rows[own], None]
        evidence = sharpness * discriminant.log_likelihoods(values, held_out.shrinkage)
        found.probabilities[own], found.accuracy[own] = softmax(evidence, axis=1), held_out.accuracy
        calibrated = query.calibrated[rows[own]]
        for name in query.rivals.keys() & set(split.children):
            moved = values + calibrated[:, model.assay] * query.rivals[name]
            rival = sharpness * discriminant.log_likelihoods(moved, held_out.shrinkage)
            rival += np.log(lopsided_mix(k, split.children.index(name)))
            rival = query.doubt * rival + (1 - query.doubt) * evidence
            differs = rival.argmax(axis=1) != evidence.argmax(axis=1)
            found.disputed[own] |= differs & calibrated.any(axis=1)
    return found


def _subgroups(
    subtypes: Subtypes, query: _Samples, closest: np.ndarray, made: np.ndarray
) -> np.ndarray:
    """Follow each call down the tree for as long as the features tell one subgroup clearly."""
    called = closest.astype(str).astype(object)
    called[~made] = None
    for split in subtypes.splits[1:]:
        if len(rows := np.flatnonzero(called == split.parent)):
            choice = _choose(split, query, rows)
            least = max(_accuracies(subtypes, split)[1:])
            clear = (choice.margin >= MIN_MARGIN) & (choice.accuracy >= least)
            children = np.array(split.children, object)[choice.probabilities.argmax(axis=1)]
            called[rows[clear]] = children[clear]
    return called


def _leading(classifier: Classifier, embedded: Embedded, probabilities: pd.DataFrame) -> pd.Series:
    """Name the pathways, or else factors, that speak most for each sample's closest subtype."""
    means, width = classifier.subtypes.profiles, classifier.widths.get("pathme")
    top = leading(probabilities.fillna(0).to_numpy(), 2)
    contributions = (embedded.profiles * (means[top[:, 0]] - means[top[:, -1]]))[:, :width]
    columns = leading(contributions, _LEADING)
    words = np.array(embedded.names, object)[columns] + "; "
    words[np.take_along_axis(contributions, columns, axis=1) <= 0] = ""
    return pd.Series(words.sum(axis=1)).str.removesuffix("; ").astype(object)
