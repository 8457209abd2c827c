"""Query NVIDIA's hardware and driver without torch, which cannot tell why it finds no GPU."""

import ctypes
import subprocess
from contextlib import suppress
from pathlib import Path

NVIDIA_VENDOR_ID = "0x10de"
DISPLAY_CLASS_PREFIX = "0x03"
PCI_DEVICES_DIRECTORY = Path("/sys/bus/pci/devices")
QUERY_TIMEOUT_SECONDS = 20


def count_pci_gpus() -> int:
    """Return the number of NVIDIA GPUs on the PCI bus. A container sees the host's."""
    gpu_count = 0
    for directory in PCI_DEVICES_DIRECTORY.glob("*"):
        with suppress(OSError):
            is_nvidia = (directory / "vendor").read_text().strip() == NVIDIA_VENDOR_ID
            if is_nvidia and (directory / "class").read_text().startswith(DISPLAY_CLASS_PREFIX):
                gpu_count += 1
    return gpu_count


def has_gpu_device_files() -> bool:
    """Return whether this machine or container has been given a GPU's device file."""
    return any(Path("/dev").glob("nvidia[0-9]*"))


def query_driver_release() -> str | None:
    """Return the driver's release, such as 580.65.06, or None if `nvidia-smi` lists no GPU."""
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        output = subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=QUERY_TIMEOUT_SECONDS
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return output.strip().partition("\n")[0] or None


def query_driver_cuda_version() -> tuple[int, int] | None:
    """Return the newest CUDA version that the driver supports, or None without its library."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    if library.cuDriverGetVersion(ctypes.byref(version)) != 0 or not version.value:
        return None
    return version.value // 1000, version.value % 1000 // 10
