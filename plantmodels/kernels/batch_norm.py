"""Training-mode batch norm, fused with the residual addition and the activation that follow it.

It reads its input twice in each direction: once for the statistics, and once for the result.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from plantmodels.kernels.launch import compile_inline, compile_kernel, to_nchw, to_nhwc
from plantmodels.kernels.vectors import (
    LANE_COUNT,
    broadcast_scalar,
    load_vector,
    select_if_less,
    store_vector,
)

IDENTITY, RELU, HARDSWISH = range(3)


def apply_batch_norm(
    layer: Any, activation: int, x: Tensor, shortcut: Tensor | None = None
) -> Tensor:
    """Return `activation(layer(x) + shortcut)`, and update the running statistics of `layer`.

    With a `shortcut`, `activation` must be IDENTITY or RELU.
    """
    return _BatchNorm.apply(x, shortcut, layer.weight, layer.bias, layer, activation)


class _BatchNorm(torch.autograd.Function):
    """One kernel launch per direction: in a small layer, torch's call overhead would dominate."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        shortcut: Any,
        weight: Tensor,
        bias: Tensor,
        layer: Any,
        activation: int,
    ) -> Tensor:
        x = to_nhwc(x)
        has_shortcut = shortcut is not None
        shortcut = to_nhwc(shortcut.to(x.dtype)) if has_shortcut else x  # `x` is a placeholder
        y = torch.empty_like(x)
        coefficients = weight.new_empty(4, len(weight))
        state = (weight, bias, layer.running_mean, layer.running_var, layer.momentum, layer.eps)
        _forward_kernel(x, shortcut, y, coefficients, len(x), activation, has_shortcut, *state)
        layer.num_batches_tracked += 1
        output = to_nchw(y)
        # Without a shortcut, the backward pass recomputes the activation's input from `x`.
        needs_output = has_shortcut and activation != IDENTITY
        ctx.save_for_backward(x, output if needs_output else None, coefficients)
        ctx.activation = activation
        ctx.has_shortcut = has_shortcut
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, output, coefficients = ctx.saved_tensors
        grad_y = to_nhwc(grad_output)
        grad_x = torch.empty_like(x)
        grad_weight = coefficients.new_empty(x.shape[3])
        grad_bias = coefficients.new_empty(x.shape[3])
        has_output = output is not None
        y = to_nhwc(output) if has_output else x  # `x` is a placeholder
        grad_z = torch.empty_like(x) if has_output else grad_y
        gradients = (grad_y, grad_z, grad_x, grad_weight, grad_bias)
        _backward_kernel(x, y, coefficients, *gradients, len(x), ctx.activation, has_output)
        grad_shortcut = to_nchw(grad_z) if ctx.has_shortcut else None
        return to_nchw(grad_x), grad_shortcut, grad_weight, grad_bias, None, None


@compile_inline
def _apply_activation(z: Any, activation: int) -> Any:
    zero = broadcast_scalar(0)
    if activation == RELU:
        return select_if_less(z, 0, zero, z)
    if activation == HARDSWISH:
        quadratic = z * (z * broadcast_scalar(1 / 6) + broadcast_scalar(0.5))
        return select_if_less(z, -3, zero, select_if_less(z, 3, quadratic, z))
    return z


@compile_inline
def _backward_activation(grad: Any, z: Any, activation: int) -> Any:
    """Return the gradient of the activation's input `z`, given `grad` of its output."""
    zero = broadcast_scalar(0)
    if activation == RELU:
        return select_if_less(z, 1e-37, zero, grad)  # in effect, z <= 0
    if activation == HARDSWISH:
        quadratic = grad * (z * broadcast_scalar(1 / 3) + broadcast_scalar(0.5))
        return select_if_less(z, -3, zero, select_if_less(z, 3, quadratic, grad))
    return grad


@compile_inline
def _normalize_vector(
    x: Any, offset: int, coefficients: Any, channel: int, channel_count: int
) -> Any:
    """Return the centered input at `offset`, its scale, and the batch norm's output."""
    count = channel_count - channel
    centered = load_vector(x, offset, count) - load_vector(coefficients, channel, count)
    scale = load_vector(coefficients, channel_count + channel, count)
    bias = load_vector(coefficients, 2 * channel_count + channel, count)
    return centered, scale, centered * scale + bias


@compile_inline
def _add_to_channel_sums(
    sums: Any, image: int, channel: int, channel_count: int, first: Any, second: Any
) -> None:
    """Add the vectors `first` and `second` to `sums` (B, 2, C), at `image` and `channel`."""
    count = channel_count - channel
    first_offset = 2 * image * channel_count + channel
    second_offset = first_offset + channel_count
    store_vector(sums, first_offset, count, load_vector(sums, first_offset, count) + first)
    store_vector(sums, second_offset, count, load_vector(sums, second_offset, count) + second)


@compile_inline
def _create_channel_sums(batch_size: int, channel_count: int) -> Any:
    return np.zeros(batch_size * 2 * channel_count, np.float32)


