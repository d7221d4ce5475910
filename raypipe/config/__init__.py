"""Settings of an analysis: everything in a study file that does not describe its input."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from raypipe.config.protocols import PROTOCOLS, Protocol

PLACEMENT = {"engine", "workers", "device", "stack_memory_mb"}
"""The settings that say where work is done, and not what."""

Method = Annotated[str, AfterValidator(str.lower)]
"""A key of `embedding.stage.METHODS`."""

Count = Annotated[int, Field(ge=1)]
ClusterCount = Annotated[int, Field(ge=2)]
Beta = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Section(BaseModel):
    """A group of settings in which a misspelt key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class ClusterSettings(Section):
    """How samples are clustered, and where."""

    protocol: Literal["quick", "default", "paper"] = "default"
    """`quick` for a first look, `default` for results, `paper` for the published protocol."""
    k: Literal["auto"] | ClusterCount = "auto"
    """The number of clusters, at most half the samples. With `auto` the evidence chooses."""
    k_max: ClusterCount = 9
    """The largest k that is tried. At 9, up to 16 groups are still found if gaps part them."""
    beta: Beta | Annotated[list[Beta], Field(min_length=1)] | None = None
    """The sparseness of sparse NMF, or a list to choose from. By default it is scaled to the
    data."""
    runs: Count | None = None
    """Random starts of the clusterer for each k. By default the protocol decides."""
    permutations: Annotated[int, Field(ge=0)] | None = None
    """Draws of the nulls behind the verdict and the paper's rule for k. By default the protocol
    decides."""
    seed: Annotated[int, Field(ge=0)] = 0
    """Every random number derives from it."""
    engine: Literal["auto", "ray", "inline"] = "auto"
    """`ray`, or `inline` for a plain loop on one core with no start-up to wait for. `auto` takes
    the cluster if there is one, and otherwise starts Ray only if the estimated work repays that."""
    workers: Count | None = None
    """The cores of a Ray that raypipe starts itself. By default, all."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """Where the networks and factorisations run. `auto` takes the GPUs that are free and usable, or
    else the CPUs."""
    stack_memory_mb: Count = 256
    """The memory that one task's stack of fits may take, though never less than one fit."""

    @property
    def preset(self) -> Protocol:
        """What the protocol means."""
        return PROTOCOLS[self.protocol]


class PathmeSettings(Section):
    """The pathway autoencoders."""

    evaluations: Annotated[int, Field(ge=0)] | None = None
    """Settings that the search tries; 0 skips it. By default the protocol decides."""
    folds: Annotated[int, Field(ge=2)] = 5
    """Folds of the cross-validation that scores each of them."""
    max_epochs: Count | None = None
    """The longest that an autoencoder trains. By default the protocol decides."""
    max_features: Count = 200
    """The most variable features that a pathway takes from one assay."""
    penalty: Literal["group_norm", "printed"] = "group_norm"
    """`group_norm` can switch an assay off. `printed` squares each assay's norm, as the paper's
    equation 5 does."""


class MauiSettings(Section):
    """The variational autoencoder."""

    hidden: Count | None = None
    """Units of the hidden layer. A size given here is not searched."""
    factors: Count | None = None
    """The number of latent factors. A size given here is not searched."""
    max_epochs: Count | None = None
    """The longest that it trains; under `protocol: paper`, the number of epochs."""
    batch_size: Annotated[int, Field(ge=2)] | None = None
    """Patients in a training step. By default it follows the cohort's size."""
    max_features: Count | dict[str, Count] | None = None
    """The most variable features to use: one number, or one for each assay by name."""
    search: Literal["likelihood", "compound"] = "likelihood"
    """Sizes are chosen by the `likelihood` of held-out patients, or by the paper's `compound`
    score, which looks at outcomes."""
    evaluations: Annotated[int, Field(ge=0)] | None = None
    """Other sizes to try by likelihood. Above 0, `protocol: paper` stops early too."""
    grid_hidden: Annotated[list[Count], Field(min_length=1)] = [500, 1100, 1500]
    """The hidden sizes that `compound` tries."""
    grid_factors: Annotated[list[Count], Field(min_length=1)] = [30, 80, 100]
    """The numbers of factors that `compound` tries."""
    smoothing: Annotated[float, Field(ge=0, lt=1)] | Literal["c_index"] = 0.0
    """How far mutations spread over the protein network, below 1 (the paper uses 0.7). `c_index`
    chooses that by survival."""


