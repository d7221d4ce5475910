import ast
import doctest
import importlib.util
import inspect
import io
import pkgutil
import re
import runpy
import shlex
import shutil
import subprocess
from contextlib import chdir, redirect_stdout
from functools import cache
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
import typer
import yaml
from typer.testing import CliRunner

import raypipe
from raypipe import api
from raypipe.cli import app
from raypipe.config.study import load_study
from raypipe.data.simulate import simulate
from raypipe.embedding.stage import METHODS
from raypipe.pipeline import comparison
from raypipe.pipeline import result as results

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
NEED_INPUT = {"architecture.md", "explanation.md", "predict.md", "tutorial.md"}
"""The pages whose Python has a test of its own, which supplies what it reads."""


def blocks(page, language=r"\w+"):
    return re.findall(rf"^```({language})\n(.*?)^```", PAGES[page].read_text(), re.S | re.M)


def having(language):
    return [page for page in PAGES if blocks(page, language)]


def python_of(page):
    return "\n".join(code for _, code in blocks(page, "python"))


def named(page, pattern):
    return set(re.findall(rf"`({pattern})`", PAGES[page].read_text()))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """Run a page's Python once, in an empty folder. Returns that folder and what was printed."""

    @cache
    def run(page):
        folder, printed = tmp_path_factory.mktemp("example"), io.StringIO()
        with chdir(folder), redirect_stdout(printed):
            exec(python_of(page), {})
        return folder, printed.getvalue()

    return run


@pytest.mark.parametrize("page", sorted(set(having("python")) - NEED_INPUT))
def test_a_python_example_runs_as_it_stands(page, example):
    assert example(page)[1]


@pytest.mark.filterwarnings("ignore:FigureCanvasAgg is non-interactive")
def test_the_example_of_explanations_draws_its_plots(undisturbed, monkeypatch):
    monkeypatch.setattr(raypipe, "load", lambda out: undisturbed)
    monkeypatch.setattr(plt, "show", plt.figure)
    sample, pathway = undisturbed.scores["sample"][0], undisturbed.scores.columns[1]
    plt.close("all")

    exec(
        python_of("explanation.md").replace("P017", sample).replace("PID_FGF_PATHWAY", pathway), {}
    )

    drawn = [number for number in plt.get_fignums() if plt.figure(number).axes]
    plt.close("all")
    assert len(drawn) == 3


def test_the_scikit_learn_example_classifies_new_samples():
    cohort = simulate(n_samples=50, n_pathways=6)
    Path(cohort.write(".")).with_name("gene_sets.gmt").rename("pid.gmt")
    names = {"training": cohort.expression.T[:40], "new": cohort.expression.T[40:]}

    exec(python_of("predict.md"), names)

    assert set(names["pipeline"].predict(names["new"])) <= {1, 2, 3, 4}


def test_the_example_embedding_runs_through_every_stage(monkeypatch):
    Path("ica.py").write_text(python_of("architecture.md"))
    monkeypatch.syspath_prepend(".")
    monkeypatch.setitem(METHODS, "ica", importlib.import_module("ica"))
    cohort = simulate(n_samples=60, n_subtypes=3, n_pathways=10)
    study = cohort.study() | {"method": "ica", "protocol": "quick", "k": 3, "engine": "inline"}

    run = raypipe.run(study, "out", quiet=True)
    calls = raypipe.predict(raypipe.export("out", "ica.parquet"), study, "calls", quiet=True)

    assert run.scores.columns[1] == "IC1"
    assert {"subtype_features", "survival_curves"} <= set(run.table_names)
    page = run.version.read("report.html").decode()
    assert "independent components" in page
    assert "could not be drawn" not in page
    assert (calls.clusters["cluster"] == run.clusters["cluster"]).fillna(False).mean() > 0.8
    assert run.why("P07", by="assay")["contribution"].sum() != 0


def test_an_unknown_method_is_refused_with_the_choices():
    with pytest.raises(raypipe.InputError, match="Choose from auto, pathme, maui, pca"):
        raypipe.check({"assays": {"expression": "x.tsv"}}, method="umap")


def test_the_examples_in_the_docstrings_run(example, monkeypatch):
    shutil.copytree(example("running.md")[0] / "out", "out")  # The run of `raypipe.run`'s example.
    options = {"extraglobs": {"raypipe": raypipe}, "optionflags": doctest.ELLIPSIS}
    modules = results, comparison, inspect.getmodule(simulate)

    outcomes = [doctest.testmod(module, **options) for module in modules]
    # Each command ends by drawing a page, of which its example reads nothing but the address.
    monkeypatch.setattr("raypipe.reporting.page.sections", lambda source: {})
    outcomes.append(doctest.testmod(api, **options))

    assert [outcome.failed for outcome in outcomes] == [0, 0, 0, 0]


