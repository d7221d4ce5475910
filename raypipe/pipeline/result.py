"""A finished result, as Python and the command line show it."""

import json
import os
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from raypipe.config import Settings
from raypipe.data.cohort import Cohort, Outcomes
from raypipe.errors import InputError
from raypipe.reporting.source import Source
from raypipe.storage.encoding import SUMMARY, decode_frame
from raypipe.storage.output import Output, Version
from raypipe.storage.status import read_status

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from mudata import MuData

    from raypipe.prediction.classifier import Classifier


@dataclass(frozen=True, repr=False)
class Result:
    """One whole version of a run, whatever is written to its output later.

    `run`, `load` and the other commands return it. In a notebook it shows the report's answer.

    Examples
    --------
    >>> result = raypipe.load("out")
    >>> result.summary["n_samples"], len(result.clusters), len(result.scores)
    (40, 40, 40)
    """

    version: Version

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The content of summary.json."""
        return json.loads(self.version.read(SUMMARY))

    @cached_property
    def settings(self) -> Settings:
        """The settings that the result was made with."""
        return Settings.model_validate(self.version.record["settings"])

    @property
    def table_names(self) -> list[str]:
        """The names that `table` takes."""
        files = self.version.record["files"]
        return [file.removesuffix(".parquet") for file in files if file.endswith(".parquet")]

    def table(self, name: str) -> pd.DataFrame:
        """Return one of the result's tables.

        Parameters
        ----------
        name
            One of `table_names`.

        Returns
        -------
        The table, as its Parquet file in ``results/`` has it.

        Examples
        --------
        >>> raypipe.load("out").table("sample_assays").shape
        (40, 5)
        """
        if name not in self.table_names:
            raise InputError(f"This result has no table {name!r}. It has {self.table_names}.")
        return decode_frame(self.version.read(f"{name}.parquet"))

    @property
    def clusters(self) -> pd.DataFrame:
        """Each sample's cluster, from 1, and its confidence."""
        return self.table("clusters")

    @property
    def scores(self) -> pd.DataFrame:
        """Each sample's score on each pathway or factor of the first method."""
        return self.table("scores")

    @property
    def matches(self) -> pd.DataFrame:
        """Each cell line's fit as a model of the tumours, from `raypipe.match`."""
        return self.table("matches")

    def why(self, sample: str, *, by: str = "score") -> pd.DataFrame:
        """Say what puts one patient in their subtype rather than in the next nearest.

        Parameters
        ----------
        sample
            The patient's name.
        by
            What gets the credit: score, feature, gene or assay.

        Returns
        -------
        Every ``contribution`` to the patient's margin, the largest first.

        Examples
        --------
        >>> list(raypipe.load("out").why("P07", by="assay"))
        ['assay', 'contribution']
        """
        from raypipe.explanation import patients as explaining

        return explaining.why(self.version, sample, by=by)

    def explain(self, score: str | None = None, *, by: str = "feature") -> Any:
        """Attribute a score, or the subtype margin, to the input for every patient.

        Parameters
        ----------
        score
            A pathway or factor. Without one, the subtype margin is explained.
        by
            What gets the credit: feature, gene, assay or, for the margin, score.

        Returns
        -------
        A `shap.Explanation` with patients in rows, for the plots of the extra ``shap``.

        Examples
        --------
        >>> raypipe.load("out").explain(by="assay").shape
        (40, 4)
        """
        from raypipe.explanation import patients as explaining

        return explaining.explanation(self.version, score, by=by)

    def to_mudata(self) -> "MuData":
        """Return a run as one MuData object, for muon and scanpy.

        Returns
        -------
        A modality for each assay, with the transformed values of the samples that have it, and in
        ``var["discovery"]`` the features that could inform the subtypes. ``obs`` has the table
        `clusters` and the clinical columns, ``obsm`` the tables of scores, and ``uns["summary"]``
        the text of summary.json.

        Examples
        --------
        >>> data = raypipe.load("out").to_mudata()
        >>> sorted(data.mod), data.obsm["scores"].shape
        (['expression', 'methylation', 'mirna', 'mutations'], (40, 6))
        """
        try:
            import mudata
            from anndata import AnnData
        except ImportError:
            raise InputError(
                "MuData needs the extra `anndata`. In raypipe's folder, run: "
                "pip install '.[anndata]'"
            ) from None
        if "cohort" not in self.version.record["artifacts"]:
            raise InputError("This result holds no assays. Load the output of `raypipe run`.")
        cohort = self.version.artifact("cohort").load(Cohort)
        clinical = self.version.artifact("outcomes").load(Outcomes).clinical
        modalities = {
            name: AnnData(
                assay.values[assay.measured],
                obs=pd.DataFrame(index=clinical.index[assay.measured]),
                var=pd.DataFrame({"discovery": assay.discovery}, assay.features),
            )
            for name, assay in cohort.assays.items()
        }
        with mudata.set_options(pull_on_update=False), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*var_names")  # Several assays measure each gene.
            data = mudata.MuData(modalities)
        table = self.clusters.set_index("sample").join(clinical, rsuffix="_clinical")
        for name in table.select_dtypes(["object", "string"]):
            table[name] = table[name].astype(object).where(table[name].notna()).astype("category")
        data.obs = table.loc[data.obs_names]
        for name in (name for name in self.table_names if name.partition("_")[0] == "scores"):
            data.obsm[name] = self.table(name).set_index("sample").loc[data.obs_names]
        data.uns["summary"] = self.version.read(SUMMARY).decode()
        return data

    @cached_property
    def figures(self) -> "Mapping[str, Figure]":
        """The report's figures by name, drawn afresh as matplotlib figures."""
        from raypipe.reporting.page import draw

        return draw(Source.of(self.version)).sheets

    def figure(self, name: str, **options: object) -> "Figure":
        """Return one of the report's figures, to show, edit or save in any format.

        Parameters
        ----------
        name
            A key of `figures`, which is the name of its file in ``results/figures``.
        options
            Any keys of the study's `figures`, such as `genes`, `tracks`, `horizon` or `width`.

        Returns
        -------
        A matplotlib figure.

        Examples
        --------
        >>> raypipe.load("out").figure("map", width=90).savefig("map.pdf")
        """
        from raypipe.reporting.page import figure

        return figure(Source.of(self.version), name, **options)

    def _repr_html_(self) -> str:
        from raypipe.reporting.page import summary_html

        return summary_html(Source.of(self.version))

    def __repr__(self) -> str:
        return f"<raypipe.Result {self.version.name}: {', '.join(self.table_names)}>"


