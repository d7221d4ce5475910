"""Run searches as Ray Tune trials.

A trial only asks and tells. The fits of each round are tasks like any other, so they go to the same
warm workers, CPU or GPU, and survive their death in the same way.
"""

import os
import tempfile
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.exceptions import RayActorError
from ray.tune.execution import class_cache

from raypipe.execution.work import Receiver, Result, Searches, Step, Work

_ATTEMPTS, _TRIALS_AT_ONCE = 4, 4


class _Box:
    """Hides a search's state from Tune, which would flatten it into metrics."""

    def __init__(self, state: Result) -> None:
        self.state = state


class _Trial(tune.Trainable):
    def setup(  # type: ignore[override]
        self, config: dict[str, int], context: tuple[Step, Any, Searches, Work]
    ) -> None:
        self.advance, self.shared, self.searches, self.work = context
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, int]) -> bool:
        self.item, self.state = self.searches[new_config["position"]]
        return True

    def step(self) -> dict[str, Any]:
        self.state = self.advance(self.shared, self.item, self.state, self.work)
        return {"box": _Box(self.state), "done": self.state["done"]}


class _Relay(tune.Callback):
    """Hands each round to the stage, and keeps the searches that are not done."""

    def __init__(self, searches: Searches, receive: Receiver) -> None:
        self.open, self.receive = dict(searches), receive
        self.error: Exception | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune saves its callbacks for a restore that is never used.

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        position, state = trial.config["position"], result["box"].state
        try:
            self.receive(position, state)
        except Exception as error:  # Tune would report it as a fault of its own.
            self.error = error
            return
        self.open[position] = (self.open[position][0], state)
        if state["done"]:
            del self.open[position]


def tune_searches(
    step: Step, shared: Any, searches: Searches, receive: Receiver, work: Work
) -> None:
    """Step every search until it is done. One whose trial died goes on from its last round."""
    relay = _Relay(searches, receive)
    for attempt in range(1, _ATTEMPTS + 1):
        errors = _fit(
            tune.with_parameters(_Trial, context=(step, shared, dict(relay.open), work)), relay
        )
        if relay.error is not None:
            raise relay.error
        if not relay.open:
            return
        for error in errors:
            if attempt == _ATTEMPTS or not isinstance(error, RayActorError):
                raise error
    raise RuntimeError("Ray Tune ended before its trials had")


def _fit(trainable: Any, relay: _Relay) -> list[Exception]:
    os.environ.update(
        TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1", TUNE_MAX_PENDING_TRIALS_PG=str(_TRIALS_AT_ONCE)
    )
    # Tune sets a variable for Lightning. Tasks would inherit it, and so need workers of their own.
    class_cache.DEFAULT_ENV_VARS.clear()
    # Trials stay on this node and hold no CPU, which they would never lend to their own tasks.
    here = {f"node:{ray.util.get_node_ip_address()}": 0.001}
    with tempfile.TemporaryDirectory(prefix="raypipe-tune-") as scratch:
        tuner = tune.Tuner(
            tune.with_resources(trainable, tune.PlacementGroupFactory([here])),
            param_space={"position": tune.grid_search(list(relay.open))},
            tune_config=tune.TuneConfig(reuse_actors=True, max_concurrent_trials=_TRIALS_AT_ONCE),
            run_config=tune.RunConfig(
                name=Path(scratch).name,
                storage_path=scratch,
                callbacks=[relay],
                verbose=0,
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        )
        return tuner.fit().errors
