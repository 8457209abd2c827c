"""Tuning of glibc's allocator and Python's garbage collector for CPU workloads."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager

# Environment variables for a new process. By default glibc returns large freed blocks to the
# system, and the page faults at each training step cost up to a third of the throughput. A single
# arena lets a run in a new thread reuse the memory that the previous run freed.
MALLOC_TUNING_VARIABLES = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**34),
    "MALLOC_ARENA_MAX": "1",
}
# `mallopt` parameters, from malloc.h.
M_TRIM_THRESHOLD = -1
M_TOP_PAD = -2
M_MMAP_THRESHOLD = -3
M_MMAP_MAX = -4
DEFAULT_MMAP_MAX = 65536
MAX_OPTION_VALUE = 2**31 - 1
MEGABYTE = 2**20

FULL_GC_THRESHOLD = 1000


def release_freed_memory() -> None:
    """Collect garbage and trim the heap. Without this, a worker grows with every run."""
    gc.collect()
    if not gc.get_freeze_count():
        gc.freeze()  # later collections then skip the imported libraries' objects
    trim_heap()


def trim_heap() -> None:
    """Return the heap's free pages to the system. Does nothing without glibc."""
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if malloc_trim:
        malloc_trim(0)


def reduce_full_gc_frequency() -> None:
    """Raise the threshold for full collections, which take a quarter of the import time."""
    young_threshold, middle_threshold, _ = gc.get_threshold()
    gc.set_threshold(young_threshold, middle_threshold, FULL_GC_THRESHOLD)


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Keep freed blocks in this process's heap during the block, and trim the heap afterwards.

    This is `MALLOC_TUNING_VARIABLES` for a running process, without the limit on arenas.
    """
    _set_malloc_options({M_MMAP_MAX: 0, M_TRIM_THRESHOLD: MAX_OPTION_VALUE})
    try:
        yield
    finally:
        _set_malloc_options({M_MMAP_MAX: DEFAULT_MMAP_MAX, M_TRIM_THRESHOLD: 128 * MEGABYTE})
        trim_heap()


def retain_small_blocks() -> None:
    """Keep freed blocks of up to 32 MB in this process, since each decoded image needs several."""
    _set_malloc_options(
        {
            M_TRIM_THRESHOLD: 256 * MEGABYTE,
            M_TOP_PAD: 64 * MEGABYTE,
            M_MMAP_THRESHOLD: 32 * MEGABYTE,
        }
    )


def unmap_large_blocks() -> None:
    """Return Pillow's 16 MB blocks to the system when they are freed, in a long-lived process."""
    _set_malloc_options(
        {M_TRIM_THRESHOLD: 32 * MEGABYTE, M_TOP_PAD: MEGABYTE, M_MMAP_THRESHOLD: 8 * MEGABYTE}
    )


def _set_malloc_options(values_by_option: dict[int, int]) -> None:
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        for option, value in values_by_option.items():
            mallopt(option, value)
