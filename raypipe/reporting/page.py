"""Draw the sections of a result, and set them as one page."""

import base64
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.resources import files
from itertools import product
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from threadpoolctl import threadpool_limits

from raypipe.config import FigureSettings
from raypipe.config.study import validate
from raypipe.errors import InputError
from raypipe.notes import Note, as_json, note
from raypipe.reporting import (
    alterations,
    answer,
    audit,
    cell_lines,
    clinical,
    comparison,
    evidence,
    landscape,
    markers,
    methods,
    prediction,
    search,
    survival,
)
from raypipe.reporting.blocks import PUBLIC_PARTS, Block, Blocks, Part, Plot, Text
from raypipe.reporting.figures import MILLIMETRES, Sheet, house_style
from raypipe.reporting.source import NoData, Source, unmet_options

REPORT = "report.html"
SEARCH, MAIN = "Look up", "Main figures"
"""The sections that are not folded."""


def opening(source: Source) -> list[Part]:
    """Return the parts that give the answer."""
    if source.command == "compare":
        return [comparison.runs]
    found: dict[str, list[Part]] = {"match": [cell_lines.answer], "predict": [prediction.answer]}
    own: list[Part] = [answer.certainty, comparison.answer, answer.marks, answer.tree]
    first = found.get(source.command, own)
    return [*first, answer.survival, answer.meaning, answer.worries, answer.withheld]


def sections(source: Source) -> dict[str, list[Part]]:
    """Return the parts that follow the answer, under their headings."""
    if source.command == "compare":
        return {MAIN: [comparison.flows]}

    def each(entry: str, *parts: Callable[[Source, str], Blocks]) -> list[Part]:
        """Return the parts once for each endpoint, label or assay of the summary's entry."""
        return [_About(part, name) for name in source.summary.get(entry) or {} for part in parts]

    curves = each("endpoints", survival.curves)
    of_endpoint = (survival.findings, survival.forest, survival.tables)
    finer = (survival.proportional_hazards, survival.treatment, survival.prognostic_scores)
    of_mutations = (alterations.oncoprint, alterations.enriched, alterations.burden)
    of_segments = (alterations.gains_and_losses, alterations.arms, alterations.genome_altered)
    outcomes: dict[str, list[Part]] = {
        "Survival": curves[1:] + each("endpoints", *of_endpoint, *finer),
        "Mutations": each("mutations", *of_mutations, alterations.pathways),
        "Copy number": each("assays", *of_segments),
        "Clinical variables": [
            clinical.characteristics,
            clinical.confounders,
            clinical.complete_cases,
        ],
        "Known classes": each("labels", clinical.agreement),
    }
    closing: dict[str, list[Part]] = {
        "Audit": [audit.assays, audit.dropped, audit.notes, audit.files, audit.tables],
        "Methods": [methods.paragraph, methods.provenance],
    }
    found: dict[str, list[Part]] = {SEARCH: [search.look_up], MAIN: curves[:1]}
    if source.command == "match":
        verdicts: list[Part] = [cell_lines.by_origin, cell_lines.neighbour_rule]
        models: list[Part] = [cell_lines.ranking, cell_lines.joint_map, cell_lines.table]
        found[MAIN] = [cell_lines.scores]
        return found | {"Verdicts": verdicts, "Models": models} | closing
    if source.command == "predict":
        return found | prediction.SECTIONS | outcomes | closing
    found |= {
        "Changes": [comparison.transitions, comparison.subtypes, comparison.patients],
        "Evidence": evidence.EVIDENCE,
        "Subgroups": [markers.splits, *each("endpoints", survival.splits)],
        "Landscape": [landscape.heatmap, landscape.maps, landscape.variance],
        "Markers": [
            markers.marker_heatmap,
            markers.gsea,
            markers.activity,
            markers.marker_scores,
            markers.signatures,
            markers.marker_table,
            markers.enrichment,
        ],
        **outcomes,
        f"Why this {source.noun}": [
            markers.shap_scores,
            markers.shap_by_assay,
            markers.shap_features,
            markers.shap_assays,
            markers.shap_within_scores,
            landscape.correlations,
        ],
        "Each assay": [clinical.each_assay, clinical.own_clusters, landscape.assay_maps],
        "Training": [evidence.curves],
        "Linear baseline": [evidence.baseline],
        **closing,
    }
    # Any cut through a cohort has markers, so without subtypes the map leads in their place.
    if source.summary["verdict"] == "none":
        found[MAIN].insert(0, found["Landscape"].pop(1))
    else:
        found[MAIN].insert(0, found["Markers" if source.has("markers") else "Landscape"].pop(0))
    return found


@dataclass(frozen=True)
class _About:
    """A part about one endpoint, label or assay."""

    func: Callable[[Source, str], Blocks]
    name: str

    def __call__(self, source: Source) -> Blocks:
        return self.func(source, self.name)


