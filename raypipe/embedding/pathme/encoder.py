"""A trained pathway encoder as plain arrays, which scores samples without torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from raypipe.stats.pca import noise_edge

_MIN_SIGNAL_SHARE = 0.02
_MAX_ROWS, _MAX_PATHWAYS = 1000, 200
_BLOCK = 256


def most_variable(features: np.ndarray, sd: np.ndarray, limit: int) -> np.ndarray:
    """Return, in order, the `limit` of `features` with the largest standard deviation."""
    return np.sort(features[np.argsort(-sd[features], kind="stable")[:limit]])


def assay_weights(
    values: Sequence[np.ndarray], pathways: Sequence[Sequence[np.ndarray]]
) -> tuple[float, ...]:
    """Weigh assays so that their leading axis in a typical pathway counts by its share of signal.

    An assay's weight is that share over the mean leading eigenvalue, so width earns nothing. The
    signal is what exceeds the Marchenko-Pastur edge, which noise of the same shape would reach.

    Parameters
    ----------
    values
        Per assay, standardised, shape ``(n_samples, n_features)`` with NaN in the gaps.
    pathways
        Per pathway and assay, the columns that belong to it.
    """
    weights = []
    for j, assay in enumerate(values):
        rows = np.flatnonzero(~np.isnan(np.fmax.reduce(assay, axis=1)))
        sample = _filled(assay.T.take(_thin(rows, _MAX_ROWS), axis=1)).T
        members = [features[j] for features in pathways if len(features[j])]
        blocks = [sample[:, members[i]] for i in _thin(np.arange(len(members)), _MAX_PATHWAYS)]
        top = np.array([np.linalg.eigvalsh(block.T @ block / len(block))[-1] for block in blocks])
        edge = np.array([noise_edge(block) for block in blocks])
        top = top.clip(min=1)
        share = max((top - edge).clip(min=0).sum() / top.sum(), _MIN_SIGNAL_SHARE)
        weights.append(float(share / top.mean()))
    return tuple(weights)


def _filled(copy: np.ndarray) -> np.ndarray:
    copy[np.isnan(copy)] = 0
    return copy


def _thin(items: np.ndarray, limit: int) -> np.ndarray:
    return items[:: -(-len(items) // limit)]


@dataclass(frozen=True)
class PathwayEncoder:
    """The encoder half of one autoencoder, with batch normalisation folded into its weights.

    The score is ``tanh(centre + Σ_j (merge_j · tanh(encode_j x_j + bias_j) − means_j))``.

    Attributes
    ----------
    features, encode, bias, merge
        One array per assay, empty where the pathway has no feature in it.
    means, covariance
        Of the assays' terms in the training cohort.
    """

    features: list[np.ndarray]
    encode: list[np.ndarray]
    bias: list[np.ndarray]
    merge: list[np.ndarray]
    centre: np.ndarray
    means: np.ndarray
    covariance: np.ndarray

    def terms(self, values: Sequence[np.ndarray]) -> np.ndarray:
        """Return each assay's centred term, ``(n_samples, n_assays)``, NaN where it is missing.

        Parameters
        ----------
        values
            Per assay, standardised, shape ``(n_samples, n_features)`` with NaN in the gaps.
        """
        terms = np.full((len(values[0]), len(values)), np.nan, order="F")
        for j, assay in enumerate(values):
            block = assay.T[self.features[j]]
            block[gaps := np.isnan(block)] = 0
            hidden = np.tanh(self.encode[j] @ block + self.bias[j][:, None])
            np.subtract(self.merge[j] @ hidden, self.means[j], terms[:, j], where=~gaps.all(axis=0))
        return terms

    def deviations(self, values: Sequence[np.ndarray]) -> np.ndarray:
        """Return the score before its activation, less `centre`, shape ``(n_samples,)``.

        Where assays are missing, it is the regression of the whole sum on the part that is there.
        Leaving their terms at zero would pull those patients together.
        """
        terms = self.terms(values)
        return completion(~np.isnan(terms), self.covariance) * np.nansum(terms, axis=1)

    def calibrated(self, values: Sequence[np.ndarray]) -> "PathwayEncoder":
        """Return the encoder centred on its training cohort and given its sign.

        The sign of a one-unit code is arbitrary. It is set so that the score rises with the mean
        of the pathway's features, taken in the assay whose term varies most.
        """
        terms = self.terms(values)
        present = ~np.isnan(terms)
        means = np.nansum(terms, axis=0) / present.sum(axis=0).clip(min=1)
        centred = np.where(present, terms - means, 0)
        covariance = centred.T @ centred / (present.T.astype(float) @ present).clip(min=1)
        j = int(covariance.diagonal().argmax())
        anchor = _filled(values[j].T[self.features[j]]).sum(axis=0)
        sign = -1 if anchor @ centred.sum(axis=1) < 0 else 1
        return replace(
            self,
            merge=[sign * weights for weights in self.merge],
            centre=np.asarray(sign * (self.centre + means.sum())),
            means=sign * (self.means + means),
            covariance=covariance,
        )


def completion(present: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Return the slope of the sum of all terms on the sum of those `present`.

    The shapes are ``(..., n_samples, n_assays)`` and ``(..., n_assays, n_assays)``.
    """
    cross = present @ covariance
    variance = (cross * present).sum(axis=-1)
    return np.divide(cross.sum(axis=-1), variance, np.ones(variance.shape), where=variance > 1e-12)


