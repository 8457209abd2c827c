"""Train several runs in one process, each on a thread and a CUDA stream of its own.

Processes that share a GPU are time-sliced, whereas the kernels of several streams run concurrently.
One thread at a time holds the process's lock and runs torch code, with its own random state. A run
therefore has the result that it would have alone.
"""

import gc
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from plantmodels.training.trainer import TrainingCallback


class _FairLock:
    """A lock that is granted in request order. `threading.Lock` would let one run starve others."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._thread_ids: deque[int] = deque()

    def acquire(self) -> None:
        thread_id = threading.get_ident()
        with self._condition:
            self._thread_ids.append(thread_id)
            self._condition.wait_for(lambda: self._thread_ids[0] == thread_id)

    def release(self) -> None:
        with self._condition:
            self._thread_ids.popleft()
            self._condition.notify_all()


_process_lock = _FairLock()
# `torch.cuda.Stream` cycles through a fixed pool. Two live runs must not share a stream, since the
# release of one's graph frees that stream's cuBLAS workspace.
_free_streams: list[torch.cuda.Stream] = []


class InterleavedRun:
    """The context in which a thread creates, fits and drops one trainer."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: torch.cuda.Stream | None = None

    def __enter__(self) -> "InterleavedRun":
        _process_lock.acquire()
        if self._device.type == "cuda":
            self._stream = _free_streams.pop() if _free_streams else torch.cuda.Stream(self._device)
            torch.cuda.set_stream(self._stream)
            # A graph's replay writes to its generator state on the device, so no two may share one.
            generator = torch.cuda.default_generators[self._stream.device_index]
            generator.graphsafe_set_state(generator.clone_state())
        return self

    def __exit__(self, *_exception_info: object) -> None:
        try:
            gc.collect()  # destroys this run's graphs before another takes the stream
            if self._stream:
                torch.cuda.set_stream(torch.cuda.default_stream(self._device))
                _free_streams.append(self._stream)
                torch.cuda.empty_cache()  # for the other processes on this GPU
        finally:
            _process_lock.release()

    @contextmanager
    def release_lock(self) -> Iterator[None]:
        """Let the other runs proceed during the block, which must launch no torch operation."""
        cpu_state = torch.get_rng_state()
        if self._stream:
            generator = torch.cuda.default_generators[self._stream.device_index]
            gpu_state = generator.graphsafe_get_state()
        _process_lock.release()
        try:
            yield
        finally:
            _process_lock.acquire()
            torch.set_rng_state(cpu_state)
            if self._stream:
                generator.graphsafe_set_state(gpu_state)

    def wait_for_stream(self) -> None:
        """Wait for this run's queued kernels, while the other runs queue theirs."""
        event = self._stream and self._stream.record_event()
        with self.release_lock():
            if event:
                event.synchronize()


class InterleavingCallback(TrainingCallback):
    """Lets the other runs proceed after each step of `run`, and while `callback` runs."""

    def __init__(self, run: InterleavedRun, callback: TrainingCallback) -> None:
        self._run = run
        self._callback = callback

    def on_step(self, progress: float) -> None:
        with self._run.release_lock():
            self._callback.on_step(progress)

    def on_steps_queued(self) -> None:
        self._run.wait_for_stream()

    def on_epoch(self, metrics: dict[str, float], progress: float) -> None:
        with self._run.release_lock():
            self._callback.on_epoch(metrics, progress)
