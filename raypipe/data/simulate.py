"""A simulated multi-omics cohort with planted subtypes.

Patients lie in a latent space, around one centre for each subtype. Some pathways follow a
direction of that space and the others follow nothing; genes, probes and miRNAs follow their
pathway, each with noise of its own.
"""

import copy
import gzip
from dataclasses import dataclass
from os import PathLike, fspath
from typing import Any

import fsspec
import numpy as np
import pandas as pd
import yaml

from raypipe.errors import InputError, StorageError
from raypipe.io import files

INFORMATIVE_SHARE = 0.6
_SEX_GENES = {"XIST": "X", "RPS4Y1": "Y", "DDX3Y": "Y", "KDM5D": "Y"}
_OUTCOMES = {
    "endpoints": {"OS": {"time": "os_days", "event": "os_event", "unit": "days"}},
    "covariates": ["age", "sex", "stage"],
    "labels": ["subtype"],
}
_COMMENTS = {
    "assays": "Matrices in either orientation, a MAF or segments. The key is the kind:\n"
    "# expression, methylation, mirna, copy_number, mutations or protein. The rest is optional.",
    "clinical": "A row for each patient. It is used to evaluate the subtypes, never to find them.",
    "endpoints": "Survival columns of the clinical table. The first endpoint is primary.",
    "covariates": "What survival models adjust for.",
    "labels": "Known classes to compare with. Here they are the planted subtypes.",
    "gene_sets": "A GMT file, or pid, hallmark or reactome to download that collection.",
    "annotation": "These tables describe the simulated genes. Remove them for real data.",
}
_HEAD = """\
# SIMULATED DATA: no patient, gene or pathway here is real.
# Copy this file as a template for your own study. Paths are relative to it.
"""
_TAIL = """
# method: auto       # or pathme, maui, pca
# protocol: default  # quick, default or paper
# k: auto            # or the number of subtypes
# seed: 0
"""


@dataclass(frozen=True)
class Simulation:
    """Assays with features in rows, and the tables that go with them.

    `clinical` is indexed by sample and holds the planted ``subtype``. `informative` names the
    pathways that differ between subtypes.
    """

    expression: pd.DataFrame
    methylation: pd.DataFrame
    mirna: pd.DataFrame
    mutations: pd.DataFrame
    clinical: pd.DataFrame
    gene_sets: dict[str, list[str]]
    annotation: dict[str, pd.DataFrame]
    informative: list[str]

    @property
    def assays(self) -> dict[str, pd.DataFrame]:
        """The four assays by kind."""
        kinds = ("expression", "methylation", "mirna", "mutations")
        return {kind: getattr(self, kind) for kind in kinds}

    def study(self) -> dict[str, Any]:
        """Return the mapping that `load_study` takes."""
        return {
            "assays": self.assays,
            "clinical": self.clinical,
            **copy.deepcopy(_OUTCOMES),
            "gene_sets": self.gene_sets,
            "annotation": dict(self.annotation),
        }

    def write(self, uri: str | PathLike[str]) -> str:
        """Write the files and a study file into a folder, and return the study file's URI."""
        folder = fspath(uri)
        study = self.study() | {
            "assays": {name: f"{name}.tsv.gz" for name in self.assays},
            "clinical": "clinical.tsv",
            "gene_sets": "gene_sets.gmt",
            "annotation": {name: f"{name}.tsv.gz" for name in self.annotation},
        }
        texts = {
            f"{name}.tsv.gz": frame.to_csv(sep="\t", index=name in self.assays, lineterminator="\n")
            for name, frame in (self.assays | self.annotation).items()
        }
        texts["clinical.tsv"] = self.clinical.to_csv(sep="\t", lineterminator="\n")
        texts["gene_sets.gmt"] = "".join(
            "\t".join([name, "simulated", *genes]) + "\n" for name, genes in self.gene_sets.items()
        )
        sections = (
            f"\n# {_COMMENTS[key]}\n{yaml.safe_dump({key: value}, sort_keys=False)}"
            for key, value in study.items()
        )
        texts["study.yaml"] = _HEAD + "".join(sections) + _TAIL
        _write_new(folder, texts)
        return files.join(folder, "study.yaml")


