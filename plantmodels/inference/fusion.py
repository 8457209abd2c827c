"""Fusing batch normalization into the preceding convolution, for inference."""

import copy
from itertools import pairwise
from typing import Any

import torch
from timm.layers import BatchNormAct2d, Conv2dSame
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from plantmodels.networks.base import Network

RELATIVE_TOLERANCE = 1e-3
# Matched by exact type, since a subclass may override `forward`.
FUSABLE_CONV_TYPES = (nn.Conv2d, Conv2dSame)
FUSABLE_NORM_TYPES = (nn.BatchNorm2d, BatchNormAct2d)


@torch.no_grad()
def fuse_conv_batch_norm(network: Network, example_input: Tensor) -> Network:
    """Return a copy of `network` with each adjacent convolution and batch norm fused.

    Modules need not run in the order of their registration, so the outputs for `example_input` are
    compared. If they differ, the copy is not fused.
    """
    fused_network = copy.deepcopy(network.eval())
    for parent in list(fused_network.modules()):
        for (_, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if _is_fusable(conv, norm):
                setattr(parent, norm_name, _fuse_pair(conv, norm))
    actual = _concatenate_outputs(fused_network, example_input)
    expected = _concatenate_outputs(network, example_input)
    if (actual - expected).norm() <= RELATIVE_TOLERANCE * expected.norm():
        return fused_network
    return copy.deepcopy(network)


def _concatenate_outputs(network: Network, images: Tensor) -> Tensor:
    outputs = network.compute_outputs(images)
    return torch.cat([outputs.logits, outputs.embedding], dim=1)


def _is_fusable(conv: nn.Module, norm: nn.Module) -> bool:
    return (
        type(conv) in FUSABLE_CONV_TYPES
        and type(norm) in FUSABLE_NORM_TYPES
        and conv.out_channels == norm.num_features
        and norm.running_mean is not None
    )


def _fuse_pair(conv: Any, norm: Any) -> nn.Module:
    """Fuse `norm` into `conv` in place, and return its replacement: its activation, if any."""
    conv.weight, conv.bias = fuse_conv_bn_weights(
        conv.weight,
        conv.bias,
        norm.running_mean,
        norm.running_var,
        norm.eps,
        norm.weight,
        norm.bias,
    )
    return getattr(norm, "act", nn.Identity())
