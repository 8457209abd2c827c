"""The executor that works in the driver process, on one device and without Ray."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from plantmodels.common.memory import retain_freed_memory
from plantmodels.training.trainer import Trainer
from tasks.execution.devices import acquire_device, detect_local_resources, detect_usable_gpus
from tasks.execution.executor import Executor, Result
from tasks.execution.messages import TrainingRequest
from tasks.execution.worker import create_trainer, train_run
from tasks.planning.allocation import NodeResources
from tasks.runs.spec import RunSpec


class LocalExecutor(Executor):
    """Runs one call at a time in this process."""

    def list_nodes(self) -> list[NodeResources]:
        """Return this machine's resources."""
        return [detect_local_resources()]

    def release_workers(self) -> None:
        """Return the GPU memory that torch has cached."""
        torch.cuda.empty_cache()

    def _run_training_requests(self, requests: list[TrainingRequest]) -> None:
        for request in requests:
            self.monitor.start_run(request.spec)
            send_report = partial(self.monitor.handle_report, request.spec)
            open_trainer = partial(self._open_trainer, request.spec)
            send_report(train_run(request, self.artifact_store, open_trainer, send_report))

    def _map_calls(
        self,
        function: Callable[..., Result],
        calls: list[tuple[Any, ...]],
        fixed_concurrency: int | None = None,
    ) -> list[Result]:
        with self._open_device() as device:
            return [function(device, self.artifact_store, *arguments) for arguments in calls]

    def _get_startup_seconds(self) -> float:
        return 0.0

    @contextmanager
    def _open_trainer(self, spec: RunSpec) -> Iterator[Trainer]:
        with self._open_device() as device:
            yield create_trainer(device, self.artifact_store, spec)

    @contextmanager
    def _open_device(self) -> Iterator[torch.device]:
        """Configure this process as a worker, and restore its settings after the block."""
        gpu_fraction = self.allocation.gpus_per_worker
        gpu_index = detect_usable_gpus()[0] if gpu_fraction else 0
        with retain_freed_memory(), ExitStack() as stack:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(self.allocation.cpus_per_worker)
            if gpu_fraction:
                stack.enter_context(torch.cuda.device(gpu_index))
                memory_fraction = torch.cuda.get_per_process_memory_fraction()
                stack.callback(torch.cuda.set_per_process_memory_fraction, memory_fraction)
            yield acquire_device(gpu_fraction, gpu_index)
