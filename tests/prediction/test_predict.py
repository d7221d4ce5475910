import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from lifelines.statistics import multivariate_logrank_test

import raypipe
from raypipe.config.study import load_study
from raypipe.data.cohort import Cohort
from raypipe.data.simulate import simulate
from raypipe.errors import InputError
from raypipe.execution.work import Work
from raypipe.pipeline.result import Result, classifier_of
from raypipe.prediction import stage, training
from raypipe.prediction.classifier import About, Classifier
from raypipe.prediction.exported import to_bytes
from raypipe.storage.encoding import decode_values, encode_values
from tests.support.planted import discover, settings_of
from tests.support.transfer import cohort_in, majority, part, predicted

QUICK = {"quiet": True, "engine": "inline", "protocol": "quick", "permutations": 0, "k": 3}
COHORT = simulate(n_samples=220, n_subtypes=3, n_pathways=20, seed=3)
OLD, NEW = part(COHORT, slice(100)), part(COHORT, slice(100, None))
TRUTH = COHORT.clinical["subtype"]
UNLIKE = "unlike the training cohort"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("predict")


@pytest.fixture(scope="module")
def run(folder):
    return raypipe.run(OLD.study(), folder / "run", names={1: "Immune"}, **QUICK)


@pytest.fixture(scope="module")
def validated(run, folder):
    return raypipe.predict(folder / "run", NEW.study(), folder / "new", quiet=True)


def calls_of(run, assays, **study):
    _, found = stage.predict(classifier_of(run), load_study({"assays": assays, **study}))
    return found.findings.tables["clusters"].set_index("sample")


def accuracy(run, calls):
    made = calls["cluster"].dropna()
    return np.mean(majority(run.clusters, TRUTH)[made].to_numpy() == TRUTH[made.index])


def test_training_samples_get_their_own_scores_back(run, folder):
    own = raypipe.predict(folder / "run", {"assays": OLD.assays}, folder / "own", quiet=True)

    pd.testing.assert_frame_equal(own.scores, run.scores, atol=1e-5, rtol=0)
    factors = own.table("scores_maui"), run.table("scores_maui")
    pd.testing.assert_frame_equal(*factors, atol=1e-5, rtol=0)
    assert (own.clusters["cluster"] == run.clusters["cluster"]).sum() >= 95


def test_held_out_patients_are_called_with_probabilities_and_pathways(run, validated):
    calls = validated.clusters.set_index("sample")
    made = calls.dropna(subset="cluster")

    assert len(made) > 0.9 * len(calls)
    assert accuracy(run, calls) > 0.97
    np.testing.assert_allclose(made.filter(like="probability_").sum(axis=1), 1)
    assert made["leading_pathways"].str.split("; ").explode().isin(COHORT.informative).mean() > 0.9
    assert validated.summary["names"] == {"1": "Immune"}


def test_validation_refits_nothing_and_finds_the_planted_survival(validated):
    table, survival = validated.table("validation"), validated.summary["endpoints"]["OS"]
    made = validated.clusters.dropna(subset="cluster").join(NEW.clinical, on="sample")

    test = multivariate_logrank_test(made["os_days"], made["cluster"], made["os_event"])

    assert survival["logrank_statistic"] == pytest.approx(test.test_statistic)
    assert survival["p_value"] < 0.01 and survival["c_index"] > 0.6
    assert (table[["in_group_proportion", "centroid_correlation"]] > 0.85).all(axis=None)
    assert validated.table("replication")["replicated"].all()
    assert validated.summary["labels"]["subtype"]["ari"] > 0.9


def test_a_sample_gets_the_same_answer_alone_and_in_any_batch(run, validated):
    together = validated.clusters.set_index("sample").drop(columns="name")
    one_subtype = NEW.clinical.index[NEW.clinical["subtype"] == "S2"]

    for samples in (one_subtype, one_subtype[:1]):
        assays = {name: frame[samples] for name, frame in NEW.assays.items()}
        assays["mutations"] = assays["mutations"][assays["mutations"].any(axis=1)]
        pd.testing.assert_frame_equal(calls_of(run, assays), together.loc[samples], atol=1e-5)


