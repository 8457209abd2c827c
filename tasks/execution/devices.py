"""Detect this machine's resources, and select the device of a process."""

import logging
import os
import shutil
import socket
from functools import cache

import psutil
import torch

from plantmodels.common.gpus import acquire_gpu, diagnose_gpu, list_usable_gpus
from tasks.planning.allocation import NodeResources

logger = logging.getLogger(__name__)

USABLE_GPU_MEMORY_FRACTION = 0.85  # the rest holds each process's CUDA context


@cache
def detect_usable_gpus() -> list[int]:
    """Return the indices of the GPUs that torch can use, and warn once about the others."""
    usable_indices = list_usable_gpus()
    if usable_indices:
        for index in sorted({*range(torch.cuda.device_count())} - {*usable_indices}):
            logger.warning("GPU %d is not used: %s.", index, diagnose_gpu(index))
    elif shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        logger.warning("No GPU is usable, so training is on the CPU: %s.", diagnose_gpu())
    return usable_indices


def detect_local_resources() -> NodeResources:
    """Return this machine's resources, within the CPU affinity and quota of this process."""
    from joblib import cpu_count  # only the driver needs it

    return {
        "CPU": cpu_count(),
        "GPU": len(detect_usable_gpus()),
        "memory": psutil.virtual_memory().available,
    }


def acquire_device(gpu_fraction: float, gpu_index: int = 0) -> torch.device:
    """Return the CPU if `gpu_fraction` is 0, and otherwise GPU `gpu_index`, made current."""
    if not gpu_fraction:
        return torch.device("cpu")
    # Ray does not enforce a fractional GPU, so one run could exhaust the others' memory.
    memory_fraction = gpu_fraction * USABLE_GPU_MEMORY_FRACTION if gpu_fraction < 1 else None
    return acquire_gpu(socket.gethostname(), memory_fraction, gpu_index)
