"""What each kind of assay is. Other modules ask this table, and name no kind in a condition."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["expression", "methylation", "mirna", "copy_number", "mutations", "protein", "other"]
Naming = Literal["gene", "probe", "mirna", "region", "antibody", "other"]


@dataclass(frozen=True)
class AssayKind:
    """The properties of one kind of assay.

    Attributes
    ----------
    title, higher, lower
        Its name in a sentence, and the words for a feature above and below the other samples.
    measures
        What a value is, which decides the scales that it may come on. An abundance has no unit
        that carries over between platforms.
    naming
        What its features may stand for. The first serves unless the names show otherwise.
    scales
        The scales that a plain formula converts to the one that the analysis uses.
    tissue_rank
        How well it tells one tissue from another, 0 being best.
    activity_rank
        Where more of a gene means a more active gene, its preference, 0 being best.
    transcriptome
        Whether it is gene expression, of which maui's paper keeps more features.
    detection_limit
        Whether faint features go undetected, at a rate that differs from run to run.
    """

    title: str
    measures: Literal["abundance", "methylation", "copy_number", "mutation", "unknown"]
    naming: tuple[Naming, ...]
    tissue_rank: int
    scales: tuple[str, ...] = ("linear", "log")
    activity_rank: int | None = None
    higher: str = "higher"
    lower: str = "lower"
    transcriptome: bool = False
    detection_limit: bool = False

    @property
    def abundance(self) -> bool:
        """Whether a value is the amount of a molecule."""
        return self.measures == "abundance"

    @property
    def binary(self) -> bool:
        """Whether a value is 1 for a mutated gene. A gene that no sample has mutated is absent."""
        return self.measures == "mutation"

    @property
    def segmented(self) -> bool:
        """Whether it is copy number, whose features share their values with their neighbours."""
        return self.measures == "copy_number"

    @property
    def alterations(self) -> bool:
        """Whether it lists changes to the DNA, so that tumours with few of them look alike."""
        return self.binary or self.segmented

    @property
    def targets_genes(self) -> bool:
        """Whether a feature is linked to the genes that it regulates, not one that it measures."""
        return "mirna" in self.naming

    @property
    def expects_genes(self) -> bool:
        """Whether something is wrong if none of its features maps to a gene."""
        return not {"region", "other"} & set(self.naming)


KINDS: dict[str, AssayKind] = {
    "expression": AssayKind(
        "expression", "abundance", ("gene",), tissue_rank=0, activity_rank=0, transcriptome=True
    ),
    "methylation": AssayKind(
        "methylation",
        "methylation",
        ("gene", "probe"),
        tissue_rank=3,
        scales=("beta", "percent", "m"),
        higher="more methylated",
        lower="less methylated",
    ),
    "mirna": AssayKind("miRNA", "abundance", ("mirna",), tissue_rank=2),
    "copy_number": AssayKind(
        "copy number",
        "copy_number",
        ("gene", "region"),
        tissue_rank=5,
        scales=("copies", "none"),
        higher="more copies",
        lower="fewer copies",
    ),
    "mutations": AssayKind(
        "mutations",
        "mutation",
        ("gene",),
        tissue_rank=6,
        higher="mutated more often",
        lower="mutated less often",
    ),
    "protein": AssayKind(
        "protein",
        "abundance",
        ("gene", "antibody"),
        tissue_rank=1,
        activity_rank=1,
        detection_limit=True,
    ),
    "other": AssayKind("other data", "unknown", ("other",), tissue_rank=4),
}
