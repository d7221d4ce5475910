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
    """How samples are clustered, and where. A setting left at `None` follows the protocol."""

    protocol: Literal["quick", "default", "paper"] = "default"
    k: Literal["auto"] | ClusterCount = "auto"
    k_max: ClusterCount = 9
    beta: Beta | Annotated[list[Beta], Field(min_length=1)] | None = None
    runs: Count | None = None
    permutations: Annotated[int, Field(ge=0)] | None = None
    seed: Annotated[int, Field(ge=0)] = 0
    engine: Literal["auto", "ray", "inline"] = "auto"
    workers: Count | None = None
    device: Literal["auto", "cpu", "gpu"] = "auto"
    stack_memory_mb: Count = 256

    @property
    def preset(self) -> Protocol:
        """What the protocol means."""
        return PROTOCOLS[self.protocol]


class PathmeSettings(Section):
    """The pathway autoencoders. A setting left at `None` follows the protocol."""

    evaluations: Annotated[int, Field(ge=0)] | None = None
    folds: Annotated[int, Field(ge=2)] = 5
    max_epochs: Count | None = None
    max_features: Count = 200
    penalty: Literal["group_norm", "printed"] = "group_norm"


class MauiSettings(Section):
    """The variational autoencoder. A setting left at `None` follows the protocol."""

    hidden: Count | None = None
    factors: Count | None = None
    max_epochs: Count | None = None
    batch_size: Annotated[int, Field(ge=2)] | None = None
    max_features: Count | dict[str, Count] | None = None
    search: Literal["likelihood", "compound"] = "likelihood"
    evaluations: Annotated[int, Field(ge=0)] | None = None
    grid_hidden: Annotated[list[Count], Field(min_length=1)] = [500, 1100, 1500]
    grid_factors: Annotated[list[Count], Field(min_length=1)] = [30, 80, 100]
    smoothing: Annotated[float, Field(ge=0, lt=1)] | Literal["c_index"] = 0.0


class EvaluationSettings(Section):
    """How a result is set against outcomes. A setting left at `None` follows the protocol."""

    permutations: Count | None = None
    repeats: Count | None = None
    refit: bool = False
    treatment: str | None = None
    each_assay: bool = False


class MatchSettings(Section):
    """In a study of cell lines: the clinical values that mark lines of the tumours' own tissue."""

    origin: dict[str, str | list[str]] = {}


class FigureSettings(Section):
    """How the report's figures are drawn. Sizes are in millimetres."""

    genes: list[str] = []
    tracks: list[str] | None = None
    horizon: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    time_unit: Literal["days", "months", "years"] | None = None
    width: Annotated[float, Field(ge=60, le=500)] | None = None
    height: Annotated[float, Field(ge=30, le=1000)] | None = None
    formats: list[Literal["pdf", "png"]] = []


def _in_one_order(methods: list[Method]) -> Method | list[Method]:
    ordered = sorted(set(methods), key=lambda name: (name != "pathme", name != "maui", name))
    return ordered if len(ordered) > 1 else ordered[0]


Methods = Annotated[list[Method], Field(min_length=1), AfterValidator(_in_one_order)]


class Settings(ClusterSettings):
    """How a cohort is embedded and clustered."""

    method: Method | Methods = "auto"
    supervise: str | None = None
    names: dict[Count, Annotated[str, Field(min_length=1, max_length=60)]] = {}
    clusterer: Literal["mixture", "snmf", "kmeans"] | None = None
    consensus: bool | None = None
    pathme: PathmeSettings = PathmeSettings()
    maui: MauiSettings = MauiSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    match: MatchSettings = MatchSettings()
    figures: FigureSettings = FigureSettings()
    title: Annotated[str, Field(min_length=1, max_length=200)] | None = None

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
