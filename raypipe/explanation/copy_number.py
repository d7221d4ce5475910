"""Gains and losses of each cluster: in all, along the genome, and of whole chromosome arms.

The sex chromosomes are left out, since their copies follow the patient's sex.
"""

import numpy as np
import pandas as pd

from raypipe.data.cohort import Assay
from raypipe.evaluation import q_values
from raypipe.notes import note
from raypipe.stats.group_tests import fisher_greater, kruskal_wallis
from raypipe.stats.scaling import group_moments, moments, row_blocks
from raypipe.stats.seeds import generator
from raypipe.storage.records import Findings

THRESHOLD = 0.2
"""The log2 ratio beyond which a locus is gained or lost. A call of ±1 lies beyond it too."""

WINDOW = 5_000_000
MIN_ALTERED = 5
_AUTOSOMES = pd.Index([str(number) for number in range(1, 23)])


def copy_number(
    name: str, assay: Assay, samples: list[str], clusters: np.ndarray, seed: int
) -> Findings:
    """Describe the clusters by one assay of copy number."""
    if _is_standardised(assay):
        return Findings(warnings=[note("copy_number_standardised", assay=name)])
    unplaced = {"chr": "", "position": np.nan, "arm": ""}
    loci = pd.DataFrame(unplaced, range(len(assay.features))) if assay.loci is None else assay.loci
    chromosome = _AUTOSOMES.get_indexer(pd.Index(loci["chr"]))
    on_autosome, calls = ~loci["chr"].isin(["X", "Y"]).to_numpy(), _calls(assay)
    placed = (chromosome >= 0) & loci["position"].notna().to_numpy()
    tables = {}
    if 2 * placed.sum() > on_autosome.sum():
        keys = pd.MultiIndex.from_arrays([chromosome, loci["position"] // WINDOW])[placed]
        codes, windows = keys.factorize(sort=True)
        by_region = _shares(calls[:, placed], codes)
        tables["copy_number_frequency"] = _frequency(by_region, windows, clusters)
        # Each window counts alike, so that regions rich in genes do not count for more.
        gained, lost = (pd.DataFrame(shares).mean(axis=1).to_numpy() for shares in by_region)
    elif on_autosome.any():
        gained, lost = _shares(calls[:, on_autosome], np.zeros(on_autosome.sum(), int))[..., 0]
    else:
        return Findings()
    altered = gained + lost
    columns = {"sample": samples, "altered": altered, "gained": gained, "lost": lost}
    tables["genome_altered"] = pd.DataFrame(columns)
    if (on_arm := (chromosome >= 0) & (loci["arm"] != "").to_numpy()).any():
        codes, arms = pd.factorize(loci["arm"][on_arm], sort=True)
        tests = _arm_tests(_shares(calls[:, on_arm], codes), arms.to_numpy(), clusters)
        tables["arm_tests"] = tests.assign(descriptive=assay.discovery.any())
    known, p_value = ~np.isnan(altered), None
    if len(np.unique(clusters[known])) > 1:
        rng = generator(seed, "copy number", name)
        (p_value,) = kruskal_wallis(clusters[known], altered[known, None], rng).p_value
    summary = {"altered_p_value": p_value, "descriptive": assay.discovery.any()}
    found = Findings(tables).with_column("assay", name)
    return Findings(found.tables, {"copy_number": {name: summary}})


def _is_standardised(assay: Assay) -> bool:
    _, mean, variance = moments(assay.values)
    unit = (np.abs(mean) < 0.1) & (np.abs(variance - 1) < 0.15)
    return assay.recipe.scale == "zscore" or unit.mean() > 0.5


def _calls(assay: Assay) -> np.ndarray:
    """Return 1 for a gain, −1 for a loss, 0 for neither, and NaN for a gap."""
    calls = assay.values.copy()
    rows = np.flatnonzero(assay.measured)
    if assay.recipe.scale == "copies":  # Absolute numbers, set against each tumour's ploidy.
        calls[rows] -= np.nanmedian(calls[rows], axis=1, keepdims=True)
    else:  # Ratios are neutral at 0, or at 1 where that was added before the logarithm.
        calls -= np.round(np.nanmedian(calls[rows[:: len(rows) // 100 + 1]]))
    for block in row_blocks(calls):
        block[:] = np.sign(block) * (np.abs(block) > THRESHOLD)
    return calls


def _shares(calls: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """Return the share of each region that is gained and lost, ``(2, n_samples, n_regions)``."""
    order = np.argsort(regions, kind="stable")
    starts, calls = np.unique(regions[order], return_index=True)[1], calls[:, order]
    seen, *changed = (
        np.add.reduceat(flags, starts, axis=1, dtype=np.int32)
        for flags in (~np.isnan(calls), calls > 0, calls < 0)
    )
    return np.array(changed) / np.where(seen > 0, seen, np.nan)


def _frequency(shares: np.ndarray, windows: pd.MultiIndex, clusters: np.ndarray) -> pd.DataFrame:
    numbers = np.unique(clusters)
    gained, lost = (group_moments(part, clusters == numbers[:, None]) for part in shares)
    table = {
        "cluster": numbers.repeat(len(windows)),
        "chromosome": np.tile(_AUTOSOMES[windows.get_level_values(0)], len(numbers)),
        "position": np.tile((windows.get_level_values(1) + 0.5) * WINDOW, len(numbers)),
        "gained": gained.mean.ravel(),
        "lost": lost.mean.ravel(),
    }
    return pd.DataFrame(table)[gained.counts.ravel() > 0]


def _arm_tests(shares: np.ndarray, arms: np.ndarray, clusters: np.ndarray) -> pd.DataFrame:
    """Test whether most of an arm is gained, or lost, more often in a cluster than in the rest."""
    numbers, shares = np.unique(clusters), np.hstack(list(shares))
    members = (clusters == numbers[:, None]).astype(int)
    hits, n = members @ (shares > 0.5), members @ ~np.isnan(shares)
    marked, total = hits.sum(axis=0), n.sum(axis=0)
    rows, columns = np.nonzero((marked >= MIN_ALTERED) & (n > 0) & (n < total))
    hits, n, marked, total = hits[rows, columns], n[rows, columns], marked[columns], total[columns]
    p_values = fisher_greater(hits, n, marked, total)
    table = {
        "arm": np.tile(arms, 2)[columns],
        "change": np.repeat(["gain", "loss"], len(arms))[columns],
        "cluster": numbers[rows],
        "altered": hits,
        "n": n,
        "share": hits / n,
        "share_elsewhere": (marked - hits) / (total - n),
        "p_value": p_values,
        "q_value": q_values(p_values),
    }
    return pd.DataFrame(table).sort_values("p_value", kind="stable")
