from dataclasses import replace

import numpy as np
import pytest
import torch

from raypipe.embedding.pathme import stacks as autoencoder_plan
from raypipe.embedding.pathme.model import Gradient
from raypipe.embedding.pathme.stacks import (
    OPTIMISERS,
    Hyperparameters,
    Job,
    Training,
    plan_buckets,
    plan_stacks,
    stack_bytes,
)
from raypipe.embedding.pathme.training import (
    StackedOptimiser,
    encoders_of,
    gather,
    layout_of,
    loss_of,
    start,
    train,
)
from raypipe.embedding.targets import SUPERVISION
from tests.support.outcomes import plain_outcome_loss, random_target
from tests.support.plain_autoencoder import PlainAutoencoder, blocks_of, plain_optimiser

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


@pytest.fixture(params=["padded", "apart"])
def _either_bucketing(request, monkeypatch):
    monkeypatch.setattr(autoencoder_plan, "_BUCKET", {"padded": 1e9, "apart": 1}[request.param])


def plain_copy(stack, position, one):
    model = PlainAutoencoder(one)
    model.load_state_dict(model.counterparts(stack, position), strict=False)
    return model


def unpadded(tensors, layout, position, one):
    return [
        tensors[k][block, :, : len(one.features[layout.buckets[k].assay])]
        for k, block in blocks_of(layout, position)
    ]


@pytest.mark.usefixtures("_either_bucketing")
@pytest.mark.parametrize("outcome", [None, "classes", "follow-up"])
@pytest.mark.parametrize(("gaps", "squared"), [(0.0, False), (0.2, False), (0.2, True)])
def test_outputs_and_gradients_equal_those_of_a_plain_module(gaps, squared, outcome):
    torch.manual_seed(0)
    training = replace(TRAINING, target=outcome and random_target(outcome, 60))
    known = outcome and training.target.rows(UNEQUAL[0].train)
    layout = layout_of(UNEQUAL, training)
    batch, _ = gather(assays(gaps=gaps), UNEQUAL, layout)
    loss = loss_of(UNEQUAL, layout, batch, training)
    stack = start(UNEQUAL, layout, batch, loss, training)
    stack.parameters *= (0.2 * torch.randn_like(stack.parameters)).exp()
    models = [plain_copy(stack, i, one) for i, one in enumerate(UNEQUAL)]
    inputs = [torch.nn.functional.dropout(x, 0.3) for x in batch.values]
    masks = [torch.ones_like(x) if m is None else m for x, m in zip(*batch, strict=True)]

    gradient = Gradient(stack, loss, len(UNEQUAL[0].train), squared_groups=squared)
    gradient.compute(inputs, batch, known)
    _, score, mirror = stack.forward(batch.values)
    residuals = stack.residuals(layout.by_bucket(mirror.output), batch)

    for i, (model, one) in enumerate(zip(models, UNEQUAL, strict=True)):
        x, target, mask = (unpadded(t, layout, i, one) for t in (inputs, batch.values, masks))
        weights = [TRAINING.assay_weights[j] for j in model.assays]
        code, outputs = model(x)
        terms = list(zip(weights, outputs, target, mask, strict=True))
        error = sum(w * ((y - t) * m).square().sum() for w, y, t, m in terms)
        variance = sum(w * t.square().sum() for w, _, t, _ in terms)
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
        torch.testing.assert_close(score.output[:, [i]], plain_score, atol=1e-5, rtol=0)
        ours = unpadded(residuals, layout, i, one)
        for residual, y, t, m in zip(ours, outputs, target, mask, strict=True):
            torch.testing.assert_close(residual, (y - t) * m, atol=1e-5, rtol=0)


