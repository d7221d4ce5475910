"""A classifier as one Parquet file of named arrays and JSON values. Nothing is pickled."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from raypipe.data.transforms import BatchEffects, Recipe
from raypipe.embedding.stage import METHODS, embedding
from raypipe.errors import InputError
from raypipe.execution.work import Work
from raypipe.prediction.classifier import About, Classifier
from raypipe.prediction.query import FrozenAssay
from raypipe.prediction.training import train
from raypipe.storage.artifacts import fingerprint
from raypipe.storage.encoding import decode_values, encode_values
from raypipe.storage.records import Findings, Stored, unnest

FORMAT = 2
_MARK = "raypipe_classifier"
_DRAWS = 500


def to_bytes(classifier: Classifier) -> bytes:
    """Return the content of the exported file, unless it would give away one patient's values."""
    if len(alone := classifier.subtypes.numbers[classifier.subtypes.sizes == 1]):
        raise InputError(
            f"Subtype {alone[0]} has one patient, whose values would follow from the means of the "
            "cohort and of the other subtypes. Run with a smaller k or without that patient, or "
            "predict from the run itself."
        )
    parts = classifier.to_parts()
    return encode_values({_MARK: {"format": FORMAT, "id": fingerprint(parts)}, **parts})


def from_bytes(content: bytes, source: str) -> Classifier:
    """Read an exported classifier of any format so far, or raise `InputError`."""
    try:
        parts = decode_values(content)
        mark = parts.pop(_MARK)
        if mark["format"] > FORMAT:
            raise InputError(
                f"{source} is a classifier of format {mark['format']}, and this raypipe reads "
                f"formats up to {FORMAT}. Upgrade raypipe to open it."
            )
        if fingerprint(parts) == mark["id"] and set(parts["methods"]) <= METHODS.keys():
            old = mark["format"] < FORMAT
            return _migrated(parts, mark["id"]) if old else Classifier.from_parts(parts)
    except (pa.ArrowException, OSError, KeyError, TypeError, ValueError):
        pass
    raise InputError(
        f"{source} is not a classifier, or is damaged. Give the file that `raypipe export` wrote, "
        "or the folder that was passed to `raypipe run` as --out."
    )


def _migrated(parts: Stored, name: str) -> Classifier:
    """Train on a cohort drawn from the statistics in a file of format 1, which 0.2.0 exported.

    The file's own rule, the nearest centroid in its embedding, gives each draw its subtype.
    """
    rng, rule = np.random.default_rng(0), unnest("assigner", parts)
    numbers, sizes, encoder = rule["numbers"], parts["sizes"], unnest("model", parts)
    drawn = rng.choice(len(sizes), _DRAWS, p=sizes / sizes.sum())
    frozen, columns, values = {}, {}, {}
    for position, assay in enumerate(parts["assays"]):
        old = unnest(f"assay{position}", parts)
        fields = unnest("frozen", old)
        effects = [fields.pop(f"batch_{key}", None) for key in ("names", "gain", "shift")]
        fields["batch"] = BatchEffects(*effects) if fields["batch"] else None
        fields["recipe"] = Recipe(**fields["recipe"])
        frozen[assay] = one = FrozenAssay(**fields)
        values[assay] = _drawn(one, old, drawn, sizes / sizes.sum(), rng)
        # Of its other features the file has no statistics by subtype.
        known = old["watched"] if len(old["watched"]) else old["read"]
        columns[assay] = known[one.sd[known] > 0]
    profiles = embedding(parts["methods"]).transform(encoder, values).profiles
    placed = (profiles - rule["centre"]) @ rule["axes"] + rule["offset"]
    labels = (placed @ rule["centroids"].T).argmax(axis=1)
    labels[: len(numbers)] = np.arange(len(numbers))  # Keeps a subtype that no draw falls in.
    stated = parts["summary"]["classifier"]
    groups = numbers[labels].astype(str)
    subtypes = train(frozen, columns, values, groups, profiles, None, rng, Work())
    # Drawn patients are easier than real ones, so no accuracy may exceed what the file states.
    curves = subtypes.splits[0].curves
    curves[..., -1] = curves[..., -1].clip(max=stated["held_out_agreement"] or 1)
    findings = Findings(summary={"classifier": stated})
    subtypes = replace(subtypes, sizes=sizes, in_group=parts["in_group"], findings=findings)
    about = About(**parts["about"])
    return Classifier(subtypes, parts["methods"], encoder, parts["widths"], about, name)


def _drawn(
    frozen: FrozenAssay,
    old: Stored,
    classes: np.ndarray,
    shares: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Draw patients of these classes with the means, components and residuals of one old assay."""
    shape = len(classes), len(frozen.mean)
    if frozen.recipe.scale == "binary":
        return (rng.random(shape) < frozen.mean).astype(np.float32)
    values = rng.normal(frozen.mean, frozen.sd, shape).astype(np.float32)
    if len(watched := old["watched"]):
        from scipy.optimize import nnls

        kept, centroids = unnest("typicality", old), np.nan_to_num(old["centroids"])
        within = (frozen.sd[watched] / kept["scale"]) ** 2 - shares @ centroids**2
        # The components' variances were not kept, but follow from the features'.
        axes = (
            kept["axes"] - centroids.T @ np.linalg.lstsq(centroids.T, kept["axes"], rcond=1e-3)[0]
        )
        variances = nnls(axes**2, (within - kept["residuals"]).clip(0))[0]
        z = (
            centroids[classes]
            + rng.normal(0, np.sqrt(variances), (shape[0], len(variances))) @ axes.T
        )
        z += rng.normal(0, np.sqrt(kept["residuals"]), z.shape)
        values[:, watched] = kept["centre"] + kept["scale"] * z
    return values
