"""Determine whether the installed torch build can run kernels on a GPU."""

import re
import warnings
from collections.abc import Sequence

import torch

from plantmodels.common.errors import InfrastructureError


def is_capability_supported(capability: tuple[int, int], architectures: Sequence[str]) -> bool:
    """Return whether one of `architectures`, as in `torch.cuda.get_arch_list`, runs on a GPU.

    A binary (`sm_80`) runs on the same major version, from its own minor version on. PTX
    (`compute_80`) is compiled by the driver for any later GPU. The suffix `a` restricts either
    to that exact capability, and the suffix `f` restricts PTX to its major version.
    """
    for kind, major, minor, suffix in re.findall(
        r"(sm|compute)_(\d+)(\d)([af]?)", " ".join(architectures)
    ):
        target = (int(major), int(minor))
        if capability < target or (suffix == "a" and capability != target):
            continue
        if capability[0] == target[0] or (kind == "compute" and not suffix):
            return True
    return False


def diagnose_gpu(index: int = 0) -> str | None:
    """Return why torch cannot use the visible GPU at `index`, or None if it can.

    Creates no CUDA context, and so takes no GPU memory.
    """
    build = f"torch {torch.__version__}"
    if not torch.backends.cuda.is_built():
        return f"{build} is built without CUDA; install a CUDA build of torch"
    # torch reports a driver fault, and an unsupported architecture, only as a warning.
    with warnings.catch_warnings(action="ignore"):
        try:
            torch.cuda.init()
            capability = torch.cuda.get_device_capability(index)
        except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
            return (
                f"{build} cannot initialize CUDA ({_summarize_error(error)}); check the driver, "
                "CUDA_VISIBLE_DEVICES and, in a container, its GPU access"
            )
    architectures = torch.cuda.get_arch_list()
    if torch.version.hip or is_capability_supported(capability, architectures):
        return None
    return (
        f"{torch.cuda.get_device_name(index)} has compute capability "
        f"{capability[0]}.{capability[1]}, and {build} has kernels only for "
        f"{', '.join(architectures)}; install a build of torch for this GPU"
    )


def list_usable_gpus() -> list[int]:
    """Return the indices of the visible GPUs that torch can use."""
    if not torch.cuda.is_available():
        return []
    return [index for index in range(torch.cuda.device_count()) if diagnose_gpu(index) is None]


def acquire_gpu(host: str, memory_fraction: float | None = None, index: int = 0) -> torch.device:
    """Make GPU `index` this thread's current device, and return it once a kernel has run on it.

    This process may then use `memory_fraction` of its memory.

    Raises:
        InfrastructureError: The GPU is unusable. The message names `host` and the cause.
    """
    cause = diagnose_gpu(index)
    if cause is None:
        try:
            torch.cuda.set_device(index)
            torch.ones(1, device="cuda").item()
        except RuntimeError as error:
            cause = f"a test kernel failed ({_summarize_error(error)}); check `nvidia-smi` there"
    if cause:
        raise InfrastructureError(
            f"The GPU assigned to a worker on {host} is unusable: {cause}. "
            "To train on the CPU, set sweep.gpus_per_trial=0."
        )
    if memory_fraction is not None:
        torch.cuda.set_per_process_memory_fraction(memory_fraction)
    return torch.device("cuda")


def _summarize_error(error: Exception) -> str:
    """Return the first sentence of a CUDA error, without torch's debugging advice."""
    return re.split(r"\.\s|\n", str(error).strip(), maxsplit=1)[0].rstrip(".")
