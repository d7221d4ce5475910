"""The match stage: rate cell lines as models of a run's tumours, and give each a subtype."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist
from scipy.special import bdtrc

from raypipe.cell_lines.ratings import (
    MIN_FEATURES,
    NEIGHBOURS,
    Shared,
    cautions,
    check_scales,
    ratings,
    share,
)
from raypipe.clustering.partition import Clustering, fit_centroids
from raypipe.config import Settings
from raypipe.data.cohort import Cohort, Outcomes
from raypipe.embedding import stage as embed
from raypipe.embedding.interface import Embedded
from raypipe.embedding.stage import embedding
from raypipe.errors import InputError
from raypipe.execution.steps import Stage
from raypipe.execution.work import Work
from raypipe.notes import Note, note
from raypipe.stats.pca import principal_components
from raypipe.stats.ranks import match_quantiles
from raypipe.stats.scaling import LIMIT, directions, group_moments, mean_and_sd, moments
from raypipe.stats.seeds import generator
from raypipe.storage.records import Findings, Record

SWEEP = np.arange(1, 21)
DRAWS = 100
CONTAMINANTS = 60
MIN_LINES = NEIGHBOURS + 1
MIN_AGREEMENT = 0.8
_LOPSIDED = 0.001
_MAP_COMPONENTS, _MOST_FITTED, _BLOCK = 20, 1000, 256


class Assignment(NamedTuple):
    """Each line's cluster and margin, and the share of tumours that the same rule gets right.

    `positions` holds the tumours and then the lines, in the space in which they were compared.
    """

    clusters: np.ndarray
    margins: np.ndarray
    tumour_agreement: float
    positions: np.ndarray


def assign(tumours: np.ndarray, clusters: np.ndarray, lines: np.ndarray) -> Assignment:
    """Give each line the subtype of the nearest centroid of tumours, by cosine."""
    numbers, centroids = np.unique(clusters), fit_centroids(tumours, clusters)
    similarity = directions(lines) @ centroids.T
    recovered = numbers[(tumours @ centroids.T).argmax(axis=1)]
    margins = np.ptp(np.sort(similarity, axis=1)[:, -2:], axis=1)
    agreement, positions = float((recovered == clusters).mean()), np.vstack([tumours, lines])
    return Assignment(numbers[similarity.argmax(axis=1)], margins, agreement, positions)


def subtypes(shared: Mapping[str, Shared], clusters: np.ndarray) -> Assignment:
    """Compare lines and tumours on the shared features, weighted by how they mark subtypes."""
    n, n_lines = len(clusters), len(next(iter(shared.values())).lines)
    # The space is fitted to the first tumours of every subtype, so that its cost is fixed.
    turn = pd.Series(clusters).groupby(clusters).cumcount().to_numpy()
    some = np.sort(np.argsort(turn, kind="stable")[:_MOST_FITTED])
    weighers = [_weigher(pair, some, clusters[some]) for pair in shared.values()]

    def weighed(side: str, rows: np.ndarray) -> np.ndarray:
        assays = (getattr(pair, side)[rows] for pair in shared.values())
        return np.hstack([weigh(values) for weigh, values in zip(weighers, assays, strict=True)])

    axes = principal_components(weighed("tumours", some), _MAP_COMPONENTS + len(set(clusters))).axes
    tumours, lines = (
        np.vstack(
            [
                weighed(side, rows) @ axes
                for rows in np.array_split(np.arange(count), -(-count // _BLOCK))
            ]
        )
        for side, count in (("tumours", n), ("lines", n_lines))
    )
    return assign(tumours, clusters, lines)


def _weigher(
    pair: Shared, rows: np.ndarray, clusters: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """Return what standardises an assay as the tumours in `rows`, weighted by their subtypes."""
    tumours = pair.tumours[rows]
    ranked = pair.assay.traits.abundance and len(pair.columns) >= MIN_FEATURES
    quantiles = np.sort(moments(tumours).mean)
    centre = moments(match_quantiles(tumours, quantiles) if ranked else tumours).mean.astype(
        np.float32
    )

    def comparable(values: np.ndarray) -> np.ndarray:
        if not ranked:
            return values
        # Only the order carries over between platforms, and noise pulls it to the middle.
        values = match_quantiles(values, quantiles) - centre
        level = np.where(np.isnan(values), 0, centre - centre.mean())
        slope = np.nansum(values * level, axis=1) / np.vecdot(level, level).clip(1e-12)
        return values - slope[:, None] * level

    def standard(values: np.ndarray) -> np.ndarray:
        z = ((values - mean) / sd).clip(-LIMIT, LIMIT)
        return np.where(np.isnan(z), 0, z)

    mean, sd = mean_and_sd(tumours := comparable(tumours))
    counts, means, _ = group_moments(standard(tumours), clusters == np.unique(clusters)[:, None])
    weights = np.sqrt((counts * means**2).sum(axis=0) / len(rows), dtype=np.float32)
    return lambda values: standard(comparable(values)) * weights


def foreign_lines(outcomes: Outcomes | None, settings: Settings) -> np.ndarray | None:
    """Return which lines come from another tissue than the tumours, if the study says."""
    if not (origin := settings.match.origin):
        return None
    clinical = pd.DataFrame() if outcomes is None else outcomes.clinical
    if unknown := sorted(origin.keys() - set(clinical)):
        raise InputError(
            f"match.origin names {', '.join(unknown)}, which is no column of the lines' clinical "
            f"table. Its columns are: {', '.join(clinical) or 'none'}."
        )
    wanted = {name: [value] if isinstance(value, str) else value for name, value in origin.items()}
    own = clinical[list(origin)].convert_dtypes().astype(str).isin(wanted).all(axis=1).to_numpy()
    if not own.any():
        raise InputError(
            "No cell line has the values under match.origin. Spell them as the lines' clinical "
            "table does."
        )
    return ~own


def embed_jointly(
    shared: Mapping[str, Shared], foreign: np.ndarray | None, settings: Settings, work: Work
) -> Embedded:
    """Scale each cohort by itself, fit maui to both, and embed the tumours followed by the lines.

    Lines known to be foreign do not set the lines' scale, if enough others remain.
    """
    first = next(iter(shared.values()))
    own = np.ones(len(first.lines), dtype=bool)
    if foreign is not None and (~foreign).sum() >= MIN_LINES:
        own = ~foreign
    values = {name: pair.widen(_scaled(pair, own)) for name, pair in shared.items()}
    samples = [str(row) for row in range(len(first.tumours) + len(own))]
    assays = {name: replace(pair.assay, values=values[name]) for name, pair in shared.items()}
    maui = embedding("maui")
    # The lines have no outcomes and no network, and only some of the features.
    limit = settings.maui.max_features if isinstance(settings.maui.max_features, int) else None
    options = {"search": "likelihood", "smoothing": 0.0, "max_features": limit}
    plain = {"maui": settings.maui.model_copy(update=options), "supervise": None}
    fit = maui.fit(Cohort(samples, assays), settings.model_copy(update=plain), work)
    return maui.transform(fit.model, values)


def _scaled(pair: Shared, own: np.ndarray) -> np.ndarray:
    """Return the tumours and the lines, each with mean 0 and the tumours' spread."""
    if pair.assay.traits.binary:
        return np.vstack([pair.tumours, pair.lines])
    tumours, lines = pd.DataFrame(pair.tumours), pd.DataFrame(pair.lines)
    standard = (lines - lines[own].mean()) / lines[own].std().clip(1e-6)
    return np.vstack([tumours - tumours.mean(), standard * tumours.std()])


