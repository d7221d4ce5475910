"""A study: its input and its settings, from a file, a cBioPortal or GDC folder, or a mapping."""

import difflib
from collections.abc import Iterable, Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

import pandas as pd
import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    SerializationInfo,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from raypipe.config import Section, Settings
from raypipe.config.kinds import KINDS, Kind
from raypipe.errors import InputError
from raypipe.io import files, gdc
from raypipe.io.cbioportal import describe_folder

Scale = Literal[
    "auto", "counts", "tpm", "linear", "intensity", "log", "zscore", "beta", "percent", "m",
    "copies", "binary", "none",
]  # fmt: skip
Genome = Literal["hg18", "hg19", "hg38"]
REFERENCE_NAMES = (
    "pid", "hallmark", "reactome", "hgnc", "27k", "450k", "epic", "epicv2", "mirtarbase", "string",
)  # fmt: skip
MAX_STUDY_FILE = 2**20
MAX_VALUES = 200_000
MAX_DEPTH = 20
Model = TypeVar("Model", bound=BaseModel)
_GENOME_NAMES = {"ncbi36": "hg18", "grch37": "hg19", "grch38": "hg38"}


def _source(value: Any, info: ValidationInfo) -> files.Source:
    """Resolve a path against the study file's folder, which the context holds."""
    if isinstance(value, pd.DataFrame):
        return value
    if not isinstance(value, str | PathLike) or not fspath(value):
        raise ValueError("should be the path or URI of a file")
    path, context = fspath(value), info.context or {}
    if not path.isprintable() and min(path) < " ":
        raise ValueError(
            "holds a control character; write a path with backslashes in single quotes"
        )
    if path in context.get("typed", ()) and Path(path).is_file():
        return str(Path(path).absolute())
    return files.join(context.get("folder", str(Path.cwd())), path)


def _reference(value: Any, info: ValidationInfo) -> files.Source:
    named = isinstance(value, str) and value.lower() in REFERENCE_NAMES
    return value.lower() if named else _source(value, info)


def _gene_sets(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, Mapping):
        return _reference(value, info)
    return {str(name): [str(gene) for gene in _listed(genes)] for name, genes in value.items()}


def _names_or_file(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, str | PathLike):
        return _source(value, info)
    return [str(name) for name in _listed(value)]


def _listed(value: Any) -> Any:
    single = isinstance(value, str | PathLike | pd.DataFrame | Mapping)
    return [value] if single or not hasattr(value, "__iter__") else list(value)


def _genome(value: Any) -> Any:
    return _GENOME_NAMES.get(str(value).lower(), value)


def _shown(value: Any, info: SerializationInfo) -> Any:
    show = (info.context or {}).get("show", files.describe)
    return show(value) if isinstance(value, str | pd.DataFrame) else value


# A study dumped as JSON names its sources, and so holds neither data nor credentials.
_Shown = PlainSerializer(_shown, when_used="json")
File = Annotated[Any, PlainValidator(_source), _Shown]
Reference = Annotated[Any, PlainValidator(_reference), _Shown]
References = Annotated[list[Reference], BeforeValidator(_listed)]
Text = Annotated[str, BeforeValidator(lambda v: str(v) if isinstance(v, int | float) else v)]
Texts = Annotated[list[Text], BeforeValidator(_listed)]
NamesOrFile = Annotated[Any, PlainValidator(_names_or_file), _Shown]