def _write_new(folder: str, texts: dict[str, str]) -> None:
    """Write the files that are absent, unless one that is present differs."""
    contents = {
        name: gzip.compress(text.encode(), 6, mtime=0) if name.endswith(".gz") else text.encode()
        for name, text in texts.items()
    }
    try:
        system, root = fsspec.url_to_fs(folder)
        absent = [name for name in contents if not system.exists(f"{root}/{name}")]
        for name in sorted(contents.keys() - absent):
            if system.cat_file(f"{root}/{name}") != contents[name]:
                raise InputError(
                    f"{files.redact(folder)}: {name} is already there with other content, and is "
                    "not overwritten. Choose another folder, or remove the file."
                )
        system.makedirs(root, exist_ok=True)
        for name in absent:
            system.pipe_file(f"{root}/{name}", contents[name])
    except InputError:
        raise
    except Exception as error:  # Each file system has its own classes.
        cause = getattr(error, "strerror", None) or type(error).__name__
        raise StorageError(
            f"{files.redact(folder)}: cannot be written ({cause}). Choose another folder."
        ) from None


def simulate(
    n_samples: int = 150,
    n_subtypes: int = 4,
    n_pathways: int = 40,
    separation: float = 8.0,
    seed: int = 0,
) -> Simulation:
    """Draw a cohort with planted subtypes, four assays, gene sets and survival.

    Parameters
    ----------
    n_samples, n_subtypes, n_pathways
        The size of the cohort. The largest subtype is twice as large as the smallest.
    separation
        The distance between the subtypes' centres, in standard deviations within a subtype.
    seed
        The same seed gives the same cohort.

    Returns
    -------
    The tables. Their ``study()`` can be given to `raypipe.run`, and ``write(folder)`` saves them.

    Examples
    --------
    >>> cohort = simulate(n_samples=40, n_subtypes=2)
    >>> list(cohort.study()["assays"])
    ['expression', 'methylation', 'mirna', 'mutations']
    """
    if not (1 <= n_subtypes <= n_samples and n_pathways >= 1 and separation >= 0):
        raise InputError(
            "A simulation needs a subtype, a sample for each subtype, a pathway, and a separation "
            "of 0 or more."
        )
    rng = np.random.default_rng(seed)
    samples = _numbered("P", n_samples, "sample")
    shares = np.linspace(2, 1, n_subtypes)
    sizes = 1 + np.diff(
        np.rint(np.r_[0, shares.cumsum()] / shares.sum() * (n_samples - n_subtypes))
    )
    subtype = rng.permutation(np.repeat(np.arange(n_subtypes), sizes.astype(int)))
    male = rng.random(n_samples) < 0.5
    informative = rng.permutation(n_pathways)[: round(INFORMATIVE_SHARE * n_pathways)]
    activity = _activities(rng, subtype, n_subtypes, n_pathways, informative, separation)

    def follow(pathway: np.ndarray, low: float, high: float) -> np.ndarray:
        """Draw features of unit variance; pathway -1 is none."""
        loading = (rng.uniform(low, high, len(pathway)) * (pathway >= 0))[:, None]
        noise = rng.standard_normal((len(pathway), n_samples))
        return loading * activity[pathway] + np.sqrt(1 - loading**2) * noise

    # Each gene has one home pathway or none; a gene set also borrows genes from elsewhere.
    homes = np.repeat(np.arange(n_pathways), rng.integers(12, 36, n_pathways))
    homes = rng.permutation(np.r_[homes, np.full(len(homes) // 4, -1)])
    genes, pathways = _numbered("GENE", len(homes), "gene"), _numbered("PATHWAY_", n_pathways, "")
    member = homes == np.arange(n_pathways)[:, None]
    member |= rng.random(member.shape) < 5 / len(homes)

    direction = rng.choice([1, -1], (len(homes), 1), p=[0.7, 0.3])
    level = rng.normal(8, 1.5, (len(homes), 1)) + 0.8 * direction * follow(homes, 0.3, 0.8)
    on = np.array([male == (chromosome == "Y") for chromosome in _SEX_GENES.values()])
    level = np.r_[level, np.where(on, 9, 1) + rng.normal(0, 0.4, on.shape)]
    counts = rng.poisson(2 ** (level + rng.normal(0, 0.3, n_samples)))
    all_genes = genes.append(pd.Index(list(_SEX_GENES), name="gene"))

    probed = np.sort(rng.choice(len(homes), len(homes) // 2))
    probes = _numbered("cg9", len(probed), "probe", digits=7)
    logit = rng.normal(0, 1.2, (len(probed), 1)) - direction[probed] * follow(
        homes[probed], 0.1, 0.7
    )

    regulated = np.r_[np.tile(np.arange(n_pathways), 2), np.full(n_pathways // 2, -1)]
    mirnas = _numbered("miR-9", len(regulated), "mirna", digits=4)
    mirna_level = rng.normal(8, 2, (len(regulated), 1)) - follow(regulated, 0.3, 0.7)
    reach = np.where(homes == regulated[:, None], 0.4, 8 / len(homes))
    source, target = np.nonzero(rng.random(reach.shape) < reach)

    # Three drivers for each subtype, among passengers whose rate varies by patient.
    drivers = rng.permutation(len(homes))[: 3 * n_subtypes]
    rate = rng.uniform(0.002, 0.015, (len(homes), 1)) * rng.lognormal(0, 0.4, n_samples)
    own = np.arange(len(drivers))[:, None] % n_subtypes == subtype
    rate[drivers] = 0.05 + own * min(0.55, 0.07 * separation)
    mutated = (rng.random(rate.shape) < rate).astype(np.int8)
    hit = np.flatnonzero(mutated.any(axis=1))

    chromosomes = (np.arange(len(genes)) % 22 + 1).astype(str)
    return Simulation(
        expression=pd.DataFrame(counts, all_genes, samples),
        methylation=pd.DataFrame((1 / (1 + 2**-logit)).round(4), probes, samples),
        mirna=pd.DataFrame(mirna_level.round(4), "hsa-" + mirnas + "-5p", samples),
        mutations=pd.DataFrame(mutated[hit], genes[hit], samples),
        clinical=_clinical(rng, samples, subtype, male, separation),
        gene_sets={name: genes[row].tolist() for name, row in zip(pathways, member, strict=True)},
        annotation={
            "genes": pd.DataFrame(
                {"symbol": all_genes, "chr": [*chromosomes, *_SEX_GENES.values()]}
            ),
            "probes": pd.DataFrame(
                {"probe": probes, "gene": genes[probed], "chr": chromosomes[probed]}
            ),
            "mirna_targets": pd.DataFrame({"mirna": mirnas[source], "gene": genes[target]}),
            "network": _network(rng, genes, homes),
        },
        informative=sorted(pathways[informative]) if n_subtypes > 1 and separation else [],
    )


def _numbered(prefix: str, count: int, name: str, digits: int = 0) -> pd.Index:
    numbers = pd.RangeIndex(1, count + 1).astype(str).str.zfill(digits or len(str(count)))
    return (prefix + numbers).rename(name)


def _activities(
    rng: np.random.Generator,
    subtype: np.ndarray,
    n_subtypes: int,
    n_pathways: int,
    informative: np.ndarray,
    separation: float,
) -> np.ndarray:
    """Return activities of unit variance, shape ``(n_pathways, n_samples)``."""
    centres = np.eye(n_subtypes) * separation / np.sqrt(2)
    latent = centres[subtype] + rng.standard_normal((len(subtype), n_subtypes))
    # An informative pathway is high or low in one subtype, and leans towards others.
    directions = np.eye(n_subtypes)[np.arange(len(informative)) % n_subtypes]
    directions = directions + rng.normal(0, 0.25, directions.shape)
    directions *= rng.choice([-1, 1], (len(informative), 1))
    activity = rng.standard_normal((n_pathways, len(subtype)))
    activity[informative] += directions @ latent.T
    # Every pathway also feels a factor that is no subtype, as tumour purity is.
    activity += rng.normal(0, 0.3, (n_pathways, 1)) * rng.standard_normal(len(subtype))
    activity -= activity.mean(axis=1, keepdims=True)
    return activity / np.maximum(activity.std(axis=1, keepdims=True), 1e-12)


def _network(rng: np.random.Generator, genes: pd.Index, homes: np.ndarray) -> pd.DataFrame:
    """Link the genes of each pathway in a chain, and add as many links at random."""
    chain = np.argsort(homes, kind="stable")
    a, b = np.r_[chain[:-1], chain], np.r_[chain[1:], rng.permutation(chain)]
    return pd.DataFrame({"gene_a": genes[a], "gene_b": genes[b]})[a != b].reset_index(drop=True)


def _clinical(
    rng: np.random.Generator,
    samples: pd.Index,
    subtype: np.ndarray,
    male: np.ndarray,
    separation: float,
) -> pd.DataFrame:
    n = len(samples)
    age = rng.normal(63, 10, n).clip(25, 90).astype(int)
    stage = rng.choice(4, n, p=[0.2, 0.35, 0.3, 0.15])
    risk = min(1.8, separation / 4) * (subtype / max(subtype.max(), 1) - 0.5)
    death = rng.exponential(1_500 / np.exp(risk + 0.02 * (age - 63) + 0.3 * (stage - 1.5)))
    follow_up = rng.uniform(400, 3_600, n)
    return pd.DataFrame(
        {
            "subtype": np.char.add("S", (subtype + 1).astype(str)).astype(object),
            "os_days": np.ceil(np.minimum(death, follow_up)).astype(int),
            "os_event": (death <= follow_up).astype(int),
            "age": age,
            "sex": np.where(male, "male", "female").astype(object),
            "stage": np.array(["I", "II", "III", "IV"], object)[stage],
        },
        samples,
    )
