"""A cohort as the stages see it: aligned, transformed and mapped to pathways."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from raypipe.config.kinds import KINDS, AssayKind
from raypipe.data.transforms import BatchEffects, Recipe
from raypipe.io.spill import blocks
from raypipe.storage.artifacts import StoredMatrix, StoredParts, fingerprint
from raypipe.storage.encoding import Axes
from raypipe.storage.records import Parts, Record, Stored

VARIANT_CLASSES = ("Nonsense", "Frameshift", "Splice site", "In-frame", "Missense", "Other")
"""From the most disruptive to the least."""

_ROUNDING = 1e-5
"""Processors round a logarithm differently. Values as close as this are the same measurement."""


@dataclass(frozen=True)
class Assay:
    """One kind of measurement, on every sample of the cohort.

    Attributes
    ----------
    kind
        expression, methylation, mirna, copy_number, mutations, protein or other.
    features
        Unique names, sorted.
    values
        Transformed but not standardised, float32, shape ``(n_samples, n_features)``. NaN marks a
        gap, and a row of NaN a sample without this assay. Mutations are 0 or 1.
    discovery
        Which features may inform the subtypes, shape ``(n_features,)``.
    genes
        Columns ``feature`` (a position in `features`) and ``gene``, one row per link.
    transform
        What was done to the values, in words.
    recipe, batch
        The same, with frozen parameters: ``recipe.apply`` transforms a new sample, and
        ``batch.remove`` then corrects one from a known batch.
    variants
        Of mutations read from a list: a row for each variant that counts, with ``sample``,
        ``feature`` (a position) and ``variant_class``, one of `VARIANT_CLASSES`.
    territory
        The megabases that were sequenced, where the study gives them.
    loci
        Of copy number: a row for each feature, with ``chr``, ``position`` in bases and ``arm``,
        such as 3p. What is unknown is empty or NaN.
    aliases
        Of features named by gene: each other name, in the input or a gene table, and its feature.
    """

    kind: str
    features: list[str]
    values: np.ndarray
    discovery: np.ndarray
    genes: pd.DataFrame
    transform: str
    recipe: Recipe = field(default_factory=Recipe)
    batch: BatchEffects | None = None
    variants: pd.DataFrame | None = None
    territory: float | None = None
    loci: pd.DataFrame | None = None
    aliases: dict[str, str] = field(default_factory=dict)

    @property
    def traits(self) -> AssayKind:
        """What its kind of assay is."""
        return KINDS[self.kind]

    @cached_property
    def measured(self) -> np.ndarray:
        """Whether each sample has this assay. A stored assay knows without its values."""
        measured = ~np.isnan(self.values[:, :1]).all(axis=1)
        measured[~measured] = ~np.isnan(self.values[~measured]).all(axis=1)
        return measured

    def take(self, columns: np.ndarray) -> np.ndarray:
        """Return ``values[:, columns]``. A stored assay fetches only the blocks that hold them."""
        values = vars(self)["values"]
        return values.take(columns) if isinstance(values, StoredMatrix) else values[:, columns]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"values": self.values}  # Workers share one copy, and read no storage.


class _Values:
    """Lets `Assay.values` be given as a `StoredMatrix`, which is fetched when it is first read."""

    def __get__(self, assay: Assay | None, owner: type) -> Any:
        values = self if assay is None else vars(assay)["values"]
        return values.whole() if isinstance(values, StoredMatrix) else values

    def __set__(self, assay: Assay, values: np.ndarray | StoredMatrix) -> None:
        vars(assay)["values"] = values


Assay.values = _Values()  # type: ignore[assignment]


@dataclass(frozen=True)
class Cohort(Record):
    """All that discovery may see. Outcomes are kept apart, in `Outcomes`.

    Attributes
    ----------
    samples
        Sorted identifiers, spelt as the results spell them.
    assays
        By name, sorted.
    pathways
        For each pathway and each assay that reaches it, the sorted positions of its discovery
        features. Sorted by name; empty if the study has no gene sets.
    gene_sets
        The members of each gene set, spelt as in `Assay.genes`.
    network
        Columns ``gene_a`` and ``gene_b``, if the study smooths mutations over a network.
    """

    samples: list[str]
    assays: dict[str, Assay]
    pathways: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)
    gene_sets: dict[str, list[str]] = field(default_factory=dict)
    network: pd.DataFrame | None = None

    @property
    def values(self) -> dict[str, np.ndarray]:
        """Each assay's values, as an embedding transforms them."""
        return {name: assay.values for name, assay in self.assays.items()}

    @property
    def sample_assays(self) -> pd.DataFrame:
        """A table of which assays each sample has."""
        measured = {f"has_{name}": assay.measured for name, assay in self.assays.items()}
        return pd.DataFrame({"sample": self.samples, **measured})

    def subset(self, rows: np.ndarray) -> Self:
        """Return the samples at these positions."""
        samples, assays = np.array(self.samples)[rows].tolist(), {}
        for name, assay in self.assays.items():
            variants = assay.variants
            if variants is not None:
                variants = variants[variants["sample"].isin(samples)].reset_index(drop=True)
            assays[name] = replace(assay, values=assay.values[rows], variants=variants)
        return replace(self, samples=samples, assays=assays)

    def has_measurements_of(self, other: "Cohort") -> bool:
        """Tell whether a fit would read the same in both cohorts, but for rounding."""
        unread = ("values_", "variants_", "loci_", "aliases_")

        def layout(cohort: Cohort) -> str:
            parts = {k: v for k, v in cohort.to_parts().items() if not k.startswith(unread)}
            return fingerprint(parts | {"assays": {n: a.kind for n, a in cohort.assays.items()}})

        return layout(self) == layout(other) and all(
            np.allclose(own, theirs, _ROUNDING, _ROUNDING, equal_nan=True)
            for name, values in self.values.items()
            for own, theirs in zip(blocks(values), blocks(other.values[name]), strict=True)
        )

    def axes(self) -> Mapping[str, Axes]:
        """Return the samples and the features of each assay's values."""
        assays = enumerate(self.assays.values())
        return {f"values_{i}": {"sample": self.samples, "feature": a.features} for i, a in assays}

    def to_parts(self) -> Parts:
        """Return the cohort as named data frames, arrays and JSON values."""
        parts: dict[str, Any] = {"samples": self.samples, "gene_sets": self.gene_sets, "assays": []}
        for i, (name, assay) in enumerate(self.assays.items()):
            parts["assays"].append(
                {
                    "name": name,
                    "kind": assay.kind,
                    "transform": assay.transform,
                    "recipe": asdict(assay.recipe),
                    "batches": assay.batch.names if assay.batch else None,
                    "territory": assay.territory,
                }
            )
            parts[f"values_{i}"] = assay.values
            parts[f"measured_{i}"] = assay.measured
            parts[f"genes_{i}"] = assay.genes
            parts[f"features_{i}"] = pd.DataFrame(
                {"feature": assay.features, "discovery": assay.discovery}
            )
            if assay.aliases:
                names = {"alias": list(assay.aliases), "feature": list(assay.aliases.values())}
                parts[f"aliases_{i}"] = pd.DataFrame(names)
            tables = {f"variants_{i}": assay.variants, f"loci_{i}": assay.loci}
            parts |= {title: table for title, table in tables.items() if table is not None}
            if assay.batch:
                parts[f"batch_gain_{i}"] = assay.batch.gain
                parts[f"batch_shift_{i}"] = assay.batch.shift
        # The members of all pathways lie end to end; each run is a pathway, an assay and a length.
        runs = [(p, a, at) for p, members in self.pathways.items() for a, at in members.items()]
        parts["pathways"] = [[pathway, name, len(at)] for pathway, name, at in runs]
        parts["pathway_members"] = np.concatenate([np.empty(0, np.int64), *(r[2] for r in runs)])
        if self.network is not None:
            parts["network"] = self.network
        return parts

    @classmethod
    def from_parts(cls, parts: Stored) -> Self:
        """Invert `to_parts`. Stored values are left where they are until they are read."""
        assays = {}
        matrices: Stored = parts.matrices if isinstance(parts, StoredParts) else {}
        for i, about in enumerate(parts["assays"]):
            features, batch = parts[f"features_{i}"], None
            if about["batches"]:
                gain, shift = parts[f"batch_gain_{i}"], parts[f"batch_shift_{i}"]
                batch = BatchEffects(about["batches"], gain, shift)
            assays[about["name"]] = assay = Assay(
                kind=about["kind"],
                features=features["feature"].tolist(),
                values=matrices.get(f"values_{i}") or parts[f"values_{i}"],
                discovery=features["discovery"].to_numpy(bool),
                genes=parts[f"genes_{i}"],
                transform=about["transform"],
                recipe=Recipe(**about["recipe"]),
                batch=batch,
                variants=parts.get(f"variants_{i}"),
                territory=about.get("territory"),
                loci=parts.get(f"loci_{i}"),
                aliases=dict(parts[f"aliases_{i}"].to_numpy()) if f"aliases_{i}" in parts else {},
            )
            if f"measured_{i}" in parts:
                vars(assay)["measured"] = parts[f"measured_{i}"]
        pathways: dict[str, dict[str, np.ndarray]] = {}
        start = 0
        for pathway, name, length in parts["pathways"]:
            members = parts["pathway_members"][start : start + length]
            pathways.setdefault(pathway, {})[name] = members
            start += length
        gene_sets = dict(parts["gene_sets"])
        return cls(list(parts["samples"]), assays, pathways, gene_sets, parts.get("network"))


