"""Launch a data-parallel run. The caller is rank 0; the others are tasks in its placement group.

Ray Train is not used, since it makes a placement group of its own, which leaks when Tune stops
the trial.
"""

import os
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from torch.distributed import TCPStore

from plantmodels.training.distributed import (
    DistributedContext,
    NcclError,
    RankLostError,
    open_process_group,
)
from plantmodels.training.trainer import Trainer
from tasks.planning.allocation import ResourceAllocation

TrainerFactory = Callable[[DistributedContext], Trainer]

RANK_ERROR_TIMEOUT_SECONDS = 5  # for a failed rank's exception to arrive
READY_COUNT_KEY = "ready"


@contextmanager
def open_rank_zero_trainer(
    allocation: ResourceAllocation, create_trainer: TrainerFactory
) -> Iterator[Trainer]:
    """Start the other ranks, which call `Trainer.fit`, and yield the trainer of rank 0."""
    world_size = allocation.world_size
    if world_size == 1:
        yield create_trainer(DistributedContext())
        return
    host = ray.util.get_node_ip_address()
    listener = socket.create_server((host, 0))  # by default the store binds every interface
    port = listener.getsockname()[1]
    store = TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    placement_group = ray.util.get_current_placement_group()
    assert placement_group
    remote_rank = ray.remote(
        num_cpus=allocation.cpus_per_worker, num_gpus=allocation.gpus_per_worker, max_retries=0
    )(_run_rank)
    rank_tasks = [
        remote_rank.options(
            scheduling_strategy=PlacementGroupSchedulingStrategy(placement_group, rank)
        ).remote(DistributedContext(rank, world_size), host, port, create_trainer)
        for rank in range(1, world_size)
    ]
    run_ended = threading.Event()
    try:
        trainer = create_trainer(DistributedContext(0, world_size))
        _wait_for_ranks(store, rank_tasks, placement_group)
        _select_network_interface(host)
        threading.Thread(
            target=_exit_if_rank_dies, args=(rank_tasks, run_ended), daemon=True
        ).start()
        with open_process_group(trainer.distributed, store, trainer.device):
            yield trainer
    except RankLostError:
        _raise_rank_error(rank_tasks)
        raise
    finally:
        run_ended.set()
        for rank_task in rank_tasks:
            ray.cancel(rank_task, force=True)


def _run_rank(
    distributed: DistributedContext, host: str, port: int, create_trainer: TrainerFactory
) -> None:
    trainer = create_trainer(distributed)
    store = TCPStore(host, port)
    store.add(READY_COUNT_KEY, 1)
    _select_network_interface(ray.util.get_node_ip_address())
    with (
        open_process_group(distributed, store, trainer.device),
        tempfile.TemporaryDirectory() as temporary_directory,
    ):
        trainer.fit(checkpoint_path=Path(temporary_directory, "checkpoint"))


def _wait_for_ranks(
    store: TCPStore, rank_tasks: list[ray.ObjectRef], placement_group: PlacementGroup
) -> None:
    while store.add(READY_COUNT_KEY, 0) < len(rank_tasks):
        has_all_bundles = ray.util.placement_group_table(placement_group)["state"] == "CREATED"
        ended_tasks, _ = ray.wait(rank_tasks, timeout=0.2)
        if ended_tasks or not has_all_bundles:
            raise RankLostError("A rank ended before it joined the process group.")


def _select_network_interface(address: str) -> None:
    """Make gloo and NCCL use the interface with Ray's `address`, not that of the host name."""
    for interface, interface_addresses in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in interface_addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")


def _raise_rank_error(rank_tasks: list[ray.ObjectRef]) -> None:
    """Raise the exception that made the ranks lose each other, if one of them has it."""
    ended_tasks, _ = ray.wait(
        rank_tasks, num_returns=len(rank_tasks), timeout=RANK_ERROR_TIMEOUT_SECONDS
    )
    nccl_error = None
    for rank_task in ended_tasks:
        try:
            ray.get(rank_task)
        except RayTaskError as error:
            if not isinstance(error.cause, RankLostError):  # a restart would only repeat it
                raise error.cause from error
            if isinstance(error.cause, NcclError):
                nccl_error = error.cause
        except RayError:
            continue
    if nccl_error:
        raise nccl_error


def _exit_if_rank_dies(rank_tasks: list[ray.ObjectRef], run_ended: threading.Event) -> None:
    """Exit if a rank dies unnoticed: a lost machine closes no socket, so collectives would hang."""
    while rank_tasks and not run_ended.wait(1):
        ended_tasks, rank_tasks = ray.wait(rank_tasks, timeout=0)
        try:
            ray.get(ended_tasks)
        except RayError as error:
            has_died = not isinstance(error, RayTaskError)
            if has_died and not run_ended.wait(2 * RANK_ERROR_TIMEOUT_SECONDS):
                os._exit(1)
