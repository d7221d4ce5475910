"""A methods paragraph for a manuscript, with its references, the settings and the versions."""

import re
from collections.abc import Iterator
from importlib.metadata import version
from posixpath import basename

import pandas as pd

from raypipe.clustering.verdict import FIRM, LEVEL, STABLE, min_group, null_draws
from raypipe.config import PLACEMENT, Settings
from raypipe.config.protocols import PROTOCOLS
from raypipe.embedding.pca import MAX_FEATURES, MAX_MUTATED_GENES
from raypipe.embedding.stage import METHODS, members
from raypipe.notes import Note, note, templates
from raypipe.reporting.answer import covariates, listed
from raypipe.reporting.blocks import Blocks, Table, Text, public
from raypipe.reporting.source import Source
from raypipe.storage.records import unnest

_PLUMBING = PLACEMENT | {"names"}
_CITATION = re.compile(r"\[@(\w+)\]")
_FILTERS = ("Samples", "Dropped", "Assays", "Pathways")
"""The sections of the audit that say what was left out or changed."""


@public
def paragraph(source: Source) -> Blocks:
    """What was done to this cohort, and nothing that was not."""
    own = {"match": [_matching], "predict": [_prediction]}
    steps = own.get(source.record["command"], [_data, _embedding, _clustering])
    texts = [" ".join(step(source)) for step in [*steps, _evaluation]]
    found = dict.fromkeys(_CITATION.findall(" ".join(texts)))
    cited = {name: templates()[f"cite_{name}"] for name in found if f"cite_{name}" in templates()}
    numbers = {name: f"[{i + 1}]" for i, name in enumerate(cited)}
    yield Text([_CITATION.sub(lambda at: numbers.get(at[1], at[0]), t) for t in texts if t])
    if cited:
        yield Text(list(cited.values()), "References", "numbered")


def _say(code: str, /, **fields: object) -> str:
    return str(note(f"methods_{code}", **fields))


def _settings(source: Source) -> Settings:
    stored = source.record["settings"]
    return Settings(**{name: stored[name] for name in stored.keys() & Settings.model_fields})


def _data(source: Source) -> Iterator[str]:
    summary, libraries = source.summary, dict(source.record["libraries"])
    yield _say(
        "samples",
        n=summary["n_samples"],
        version=libraries.pop("raypipe", version("raypipe")),
        protocol=summary["protocol"],
        seed=summary["seed"],
        libraries=[f"{name} {number}" for name, number in libraries.items()],
    )
    if assays := summary.get("assays"):
        yield _say("assays", assays=listed([f"{name} ({how})" for name, how in assays.items()]))
    if files := source.record.get("inputs"):
        yield _say("files", files=[f"{basename(f['name'])} ({f['sha256'][:8]})" for f in files])
    if not source.anonymous and "audit" in source.record["artifacts"]:
        stored = source.artifact("audit").get("notes", {})
        # A manuscript names no sample.
        notes = [Note.from_json(one) for section in _FILTERS for one in stored.get(section, [])]
        words = [source.words(one.withheld(lambda field, _: field != "samples")) for one in notes]
        yield from [_say("reading", notes=" ".join(words))] * bool(words)


def _embedding(source: Source) -> Iterator[str]:
    if not source.summary.get("assays"):
        return
    settings = _settings(source)
    preset, pathme, maui = settings.preset, settings.pathme, settings.maui
    yield _say("selection", features=MAX_FEATURES, mutated=MAX_MUTATED_GENES)
    for method, model, _ in members(
        settings.methods, unnest("model", source.artifact("embedding"))
    ):
        if method == "pathme":
            tried = preset.pathme_evaluations if pathme.evaluations is None else pathme.evaluations
            how = "fixed" if not tried else "each" if preset.published_pathme else "bands"
            yield _say(
                "pathme",
                pathways=len(model["pathways"]),
                features=pathme.max_features,
                epochs=pathme.max_epochs or preset.pathme_epochs,
                search=_say(f"pathme_{how}", evaluations=tried, folds=pathme.folds),
            )
            penalty = "the group penalty was a norm and not its square, "
            changes = _say("pathme_changes", penalty=penalty * (pathme.penalty != "printed"))
            yield from [changes] * preset.published_pathme
        elif method == "maui" and (recipe := model.get("recipe")):
            start = "factor analysis" if recipe["from_components"] else "random weights"
            yield _say("maui", **recipe, start=start)
            yield from [_say("maui_changes")] * preset.published_maui
            yield from [_say("maui_features", limits=str(maui.max_features))] * bool(
                maui.max_features
            )
            yield from [_say("smoothing", alpha=maui.smoothing)] * settings.needs_network
        else:
            yield f"Each sample was described by {METHODS[method].GIVES}."
    if settings.supervise:
        yield _say("supervised", label=settings.supervise)
    else:
        yield _say("guided" if settings.guided_by_outcomes else "blind")