class AssayInput(Section):
    """One assay's file, and overrides of what would be guessed from it."""

    path: File
    """The assay's file, or its folder if it is a download from the GDC. In Python it may be a data
    frame."""
    kind: Kind
    """What was measured. It may be left out where the assay's name is itself a kind, such as
    `expression`."""
    scale: Scale = "auto"
    """What the values in the file are, which decides their transform. `auto` tells from the values,
    and `none` takes them as given."""
    orientation: Literal["auto", "features_in_rows", "samples_in_rows"] = "auto"
    """Whether the table's rows are features or samples. `auto` tells from the names, and refuses a
    table whose names do not tell."""
    normalize: Literal["auto", "quantile", "none"] = "auto"
    """How samples are made comparable. `auto` chooses by the kind and size of the assay, `quantile`
    gives all samples one distribution, and `none` leaves them alone."""
    genome: Annotated[Genome, BeforeValidator(_genome)] | None = None
    """The genome build of copy-number segments. By default their positions tell."""
    features: NamesOrFile = None
    """The features to keep, as a list of names or a file with one on each line. By default all are
    kept."""
    chip: File = None
    """A CHIP file, or a table with columns of probes and genes, that gives each probe of an
    expression array its gene."""
    sheet: Text | None = None
    """The sheet to read from a workbook. By default it is the one with the assay's name, or the
    only one with a table."""
    object: Text | None = None
    """The object to read from an R workspace or list. By default it is the one with the assay's
    name, or the only table of numbers."""
    measure: Text | None = None
    """Which column to read where each sample has several, such as `iBAQ`. In a long table or a GDC
    file, the column of values."""
    sample_sheet: File = None
    """The sample sheet of a GDC download, if it is not in the download's folder."""
    layer: Text | None = None
    """The layer of an h5ad file, or the assay of a Bioconductor container. By default the main
    matrix is read."""
    modality: Text | None = None
    """The part to read from an h5mu file, or from a long table that holds several assays. By
    default it is the one with the assay's name."""
    sequenced: NamesOrFile = None
    """The samples that were sequenced for mutations, as a list or a file. Those without a mutation
    then count as wild type, not as unmeasured."""
    territory: Annotated[float, Field(gt=0)] | None = None
    """How many megabases were sequenced. With it, the mutation burden is also given per
    megabase."""
    variants: Literal["passed", "all"] = "passed"
    """Which calls in a list of variants count: those that `passed` the caller's filters, or
    `all`."""
    blank_samples: Literal["auto", "wild_type", "not_sequenced"] = "auto"
    """What a sample with no mutation in a mutation matrix is. `auto` takes it as not sequenced only
    where the other tumours have many."""
    unlisted: Literal["auto", "neutral", "missing"] = "auto"
    """What a region that no copy-number segment covers is. `auto` takes it as neutral if the file
    lists only gains and losses, and otherwise as missing."""
    panels: dict[Text, Texts] = Field(default_factory=dict)
    """The genes that each sequencing panel covers, by the panel's name. A gene off a sample's panel
    counts as unmeasured, not as wild type."""
    sample_panels: dict[Text, Text] = Field(default_factory=dict)
    """The name of the panel that each sample was sequenced on, by the sample's name."""


class EndpointInput(Section):
    """The clinical columns of a time-to-event outcome. Of several times, the first known counts."""

    time: Annotated[Texts, Field(min_length=1)]
    """The clinical column with the time to the event or to the last follow-up. If several are
    listed, each patient's first known value counts."""
    event: Text
    """The clinical column that says whether the event happened: 1 or a word such as `Dead` if so,
    and 0 or `Alive` if not."""
    entry: Text | None = None
    """The clinical column with the time at which each patient came under observation, if that was
    later than time zero (left truncation)."""
    unit: Literal["days", "weeks", "months", "years"] | None = None
    """The unit of the times. It labels the figures, and tells whether `1,147` is a thousand days or
    a fraction."""


class SampleChoice(Section):
    """Which samples to analyse."""

    include: Texts | None = None
    """The samples or patients to keep. By default all are kept."""
    exclude: Texts = Field(default_factory=list)
    """The samples or patients to withdraw. Naming one sample withdraws every sample of its
    patient."""
    skip: Texts = Field(default_factory=list)
    """Samples to pass over, such as a failed biopsy. Another sample of the same patient may then
    count."""
    where: dict[Text, Texts] = Field(default_factory=dict)
    """The values to keep, by clinical column, such as `{stage: [II, III]}`. A sample must match in
    every column."""
    patient: Text | None = None
    """The clinical column that names each sample's patient, so that one sample counts for each;
    `none` counts every sample. By default a header such as `PATIENT_ID` tells."""
    normal: Literal["drop", "keep"] = "drop"
    """Whether to keep the samples that a clinical column or their names mark as normal tissue."""
    tumours: Literal["one", "any"] = "one"
    """With `one`, all assays of a patient must be of the same tumour. `any` also joins, say, the
    RNA of a metastasis to the mutations of the primary."""

    @property
    def patient_column(self) -> str | None:
        """The column that `patient` names, if it names one."""
        return None if str(self.patient).lower() in ("none", "false") else self.patient


