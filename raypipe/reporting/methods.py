"""A methods paragraph for a manuscript, with its references, the settings and the versions."""

import re
from collections.abc import Iterator
from importlib.metadata import version

import pandas as pd

from raypipe.config import PLACEMENT
from raypipe.config.protocols import PROTOCOLS
from raypipe.embedding.stage import METHODS
from raypipe.reporting.answer import covariates, listed
from raypipe.reporting.blocks import Blocks, Table, Text
from raypipe.reporting.source import Source

_REFERENCES = {
    "pathme": "Lemsara A, Ouadfel S, Fröhlich H. PathME: pathway based multi-modal sparse "
    "autoencoders for clustering of patient-level multi-omics data. BMC Bioinformatics 2020.",
    "maui": "Ronen J, Hayat S, Akalin A. Evaluation of colorectal cancer subtypes and cell lines "
    "using deep learning. Life Science Alliance 2019.",
    "snmf": "Kim H, Park H. Sparse non-negative matrix factorizations via alternating "
    "non-negativity-constrained least squares for microarray data analysis. Bioinformatics 2007.",
    "consensus": "Monti S, Tamayo P, Mesirov J, Golub T. Consensus clustering: a resampling-based "
    "method for class discovery and visualization of gene expression microarray data. Machine "
    "Learning 2003.",
    "jaccard": "Hennig C. Cluster-wise assessment of cluster stability. Computational Statistics "
    "and Data Analysis 2007.",
    "shap": "Lundberg SM, Lee SI. A unified approach to interpreting model predictions. Advances "
    "in Neural Information Processing Systems 2017.",
    "tsne": "van der Maaten L, Hinton G. Visualizing data using t-SNE. Journal of Machine Learning "
    "Research 2008.",
    "fdr": "Benjamini Y, Hochberg Y. Controlling the false discovery rate: a practical and "
    "powerful approach to multiple testing. Journal of the Royal Statistical Society B 1995.",
    "igp": "Kapp AV, Tibshirani R. Are clusters found in one dataset present in another dataset? "
    "Biostatistics 2007.",
}
_CLUSTERERS = {
    "snmf": "consensus sparse non-negative matrix factorisation {snmf}",
    "kmeans": "k-means",
    "mixture": "a mixture model fitted by expectation-maximisation",
}
_PLUMBING = PLACEMENT | {"names"}
_CITATION = re.compile(r"\{(" + "|".join(_REFERENCES) + r")\}")


def paragraph(source: Source) -> Blocks:
    """What was done to this cohort, and nothing that was not."""
    steps = {"match": _matching, "predict": _prediction}.get(source.record["command"], _discovery)
    text = " ".join([*steps(source), *_evaluation(source)])
    cited = list(dict.fromkeys(_CITATION.findall(text)))
    yield Text([_CITATION.sub(lambda found: f"[{cited.index(found[1]) + 1}]", text)])
    if cited:
        yield Text([_REFERENCES[name] for name in cited], "References", "numbered")


