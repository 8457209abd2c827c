"""Select the device, the precision and the batch limits, and detect support for kernels."""

import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import torch

from plantmodels.common.gpu_memory import get_usable_gpu_memory
from plantmodels.common.gpus import list_usable_gpus

REFERENCE_IMAGE_SIZE = 224
# At the reference size, the published networks need about 3 GB and 10 GB for these.
MICRO_BATCH_SIZES = {"cpu": 16, "cuda": 64}
DATASET_MEMORY_FRACTION = 0.1  # of a GPU's memory, which up to four runs share


def select_device() -> torch.device:
    """Return the first GPU if torch can use it, and otherwise the CPU."""
    return torch.device("cuda" if 0 in list_usable_gpus() else "cpu")


def get_device_name(device: torch.device) -> str:
    """Return the GPU's model name, or the number of CPU cores that torch uses."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    thread_count = torch.get_num_threads()
    return "1 CPU core" if thread_count == 1 else f"{thread_count} CPU cores"


def get_dataset_memory_limit(device: torch.device) -> float:
    """Return the bytes of decoded images that may be preloaded to `device`.

    It is 0 on a CPU, where all runs read the same memory map.
    """
    return DATASET_MEMORY_FRACTION * get_usable_gpu_memory(device) if device.type == "cuda" else 0


def get_default_micro_batch_size(device: torch.device, image_size: int) -> int:
    """Return the number of images per forward pass, inversely proportional to their area."""
    return max(2, MICRO_BATCH_SIZES[device.type] * REFERENCE_IMAGE_SIZE**2 // image_size**2)


def has_native_bf16(device: torch.device) -> bool:
    """Return whether `device` has bf16 instructions. Emulated bf16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


def uses_bf16(device: torch.device, precision: str) -> bool:
    """Return whether `precision` (`auto`, `bf16` or `float32`) means bf16 on `device`."""
    return precision == "bf16" or (precision == "auto" and has_native_bf16(device))


def create_autocast(device: torch.device, precision: str) -> torch.autocast:
    """Return a bf16 autocast context, which is disabled if `precision` means float32."""
    return torch.autocast(device.type, torch.bfloat16, enabled=uses_bf16(device, precision))


def supports_cpu_kernels(device: torch.device, bf16: bool) -> bool:
    """Return whether the Numba kernels can run on `device`. A GPU node need not have Numba."""
    if device.type != "cpu":
        return False
    instruction_set = "avx512_bf16" if bf16 else "avx2"
    return bool(torch.cpu.get_capabilities().get(instruction_set) and find_spec("numba"))


def supports_triton(device: torch.device) -> bool:
    """Return whether Triton kernels can run on `device`.

    They need an Ampere GPU or newer, and a C compiler and Python's headers for their launcher.
    """
    return bool(
        device.type == "cuda"
        and has_native_bf16(device)
        and find_spec("triton")
        and (shutil.which("gcc") or shutil.which("clang"))
        and Path(sysconfig.get_path("include"), "Python.h").exists()
    )