class AnnotationInput(Section):
    """The user's own reference tables, or the names of published ones."""

    genes: References = Field(default_factory=list)
    """Gene tables or GTF files that give each symbol its IDs and position, or `hgnc` for the
    published one."""
    probes: References = Field(default_factory=list)
    """Tables that give each probe its genes and chromosome, or the name of a methylation array:
    `27k`, `450k`, `epic` or `epicv2`."""
    mirna_targets: References = Field(default_factory=list)
    """Tables of the genes that each miRNA regulates, or `mirtarbase`. They place miRNAs in
    pathways."""
    network: References = Field(default_factory=list)
    """Tables of pairs of interacting genes, or `string`. Only the smoothing of mutations uses
    them."""


class Inputs(Section):
    """What a study reads."""

    assays: Annotated[dict[Text, AssayInput], Field(min_length=1)]
    """The molecular data, as a path or a group of options under each assay's name. This is the only
    setting that a study needs."""
    clinical: Annotated[list[File], BeforeValidator(_listed)] = Field(default_factory=list)
    """One table or several with a row for each sample or patient. Endpoints, covariates, labels and
    batches are its columns."""
    samples: SampleChoice = SampleChoice()
    """Which samples to analyse. By default that is one tumour for each patient, and no normal
    tissue."""
    endpoints: dict[Text, EndpointInput] = Field(default_factory=dict)
    """Time-to-event outcomes by name, such as `OS: {time: OS.time, event: OS}`. The first is the
    primary one."""
    covariates: Texts = Field(default_factory=list)
    """Clinical columns, such as age and stage, that the survival models adjust for."""
    labels: Texts = Field(default_factory=list)
    """Clinical columns of known classes, such as published subtypes, to compare the clusters
    with."""
    batch: Text | None = None
    """The clinical column that names each sample's batch. Every assay but mutations is corrected
    for it."""
    gene_sets: Annotated[Any, PlainValidator(_gene_sets), _Shown] = None
    """The pathways to score: a GMT file, a mapping of names to genes, or `pid`, `hallmark` or
    `reactome`. A method that needs pathways takes `pid` by default."""
    signatures: Annotated[Any, PlainValidator(_gene_sets), _Shown] = None
    """Gene sets of your own to score in each subtype, given as for `gene_sets`. They do not shape
    the subtypes."""
    clusters: File = None
    """A table with each sample's cluster, to evaluate and explain in place of clusters that raypipe
    finds."""
    annotation: AnnotationInput = AnnotationInput()
    """The reference tables that link probes, miRNAs and IDs to genes. A published one is downloaded
    if it is needed and none is given."""
    sex_chromosomes: Literal["exclude", "keep"] = "exclude"
    """Whether features on X and Y may shape the subtypes. By default they do not, so that the
    clusters do not simply follow sex."""
    max_features: Annotated[int, Field(ge=1)] = 25_000
    """An assay with more features is cut to this many of the most variable. Mutations are never
    cut."""

    @property
    def clinical_columns(self) -> list[str]:
        """Every clinical column that a setting names."""
        endpoints = [name for e in self.endpoints.values() for name in (*e.time, e.event, e.entry)]
        choice = [*self.samples.where, self.samples.patient_column]
        return list(filter(None, [*endpoints, *self.covariates, *self.labels, self.batch, *choice]))

    @field_validator("assays", mode="before")
    @classmethod
    def _expand_assays(cls, assays: Any) -> Any:
        """Let a bare path stand for an assay, and its key for its kind."""
        if not isinstance(assays, Mapping):
            return assays
        expanded: dict[Any, Any] = {}
        for name, assay in assays.items():
            if isinstance(assay, AssayInput):
                expanded[name] = assay
                continue
            given = dict(assay) if isinstance(assay, Mapping) else {"path": assay}
            given.setdefault("kind", str(name).lower())
            if given["kind"] == str(name).lower() and given["kind"] not in KINDS:
                raise ValueError(
                    f"{name!r} is not a kind of assay. Use one of {', '.join(KINDS)} as "
                    f"the key, or write `{name}: {{path: FILE, kind: other}}`"
                )
            expanded[name] = given
        return expanded

    @field_validator("clusters", mode="before")
    @classmethod
    def _series_as_table(cls, clusters: Any) -> Any:
        return clusters.to_frame("cluster") if isinstance(clusters, pd.Series) else clusters

    @model_validator(mode="after")
    def _require_clinical(self) -> "Inputs":
        needs = {
            "endpoints": self.endpoints,
            "covariates": self.covariates,
            "labels": self.labels,
            "batch": self.batch,
            "samples.where": self.samples.where,
            "samples.patient": self.samples.patient_column,
        }
        for key, value in needs.items():
            if value and not self.clinical:
                raise ValueError(f"`{key}` names clinical columns, so add `clinical: FILE`")
        return self


