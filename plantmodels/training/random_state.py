"""Seed torch's default generators for a run, without affecting the process that hosts it."""

from contextlib import AbstractContextManager

import torch


def preserve_random_state(device: torch.device) -> AbstractContextManager[None]:
    """Return a context that restores the default generators of the CPU and `device` on exit."""
    gpus = [device] if device.type == "cuda" else []
    return torch.random.fork_rng(gpus, device_type="cuda")


def seed_default_generators(device: torch.device, seed: int) -> None:
    """Seed the default generators of the CPU and `device`.

    `torch.manual_seed` would also seed every other GPU's, which `preserve_random_state` omits.
    """
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
