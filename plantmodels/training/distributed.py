"""The process group and the collectives of data-parallel training.

Gradients are all-reduced once per step, after the last micro-batch. DistributedDataParallel
reduces them during the backward pass, so a rank that ran out of memory could not retry alone.
"""

import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class RankLostError(Exception):
    """Another rank of this run has exited or stopped responding."""


class NcclError(RankLostError):
    """NCCL failed in a collective that every rank had reached."""


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank among `world_size` processes. With one, collectives do nothing.

    Every collective raises RankLostError if another rank has left, and NcclError if NCCL fails.
    """

    rank: int = 0
    world_size: int = 1

    @property
    def local_slice(self) -> slice:
        """This rank's items of a batch. The ranks' slices partition it, without padding."""
        return slice(self.rank, None, self.world_size)

    def all_reduce_sum(self, tensors: Sequence[Tensor]) -> None:
        """Replace each of `tensors` with its sum over the ranks, in place."""
        self._run_collective(dist.all_reduce, tensors)

    def all_reduce_mean(self, tensors: Sequence[Tensor]) -> None:
        """Replace each of `tensors` with its mean over the ranks, in place."""
        if self.world_size > 1:
            self.all_reduce_sum([tensor.div_(self.world_size) for tensor in tensors])

    def all_reduce_max(self, value: float) -> float:
        """Return the maximum of `value` over the ranks."""
        tensor = torch.tensor([value], dtype=torch.float64)
        self._run_collective(partial(dist.all_reduce, op=dist.ReduceOp.MAX), [tensor])
        return tensor.item()

    def broadcast_tensors(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite `tensors` with rank 0's values, in place."""
        self._run_collective(partial(dist.broadcast, src=0), tensors)

    def broadcast_file(self, path: Path) -> None:
        """Copy rank 0's `path`, if it exists, to each other rank's `path`."""
        is_sender = self.world_size > 1 and self.rank == 0 and path.exists()
        byte_count = int(self.all_reduce_max(path.stat().st_size if is_sender else 0))
        if byte_count == 0:
            return
        if is_sender:
            self.broadcast_tensors([torch.from_file(str(path), size=byte_count, dtype=torch.uint8)])
        else:
            content = torch.empty(byte_count, dtype=torch.uint8)
            self.broadcast_tensors([content])
            path.write_bytes(content.numpy().data)

    @torch.no_grad()
    def _run_collective(
        self, collective: Callable[[Tensor], Any], tensors: Sequence[Tensor]
    ) -> None:
        """Run `collective` once on the concatenation of `tensors`, and copy the result back."""
        if self.world_size == 1 or not tensors:
            return
        buffer = torch.cat([tensor.flatten() for tensor in tensors])
        try:
            if buffer.is_cuda:  # gloo detects a rank that has left, where NCCL would block
                dist.all_reduce(torch.zeros(1))
            collective(buffer)
        except RuntimeError as error:
            if "nccl" in str(error).lower():
                cause = " ".join(str(error).split())  # NCCL's own message is on the last line
                raise NcclError(f"rank {self.rank} on {socket.gethostname()}: {cause}") from error
            raise RankLostError(str(error)) from error
        segments = buffer.split([tensor.numel() for tensor in tensors])
        for tensor, segment in zip(tensors, segments, strict=True):
            tensor.copy_(segment.view(tensor.shape))


@contextmanager
def open_process_group(
    distributed: DistributedContext, store: dist.Store, device: torch.device
) -> Iterator[None]:
    """Join the default process group through `store`, and destroy it on exit."""
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(
        backend, store=store, rank=distributed.rank, world_size=distributed.world_size
    )
    try:
        yield
    except BaseException:
        assert dist.group.WORLD
        dist.group.WORLD.abort()  # NCCL's graceful shutdown would wait for the other ranks
        raise
    finally:
        dist.destroy_process_group()
