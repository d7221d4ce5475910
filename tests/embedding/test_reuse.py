from dataclasses import replace

import pandas as pd
import pytest

from raypipe.config import Settings
from raypipe.config.study import load_study
from raypipe.data.ingest import read_study
from raypipe.embedding import stage as embed
from raypipe.embedding.interface import Embedding
from raypipe.execution.work import Work
from raypipe.storage.artifacts import Artifact, fingerprint
from raypipe.storage.location import Location

BRIEF = {"pathme": {"evaluations": 3, "max_epochs": 2}, "maui": {"evaluations": 1, "max_epochs": 3}}
SEARCHES = {"searching settings": "pathme", "maui's sizes": "maui"}


@pytest.fixture(scope="module")
def cohort(small_study):
    return read_study(load_study(small_study), needs_pathways=True).cohort


@pytest.fixture(scope="module")
def smaller(cohort):
    """With other pathways, and without one of the assays."""
    assays = {name: one for name, one in cohort.assays.items() if name != "mirna"}
    pathways = {
        name: {assay: at for assay, at in members.items() if assay in assays}
        for name, members in list(cohort.pathways.items())[3:]
    }
    return replace(cohort, assays=assays, pathways=pathways)


@pytest.fixture(scope="module")
def earlier(smaller, tmp_path_factory):
    stored = Artifact(Location.of(tmp_path_factory.mktemp("earlier")), "embedding", "key")
    first = embedded(smaller)[0]
    stored.write(first.to_parts(), {"settings": first.settings})
    return stored.load(Embedding)


def embedded(cohort, earlier=None, **changes):
    """Return the embedding as a refresh would hand it on, and the methods that searched."""
    settings, names = Settings(**BRIEF | changes), set()
    work = Work(progress=lambda name, *_: names.add(name))
    fitted = embed.run(embed.Inputs(cohort, earlier=earlier), settings, work)
    searched = {method for name, method in SEARCHES.items() if name in names}
    return replace(fitted, settings=settings.model_dump(mode="json")), searched


def test_the_same_cohort_gets_the_same_model_without_a_search(smaller, earlier):
    again, searched = embedded(smaller, earlier)

    assert not searched
    assert fingerprint(again.model) == fingerprint(earlier.model)


def test_winners_pass_through_a_chain_of_refreshes_to_new_pathways_and_assays(cohort, earlier):
    first, searched_first = embedded(cohort, earlier)
    second, searched_second = embedded(cohort, first, method="pathme")
    third, searched_third = embedded(cohort, second)

    assert (searched_first, searched_second, searched_third) == (set(), set(), {"maui"})
    assert first.model["maui/recipe"] == earlier.model["maui/recipe"]
    before, after = (
        one.findings.tables["pathways"].set_index("pathway") for one in (earlier, third)
    )
    columns = ["learning_rate", "batch_size", "width_expression", "epochs"]
    pd.testing.assert_frame_equal(after.loc[before.index, columns], before[columns])
    assert list(after.index) == list(cohort.pathways)
    assert set(after["learning_rate"]) == set(before["learning_rate"])


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"pathme": BRIEF["pathme"] | {"folds": 2}}, {"pathme"}),
        ({"protocol": "quick"}, {"pathme", "maui"}),
    ],
)
def test_changed_settings_are_searched_again(smaller, earlier, changes, expected):
    assert embedded(smaller, earlier, **changes)[1] == expected
