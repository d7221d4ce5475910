"""Deep SHAP for all pathway encoders at once.

A block is one pathway's hidden layer in one assay. Blocks of like shape are padded and stacked.
A patient who lacks an assay is set against the background without that assay too.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raypipe.embedding.deep_shap import FirstLayer, ScoreShares, Shares, tanh_secants, tensor
from raypipe.embedding.pathme.encoder import PathwayEncoder, completion

_GROWTH = 1.5
"""The most by which the blocks of a stack differ in units or in features."""

_STACK_SIZE = 1 << 13
"""In features and 16 times the units: what a stack holds for each patient."""


class _Stack(NamedTuple):
    """Padded blocks. Padding has weight 0, and reads the feature −1, which is always a gap."""

    pathways: np.ndarray
    assays: np.ndarray
    features: np.ndarray
    encode: np.ndarray
    bias: np.ndarray
    merge: np.ndarray


class _Pass:
    """Samples run through every stack. `terms` and `present` are by pathway, sample and assay."""

    def __init__(self, network: "PathwayNetworks", samples: np.ndarray, device: str) -> None:
        padded = tensor(np.vstack([samples.T, np.full(len(samples), np.nan, np.float32)]), device)
        self.gaps, self.values = padded.isnan().float(), padded.nan_to_num()
        shape = (len(network.centre), len(samples), network.means.shape[1])
        self.terms, self.present = np.zeros(shape), np.zeros(shape, bool)
        self.hidden = []
        for stack in network.stacks:
            features = torch.tensor(stack.features, device=device)
            bias, merge = tensor(stack.bias, device), tensor(stack.merge, device)
            hidden = tensor(stack.encode, device) @ self.values[features] + bias[..., None]
            self.hidden.append(hidden)
            where = (stack.pathways, slice(None), stack.assays)
            self.terms[where] = (merge[:, None] @ hidden.tanh())[:, 0].cpu().numpy()
            self.present[where] = (self.gaps[features].amin(dim=1) == 0).cpu().numpy()
        self.terms -= network.means[:, None]


class PathwayNetworks:
    """The `deep_shap.Network` of PathME, whose assays of `widths` features stand side by side."""

    def __init__(
        self, encoders: Sequence[PathwayEncoder], widths: Sequence[int], profile_scale: np.ndarray
    ) -> None:
        self.encoders, self.widths, self.profile_scale = encoders, widths, profile_scale
        self.centre = np.array([encoder.centre for encoder in encoders])
        self.means = np.array([encoder.means for encoder in encoders])
        self.covariance = np.array([encoder.covariance for encoder in encoders])
        self.stacks = list(_stacks(encoders, np.cumsum([0, *widths])))

    def only(self, score: int) -> "PathwayNetworks":
        """Return the network of one pathway."""
        return PathwayNetworks([self.encoders[score]], self.widths, self.profile_scale[[score]])

    def profile_terms(self, samples: np.ndarray, device: str) -> np.ndarray:
        """Return each assay's part of the profiles, by pathway, sample and assay, or NaN."""
        own = _Pass(self, samples, device)
        scale = completion(own.present, self.covariance) * self.profile_scale[:, None]
        return np.where(own.present, own.terms * scale[..., None], np.nan)

    def of_profiles(
        self, samples: np.ndarray, background: np.ndarray, weights: np.ndarray, device: str
    ) -> Shares:
        """Attribute each sample's sum of profiles times its row of `weights`."""
        own, other, slopes, deviations = self._compare(samples, background, device)
        scale = weights.T * self.profile_scale[:, None]
        base = (scale * deviations.mean(axis=1)).sum(axis=0)
        values = torch.zeros_like(own.values)
        gains = tensor(scale * slopes, device)[:, None]
        for stack, shares, unmeasured in self._attribute(own, other, gains):
            _add_rows(values, stack.features.ravel(), shares.flatten(0, 1))
            base += unmeasured.sum(axis=0)
        return Shares(values[:-1].cpu().numpy(), base)

    def of_scores(self, samples: np.ndarray, background: np.ndarray, device: str) -> ScoreShares:
        """Attribute every pathway's score to the pathway's features."""
        own, other, slopes, deviations = self._compare(samples, background, device)
        before = self.centre[:, None] + slopes * (own.terms * own.present).sum(axis=2)
        others = self.centre[:, None, None] + deviations
        secants = tanh_secants(tensor(before, device)[:, None], tensor(others, device))
        base, parts = np.tanh(others).mean(axis=1), []
        gains = secants * tensor(slopes, device)[:, None]
        for stack, shares, unmeasured in self._attribute(own, other, gains):
            real = stack.features >= 0
            scores = stack.pathways.repeat(real.sum(axis=1))
            parts.append((scores, stack.features[real], shares.cpu().numpy()[real]))
            np.add.at(base, stack.pathways, unmeasured)
        scores, features, values = map(np.concatenate, zip(*parts, strict=True))
        return ScoreShares(scores, features, values, base)

    def _compare(
        self, samples: np.ndarray, background: np.ndarray, device: str
    ) -> tuple[_Pass, _Pass, np.ndarray, np.ndarray]:
        """Return both passes, each sample's slopes, and the background's deviations for it."""
        own, other = _Pass(self, samples, device), _Pass(self, background, device)
        slopes = completion(own.present, self.covariance)
        return own, other, slopes, other.terms @ own.present.mT * slopes[:, None]

    def _attribute(
        self, own: _Pass, other: _Pass, gains: Tensor
    ) -> Iterator[tuple[_Stack, Tensor, np.ndarray]]:
        """Yield each stack, its measured features' shares, and the sum of its gaps' shares.

        `gains` multiplies the terms, by pathway, background sample and sample.
        """
        device = str(gains.device)
        for stack, hidden, hidden_other in zip(self.stacks, own.hidden, other.hidden, strict=True):
            features = torch.tensor(stack.features, device=device)
            present = tensor(own.present[stack.pathways, :, stack.assays], device)
            gain = gains[torch.tensor(stack.pathways, device=device)] * present[:, None]
            multipliers = tanh_secants(hidden[:, None], hidden_other.mT[..., None].contiguous())
            weights = tensor(stack.encode * stack.merge[..., None], device)
            layer = FirstLayer(weights, other.values[features])
            slopes, offsets = layer.spread(multipliers.mul_(gain[:, :, None]))
            shares = slopes.mul_(own.values[features]).sub_(offsets)
            unmeasured = own.gaps[features].mul_(shares)
            yield stack, shares.sub_(unmeasured), unmeasured.sum(dim=1).cpu().numpy()


