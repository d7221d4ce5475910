from pathlib import Path

import numpy as np
import pytest
from scipy.stats import f_oneway

from raypipe.data.simulate import simulate
from raypipe.errors import InputError


def test_only_the_informative_pathways_differ_between_subtypes(simulation):
    level = np.log2(simulation.expression + 1)
    level = (level - level.mean()).T
    subtype = simulation.clinical["subtype"]
    groups = [level[subtype == name] for name in subtype.unique()]
    differs = level.columns[f_oneway(*groups).pvalue < 0.001]

    for name, genes in simulation.gene_sets.items():
        assert (np.isin(genes, differs).mean() > 0.4) == (name in simulation.informative)
    assert len(simulation.informative) == 12
    assert subtype.value_counts().nunique() == 3


def test_writing_repeats_itself_and_overwrites_nothing(simulation, tmp_path):
    study = Path(simulation.write(tmp_path))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    simulate(n_samples=90, n_subtypes=3, n_pathways=20, seed=1).write(tmp_path)
    with pytest.raises(InputError, match="not overwritten"):
        simulate(n_samples=20, n_pathways=3).write(tmp_path)

    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert "SIMULATED" in study.read_text()
