"""What the embedding methods share: their interface, and supervision by an outcome."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
import pandas as pd

from raypipe.config import Settings
from raypipe.data.cohort import Cohort, Outcomes
from raypipe.embedding.targets import Target
from raypipe.errors import InputError
from raypipe.execution.work import Work
from raypipe.notes import Note
from raypipe.storage.records import Findings, Parts, Record, Stored, unnest

if TYPE_CHECKING:
    from raypipe.embedding.deep_shap import Network

MIN_PATIENTS, MIN_EVENTS, MIN_CLASS_SIZE = 20, 10, 5
_BLOCK = 2048


@dataclass(frozen=True)
class Embedding(Record):
    """The artifact of the embed stage.

    Attributes
    ----------
    scores
        The column ``sample``, then one for each pathway or factor.
    profiles
        As in `Embedded`.
    widths
        How many scores each method gives, in their order.
    model
        As in `Fit`. Only its method knows what is in it.
    settings
        Those that a stored embedding was fitted with.
    """

    scores: pd.DataFrame
    profiles: np.ndarray
    widths: dict[str, int] = field(default_factory=dict)
    model: Parts = field(default_factory=dict)
    findings: Findings = field(default_factory=Findings)
    settings: Mapping[str, object] | None = None

    @classmethod
    def of(cls, samples: Sequence[str], embedded: "Embedded") -> "Embedding":
        """Return embedded samples, without the model that embedded them."""
        names = ["sample (feature)" if name == "sample" else name for name in embedded.names]
        scores = pd.DataFrame(np.asarray(embedded.scores, float), columns=names)
        scores.insert(0, "sample", list(samples))
        return cls(scores, embedded.profiles)


class Guidance(NamedTuple):
    """What a fit may see beyond its cohort.

    Attributes
    ----------
    outcomes
        Only if the study asks for a supervised loss or a search that outcomes guide.
    earlier
        The embedding that a refresh or a fold's refit follows, whose searched settings are reused.
    candidates
        The table of a search that outcomes guided, with its winner marked ``chosen``.
    """

    outcomes: Outcomes | None = None
    earlier: Embedding | None = None
    candidates: pd.DataFrame | None = None


UNGUIDED = Guidance()


@dataclass(frozen=True)
class Fit:
    """A fitted embedding.

    Attributes
    ----------
    model
        The parts of the method's own record: all that `Embedder.transform` needs.
    tables
        For the results, such as the course of a search.
    embedded
        The cohort as `Embedder.transform` gives it, if the fit had to compute that.
    """

    model: Parts
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    warnings: list[Note] = field(default_factory=list)
    embedded: "Embedded | None" = None


class Embedded(NamedTuple):
    """Samples in an embedding.

    Attributes
    ----------
    names
        The pathways or factors.
    scores
        What the user gets, shape ``(n_samples, len(names))``.
    profiles
        What the clusterer gets: the scores before any activation, centred on the training cohort
        and weighted. Same shape.
    """

    names: list[str]
    scores: np.ndarray
    profiles: np.ndarray


class Transform(Protocol):
    """A method's `Embedder.transform`."""

    def __call__(self, model: Stored, values: Mapping[str, np.ndarray]) -> Embedded:
        """Embed samples."""


def in_blocks(transform: Transform) -> Transform:
    """Make a transform take a few thousand samples at a time, so that its copies stay small."""

    @wraps(transform)
    def blockwise(model: Stored, values: Mapping[str, np.ndarray]) -> Embedded:
        return embed_blocks(transform, model, values, Work())

    return blockwise


def embed_blocks(
    transform: Transform, model: Stored, values: Mapping[str, np.ndarray], work: Work
) -> Embedded:
    """Return what `transform` does, with a task for each block of samples."""
    starts = range(0, max(len(next(iter(values.values()))), 1), _BLOCK)
    blocks = [partial(_embed_block, start=start) for start in starts]
    embedded = (work if blocks[1:] else Work()).calls("scoring", blocks, transform, model, values)
    names, scores, profiles = zip(*embedded, strict=True)
    return Embedded(names[0], np.vstack(scores), np.vstack(profiles))


def _embed_block(
    transform: Transform, model: Stored, values: Mapping[str, np.ndarray], start: int
) -> Embedded:
    return transform(model, {name: x[start : start + _BLOCK] for name, x in values.items()})


