"""Run searches as Ray Tune trials.

A trial only steps its search. The fitting of each round is a task like any other, so it goes to the
same warm workers, CPU or GPU, and survives their death in the same way.
"""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.exceptions import RayActorError

from raypipe.distributed.resources import capacity
from raypipe.distributed.tasks import Dispatcher
from raypipe.stages.work import Receiver, Result

_ATTEMPTS, _MAX_TRIALS_AT_ONCE = 4, 16
Searches = Mapping[int, tuple[Any, Result | None]]


class _Box:
    """Hides a search's state from Tune, which would flatten it into metrics."""

    def __init__(self, state: Result) -> None:
        self.state = state


class _Trial(tune.Trainable):
    def setup(  # type: ignore[override]
        self, config: dict[str, int], context: tuple[Dispatcher, ray.ObjectRef, Searches]
    ) -> None:
        self.dispatcher, self.job, self.searches = context
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, int]) -> bool:
        self.position = new_config["position"]
        self.item, self.state = self.searches[self.position]
        return True

    def step(self) -> dict[str, Any]:
        results: dict[int, Result] = {}
        item = {self.position: (self.item, self.state)}
        self.dispatcher.run(self.job, item, results.__setitem__, stacked=True)
        self.state = results[self.position]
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
    dispatcher: Dispatcher, job: ray.ObjectRef, searches: Searches, receive: Receiver
) -> None:
    """Step every search until it is done. One whose trial died goes on from its last round."""
    relay = _Relay(searches, receive)
    for attempt in range(1, _ATTEMPTS + 1):
        errors = _fit(dispatcher, job, relay)
        if relay.error is not None:
            raise relay.error
        if not relay.open:
            return
        for error in errors:
            if attempt == _ATTEMPTS or not isinstance(error, RayActorError):
                raise error
    raise RuntimeError("Ray Tune ended before its trials had")


def _fit(dispatcher: Dispatcher, job: ray.ObjectRef, relay: _Relay) -> list[Exception]:
    at_once = min(capacity().cpus, _MAX_TRIALS_AT_ONCE) or 1
    os.environ.update(
        TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1", TUNE_MAX_PENDING_TRIALS_PG=str(at_once)
    )
    trainable = tune.with_parameters(_Trial, context=(dispatcher, job, dict(relay.open)))
    # Trials stay on this node and hold no CPU, which they would never lend to their own tasks.
    here = {f"node:{ray.util.get_node_ip_address()}": 0.001}
    with tempfile.TemporaryDirectory(prefix="raypipe-tune-") as scratch:
        tuner = tune.Tuner(
            tune.with_resources(trainable, tune.PlacementGroupFactory([here])),
            param_space={"position": tune.grid_search(list(relay.open))},
            tune_config=tune.TuneConfig(reuse_actors=True, max_concurrent_trials=at_once),
            run_config=tune.RunConfig(
                name=Path(scratch).name,
                storage_path=scratch,
                callbacks=[relay],
                verbose=0,
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        )
        return tuner.fit().errors