def _add_rows(total: Tensor, positions: np.ndarray, rows: Tensor) -> None:
    """Add each row at its position. Unlike `index_add_`, sum in a fixed order on a GPU too."""
    order = np.argsort(positions, kind="stable")
    indices = order, *np.unique(positions[order], return_index=True)
    sources, targets, starts = (torch.as_tensor(one, device=total.device) for one in indices)
    total[targets] += torch.embedding_bag(rows.contiguous(), sources, starts)[0]


def _stacks(encoders: Sequence[PathwayEncoder], starts: np.ndarray) -> Iterator[_Stack]:
    blocks = sorted(
        (tuple(np.ceil(np.log(weights.shape) / np.log(_GROWTH))), i, j)
        for i, encoder in enumerate(encoders)
        for j, weights in enumerate(encoder.encode)
        if weights.size
    )
    for sizes, group in groupby(blocks, key=lambda block: block[0]):
        members = np.array([block[1:] for block in group])
        load = len(members) * (_GROWTH ** np.array(sizes) @ [16, 1])
        for part in np.array_split(members, min(len(members), int(load // _STACK_SIZE) + 1)):
            chosen = [(encoders[i], j) for i, j in part]
            yield _Stack(
                part[:, 0],
                part[:, 1],
                _padded([e.features[j] + starts[j] for e, j in chosen], -1),
                _padded([e.encode[j] for e, j in chosen], 0),
                _padded([e.bias[j] for e, j in chosen], 0),
                _padded([e.merge[j] for e, j in chosen], 0),
            )


def _padded(arrays: Sequence[np.ndarray], filler: int) -> np.ndarray:
    shape = np.max([array.shape for array in arrays], axis=0)
    stacked = np.full((len(arrays), *shape), filler, arrays[0].dtype)
    for target, array in zip(stacked, arrays, strict=True):
        target[tuple(map(slice, array.shape))] = array
    return stacked