def classifier_of(result: Result) -> "Classifier":
    """Return the classifier of a run."""
    from raypipe.prediction import training

    name = "survival_by_cluster"
    survival = result.table(name) if name in result.table_names else None
    return training.classifier_of(result.version, result.settings, result.summary, survival)


def load(uri: str | os.PathLike[str], *, version: str | None = None) -> Result:
    """Open a finished result.

    Parameters
    ----------
    uri
        The output of any command.
    version
        One of the versions that `status` lists. By default, the current one.

    Returns
    -------
    The result. Its tables are read when they are asked for.

    Examples
    --------
    >>> raypipe.load("out").summary["k"]
    2
    """
    output = Output(uri)
    found = output.current() if version is None else output.version(version)
    if found is None:
        raise InputError(
            f"{output.root.uri} holds no finished run{f' called {version}' if version else ''}. "
            "Give the folder that was passed as --out; `raypipe status` shows how far it came."
        )
    return Result(found)


def status(uri: str | os.PathLike[str]) -> dict[str, Any]:
    """Tell how far the last command at an output has come.

    Parameters
    ----------
    uri
        The output of any command, finished or not.

    Returns
    -------
    Its ``state``, ``stages`` and ``error``, all ``versions``, and the ``current`` one.

    Examples
    --------
    >>> raypipe.status("out")["state"]
    'finished'
    """
    output = Output(uri)
    if (record := read_status(output.store)) is None:
        raise InputError(f"{output.root.uri} holds no run. Give the folder passed as --out.")
    current = output.current()
    return {
        **record,
        "current": current and current.name,
        "versions": {version.name: version.record["created"] for version in output.versions()},
    }


_STATES = {
    "running": "is running",
    "finished": "finished",
    "failed": "failed",
    "interrupted": "was interrupted; run the same command to resume",
    "lost": "has stopped reporting and was probably killed; run the same command to resume",
}


def describe_result(result: Result) -> str:
    """Return the main findings and every warning."""
    summary = result.summary
    if "matches" in result.table_names:
        lines = [f"{summary['n_fit']} of {summary['n_samples']} samples fit the tumours."]
    elif "n_called" in summary:
        refused = ", ".join(f"{n} {reason}" for reason, n in summary["abstentions"].items() if n)
        called = f"{summary['n_called']} called ({_sizes(summary, summary['subtypes'])})"
        lines = [f"{summary['n_samples']} samples: {called}{f'; {refused}' if refused else ''}."]
    else:
        sizes = _sizes(summary, sorted(result.clusters["cluster"].unique()))
        lines = [
            f"{summary['n_samples']} samples in {summary['k']} clusters of {sizes} "
            f"(k: {summary['k_rule']}).",
            summary.get("verdict_text") or "Whether the clusters are distinct is not tested.",
            *(summary[name]["text"] for name in ("baseline", "refresh") if summary.get(name)),
        ]
    for name, label in summary.get("labels", {}).items():
        lines.append(f"Against {name}: {_figures(label, ari='ARI', ami='AMI', auc='AUC')}")
    for name, endpoint in summary.get("endpoints", {}).items():
        lines.append(f"{name}: {_figures(endpoint, p_value='log-rank p', c_index='c-index')}")
    return "\n".join([*lines, *(f"Warning: {warning}" for warning in summary["warnings"])])


def _sizes(summary: Mapping[str, Any], numbers: Sequence[int]) -> str:
    names = summary.get("names", {})
    return ", ".join(
        f"{size} ({names[str(number)]})" if str(number) in names else str(size)
        for number, size in zip(numbers, summary["cluster_sizes"], strict=True)
    )


def _figures(values: Mapping[str, Any], **titles: str) -> str:
    known = [
        f"{title} {values[key]:.3g}" for key, title in titles.items() if values.get(key) is not None
    ]
    return ", ".join(known) or "could not be tested"


def describe_status(status: Mapping[str, Any]) -> str:
    """Return the state of each stage with its timings, the error if any, and the versions."""
    seconds, age = status["updated"] - status["started"], time.time() - status["updated"]
    lines = [
        f"raypipe {status['command']} {_STATES[status['state']]} "
        f"({seconds:.0f} s, last heard from {age:.0f} s ago)"
    ]
    for name, stage in status["stages"].items():
        took = f"{stage['seconds']:8.1f} s" if "seconds" in stage else ""
        lines.append(f"  {name:<10}{stage['state']:<10}{took}".rstrip())
        lines += [f"    {what}: {n}/{total}" for what, (n, total) in stage.get("work", {}).items()]
    if status["error"]:
        lines += ["Error:", status["error"].rstrip()]
    for name, created in status["versions"].items():
        current = " (current)" if name == status["current"] else ""
        lines.append(f"Version {name} of {created[:19].replace('T', ' ')} UTC{current}")
    return "\n".join(lines)
