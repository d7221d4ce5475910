"""What each `protocol` means. A study's own settings take precedence over these."""

from typing import NamedTuple


class Protocol(NamedTuple):
    """How much work a run does, and where it keeps to the papers. The defaults are `default`."""

    methods: tuple[str, ...] = ("pathme", "maui")
    """What `method: auto` fits."""

    pathme_evaluations: int = 24
    pathme_epochs: int = 120
    pathme_round_size: int = 6
    """The proposals that a search evaluates side by side."""
    published_pathme: bool = False
    """A search for every pathway, random starts, and every patient in every epoch."""

    maui_evaluations: int = 4
    published_maui: bool = False
    """The paper's sizes, features and 600 epochs, in place of those that suit the cohort."""

    kmeans_starts: int = 1000
    mixture_starts: int = 200
    nmf_runs: int = 500
    nmf_betas: tuple[float, ...] = ()
    """With none, one β is scaled to the data."""
    nmf_permutations: int = 0
    published_clustering: bool = False
    """The scores are clustered as they are, by the paper's clusterer and its rule for k."""
    resamples: int = 100
    null_draws: int = 199
    reruns: int = 2

    shap_background: int = 16
    shap_patients_per_cluster: int = 40

    svm_folds: tuple[int, int] = (10, 10)
    """Outer and inner."""
    c_index_repeats: int = 3
    survival_permutations: int = 9999

    published_matching: bool = False
    """Cell lines are embedded with the tumours, and judged by their five nearest neighbours."""


PROTOCOLS = {
    "quick": Protocol(
        pathme_evaluations=0,
        pathme_epochs=20,
        maui_evaluations=0,
        kmeans_starts=100,
        mixture_starts=50,
        nmf_runs=50,
        resamples=20,
        null_draws=99,
        reruns=0,
        shap_background=8,
        shap_patients_per_cluster=10,
        svm_folds=(5, 3),
        c_index_repeats=1,
        survival_permutations=1999,
    ),
    "default": Protocol(),
    "paper": Protocol(
        methods=("pathme",),
        pathme_evaluations=50,
        pathme_epochs=500,
        pathme_round_size=5,
        published_pathme=True,
        maui_evaluations=0,
        published_maui=True,
        nmf_betas=(0.001, 0.01, 0.1, 1.0),
        nmf_permutations=40,
        published_clustering=True,
        reruns=0,
        published_matching=True,
    ),
}
