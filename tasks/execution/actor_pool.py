"""A pool of Ray actors that starts them on demand and replaces those that die.

`ray.util.ActorPool` is not used, since it assigns work to actors that may never be scheduled.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from plantmodels.common.errors import InfrastructureError
from tasks.common.formatting import get_last_traceback_line
from tasks.execution.network_environment import get_network_variables
from tasks.execution.ray_worker import WorkerActor
from tasks.execution.resource_monitor import ResourceMonitor
from tasks.planning.allocation import ResourceAllocation
from tasks.storage.artifact_store import ArtifactStore

POLL_INTERVAL_SECONDS = 1
MAX_FAILED_STARTS_PER_WORKER = 3


class PoolTask(Protocol):
    """A sequence of calls on one actor. Its methods run in the driver."""

    def submit_call(self, actor: Any) -> ray.ObjectRef:
        """Make the first call on `actor`."""

    def handle_result(self, actor: Any, result: Any) -> ray.ObjectRef | None:
        """Take a call's `result`, and return the next call, or None if the task is done."""

    def handle_error(self, error: RayError) -> bool:
        """Take a call's `error`, and return whether to run the task again on another actor."""


@dataclass(eq=False)
class _Worker:
    """An actor, which is rank 0, and the placement group that holds all ranks of its runs."""

    actor: Any
    placement_group: PlacementGroup
    request_time: float
    has_started: bool = False


class ActorPool:
    """Keeps its actors between calls of `run_tasks`, so that they import torch only once."""

    def __init__(self, artifact_store: ArtifactStore) -> None:
        self.startup_seconds = 0.0  # of the first actor that became ready
        self._artifact_store = artifact_store
        self._workers: set[_Worker] = set()
        self._idle_workers: list[_Worker] = []
        self._pings: dict[ray.ObjectRef, _Worker] = {}  # workers that are not known to be ready
        self._pending: deque[PoolTask] = deque()
        self._running: dict[ray.ObjectRef, tuple[_Worker, PoolTask]] = {}
        self._failed_start_count = 0

    @property
    def task_count(self) -> int:
        """The number of tasks that are running or waiting."""
        return len(self._pending) + len(self._running)

    def run_tasks(
        self,
        tasks: Sequence[PoolTask],
        allocation: ResourceAllocation,
        get_concurrency: Callable[[int], int],
    ) -> None:
        """Run `tasks` in order, with at most `get_concurrency(task_count)` at a time."""
        self._pending = deque(tasks)
        try:
            self._schedule_tasks(allocation, get_concurrency)
        finally:  # after an exception, these would never become idle
            while self._running:
                _, (worker, _) = self._running.popitem()
                self._stop_worker(worker)

    def stop_actors(self) -> None:
        """Stop every actor, and free its placement group."""
        for worker in list(self._workers):
            self._stop_worker(worker)
        self._idle_workers.clear()
        self._pings.clear()

    def _schedule_tasks(
        self, allocation: ResourceAllocation, get_concurrency: Callable[[int], int]
    ) -> None:
        pending = self._pending
        running = self._running
        resource_monitor = ResourceMonitor(allocation)
        while pending or running:
            concurrency = min(get_concurrency(self.task_count), self.task_count)
            while len(self._workers) < concurrency:
                self._start_worker(allocation)
            while pending and self._idle_workers and len(running) < concurrency:
                call = pending[0].submit_call(self._idle_workers[-1].actor)
                running[call] = (self._idle_workers.pop(), pending.popleft())
            resource_monitor.check_resources(is_stalled=not running)

            ready_calls, _ = ray.wait([*running, *self._pings], timeout=POLL_INTERVAL_SECONDS)
            for call in ready_calls:
                if call in self._pings:
                    self._handle_ping(call, allocation)
                else:
                    self._handle_call(call)

    def _handle_call(self, call: ray.ObjectRef) -> None:
        worker, task = self._running[call]
        try:
            result = ray.get(call)
        except RayError as error:
            del self._running[call]
            self._stop_worker(worker)
            self._ping_idle_workers()  # they may have been on the same node
            if task.handle_error(error):
                self._pending.appendleft(task)
            return
        next_call = task.handle_result(worker.actor, result)
        del self._running[call]
        if next_call is None:
            self._idle_workers.append(worker)
        else:
            self._running[next_call] = (worker, task)

    def _start_worker(self, allocation: ResourceAllocation) -> None:
        placement_group = ray.util.placement_group(
            allocation.bundles, allocation.placement_strategy
        )
        actor_class: Any = ray.remote(WorkerActor)
        actor = actor_class.options(
            num_cpus=allocation.cpus_per_worker,
            num_gpus=allocation.gpus_per_worker,
            scheduling_strategy=PlacementGroupSchedulingStrategy(placement_group, 0),
        ).remote(self._artifact_store, get_network_variables())
        worker = _Worker(actor, placement_group, time.monotonic())
        self._workers.add(worker)
        self._pings[actor.ping.remote()] = worker

    def _stop_worker(self, worker: _Worker) -> None:
        self._workers.remove(worker)
        ray.util.remove_placement_group(worker.placement_group)  # kills every rank

    def _ping_idle_workers(self) -> None:
        while self._idle_workers:
            worker = self._idle_workers.pop()
            self._pings[worker.actor.ping.remote()] = worker

    def _handle_ping(self, ping: ray.ObjectRef, allocation: ResourceAllocation) -> None:
        worker = self._pings.pop(ping)
        try:
            ray.get(ping)
        except RayError as error:
            self._stop_worker(worker)
            if not worker.has_started:
                self._failed_start_count += 1
            if self._failed_start_count > MAX_FAILED_STARTS_PER_WORKER * allocation.concurrent_runs:
                raise InfrastructureError(
                    f"Ray's workers fail to start ({get_last_traceback_line(str(error))}); "
                    "check that every node has plantlab's dependencies, or see Ray's logs."
                ) from error
            return
        worker.has_started = True
        self._failed_start_count = 0
        self.startup_seconds = self.startup_seconds or time.monotonic() - worker.request_time
        self._idle_workers.append(worker)
