"""Create the optimizer's parameter groups, and schedule their learning rates."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn
from torch.optim import Adam, AdamW, Optimizer

from plantmodels.common.hardware import uses_bf16
from plantmodels.config import TrainingConfig
from plantmodels.networks.base import Network
from plantmodels.training.muon import Muon


def create_optimizer(network: Network, config: TrainingConfig, device: torch.device) -> Optimizer:
    """Create `config.optimizer` for `network`. Call `set_learning_rates` before each step."""
    parameter_groups = _group_parameters(network, config)
    if device.type == "cuda":  # a CUDA graph would capture a float `lr` as a constant
        for group in parameter_groups:
            group["lr"] = torch.zeros((), device=device)
    if config.optimizer == "muon":
        dtype = torch.bfloat16 if uses_bf16(device, config.precision) else torch.float32
        return Muon(parameter_groups, dtype, config.gpu_fast_paths and device.type == "cuda")
    optimizer_class = Adam if config.optimizer == "adam" else AdamW
    return optimizer_class(parameter_groups, fused=True)


def set_learning_rates(optimizer: Optimizer, lr_scale: float) -> None:
    """Set each group's learning rate to its peak rate times `lr_scale`."""
    for group in optimizer.param_groups:
        lr = group["peak_lr"] * lr_scale
        if isinstance(group["lr"], torch.Tensor):
            group["lr"].fill_(lr)
        else:
            group["lr"] = lr


def _group_parameters(network: Network, config: TrainingConfig) -> list[dict[str, Any]]:
    """Group the parameters by peak rate and weight decay. Checkpoints depend on this order."""
    lr_scales = dict.fromkeys(network.get_pretrained_parameters(), config.backbone_lr_scale)
    lr_scales |= network.get_lr_scales()
    groups: dict[tuple[float, float], list[nn.Parameter]] = defaultdict(list)
    for parameter in network.parameters():
        lr_scale = lr_scales.get(parameter, 1)
        # Adam, as the papers use it, also decays biases and norms.
        has_decay = config.optimizer == "adam" or parameter.ndim >= 2
        weight_decay = config.weight_decay if has_decay else 0.0
        groups[config.lr * lr_scale, weight_decay].append(parameter)
    return [
        {"params": parameters, "peak_lr": peak_lr, "weight_decay": weight_decay}
        for (peak_lr, weight_decay), parameters in groups.items()
    ]