def parse_yaml(text: str, name: str) -> Any:
    """Return dictionaries, lists, strings and None. Aliases count towards the limits."""
    count = 0

    def too_large() -> InputError:
        return InputError(
            f"{name}: past the limit of {MAX_VALUES:,} values or {MAX_DEPTH} levels, with aliases "
            "written out. Move long lists to files of their own."
        )

    def build(node: yaml.Node, depth: int) -> Any:
        nonlocal count
        count += 1
        if count > MAX_VALUES or depth > MAX_DEPTH:
            raise too_large()
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [build(item, depth + 1) for item in node.value]
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key, value = key_node.value, build(value_node, depth + 1)
            if not isinstance(key, str) or key in own:
                raise InputError(
                    f"{name}: the key on line {key_node.start_mark.line + 1} is repeated or is "
                    "not a name. Give each key once."
                )
            if key == "<<" and isinstance(value, dict):
                merged |= value
            else:
                own[key] = value
        return merged | own

    try:
        root = yaml.compose(text.replace("\N{NO-BREAK SPACE}", " "), Loader=yaml.SafeLoader)
    except RecursionError:
        raise too_large() from None
    except yaml.MarkedYAMLError as error:
        line = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(
            f"{name}: not valid YAML{line} ({error.problem}). Indent with spaces, not tabs, and "
            "put single quotes around a value that holds a colon, a bracket or a backslash."
        ) from None
    except yaml.YAMLError:
        raise InputError(f"{name}: not valid YAML, as it holds control characters.") from None
    return None if root is None else build(root, 0)


class Study(Settings, Inputs):
    """What to read and how to analyse it."""

    calibration: Annotated[Literal["fit"] | File, Field(union_mode="left_to_right")] = None
    """For `predict` only: a saved calibration.tsv, for single samples of another platform, or `fit`
    to calibrate 20 or more samples even where they look like another tissue."""


def load_study(
    source: str | PathLike[str] | Mapping[str, Any] | Study,
    overrides: Mapping[str, Any] | None = None,
) -> Study:
    """Return the study that `source` describes, with dotted keys replaced by `overrides`.

    Paths in a file are relative to it. A path in `overrides` is looked for in the working
    folder first.
    """
    content, name, folder = study_content(source)
    for key, value in (overrides or {}).items():
        content = _with(content, key.split("."), value)
    typed = [value for value in (overrides or {}).values() if isinstance(value, str)]
    return validate(Study, content, name, context={"folder": folder, "typed": typed})


def study_content(
    source: str | PathLike[str] | Mapping[str, Any] | Study,
) -> tuple[dict[str, Any], str, str]:
    """Return a study as it is written, its name for messages, and the folder of its paths."""
    name, folder = "study", str(Path.cwd())
    if isinstance(source, Study | Mapping):
        content: Any = source
    else:
        uri = fspath(source)
        name = files.redact(uri)
        uri = files.join(folder, uri)
        if not name.lower().endswith((".yaml", ".yml")) and files.is_folder(uri):
            kinds = gdc.kinds_in(uri)
            content = {"assays": dict.fromkeys(kinds, uri)} if kinds else describe_folder(uri)
            folder = uri
        else:
            content = parse_yaml(files.read_text(uri, limit=MAX_STUDY_FILE), name)
            folder = files.parent(uri)
        if not isinstance(content, Mapping):
            raise InputError(
                f"{name}: this is not a study file. Write a YAML file that starts with `assays:` "
                "and, indented below it, a line such as `expression: expression.tsv`."
            )
    return _as_dict(content), name, folder


