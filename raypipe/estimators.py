"""PathME, maui and consensus sparse NMF as scikit-learn estimators. They need no Ray.

Each runs the stages of `raypipe run` or `raypipe cluster` in this process. Samples are in rows,
clusters are numbered from 1, and −1 marks a sample for which the classifier abstains.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClusterMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from raypipe.clustering import stage as cluster
from raypipe.clustering.partition import Clustering
from raypipe.config import ClusterSettings, Settings
from raypipe.config.study import Study, load_study, validate
from raypipe.embedding import stage as embed
from raypipe.embedding.interface import Embedded, Embedding
from raypipe.errors import InputError
from raypipe.execution.work import InlineEngine, Work, one_thread, torch_device
from raypipe.pipeline import reading
from raypipe.prediction import training
from raypipe.prediction.calls import Calls, call
from raypipe.prediction.classifier import About, Classifier
from raypipe.prediction.query import read_query_samples

Samples: TypeAlias = pd.DataFrame | np.ndarray | Mapping[str, pd.DataFrame]
NO_CALL = -1


class _Estimator(ClusterMixin, TransformerMixin, BaseEstimator):
    """What a fit leaves: `labels_`, the numbers in `classes_`, and `summary_` with the verdict."""

    def _keep(self, clustering: Clustering, names: pd.Index) -> None:
        self.labels_ = _labels(clustering.clusters, names)
        self.classes_, found = np.unique(clustering.labels), clustering.findings
        self.summary_: dict[str, Any] = {
            **found.summary,
            "warnings": list(map(str, found.warnings)),
        }


class ConsensusSNMF(_Estimator):
    """Consensus sparse NMF of any table, as `raypipe cluster` does it.

    Parameters
    ----------
    k
        The number of clusters, or "auto".
    beta, runs, permutations
        The sparsity, the restarts and the null draws. None takes the protocol's.
    protocol, seed
        As in a study file.

    Examples
    --------
    >>> ConsensusSNMF(k=3).get_params()["k"]
    3
    """

    def __init__(
        self,
        k: int | str = "auto",
        *,
        beta: float | list[float] | None = None,
        runs: int | None = None,
        permutations: int | None = None,
        protocol: str = "default",
        seed: int = 0,
    ) -> None:
        self.k, self.beta, self.runs, self.permutations = k, beta, runs, permutations
        self.protocol, self.seed = protocol, seed

    def fit(self, X: pd.DataFrame | np.ndarray, y: Any = None) -> Self:
        """Cluster the rows.

        Parameters
        ----------
        X
            A table without gaps, with samples in rows.
        y
            Ignored.

        Returns
        -------
        The estimator, with `labels_`, `classes_` and the verdict in `summary_`.

        Examples
        --------
        >>> table = np.random.default_rng(0).random((30, 4)) + 4 * np.eye(2, 4).repeat(15, axis=0)
        >>> snmf = ConsensusSNMF(k=2, permutations=0, protocol="quick").fit(table)
        >>> np.bincount(snmf.labels_).tolist()
        [0, 15, 15]
        """
        settings = validate(ClusterSettings, self.get_params(), type(self).__name__)
        values = validate_data(self, X, dtype=np.float64)
        cluster.candidate_ks(len(values), settings, source="X")
        names = _row_names(pd.DataFrame(values, getattr(X, "index", None)).index)
        values = values[names.argsort()]
        table = Embedded([f"x{i}" for i in range(values.shape[1])], values, values)
        inputs = cluster.Inputs(Embedding.of(sorted(names), table))
        with one_thread():
            clustering = cluster.run_on_table(inputs, Settings(**dict(settings)), _work(settings))
        self._keep(clustering, names)
        self.assigner_ = clustering.assigner
        return self

    def transform(self, X: pd.DataFrame | np.ndarray) -> np.ndarray:
        """Compare each row with the clusters.

        Parameters
        ----------
        X
            A table without gaps, with samples in rows.

        Returns
        -------
        Each row's cosine with the centroid of each of `classes_`.

        Examples
        --------
        After the example of `fit`:

        >>> snmf.transform(table[:5]).shape
        (5, 2)
        """
        check_is_fitted(self)
        return self.assigner_.similarities(validate_data(self, X, dtype=np.float64, reset=False))

    def predict(self, X: pd.DataFrame | np.ndarray) -> np.ndarray:
        """Assign each row to the nearest centroid.

        Parameters
        ----------
        X
            A table without gaps, with samples in rows.

        Returns
        -------
        Each row's cluster, from 1.

        Examples
        --------
        After the example of `fit`:

        >>> bool((snmf.predict(table) == snmf.labels_).all())
        True
        """
        nearest = np.asarray(self.transform(X)).argmax(axis=1)
        return self.classes_[nearest]

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Name the columns of `transform`.

        Parameters
        ----------
        input_features
            Ignored.

        Returns
        -------
        A name for each of `classes_`.

        Examples
        --------
        After the example of `fit`:

        >>> snmf.get_feature_names_out().tolist()
        ['cluster_1', 'cluster_2']
        """
        check_is_fitted(self)
        return np.array([f"cluster_{number}" for number in self.classes_], object)


