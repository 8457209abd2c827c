"""Compile Numba kernels, and call them with tensors on torch's thread pool."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import torch
from torch import Tensor

# By default, Numba would also parallelize NumPy calls and try to fuse loops.
PARALLELIZE_ONLY_PRANGE: Any = {"numpy": False, "fusion": False}

compile_inline = numba.njit(error_model="numpy", forceinline=True)


def compile_kernel(function: Any) -> Callable[..., None]:
    """Decorate a kernel, which is compiled on first use for the dtype of its first argument.

    The caller passes contiguous tensors, and `function` receives them as flat arrays.
    """

    @cache
    def get_specialization(dtype: torch.dtype) -> Any:
        # The name gives each specialization its own cache file. Concurrent processes that add
        # different specializations to one file can mix them up.
        renamed = FunctionType(function.__code__, function.__globals__)
        renamed.__qualname__ = f"{function.__name__}-{dtype}-{_compute_source_hash()}"
        compiled = numba.njit(renamed, parallel=PARALLELIZE_ONLY_PRANGE.copy(), error_model="numpy")
        with suppress(RuntimeError):  # no cache directory is writable
            compiled.enable_caching()
        return compiled

    @wraps(function)
    def launch_kernel(*arguments: Any) -> None:
        _set_thread_count(torch.get_num_threads())
        get_specialization(arguments[0].dtype)(*map(_to_kernel_argument, arguments))

    return launch_kernel


def to_nhwc(tensor: Tensor) -> Tensor:
    """Convert (B, C, H, W) to contiguous (B, H, W, C). A channels-last `tensor` is not copied."""
    return tensor.permute(0, 2, 3, 1).contiguous()


def to_nchw(tensor: Tensor) -> Tensor:
    """Convert (B, H, W, C) to (B, C, H, W), as the output of an autograd function.

    It is detached, since autograd forbids in-place changes to an output that is a view.
    """
    return tensor.permute(0, 3, 1, 2).detach()


@cache
def _compute_source_hash() -> int:
    """Hash this package. Numba's cache detects changes only in a kernel's own file."""
    source_paths = sorted(Path(__file__).parent.glob("*.py"))
    return zlib.crc32(b"".join(path.read_bytes() for path in source_paths))


def _set_thread_count(thread_count: int) -> None:
    max_thread_count = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
    numba.set_num_threads(min(thread_count, max_thread_count))
    # Numba shares OpenMP with torch, and resets its thread count on initialization.
    if torch.get_num_threads() != thread_count:
        torch.set_num_threads(thread_count)


def _to_kernel_argument(argument: Any) -> Any:
    """Return a tensor as a flat array that shares its memory, with bf16 as uint16."""
    if not isinstance(argument, Tensor):
        return argument
    assert argument.is_contiguous()
    if argument.dtype == torch.bfloat16:
        argument = argument.view(torch.uint16)
    return argument.numpy(force=True).ravel()
