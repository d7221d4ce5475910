from dataclasses import replace

import pandas as pd
import pytest

import raypipe
from raypipe.data.simulate import simulate
from raypipe.reporting.source import Source

HOSTILE = ["<script>window.hit=1</script>", "=1+1", '"><img src=x onerror=window.hit=1>']
LONG = "REACTOME_" + "A_VERY_LONG_NAME_OF_A_PATHWAY_" * 3


@pytest.fixture(scope="package")
def cohort():
    """Names that a page could run or cut, and names that only the audit knows."""
    drawn = simulate(n_samples=66, n_subtypes=3, n_pathways=10, seed=4)
    samples = {name: f"case-{name}" for name in drawn.clinical.index}
    samples |= dict(zip(samples, HOSTILE, strict=False))
    clinical = drawn.clinical.rename(index=samples)
    clinical["subtype"] = clinical["subtype"].replace({"S1": "$x^$ & <b>bold</b> 免疫"})
    clinical.iloc[5, clinical.columns.get_loc("os_days")] = -1
    clinical = pd.concat([clinical, clinical.tail(1).set_axis(["case-unassayed"])])
    return replace(
        drawn,
        **{kind: table.rename(columns=samples) for kind, table in drawn.assays.items()},
        clinical=clinical.rename_axis("sample"),
        gene_sets={LONG + name: genes for name, genes in drawn.gene_sets.items()},
    )


@pytest.fixture(scope="package")
def study(cohort, tmp_path_factory):
    return cohort.write(tmp_path_factory.mktemp("private-folder"))


@pytest.fixture(scope="package")
def out(cohort, study, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reported")
    settings = {
        "names": {1: "</svg><script>window.hit=1</script>", 2: "Immune, " + "and then some " * 3},
        "samples": {"exclude": [cohort.clinical.index[9], "case-mistyped"]},
        "signatures": {"stromal": next(iter(cohort.gene_sets.values()))},
        "evaluation": {"treatment": "sex", "permutations": 199},
    }
    raypipe.run(study, folder, quiet=True, engine="inline", protocol="quick", k_max=4, **settings)
    return folder


@pytest.fixture(scope="package")
def result(out):
    return raypipe.load(out)


@pytest.fixture(scope="package")
def matrices(result, tmp_path_factory):
    """Two clusterings of a plain matrix: the run's own k, and two clusters of fewer samples."""
    table, folder = result.scores.set_index("sample"), tmp_path_factory.mktemp("matrices")
    quick = {"quiet": True, "engine": "inline", "protocol": "quick", "permutations": 0}
    raypipe.cluster(table, folder / "three", k=3, **quick)
    raypipe.cluster(table[10:], folder / "two", k=2, **quick)
    return folder / "three", folder / "two"


@pytest.fixture
def source(result):
    return Source.of(result.version)
