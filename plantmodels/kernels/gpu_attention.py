"""PLTransformer's attention (Eq. 4) for a GPU: one Triton kernel forward, and one backward.

A row is one head at one position. Neighbors outside the feature map are zeros, and take part in
the softmax.
"""

# Triton reads an annotation as an argument's type, so the kernels have only those that it needs.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_ELEMENT_COUNT = 1024  # per Triton program
# Triton does not specialize on these arguments, so that one compilation serves every stage.
DYNAMIC_SIZES = ["row_count", "height", "width", "head_count"]


def compute_gpu_attention(qkv: Tensor, head_dilations: Tensor) -> Tensor:
    """Apply Eq. 4, from `qkv` (B, H, W, 3, heads, D) to (B, H, W, heads, D)."""
    output, _ = _run_forward(qkv.contiguous(), head_dilations)
    return output


def create_head_dilations(
    dilations: tuple[int, ...], head_count: int, device: torch.device
) -> Tensor:
    """Return each head's dilation. As a tensor, it is an input of a compiled block."""
    heads_per_dilation = head_count // len(dilations)
    dilation_tensor = torch.tensor(dilations, dtype=torch.int32)
    return dilation_tensor.repeat_interleave(heads_per_dilation).to(device)


@torch.library.custom_op("plantlab::window_attention", mutates_args=())
def _run_forward(qkv: Tensor, dilations: Tensor) -> tuple[Tensor, Tensor]:
    output, log_sums = _allocate_outputs(qkv, dilations)
    _launch_kernel(_forward_kernel, qkv.contiguous(), dilations, output, log_sums)
    return output, log_sums


@torch.library.custom_op("plantlab::window_attention_backward", mutates_args=())
def _run_backward(
    qkv: Tensor, dilations: Tensor, output: Tensor, log_sums: Tensor, grad_output: Tensor
) -> Tensor:
    grad_qkv = _allocate_gradient(qkv)
    inputs = (qkv, dilations, output, log_sums, grad_output)
    _launch_kernel(_backward_kernel, *(tensor.contiguous() for tensor in inputs), grad_qkv)
    return grad_qkv


def _allocate_outputs(qkv: Tensor, dilations: Tensor) -> tuple[Tensor, Tensor]:
    output = qkv.new_empty(qkv[:, :, :, 0].shape)
    return output, output.new_empty(output.shape[:-1], dtype=torch.float32)


def _allocate_gradient(qkv: Tensor, *_other_inputs: Tensor) -> Tensor:
    return qkv.new_empty(qkv.shape)


def _save_tensors(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs, *output)
    ctx.set_materialize_grads(False)  # `log_sums` has no gradient


def _compute_gradient(ctx: Any, grad_output: Tensor, _grad_log_sums: None) -> tuple[Tensor, None]:
    return _run_backward(*ctx.saved_tensors, grad_output), None


_run_forward.register_fake(_allocate_outputs)
_run_backward.register_fake(_allocate_gradient)
_run_forward.register_autograd(_compute_gradient, setup_context=_save_tensors)


def _launch_kernel(kernel: Any, qkv: Tensor, *tensors: Tensor) -> None:
    batch_size, height, width, _, head_count, head_dim = qkv.shape
    row_count = batch_size * height * width * head_count
    tile_columns = triton.next_power_of_2(head_dim)
    tile_rows = max(1, TILE_ELEMENT_COUNT // tile_columns)
    scale = head_dim**-0.5
    sizes = (row_count, height, width, head_count, scale, head_dim, tile_rows, tile_columns)
    grid = (triton.cdiv(row_count, tile_rows),)
    kernel[grid](qkv, *tensors, *sizes, enable_fp_fusion=True)


@triton.jit
def _locate_tile(
    dilations, row_count, height, width, head_count, head_dim,
    tile_rows: tl.constexpr, tile_columns: tl.constexpr,
):  # fmt: skip
    """Return this program's rows, their windows, offsets in the output and in `qkv`, and masks."""
    row = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)[:, None]
    column = tl.arange(0, tile_columns)[None, :]
    position = row // head_count
    head = row % head_count
    y = position // width % height
    x = position % width
    window = (y, x, tl.load(dilations + head), height, width)
    output_offset = row.to(tl.int64) * head_dim + column
    q_offset = output_offset + position.to(tl.int64) * 2 * head_count * head_dim
    return row, window, output_offset, q_offset, row < row_count, column < head_dim


