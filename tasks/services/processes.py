"""Find and terminate process trees, including orphaned processes.

Run as a script, this module is the watchdog of `terminate_children_on_exit`. It therefore imports
nothing from the project.
"""

import os
import subprocess
import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

import psutil

WATCHDOG_VARIABLE = "PLANTLAB_GUARDED_BY"
TERMINATION_TIMEOUT_SECONDS = 8
WATCHDOG_TIMEOUT_SECONDS = 3


def find_processes_by_environment(variable: str, value: str) -> list[psutil.Process]:
    """Return the processes in whose environment `variable` equals `value`.

    Descendants inherit the variable, so this also finds processes whose parent has exited.
    """
    return [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get(variable) == value
    ]


def terminate_process_trees(
    roots: Iterable[psutil.Process | None], timeout_seconds: float = TERMINATION_TIMEOUT_SECONDS
) -> int:
    """Terminate `roots` and their descendants, and return the number of processes.

    Sends SIGTERM, then SIGKILL to those that are still alive after `timeout_seconds`.
    """
    processes = set()
    for root in filter(None, roots):
        with suppress(psutil.NoSuchProcess):
            processes |= {root, *root.children(recursive=True)}
    alive_processes = list(processes)
    for send_signal in (psutil.Process.terminate, psutil.Process.kill):
        for process in alive_processes:
            with suppress(psutil.NoSuchProcess):
                send_signal(process)
        _, alive_processes = psutil.wait_procs(alive_processes, timeout=timeout_seconds)
    return len(processes)


@contextmanager
def terminate_children_on_exit() -> Iterator[None]:
    """Terminate the processes started in the block when this process exits, even by SIGKILL."""
    token, _ = _start_watchdog()
    os.environ[WATCHDOG_VARIABLE] = token
    os.environ.setdefault("SPT_NOENV", "1")  # or Ray's process titles overwrite the environment
    try:
        yield
    finally:
        os.environ.pop(WATCHDOG_VARIABLE, None)


@cache
def _start_watchdog() -> tuple[str, subprocess.Popen[bytes]]:
    """Start the watchdog once. The cache keeps its `Popen`, and so its pipe, open until exit."""
    token = uuid.uuid4().hex
    process = subprocess.Popen(
        [sys.executable, "-I", __file__, token],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    return token, process


def _run_watchdog(token: str) -> None:
    sys.stdin.read()  # returns when the parent exits and the kernel closes the pipe
    children = find_processes_by_environment(WATCHDOG_VARIABLE, token)
    terminate_process_trees(children, WATCHDOG_TIMEOUT_SECONDS)


if __name__ == "__main__":
    _run_watchdog(sys.argv[1])
