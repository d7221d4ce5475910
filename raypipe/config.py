"""Settings of an analysis: everything in a study file that does not describe its input."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

Protocol = Literal["quick", "default", "paper"]
Count = Annotated[int, Field(ge=1)]
ClusterCount = Annotated[int, Field(ge=2)]
Beta = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Section(BaseModel):
    """A group of settings in which a misspelt key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class ClusterSettings(Section):
    """How samples are clustered, and where. A setting left at `None` follows the protocol."""

    protocol: Protocol = "default"
    k: Literal["auto"] | ClusterCount = "auto"
    k_max: ClusterCount = 9
    beta: Beta | Annotated[list[Beta], Field(min_length=1)] | None = None
    runs: Count | None = None
    permutations: Annotated[int, Field(ge=0)] | None = None
    seed: Annotated[int, Field(ge=0)] = 0
    engine: Literal["ray", "inline"] = "ray"
    workers: Count | None = None
    device: Literal["auto", "cpu", "gpu"] = "auto"
    stack_memory_mb: Count = 256


class PathmeSettings(Section):
    """The pathway autoencoders. A setting left at `None` follows the protocol."""

    evaluations: Annotated[int, Field(ge=0)] | None = None
    folds: Annotated[int, Field(ge=2)] = 5
    max_epochs: Count | None = None
    max_features: Count = 200
    penalty: Literal["group_norm", "printed"] = "group_norm"


class Settings(ClusterSettings):
    """How a cohort is embedded and clustered."""

    method: Literal["pathme", "maui", "pca"] = "pathme"
    clusterer: Literal["snmf", "kmeans"] | None = None
    pathme: PathmeSettings = PathmeSettings()