@triton.jit
def _locate_neighbor(window, neighbor):
    """Return the offset in positions of `neighbor` (0 to 8), and whether it is inside the map."""
    y, x, dilation, height, width = window
    dy = (neighbor // 3 - 1) * dilation
    dx = (neighbor % 3 - 1) * dilation
    shift = dy * width + dx
    is_inside = (y + dy >= 0) & (y + dy < height) & (x + dx >= 0) & (x + dx < width)
    return shift, is_inside


@triton.jit
def _load_float32(pointers, mask):
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def _compute_dot(left, right):
    return tl.sum(left * right, axis=1, keep_dims=True)


@triton.jit(do_not_specialize=DYNAMIC_SIZES)
def _forward_kernel(
    qkv, dilations, output, log_sums, row_count, height, width, head_count, scale,
    head_dim: tl.constexpr, tile_rows: tl.constexpr, tile_columns: tl.constexpr,
):  # fmt: skip
    """Write `output` by an online softmax, and each row's log-sum-exp to `log_sums`."""
    row, window, output_offset, q_offset, row_mask, column_mask = _locate_tile(
        dilations, row_count, height, width, head_count, head_dim, tile_rows, tile_columns
    )
    channel_count = head_count * head_dim  # also the distance from Q to K, and from K to V
    mask = row_mask & column_mask
    q = _load_float32(qkv + q_offset, mask) * scale
    max_logit = tl.full((tile_rows, 1), float("-inf"), tl.float32)
    weight_sum = tl.zeros_like(max_logit)
    weighted_values = tl.zeros_like(q)
    for neighbor in tl.static_range(9):
        shift, is_inside = _locate_neighbor(window, neighbor)
        neighbor_qkv = qkv + q_offset + shift * 3 * channel_count
        logit = _compute_dot(q, _load_float32(neighbor_qkv + channel_count, mask & is_inside))
        new_max_logit = tl.maximum(max_logit, logit)
        correction = tl.exp(max_logit - new_max_logit)
        weight = tl.exp(logit - new_max_logit)
        neighbor_v = _load_float32(neighbor_qkv + 2 * channel_count, mask & is_inside)
        weighted_values = weighted_values * correction + weight * neighbor_v
        weight_sum = weight_sum * correction + weight
        max_logit = new_max_logit
    tl.store(output + output_offset, weighted_values / weight_sum, mask)
    tl.store(log_sums + row, max_logit + tl.log(weight_sum), row_mask)


@triton.jit(do_not_specialize=DYNAMIC_SIZES)
def _backward_kernel(
    qkv, dilations, output, log_sums, grad_output, grad_qkv,
    row_count, height, width, head_count, scale,
    head_dim: tl.constexpr, tile_rows: tl.constexpr, tile_columns: tl.constexpr,
):  # fmt: skip
    """Write `grad_qkv`. Adjacency is symmetric, so each row gathers its own without atomics."""
    row, window, output_offset, q_offset, row_mask, column_mask = _locate_tile(
        dilations, row_count, height, width, head_count, head_dim, tile_rows, tile_columns
    )
    channel_count = head_count * head_dim
    mask = row_mask & column_mask

    # The query's gradient comes from this row's own window.
    q = _load_float32(qkv + q_offset, mask)
    grad = _load_float32(grad_output + output_offset, mask)
    log_sum = _load_float32(log_sums + row, row_mask)
    delta = _compute_dot(grad, _load_float32(output + output_offset, mask))
    grad_q = tl.zeros_like(q)
    for neighbor in range(9):
        shift, is_inside = _locate_neighbor(window, neighbor)
        neighbor_qkv = qkv + q_offset + shift * 3 * channel_count
        neighbor_mask = mask & is_inside
        neighbor_k = _load_float32(neighbor_qkv + channel_count, neighbor_mask)
        weight = tl.exp(_compute_dot(q, neighbor_k) * scale - log_sum)
        neighbor_v = _load_float32(neighbor_qkv + 2 * channel_count, neighbor_mask)
        grad_q += weight * (_compute_dot(grad, neighbor_v) - delta) * neighbor_k
    tl.store(grad_qkv + q_offset, grad_q * scale, mask)

    # The key's and the value's gradients come from the windows that contain this row.
    k = _load_float32(qkv + q_offset + channel_count, mask)
    v = _load_float32(qkv + q_offset + 2 * channel_count, mask)
    grad_k = tl.zeros_like(k)
    grad_v = tl.zeros_like(v)
    for neighbor in range(9):
        shift, is_inside = _locate_neighbor(window, neighbor)
        neighbor_mask = mask & is_inside
        neighbor_q = _load_float32(qkv + q_offset + shift * 3 * channel_count, neighbor_mask)
        output_shift = shift * channel_count
        neighbor_grad = _load_float32(grad_output + output_offset + output_shift, neighbor_mask)
        neighbor_output = _load_float32(output + output_offset + output_shift, neighbor_mask)
        neighbor_delta = _compute_dot(neighbor_grad, neighbor_output)
        neighbor_log_sum = _load_float32(log_sums + row + shift * head_count, row_mask & is_inside)
        neighbor_weight = tl.exp(_compute_dot(neighbor_q, k) * scale - neighbor_log_sum)
        grad_k += neighbor_weight * (_compute_dot(neighbor_grad, v) - neighbor_delta) * neighbor_q
        grad_v += neighbor_weight * neighbor_grad
    tl.store(grad_qkv + q_offset + channel_count, grad_k * scale, mask)
    tl.store(grad_qkv + q_offset + 2 * channel_count, grad_v, mask)
