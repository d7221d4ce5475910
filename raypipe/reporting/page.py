"""Draw the sections of a result, and set them as one page."""

import base64
import hashlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib.resources import files
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from threadpoolctl import threadpool_limits

from raypipe.notes import Note, as_json, note
from raypipe.reporting import (
    answer,
    attributions,
    audit,
    cell_lines,
    clinical,
    comparison,
    evidence,
    landscape,
    markers,
    methods,
    prediction,
    survival,
)
from raypipe.reporting.answer import headline
from raypipe.reporting.blocks import PUBLIC_PARTS, Block, Part, Plot, Text
from raypipe.reporting.figures import Sheet, house_style
from raypipe.reporting.source import NoData, Source

REPORT = "report.html"


def opening(source: Source) -> list[Part]:
    """Return the parts that give the answer."""
    if source.record["command"] == "compare":
        return [comparison.runs]
    found: dict[str, list[Part]] = {"match": [cell_lines.answer], "predict": [prediction.answer]}
    first = found.get(source.record["command"], [answer.certainty, comparison.answer, answer.marks])
    return [*first, answer.survival, answer.meaning, answer.worries, answer.withheld]


def sections(source: Source) -> dict[str, list[Part]]:
    """Return the parts that follow the answer, under their headings."""
    if source.record["command"] == "compare":
        return {"Matched clusters": [comparison.flows]}
    endpoints, classes, mutated = (
        source.summary.get(name) or {} for name in ("endpoints", "labels", "mutations")
    )
    of_endpoint = (
        survival.findings,
        survival.curves,
        survival.forest,
        survival.tables,
        survival.proportional_hazards,
        survival.treatment,
        survival.prognostic_scores,
    )
    of_mutations = (markers.oncoprint, markers.enriched, markers.pathways)
    outcomes: dict[str, list[Part]] = {
        "Survival": [partial(part, endpoint=name) for name in endpoints for part in of_endpoint],
        "Mutations": [partial(part, assay=name) for name in mutated for part in of_mutations],
        "Clinical variables": [
            clinical.characteristics,
            clinical.confounders,
            clinical.complete_cases,
        ],
        "Known classes": [partial(clinical.agreement, label=name) for name in classes],
    }
    read: dict[str, list[Part]] = {"Audit": [audit.assays, audit.dropped, audit.notes, audit.files]}
    closing: dict[str, list[Part]] = {
        "Look up a sample": [attributions.look_up],
        "Methods": [methods.paragraph, methods.provenance],
    }
    if source.record["command"] == "match":
        verdicts: list[Part] = [cell_lines.scores, cell_lines.by_origin, cell_lines.neighbour_rule]
        models: list[Part] = [cell_lines.ranking, cell_lines.joint_map, cell_lines.table]
        return {"Verdicts": verdicts, "Models": models, **read, **closing}
    if source.record["command"] == "predict":
        validation: list[Part] = [prediction.validation, prediction.typicality]
        return {"Validation": validation, **outcomes, **read, **closing}
    return {
        "Changes": [comparison.transitions, comparison.subtypes, comparison.patients],
        "Evidence": [evidence.choice_of_k, evidence.consensus, evidence.set_apart],
        "Landscape": [landscape.heatmap, landscape.maps],
        "Markers": [
            markers.activity,
            markers.signatures,
            markers.marker_heatmap,
            markers.marker_table,
            markers.enrichment,
        ],
        "Why this subtype": [
            attributions.scores,
            attributions.by_assay,
            attributions.features,
            attributions.assays,
            attributions.within_scores,
            landscape.correlations,
        ],
        **outcomes,
        "Each assay": [clinical.each_assay, clinical.own_clusters, landscape.assay_maps],
        **read,
        "Training": [evidence.curves],
        "Linear baseline": [evidence.baseline],
        **closing,
    }


class Report(NamedTuple):
    """A page, each of its figures by name as an object and as SVG, and what could not be drawn."""

    html: str
    sheets: dict[str, Sheet]
    svgs: dict[str, str]
    warnings: list[Note]

    def files(self, name: str = REPORT) -> dict[str, bytes]:
        """Return the page and its figures as the files of a result."""
        figures = {f"figures/{title}.svg": svg.encode() for title, svg in self.svgs.items()}
        return {**figures, name: self.html.encode()}


def draw(source: Source) -> Report:
    """Return the report. A part that fails leaves a note and a warning, and costs nothing else."""
    report = Report("", {}, {}, [])
    with house_style(), threadpool_limits(1):  # Threads may change a sum's last digit, and a map.
        drawn = {
            title: _blocks(source, title, parts, report)
            for title, parts in sections(source).items()
        }
        warnings = as_json([*source.warnings, *report.warnings])
        source = replace(source, record={**source.record, "warnings": warnings})
        top = _blocks(source, "Answer", opening(source), report)
    about = f"raypipe {source.record['command']}" + (" · anonymous" if source.anonymous else "")
    html = set_page(headline(source), about, top, drawn, report.svgs)
    return report._replace(html=html, warnings=list(dict.fromkeys(report.warnings)))


def summary_html(source: Source) -> str:
    """Return the answer alone, to stand in a notebook."""
    blocks = _blocks(source, "Answer", opening(source), Report("", {}, {}, []))
    return _templates().get_template("summary.html").render(title=headline(source), blocks=blocks)


def set_page(
    title: str,
    about: str,
    opening: Sequence[Block],
    sections: Mapping[str, Sequence[Block]],
    svgs: Mapping[str, str],
) -> str:
    """Return a page that may load nothing and run no script but its own."""
    script = (files(__package__) / "templates" / "page.js").read_text("utf-8")
    return (
        _templates()
        .get_template("page.html")
        .render(
            title=title,
            about=about,
            opening=opening,
            sections={heading: blocks for heading, blocks in sections.items() if blocks},
            svgs=svgs,
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
    )


def _blocks(source: Source, title: str, parts: Iterable[Part], report: Report) -> list[Block]:
    blocks: list[Block] = []
    for part in parts:
        if source.anonymous and getattr(part, "func", part) not in PUBLIC_PARTS:
            continue
        try:
            for block in part(source):
                blocks.append(_filed(block, report) if isinstance(block, Plot) else block)
        except NoData:
            continue
        except Exception as error:
            if os.environ.get("RAYPIPE_TRACEBACK"):
                raise
            cause = type(error).__name__ + ("" if source.anonymous else f": {str(error)[:300]}")
            report.warnings.append(note("part_not_drawn", term=title, cause=cause))
            blocks.append(Text([source.words(report.warnings[-1])], style="failure"))
    return blocks


def _filed(plot: Plot, report: Report) -> Plot:
    """Add the figure to the report, under a name that is safe and distinct on any file system."""
    name = re.sub(r"[^\w-]+", "_", plot.name, flags=re.ASCII)[:80]
    while name.lower() in map(str.lower, report.svgs):
        name += "_2"
    plot.sheet.set_label(name)
    report.svgs[name], report.sheets[name] = plot.sheet.svg(), plot.sheet
    return replace(plot, name=name)


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["kind"] = lambda block: type(block).__name__
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return templates
