from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from raypipe.embedding.pathme import training as autoencoder_training
from raypipe.embedding.pathme.model import Gradient
from raypipe.embedding.pathme.stacks import (
    OPTIMISERS,
    Hyperparameters,
    Job,
    Race,
    Training,
    job_bytes,
    plan_stacks,
)
from raypipe.embedding.pathme.training import (
    StackedOptimiser,
    encoders_of,
    gather,
    loss_of,
    schedule,
    start,
    train,
)
from raypipe.embedding.targets import SUPERVISION
from tests.support.outcomes import plain_outcome_loss, random_target
from tests.support.plain_autoencoder import PlainAutoencoder, plain_optimiser

TRAINING = Training(assay_weights=(1.0, 0.3, 2.0), seed=1)


def assays(n=60, gaps=0.0, seed=0):
    """Two assays that follow one factor, and one of pure noise."""
    rng = np.random.default_rng(seed)
    factor = rng.normal(size=(n, 1))
    values = [s * factor * rng.normal(size=20) + rng.normal(size=(n, 20)) for s in (1.5, 1, 0)]
    return [np.where(rng.random(x.shape) < gaps, np.nan, x).astype(np.float32) for x in values]


def job(widths=(12, 8, 6), units=(4, 3, 2), epochs=5, seed=0, n=60, **settings):
    usual = Hyperparameters(units, 16, "adam", 0.01, keep=0.8, penalty=1e-3, lasso_share=0.4)
    features = tuple(np.arange(width) for width in widths)
    rows = np.split(np.arange(n), [n * 4 // 5])
    return Job(features, *rows, replace(usual, **settings), epochs, seed)


UNEQUAL = [
    job(),
    job((20, 0, 3), (10, 0, 1), seed=1, penalty=0.05, lasso_share=0.9, optimiser="nadam"),
    job((1, 15, 0), (1, 7, 0), seed=2, lasso_share=0.0, optimiser="momentum"),
]


def plain_copy(stack, position, one):
    model = PlainAutoencoder(one)
    model.load_state_dict(model.counterparts(stack, position), strict=False)
    return model


def by_assay(features, layout, position):
    """One model's part of an array of all features, as a plain module takes it."""
    blocks = features.split(layout.shapes[..., 0].ravel().tolist())
    return [block.T for block in blocks[3 * position : 3 * position + 3] if len(block)]


@pytest.mark.parametrize("outcome", [None, "classes", "follow-up"])
@pytest.mark.parametrize(
    ("gaps", "squared", "size"),
    [(0.0, False, 48), (0.2, False, 48), (0.2, True, 48), (0, False, 6)],
)
def test_outputs_and_gradients_equal_those_of_a_plain_module(gaps, squared, size, outcome):
    torch.manual_seed(0)
    training = replace(TRAINING, target=outcome and random_target(outcome, 60))
    known = outcome and training.target.rows(UNEQUAL[0].train[:size])
    layout, table, _ = gather(assays(gaps=gaps), UNEQUAL, training)
    loss = loss_of(UNEQUAL, layout, table, training)
    stack = start(UNEQUAL, layout, table, loss, training)
    stack.parameters *= (0.2 * torch.randn_like(stack.parameters)).exp()
    models = [plain_copy(stack, i, one) for i, one in enumerate(UNEQUAL)]
    batch, noise = table[:, :size].contiguous(), torch.rand(20, 3, size)
    values = layout.values(batch)

    gradient = Gradient(stack, loss, size, squared_groups=squared)
    gradient.compute(batch, noise.view(-1, size), known)
    _, score, mirror = stack.forward(batch)
    residuals = stack.residuals(stack.with_ones(mirror.output), values, batch)

    for i, (model, one) in enumerate(zip(models, UNEQUAL, strict=True)):
        whole, target = (by_assay(t, layout, i) for t in (layout.values(table), values))
        raw = [assays(gaps=gaps)[j][:size, one.features[j]] for j in model.assays]
        mask = [torch.tensor(~np.isnan(block)) for block in raw]
        x = [
            t * (1 - one.settings.keep < noise[: t.shape[1], j].T) / one.settings.keep
            for j, t in zip(model.assays, target, strict=True)
        ]
        weights = [TRAINING.assay_weights[j] for j in model.assays]
        code, outputs = model(x)
        terms = list(zip(weights, outputs, target, mask, strict=True))
        error = sum(w * ((y - t) * m).square().sum() for w, y, t, m in terms) / size
        variance = sum(w * t.square().mean(0).sum() for w, t in zip(weights, whole, strict=True))
        total = error / variance / 2 + model.penalty(one, squared=squared)
        head = {n: stack[n][i::3].clone().requires_grad_() for n in ("head", "intercept") if known}
        if known:
            logits = code * head["head"] + head["intercept"]
            total = total + SUPERVISION * plain_outcome_loss(logits, known)
        total.backward()
        found = model.counterparts(gradient.out, i) | {n: gradient.out[n][i::3] for n in head}
        for name, parameter in [*model.named_parameters(), *head.items()]:
            torch.testing.assert_close(found[name], parameter.grad, atol=3e-6, rtol=1e-3)

        # Evaluation also proves that both moved their running statistics alike.
        plain_score, outputs = model.eval()(target)
        torch.testing.assert_close(score.output[[i]].T, plain_score, atol=1e-5, rtol=0)
        ours = by_assay(residuals, layout, i)
        for residual, y, t, m in zip(ours, outputs, target, mask, strict=True):
            torch.testing.assert_close(residual, (y - t) * m, atol=1e-5, rtol=0)


def test_a_mixed_stack_of_optimisers_follows_torchs_own():
    torch.manual_seed(0)
    rates, stacked, gradient = [0.02, 0.003, 0.05, 0.01], torch.randn(4, 30), torch.empty(4, 30)
    plain = [row.clone().requires_grad_() for row in stacked]
    theirs = [plain_optimiser([p], *how) for p, *how in zip(plain, OPTIMISERS, rates, strict=True)]
    ours = StackedOptimiser(np.arange(4).repeat(30), OPTIMISERS, rates, gradient.view(-1))

    for _, coefficients in zip(range(300), schedule("cpu"), strict=False):
        gradient.copy_(draws := torch.randn(4, 30) + 0.1)
        ours.step(stacked.view(-1), coefficients)
        for parameter, row, optimiser in zip(plain, draws, theirs, strict=True):
            parameter.grad = row
            optimiser.step()

    torch.testing.assert_close(stacked, torch.stack(plain).detach(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("principal_start", [False, True])
def test_a_model_does_not_depend_on_its_stack(principal_start):
    training = replace(TRAINING, principal_start=principal_start)
    jobs = [replace(one, max_epochs=n) for one, n in zip(UNEQUAL, (8, 3, 6), strict=True)]

    together = train(assays(gaps=0.1), jobs, training)

    for i, one in enumerate(jobs):
        trained = train(assays(gaps=0.1), [one], training)
        alone, model = trained.curves[0], PlainAutoencoder(one)
        weights = model.counterparts(together.stack, i), model.counterparts(trained.stack, 0)
        torch.testing.assert_close(*weights, atol=2e-3, rtol=0)
        np.testing.assert_allclose(together.curves[i, : len(alone)], alone, atol=2e-4)
        assert np.isnan(together.curves[i, len(alone) :]).all()


def test_training_stops_after_its_patience_and_keeps_the_best_epoch():
    one = job(epochs=300, learning_rate=0.05)
    trained = train(assays(), [one], replace(TRAINING, patience=7))

    curve = trained.curves[0][~np.isnan(trained.curves[0])]
    assert len(curve) - 1 == curve.argmin() + 8 < 300
    layout, _, held_out = gather(assays(), [one], TRAINING)
    weights = torch.tensor(TRAINING.assay_weights)
    blocks = by_assay(layout.values(held_out), layout, 0)
    total = sum(w * x.square().sum() for w, x in zip(weights, blocks, strict=True))
    kept = (trained.stack.squared_errors(held_out)[0] * weights).sum() / total
    assert kept.item() == pytest.approx(curve.min(), abs=1e-5)
    assert trained.errors[0] == pytest.approx(curve.min())


@pytest.mark.parametrize(("batch_size", "patience"), [(4, 5), (8, 6), (16, 12), (32, 20)])
def test_patience_in_steps_is_fewer_epochs_of_smaller_batches(batch_size, patience):
    one = job(epochs=99, batch_size=batch_size)

    trained = train(assays(), [one], replace(TRAINING, min_gain=9, patience_steps=36))

    assert np.isfinite(trained.curves[0, 1:]).sum() == patience + 1


def test_held_out_samples_are_scaled_by_the_training_samples():
    values, one = assays(), job()
    values[0][one.monitor] += 5
    block = values[0][:, one.features[0]]
    other = replace(one, train=one.train + 12, monitor=one.monitor - 48)

    layout, _, held_out = gather(values, [other, one], TRAINING)

    expected = (block[one.monitor] - block[one.train].mean(0)) / block[one.train].std(0)
    np.testing.assert_allclose(by_assay(layout.values(held_out), layout, 1)[0], expected, atol=1e-5)


def test_the_principal_start_is_the_first_principal_component():
    values, one = assays(), job(epochs=0)
    training = replace(TRAINING, principal_start=True)
    blocks = [x[one.train][:, f] for x, f in zip(values, one.features, strict=True)]
    scaled = [(x - x.mean(0)) / x.std(0) for x in blocks]
    weighted = np.hstack([x * w**0.5 for x, w in zip(scaled, training.assay_weights, strict=True)])
    component = np.linalg.svd(weighted, full_matrices=False)[0][:, 0]

    (encoder,) = encoders_of(train(values, [one], training).stack, [one])

    assert abs(np.corrcoef(encoder.deviations(scaled), component)[0, 1]) > 0.99


def test_the_exported_encoder_gives_the_networks_score():
    values = assays()
    trained = train(values, UNEQUAL, TRAINING)
    rows = UNEQUAL[0].train
    scaled = [(x[rows] - x[rows].mean(0)) / x[rows].std(0) for x in values]
    expected = trained.stack.forward(gather(values, UNEQUAL, TRAINING)[1])[1].output

    for encoder, scores in zip(encoders_of(trained.stack, UNEQUAL), expected.numpy(), strict=True):
        encoder = encoder.calibrated(scaled)
        found = np.tanh(encoder.centre + encoder.deviations(scaled))
        np.testing.assert_allclose(found * np.sign(found @ scores), scores, atol=1e-4)


def test_the_group_norm_switches_a_noise_assay_off_and_the_printed_penalty_does_not():
    how = {"n": 200, "epochs": 40, "lasso_share": 0, "learning_rate": 3e-3, "keep": 1}
    jobs = [job(seed=seed, penalty=penalty, **how) for penalty in (1e-9, 0.1) for seed in range(4)]

    def noise_to_signal(squared):
        training = Training((1, 1, 1), seed=1, squared_groups=squared)
        stack = train(assays(n=200), jobs, training).stack
        norms = np.sqrt(np.bincount(stack.layout.weight_blocks, stack["encode"].square()))
        return (norms[2::3] / norms[::3]).reshape(2, 4).mean(1)

    weak, strong = noise_to_signal(squared=False)
    assert strong < 0.1 < 0.3 < weak
    assert noise_to_signal(squared=True)[1] > 0.3


def test_a_diverging_model_keeps_its_best_weights_and_harms_no_other():
    wild = job(optimiser="momentum", learning_rate=1e12, seed=5)

    trained = train(assays(), [wild, job()], TRAINING)

    assert not np.isfinite(trained.curves[0, -1])
    assert torch.isfinite(trained.stack.parameters).all()
    np.testing.assert_allclose(
        trained.curves[1], train(assays(), [job()], TRAINING).curves[0], 1e-3
    )


@pytest.mark.parametrize(("device", "allowance"), [("cpu", 1), ("cuda", 8)])
@pytest.mark.parametrize("memory", [1 << 22, 1 << 28])
def test_stacks_hold_every_job_once_within_the_memory_setting(memory, device, allowance):
    rng = np.random.default_rng(0)
    widths = rng.integers(2, 80, (300, 3))
    jobs = [
        job(w, tuple(rng.integers(1, w // 2 + 1)), batch_size=rng.choice([4, 32])) for w in widths
    ]

    stacks = plan_stacks(jobs, memory, device)

    assert sorted(i for stack in stacks for i in stack) == list(range(300))
    for stack in stacks:
        assert len({jobs[i].batch_size for i in stack}) == 1
        assert job_bytes([jobs[i] for i in stack]).sum() <= allowance * memory


def test_a_gpu_gets_fewer_and_larger_stacks():
    widths = np.random.default_rng(0).integers(2, 80, (600, 3))
    jobs = [job(w, tuple(w // 2)) for w in widths]

    assert len(plan_stacks(jobs, 1 << 28, "cuda")) == 1 < len(plan_stacks(jobs, 1 << 28))


def test_a_stack_holds_the_weights_of_its_models_and_no_more():
    jobs = [job((5, 5, 5), (2, 2, 2))] * 3 + [job((20, 5, 0), (10, 2, 0))]

    layout, table, _ = gather(assays(), jobs, TRAINING)

    assert len(layout.vectors["encode"]) == 3 * 30 + 210
    assert len(table) == 20 + 5 + 5


def test_the_limit_in_steps_ends_with_a_whole_epoch():
    trained = train(assays(), [job(epochs=99)], replace(TRAINING, max_steps=10))

    assert np.isfinite(trained.curves[0, 1:]).sum() == 4


def test_only_a_race_that_cannot_be_won_is_given_up_and_its_folds_share_a_stack():
    def folds(race, **settings):
        return [replace(job(epochs=80, seed=seed, **settings), race=race) for seed in range(3)]

    free = train(assays(), folds(None) + folds(None, learning_rate=1e-4), TRAINING)
    bar = free.errors[:3].mean() + 1e-3
    jobs = folds(Race(0, bar)) + folds(Race(1, bar), learning_rate=1e-4)

    raced = train(assays(), jobs, TRAINING)

    np.testing.assert_allclose(raced.errors[:3], free.errors[:3], atol=1e-4)
    assert free.errors[3:].mean() > bar
    assert np.isfinite(raced.curves[3:]).sum() < np.isfinite(free.curves[3:]).sum() / 2
    assert sorted(plan_stacks(jobs, memory_bytes=1)) == [[0, 1, 2], [3, 4, 5]]


class Tape(TorchDispatchMode):
    """As a CUDA graph does, it repeats recorded kernels on the same memory, without Python."""

    def __init__(self, step):
        super().__init__()
        self.step, self.calls, self.buffers = step, [], None

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        result = kernel(*args, **(kwargs or {}))
        assert all(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(result)), kernel
        assert torch.Tag.dynamic_output_shape not in kernel.tags, kernel
        assert torch.Tag.nondeterministic_seeded not in kernel.tags, kernel
        assert not any(name in str(kernel) for name in ("index_add", "lift_fresh", "_to_copy"))
        self.calls.append((kernel, args, kwargs or {}, result))
        return result

    def __call__(self, *arguments):
        if self.buffers is None:
            self.buffers = [argument.clone() for argument in arguments]
            with self:
                self.step(*self.buffers)
            return
        torch._foreach_copy_(self.buffers, arguments)
        for kernel, args, kwargs, result in self.calls:
            for old, new in zip(*map(tree_leaves, (result, kernel(*args, **kwargs))), strict=True):
                if old is not new and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.mark.parametrize("batch_size", [4, 16])
def test_replaying_one_recorded_step_trains_as_calling_it_does(monkeypatch, batch_size):
    jobs = [
        replace(one, max_epochs=n, settings=replace(one.settings, batch_size=batch_size))
        for one, n in zip(UNEQUAL, (4, 2, 3), strict=True)
    ]
    called, tapes = train(assays(gaps=0.1), jobs, TRAINING), []
    monkeypatch.setattr(
        autoencoder_training, "captured", lambda step: tapes.append(Tape(step)) or tapes[-1]
    )

    replayed = train(assays(gaps=0.1), jobs, TRAINING)

    assert [len(tape.calls) > 50 for tape in tapes] == [True] * 3
    np.testing.assert_array_equal(replayed.curves, called.curves)
    assert torch.equal(replayed.stack.parameters, called.stack.parameters)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("principal_start", [False, True])
def test_a_gpu_trains_as_a_cpu_does(principal_start):
    training = replace(TRAINING, principal_start=principal_start)
    cpu, gpu = (train(assays(gaps=0.1), UNEQUAL, training, device) for device in ("cpu", "cuda"))
    np.testing.assert_allclose(gpu.curves, cpu.curves, atol=2e-3)
