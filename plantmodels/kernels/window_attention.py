"""PLTransformer's attention (Eq. 4) for a CPU, which reads the packed QKV projection in place.

A row is one of the B*H rows of the batch's feature maps. The attention weights are laid out
(B*H, 9, heads, W), so that the softmax runs along long contiguous rows.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from plantmodels.kernels.launch import compile_inline, compile_kernel
from plantmodels.kernels.vectors import (
    LANE_COUNT,
    broadcast_scalar,
    load_vector,
    reduce_sum,
    store_vector,
)

NEIGHBOR_COUNT = 9

# A layout is (component index, component count) in a tensor (B, H, W, components, heads, D).
Q = (0, 3)
K = (1, 3)
V = (2, 3)
UNPACKED = (0, 1)


def compute_window_attention(qkv: Tensor, dilations: tuple[int, ...]) -> Tensor:
    """Apply Eq. 4, from `qkv` (B, H, W, 3, heads, D) to (B, H, W, heads, D)."""
    heads_per_dilation = qkv.shape[4] // len(dilations)
    head_dilations = torch.tensor(dilations).repeat_interleave(heads_per_dilation)
    return _WindowAttention.apply(qkv.contiguous(), head_dilations)


class _WindowAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, dilations: Tensor) -> Tensor:
        batch_size, height, width, _, head_count, head_dim = qkv.shape
        shape = (batch_size, height, width, head_count, head_dim)
        logits = torch.zeros(batch_size * height, NEIGHBOR_COUNT, head_count, width)
        output = qkv.new_empty(shape)
        _compute_dot_products(qkv, Q, qkv, K, logits, dilations, shape)
        weights = logits.mul_(head_dim**-0.5).softmax(dim=1)
        _compute_weighted_sums(qkv, V, output, UNPACKED, weights, False, dilations, shape)
        ctx.save_for_backward(qkv, dilations, weights)
        ctx.shape = shape
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        qkv, dilations, weights = ctx.saved_tensors
        shape = ctx.shape
        head_dim = shape[4]
        grad_output = grad_output.contiguous()
        grad_weights = torch.zeros_like(weights)
        grad_qkv = torch.empty_like(qkv)
        _compute_dot_products(grad_output, UNPACKED, qkv, V, grad_weights, dilations, shape)
        grad_logits = grad_weights.sub_((weights * grad_weights).sum(dim=1, keepdim=True))
        grad_logits.mul_(weights).mul_(head_dim**-0.5)
        _compute_weighted_sums(qkv, K, grad_qkv, Q, grad_logits, False, dilations, shape)
        _compute_weighted_sums(qkv, Q, grad_qkv, K, grad_logits, True, dilations, shape)
        _compute_weighted_sums(grad_output, UNPACKED, grad_qkv, V, weights, True, dilations, shape)
        return grad_qkv, None


@compile_inline
def _locate_head(layout: Any, shape: Any, row: int, column: int, head: int) -> Any:
    """Return the offset of `head`'s values at a position, and the stride between columns."""
    _, _, width, head_count, head_dim = shape
    component, component_count = layout
    position = row * width + column
    offset = ((position * component_count + component) * head_count + head) * head_dim
    return offset, component_count * head_count * head_dim


@compile_inline
def _locate_neighbor(neighbor: int, dilation: int, shape: Any, row: int) -> Any:
    """Return (dy, dx, first_column, column_count) for `neighbor`, which is from 0 to 8.

    The last two give the columns of `row` for which that neighbor is inside the feature map.
    """
    _, height, width, _, _ = shape
    dy = (neighbor // 3 - 1) * dilation
    dx = (neighbor % 3 - 1) * dilation
    column_count = width - abs(dx) if 0 <= row % height + dy < height else 0
    return dy, dx, max(0, -dx), column_count


@compile_inline
def _load_unmasked(array: Any, offset: int) -> Any:
    """Load a full vector, even if it extends into the next head: a masked load is slower."""
    return load_vector(array, offset, len(array) - offset)


@compile_kernel
def _compute_dot_products(
    centers: Any,
    center_layout: Any,
    neighbors: Any,
    neighbor_layout: Any,
    output: Any,
    dilations: Any,
    shape: Any,
) -> None:
    """Add to `output` the dot products of each position's `centers` with its nine `neighbors`.

    The entries of neighbors outside the feature map are not written.
    """
    batch_size, height, width, head_count, head_dim = shape
    for row in prange(batch_size * height):
        center_buffer = np.empty(width * LANE_COUNT, np.float32)
        for head in range(head_count):
            for channel in range(0, head_dim, LANE_COUNT):
                offset, stride = _locate_head(center_layout, shape, row, 0, head)
                for x in range(width):
                    center = load_vector(centers, offset + x * stride + channel, head_dim - channel)
                    store_vector(center_buffer, x * LANE_COUNT, LANE_COUNT, center)
                for neighbor in range(NEIGHBOR_COUNT):
                    dy, dx, first_x, count = _locate_neighbor(neighbor, dilations[head], shape, row)
                    offset, stride = _locate_head(
                        neighbor_layout, shape, row + dy, first_x + dx, head
                    )
                    output_row = (row * NEIGHBOR_COUNT + neighbor) * head_count + head
                    output_offset = output_row * width + first_x
                    for x in range(count):
                        center = load_vector(center_buffer, (first_x + x) * LANE_COUNT, LANE_COUNT)
                        products = center * _load_unmasked(neighbors, offset + x * stride + channel)
                        # An unsigned index spares Numba's check for a negative one.
                        output[np.uint64(output_offset + x)] += reduce_sum(products)


@compile_kernel
def _compute_weighted_sums(
    source: Any,
    source_layout: Any,
    output: Any,
    output_layout: Any,
    weights: Any,
    transpose: bool,
    dilations: Any,
    shape: Any,
) -> None:
    """Write to `output` the weighted sum of `source` over each position's nine neighbors.

    With `transpose`, a neighbor's weight is the one that it assigns to this position.
    """
    batch_size, height, width, head_count, head_dim = shape
    for row in prange(batch_size * height):
        sums = np.zeros(width * LANE_COUNT, np.float32)
        for head in range(head_count):
            for channel in range(0, head_dim, LANE_COUNT):
                for neighbor in range(NEIGHBOR_COUNT):
                    dy, dx, first_x, count = _locate_neighbor(neighbor, dilations[head], shape, row)
                    offset, stride = _locate_head(
                        source_layout, shape, row + dy, first_x + dx, head
                    )
                    if transpose:
                        opposite_neighbor = NEIGHBOR_COUNT - 1 - neighbor
                        weight_row = (row + dy) * NEIGHBOR_COUNT + opposite_neighbor
                        weight_x = first_x + dx
                    else:
                        weight_row = row * NEIGHBOR_COUNT + neighbor
                        weight_x = first_x
                    weight_offset = (weight_row * head_count + head) * width + weight_x
                    for x in range(count):
                        weight = broadcast_scalar(weights[np.uint64(weight_offset + x)])
                        term = weight * _load_unmasked(source, offset + x * stride + channel)
                        sum_offset = (first_x + x) * LANE_COUNT
                        total = load_vector(sums, sum_offset, LANE_COUNT) + term
                        store_vector(sums, sum_offset, LANE_COUNT, total)
                offset, stride = _locate_head(output_layout, shape, row, 0, head)
                for x in range(width):
                    total = load_vector(sums, x * LANE_COUNT, LANE_COUNT)
                    store_vector(output, offset + x * stride + channel, head_dim - channel, total)
                    store_vector(sums, x * LANE_COUNT, LANE_COUNT, broadcast_scalar(0))