def parse_overrides(items: Iterable[str]) -> dict[str, Any]:
    """Turn ``KEY=VALUE`` items into a mapping. Values are YAML; `validate` gives them types."""
    overrides = {}
    for item in items:
        key, equals, value = item.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set {files.redact(item)}: write KEY=VALUE, as in --set k=4.")
        overrides[key.strip()] = parse_yaml(value, f"--set {key}")
    return overrides


def validate(
    model_class: type[Model],
    mapping: Mapping[str, Any],
    source: str,
    *,
    context: Mapping[str, Any] | None = None,
) -> Model:
    """Build a model from `mapping`, or raise one `InputError` that lists what is wrong."""
    content = _without_blanks(mapping)
    while True:
        try:
            return model_class.model_validate(content, context=context)
        except ValidationError as error:
            problems = error.errors(include_url=False)
        # A keyword may be typed in any letter case.
        recased = [
            problem
            for problem in problems
            if problem["type"] == "literal_error"
            and isinstance(problem["input"], str)
            and repr(problem["input"].lower()) in problem["ctx"]["expected"]
            and isinstance(_locate(problem, content)[1], str)
        ]
        if not recased:
            raise InputError(f"{source}: {_explain(problems, content, model_class)}")
        content = _with(content, _locate(recased[0], content)[0], recased[0]["input"].lower())


def _as_dict(value: Any) -> dict[str, Any]:
    if isinstance(value, BaseModel):
        return {key: getattr(value, key) for key in value.model_fields_set}
    return dict(value)


def _without_blanks(mapping: Mapping[str, Any], parent: str = "") -> dict[str, Any]:
    """Let a key with no value keep its default, where there is one."""
    return {
        key: _without_blanks(value, key) if isinstance(value, Mapping) else value
        for key, value in mapping.items()
        if value is not None or parent in ("assays", "where")
    }


def _with(content: Mapping[str, Any], keys: list[str], value: Any) -> dict[str, Any]:
    """Return `content` with the value under a path of keys replaced; None removes it."""
    key, *rest = keys
    if key == "where" and rest:  # Column names may hold dots.
        rest = [".".join(rest)]
    if rest:
        inner = content.get(key)
        if not isinstance(inner, Mapping | BaseModel):
            inner = {} if inner is None else {"path": inner}
        value = _with(_as_dict(inner), rest, value)
    return {k: v for k, v in {**content, key: value}.items() if k != key or v is not None}


def _locate(problem: Mapping[str, Any], content: Any) -> tuple[list[str], Any]:
    """Return the keys that lead to a problem, without pydantic's names of types, and its value."""
    keys = []
    for key in problem["loc"]:
        if isinstance(content, Mapping) and key in content:
            keys.append(str(key))
            content = content[key]
    if problem["type"] == "missing":
        keys.append(str(problem["loc"][-1]))
    return keys, content


def _field_names(annotation: Any) -> set[str]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        fields = annotation.model_fields
        return set(fields).union(*(_field_names(field.annotation) for field in fields.values()))
    return set().union(*map(_field_names, get_args(annotation)))


def _explain(problems: list[Any], content: Mapping[str, Any], model_class: type[BaseModel]) -> str:
    reasons: dict[str, list[str]] = {}
    given = {}
    for problem in problems:
        keys, value = _locate(problem, content)
        where = ".".join(keys)
        reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if problem["type"] == "extra_forbidden":
            known = sorted(_field_names(model_class) - {keys[-1]})
            close = difflib.get_close_matches(keys[-1].lower(), known, n=1)
            reason = f"is not a setting; {f'did you mean `{close[0]}`?' if close else 'remove it'}"
        elif problem["type"] == "missing":
            reason = "is required"
        elif problem["type"] in ("model_type", "dict_type", "too_short"):
            reason = "should hold entries of the form `key: value`"
        elif isinstance(value, str | int | float):
            given[where] = f" (it is {files.redact(str(value))[:60]!r})"
        reasons.setdefault(where, []).append(reason.partition(", unable to parse")[0])
    sentences = [
        f"{f'`{where}` ' if where else ''}{', or '.join(dict.fromkeys(why))}{given.get(where, '')}"
        for where, why in list(reasons.items())[:5]
    ]
    return " ".join(text if text.endswith("?") else f"{text}." for text in sentences)
