import doctest
import inspect

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_rand_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import raypipe
from raypipe import estimators
from raypipe.data.simulate import simulate
from raypipe.errors import InputError
from raypipe.estimators import ConsensusSNMF, Maui, PathME

COHORT = simulate(n_samples=100, n_subtypes=3, n_pathways=12, seed=2)
X, TRUTH = COHORT.expression.T, COHORT.clinical["subtype"]
QUICK = {"k": 3, "protocol": "quick", "settings": {"permutations": 0}}


def test_pathme_and_snmf_work_in_a_pipeline():
    snmf = ConsensusSNMF(permutations=0, protocol="quick")
    pipeline = make_pipeline(PathME(gene_sets=COHORT.gene_sets, **QUICK), snmf)
    pipeline = clone(pipeline).set_params(consensussnmf__k=3).set_output(transform="pandas")

    pipeline.fit(X[:70])

    assert adjusted_rand_score(TRUTH[70:], pipeline.predict(X[70:])) > 0.85
    assert list(pipeline[0].transform(X[70:])) == list(COHORT.gene_sets)
    assert list(pipeline.transform(X[70:])) == ["cluster_1", "cluster_2", "cluster_3"]


def test_maui_takes_plain_arrays_between_other_steps():
    values = np.log2(X.to_numpy() + 1)
    pipeline = make_pipeline(StandardScaler(), Maui(kind="other", **QUICK), LogisticRegression())

    assert pipeline.fit(values[:70], TRUTH[:70]).score(values[70:], TRUTH[70:]) > 0.9


def test_an_estimator_gives_a_runs_result_in_the_order_of_its_rows(tmp_path):
    assays = {"expression": X[::-1], "methylation": COHORT.methylation.T[10:]}
    given = {"k": 3, "protocol": "quick", "permutations": 0, "method": "maui", "engine": "inline"}
    run = raypipe.run({"assays": assays}, tmp_path, quiet=True, **given)

    maui = Maui(**QUICK).fit(assays)

    np.testing.assert_allclose(maui.transform(assays), run.scores.iloc[::-1, 1:], atol=1e-5)
    np.testing.assert_array_equal(maui.labels_, run.clusters["cluster"][::-1])
    assert (maui.predict(assays) == maui.labels_).mean() > 0.9
    np.testing.assert_allclose(maui.predict_proba(X[:1]), maui.predict_proba(X)[:1], atol=1e-5)
    assert (maui.predict(X.set_axis(X.columns[::-1], axis=1)) == -1).all()


def test_bad_input_is_explained():
    with pytest.raises(InputError, match="genes' names"):
        PathME().fit(X.to_numpy())
    with pytest.raises(InputError, match="`k`"):
        ConsensusSNMF(k=1).fit(X)
    with pytest.raises(InputError, match="every sample once"):
        Maui().fit({"expression": pd.concat([X, X])})
    with pytest.raises(NotFittedError):
        Maui().predict(X)


def test_every_estimator_and_method_has_an_example_that_runs():
    methods = ["fit", "transform", "predict", "predict_proba", "get_feature_names_out"]
    for estimator in (ConsensusSNMF, PathME, Maui):
        assert {"Parameters", "Examples"} <= {*inspect.getdoc(estimator).splitlines()}
        for method in filter(None, (getattr(estimator, name, None) for name in methods)):
            assert {"Parameters", "Returns", "Examples"} <= {*inspect.getdoc(method).splitlines()}

    examples = doctest.DocTestFinder().find(estimators)
    runner, names = doctest.DocTestRunner(), dict(vars(estimators))
    for example in sorted(examples, key=lambda example: not example.name.endswith(".fit")):
        example.globs = names
        runner.run(example, clear_globs=False)

    assert runner.tries > 15 and not runner.failures
