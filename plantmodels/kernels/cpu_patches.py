"""Match a network's layers to the Numba kernels that can replace them."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import torch.nn.functional as F
from timm.layers import BatchNormAct2d
from timm.models import FeatureListNet
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import Tensor, nn

from plantmodels.kernels.batch_norm import HARDSWISH, IDENTITY, RELU, apply_batch_norm
from plantmodels.kernels.patching import MethodPatch
from plantmodels.kernels.window_attention import compute_window_attention
from plantmodels.networks.pltransformer.mdca import MDCA

SEQUENTIAL_TYPES = (nn.Sequential, ResNet, FeatureListNet)  # each child feeds only the next
FUSED_ACTIVATIONS = {nn.Identity: IDENTITY, nn.ReLU: RELU, nn.Hardswish: HARDSWISH}


def create_cpu_patches(network: nn.Module, bf16: bool) -> Iterator[MethodPatch]:
    """Yield the patches for `network` in its current mode, training or evaluation."""
    # A block follows its layers, so that its patches override theirs.
    for layer in reversed(list(network.modules())):
        if _is_supported_batch_norm(layer):
            yield MethodPatch(layer, "forward", partial(_forward_batch_norm, layer))
        elif type(layer) is nn.Linear and bf16:
            yield MethodPatch(layer, "forward", partial(_forward_linear, layer))
        elif isinstance(layer, MDCA):
            attention = partial(compute_window_attention, dilations=layer.dilations)
            yield MethodPatch(layer, "attend_windows", attention)
        elif type(layer) in SEQUENTIAL_TYPES:
            yield from _create_fused_relu_patches(layer)
        elif _is_supported_residual_block(layer):
            yield MethodPatch(layer, "forward", partial(_forward_residual_block, layer))


def _is_supported_batch_norm(layer: Any) -> bool:
    is_supported_type = type(layer) is nn.BatchNorm2d or (
        type(layer) is BatchNormAct2d and type(layer.drop) is nn.Identity
    )
    return (
        is_supported_type
        and layer.training
        and layer.affine
        and layer.track_running_stats
        and layer.momentum is not None
    )


def _forward_batch_norm(layer: Any, x: Tensor) -> Tensor:
    """Apply `layer`, including the activation of a timm `BatchNormAct2d`."""
    activation_type = type(layer.act) if type(layer) is BatchNormAct2d else nn.Identity
    if activation_type in FUSED_ACTIVATIONS:
        return apply_batch_norm(layer, FUSED_ACTIVATIONS[activation_type], x)
    return layer.act(apply_batch_norm(layer, IDENTITY, x))


def _forward_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    """Apply `layer` to a map with many positions as a 1x1 convolution, which oneDNN runs faster.

    In float32 on AVX2, the matrix product is the faster one.
    """
    if x.ndim != 4 or x[..., 0].numel() < 4 * layer.in_features:
        return F.linear(x, layer.weight, layer.bias)
    weight = layer.weight[:, :, None, None]
    return F.conv2d(x.permute(0, 3, 1, 2), weight, layer.bias).permute(0, 2, 3, 1)


def _create_fused_relu_patches(container: nn.Module) -> Iterator[MethodPatch]:
    """Yield patches that move each ReLU of `container` into the batch norm before it."""
    for norm, activation in pairwise(container.children()):
        is_plain_batch_norm = type(norm) is nn.BatchNorm2d and _is_supported_batch_norm(norm)
        if is_plain_batch_norm and type(activation) is nn.ReLU:
            yield MethodPatch(norm, "forward", partial(apply_batch_norm, norm, RELU))
            yield MethodPatch(activation, "forward", _skip_activation)


def _skip_activation(x: Tensor) -> Tensor:
    return x


def _is_supported_residual_block(block: Any) -> bool:
    if type(block) not in (BasicBlock, Bottleneck):
        return False
    optional_layers = (block.se, block.drop_path, block.drop_block, block.aa)
    return (
        all(layer is None or type(layer) is nn.Identity for layer in optional_layers)
        and type(block.act1) is nn.ReLU
        and _is_supported_batch_norm(block.bn1)
    )


def _forward_residual_block(block: Any, x: Tensor) -> Tensor:
    """Apply a timm ResNet `block`, with the shortcut fused into its last batch norm."""
    shortcut = x if block.downsample is None else block.downsample(x)
    x = block.conv2(apply_batch_norm(block.bn1, RELU, block.conv1(x)))
    if type(block) is BasicBlock:
        return apply_batch_norm(block.bn2, RELU, x, shortcut)
    x = block.conv3(apply_batch_norm(block.bn2, RELU, x))
    return apply_batch_norm(block.bn3, RELU, x, shortcut)
