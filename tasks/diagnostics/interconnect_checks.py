"""Check the transport between this machine's GPUs: peer-to-peer copies and an all-reduce."""

import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import permutations
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

from plantmodels.common.errors import PlantlabError
from plantmodels.common.gpus import list_usable_gpus
from plantmodels.training.distributed import DistributedContext, open_process_group
from tasks.diagnostics.isolation import IsolatedCallError, IsolatedProcess
from tasks.diagnostics.results import NO_GPU_RESULT, CheckContext, CheckResult, Status

ELEMENT_COUNT = 2**22  # 16 MiB of float32, so that NCCL uses the protocol that gradients use
MAX_DISPLAYED_PAIRS = 6
NCCL_REMEDY = (
    "in a container, raise the shared memory (`--shm-size`); if the check passes with "
    "NCCL_P2P_DISABLE=1, keep that or disable PCIe ACS. With NCCL_DEBUG=INFO and NCCL_DEBUG_FILE "
    "set, NCCL logs the cause. sweep.gpus_per_trial=1 needs no NCCL"
)


def check_peer_access(context: CheckContext) -> Iterator[CheckResult]:
    """Check that each GPU can access each other one directly, and that such a copy is intact."""
    pairs = list(permutations(list_usable_gpus(), 2))
    if not pairs:
        yield CheckResult(Status.SKIPPED, "Fewer than two usable GPUs.")
        return
    if os.environ.get("NCCL_P2P_DISABLE") == "1":
        yield CheckResult(Status.SKIPPED, "NCCL_P2P_DISABLE=1 is set.")
        return
    indirect_pairs = [pair for pair in pairs if not torch.cuda.can_device_access_peer(*pair)]
    corrupt_pairs = [
        pair for pair in pairs if pair not in indirect_pairs and not is_copy_intact(*pair)
    ]
    if corrupt_pairs:
        message = (
            f"A peer-to-peer copy is corrupted for GPUs {_format_pairs(corrupt_pairs)}; disable "
            "PCIe ACS and IOMMU translation on this host, or set NCCL_P2P_DISABLE=1."
        )
        yield CheckResult(Status.FAILED, message)
    elif indirect_pairs:
        message = (
            f"No peer-to-peer access for GPUs {_format_pairs(indirect_pairs)}, so gradients pass "
            "through host memory. See `nvidia-smi topo -m`; sweep.gpus_per_trial=1 avoids that."
        )
        yield CheckResult(Status.WARNING, message)
    else:
        yield CheckResult(Status.PASSED, f"Direct copies are intact for all {len(pairs)} pairs.")


def check_nccl(context: CheckContext) -> Iterator[CheckResult]:
    """Check an all-reduce with one process for each GPU."""
    devices = [f"cuda:{index}" for index in list_usable_gpus()]
    if not devices:
        yield NO_GPU_RESULT
        return
    if not dist.is_nccl_available():
        message = f"torch {torch.__version__} has no NCCL; set sweep.gpus_per_trial=1 or less."
        yield CheckResult(Status.FAILED if len(devices) > 1 else Status.SKIPPED, message)
        return
    run_all_reduce(devices, context.inner_timeout_seconds)
    version = ".".join(map(str, torch.cuda.nccl.version()))
    scope = f"{len(devices)} GPUs" if len(devices) > 1 else "1 GPU, which tests no transport"
    yield CheckResult(Status.PASSED, f"NCCL {version} ran an all-reduce on {scope}.")


def is_copy_intact(source_index: int, destination_index: int) -> bool:
    """Return whether a tensor is unchanged by a copy between two GPUs."""
    expected = torch.rand(ELEMENT_COUNT)
    actual = expected.to(f"cuda:{source_index}").to(f"cuda:{destination_index}")
    return torch.equal(actual.cpu(), expected)


def run_all_reduce(devices: Sequence[str], timeout_seconds: float) -> None:
    """Run `run_rank` in one subprocess for each of `devices`.

    Raises:
        PlantlabError: A rank failed, or did not finish within `timeout_seconds`.
    """
    deadline = time.monotonic() + timeout_seconds
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        store_path = Path(directory, "store")
        pending_ranks = {}
        for rank, device in enumerate(devices):
            process = stack.enter_context(closing(IsolatedProcess()))
            distributed = DistributedContext(rank, len(devices))
            process.submit_call(f"{__name__}:run_rank", distributed, device, store_path)
            pending_ranks[device, rank] = process
        while pending_ranks:
            # The first rank to fail has the cause; the others would only wait for it.
            connections = [process.connection for process in pending_ranks.values()]
            ready_connections = wait(connections, max(0, deadline - time.monotonic()))
            if not ready_connections:
                late_devices = ", ".join(device for device, _ in pending_ranks)
                raise PlantlabError(
                    f"The all-reduce did not finish within {timeout_seconds:g} s on "
                    f"{late_devices}; {NCCL_REMEDY}."
                )
            for (device, rank), process in list(pending_ranks.items()):
                if process.connection in ready_connections:
                    _receive_rank_result(process, device, timeout_seconds)
                    del pending_ranks[device, rank]


def run_rank(distributed: DistributedContext, device_name: str, store_path: Path) -> Iterator[bool]:
    """Sum each rank's number over the ranks, and yield whether every element is correct."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # all ranks are on this machine
    device = torch.device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store = dist.FileStore(str(store_path), distributed.world_size)
    with open_process_group(distributed, store, device):
        tensor = torch.full((ELEMENT_COUNT,), distributed.rank + 1.0, device=device)
        dist.all_reduce(tensor)
        is_correct = bool((tensor == sum(range(1, distributed.world_size + 1))).all())
    yield is_correct


def _receive_rank_result(process: IsolatedProcess, device: str, timeout_seconds: float) -> None:
    try:
        is_correct = next(process.receive_values(timeout_seconds))
    except IsolatedCallError as error:
        raise PlantlabError(
            f"The all-reduce failed on {device} ({error}); {NCCL_REMEDY}."
        ) from None
    if not is_correct:
        raise PlantlabError(f"The all-reduce gave an incorrect sum on {device}; {NCCL_REMEDY}.")


def _format_pairs(pairs: list[tuple[int, int]]) -> str:
    displayed_pairs = ", ".join(f"{source}->{peer}" for source, peer in pairs[:MAX_DISPLAYED_PAIRS])
    omitted_count = len(pairs) - MAX_DISPLAYED_PAIRS
    return f"{displayed_pairs} and {omitted_count} more" if omitted_count > 0 else displayed_pairs
