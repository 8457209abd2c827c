"""Check this machine's driver, and that each GPU runs torch's, bf16 and Triton kernels."""

import os
import shutil
import sysconfig
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from plantmodels.common.gpus import diagnose_gpu, list_usable_gpus
from plantmodels.common.hardware import has_native_bf16, supports_triton
from tasks.common.environment import override_variables
from tasks.diagnostics import nvidia
from tasks.diagnostics.results import NO_GPU_RESULT, CheckContext, CheckResult, Status

MAX_BF16_RELATIVE_ERROR = 0.02  # bf16 rounds to 8 significant bits, which is 0.004
CONTAINER_REMEDY = "start it with `--gpus all`, or with NVIDIA_VISIBLE_DEVICES=all"


def check_driver(context: CheckContext) -> Iterator[CheckResult]:
    """Check that torch initializes CUDA, if this machine has a GPU."""
    yield diagnose_driver()


def check_architectures(context: CheckContext) -> Iterator[CheckResult]:
    """Check that the torch wheel has kernels for each GPU, and run one there."""
    if not torch.cuda.is_available():
        yield NO_GPU_RESULT
        return
    for index in range(torch.cuda.device_count()):
        cause = diagnose_gpu_kernels(index)
        if cause:
            yield CheckResult(Status.FAILED, f"{cause}.", f"GPU {index}")
            continue
        properties = torch.cuda.get_device_properties(index)
        message = (
            f"{properties.name}, {properties.total_memory / 2**30:.0f} GiB, compute capability "
            f"{properties.major}.{properties.minor}; the wheel has "
            f"{', '.join(torch.cuda.get_arch_list())}."
        )
        yield CheckResult(Status.PASSED, message, f"GPU {index}")


def check_bf16(context: CheckContext) -> Iterator[CheckResult]:
    """Check a bf16 convolution and matrix product on each GPU, or else on the CPU."""
    devices = [torch.device("cuda", index) for index in list_usable_gpus()] or [torch.device("cpu")]
    native_devices = [device for device in devices if _has_native_bf16(device)]
    for device in native_devices:
        relative_error = measure_bf16_error(device)
        if not relative_error <= MAX_BF16_RELATIVE_ERROR:
            message = (
                f"bf16 on {device} differs from float32 by {relative_error:.1%}; set "
                "train.precision=float32, and update the driver."
            )
            yield CheckResult(Status.FAILED, message)
            return
    if native_devices == devices:
        yield CheckResult(Status.PASSED, f"Agrees with float32 on {_format_devices(devices)}.")
        return
    other_devices = [device for device in devices if device not in native_devices]
    message = f"No bf16 instructions on {_format_devices(other_devices)}, so float32 is used there."
    if other_devices[0].type == "cpu":
        yield CheckResult(Status.SKIPPED, message)
    else:
        yield CheckResult(Status.WARNING, f"{message} bf16 needs an Ampere GPU or newer.")


def check_triton(context: CheckContext) -> Iterator[CheckResult]:
    """Compile PLTransformer's attention kernel, and compare its output with the reference."""
    devices = [torch.device("cuda", index) for index in list_usable_gpus()]
    if not devices:
        yield NO_GPU_RESULT
        return
    device = next(filter(_has_native_bf16, devices), None)
    if device is None:
        yield CheckResult(Status.SKIPPED, "The Triton kernels need an Ampere GPU or newer.")
        return
    torch.cuda.set_device(device)
    if not supports_triton(device):
        message = f"Training falls back to slower kernels: {describe_missing_triton_tools()}."
        yield CheckResult(Status.FAILED, message)
        return
    # With an empty cache, Triton must run the C compiler.
    with (
        tempfile.TemporaryDirectory() as cache_directory,
        override_variables({"TRITON_CACHE_DIR": cache_directory}),
    ):
        relative_error = measure_triton_error(device)
    if relative_error <= MAX_BF16_RELATIVE_ERROR:
        yield CheckResult(Status.PASSED, f"Compiled a kernel, and ran it on {device}.")
    else:
        message = (
            f"A kernel on {device} differs from its reference by {relative_error:.1%}; install "
            "the Triton version that torch requires."
        )
        yield CheckResult(Status.FAILED, message)


