"""A stage's key covers the code and the settings that compute its artifact, and no more."""

import shutil
from pathlib import Path

import pytest

import raypipe
from raypipe.clustering import stage as cluster
from raypipe.config import Settings
from raypipe.embedding import stage as embed
from raypipe.evaluation import stage as evaluate
from raypipe.execution import steps
from raypipe.execution.jobs import choose_engine
from raypipe.prediction import training as classify
from raypipe.storage.location import Location

STAGES = {"embed": embed, "cluster": cluster, "classify": classify, "evaluate": evaluate}


@pytest.mark.parametrize(
    ("file", "addition", "changed"),
    [
        ("embedding/pathme/training.py", '# A comment.\n"""A docstring."""', set()),
        ("reporting/page.py", "FIX = 1", set()),
        ("evaluation/clinical.py", "FIX = 1", {"evaluate"}),
        ("prediction/query.py", "FIX = 1", {"classify"}),
        # Only a task imports it, within a function.
        ("embedding/pathme/training.py", "FIX = 1", {"embed", "evaluate"}),
    ],
)
def test_an_edit_changes_the_keys_of_the_stages_that_run_it(
    tmp_path, monkeypatch, file, addition, changed
):
    package = Path(raypipe.__file__).parent

    def versions(copy, addition):
        shutil.copytree(package, copy, ignore=shutil.ignore_patterns("__pycache__"))
        (copy / file).write_text(f"{(package / file).read_text()}\n{addition}\n")
        monkeypatch.setattr(steps, "_PACKAGE", copy)
        steps._read_source.cache_clear()
        steps._file.cache_clear()
        starts = {name: copy / Path(m.__file__).relative_to(package) for name, m in STAGES.items()}
        return {name: sorted(steps.code_behind(start).values()) for name, start in starts.items()}

    try:
        before, after = versions(tmp_path / "a", ""), versions(tmp_path / "b", addition)
    finally:
        steps._read_source.cache_clear()
        steps._file.cache_clear()

    found = {name for name in STAGES if before[name] != after[name]}
    assert found >= changed if "embed" in changed else found == changed


def test_a_stage_sees_only_the_settings_in_its_key(tmp_path):
    def step(**settings):
        return steps.computation(Location.of(tmp_path), embed.STAGE, {}, Settings(**settings))

    plain = step(method="pathme")
    others = step(method="pathme", k=4, maui={"factors": 3}, workers=2)

    assert others.output.key == plain.output.key != step(method="pathme", seed=1).output.key
    assert others.settings == plain.settings.model_copy(update={"workers": 2})


def test_the_automatic_engine_starts_ray_only_where_it_pays(monkeypatch):
    def engine(seconds, **settings):
        return choose_engine(Settings(**settings), seconds)

    assert [engine(seconds, workers=2) for seconds in (30, 300)] == ["inline", "ray"]
    assert engine(1e6, workers=1) == engine(1e6, engine="inline") == "inline"
    assert engine(1, engine="ray") == "ray"
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    assert engine(1) == "ray"
