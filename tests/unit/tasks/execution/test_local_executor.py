"""The local executor's choice of device, with CUDA's device selection simulated."""

from contextlib import contextmanager

import torch

from tasks.execution import devices, local_executor
from tasks.planning.allocation import ResourceAllocation


def test_first_usable_gpu_is_selected_and_checked(monkeypatch):
    current_indices = []

    @contextmanager
    def select_gpu(index):
        current_indices.append(index)
        yield
        current_indices.pop()

    def describe_gpu(host, memory_fraction, index):
        return {"checked": index, "current": current_indices[-1]}

    monkeypatch.setattr(local_executor, "detect_usable_gpus", lambda: [2, 3])
    monkeypatch.setattr(devices, "acquire_gpu", describe_gpu)
    monkeypatch.setattr(torch.cuda, "device", select_gpu)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda: 1.0)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda fraction: None)
    executor = local_executor.LocalExecutor(
        ResourceAllocation(1, 1, 1), artifact_store=None, monitor=None
    )

    (device,) = executor._map_calls(lambda device, store: device, [()])

    assert device == {"checked": 2, "current": 2}
    assert current_indices == []