@dataclass(frozen=True)
class Outcomes(Record):
    """What is known of the patients. Only evaluation reads it.

    Every frame has the cohort's samples as its index, in order, with NaN where unknown.

    Attributes
    ----------
    clinical
        Every column of the clinical table, as numbers or text.
    endpoints
        Columns ``time``, ``event`` (0 or 1) and, if given, ``entry``. The first is primary. A
        patient has all of them or none.
    units
        The unit of time of each endpoint that states one.
    covariates, labels
        Columns of `clinical`.
    batch, endpoint_columns
        The column that the assays were corrected for, and those that the endpoints came from.
    """

    clinical: pd.DataFrame
    endpoints: dict[str, pd.DataFrame] = field(default_factory=dict)
    covariates: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    units: dict[str, str] = field(default_factory=dict)
    batch: str | None = None
    endpoint_columns: list[str] = field(default_factory=list)

    def subset(self, rows: np.ndarray) -> Self:
        """Return the patients at these positions."""
        endpoints = {name: table.iloc[rows] for name, table in self.endpoints.items()}
        return replace(self, clinical=self.clinical.iloc[rows], endpoints=endpoints)

    def to_parts(self) -> Parts:
        """Return the outcomes as named data frames and JSON values."""
        positions = [str(i) for i in range(self.clinical.shape[1])]
        parts: dict[str, Any] = {
            "samples": self.clinical.index.tolist(),
            "columns": self.clinical.columns.tolist(),
            "endpoints": list(self.endpoints),
            "covariates": self.covariates,
            "labels": self.labels,
            "units": self.units,
            "batch": self.batch,
            "endpoint_columns": self.endpoint_columns,
        }
        frames = {f"endpoint_{i}": frame for i, frame in enumerate(self.endpoints.values())}
        if positions:
            frames["clinical"] = self.clinical.set_axis(positions, axis=1)
        return parts | {name: frame.reset_index(drop=True) for name, frame in frames.items()}

    @classmethod
    def from_parts(cls, parts: Stored) -> Self:
        """Invert `to_parts`."""
        index = pd.Index(parts["samples"], name="sample")
        clinical = pd.DataFrame(index=index)
        if parts["columns"]:
            clinical = parts["clinical"].set_axis(index).set_axis(parts["columns"], axis=1)
            clinical = clinical.where(clinical.notna(), np.nan)
        endpoints = {
            name: parts[f"endpoint_{i}"].set_axis(index)
            for i, name in enumerate(parts["endpoints"])
        }
        covariates, labels = list(parts["covariates"]), list(parts["labels"])
        batch, columns = parts.get("batch"), list(parts.get("endpoint_columns", []))
        return cls(clinical, endpoints, covariates, labels, dict(parts["units"]), batch, columns)


