"""What a worker does with one stack of autoencoders. Only here is torch imported."""

import numpy as np

from raypipe.methods import pathway_encoder
from raypipe.methods.autoencoder_fits import Job
from raypipe.stages.embeddings.pathme_problem import Problem
from raypipe.stages.work import Result


def validate_stack(problem: Problem, jobs: list[Job], device: str) -> Result:
    """Train one stack, and return each model's lowest held-out error and its epoch."""
    from raypipe.methods.autoencoder_training import train

    trained = train(problem.values, jobs, problem.training, device)
    return {"outcomes": np.column_stack([trained.errors, trained.epochs])}


def fit_stack(problem: Problem, jobs: list[Job], device: str) -> Result:
    """Train one stack, and return its encoders with what is known of each."""
    from raypipe.methods.autoencoder_training import train

    trained = train(problem.values, jobs, problem.training, device)
    encoders = [encoder.calibrated(problem.values) for encoder in trained.encoders(jobs)]
    facts = []
    for encoder, error, curve in zip(encoders, trained.errors, trained.curves, strict=True):
        weights = problem.training.assay_weights
        sd, loadings = pathway_encoder.loadings(encoder, problem.values, weights)
        curve = curve[~np.isnan(curve)].tolist()
        facts.append({"error": error, "sd": sd, "loadings": loadings.tolist(), "curve": curve})
    return {**pathway_encoder.pack(encoders), "facts": facts}
