"""Observe and end the processes that a test or benchmark has started."""

import re
import time
from contextlib import suppress

import psutil

from tests.support.fork_server import find_fork_pid

# With this variable, Python lists each module that it imports on standard error.
IMPORT_LOG_VARIABLES = {"PYTHONPROFILEIMPORTTIME": "1"}


def get_process_tree(pid):
    """Return the process `pid`, followed by its descendants, with the fork of each proxy."""
    root = psutil.Process(pid)
    processes = [root, *root.children(recursive=True)]
    for process in list(processes):
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            if fork_pid := find_fork_pid(process):
                processes += get_process_tree(fork_pid)
    return list(dict.fromkeys(processes))


def find_script_process(pid):
    """Return the process `pid`, or its fork if it is a proxy of the fork server."""
    return psutil.Process(find_fork_pid(psutil.Process(pid)) or pid)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for_exit(processes, timeout_seconds):
    """Wait for `processes` to exit, and return those still alive after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        live_processes = [process for process in processes if is_alive(process)]
        if not live_processes or time.monotonic() >= deadline:
            return live_processes
        time.sleep(0.1)


def kill_processes(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def filter_by_command_line(processes, substring):
    matches = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if substring in " ".join(process.cmdline()):
                matches.append(process)
    return matches


def filter_busy_ray_workers(processes):
    """Return the Ray workers among `processes` that host an actor or run a task."""
    idle_workers = filter_by_command_line(processes, "ray::IDLE")
    agents = filter_by_command_line(processes, "Agent")
    workers = filter_by_command_line(processes, "ray::")
    return [worker for worker in workers if worker not in idle_workers + agents]


def get_listening_addresses(processes):
    addresses = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for connection in process.net_connections():
                if connection.status == psutil.CONN_LISTEN:
                    addresses.add(connection.laddr.ip.removeprefix("::ffff:"))
    return addresses


def list_native_packages(process):
    """Return the installed top-level packages from which `process` has loaded a shared library."""
    paths = "\n".join(memory_map.path for memory_map in process.memory_maps())
    return set(re.findall(r"/site-packages/(\w+)/", paths))


def parse_imported_packages(stderr):
    """Return the top-level packages that a process with IMPORT_LOG_VARIABLES has imported."""
    return set(re.findall(r"^import time:.*\| +(\w+)", stderr, flags=re.MULTILINE))
