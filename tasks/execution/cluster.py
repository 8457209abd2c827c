"""Start or join a Ray cluster, and list its nodes."""

import logging
import os
import secrets
import shlex
import signal
import site
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import chdir, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import ray
import torch
from ray.exceptions import RayError

from plantmodels.common.errors import PlantlabError
from plantmodels.common.memory import MALLOC_TUNING_VARIABLES
from plantmodels.common.threads import get_wait_variables
from tasks.common.environment import TELEMETRY_OPT_OUT_VARIABLES, has_external_ray_cluster
from tasks.common.formatting import format_error
from tasks.common.provenance import get_source_directories
from tasks.execution.devices import detect_usable_gpus
from tasks.execution.network_environment import list_snapshot_directories
from tasks.planning.allocation import NodeResources
from tasks.services.processes import terminate_children_on_exit

OBJECT_STORE_BYTES = 256 * 2**20  # images and weights are passed as files
CONNECT_TIMEOUT_SECONDS = 10
INIT_OPTIONS: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}
WORKER_VARIABLES = {
    **MALLOC_TUNING_VARIABLES,
    **TELEMETRY_OPT_OUT_VARIABLES,
    **get_wait_variables(),
    # Tune silently drops a trial if the previous one on its worker takes longer than this to exit.
    "TUNE_FUNCTION_THREAD_TIMEOUT_S": "600",
}


@contextmanager
def connect_to_ray(home_directory: Path) -> Iterator[None]:
    """Join the cluster at `RAY_ADDRESS`, or start a local one with `home_directory` as its HOME.

    A connection that this process already has is used, and left open.
    """
    if ray.is_initialized():
        yield
        return
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        # Ray puts the driver's current directory first on each worker's import path.
        with chdir(home_directory) if has_shadowing_module(Path.cwd()) else nullcontext():
            if has_external_ray_cluster():
                _join_cluster(os.environ["RAY_ADDRESS"])
            else:
                with terminate_children_on_exit():
                    _start_local_cluster(home_directory)
        yield
    except SystemExit:
        # Ray turns SIGTERM into SystemExit. Prefect needs the signal to record a cancellation.
        if callable(sigterm_handler):
            sigterm_handler(signal.SIGTERM, None)
        raise
    finally:
        ray.shutdown()
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, sigterm_handler)


def has_shadowing_module(directory: Path) -> bool:
    """Return whether `directory` has a user's module with the name of a plantlab package."""
    return any(
        path.is_file() and not path.resolve().is_relative_to(package.resolve())
        for package in get_source_directories()
        for path in (directory / f"{package.name}.py", directory / package.name / "__init__.py")
    )


def list_cluster_nodes() -> dict[str, NodeResources]:
    """Return the resources of each live node, by node id."""
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def _join_cluster(address: str) -> None:
    if "://" in address:
        raise PlantlabError(
            f"RAY_ADDRESS must be the head's host:port or `auto`, not a {address.split(':')[0]}:// "
            "URL. Run this on a machine of the cluster; join one with "
            "`ray start --address HOST:PORT --num-cpus 0`."
        )
    # The nodes get this machine's source, so that a run's `code_version` is the code that ran.
    source_directories = [*get_source_directories(), *list_snapshot_directories()]
    runtime_env = {"env_vars": WORKER_VARIABLES, "py_modules": list(map(str, source_directories))}
    try:
        host, _, port = address.rpartition(":")
        if port.isdigit():  # Ray would retry an unreachable head for minutes
            socket.create_connection((host.strip("[]"), int(port)), CONNECT_TIMEOUT_SECONDS).close()
        ray.init(runtime_env=runtime_env, **INIT_OPTIONS)
    except (OSError, RuntimeError, ValueError, RayError) as error:
        cause = format_error(error).splitlines()[0]
        raise PlantlabError(
            f"The Ray cluster at {address} cannot be joined ({cause}); "
            "check RAY_ADDRESS and RAY_AUTH_TOKEN, and that this machine is one of its nodes."
        ) from error


def _start_local_cluster(home_directory: Path) -> None:
    # Unless it finds this file in HOME, Ray probes the clouds' metadata addresses at start-up,
    # even with usage statistics off. Workers get the user's HOME back, for weights and credentials.
    (home_directory / "ray_bootstrap_config.yaml").write_text("{}\n")
    user_home = str(Path.home())
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # or Ray writes one to HOME
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    gpu_indices = detect_usable_gpus()
    _hide_unusable_gpus(gpu_indices)
    os.environ["HOME"] = str(home_directory)
    try:
        ray.init(
            address="local",
            include_dashboard=False,
            object_store_memory=OBJECT_STORE_BYTES,
            num_gpus=len(gpu_indices),
            runtime_env={
                "env_vars": WORKER_VARIABLES | {"HOME": user_home},
                "py_executable": shlex.quote(sys.executable),  # Ray passes it to a shell unquoted
            },
            **INIT_OPTIONS,
        )
    finally:
        os.environ["HOME"] = user_home


def _hide_unusable_gpus(usable_indices: list[int]) -> None:
    """Restrict CUDA_VISIBLE_DEVICES, from which Ray assigns GPUs, to `usable_indices`."""
    device_count = torch.cuda.device_count()
    if not 0 < len(usable_indices) < device_count:
        return
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    device_ids = visible_devices.split(",") if visible_devices else [*map(str, range(device_count))]
    if len(device_ids) > len(usable_indices):  # otherwise an earlier flow has restricted it
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(device_ids[i] for i in usable_indices)