class Reader(NamedTuple):
    """One method as a function of features, in the form that attributions need.

    Attributes
    ----------
    kind, n_scores
        What its scores are called, and their number.
    columns
        As `Method.columns` gives them.
    standardise
        Takes the assays' values to the network's inputs.
    """

    kind: str
    n_scores: int
    columns: dict[str, np.ndarray]
    standardise: Callable[[Mapping[str, np.ndarray]], np.ndarray]
    network: "Network"


class Embedder(Protocol):
    """The functions of one method, or of several that are joined."""

    def check(self, cohort: Cohort, outcomes: Outcomes | None, settings: Settings) -> None:
        """Raise `InputError`, before anything is fitted, if the settings cannot be followed."""

    def fit(
        self, cohort: Cohort, settings: Settings, work: Work, guidance: Guidance = UNGUIDED
    ) -> Fit:
        """Learn the embedding from a cohort."""

    def transform(self, model: Stored, values: Mapping[str, np.ndarray]) -> Embedded:
        """Embed samples, each on its own, given as the training cohort's `Assay.values` are."""


class Method(Embedder, Protocol):
    """One method's module. `GIVES` says what its scores are, in the report's methods."""

    GIVES: str
    NEEDS_PATHWAYS: bool
    PAPER_CLUSTERER: str

    def columns(self, model: Stored) -> dict[str, np.ndarray]:
        """Return, by assay, the features that the model reads, as they stand side by side."""

    def reader(self, model: Stored) -> Reader:
        """Return the model as attributions need it. This imports torch."""


def reusable(
    earlier: Embedding | None, method: str, settings: Settings
) -> tuple[Stored, dict[str, pd.DataFrame]]:
    """Return the model of `method` and the tables in an `earlier` embedding, single or joint.

    Both are empty if it was fitted under another protocol or other settings of the method.
    """
    if earlier is None:
        return {}, {}
    now = getattr(settings, method)
    then = earlier.settings or {"protocol": settings.protocol, method: now}
    if then["protocol"] != settings.protocol or method not in then:
        return {}, {}
    if type(now).model_validate(then[method]) != now:
        return {}, {}
    model = unnest(method, earlier.model) if "methods" in earlier.model else earlier.model
    return model, earlier.findings.tables


def check_supervision(outcomes: Outcomes | None, settings: Settings) -> None:
    """Raise `InputError` if `supervise` names nothing that a network can learn from."""
    if (name := settings.supervise) is None:
        return
    names = [*outcomes.labels, *outcomes.endpoints] if outcomes else []
    if names.count(name) > 1:
        raise InputError(
            f"supervise: {name} is both a label and an endpoint of the study. Rename the endpoint."
        )
    if (target := target_of(outcomes, settings) if name in names else None) is None:
        raise InputError(
            f"supervise: {name} is no label or endpoint of the study. "
            + (f"Choose from {', '.join(names)}, or list" if names else "List")
            + " it under `labels` or `endpoints`."
        )
    sizes = target.indicators.sum(axis=0)
    if target.time is None:
        enough, need = (sizes >= MIN_CLASS_SIZE).sum() > 1, f"two classes of {MIN_CLASS_SIZE}"
    else:
        enough, need = sizes[0] >= MIN_EVENTS, f"{MIN_EVENTS} events"
    if target.known.sum() < MIN_PATIENTS or not enough:
        raise InputError(
            f"supervise: {name} is known for {target.known.sum()} patient(s), and a supervised "
            f"loss needs {MIN_PATIENTS}, with {need} among them. Name another outcome, or leave "
            "out `supervise`."
        )


def target_of(outcomes: Outcomes | None, settings: Settings) -> Target | None:
    """Return the outcome of each of the cohort's samples, or None if nothing is supervised."""
    if outcomes is None or (name := settings.supervise) is None:
        return None
    if name in outcomes.labels:
        return Target.of_classes(pd.factorize(outcomes.clinical[name], sort=True)[0])
    table = outcomes.endpoints[name].astype(float)
    entry = table["entry"].to_numpy() if "entry" in table else np.full(len(table), -np.inf)
    return Target.of_follow_up(table["time"].to_numpy(), table["event"].to_numpy(), entry)