def _clustering(source: Source) -> Iterator[str]:
    summary, settings = source.summary, _settings(source)
    chosen, evidence = {"k": summary["k"], "rule": summary["k_rule"]}, summary.get("evidence", {})
    if "n_tested" not in evidence:  # Formats 1 and 2.
        yield _say("earlier", clusterer=_clusterer(summary["clusterer"], source), **chosen)
        return
    resamples, found = len(source.part("clustering", "resampled")), summary.get("members")
    if not found:
        yield _say("given", resamples=resamples)
    else:
        ks = source.table("candidates")["k"]
        ways = [f"{name} by {_clusterer(one['clusterer'], source)}" for name, one in found.items()]
        n, weights = (
            evidence["n_clustered"],
            [f"{m} {one['weight']:.2f}" for m, one in found.items()],
        )
        yield _say("members", n=n, least=ks.min(), most=ks.max(), members="; ".join(ways))
        yield from [_say("scaled")] * evidence["rescaled"] + [_say("graph")] * ("graph" in found)
        code = "consensus" if len(found) > 1 else "stability"
        yield _say(code, resamples=settings.preset.resamples, weights=weights)
    yield _say(
        "test",
        n=evidence["n_tested"],
        dimensions=evidence["dimensions"],
        draws=null_draws(settings),
    )
    least = min_group(len(source.clusters))
    yield _say("verdict", firm=FIRM, level=LEVEL, stable=STABLE, least=least)
    if "technical" in source.record["artifacts"] and (names := source.part("technical", "strata")):
        yield _say("confounders", variables=names)
    yield _say("choice", **chosen)
    yield from [_say("from_search")] * evidence["from_gap_search"] + [_say("tree"), _say("map")]
    if source.has("subtype_features"):
        yield "Scores and subtype margins were attributed to features by Deep SHAP [@shap]."


def _clusterer(name: str, source: Source) -> str:
    settings = _settings(source)
    preset, beta = settings.preset, source.summary.get("clustering", {}).get("beta")
    usual = {
        "snmf": preset.nmf_runs,
        "kmeans": preset.kmeans_starts,
        "mixture": preset.mixture_starts,
    }
    beta = beta or settings.beta or "such that components shrink by 2% of the largest"
    return _say(name, runs=settings.runs or usual[name], beta=beta)


def _matching(source: Source) -> Iterator[str]:
    yield f"We compared {source.summary['n_samples']:,} samples with the tumours, using raypipe."
    if PROTOCOLS[source.summary["protocol"]].published_matching:
        yield (
            "Both were embedded by one variational autoencoder, and a sample was rejected if its "
            "five nearest neighbours were all submitted samples [@maui]."
        )
    else:
        yield (
            "Each was scored alone, by its mean Spearman correlation with the five most similar "
            "tumours, relative to that between tumours."
        )
    yield "A sample that fit took the subtype of the nearest centroid by cosine."


def _prediction(source: Source) -> Iterator[str]:
    # Results of format 2 do not say which features were shared, and came from another classifier.
    analysis = ", a linear discriminant on the shared features" * (
        "shared_features" in source.summary
    )
    yield (
        f"We classified {source.summary['n_samples']:,} samples with the classifier of a raypipe "
        f"run{analysis}. It abstained where the evidence was weak, or a sample was unlike the "
        "training cohort."
    )
    if source.summary.get("calibration"):
        yield "Values were calibrated to the training cohort's platform."
    if source.has("validation"):
        yield "Subtypes were validated by the in-group proportion [@igp] and centroid correlation."
    if source.has("replication"):
        yield (
            "The samples were clustered afresh by Ward's method and k-means, and each subtype's "
            "best Jaccard index with those groups [@jaccard] was set against shuffled calls."
        )


def _evaluation(source: Source) -> Iterator[str]:
    tables = ["proportional_hazards", "split_survival", "clinical_tests", "label_counts"]
    tables += ["differential", "gsea", "activity", "marker_scores", "mutation_enrichment"]
    tables += ["genome_altered", "arm_tests"]
    endpoints = source.summary.get("endpoints", {})
    if tested := [name for name, found in endpoints.items() if found.get("p_value") is not None]:
        draws = endpoints[tested[0]].get("permutations")
        yield (
            f"We compared {listed(tested)} between subtypes by Kaplan-Meier curves and the "
            f"log-rank test{f', with p-values from {draws:,} permutations' if draws else ''}."
        )
        if endpoints[tested[0]].get("cox_covariates"):
            yield f"Cox models were adjusted for {covariates(endpoints[tested[0]])}."
    if any("c_index_scores" in found for found in endpoints.values()):
        yield _say("c_index")
    yield from (_say(table) for table in tables if source.has(table))
    if any("q_value" in table for table in source.tables.values()):
        yield "False discovery rates (q) were controlled within each family of tests [@fdr]."


@public
def provenance(source: Source) -> Blocks:
    """The settings that decide the result, and the libraries that computed it."""
    settings = {k: v for k, v in source.record["settings"].items() if k not in _PLUMBING}
    flat = pd.json_normalize(settings).iloc[0].dropna()
    caption = "A setting that is not listed followed the protocol."
    rows = [[name, str(value)] for name, value in flat.items()]
    yield Table("Settings", ["Setting", "Value"], rows, caption, folded=True)
    libraries = ", ".join(f"{name} {number}" for name, number in source.record["libraries"].items())
    yield Text([f"Computed with {libraries}. Drawn by raypipe {version('raypipe')}."], "Versions")