def diagnose_driver() -> CheckResult:
    """Return the state of this machine's driver, with the remedy if torch cannot use it."""
    build = f"torch {torch.__version__}"
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices in ("", "-1"):
        return CheckResult(Status.SKIPPED, "CUDA_VISIBLE_DEVICES hides every GPU.")
    release = nvidia.query_driver_release()
    cuda_version = nvidia.query_driver_cuda_version()
    driver = f"Driver {release}" if release else "The driver"
    if cuda_version:
        driver += f" (CUDA {cuda_version[0]}.{cuda_version[1]})"
    if torch.cuda.is_available():
        gpu_count = torch.cuda.device_count()
        gpus = "1 GPU" if gpu_count == 1 else f"{gpu_count} GPUs"
        return CheckResult(Status.PASSED, f"{driver} runs {build} on {gpus}.")

    if not (release or nvidia.has_gpu_device_files()):
        if not nvidia.count_pci_gpus():
            return CheckResult(Status.SKIPPED, f"No NVIDIA GPU; {build} trains on the CPU.")
        message = (
            "The PCI bus has an NVIDIA GPU that is not accessible, so training is on the CPU. To "
            f"use it, install NVIDIA's driver; in a container, {CONTAINER_REMEDY}."
        )
        return CheckResult(Status.WARNING, message)

    if cuda_version is None:
        message = (
            "A GPU is present, but libcuda.so.1 cannot be loaded; add the driver's library "
            "directory to LD_LIBRARY_PATH (/usr/local/nvidia/lib64 on GKE). In a container, "
            "NVIDIA_DRIVER_CAPABILITIES must include `compute`."
        )
    elif not torch.version.cuda:
        message = (
            f"{driver} has a GPU, but {build} is built without CUDA; "
            f"{_format_install_remedy(cuda_version)}."
        )
    elif cuda_version[0] < int(torch.version.cuda.partition(".")[0]):
        message = (
            f"{driver} is too old for {build}, which is built for CUDA {torch.version.cuda}; "
            f"{_format_install_remedy(cuda_version)}."
        )
    else:
        message = f"{driver} is installed, but {diagnose_gpu()}."
    return CheckResult(Status.FAILED, message)


def diagnose_gpu_kernels(index: int) -> str | None:
    """Return why no kernel runs on the visible GPU at `index`, or None if one does."""
    cause = diagnose_gpu(index)
    if cause:
        return cause
    try:
        torch.ones(1, device=torch.device("cuda", index)).item()
    except RuntimeError as error:
        first_line = str(error).strip().partition("\n")[0]
        return f"A test kernel failed ({first_line}); check `nvidia-smi` for other processes"
    return None


def describe_missing_triton_tools() -> str:
    """Name each missing requirement of `supports_triton`, with its remedy."""
    causes = []
    if not find_spec("triton"):
        causes.append("Triton is not installed (run `make install`)")
    if not (shutil.which("gcc") or shutil.which("clang")):
        causes.append("no C compiler is on PATH (install gcc and libc6-dev)")
    header_path = Path(sysconfig.get_path("include"), "Python.h")
    if not header_path.exists():
        causes.append(f"{header_path} is missing (install python3-dev)")
    return "; ".join(causes)


def measure_bf16_error(device: torch.device) -> float:
    """Return the error of bf16 on `device`, relative to float32 on the CPU."""

    def compute_output(images: Tensor, weights: Tensor) -> Tensor:
        features = torch.nn.functional.conv2d(images, weights)
        return features @ features.mT

    generator = torch.Generator().manual_seed(0)
    images = torch.randn(2, 16, 18, 18, generator=generator)
    weights = torch.randn(16, 16, 3, 3, generator=generator)
    with torch.autocast(device.type, torch.bfloat16):
        output = compute_output(images.to(device), weights.to(device))
    return _compute_relative_error(output, compute_output(images, weights))


def measure_triton_error(device: torch.device) -> float:
    """Return the error of the Triton attention on `device`, relative to `unfold` on the CPU."""
    from plantmodels.kernels import gpu_attention  # imports Triton
    from plantmodels.networks.pltransformer.unfold_attention import compute_unfold_attention

    dilations = (1, 2, 3)
    qkv = torch.randn(1, 4, 4, 3, 3, 24, generator=torch.Generator().manual_seed(0))
    query, key, value = qkv.unbind(3)
    head_dilations = gpu_attention.create_head_dilations(dilations, qkv.shape[4], device)
    output = gpu_attention.compute_gpu_attention(qkv.to(device), head_dilations)
    return _compute_relative_error(output, compute_unfold_attention(query, key, value, dilations))


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    return ((actual.float().cpu() - expected).norm() / expected.norm()).item()


def _has_native_bf16(device: torch.device) -> bool:
    # `has_native_bf16` describes the current GPU, whatever the index of `device`.
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        return has_native_bf16(device)


def _format_devices(devices: list[torch.device]) -> str:
    return ", ".join("the CPU" if device.type == "cpu" else str(device) for device in devices)


def _format_install_remedy(driver_cuda_version: tuple[int, int]) -> str:
    """Return how to get a torch wheel and a driver that match."""
    if driver_cuda_version >= (13, 0):
        return "run `make install TORCH_BACKEND=pypi` (see docs/install.md)"
    if driver_cuda_version >= (12, 0):
        return (
            "run `make install TORCH_BACKEND=cu126` (cu128 for a Blackwell GPU; see "
            "docs/install.md), or update the driver"
        )
    return "update the driver to one for CUDA 12 or later (see docs/install.md)"
