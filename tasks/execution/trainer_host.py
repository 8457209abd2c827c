"""Train the runs that share a GPU in one process, for `sweep.share_process`.

Each run keeps its Ray worker, which holds its resources and only relays its reports. Scheduling,
pruning and restarts are therefore the same as with a process for each run.
"""

import os
import queue
import threading
import traceback
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from plantmodels.common.errors import InfrastructureError
from plantmodels.common.memory import release_freed_memory
from plantmodels.training.inputs import TrainingData
from plantmodels.training.interleaving import InterleavedRun
from plantmodels.training.trainer import Trainer
from tasks.execution.devices import acquire_device
from tasks.execution.messages import RunReport, TrainingRequest
from tasks.execution.worker import create_failure_report, create_trainer, train_run
from tasks.planning.allocation import ResourceAllocation
from tasks.storage.artifact_store import ArtifactStore

REGISTRY_NAME = "plantlab-trainer-hosts"  # in the namespace of the driver's job
RELAY_TIMEOUT_SECONDS = 600  # after which a run whose worker has died is stopped
MAX_CONCURRENT_CALLS = 128


@contextmanager
def open_host_registry(artifact_store: ArtifactStore) -> Iterator[None]:
    """Let workers call `train_on_host` during the block. All hosts end with it."""
    node_id = ray.get_runtime_context().get_node_id()
    registry = _create_actor_class(_HostRegistry, node_id, name=REGISTRY_NAME).remote(
        artifact_store
    )
    try:
        yield
    finally:
        ray.kill(registry)


def train_on_host(
    request: TrainingRequest,
    allocation: ResourceAllocation,
    send_report: Callable[[RunReport], None],
    report_interval_seconds: float,
) -> RunReport:
    """Do what `train_run` does, in the host process of this worker's GPU."""
    gpu = (ray.get_runtime_context().get_node_id(), os.environ.get("CUDA_VISIBLE_DEVICES", ""))
    host: Any = ray.get(ray.get_actor(REGISTRY_NAME).get_host.remote(*gpu))
    run_id = uuid.uuid4().hex
    try:
        call = host.start_run.remote(run_id, request, allocation, report_interval_seconds)
        while True:
            report: Any = ray.get(call)
            if report.is_final:
                return report
            send_report(report)
            call = host.continue_run.remote(run_id)
    finally:
        host.stop_run.remote(run_id)


def _create_actor_class(actor_class: Any, node_id: str, **options: Any) -> Any:
    strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
    remote_class: Any = ray.remote(actor_class)
    return remote_class.options(num_cpus=0, scheduling_strategy=strategy, **options)


class _HostRegistry:
    """Owns one host for each GPU. A worker cannot, since an actor ends with its owner."""

    def __init__(self, artifact_store: ArtifactStore) -> None:
        self._artifact_store = artifact_store
        self._hosts: dict[tuple[str, str], Any] = {}

    def get_host(self, node_id: str, visible_devices: str) -> Any:
        gpu = (node_id, visible_devices)
        if gpu not in self._hosts:
            host_class = _create_actor_class(
                TrainerHost, node_id, max_restarts=-1, max_concurrency=MAX_CONCURRENT_CALLS
            )
            self._hosts[gpu] = host_class.remote(self._artifact_store, visible_devices)
        return self._hosts[gpu]


class _RunStopped(BaseException):
    """The run's worker needs no more reports. `train_run` does not report this as a failure."""


class _ReportChannel:
    """Passes a run's reports to its worker. The run waits for the worker's decision on each."""

    def __init__(self) -> None:
        self.reports: queue.SimpleQueue[RunReport] = queue.SimpleQueue()
        self.decisions: queue.SimpleQueue[bool] = queue.SimpleQueue()  # whether to continue

    def send_report(self, report: RunReport) -> None:
        self.reports.put(report)
        with suppress(queue.Empty):
            if self.decisions.get(timeout=RELAY_TIMEOUT_SECONDS):
                return
        raise _RunStopped


class TrainerHost:
    """The actor that trains the runs of one GPU, each on a thread."""

    def __init__(self, artifact_store: ArtifactStore, visible_devices: str) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible_devices
        self._artifact_store = artifact_store
        self._channels: dict[str, _ReportChannel] = {}
        self._retained_data: TrainingData | None = None  # so that the next run finds it preloaded

    def start_run(
        self,
        run_id: str,
        request: TrainingRequest,
        allocation: ResourceAllocation,
        report_interval_seconds: float,
    ) -> RunReport:
        """Start training `request`, and return its first report."""
        channel = self._channels[run_id] = _ReportChannel()

        def train_and_report() -> None:
            try:
                self._train_run(request, allocation, channel, report_interval_seconds)
            except BaseException:
                traceback.print_exc()
                os._exit(1)  # only a new process clears a CUDA error; every run restarts in it
            del self._channels[run_id]

        threading.Thread(target=train_and_report, daemon=True).start()
        return channel.reports.get()

    def continue_run(self, run_id: str) -> RunReport:
        """Return the run's next report. It raises KeyError if this process lacks the run."""
        channel = self._channels[run_id]
        channel.decisions.put(True)
        return channel.reports.get()

    def stop_run(self, run_id: str) -> None:
        """Stop the run at its current report, unless it has ended."""
        if channel := self._channels.get(run_id):
            channel.decisions.put(False)

    def _train_run(
        self,
        request: TrainingRequest,
        allocation: ResourceAllocation,
        channel: _ReportChannel,
        report_interval_seconds: float,
    ) -> None:
        os.environ.update(request.network_variables)
        torch.set_num_threads(allocation.cpus_per_worker)
        try:
            device = acquire_device(gpu_fraction=1 if allocation.gpus_per_worker else 0)
        except InfrastructureError as error:
            channel.reports.put(create_failure_report(error))
            return

        def open_trainer() -> nullcontext[Trainer]:
            trainer = create_trainer(device, self._artifact_store, request.spec)
            self._retained_data = trainer.data
            return nullcontext(trainer)

        with InterleavedRun(device) as run, suppress(_RunStopped):
            release_freed_memory()
            final_report = train_run(
                request,
                self._artifact_store,
                open_trainer,
                channel.send_report,
                report_interval_seconds,
                run,
            )
            channel.reports.put(final_report)
