"""The top of the page says what the tables hold, and no more."""

from dataclasses import replace

import pandas as pd
import pytest

from raypipe.reporting import answer, page, survival
from raypipe.reporting.anonymity import anonymised


def changed(source, *, k="auto", tables=(), **summary):
    record = {**source.record, "settings": {**source.record["settings"], "k": k}}
    tables = {**source.tables, **dict(tables)}
    return replace(source, record=record, tables=tables, summary={**source.summary, **summary})


def cells(table, head):
    return [row[table.heads.index(head)] for row in table.rows]


@pytest.mark.parametrize(
    ("verdict", "k", "expected"),
    [
        ("distinct", "auto", "3 distinct subtypes among 65 samples"),
        ("continuum", "auto", "A continuum of 65 samples, cut into 3 groups"),
        ("continuum", 3, "3 groups among 65 samples, not all of them parted by gaps"),
        ("none", "auto", "No evidence of subtypes among 65 samples"),
        ("none", 3, "No evidence that these 3 groups of 65 samples are subtypes"),
        ("inconclusive", "auto", "Inconclusive: 3 possible subtypes among 65 samples"),
        ("confounded", "auto", "3 groups among 65 samples, confounded by plate and kit"),
    ],
)
def test_each_verdict_has_its_headline(source, verdict, k, expected):
    source = changed(source, verdict=verdict, k=k, supported_k=[], confounded_by=["plate", "kit"])
    assert answer.headline(source) == expected
    assert source.label(3) == ("Subtype 3" if verdict == "distinct" else "Group 3")
    (text,) = answer.certainty(source)
    assert text.lines[0].startswith("The study set k = 3") == (k == 3)


def test_the_study_is_named_but_not_on_an_anonymous_page(source):
    source = replace(source, record={**source.record, "study": "trial 7"})
    assert answer.about(source).startswith("trial 7 · ")
    assert "trial 7" not in answer.about(anonymised(source))


def test_groups_of_chance_are_headed_by_no_markers(source):
    source = changed(source, verdict="none")
    (table,) = answer.marks(source)
    assert table.heads == ["Group", "Samples"]
    assert page.sections(source)[page.MAIN][0].__name__ == "maps"


def test_a_direction_is_worded_for_its_assay(source):
    rows = [("methylation", "cg1", "JUN", 9.0), ("mirna", "miR-21", "", -9.0)]
    rows += [("expression", "MYC", "", -7.0), ("mutations", "TP53", "", 20.0)]
    rows = pd.DataFrame(rows, columns=["assay", "feature", "gene", "t"])
    assert answer.named_markers(source, rows, "t") == [
        "More methylated: JUN",
        "Lower expression: MYC",
    ]
    kinds = {"tumour rna": "expression", "450k": "methylation"}
    renamed = changed(source, assay_kinds=kinds)
    assert renamed.direction("tumour rna", True) == "higher tumour rna"
    assert renamed.direction("450k", False) == "less methylated in 450k"


def test_an_earlier_result_is_headed_only_by_gene_sets_beyond_chance(source):
    rows = [
        ("A", "expression", 1.5, 2.0),
        ("B", "expression", -1.0, 0.5),
        ("C", "methylation", 2, 1),
    ]
    activity = pd.DataFrame(rows, columns=["gene_set", "assay", "difference", "random_high"])
    activity = activity.assign(cluster=1, n_features=20, random_low=-activity["random_high"])
    tables = {"activity": activity, "differential": source.table("differential")[:0]}
    (table,) = answer.marks(changed(source, tables=tables, mutations={}))
    assert cells(table, "What sets it apart") == [("B: lower expression (20\xa0genes)",), (), ()]


def test_the_tree_has_a_row_for_each_split_that_matters(source):
    nodes = [("1", 30, "continuum", 0.2), ("1.1", 20, "distinct", 0.01), ("1.2", 10, None, None)]
    nodes += [("1.1.1", 12, None, None), ("1.1.2", 8, None, None), ("3", 35, "none", 0.9)]
    nodes += [("3.1", 20, "continuum", 0.5), ("3.2", 15, None, None), ("3.1.1", 10, None, None)]
    nodes = pd.DataFrame(nodes, columns=["subgroup", "n", "verdict", "p_value"])
    tests = pd.DataFrame({"endpoint": ["OS"], "split": "1.1", "q_value": 0.004})
    (table,) = answer.tree(changed(source, tables={"subgroups": nodes, "split_survival": tests}))
    assert [[text.replace("\xa0", " ") for text in row[1:]] for row in table.rows] == [
        ["1.1 (n = 20), 1.2 (n = 10)", "regions of a continuum (p = 0.2)", "–"],
        ["1.1.1 (n = 12), 1.1.2 (n = 8)", "distinct (p = 0.01)", "differs (q = 0.004)"],
    ]


def test_each_c_index_says_what_it_measures(source):
    figures = {"clusters": 0.61, "scores": 0.62, "covariates": 0.63, "gain": 0.01}
    found = {f"c_index_{name}": value for name, value in figures.items()}
    found |= {"c_index": 0.64, "c_index_terms": ["age"]}
    endpoints = {"OS": source.summary["endpoints"]["OS"] | found}
    source = changed(source, endpoints=endpoints)
    text = next(survival.findings(source, "OS")).lines[1]
    assert "subtypes alone have a c-index of 0.61" in text and "(age) alone have 0.63" in text
    assert "no regard to clusters, have a cross-validated c-index of 0.62" in text
    assert "c-index" not in next(answer.survival(source)).lines[0]


def test_a_weak_difference_in_a_confounder_is_not_passed_over(source):
    summary = {"confounders": {"tested": ["purity", "sex"]}, "clinical": {"associated": ["purity"]}}
    source = changed(source, **summary)
    (text,) = answer.worries(replace(source, record={**source.record, "warnings": []}))
    assert "They differ in purity, but too weakly" in text.lines[0]