class Report(NamedTuple):
    """A page, each of its figures by name as an object and as SVG, and what could not be drawn."""

    html: str
    drawn: dict[str, Sheet]
    svgs: dict[str, str]
    warnings: list[Note]
    formats: Sequence[str] = ()

    @property
    def sheets(self) -> dict[str, Sheet]:
        """The figures as matplotlib's own, to edit or to save."""
        return {name: sheet.complete() for name, sheet in self.drawn.items()}

    @property
    def without_links(self) -> str:
        """The page for a place where the tables that it names do not lie beside it."""
        return re.sub(r'<a href="(\w+\.tsv)">\1</a>', r"\1", self.html)

    def files(self, name: str = REPORT) -> dict[str, bytes]:
        """Return the page and its figures as the files of a result."""
        figures = {f"figures/{title}.svg": svg.encode() for title, svg in self.svgs.items()}
        for title, format in product(self.drawn, self.formats):
            figures[f"figures/{title}.{format}"] = self.drawn[title].encoded(format)
        return {**figures, name: self.html.encode()}


def draw(source: Source) -> Report:
    """Return the report. A part that fails leaves a note and a warning, and costs nothing else.

    The page is to lie beside the tables, and links to those that it names.
    """
    report = Report("", {}, {}, list(unmet_options(source)), source.options.formats)
    with house_style(), threadpool_limits(1):  # Threads may change a sum's last digit, and a map.
        drawn = {
            title: _blocks(source, title, parts, report)
            for title, parts in sections(source).items()
        }
        warnings = as_json([*source.warnings, *report.warnings])
        source = replace(source, record={**source.record, "warnings": warnings})
        top = _blocks(source, "Answer", opening(source), report)
    script = (files(__package__) / "templates" / "page.js").read_text("utf-8")
    # The page may load nothing, and run no script but its own.
    html = (
        _templates()
        .get_template("page.html")
        .render(
            title=answer.headline(source),
            about=answer.about(source),
            opening=top,
            sections={heading: blocks for heading, blocks in drawn.items() if blocks},
            unfolded=(SEARCH, MAIN),
            svgs=report.svgs,
            linked=partial(_linked, set(source.tables) if not source.anonymous else set()),
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
    )
    return report._replace(html=html, warnings=list(dict.fromkeys(report.warnings)))


def figure(source: Source, name: str, **chosen: Any) -> Sheet:
    """Return one figure, with these options in place of the study's, or raise `InputError`."""
    lists = {key: [chosen[key]] for key in ("genes", "tracks") if isinstance(chosen.get(key), str)}
    given = validate(FigureSettings, chosen | lists, "The figure's options")
    if unmet := list(unmet_options(_with_options(source, given.model_dump()))):
        raise InputError(" ".join(map(str, unmet)))
    source = _with_options(
        source, source.options.model_dump() | given.model_dump(include={*chosen})
    )
    report = Report("", {}, {}, [])
    with house_style(), threadpool_limits(1):
        for title, parts in sections(source).items():
            for part in parts:
                _blocks(source, title, [part], report)
                if name in report.drawn:
                    return report.drawn[name].complete()
    raise InputError(f"This result has no figure {name!r}. It has {list(report.drawn)}.")


def _with_options(source: Source, chosen: Mapping[str, Any]) -> Source:
    settings = {**source.record["settings"], "figures": chosen}
    return replace(source, record={**source.record, "settings": settings})


def summary_html(source: Source) -> str:
    """Return the answer alone, to stand in a notebook."""
    blocks = _blocks(source, "Answer", opening(source), Report("", {}, {}, []))
    template = _templates().get_template("summary.html")
    return template.render(title=answer.headline(source), blocks=blocks, linked=escape)


def _linked(tables: Set[str], text: str) -> Markup:
    """Return the text with a link for each of the result's tables that it names."""
    link = Markup('<a href="{0}">{0}</a>')
    pieces = re.split(r"\b(\w+\.tsv)\b", text)
    named = {f"{name}.tsv" for name in tables}
    return Markup().join(link.format(piece) if piece in named else piece for piece in pieces)


def _blocks(source: Source, title: str, parts: Iterable[Part], report: Report) -> list[Block]:
    blocks: list[Block] = []
    for part in parts:
        if source.anonymous and getattr(part, "func", part) not in PUBLIC_PARTS:
            continue
        try:
            for block in part(source):
                blocks.append(_filed(source, block, report) if isinstance(block, Plot) else block)
        except NoData:
            continue
        except Exception as error:
            if os.environ.get("RAYPIPE_TRACEBACK"):
                raise
            cause = type(error).__name__ + ("" if source.anonymous else f": {str(error)[:300]}")
            report.warnings.append(note("part_not_drawn", term=title, cause=cause))
            blocks.append(Text([source.words(report.warnings[-1])], style="failure"))
    return blocks


def _filed(source: Source, plot: Plot, report: Report) -> Plot:
    """Add the figure to the report, under a name that is safe and distinct on any file system."""
    name = re.sub(r"[^\w-]+", "_", plot.name, flags=re.ASCII)[:80]
    while name.lower() in map(str.lower, report.svgs):
        name += "_2"
    plot.sheet.set_label(name)
    width, height = source.options.width, source.options.height
    if width or height:
        plot.sheet.fit(*(size and size / MILLIMETRES for size in (width, height)))
    report.svgs[name], report.drawn[name] = plot.sheet.svg(), plot.sheet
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
