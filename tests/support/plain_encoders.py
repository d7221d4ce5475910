"""The encoders as ordinary torch modules, which `shap.DeepExplainer` can take."""

import numpy as np
import shap
import torch
from scipy.linalg import block_diag
from torch import nn

from raypipe.embedding.fusion import Fusion
from raypipe.embedding.maui.model import VAE
from raypipe.embedding.pathme.encoder import PathwayEncoder


def linear(weights: np.ndarray, bias: np.ndarray) -> nn.Linear:
    """Return a layer with the given weights, in double precision."""
    layer = nn.Linear(*weights.shape[::-1]).double()
    layer.load_state_dict({"weight": torch.tensor(weights), "bias": torch.tensor(bias)})
    return layer


def pathway_module(encoder: PathwayEncoder) -> nn.Module:
    """Return a pathway's score as a function of its own features, assay after assay."""
    hidden = linear(block_diag(*encoder.encode), np.concatenate(encoder.bias))
    present = [len(features) > 0 for features in encoder.features]
    offset = np.array([encoder.centre - encoder.means[present].sum()])
    output = linear(np.concatenate(encoder.merge)[None], offset)
    return nn.Sequential(hidden, nn.Tanh(), output, nn.Tanh())


def pathway_columns(encoder: PathwayEncoder, widths: list[int]) -> np.ndarray:
    """Return those features' positions among the assays side by side."""
    starts = np.cumsum([0, *widths[:-1]])
    return np.concatenate([f + start for f, start in zip(encoder.features, starts, strict=True)])


def factor_module(fusion: Fusion, model: dict[str, np.ndarray]) -> nn.Module:
    """Return maui's factors as a function of complete, standardised features."""
    weights = fusion.fuse(np.eye(len(model["axes"]), dtype=np.float32)) @ model["axes"]
    encoder = VAE.from_arrays(model).encoder.double()
    hidden, mean = (layer.children() for layer in (encoder.hidden, encoder.mean))
    project = linear(weights.T, -model["centre"] @ model["axes"])
    return nn.Sequential(project, *hidden, nn.ReLU(), *mean, nn.ReLU())


def deep_explainer(
    module: nn.Module, samples: np.ndarray, background: np.ndarray, dtype: torch.dtype
) -> np.ndarray:
    """Return shap's values, shape ``(n_samples, n_features, n_outputs)``."""
    explainer = shap.DeepExplainer(module.to(dtype), torch.tensor(background, dtype=dtype))
    return explainer.shap_values(torch.tensor(samples, dtype=dtype))