@compile_inline
def _reduce_over_batch(sums: Any, batch_size: int, channel_count: int) -> None:
    """Add every image's `sums` (B, 2, C) to those of image 0."""
    for start in range(2 * channel_count, batch_size * 2 * channel_count, 2 * channel_count):
        for channel in range(0, channel_count, LANE_COUNT):
            count = channel_count - channel
            first = load_vector(sums, start + channel, count)
            second = load_vector(sums, start + channel_count + channel, count)
            _add_to_channel_sums(sums, 0, channel, channel_count, first, second)


@compile_kernel
def _forward_kernel(
    x: Any,
    shortcut: Any,
    y: Any,
    coefficients: Any,
    batch_size: int,
    activation: int,
    has_shortcut: bool,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    momentum: float,
    eps: float,
) -> None:
    """Write `y`, and each channel's mean, scale, bias and inverse std to `coefficients` (4, C)."""
    channel_count = len(weight)
    image_stride = len(x) // batch_size
    pixel_count = len(x) // channel_count
    sums = _create_channel_sums(batch_size, channel_count)

    # Moments are taken about the first pixel, so that a large mean causes no cancellation.
    for channel in range(0, channel_count, LANE_COUNT):
        count = channel_count - channel
        store_vector(coefficients, channel, count, load_vector(x, channel, count))
    for image in prange(batch_size):
        for pixel in range(image * image_stride, (image + 1) * image_stride, channel_count):
            for channel in range(0, channel_count, LANE_COUNT):
                count = channel_count - channel
                origin = load_vector(coefficients, channel, count)
                shifted = load_vector(x, pixel + channel, count) - origin
                _add_to_channel_sums(
                    sums, image, channel, channel_count, shifted, shifted * shifted
                )
    _reduce_over_batch(sums, batch_size, channel_count)

    for channel in range(channel_count):
        shifted_mean = sums[channel] / pixel_count
        variance = abs(sums[channel_count + channel] / pixel_count - shifted_mean * shifted_mean)
        inverse_std = (variance + eps) ** -0.5
        coefficients[channel] += shifted_mean
        coefficients[channel_count + channel] = weight[channel] * inverse_std
        coefficients[2 * channel_count + channel] = bias[channel]
        coefficients[3 * channel_count + channel] = inverse_std
        unbiased_variance = variance * pixel_count / (pixel_count - 1)
        running_mean[channel] += momentum * (coefficients[channel] - running_mean[channel])
        running_var[channel] += momentum * (unbiased_variance - running_var[channel])

    for image in prange(batch_size):
        for pixel in range(image * image_stride, (image + 1) * image_stride, channel_count):
            for channel in range(0, channel_count, LANE_COUNT):
                offset = pixel + channel
                count = channel_count - channel
                _, _, z = _normalize_vector(x, offset, coefficients, channel, channel_count)
                if has_shortcut:
                    z = z + load_vector(shortcut, offset, count)
                store_vector(y, offset, count, _apply_activation(z, activation))


@compile_kernel
def _backward_kernel(
    x: Any,
    y: Any,
    coefficients: Any,
    grad_y: Any,
    grad_z: Any,
    grad_x: Any,
    grad_weight: Any,
    grad_bias: Any,
    batch_size: int,
    activation: int,
    has_output: bool,
) -> None:
    """Write `grad_x`, `grad_weight` and `grad_bias`.

    With `has_output`, `y` shows where the activation was zero, and the gradient of the activation's
    input is written to `grad_z`. Otherwise `y` is unused, and `grad_z` must be `grad_y`.
    """
    channel_count = len(grad_weight)
    image_stride = len(x) // batch_size
    pixel_count = len(x) // channel_count
    sums = _create_channel_sums(batch_size, channel_count)

    for image in prange(batch_size):
        for pixel in range(image * image_stride, (image + 1) * image_stride, channel_count):
            for channel in range(0, channel_count, LANE_COUNT):
                offset = pixel + channel
                count = channel_count - channel
                centered, _, z = _normalize_vector(x, offset, coefficients, channel, channel_count)
                if has_output:
                    z = load_vector(y, offset, count)
                grad = _backward_activation(load_vector(grad_y, offset, count), z, activation)
                if has_output:
                    store_vector(grad_z, offset, count, grad)
                _add_to_channel_sums(sums, image, channel, channel_count, grad, grad * centered)
    _reduce_over_batch(sums, batch_size, channel_count)

    for channel in range(channel_count):
        inverse_std = coefficients[3 * channel_count + channel]
        grad_bias[channel] = sums[channel]
        grad_weight[channel] = sums[channel_count + channel] * inverse_std
        sums[channel] = grad_bias[channel] / pixel_count
        sums[channel_count + channel] = grad_weight[channel] * inverse_std / pixel_count

    remaining_activation = IDENTITY if has_output else activation
    for image in prange(batch_size):
        for pixel in range(image * image_stride, (image + 1) * image_stride, channel_count):
            for channel in range(0, channel_count, LANE_COUNT):
                offset = pixel + channel
                count = channel_count - channel
                centered, scale, z = _normalize_vector(
                    x, offset, coefficients, channel, channel_count
                )
                grad = load_vector(grad_z, offset, count)
                grad = _backward_activation(grad, z, remaining_activation)
                mean_term = load_vector(sums, channel, count)
                variance_term = centered * load_vector(sums, channel_count + channel, count)
                store_vector(grad_x, offset, count, (grad - mean_term - variance_term) * scale)
