"""Run searches under Ray Tune: one searcher proposes their rounds, and each round is a trial.

Tune supports one Tuner at a time, so a search that starts while one is running joins it. A trial
fans its fits out as tasks like any other. They go to the same warm workers, CPU or GPU, and survive
their death in the same way.
"""

import os
import tempfile
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import ray
from ray import tune
from ray.exceptions import RayError
from ray.tune.execution import class_cache
from ray.tune.search import Searcher

from raypipe.execution.work import Receiver, RoundTask, Search, Work

_RETRIES, _TRIALS_AT_ONCE = 3, 8


class _Request(NamedTuple):
    """A search, the `job` that evaluates its rounds, and where they and its end are reported."""

    search: Search
    job: ray.ObjectRef
    receive: Callable[[object], None]
    finished: Future[None]
    deaths: int = 0


_TUNER_THREAD = ThreadPoolExecutor(1, "tune")
_ready: deque[_Request] = deque()
"""The searches whose next round can be proposed."""


def tune_searches(
    evaluate: RoundTask,
    shared: object,
    searches: Mapping[int, Search],
    receive: Receiver,
    work: Work,
) -> None:
    """Run the remaining rounds of every search. A round whose trial died is tried again."""
    job = ray.put(partial(_evaluate, evaluate, shared, work))
    requests = [_Request(one, job, partial(receive, i), Future()) for i, one in searches.items()]
    _ready.extend(requests)
    _TUNER_THREAD.submit(_run_tuner)
    try:
        for finished in as_completed(request.finished for request in requests):
            finished.result()
    finally:
        for request in requests:
            request.finished.cancel()


def _evaluate(evaluate: RoundTask, shared: object, work: Work, proposals: object) -> object:
    return evaluate(shared, proposals, work)


class _Opaque:
    """A value that Tune must neither copy nor flatten into metrics."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __deepcopy__(self, memo: object) -> Self:
        return self


class _Trial(tune.Trainable):
    def reset_config(self, new_config: dict[str, _Opaque]) -> bool:
        return True

    def step(self) -> dict[str, object]:
        try:
            outcome = ray.get(self.config["job"].value)(self.config["proposals"].value)
        except Exception as error:  # Only a trial that died is worth trying again.
            outcome = error
        return {"outcome": _Opaque(outcome), "done": True}


class _RoundSearcher(Searcher):
    """Suggests a search's next round as soon as its last one is complete."""

    def __init__(self) -> None:
        super().__init__()
        self.running: dict[str, _Request] = {}

    def suggest(self, trial_id: str) -> Any:
        while _ready:
            request = self.running[trial_id] = _ready.popleft()
            if not request.finished.done():
                return {"job": _Opaque(request.job), "proposals": _Opaque(request.search.next())}
            del self.running[trial_id]
        return None if self.running else Searcher.FINISHED

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        request = self.running.pop(trial_id)
        if request.finished.done():
            return
        if error and request.deaths < _RETRIES:  # Tune's own retries miss a death during set-up.
            _ready.append(request._replace(deaths=request.deaths + 1))
            return
        try:
            if error or result is None:
                raise RayError(f"A trial of the search died {_RETRIES + 1} times.")
            if isinstance(outcome := result["outcome"].value, Exception):
                raise outcome
            request.receive(outcome)
        except Exception as failure:
            request.finished.set_exception(failure)
        else:
            if request.search.done:
                request.finished.set_result(None)
            else:
                _ready.append(request._replace(deaths=0))

    def save(self, checkpoint_path: str) -> None:
        """Save nothing: a search resumes from the stage's checkpoints."""


def _run_tuner() -> None:
    if not _ready:  # An earlier Tuner has taken these searches on.
        return
    searcher = _RoundSearcher()
    try:
        _fit(searcher)
        if searcher.running:
            raise RayError("Ray Tune ended before its trials had.")
    except Exception as error:
        for request in [*searcher.running.values(), *_ready]:
            if not request.finished.done():
                request.finished.set_exception(error)


def _fit(searcher: Searcher) -> None:
    os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"] = "1"
    # Tune puts a variable for Lightning and the AWS keys into each trial's runtime environment. Its
    # tasks would inherit that, and so show the keys to every node and need workers of their own.
    class_cache.DEFAULT_ENV_VARS.clear()
    class_cache.ENV_VARS_TO_PROPAGATE.clear()
    # Trials stay on this node and hold no CPU, which they would never lend to their own tasks.
    here = {f"node:{ray.util.get_node_ip_address()}": 0.001}
    with tempfile.TemporaryDirectory(prefix="raypipe-tune-") as scratch:
        tune.Tuner(
            tune.with_resources(_Trial, tune.PlacementGroupFactory([here])),
            tune_config=tune.TuneConfig(
                search_alg=searcher,
                num_samples=-1,
                reuse_actors=True,
                max_concurrent_trials=_TRIALS_AT_ONCE,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name=Path(scratch).name,
                storage_path=scratch,
                verbose=0,
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()
