"""Run the searches of all networks as one Ray Tune experiment, so that they share its actors."""

import logging
import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.experiment import Trial
from ray.tune.search import Searcher

from plantmodels.common.errors import PlantlabError
from tasks.execution.executor import Executor
from tasks.execution.monitor import MAX_RESTARTS
from tasks.execution.ray_worker import train_trial
from tasks.execution.resource_monitor import ResourceMonitor
from tasks.execution.scheduler import PerNetworkScheduler
from tasks.execution.searcher import NetworkSearcher
from tasks.runs.result import RunResult
from tasks.runs.spec import RunSpec


def run_tune_search(
    searchers: Sequence[NetworkSearcher],
    executor: Executor,
    state_directory: Path,
    trainable: Callable[..., None] = train_trial,
) -> list[RunResult]:
    """Train the trials that `searchers` propose, with the resources of `executor`.

    Tune's own state goes to a temporary directory in `state_directory`. It is not used to resume,
    since it is pickled, and loses its last seconds and ASHA's rungs.
    """
    executor.release_workers()  # Tune starts its own actors
    allocation = executor.allocation
    callback = _MonitorCallback(searchers, executor)
    trial_count = sum(searcher.remaining_trial_count for searcher in searchers)
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)  # the monitor reports failures
    with (
        warnings.catch_warnings(action="ignore"),
        tempfile.TemporaryDirectory(dir=state_directory, ignore_cleanup_errors=True) as tune_path,
    ):
        tuner = tune.Tuner(
            tune.with_resources(
                tune.with_parameters(
                    trainable, artifact_store=executor.artifact_store, allocation=allocation
                ),
                tune.PlacementGroupFactory(allocation.bundles, allocation.placement_strategy),
            ),
            tune_config=tune.TuneConfig(
                search_alg=_SequentialSearcher(searchers, executor),
                scheduler=PerNetworkScheduler(searchers),
                num_samples=trial_count,
                # The searcher applies the limit. Without this, Tune starts one actor at a time.
                max_concurrent_trials=trial_count,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name=Path(tune_path).name,
                storage_path=tune_path,
                verbose=0,
                callbacks=[callback],
                failure_config=tune.FailureConfig(max_failures=MAX_RESTARTS),
            ),
        )
        try:
            tuner.fit()
        except tune.TuneError as error:  # Tune wraps what a callback raises
            if isinstance(error.__context__, PlantlabError):
                raise error.__context__ from None
            raise
        finally:
            executor.release_node_requests()
    # Ended trials are not trained again, so this normally only collects the results. It also
    # trains a trial that Tune abandoned because its reused actor died (see `on_trial_error`).
    return executor.train_runs(list(callback.specs.values()))


class _SequentialSearcher(Searcher):
    """Starts a network's trials once the previous network has none left to start.

    A trial is proposed only once there is room for it, so that it follows the latest results.
    """

    def __init__(self, searchers: Sequence[NetworkSearcher], executor: Executor) -> None:
        super().__init__()
        self._searchers = searchers
        self._executor = executor
        self._live_trial_ids: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as an empty searcher, since Tune pickles its configuration."""
        return Searcher, ()

    def suggest(self, trial_id: str) -> Any:
        concurrent_runs = self._executor.allocation.concurrent_runs
        if len(self._live_trial_ids) >= concurrent_runs:
            return None
        for searcher in self._searchers:
            request = searcher.suggest_trial()
            if request:
                self._live_trial_ids.add(trial_id)
                return {"request": request, "concurrent_runs": concurrent_runs}
        return Searcher.FINISHED

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        """Free the trial's slot. `_MonitorCallback` gives the searchers its whole history."""
        self._live_trial_ids.discard(trial_id)

    def save(self, checkpoint_path: str) -> None:
        """Do nothing: a sweep resumes from its `FlowStateStore`."""


class _MonitorCallback(tune.Callback):
    """Passes Tune's events to the `RunMonitor`, and ended trials to their searcher."""

    def __init__(self, searchers: Sequence[NetworkSearcher], executor: Executor) -> None:
        self.specs: dict[str, RunSpec] = {}  # by Tune's trial id
        self._searchers = {searcher.template.config.network: searcher for searcher in searchers}
        self._executor = executor
        self._monitor = executor.monitor
        self._resource_monitor = ResourceMonitor(executor.allocation)
        self._ended_trial_count = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as an empty callback, since Tune pickles callbacks and this has connections."""
        return tune.Callback, ()

    def on_step_end(self, iteration: int, trials: list[Trial], **_: Any) -> None:
        is_running = any(trial.status == Trial.RUNNING for trial in reversed(trials))
        self._resource_monitor.check_resources(is_stalled=not is_running)
        queued_count = sum(searcher.remaining_trial_count for searcher in self._searchers.values())
        self._executor.update_concurrency(len(trials) - self._ended_trial_count + queued_count)

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        self._get_or_start_run(trial)

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **_: Any
    ) -> None:
        run = self._get_or_start_run(trial)
        # Tune also sets `done` on the result at which the scheduler stops a trial.
        self._monitor.handle_report(run.spec, result["report"], is_pruned=result["done"])
        if run.has_ended:
            self._finish_trial(run)

    def on_trial_recover(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        trial.config["request"] = replace(trial.config["request"], is_restart=True)
        self._monitor.handle_restart(self._get_or_start_run(trial).spec)

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        run = self._get_or_start_run(trial)
        if self._ended_trial_count and trial.run_metadata.num_failures <= MAX_RESTARTS:
            return  # Tune does not retry a trial whose reused actor dies during the handover
        # `trial.get_error` reads a copy of this file that Tune has not made yet.
        error = Path(str(trial.error_file)).read_text()
        self._monitor.handle_restart_limit(run.spec, error, self._executor.allocation.world_size)
        self._finish_trial(run)

    def _get_or_start_run(self, trial: Trial) -> RunResult:
        spec = self.specs.setdefault(trial.trial_id, trial.config["request"].spec)
        return self._monitor.start_run(spec)

    def _finish_trial(self, run: RunResult) -> None:
        self._ended_trial_count += 1
        self._searchers[run.spec.config.network].record_result(run)
