"""Select the kernels for a network and a device. Numba and Triton are imported only if used."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from plantmodels.common.hardware import supports_cpu_kernels, supports_triton, uses_bf16
from plantmodels.config import TrainingConfig
from plantmodels.kernels.compiled_blocks import create_compiled_patches
from plantmodels.kernels.patching import MethodPatch, MethodPatcher
from plantmodels.networks.pltransformer.mdca import MDCA

MIN_BATCH_PIXEL_COUNT = 100_000  # with fewer, the CPU kernels save less than Numba takes to load


def select_training_kernels(
    network: nn.Module, config: TrainingConfig, device: torch.device
) -> MethodPatcher:
    """Return the patcher to apply around each training forward pass of `network`."""
    bf16 = uses_bf16(device, config.precision)
    batch_pixel_count = config.batch_size * config.image_size**2
    patches: list[MethodPatch] = []
    if bf16 and device.type == "cpu":
        patches += create_float32_fallbacks(network)
    if batch_pixel_count >= MIN_BATCH_PIXEL_COUNT and supports_cpu_kernels(device, bf16):
        from plantmodels.kernels.cpu_patches import create_cpu_patches

        patches += create_cpu_patches(network.train(), bf16)
    if supports_triton(device):
        patches += create_gpu_patches(network, device)
        if config.compile:
            patches += create_compiled_patches(network)
    return MethodPatcher(patches)


def select_prediction_kernels(
    network: nn.Module, device: torch.device, bf16: bool
) -> MethodPatcher:
    """Return the patcher to apply around the predictions of `network`.

    With batch norm folded into the convolutions, only PLTransformer's attention saves more time
    than Numba takes to load.
    """
    has_window_attention = any(isinstance(layer, MDCA) for layer in network.modules())
    if not has_window_attention or not supports_cpu_kernels(device, bf16):
        return MethodPatcher()
    from plantmodels.kernels.cpu_patches import create_cpu_patches

    return MethodPatcher(create_cpu_patches(network, bf16))


def create_float32_fallbacks(network: nn.Module) -> list[MethodPatch]:
    """Return patches that run in float32 each depthwise convolution that is strided or over 3x3.

    oneDNN has no bf16 backward pass for those, and its fallback is 3 to 15 times slower.
    """
    return [
        MethodPatch(layer, "forward", partial(_forward_in_float32, layer.forward))
        for layer in network.modules()
        if isinstance(layer, nn.Conv2d)
        and layer.groups == layer.in_channels > 1
        and (max(layer.stride) > 1 or max(layer.kernel_size) > 3)
    ]


def _forward_in_float32(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return forward(x.float()).to(x.dtype)


def create_gpu_patches(network: nn.Module, device: torch.device) -> list[MethodPatch]:
    """Return patches that run PLTransformer's attention as Triton kernels."""
    from plantmodels.kernels.gpu_attention import compute_gpu_attention, create_head_dilations

    patches = []
    for layer in network.modules():
        if isinstance(layer, MDCA):
            head_dilations = create_head_dilations(layer.dilations, layer.head_count, device)
            attend_windows = partial(compute_gpu_attention, head_dilations=head_dilations)
            patches.append(MethodPatch(layer, "attend_windows", attend_windows))
    return patches