def test_a_chosen_sample_may_lack_an_assay_that_others_have(run):
    first, assays = NEW.clinical.index[0], NEW.assays | {"mirna": NEW.mirna.iloc[:, 1:]}

    alone = calls_of(run, assays, samples={"include": [first]})

    pd.testing.assert_frame_equal(alone, calls_of(run, assays)[:1], atol=1e-5)


@pytest.mark.parametrize("assays", [["expression"], ["methylation", "mirna", "mutations"], None])
def test_missing_assays_and_genes_are_tolerated_without_forming_a_cluster(run, assays):
    half = {name: frame.sample(frac=0.5, random_state=0) for name, frame in NEW.assays.items()}

    calls = calls_of(run, {name: NEW.assays[name] for name in assays} if assays else half)

    assert calls["cluster"].notna().mean() > 0.85
    assert accuracy(run, calls) > 0.95


def test_what_cannot_be_classified_is_refused_with_its_reason(run):
    rng, counts = np.random.default_rng(0), NEW.expression
    tissue = np.where(rng.random(len(counts)) < 0.3, 2 ** rng.normal(0, 2.5, len(counts)), 1)
    logs = np.log2(counts + 1)

    for expression, reason in [
        (counts.set_axis(rng.permutation(counts.index)), UNLIKE),
        (counts.mul(tissue, axis=0).round(), UNLIKE),
        (logs.sub(logs.mean(axis=1), axis=0).iloc[:, :10], "needs a calibration"),
        (counts[:3], "low coverage"),
    ]:
        calls = calls_of(run, {"expression": expression})
        assert (calls["reason"] == reason).mean() >= 0.95
        assert calls["cluster"].isna().equals(calls["reason"].notna())


def test_weak_subtypes_get_probabilities_that_a_refit_bears_out():
    weak = simulate(n_samples=400, n_subtypes=3, n_pathways=20, separation=4, seed=4).expression
    settings = settings_of(method="pca", permutations=0, k=3)
    old, refit = (
        discover(cohort_in({"expression": frame}), settings) for frame in (weak.iloc[:, :120], weak)
    )
    subtypes = training.run(training.Inputs(*old[:3]), settings, Work())

    classifier = Classifier.of(subtypes, old.embedding, ["pca"], About())
    calls = predicted(classifier, weak.iloc[:, 120:])["clusters"].dropna(subset="closest")

    later = refit.clustering.clusters.set_index("sample")["cluster"]
    expected = majority(old.clustering.clusters, later)[calls["closest"]]
    right = expected.to_numpy() == later[calls.index]
    assert calls["confidence"].mean() == pytest.approx(right.mean(), abs=0.07)
    assert (
        right[calls["reason"] == "low margin"].mean() < right[calls["reason"].isna()].mean() - 0.1
    )


def test_another_platform_is_calibrated_and_the_saved_table_serves_for_one_sample(run, folder):
    bias = np.random.default_rng(0).normal(0, 1.5, (len(NEW.expression), 1))
    array = np.sqrt(20 + np.log2(NEW.expression + 1) + bias)
    study, saved = {"assays": {"expression": array}}, folder / "array/results/calibration.tsv"

    fitted = raypipe.predict(folder / "run", study, folder / "array", quiet=True)

    together = fitted.clusters.set_index("sample").drop(columns="name")
    alone = calls_of(run, {"expression": array.iloc[:, :1]}, calibration=saved)
    assert any("each call depends on the others" in text for text in fitted.summary["warnings"])
    assert together["cluster"].notna().mean() > 0.85 and accuracy(run, together) > 0.95
    pd.testing.assert_frame_equal(alone, together[:1], atol=1e-5)
    foreign = fitted.table("calibration").assign(classifier="another")
    for calibration, message in [("fit", "needs 20 samples"), (foreign, "another")]:
        with pytest.raises(InputError, match=message):
            calls_of(run, {"expression": array.iloc[:, :5]}, calibration=calibration)