@pytest.mark.parametrize("name", [name for name in raypipe.__all__ if name.islower()])
def test_every_public_function_says_what_it_takes_and_returns(name):
    function = getattr(raypipe, name)
    lines = inspect.getdoc(function).splitlines()

    assert {"Parameters", "Returns", "Examples", *inspect.signature(function).parameters} <= {
        *lines
    }


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_the_tutorial_runs_and_finds_what_it_says(real_data):
    for language, text in blocks("tutorial.md"):
        if language == "yaml":
            Path(text.split()[1]).write_text(text)
        elif language == "python":
            exec(text, {})
        elif language == "sh":
            local = re.sub("https://.*/multi-omics", (real_data / "coread").as_uri(), text)
            for program, *arguments in map(shlex.split, local.splitlines()):
                if program == "raypipe":
                    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
                else:
                    subprocess.run([program, *arguments], check=True)

    result = raypipe.load("out")
    summary, survival = result.summary, result.summary["endpoints"]["OS"]
    assert (summary["verdict"], summary["supported_k"], summary["warnings"]) == (
        "continuum",
        [2, 3],
        [],
    )
    assert not summary["baseline"]["networks_add"]
    assert 0.85 < result.table("label_counts").groupby("cluster")["n"].max().sum() / 118 < 0.95
    assert "msi" in summary["clinical"]["associated"]
    assert survival["p_value"] > 0.05 and survival["c_index_gain_interval"][0] <= 0
    load = result.table("mutation_load").set_index("cluster")["median"]
    assert sorted(load) == pytest.approx([12, 58], abs=3)
    calls = raypipe.load("calls").clusters["cluster"]
    assert calls.tolist() == [load.idxmax(), load.idxmin(), load.idxmax()]


@pytest.mark.parametrize("page", having("yaml"))
def test_a_study_file_example_is_valid(page):
    for _, text in blocks(page, "yaml"):
        keys = set(yaml.safe_load(text))
        Path("study.yaml").write_text(text + "assays: {expression: x.tsv}" * ("assays" not in keys))

        assert keys <= load_study("study.yaml").model_fields_set


@pytest.mark.parametrize("page", having("sh"))
def test_the_commands_shown_have_these_arguments(page):
    commands = typer.main.get_command(app).commands
    for line in re.findall("^raypipe .*", "".join(text for _, text in blocks(page, "sh")), re.M):
        _, name, *arguments = shlex.split(line, comments=True)

        assert commands[name].make_context(name, arguments).args == []


@pytest.mark.parametrize("page", ["architecture.md", "papers.md"])
def test_the_functions_named_exist(page):
    packages = "|".join(module.name for module in pkgutil.iter_modules(raypipe.__path__))
    names = named(page, rf"(?:{packages})\.\w+\.[\w.]+")

    assert len(names) > 3
    for name in names:
        assert pkgutil.resolve_name(f"raypipe.{name}")


def test_the_page_of_settings_is_what_their_descriptions_give():
    page = runpy.run_path(str(ROOT / "docs" / "make_settings.py"))["page"]()

    assert page == PAGES["settings.md"].read_text(), "run: python docs/make_settings.py"


def test_every_step_of_the_papers_names_a_test_that_exists():
    files = [*ROOT.glob("tests/**/test_*.py"), *ROOT.glob("benchmarks/statistics/test_*.py")]
    trees = [ast.parse(file.read_text()) for file in files]
    tests = {node.name for tree in trees for node in tree.body if isinstance(node, ast.FunctionDef)}
    rows = [line.split("|")[1:-1] for line in PAGES["papers.md"].read_text().splitlines()]
    steps = [row for row in rows if len(row) == 5 and row[0].strip() not in ("Step", "---")]

    assert named("papers.md", r"test_\w+") <= tests
    assert steps and all("`" in function and "`test_" in test for _, function, test, *_ in steps)


@pytest.mark.parametrize("page", PAGES)
def test_links_between_pages_lead_somewhere(page):
    page = PAGES[page]
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / path if path else page).read_text(errors="replace")  # Or an image.
        headings = re.findall(r"^#+ (.*)", text.lower(), re.M)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings)]