class PackedEncoders(NamedTuple):
    """The fields of many encoders as a few flat arrays, which is how they are stored.

    `shapes` has the units and features of each pathway and assay.
    """

    shapes: np.ndarray
    features: np.ndarray
    encode: np.ndarray
    bias: np.ndarray
    merge: np.ndarray
    centre: np.ndarray
    means: np.ndarray
    covariance: np.ndarray

    @classmethod
    def of(cls, encoders: Sequence[PathwayEncoder]) -> Self:
        """Pack the encoders."""
        packed = [np.array([[matrix.shape for matrix in e.encode] for e in encoders])]
        for name in cls._fields[1:]:
            parts = [getattr(encoder, name) for encoder in encoders]
            if isinstance(parts[0], list):
                packed.append(np.concatenate([a.ravel() for part in parts for a in part]))
            else:
                packed.append(np.stack(parts))
        return cls._make(packed)

    def unpack(self) -> list[PathwayEncoder]:
        """Invert `of`."""
        n_assays, shapes = self.shapes.shape[1], self.shapes.reshape(-1, 2)
        units, widths = shapes.T
        features, encode, bias, merge = (
            np.split(flat, np.cumsum(sizes)[:-1])
            for flat, sizes in zip(self[1:5], (widths, units * widths, units, units), strict=True)
        )
        encode = [flat.reshape(shape) for flat, shape in zip(encode, shapes, strict=True)]
        spans = (slice(start, start + n_assays) for start in range(0, len(shapes), n_assays))
        return [
            PathwayEncoder(features[at], encode[at], bias[at], merge[at], centre, means, covariance)
            for at, centre, means, covariance in zip(spans, *self[5:], strict=True)
        ]


def loadings(
    encoder: PathwayEncoder, values: Sequence[np.ndarray], weights: Sequence[float]
) -> tuple[float, np.ndarray]:
    """Return the SD of a pathway's deviations, and their weighted correlation with its features."""
    deviations = encoder.deviations(values)
    sd = max(float(deviations.std()), 1e-12)
    unit = (deviations / sd / len(deviations)).astype(np.float32)
    parts = zip(values, encoder.features, weights, strict=True)
    return sd, np.concatenate([_filled(x.T[f]) @ unit * w**0.5 for x, f, w in parts])


def redundancy(encoders: Sequence[PathwayEncoder], all_loadings: np.ndarray) -> np.ndarray:
    """Return how many pathways, itself included, draw each pathway's score from the same features.

    It is the sum of squared cosines between loadings. Pathways that agree through different genes
    are separate evidence, and do not count.

    Parameters
    ----------
    all_loadings
        Every encoder's `loadings`, end to end.
    """
    n_assays = len(encoders[0].features)
    columns = [
        np.concatenate([f * n_assays + j for j, f in enumerate(e.features)]) for e in encoders
    ]
    starts = np.cumsum([0, *map(len, columns)])
    matrix = sparse.csr_array((all_loadings.astype(float), np.concatenate(columns), starts))
    inverse, transposed = 1 / matrix.power(2).sum(axis=1).clip(min=1e-30), matrix.T.tocsr()
    blocks = (matrix[start : start + _BLOCK] for start in range(0, len(encoders), _BLOCK))
    sums = np.concatenate([(block @ transposed).power(2) @ inverse for block in blocks])
    return (sums * inverse).clip(min=1)
