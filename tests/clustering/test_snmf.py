import shutil
import subprocess

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import nnls
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score

from raypipe.clustering.consensus import consensus, split_signs
from raypipe.clustering.snmf import Factorisations, factorise, label_from_subsets
from tests.support.r import snmf_in_r


def blocks(n_features=30, n_samples=45, k=3, seed=0):
    rng = np.random.default_rng(seed)
    same = np.arange(n_features)[:, None] % k == np.arange(n_samples) % k
    return same + 0.5 * rng.random((n_features, n_samples))


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    k=st.integers(2, 6),
    beta=st.sampled_from([0.001, 0.03, 1.0]),
    scale=st.sampled_from([0.05, 1.0, 300.0]),
    seed=st.integers(0, 99),
)
def test_solutions_meet_the_optimality_conditions_of_equation_6(k, beta, scale, seed):
    x = scale * blocks(seed=seed)

    fits = factorise(x, k, beta, range(3))

    assert fits.converged.all()
    for b, h, objective in zip(fits.basis, fits.coefficients, fits.objective, strict=True):
        b, h = b.astype(float), h.astype(float)
        residual = b @ h - x
        for factor, slope in (
            (b, residual @ h.T + x.max() * b),
            (h, b.T @ residual + beta * h.sum(axis=0)),
        ):
            assert factor.min() >= 0
            size = np.abs(x @ h.T).max()
            assert np.abs(np.where(factor > 0, slope, slope.clip(max=0))).max() < 1e-3 * size
        penalties = x.max() * (b**2).sum() + beta * (h.sum(axis=0) ** 2).sum()
        assert objective == pytest.approx(((residual**2).sum() + penalties) / 2, rel=1e-5)


def test_coefficients_are_scipys_non_negative_least_squares():
    x, beta = blocks(), 0.1
    fits = factorise(x, 3, beta, [0])
    design = np.vstack([fits.basis[0], np.full(3, beta**0.5)])

    expected = np.column_stack([nnls(design, np.append(column, 0))[0] for column in x.T])

    np.testing.assert_allclose(fits.coefficients[0], expected, atol=1e-3)


def test_the_objective_is_no_higher_than_rs(tmp_path):
    if not shutil.which("Rscript") or subprocess.call(["Rscript", "-e", "find.package('NMF')"]):
        pytest.skip("R's NMF package is not installed")
    x = blocks() / blocks().max()
    rows = ["\t".join([f"s{i}", *map(str, column)]) for i, column in enumerate(x.T)]
    header = "\t".join(["sample", *(f"f{j}" for j in range(len(x)))])
    (tmp_path / "x.tsv").write_text("\n".join([header, *rows]) + "\n")

    reference = snmf_in_r(str(tmp_path / "x.tsv"), 3, 0.05, runs=2)[:, 1].min()

    assert factorise(x, 3, 0.05, range(5)).objective.min() == pytest.approx(reference, rel=1e-5)


def test_a_run_does_not_depend_on_its_stack_but_for_the_order_of_its_components():
    together, alone = (factorise(blocks(), 4, 0.01, seeds) for seeds in (range(8), [5]))
    own, same = together.coefficients[5], alone.coefficients[0]
    np.testing.assert_allclose(own, same[cdist(own, same).argmin(axis=1)], atol=0.02)


def test_merging_the_runs_that_meet_hardly_changes_their_consensus():
    noise = np.random.default_rng(0).normal(size=(50, 80))

    merged, apart = (
        factorise(split_signs(noise), 6, 0.01, range(60), meet_within=within) for within in (0.1, 0)
    )

    assert 1 < len(set(merged.objective)) < len(set(apart.objective)) / 2
    assert np.isclose(merged.objective, apart.objective, rtol=1e-5).mean() >= 0.9
    cuts = [consensus(fits.labels(unit_basis=True), 6) for fits in (merged, apart)]
    assert cuts[0].cophenetic == pytest.approx(cuts[1].cophenetic, abs=0.01)


def test_a_basis_is_learnt_from_its_subset_alone_and_labels_everyone():
    x, groups = blocks(), np.arange(45) % 3
    subsets = np.array([np.arange(36), np.flatnonzero(groups < 2).repeat(2)[:36]])
    axes = np.linalg.svd(x)[0][:, :8]

    labels = label_from_subsets(x, 0.01, subsets, np.array([[0, 3, 4]] * 2), axes)

    assert adjusted_rand_score(labels[0], groups) == 1
    assert adjusted_rand_score(labels[1], groups) < 0.8


def test_components_that_die_on_the_way_are_revived():
    x = np.kron(np.diag([1, 0.5, 0.3, 0.2, 0.1, 0.1]), np.ones((4, 5)))
    fits = factorise(x, 6, 0.01, range(40))
    assert fits.complete.all()


def test_a_rank_that_the_penalty_cannot_sustain_ends_and_is_reported():
    fits = factorise(blocks(), 8, 20.0, range(5))
    assert not fits.complete.any()
    assert fits.converged.all()
    assert np.isfinite(fits.objective).all()


def test_labels_on_a_unit_basis_ignore_the_scale_of_a_component():
    fits = factorise(blocks(), 3, 0.01, [0])
    scale = np.array([50, 1, 1], np.float32)
    moved = Factorisations(fits.basis / scale, fits.coefficients * scale[:, None], None, None)

    np.testing.assert_array_equal(moved.labels(unit_basis=True), fits.labels(unit_basis=True))
    assert (moved.labels(unit_basis=False) != fits.labels(unit_basis=False)).any()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_a_gpu_gives_the_labels_of_a_cpu():
    cpu, gpu = (factorise(blocks(), 3, 0.01, range(20), device=d) for d in ("cpu", "cuda"))
    np.testing.assert_array_equal(gpu.labels(unit_basis=True), cpu.labels(unit_basis=True))
