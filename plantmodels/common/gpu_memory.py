"""Measure a GPU's memory, and retry with a smaller batch when it runs out."""

from collections.abc import Callable
from typing import TypeVar

import torch

from plantmodels.common.errors import PlantlabError

Result = TypeVar("Result")


def get_usable_gpu_memory(device: torch.device) -> float:
    """Return the bytes that this process could hold on `device`, including those it holds."""
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    allowed_bytes = total_bytes * torch.cuda.get_per_process_memory_fraction()
    return min(free_bytes + torch.cuda.memory_reserved(device), allowed_bytes)


def retry_on_out_of_memory(
    operation: Callable[[int], Result], batch_size: int, min_batch_size: int
) -> tuple[Result, int]:
    """Call `operation(batch_size)`, halving `batch_size` after each out-of-memory error.

    Returns the result and the batch size that succeeded.

    Raises:
        PlantlabError: `min_batch_size` does not fit either.
    """
    while True:
        try:
            return operation(batch_size), batch_size
        except torch.OutOfMemoryError:
            pass  # the traceback holds the failed attempt's tensors until this block ends
        if batch_size <= min_batch_size:
            raise PlantlabError(
                f"The GPU is out of memory even at batch size {batch_size}; lower image_size, "
                "choose a smaller network, or raise sweep.gpus_per_trial if it is below 1."
            )
        batch_size = max(min_batch_size, batch_size // 2)
        torch.cuda.empty_cache()