@dataclass(frozen=True)
class GivenClusters(Record):
    """The study's own `clusters:`, as each sample's number from 1."""

    clusters: np.ndarray


@dataclass(frozen=True)
class Signatures(Record):
    """The genes of each of the study's `signatures:`, spelt as in `Assay.genes`."""

    sets: dict[str, list[str]]


def own_genes(assay: Assay) -> pd.DataFrame:
    """Return the links to the genes that features measure. A miRNA's targets are not such."""
    return assay.genes.iloc[:0] if assay.traits.targets_genes else assay.genes


def feature_labels(assay: Assay, columns: np.ndarray) -> pd.DataFrame:
    """Return each ``feature`` and its ``gene``, which is empty where it would add nothing.

    A feature in three genes gets the first of them and "+2".
    """
    links = own_genes(assay)
    first = links.drop_duplicates("feature").set_index("feature")["gene"].astype(object)
    more = np.bincount(links["feature"].to_numpy(int), minlength=len(assay.features))[columns] - 1
    genes = first.reindex(columns, fill_value="").to_numpy()
    genes[more > 0] += np.char.add(" +", more[more > 0].astype(str))
    names = np.array(assay.features, object)[columns]
    return pd.DataFrame({"feature": names, "gene": np.where(genes == names, "", genes)})


def full_names(features: pd.DataFrame) -> pd.Series:
    """Return names such as ``cg0123 (methylation, TP53)``, which are unique across assays."""
    genes = (", " + features["gene"]).where(features["gene"] != "", "")
    return features["feature"] + " (" + features["assay"] + genes + ")"


def partners(fitted: Mapping[str, str], given: Mapping[str, str]) -> dict[str, str]:
    """Pair assays, each given as its name and its kind: by name, or else as the only of a kind."""
    pairs = {}
    for name, kind in fitted.items():
        alike = [other for other in given if given[other] == kind]
        if name in alike:
            pairs[name] = name
        elif len(alike) == 1 == list(fitted.values()).count(kind):
            pairs[name] = alike[0]
    return pairs
