"""The interface through which a flow trains, benchmarks, calibrates and evaluates."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from plantmodels.evaluation.evaluators import Evaluator
from tasks.execution import worker
from tasks.execution.messages import TrainingRequest
from tasks.execution.monitor import RunMonitor
from tasks.planning.allocation import NodeResources, ResourceAllocation
from tasks.planning.estimator import BenchmarkResult
from tasks.runs.result import RunResult
from tasks.runs.spec import RunSpec
from tasks.storage.artifact_store import ArtifactStore

Result = TypeVar("Result")


class Executor(ABC):
    """Runs the functions of `tasks.execution.worker`, in the driver or on Ray."""

    def __init__(
        self, allocation: ResourceAllocation, artifact_store: ArtifactStore, monitor: RunMonitor
    ) -> None:
        self.allocation = allocation
        self.artifact_store = artifact_store
        self.monitor = monitor

    def train_runs(self, specs: Sequence[RunSpec]) -> list[RunResult]:
        """Train `specs` in order, and return their results. Ended runs are not trained again."""
        requests = []
        for spec in specs:
            run = self.monitor.restore_run(spec)
            if run is None or not run.has_ended:
                requests.append(TrainingRequest(spec, is_restart=run is not None))
        self._run_training_requests(requests)
        return [self.monitor.get_run(spec) for spec in specs]

    def extract_features(self, spec: RunSpec, shard_count: int) -> None:
        """Cache the frozen features of `spec`, on up to `shard_count` workers at once."""
        calls = [(spec, slice(index, None, shard_count)) for index in range(shard_count)]
        self._map_calls(worker.extract_feature_shard, calls)

    def benchmark_runs(self, specs: Sequence[RunSpec]) -> list[BenchmarkResult]:
        """Measure a few training steps of each of `specs`."""
        calls = [(spec,) for spec in specs]
        results = self._map_calls(worker.benchmark_run, calls, self.allocation.concurrent_runs)
        startup_seconds = self._get_startup_seconds()
        return [replace(result, startup_seconds=startup_seconds) for result in results]

    def calibrate_models(self, specs: Sequence[RunSpec], calibrate: Evaluator) -> None:
        """Replace the stored model of each of `specs` with the one that `calibrate` returns."""
        calls = [(spec.model_key, spec.dataset_version, calibrate) for spec in specs]
        self._map_calls(worker.calibrate_model, calls)

    def evaluate_models(
        self, evaluator: Evaluator, dataset_versions: dict[str, str], serial: bool = False
    ) -> dict[str, Any]:
        """Apply `evaluator` to stored models, and return its results by model key.

        Args:
            dataset_versions: The version to evaluate on, by model key.
            serial: Evaluate one model at a time, so that timings are undisturbed.
        """
        calls = [(evaluator, key, version) for key, version in dataset_versions.items()]
        results = self._map_calls(worker.evaluate_model, calls, 1 if serial else None)
        return dict(zip(dataset_versions, results, strict=True))

    def set_allocation(self, allocation: ResourceAllocation) -> None:
        """Use `allocation` from now on. Workers are kept if their resources are the same."""
        has_fewer_workers = allocation.concurrent_runs < self.allocation.concurrent_runs
        has_other_placement = (
            allocation.bundles != self.allocation.bundles
            or allocation.placement_strategy != self.allocation.placement_strategy
        )
        if has_fewer_workers or has_other_placement:
            self.release_workers()
        self.allocation = allocation

    def update_concurrency(self, run_count: int) -> int:
        """Return how many runs may train now, and request nodes for up to `run_count` of them.

        Call this often while runs are queued, and `release_node_requests` afterwards.
        """
        return self.allocation.concurrent_runs

    def release_node_requests(self) -> None:  # noqa: B027 (only an outside cluster has any)
        """Withdraw the requests of `update_concurrency`."""

    @abstractmethod
    def list_nodes(self) -> list[NodeResources]:
        """Return the resources of each machine that is available now."""

    @abstractmethod
    def release_workers(self) -> None:
        """Stop the worker processes and free their resources. The next call starts new ones."""

    @abstractmethod
    def _run_training_requests(self, requests: list[TrainingRequest]) -> None:
        """Train `requests` until each has ended, and pass their reports to `monitor`."""

    @abstractmethod
    def _map_calls(
        self,
        function: Callable[..., Result],
        calls: list[tuple[Any, ...]],
        fixed_concurrency: int | None = None,
    ) -> list[Result]:
        """Return `function(device, artifact_store, *arguments)` for each tuple in `calls`.

        With `fixed_concurrency`, that many run at once, each on exactly one worker's cores.
        """

    @abstractmethod
    def _get_startup_seconds(self) -> float:
        """Return how long the current workers took to start."""
