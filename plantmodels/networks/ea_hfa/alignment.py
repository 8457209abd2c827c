"""Hierarchical feature alignment (§3.1.3): each level is distilled from the next deeper one."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from plantmodels.networks.ea_hfa.config import EAHFAConfig
from plantmodels.networks.ea_hfa.pan import pool_to_size_of


def compute_temperature(config: EAHFAConfig, progress: Tensor | float) -> Tensor:
    """Return T of Eq. 10-12, annealed from `t_start` to `t_end` as `progress` goes from 0 to 1."""
    fraction = torch.as_tensor(progress)
    if config.t_shape == "exponential":
        return config.t_start * (config.t_end / config.t_start) ** fraction
    if config.t_shape == "cosine":
        fraction = (1 - (torch.pi * fraction).cos()) / 2
    return config.t_start + (config.t_end - config.t_start) * fraction


def compute_alignment_loss(score_maps: list[Tensor], temperature: Tensor) -> Tensor:
    """Return L_a of Eq. 10-12, from the score maps Z (B, classes, H, W), shallow to deep."""
    level_losses = []
    for shallow, deep in pairwise(score_maps):
        teacher = F.log_softmax(deep.detach().float() / temperature, dim=1)
        student = F.log_softmax(pool_to_size_of(shallow.float(), deep) / temperature, dim=1)
        divergence = F.kl_div(student, teacher, reduction="none", log_target=True)
        level_losses.append(divergence.sum(dim=1).mean())
    return temperature.square().float() * torch.stack(level_losses).sum()
