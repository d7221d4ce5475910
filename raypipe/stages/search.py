"""Bayesian proposals that depend on the history alone, so that a search repeats and resumes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution


def ask(
    space: Mapping[str, BaseDistribution],
    history: Sequence[Mapping[str, Any]],
    n: int,
    seed: int,
) -> list[dict[str, Any]]:
    """Propose `n` settings to evaluate side by side, with Optuna's TPE sampler.

    Parameters
    ----------
    history
        Earlier evaluations, each with a value for every name in `space` and a ``loss`` to minimise.
    """
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(seed=(seed + len(history)) % 2**32, constant_liar=True)
    study = optuna.create_study(sampler=sampler)
    study.add_trials(
        optuna.trial.create_trial(
            params={name: evaluation[name] for name in space},
            distributions=dict(space),
            value=evaluation["loss"] if math.isfinite(evaluation["loss"]) else math.inf,
        )
        for evaluation in history
    )
    return [study.ask(dict(space)).params for _ in range(n)]
