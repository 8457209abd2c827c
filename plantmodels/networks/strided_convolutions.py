"""Avoid a crash of torch's CPU backend in the backward pass of a strided 1x1 convolution.

With AVX2, it corrupts the heap if a channels-last input has fewer than eight channels. The stems of
MobileOne and FastViT have such a layer, as does a residual block that takes the image itself.
"""

from functools import partial

from torch import Tensor, nn

MIN_SAFE_CHANNEL_COUNT = 8


def replace_unsafe_strides(model: nn.Module) -> None:
    """Make each affected layer subsample its input instead, which gives the same output."""
    for layer in model.modules():
        if (
            isinstance(layer, nn.Conv2d)
            and layer.kernel_size == (1, 1)
            and layer.stride != (1, 1)
            and layer.padding in ((0, 0), "valid")
            and layer.in_channels < MIN_SAFE_CHANNEL_COUNT
        ):
            layer.register_forward_pre_hook(partial(_subsample_input, layer.stride))
            layer.stride = (1, 1)


def _subsample_input(stride: tuple[int, ...], _layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][..., :: stride[0], :: stride[1]]
