"""The anonymous page: no name, no count of one to four, and none that follows by subtraction."""

import html
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import raypipe
from raypipe.data.cohort import Outcomes
from raypipe.evaluation import Subject
from raypipe.evaluation.clinical import clinical
from raypipe.notes import as_json, note
from raypipe.reporting import page, survival
from raypipe.reporting.anonymity import POOLED, anonymised, count, hidden
from raypipe.reporting.blocks import Text
from raypipe.reporting.clinical import characteristics
from raypipe.reporting.source import Source


def text_of(markup):
    return html.unescape(markup.replace("\\u003c", "<"))


def with_small_subtype(source):
    """Move three patients to a subtype 4, whose rows repeat those of subtype 1."""
    clusters = source.samples.assign(cluster=[4, 4, 4, *source.clusters[3:]])
    tables = {
        name: pd.concat([rows, rows[rows["cluster"] == 1].assign(cluster=4)], ignore_index=True)
        for name, rows in source.tables.items()
        if "cluster" in rows and "sample" not in rows
    }
    return replace(source, tables={**source.tables, **tables, "clusters": clusters})


def test_the_page_has_no_name_path_or_patients_row(out, tmp_path):
    raypipe.report(out, out=tmp_path / "page.html", anonymous=True)
    public = text_of((tmp_path / "page.html").read_text())
    full = text_of((out / "results" / "report.html").read_text())
    for private in ("case-P", "case-unassayed", "case-mistyped", "=1+1", "onerror", "clinical.tsv"):
        assert private in full and private not in public
    assert "private-folder" not in public and "/private-folder" not in full
    assert "could not be drawn" not in public
    heatmaps = [re.search('id="figure-heatmap".*?</figure>', p, re.S)[0] for p in (public, full)]
    assert [">stage<" in heatmap for heatmap in heatmaps] == [False, True]
    assert all(f"figure-{name}" in public for name in ("survival_OS", "labels_subtype", "markers"))
    assert not re.search(r'<td class="n">[1-4]( \(\d+%\))?</td>', public.split('id="survival"')[1])


def test_warnings_lose_their_private_fields_and_stored_sentences_are_only_counted(source):
    warnings = [
        note("few_patients_remain", n=3, n_before=63),
        note("new_patients_not_classified", cause="Mrs Smith has no values."),
        "17 and 23 are odd.",
        "So is Mr Jones.",
    ]
    source = replace(source, record={**source.record, "warnings": as_json(warnings)})
    few, cause, sentences = map(str, anonymised(source).warnings)
    assert few.startswith("Only under 5 of the about 65 earlier")
    assert cause.endswith("[withheld]") and sentences.startswith("2 warning(s) are withheld")


def test_a_new_part_and_a_new_table_are_safe_until_someone_says_otherwise(source, monkeypatch):
    def careless(source):
        yield Text([f"Of them, 2 are {source.outcomes.clinical.index[-1]}."])

    monkeypatch.setattr(page, "sections", lambda source: {"New": [careless]})
    assert "Of them" in page.draw(source).html
    assert "Of them" not in page.draw(anonymised(source)).html
    table = pd.DataFrame({"cluster": [1, 2], "carriers": [2, 9], "effect": [0.5, 0.1]})
    found = anonymised(replace(source, tables={**source.tables, "new": table}))
    assert list(found.tables["new"]) == ["cluster", "effect"]


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 12), min_size=1, max_size=7).filter(lambda cells: sum(cells) >= 5))
def test_a_subtraction_gives_only_a_sum_of_cells_that_is_not_small(cells):
    cells = np.array(cells)
    hide = hidden(cells)
    assert not np.isin(cells[~hide], [1, 2, 3, 4]).any()
    assert not hide.any() or (hide.sum() >= 2 and cells[hide].sum() >= 5)
    assert hide.any() == np.isin(cells, [1, 2, 3, 4]).any()


def test_the_cells_shown_are_true_and_leave_no_small_remainder(source):
    public = anonymised(source)
    (table,) = characteristics(public)
    assert len(table.heads) == 4 + len(source.sizes)  # No column of totals.
    cells = public.table("patient_characteristics").query("level != 'median (IQR)' and text != '*'")
    cells = cells.merge(source.table("patient_characteristics").drop(columns="text"))
    assert len(cells) > 5 and (cells["text"].astype(int) == cells["n"]).all()
    assert "*" in set(public.table("patient_characteristics")["text"])
    for (_, cluster), shown in cells.groupby(["variable", "cluster"])["n"]:
        assert not {*shown, source.sizes[cluster] - shown.sum()} & {1, 2, 3, 4}


