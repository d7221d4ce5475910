"""The paper's protocol: embed tumours and cell lines together, and count each line's neighbours."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from raypipe.config import Settings
from raypipe.data.cohort import Cohort, Outcomes
from raypipe.errors import InputError
from raypipe.methods.neighbours import (
    NEIGHBOURS,
    SWEEP,
    closer_lines,
    contaminant_draws,
    tumour_share,
)
from raypipe.methods.seeds import generator
from raypipe.stages.embeddings import Embedded, embedding
from raypipe.stages.evaluation import Findings
from raypipe.stages.matching.shared import Shared
from raypipe.stages.matching.subtypes import plain
from raypipe.stages.work import Work

MIN_LINES = NEIGHBOURS + 1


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
    fit = maui.fit(Cohort(samples, assays), plain(settings), work)
    return maui.transform(fit.model, values)


def _scaled(pair: Shared, own: np.ndarray) -> np.ndarray:
    """Return the tumours and the lines, each with mean 0 and the tumours' spread."""
    if pair.assay.kind == "mutations":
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
    warnings = [
        "Under protocol: paper a line's verdict depends on which other lines were submitted, and "
        "a small panel from the wrong tissue can pass. fit_alone holds the default verdict."
    ]
    if foreign is None or not foreign.any():
        warnings.append(
            "No contaminants were drawn. Submit lines of other tissues too, and name the tumours' "
            "tissue under match.origin."
        )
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
