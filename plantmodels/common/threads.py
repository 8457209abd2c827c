"""Idle-wait settings for the native thread pools, which read them once, when their library loads.

By default an idle pool thread spins for milliseconds before it sleeps. On a busy machine it spins
on the core that the thread it waits for needs, which multiplies both CPU time and wall time.
"""

import os

# One entry for each runtime. Setting any variable of an entry leaves that runtime to the user.
_WAIT_SETTINGS = (
    # OpenMP: torch, MKL, oneDNN, faiss, scikit-learn and Numba. In GNU's runtime, the spin count
    # overrides the policy.
    {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "0"},
    # OpenBLAS in NumPy, SciPy and OpenCV: 2**N cycles, where 4 is the minimum.
    {"OPENBLAS_THREAD_TIMEOUT": "4"},
    # OpenCV's own pool: iterations.
    {"OPENCV_THREAD_POOL_ACTIVE_WAIT_WORKER": "0", "OPENCV_THREAD_POOL_ACTIVE_WAIT_MAIN": "0"},
    # Numba prefers TBB where it is installed, which would be a second pool beside torch's.
    {"NUMBA_THREADING_LAYER_PRIORITY": "omp tbb workqueue"},
)


def limit_spin_waiting() -> None:
    """Set the wait variables of every runtime that the user has not configured."""
    for settings in _WAIT_SETTINGS:
        if not any(name in os.environ for name in settings):
            os.environ.update(settings)


def disable_default_onnx_thread_pool() -> None:
    """Give one thread to ONNX Runtime sessions that set no count, such as the quantizer's.

    Their pools spin, and no variable limits that. It is not applied on import, where it would
    slow the caller's own sessions.
    """
    os.environ.setdefault("ORT_INTRA_OP_NUM_THREADS", "1")


def get_wait_variables() -> dict[str, str]:
    """Return this process's wait variables, for workers that do not inherit its environment."""
    names = [name for settings in _WAIT_SETTINGS for name in settings]
    return {name: os.environ[name] for name in names if name in os.environ}
