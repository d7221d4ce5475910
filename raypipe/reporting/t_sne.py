"""Exact t-SNE (van der Maaten and Hinton 2008), with scikit-learn's schedule.

A map has at most about a thousand dots. For those, a few matrix products in single precision take
a fraction of the time of scikit-learn's methods.
"""

import numpy as np

PERPLEXITY = 30
_STEPS = 250
_ROWS = 64
"""Of the matrix of pairs at a time, so that it stays in the processor's cache."""
_PHASES = ((12.0, 0.5), (1.0, 0.8))
"""The exaggeration and the momentum, first to gather the groups and then to spread them."""


def t_sne(components: np.ndarray) -> np.ndarray:
    """Return the places of samples, from their leading principal components."""
    n = len(components)
    joint = affinities(components, min(PERPLEXITY, (n - 1) / 3)).astype(np.float32)
    places = (components[:, :2] / components[:, 0].std() * 1e-4).astype(np.float32)
    rate = max(n / _PHASES[0][0], 200)
    for exaggeration, momentum in _PHASES:
        step, gains, target = np.zeros_like(places), np.ones_like(places), exaggeration * joint
        for _ in range(_STEPS):
            gradient = _gradient(places, target)
            gains = np.where(step * gradient < 0, gains + 0.2, np.maximum(gains * 0.8, 0.01))
            step = momentum * step - rate * gains * gradient
            places += step
    return places


def _gradient(places: np.ndarray, joint: np.ndarray) -> np.ndarray:
    """Return Σⱼ (pᵢⱼ − qᵢⱼ) wᵢⱼ (yᵢ − yⱼ), with w = 1 / (1 + ‖yᵢ − yⱼ‖²) and q = w / Σ w."""
    squares, ones = np.vecdot(places, places)[:, None], np.ones((len(places), 1), np.float32)
    left = np.concatenate([places, ones, squares], axis=1)
    right = np.concatenate([-2 * places, 1 + squares, ones], axis=1).T.copy()
    pull, push = np.empty((2, *left.shape), np.float32)
    for start in range(0, len(places), _ROWS):
        rows = slice(start, start + _ROWS)
        near = left[rows] @ right
        np.reciprocal(near, out=near).flat[start :: len(places) + 1] = 0
        pull[rows], push[rows] = (joint[rows] * near) @ left, np.square(near, out=near) @ left
    forces = pull - push / (push * right.T).sum()  # Σ w² (1 + ‖yᵢ − yⱼ‖²) is Σ w.
    return forces[:, 2:3] * places - forces[:, :2]


def affinities(points: np.ndarray, perplexity: float) -> np.ndarray:
    """Return the joint probabilities of pairs, from each point's 3 × `perplexity` neighbours."""
    squares, count = np.vecdot(points, points), min(len(points) - 1, int(3 * perplexity + 1))
    distances = squares[:, None] + squares - 2 * points @ points.T
    np.fill_diagonal(distances, np.inf)
    neighbours = np.argpartition(distances, count - 1, axis=1)[:, :count]
    excess = np.take_along_axis(distances, neighbours, axis=1).astype(float)
    excess -= excess.min(axis=1, keepdims=True)
    excess /= excess.max(axis=1, keepdims=True).clip(1e-30)
    log_precision = np.zeros((len(points), 1))
    for reach in 8 * 0.5 ** np.arange(18):  # Bisection, until each row has that perplexity.
        scaled = excess * np.exp(log_precision)
        weights = np.exp(-scaled)
        total = weights.sum(axis=1, keepdims=True)
        entropy = np.log(total) + (weights * scaled).sum(axis=1, keepdims=True) / total
        log_precision += np.where(entropy > np.log(perplexity), reach, -reach)
    joint = np.zeros(distances.shape)
    np.put_along_axis(joint, neighbours, weights / total, axis=1)
    joint[joint < 1e-12] = 0  # Denormal numbers would slow every product.
    return (joint + joint.T) / (2 * len(points))