def test_the_exported_file_predicts_alike_without_ray_or_torch(run, validated, folder, tmp_path):
    file = raypipe.export(folder / "run", tmp_path / "model [1]")
    study = part(NEW, slice(12)).write(tmp_path / "study")
    script = (
        "import sys, raypipe; raypipe.predict(*sys.argv[1:], engine='ray');"
        "assert not {'ray', 'torch'} & sys.modules.keys()"
    )

    subprocess.run([sys.executable, "-c", script, file, study, tmp_path / "out"], check=True)

    found = raypipe.load(tmp_path / "out").clusters
    pd.testing.assert_frame_equal(found, validated.clusters[:12], atol=1e-5)


def test_the_exported_file_holds_nothing_of_a_patient(run, folder):
    raypipe.export(folder / "run", folder / "model")
    parts = decode_values((folder / "model").read_bytes())
    cohort = Cohort.from_parts(run.version.artifact("cohort").read())
    arrays = {name: value for name, value in parts.items() if isinstance(value, np.ndarray)}

    text = repr([value for name, value in parts.items() if name not in arrays])
    assert not any(sample in text for sample in cohort.samples)
    assert not any(len(cohort.samples) in array.shape for array in arrays.values())
    assert not any("decoder" in name for name in parts)
    classifier = classifier_of(run)
    subtypes, own = classifier.subtypes, classifier.subtypes.statistics.assay == 0
    model = subtypes.statistics.marginal(own)
    standard = model.standardise(
        cohort.assays["expression"].values[:, subtypes.columns["expression"]]
    )
    vectors = np.vstack([model.loadings.T[model.loadings.any(axis=0)], model.centroids])
    assert np.abs(np.corrcoef(standard, vectors)[: len(standard), len(standard) :]).max() < 0.8
    with pytest.raises(InputError, match="has one patient"):
        to_bytes(replace(classifier, subtypes=replace(subtypes, sizes=np.array([60, 39, 1]))))


def test_export_overwrites_nothing(run, folder, any_uri):
    first = raypipe.export(folder / "run", f"{any_uri}/model")

    assert raypipe.export(first, first) == first
    for taken in (any_uri, folder / "run/results/summary.json"):
        with pytest.raises(InputError, match="not overwritten"):
            raypipe.export(first, taken)


def test_a_file_or_folder_that_is_no_classifier_is_refused(run, validated, folder, tmp_path):
    content = to_bytes(classifier_of(run))
    parts = decode_values(content)
    files = {
        "damaged": [
            b"",
            b"sample\tcluster\n",
            content[:-9],
            encode_values(parts | {"subtypes/sizes": 1}),
        ],
        "Upgrade": [encode_values(parts | {"raypipe_classifier": {"format": 99}})],
    }

    for message, contents in files.items():
        for one in contents:
            (tmp_path / "file").write_bytes(one)
            with pytest.raises(InputError, match=message):
                raypipe.predict(tmp_path / "file", NEW.study(), tmp_path / "out")
    with pytest.raises(InputError, match="no classifier"):
        raypipe.predict(folder / "new", NEW.study(), tmp_path / "out")
    with pytest.raises(InputError, match="an output of its own"):
        raypipe.predict(folder / "run", NEW.study(), folder / "run")


def test_a_run_that_stored_no_classifier_gives_the_same_one(run):
    artifacts = {k: v for k, v in run.version.record["artifacts"].items() if k != "classifier"}
    older = replace(run.version, record=run.version.record | {"artifacts": artifacts})

    assert classifier_of(Result(older)).name == classifier_of(run).name
