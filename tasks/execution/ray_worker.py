"""The entry points of Ray's worker processes: the Tune trainable and the pool's actor."""

import os
import queue
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import ray
import torch

from plantmodels.common.memory import release_freed_memory
from plantmodels.training.distributed import DistributedContext
from plantmodels.training.inputs import TrainingData
from plantmodels.training.trainer import Trainer
from tasks.execution.devices import acquire_device
from tasks.execution.distributed import open_rank_zero_trainer
from tasks.execution.messages import RunReport, TrainingRequest
from tasks.execution.peer_gpus import expose_peer_gpus
from tasks.execution.trainer_host import train_on_host
from tasks.execution.worker import MIN_REPORT_INTERVAL_SECONDS, create_trainer, train_run
from tasks.planning.allocation import ResourceAllocation
from tasks.storage.artifact_store import ArtifactStore

MAX_PROGRESS_REPORTS_PER_SECOND = 1.0  # from all runs together

_retained_data: list[TrainingData] = []  # the last run's, so that the next finds it preloaded


def train_trial(
    config: dict[str, Any], artifact_store: ArtifactStore, allocation: ResourceAllocation
) -> None:
    """Train one search trial. This is Tune's trainable, and `config` comes from the searcher."""
    from ray import tune  # a pool actor does not pay for this import

    def send_report(report: RunReport) -> None:
        tune.report(report.to_tune_result())  # waits for the driver; exits if the trial is pruned

    allocation = replace(allocation, concurrent_runs=config["concurrent_runs"])  # nodes may join
    send_report(_train_on_ray(config["request"], artifact_store, allocation, send_report))


class WorkerActor:
    """One process of an `ActorPool`."""

    def __init__(
        self, artifact_store: ArtifactStore, network_variables: dict[str, str] | None = None
    ) -> None:
        os.environ.update(network_variables or {})
        self._artifact_store = artifact_store
        self._reports: queue.SimpleQueue[RunReport | BaseException] = queue.SimpleQueue()
        self._thread_count = 1  # what the current run is to use from its next report on

    def ping(self) -> None:
        """Return once the actor is ready for work."""

    def call_function(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], thread_count: int
    ) -> Any:
        """Call a function of `tasks.execution.worker` on this actor's device."""
        device = _prepare_process()
        torch.set_num_threads(thread_count)
        return function(device, self._artifact_store, *arguments)

    def start_training(self, request: TrainingRequest, allocation: ResourceAllocation) -> RunReport:
        """Start training on a thread, and return the first report."""

        def send_report(report: RunReport) -> None:
            self._reports.put(report)
            if self._thread_count != torch.get_num_threads():
                torch.set_num_threads(self._thread_count)  # applies to the calling thread

        def train_and_report() -> None:
            try:
                final_report = _train_on_ray(request, self._artifact_store, allocation, send_report)
                self._reports.put(final_report)
            except BaseException as error:
                self._reports.put(error)

        self._thread_count = allocation.cpus_per_worker
        threading.Thread(target=train_and_report, daemon=True).start()
        return self.get_next_report(self._thread_count)

    def get_next_report(self, thread_count: int) -> RunReport:
        """Wait for the next report of the current run, or raise the exception that ended it.

        After that report, the run computes on `thread_count` threads.
        """
        self._thread_count = thread_count
        report = self._reports.get()
        if isinstance(report, BaseException):
            raise report
        return report


def _train_on_ray(
    request: TrainingRequest,
    artifact_store: ArtifactStore,
    allocation: ResourceAllocation,
    send_report: Callable[[RunReport], None],
) -> RunReport:
    interval_seconds = max(
        MIN_REPORT_INTERVAL_SECONDS, allocation.concurrent_runs / MAX_PROGRESS_REPORTS_PER_SECOND
    )
    if allocation.shares_process:
        return train_on_host(request, allocation, send_report, interval_seconds)
    create_rank_trainer = partial(_create_rank_trainer, artifact_store, request)
    open_trainer = partial(open_rank_zero_trainer, allocation, create_rank_trainer)
    return train_run(request, artifact_store, open_trainer, send_report, interval_seconds)


def _create_rank_trainer(
    artifact_store: ArtifactStore, request: TrainingRequest, distributed: DistributedContext
) -> Trainer:
    os.environ.update(request.network_variables)
    trainer = create_trainer(_prepare_process(), artifact_store, request.spec, distributed)
    _retained_data[:] = [trainer.data]
    return trainer


def _prepare_process() -> torch.device:
    """Free the previous call's memory, apply Ray's resource assignment, and return the device."""
    release_freed_memory()
    resources = ray.get_runtime_context().get_assigned_resources()
    torch.set_num_threads(max(1, int(resources.get("CPU", 1))))
    gpu_fraction = resources.get("GPU", 0)  # Ray leaves every GPU visible if this is 0
    device = acquire_device(gpu_fraction, expose_peer_gpus() if gpu_fraction == 1 else 0)
    torch.cuda.empty_cache()
    return device
