"""Attention over a dilated, zero-padded 3x3 window (Eq. 4).

`unfold` would copy the keys and values nine times. This reads nine shifted views of them
instead, and has a custom backward pass so that autograd saves no copies either. Tensors are laid
out (D, H, W, B*heads), so that every product and sum runs along long contiguous rows.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def compute_dilated_attention(
    q: Tensor, k: Tensor, v: Tensor, dilations: tuple[int, ...]
) -> Tensor:
    """Return Eq. 4 for `q`, `k` and `v`. They and the result are (B, H, W, heads, D).

    The heads are divided equally among `dilations`, in order.
    """
    batch_size = q.shape[0]
    head_groups = [tensor.chunk(len(dilations), dim=3) for tensor in (q, k, v)]
    outputs = []
    for dilation, *group_qkv in zip(dilations, *head_groups, strict=True):
        inputs = [tensor.permute(4, 1, 2, 0, 3).contiguous().flatten(3) for tensor in group_qkv]
        output = _ShiftedViewAttention.apply(*inputs, dilation)
        outputs.append(output.unflatten(3, (batch_size, -1)).permute(3, 1, 2, 4, 0))
    return torch.cat(outputs, dim=3)


class _ShiftedViewAttention(torch.autograd.Function):
    """Eq. 4 for one dilation, on tensors (D, H, W, B*heads)."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, dilation: int) -> Tensor:
        padding = (0, 0, dilation, dilation, dilation, dilation)
        padded_k = F.pad(k, padding)
        padded_v = F.pad(v, padding)
        scale = q.shape[0] ** -0.5
        logits = _compute_dot_products(q, _get_neighbor_views(padded_k, dilation)) * scale
        # CUDA's autocast runs sum and softmax in float32, hence the cast back.
        weights = logits.softmax(dim=0).to(v.dtype)
        ctx.save_for_backward(q, padded_k, padded_v, weights)
        ctx.dilation = dilation
        ctx.scale = scale
        return _compute_weighted_sum(weights, _get_neighbor_views(padded_v, dilation))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        q, padded_k, padded_v, weights = ctx.saved_tensors
        dilation = ctx.dilation
        grad_output = grad_output.contiguous()
        grad_weights = _compute_dot_products(grad_output, _get_neighbor_views(padded_v, dilation))
        grad_logits = weights * (grad_weights - (weights * grad_weights).sum(dim=0)) * ctx.scale
        grad_q = _compute_weighted_sum(grad_logits, _get_neighbor_views(padded_k, dilation))
        grad_k = _add_to_neighbors(torch.zeros_like(padded_k), grad_logits, q, dilation)
        grad_v = _add_to_neighbors(torch.zeros_like(padded_v), weights, grad_output, dilation)
        return grad_q, grad_k, grad_v, None


def _get_neighbor_views(padded: Tensor, dilation: int) -> list[Tensor]:
    """Return each position's nine neighbors, as views of a tensor padded by `dilation`."""
    height = padded.shape[1] - 2 * dilation
    width = padded.shape[2] - 2 * dilation
    offsets = (0, dilation, 2 * dilation)
    return [padded[:, y : y + height, x : x + width] for y in offsets for x in offsets]


def _compute_dot_products(vectors: Tensor, neighbors: list[Tensor]) -> Tensor:
    return torch.stack([(vectors * neighbor).sum(dim=0) for neighbor in neighbors])


def _compute_weighted_sum(weights: Tensor, neighbors: list[Tensor]) -> Tensor:
    total = weights[0] * neighbors[0]
    for weight, neighbor in zip(weights[1:], neighbors[1:], strict=True):
        total.addcmul_(weight, neighbor)
    return total


def _add_to_neighbors(padded: Tensor, weights: Tensor, vectors: Tensor, dilation: int) -> Tensor:
    """Add each position's weighted vector to its nine neighbors in `padded`, and crop the padding.

    This is the transpose of `_compute_weighted_sum`.
    """
    for weight, neighbor in zip(weights, _get_neighbor_views(padded, dilation), strict=True):
        neighbor.addcmul_(weight, vectors)
    return padded[:, dilation:-dilation, dilation:-dilation]