def neighbour_rule(
    lines: np.ndarray, tumours: np.ndarray, foreign: np.ndarray | None, seed: int
) -> tuple[pd.DataFrame, Findings]:
    """Return a row for each line, and the sweep of neighbours and the contaminant draws."""
    score, closer = tumour_share(lines, tumours), closer_lines(lines, tumours)
    verdicts = pd.DataFrame({"fit": score > 0, "score": score})
    swept = closer.sum(axis=1) >= SWEEP[:, None]
    sweep = pd.DataFrame({"neighbours": SWEEP, "rejected": swept.mean(axis=1)})
    warnings = [note("lines_depend_on_panel")]
    if foreign is None or not foreign.any():
        warnings.append(note("no_contaminants_drawn"))
        return verdicts, Findings({"neighbour_sweep": sweep}, warnings=warnings)
    present, rejected = contaminant_draws(closer, foreign, generator(seed, "contaminants"))
    draws = pd.DataFrame({"draw": np.arange(len(present)) + 1})
    for name, group in (("own_rejected", ~foreign), ("foreign_rejected", foreign)):
        sweep[name] = swept[:, group].mean(axis=1)
        draws[name] = rejected[:, group].sum(axis=1) / present[:, group].sum(axis=1)
    verdicts["rejected_in_draws"] = pd.Series(rejected.sum(axis=0)) / present.sum(axis=0)
    summary = {"contaminant_draws": draws.iloc[:, 1:].mean().to_dict()}
    tables = {"neighbour_sweep": sweep, "contaminant_draws": draws}
    return verdicts, Findings(tables, summary, warnings)


def closer_lines(lines: np.ndarray, tumours: np.ndarray) -> np.ndarray:
    """Return whether line j is nearer to line i than any tumour is, ``(n_lines, n_lines)``.

    A line's k nearest neighbours are all lines if its row holds k or more.
    """
    closer = cdist(lines, lines) < cdist(lines, tumours).min(axis=1, keepdims=True)
    np.fill_diagonal(closer, False)
    return closer


def tumour_share(lines: np.ndarray, tumours: np.ndarray) -> np.ndarray:
    """Return the share of tumours among each line's five nearest neighbours."""
    between = cdist(lines, lines)
    np.fill_diagonal(between, np.inf)
    order = np.argsort(np.hstack([cdist(lines, tumours), between]), axis=1, kind="stable")
    return (order[:, :NEIGHBOURS] < len(tumours)).mean(axis=1)