class _Embedding(_Estimator):
    """`X` is one assay of the given `kind`, or a mapping from kinds of assay to data frames.

    Values are raw, as in a study's files. `settings` holds any other keys of a study file.
    """

    _method: ClassVar[str]

    def __init__(
        self,
        k: int | str = "auto",
        *,
        kind: str = "expression",
        gene_sets: Any = None,
        protocol: str = "default",
        seed: int = 0,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.k, self.kind, self.gene_sets = k, kind, gene_sets
        self.protocol, self.seed, self.settings = protocol, seed, settings

    def fit(self, X: Samples, y: Any = None) -> Self:
        """Fit the embedding, cluster it and train the classifier.

        Parameters
        ----------
        X
            Raw values with samples in rows: one assay, or a mapping from kinds to data frames.
        y
            Ignored.

        Returns
        -------
        The estimator, with `labels_`, `classes_` and the verdict in `summary_`.

        Examples
        --------
        >>> from raypipe.data.simulate import simulate
        >>> cohort = simulate(n_samples=40, n_subtypes=2, n_pathways=6)
        >>> X, settings = cohort.expression.T, {"protocol": "quick", "permutations": 0}
        >>> model = PathME(2, gene_sets=cohort.gene_sets, settings=settings).fit(X)
        >>> model.classes_.tolist()
        [1, 2]
        """
        study, names = self._study(X, reset=True)
        read = reading.read(study, reading.hash_study(study))
        settings = reading.settings_of(read.study)
        cohort, work = read.ingested.cohort, _work(settings)
        with one_thread():
            fitted = embed.embed(cohort, settings, work)
            clustering = cluster.run(cluster.Inputs(fitted, cohort), settings, work)
            subtypes = training.run(training.Inputs(cohort, fitted, clustering), settings, Work())
        self._keep(clustering, names)
        self.summary_["warnings"] += map(
            str, read.ingested.audit.warnings + fitted.findings.warnings
        )
        self.classifier_ = Classifier.of(subtypes, fitted, settings.methods, About())
        self.score_names_ = np.array(fitted.scores.columns[1:], object)
        return self

    def transform(self, X: Samples) -> np.ndarray:
        """Embed samples.

        Parameters
        ----------
        X
            Raw values with samples in rows: one assay, or a mapping from kinds to data frames.

        Returns
        -------
        Each sample's score on each pathway or factor.

        Examples
        --------
        After the example of `fit`:

        >>> model.transform(X[:3]).shape
        (3, 6)
        """
        calls, names = self._calls(X)
        return (
            pd.DataFrame(calls.embedded.scores, calls.clusters["sample"]).reindex(names).to_numpy()
        )

    def predict(self, X: Samples) -> np.ndarray:
        """Classify samples, as `raypipe predict` does.

        Parameters
        ----------
        X
            Raw values with samples in rows: one assay, or a mapping from kinds to data frames.

        Returns
        -------
        Each sample's cluster, or −1 where the classifier abstains.

        Examples
        --------
        After the example of `fit`:

        >>> bool((model.predict(X) == model.labels_).mean() > 0.9)
        True
        """
        calls, names = self._calls(X)
        return _labels(calls.clusters, names)

    def predict_proba(self, X: Samples) -> np.ndarray:
        """Give samples the probability of each cluster.

        Parameters
        ----------
        X
            Raw values with samples in rows: one assay, or a mapping from kinds to data frames.

        Returns
        -------
        A column for each of `classes_`, with NaN for a sample that cannot be judged.

        Examples
        --------
        After the example of `fit`:

        >>> model.predict_proba(X[:2]).sum(axis=1).round(6).tolist()
        [1.0, 1.0]
        """
        calls, names = self._calls(X)
        table = calls.clusters.set_index("sample").filter(like="probability_")
        return table.reindex(names).to_numpy()

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Name the columns of `transform`.

        Parameters
        ----------
        input_features
            Ignored.

        Returns
        -------
        The pathways or factors.

        Examples
        --------
        After the example of `fit`:

        >>> list(model.get_feature_names_out()) == list(cohort.gene_sets)
        True
        """
        check_is_fitted(self)
        return self.score_names_

    def _calls(self, X: Samples) -> tuple[Calls, pd.Index]:
        check_is_fitted(self)
        study, names = self._study(X, reset=False)
        query = read_query_samples(study, self.classifier_.subtypes.assays)
        return call(self.classifier_, query.samples, query.assays), names

    def _study(self, X: Samples, *, reset: bool) -> tuple[Study, pd.Index]:
        """Return the study of `X`, and what it calls each row."""
        if isinstance(X, Mapping):
            frames = dict(X)
            if not all(isinstance(f, pd.DataFrame) and f.index.is_unique for f in frames.values()):
                raise InputError("Give each assay as a data frame that names every sample once.")
            rows = pd.concat([frame.iloc[:, :0] for frame in frames.values()], axis=1).index
            names = _row_names(rows)
            frames = {n: f.set_axis(names[rows.get_indexer(f.index)]) for n, f in frames.items()}
        else:
            if not isinstance(X, pd.DataFrame):
                if self._method == "pathme":
                    raise InputError(
                        "PathME needs the genes' names. Give a data frame; in a Pipeline, call "
                        'set_output(transform="pandas").'
                    )
                values = validate_data(self, X, ensure_all_finite="allow-nan", reset=reset)
                X = pd.DataFrame(values).add_prefix("x")
            names = _row_names(X.index)
            frames = {self.kind: X.set_axis(names)}
        assays = {n: {"path": f, "orientation": "samples_in_rows"} for n, f in frames.items()}
        own = self.get_params(deep=False)
        study = {key: own[key] for key in ("k", "gene_sets", "protocol", "seed")}
        return load_study({**study, "assays": assays, "method": self._method}, self.settings), names

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


class PathME(_Embedding):
    """One score for each pathway of `gene_sets`, and the subtypes in those scores.

    Parameters
    ----------
    k
        The number of subtypes, or "auto".
    kind
        The kind of assay, where `X` is a single table.
    gene_sets, protocol, seed
        As in a study file.
    settings
        Any other keys of a study file.

    Examples
    --------
    >>> PathME(k=4, gene_sets="pid.gmt")
    PathME(gene_sets='pid.gmt', k=4)
    """

    _method = "pathme"


class Maui(_Embedding):
    """The latent factors of a variational autoencoder, and the subtypes in them.

    Parameters
    ----------
    k
        The number of subtypes, or "auto".
    kind
        The kind of assay, where `X` is a single table.
    gene_sets, protocol, seed
        As in a study file.
    settings
        Any other keys of a study file.

    Examples
    --------
    >>> Maui(kind="protein", settings={"maui.factors": 20})
    Maui(kind='protein', settings={'maui.factors': 20})
    """

    _method = "maui"


def _work(settings: ClusterSettings) -> Work:
    return Work(InlineEngine(torch_device(settings.device)))


def _row_names(index: pd.Index) -> pd.Index:
    """Return unique names that sort as the index does, so that the rows' order does not matter."""
    ranks = pd.Series(index.to_flat_index().astype(str)).rank(method="first").astype(int)
    return pd.Index("row" + ranks.astype(str).str.zfill(9), name="sample")


def _labels(clusters: pd.DataFrame, names: pd.Index) -> np.ndarray:
    return clusters.set_index("sample")["cluster"].reindex(names).fillna(NO_CALL).to_numpy(int)