def test_a_mixed_stack_of_optimisers_follows_torchs_own():
    torch.manual_seed(0)
    rates, stacked, gradient = [0.02, 0.003, 0.05, 0.01], torch.randn(4, 30), torch.empty(4, 30)
    plain = [row.clone().requires_grad_() for row in stacked]
    theirs = [plain_optimiser([p], *how) for p, *how in zip(plain, OPTIMISERS, rates, strict=True)]
    rows = [(2, 30), (60, 1)], np.repeat(range(4), [1, 1, 30, 30])
    ours, later = (StackedOptimiser(*rows, OPTIMISERS, rates, gradient.view(-1)) for _ in range(2))

    for step in range(150):
        gradient.copy_(draws := torch.randn(4, 30) + 0.1)
        if step == 37:
            later.resume(ours.moments, ours.steps)
            ours = later
        ours.step(stacked.view(-1))
        for parameter, row, optimiser in zip(plain, draws, theirs, strict=True):
            parameter.grad = row
            optimiser.step()

    torch.testing.assert_close(stacked, torch.stack(plain).detach(), atol=1e-4, rtol=1e-4)


@pytest.mark.usefixtures("_either_bucketing")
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
    _, held_out = gather(assays(), [one], trained.stack.layout)
    weights = torch.tensor(TRAINING.assay_weights)
    total = sum(w * x.square().sum() for w, x in zip(weights, held_out.values, strict=True))
    kept = (trained.stack.squared_errors(held_out, 3)[0] * weights).sum() / total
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

    _, held_out = gather(values, [one], layout_of([one], TRAINING))

    expected = (block[one.monitor] - block[one.train].mean(0)) / block[one.train].std(0)
    np.testing.assert_allclose(held_out.values[0][0], expected, atol=1e-5)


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
    batch, _ = gather(values, UNEQUAL, trained.stack.layout)
    expected = trained.stack.forward(batch.values)[1].output

    for encoder, scores in zip(
        encoders_of(trained.stack, UNEQUAL), expected.T.numpy(), strict=True
    ):
        encoder = encoder.calibrated(scaled)
        found = np.tanh(encoder.centre + encoder.deviations(scaled))
        np.testing.assert_allclose(found * np.sign(found @ scores), scores, atol=1e-4)


def test_the_group_norm_switches_a_noise_assay_off_and_the_printed_penalty_does_not():
    how = {"n": 200, "epochs": 40, "lasso_share": 0, "learning_rate": 3e-3, "keep": 1}
    jobs = [job(seed=seed, penalty=penalty, **how) for penalty in (1e-9, 0.1) for seed in range(4)]

    def noise_to_signal(squared):
        training = Training((1, 1, 1), seed=1, squared_groups=squared)
        encoders = train(assays(n=200), jobs, training).stack.encoders
        return (encoders[2].norm(dim=(1, 2)) / encoders[0].norm(dim=(1, 2))).view(2, 4).mean(1)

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
@pytest.mark.parametrize("memory", [1 << 20, 1 << 28])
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
        buckets = plan_buckets([jobs[i] for i in stack], device)
        assert stack_bytes(buckets, n_rows=60) <= allowance * memory
        blocks = sorted((model, bucket.assay) for bucket in buckets for model in bucket.models)
        assert blocks == [(model, assay) for model in range(len(stack)) for assay in range(3)]


def test_a_gpu_gets_fewer_and_larger_stacks_with_fewer_buckets():
    widths = np.random.default_rng(0).integers(2, 80, (600, 3))
    jobs = [job(w, tuple(w // 2)) for w in widths]

    assert len(plan_stacks(jobs, 1 << 28, "cuda")) == 1 < len(plan_stacks(jobs, 1 << 28))
    assert len(plan_buckets(jobs, "cuda")) < len(plan_buckets(jobs)) / 2


def test_a_model_that_is_wide_in_one_assay_pads_no_other_model():
    jobs = [job((5, 5, 5), (2, 2, 2))] * 60 + [job((200, 5, 0), (100, 2, 0))]

    shapes = [(b.assay, len(b.models), b.n_features, b.n_units) for b in plan_buckets(jobs)]

    assert shapes == [(0, 60, 5, 2), (0, 1, 200, 100), (1, 61, 5, 2), (2, 60, 5, 2)]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("principal_start", [False, True])
def test_a_gpu_trains_as_a_cpu_does(principal_start):
    training = replace(TRAINING, principal_start=principal_start)
    cpu, gpu = (train(assays(gaps=0.1), UNEQUAL, training, device) for device in ("cpu", "cuda"))
    np.testing.assert_allclose(gpu.curves, cpu.curves, atol=2e-3)