def contaminant_draws(
    closer: np.ndarray, foreign: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Add random `foreign` lines to all the others, many times over, and apply the rule.

    Returns
    -------
    Which lines each draw holds and which of them it rejects, both ``(n_draws, n_lines)``.
    """
    present = np.tile(~foreign, (DRAWS, 1))
    drawn = np.tile(np.arange(foreign.sum()) < CONTAMINANTS, (DRAWS, 1))
    present[:, foreign] = rng.permuted(drawn, axis=1)
    return present, present & (present @ closer.T.astype(float) >= NEIGHBOURS)


def check(
    tumours: Cohort,
    lines: Cohort,
    settings: Settings | None = None,
    line_outcomes: Outcomes | None = None,
) -> None:
    """Raise `InputError` if the lines cannot be matched to the tumours."""
    shared = share(tumours, lines)
    if settings is not None:
        foreign_lines(line_outcomes, settings)
    if settings is None or not settings.preset.published_matching:
        check_scales(shared)
    elif len(lines.samples) < MIN_LINES:
        raise InputError(
            f"protocol: paper needs at least {MIN_LINES} cell lines, as it rejects a line "
            "whose five neighbours are all lines. The default protocol rates even a single line."
        )


class Inputs(NamedTuple):
    """The artifacts of the tumours' run, and the cell lines."""

    cohort: Cohort
    clustering: Clustering
    lines: Cohort
    line_outcomes: Outcomes | None = None


@dataclass(frozen=True)
class Matching(Record):
    """The artifact of the match stage. `positions` holds the tumours and then the lines."""

    positions: np.ndarray
    tumour_clusters: np.ndarray
    findings: Findings


def run(inputs: Inputs, settings: Settings, work: Work) -> Matching:
    """Return the table of matches, with its summary and warnings, for lines that pass `check`."""
    tumours, lines, outcomes = inputs.cohort, inputs.lines, inputs.line_outcomes
    shared = share(tumours, lines)
    clusters = inputs.clustering.labels
    foreign = foreign_lines(outcomes, settings)
    if settings.preset.published_matching:
        joint, n = embed_jointly(shared, foreign, settings, work), len(clusters)
        table, found = neighbour_rule(joint.scores[n:], joint.scores[:n], foreign, settings.seed)
        assignment = assign(joint.profiles[:n], clusters, joint.profiles[n:])
        table["fit_alone"] = pd.Series(dtype="boolean")
        with suppress(InputError):  # Values that only the paper's centring makes comparable.
            check_scales(shared)
            table["fit_alone"] = ratings(shared, tumours, lines)["fit"]
    else:
        table = ratings(shared, tumours, lines, foreign)
        found = Findings(warnings=cautions(shared, table))
        assignment = subtypes(shared, clusters)

    table["fit"] = table["fit"].astype("boolean")
    fit, said = table["fit"].fillna(False).to_numpy(bool), inputs.clustering.findings.summary
    used = sum(bool(assay.discovery.any()) for assay in tumours.assays.values())
    table = table.assign(
        sample=lines.samples,
        cluster=pd.Series(assignment.clusters, dtype="Int64").where(fit),
        margin=np.where(fit, assignment.margins, np.nan),
    )
    first = ["sample", "fit", "score", "cluster", "margin"]
    numbers, sizes = np.unique(clusters, return_counts=True)
    summary = {
        "n_samples": len(table),
        "k": len(numbers),
        "n_fit": fit.sum(),
        "n_not_judged": table["fit"].isna().sum(),
        "lines_by_cluster": {
            str(cluster): (assignment.clusters[fit] == cluster).sum() for cluster in numbers
        },
        "tumours_by_cluster": dict(zip(map(str, numbers), sizes, strict=True)),
        "names": {str(number): name for number, name in settings.names.items()},
        "shared_features": {name: len(pair.columns) for name, pair in shared.items()},
        "coverage": sum(pair.coverage for pair in shared.values()) / used,
        "refitted": settings.preset.published_matching,
        **{key: said.get(key) for key in ("verdict", "verdict_text")},
        "tumour_agreement": assignment.tumour_agreement,
    }
    matches = table[first + [name for name in table if name not in first]]
    own = Findings({"matches": matches}, summary, _warnings(table, assignment, clusters))
    return Matching(assignment.positions, clusters, Findings.merge([own, found]))


STAGE = Stage(
    "match",
    "matching",
    run,
    Inputs,
    settings={"match", "names", *embed.STAGE.settings},
    tables={"matches", "neighbour_sweep", "contaminant_draws"},
)


def _warnings(table: pd.DataFrame, assignment: Assignment, clusters: np.ndarray) -> list[Note]:
    if not table["fit"].any():
        return [note("no_line_fits")] if table["fit"].notna().all() else []
    warnings = []
    if (agreement := assignment.tumour_agreement) < MIN_AGREEMENT:
        warnings.append(note("line_subtypes_uncertain", agreement=agreement))
    counts = table["cluster"].value_counts()
    most, expected = counts.idxmax(), (clusters == counts.idxmax()).mean()
    if bdtrc(counts.max() - 1, counts.sum(), expected) < _LOPSIDED:
        facts = {"n": counts.max(), "n_fit": counts.sum(), "cluster": most, "share": expected}
        warnings.append(note("lines_crowd_one_subtype", **facts))
    return warnings