class EvaluationSettings(Section):
    """How a result is set against outcomes."""

    permutations: Count | None = None
    """For each log-rank test; a Cox test takes a fifth as many. By default 9,999, or 1,999 under
    `quick`."""
    repeats: Count | None = None
    """Of the five-fold split behind the c-index. By default 3, or 1 under `quick`."""
    refit: bool = False
    """Fit the embedding again without each held-out fold: 10 fits for a label and 15 for an
    endpoint."""
    treatment: str | None = None
    """A clinical column of 2 to 6 arms, to test whether its effect depends on the subtype."""
    each_assay: bool = False
    """Also analyse each assay alone, at one more fit each."""


class MatchSettings(Section):
    """In a study of cell lines: the clinical values that mark lines of the tumours' own tissue."""

    origin: dict[str, str | list[str]] = {}
    """Clinical columns and their values, as in `{tissue: LARGE_INTESTINE}`. Twenty or more lines
    of other tissues then set the threshold."""


class FigureSettings(Section):
    """How the report's figures are drawn. Sizes are in millimetres."""

    genes: list[str] = []
    """The rows of the markers' heatmap and of the oncoprint. By default, the leading genes."""
    tracks: list[str] | None = None
    """Clinical columns to draw over the heatmaps and the oncoprint."""
    horizon: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """Where survival curves end. By default each ends where under five patients are at risk."""
    time_unit: Literal["days", "months", "years"] | None = None
    """The unit of the survival curves. The endpoint needs a `unit` of its own."""
    width: Annotated[float, Field(ge=60, le=500)] | None = None
    """By default 183, the full width of a journal's page."""
    height: Annotated[float, Field(ge=30, le=1000)] | None = None
    """By default, as tall as the content."""
    formats: list[Literal["pdf", "png"]] = []
    """Files to write in `results/figures`, beside the SVG."""


def _in_one_order(methods: list[Method]) -> Method | list[Method]:
    ordered = sorted(set(methods), key=lambda name: (name != "pathme", name != "maui", name))
    return ordered if len(ordered) > 1 else ordered[0]


Methods = Annotated[list[Method], Field(min_length=1), AfterValidator(_in_one_order)]


class Settings(ClusterSettings):
    """How a cohort is embedded and clustered."""

    method: Method | Methods = "auto"
    """`pathme`, `maui`, `pca`, or a list of them. `auto` is the consensus of PathME and maui with
    PCA and a neighbour graph."""
    supervise: str | None = None
    """A label or endpoint that the networks also learn to predict."""
    names: dict[Count, Annotated[str, Field(min_length=1, max_length=60)]] = {}
    """Names for cluster numbers, as in `{1: Immune}`."""
    clusterer: Literal["mixture", "snmf", "kmeans"] | None = None
    """Replaces every method's own clusterer."""
    consensus: bool | None = None
    """Whether PCA and the neighbour graph join the methods. By default they join several, and not
    one."""
    pathme: PathmeSettings = PathmeSettings()
    maui: MauiSettings = MauiSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    match: MatchSettings = MatchSettings()
    figures: FigureSettings = FigureSettings()
    title: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    """The study's name in the report. By default, that of its file or folder."""

    @property
    def methods(self) -> list[str]:
        """The embeddings to fit. `auto` loses PathME once a cohort proves to have no pathways."""
        if self.method == "auto":
            return list(self.preset.methods)
        return [self.method] if isinstance(self.method, str) else list(self.method)

    @property
    def in_consensus(self) -> bool:
        """Whether PCA and the neighbour graph join the methods. By default they join several."""
        return len(self.methods) > 1 if self.consensus is None else self.consensus

    @property
    def reads_outcomes(self) -> bool:
        """Whether the embedding was asked to look at labels or survival."""
        return self.guided_by_outcomes or self.supervise is not None

    @property
    def guided_by_outcomes(self) -> bool:
        """Whether the embedding was asked to choose its settings by labels or survival."""
        guided = self.maui.search == "compound" or self.maui.smoothing == "c_index"
        return "maui" in self.methods and guided

    @property
    def needs_network(self) -> bool:
        """Whether mutations are smoothed over a protein network."""
        return "maui" in self.methods and self.maui.smoothing != 0
