"""The executor that works on a pool of Ray actors, which it keeps from one stage to the next."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from plantmodels.common.errors import InfrastructureError, PlantlabError
from tasks.common.formatting import get_last_traceback_line
from tasks.execution.actor_pool import ActorPool
from tasks.execution.cluster import list_cluster_nodes
from tasks.execution.executor import Executor, Result
from tasks.execution.messages import RunReport, TrainingRequest
from tasks.execution.monitor import MAX_RESTARTS, RunMonitor
from tasks.execution.scaler import ClusterScaler
from tasks.planning.allocation import NodeResources, ResourceAllocation
from tasks.storage.artifact_store import ArtifactStore


class RayExecutor(Executor):
    """Runs calls concurrently on Ray, to which this process must be connected."""

    def __init__(
        self,
        allocation: ResourceAllocation,
        artifact_store: ArtifactStore,
        monitor: RunMonitor,
        shares_idle_cores: bool = False,
        scaler: ClusterScaler | None = None,
    ) -> None:
        """Create the executor.

        Args:
            shares_idle_cores: A finalist takes the cores of workers that become idle, and a
                call those that are idle when it starts. All workers must be on one machine.
            scaler: For a cluster that nodes may join.
        """
        super().__init__(allocation, artifact_store, monitor)
        self._pool = ActorPool(artifact_store)
        self._shares_idle_cores = shares_idle_cores
        self._scaler = scaler

    def update_concurrency(self, run_count: int) -> int:
        """Extend `allocation` to the nodes that have joined, and return its concurrency."""
        if self._scaler:
            self.allocation = self._scaler.update_allocation(self.allocation, run_count)
        return self.allocation.concurrent_runs

    def release_node_requests(self) -> None:
        """Withdraw what was requested from the autoscaler."""
        if self._scaler:
            self._scaler.release_requests()

    def list_nodes(self) -> list[NodeResources]:
        """Return the resources of the cluster's live nodes."""
        return list(list_cluster_nodes().values())

    def release_workers(self) -> None:
        """Stop the pool's actors."""
        self._pool.stop_actors()

    def _run_training_requests(self, requests: list[TrainingRequest]) -> None:
        tasks = []
        for request in requests:
            # Threads change the rounding, and a study's runs must repeat exactly.
            count_threads = partial(self._count_threads, is_fixed=request.spec.stage != "confirm")
            tasks.append(_TrainingTask(request, self, count_threads))
        try:
            self._pool.run_tasks(tasks, self.allocation, self.update_concurrency)
        finally:
            self.release_node_requests()

    def _map_calls(
        self,
        function: Callable[..., Result],
        calls: list[tuple[Any, ...]],
        fixed_concurrency: int | None = None,
    ) -> list[Result]:
        count_threads = partial(self._count_threads, is_fixed=fixed_concurrency is not None)
        tasks = [_FunctionTask(function, arguments, count_threads) for arguments in calls]
        concurrent_runs = fixed_concurrency or self.allocation.concurrent_runs
        self._pool.run_tasks(tasks, self.allocation, lambda _: concurrent_runs)
        return [task.result for task in tasks]

    def _count_threads(self, is_fixed: bool) -> int:
        if is_fixed or not self._shares_idle_cores:
            return self.allocation.cpus_per_worker
        return self.allocation.count_threads(self._pool.task_count)

    def _get_startup_seconds(self) -> float:
        return self._pool.startup_seconds


class _TrainingTask:
    """A `PoolTask` that trains one run, and restarts it from its checkpoint if it crashes."""

    def __init__(
        self, request: TrainingRequest, executor: Executor, count_threads: Callable[[], int]
    ) -> None:
        self._request = request
        self._executor = executor
        self._monitor = executor.monitor
        self._count_threads = count_threads
        self._crash_count = 0

    def submit_call(self, actor: Any) -> ray.ObjectRef:
        self._monitor.start_run(self._request.spec)
        return actor.start_training.remote(self._request, self._executor.allocation)

    def handle_result(self, actor: Any, result: RunReport) -> ray.ObjectRef | None:
        self._monitor.handle_report(self._request.spec, result)
        return None if result.is_final else actor.get_next_report.remote(self._count_threads())

    def handle_error(self, error: RayError) -> bool:
        self._crash_count += 1
        if self._crash_count > MAX_RESTARTS:
            world_size = self._executor.allocation.world_size
            self._monitor.handle_restart_limit(self._request.spec, str(error), world_size)
            return False
        self._monitor.handle_restart(self._request.spec)
        self._request = replace(self._request, is_restart=True)
        return True


class _FunctionTask:
    """A `PoolTask` that calls one worker function, and calls it again if the actor dies."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        count_threads: Callable[[], int],
    ) -> None:
        self.result: Any = None
        self._function = function
        self._arguments = arguments
        self._count_threads = count_threads
        self._crash_count = 0

    def submit_call(self, actor: Any) -> ray.ObjectRef:
        return actor.call_function.remote(self._function, self._arguments, self._count_threads())

    def handle_result(self, actor: Any, result: Any) -> None:
        self.result = result

    def handle_error(self, error: RayError) -> bool:
        if isinstance(error, RayTaskError):  # the function raised, and would raise again
            # Ray's wrapper has a traceback as its message, which users should not see.
            raise (error.cause if isinstance(error.cause, PlantlabError) else error) from None
        self._crash_count += 1
        if self._crash_count > MAX_RESTARTS:
            raise InfrastructureError(
                f"A worker died {self._crash_count} times in {self._function.__name__} "
                f"({get_last_traceback_line(str(error))}); free some memory, or see Ray's logs."
            ) from error
        return True
