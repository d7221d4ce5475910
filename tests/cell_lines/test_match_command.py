import pytest
from typer.testing import CliRunner

import raypipe
from raypipe.cli import app
from raypipe.data.simulate import simulate
from tests.support.processes import command


@pytest.mark.parametrize("method", ["pathme", "auto"])
def test_samples_like_the_tumours_fit_and_get_their_subtype(tmp_path, method):
    cohort = simulate(n_samples=110, n_subtypes=3, n_pathways=12, seed=5)
    study, held_out = cohort.write(tmp_path / "study"), list(cohort.clinical.index[:20])
    quick = {"engine": "inline", "protocol": "quick"}
    settings = {
        "method": method,
        "k": 3,
        "permutations": 0,
        "samples": {"exclude": held_out},
        **quick,
    }
    settings |= dict.fromkeys(("clinical", "endpoints", "covariates", "labels"))
    truth = cohort.clinical["subtype"]
    if method == "pathme":  # One run discovers its subtypes, and the other is given them.
        given = truth.drop(held_out).str[1:].astype(int).rename("cluster")
        settings |= {"clusters": given.rename_axis("sample").reset_index(), "k": "auto"}
    tumours = raypipe.run(study, tmp_path / "run", quiet=True, **settings).clusters
    lines = {"samples.include": f"[{','.join(held_out)}]", **quick}

    words = command("match", tmp_path / "run", study, "--out", tmp_path / "lines", **lines)[1:]

    done = CliRunner().invoke(app, words, catch_exceptions=False)

    assert done.exit_code == 0, done.output
    matches = raypipe.load(tmp_path / "lines").matches.query("fit")
    numbers = tumours.groupby(truth[tumours["sample"]].to_numpy())["cluster"].median()
    assert len(matches) >= 16
    assert (matches["cluster"] == numbers[truth[matches["sample"]]].to_numpy()).mean() >= 0.9
    with pytest.raises(raypipe.InputError, match="an output of its own"):
        raypipe.match(tmp_path / "run", study, tmp_path / "run", **quick)
