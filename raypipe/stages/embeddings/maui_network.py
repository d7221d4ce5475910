"""Smooth a cohort's mutations over its protein network before they are embedded."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from raypipe.data.cohort import Assay, Cohort
from raypipe.errors import InputError
from raypipe.methods.netsmooth import smooth


def check_network(cohort: Cohort) -> None:
    """Raise `InputError` unless the cohort has mutations in genes of a network."""
    _networks(cohort)


def fit_smoothing(cohort: Cohort, alpha: float) -> tuple[dict[str, Any], Cohort]:
    """Return what `apply_smoothing` needs, and the cohort with its mutations smoothed."""
    networks = _networks(cohort) if alpha else {}
    model = {
        "smoothing": alpha,
        "smoothed": list(networks),
        **{f"edges{position}": edges for position, edges in enumerate(networks.values())},
    }
    values = apply_smoothing(model, {name: one.values for name, one in cohort.assays.items()})
    assays = {name: replace(one, values=values[name]) for name, one in cohort.assays.items()}
    return model, replace(cohort, assays=assays)


def apply_smoothing(
    model: Mapping[str, Any], values: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Return the assays with those of mutations smoothed."""
    return dict(values) | {
        name: smooth(values[name], model[f"edges{position}"], model["smoothing"])
        for position, name in enumerate(model["smoothed"])
        if name in values
    }


def _networks(cohort: Cohort) -> dict[str, np.ndarray]:
    mutations = {name: one for name, one in cohort.assays.items() if one.kind == "mutations"}
    if cohort.network is None or not mutations:
        raise InputError(
            "maui.smoothing needs an assay of mutations and a protein network under "
            "annotation.network. Add what is missing, or set maui.smoothing to 0."
        )
    networks = {name: _edges(assay, cohort.network) for name, assay in mutations.items()}
    if not any((networks[name] < len(one.features)).any() for name, one in mutations.items()):
        raise InputError(
            f"No gene of {', '.join(mutations)} is in the protein network. Name the genes alike "
            "in both, or set maui.smoothing to 0."
        )
    return networks


def _edges(assay: Assay, network: pd.DataFrame) -> np.ndarray:
    """Return the network as positions: of the assay's features, then of the genes it lacks."""
    ends = network[["gene_a", "gene_b"]].to_numpy()
    codes, genes = pd.factorize(ends.ravel(), sort=True)
    positions = assay.genes.groupby("gene")["feature"].min().reindex(genes).to_numpy(float)
    absent = np.isnan(positions)
    positions[absent] = len(assay.features) + np.arange(absent.sum())
    return positions.astype(np.int32)[codes].reshape(-1, 2)