def test_a_rare_class_is_pooled_and_not_named(source):
    sizes = source.sizes
    rows = [(1, "common", sizes[1] - 7), (1, "Mr Jones", 1), (1, "other", 6), (2, "common", 5)]
    rows += [(3, "common", sizes[3] - 2)]  # Two have no class.
    counts = pd.DataFrame(rows, columns=["cluster", "class", "n"]).assign(label="subtype")
    found = anonymised(replace(source, tables={**source.tables, "label_counts": counts}))
    assert found.table("label_counts")[["cluster", "class", "n"]].to_numpy().tolist() == [
        [1, "common", sizes[1] - 7],
        [1, POOLED, 7],
        [2, "common", 5],
        [2, POOLED, sizes[2] - 5],
        [3, POOLED, sizes[3]],
    ]


def test_a_small_subtype_is_nowhere_and_no_total_tells_its_size(source):
    public = anonymised(with_small_subtype(source))
    report = page.draw(public)
    assert not report.warnings and "among over 62 samples" in report.html
    words = re.sub(r"<(script|style|svg).*?</\1>|<[^>]*>", " ", report.html, flags=re.S)
    assert not re.search(r"ubtype 4|(?<![\d.,])65 (samples|patients)", words)
    assert "ubtype 4" not in report.html and not {"heatmap", "map", "markers"} & set(report.svgs)
    assert {str(count(public, n)) for n in (63, 64, 65)} == {"over 62"}


def test_a_survival_curve_moves_only_after_five_events(source):
    (plot,) = survival.curves(anonymised(source), "OS")
    curves = source.table("survival_curves").groupby("cluster")
    for line, (_, rows) in zip(plot.sheet.axes[0].lines, curves, strict=True):
        so_far = rows.set_index("time")["events"].cumsum()[line.get_xdata()]
        assert (so_far.diff().dropna() >= 5).all()
        assert rows["events"].sum() - so_far.iloc[-1] < 5
    assert "Number at risk" not in plot.sheet.svg()


def test_a_split_with_a_small_part_is_left_out(source):
    nodes = {"1": 30, "1.1": 27, "1.2": 3, "1.1.1": 20, "1.1.2": 7, "2": 35, "2.1": 30, "2.2": 5}
    table = pd.DataFrame(nodes.items(), columns=["subgroup", "n"])
    found = anonymised(replace(source, tables={**source.tables, "subgroups": table}))
    assert found.table("subgroups")["subgroup"].tolist() == ["1", "2", "2.1", "2.2"]


@pytest.mark.parametrize("column", ["nearest_tumour", "score"])
def test_a_name_is_replaced_wherever_a_table_holds_it(source, column):
    table = pd.DataFrame({column: source.samples["sample"]})
    found = anonymised(
        Source(source.store, source.record, {**source.tables, "new": table}, source.summary)
    )
    assert not set(found.tables["new"][column]) & set(table[column])


@pytest.mark.parametrize(
    ("coarse", "shown"),
    [
        (lambda age: np.where(age < 31, "young", "old"), False),
        (lambda age: np.where(age < 33, "young", "old"), False),
        (lambda age: np.where(age % 2, "odd", "even"), True),
    ],
    ids=["nested", "cut elsewhere", "unrelated"],
)
def test_a_variable_that_regroups_another_cannot_give_away_a_hidden_cell(source, coarse, shown):
    age = np.arange(len(source.clusters))
    columns = {"fine": np.array(["a", "b", "c"])[np.digitize(age, [29, 31])], "coarse": coarse(age)}
    outcomes = Outcomes(pd.DataFrame(columns), covariates=list(columns))
    subject = Subject(None, outcomes, None, source.clusters, {})
    tables = {"clusters": source.samples, **clinical(subject, None, 0).tables}
    source = replace(source, tables=tables, artifacts={"outcomes": outcomes.to_parts()})

    variables = set(anonymised(source).table("patient_characteristics")["variable"])

    assert "fine" in variables and ("coarse" in variables) == shown
