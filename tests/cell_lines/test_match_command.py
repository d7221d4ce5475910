import pytest

import raypipe
from raypipe.data.simulate import simulate
from tests.support.processes import cli


@pytest.mark.parametrize("method", ["pathme", "auto"])
def test_samples_like_the_tumours_fit_and_get_their_subtype(tmp_path, method):
    cohort = simulate(n_samples=130, n_subtypes=3, n_pathways=20, seed=5)
    study, held_out = cohort.write(tmp_path / "study"), list(cohort.clinical.index[:20])
    quick = {"engine": "inline", "protocol": "quick"}
    settings = {"method": method, "k": 3, "samples": {"exclude": held_out}, **quick}
    tumours = raypipe.run(study, tmp_path / "run", quiet=True, **settings).clusters
    lines = {"samples.include": f"[{','.join(held_out)}]", **quick}

    done = cli("match", tmp_path / "run", study, "--out", tmp_path / "lines", **lines)

    assert done.returncode == 0, done.stderr
    matches = raypipe.load(tmp_path / "lines").matches.query("fit")
    truth = cohort.clinical["subtype"]
    numbers = tumours.groupby(truth[tumours["sample"]].to_numpy())["cluster"].median()
    assert len(matches) >= 16
    assert (matches["cluster"] == numbers[truth[matches["sample"]]].to_numpy()).mean() >= 0.9
    with pytest.raises(raypipe.InputError, match="an output of its own"):
        raypipe.match(tmp_path / "run", study, tmp_path / "run", **quick)