def _discovery(source: Source) -> Iterator[str]:
    summary, settings = source.summary, source.record["settings"]
    yield (
        f"We analysed {summary['n_samples']:,} samples with raypipe (protocol "
        f"{summary['protocol']}, seed {summary['seed']})."
    )
    if assays := summary.get("assays"):
        yield f"The assays were {listed([f'{name} ({how})' for name, how in assays.items()])}."
        methods = [summary["method"]] if isinstance(summary["method"], str) else summary["method"]
        scores = [METHODS[name].GIVES + f" {{{name}}}" * (name in _REFERENCES) for name in methods]
        yield f"Each sample was described by {listed(scores)}."
        if settings.get("supervise"):
            yield f"The fit was supervised by {settings['supervise']}."
        elif summary.get("guided_by_outcomes"):
            yield "Outcomes chose among candidate embeddings."
        else:
            yield "No outcome or label entered the fit."
    if "partition" in source.record["artifacts"]:
        yield "The clusters were given by the study."
    else:
        ks = source.table("candidates")["k"]
        tried = f" for k from {ks.min()} to {ks.max()}" if len(ks) > 1 else ""
        yield (
            f"Samples were clustered by {_CLUSTERERS[summary['clusterer']]}{tried}, and k = "
            f"{summary['k']} was taken ({summary['k_rule']})."
        )
    if len(resampled := source.artifact("clustering").get("resampled", [])):
        yield (
            f"Stability was measured by the Jaccard index {{jaccard}} and by consensus "
            f"{{consensus}} over {len(resampled)} resamples."
        )
    if summary["verdict"]:
        yield (
            "Structure was tested against a Gaussian null with the same covariance, over the whole "
            "search for k, and clusters were called distinct only if gaps in density separate them."
        )
    yield "The map is by t-SNE {tsne}."
    if source.has("subtype_features"):
        yield "Scores and subtype margins were attributed to features by Deep SHAP {shap}."


def _matching(source: Source) -> Iterator[str]:
    yield f"We compared {source.summary['n_samples']:,} samples with the tumours, using raypipe."
    if PROTOCOLS[source.summary["protocol"]].published_matching:
        yield (
            "Both were embedded by one variational autoencoder, and a sample was rejected if its "
            "five nearest neighbours were all submitted samples {maui}."
        )
    else:
        yield (
            "Each was scored alone, by its mean correlation with the five most similar tumours "
            "relative to that between tumours, with an allowance for the change of platform."
        )
    yield "A sample that fit took the subtype of the nearest centroid by cosine."


def _prediction(source: Source) -> Iterator[str]:
    yield (
        f"We classified {source.summary['n_samples']:,} samples with a locked raypipe classifier, "
        "with no refit. It abstained where the margin or the coverage of features was low, or a "
        "sample was unlike the training cohort."
    )
    if source.summary.get("calibration"):
        yield "Values were calibrated to the training cohort's platform."
    if source.has("validation"):
        yield "Subtypes were validated by the in-group proportion {igp} and centroid correlation."


def _evaluation(source: Source) -> Iterator[str]:
    endpoints = source.summary.get("endpoints", {})
    if tested := [name for name, found in endpoints.items() if found.get("p_value") is not None]:
        draws = endpoints[tested[0]].get("permutations")
        yield (
            f"We compared {listed(tested)} between subtypes by Kaplan-Meier curves and the "
            f"log-rank test{f', with p-values from {draws:,} permutations' if draws else ''}."
        )
        if endpoints[tested[0]].get("cox_covariates"):
            yield f"Cox models were adjusted for {covariates(endpoints[tested[0]])}."
    tests = {
        "proportional_hazards": "Proportional hazards were checked on Schoenfeld residuals.",
        "mutation_enrichment": "Mutations were compared by Fisher's exact test, and again allowing "
        "for each tumour's burden.",
        "clinical_tests": "Clinical variables were compared by χ² or exact tests and by analysis "
        "of variance.",
        "label_counts": "Agreement with known classes is the adjusted Rand index.",
    }
    yield from (sentence for table, sentence in tests.items() if source.has(table))
    if any("q_value" in table for table in source.tables.values()):
        yield "False discovery rates (q) were controlled within each family of tests {fdr}."


def provenance(source: Source) -> Blocks:
    """The settings that decide the result, and the libraries that computed it."""
    settings = {k: v for k, v in source.record["settings"].items() if k not in _PLUMBING}
    flat = pd.json_normalize(settings).iloc[0].dropna()
    caption = "A setting that is not listed followed the protocol."
    rows = [[name, str(value)] for name, value in flat.items()]
    yield Table("Settings", ["Setting", "Value"], rows, caption, folded=True)
    libraries = ", ".join(f"{name} {number}" for name, number in source.record["libraries"].items())
    yield Text([f"Computed with {libraries}. Drawn by raypipe {version('raypipe')}."], "Versions")
