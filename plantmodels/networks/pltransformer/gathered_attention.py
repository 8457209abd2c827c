"""Eq. 4 for an exported graph: one gather fetches all neighbors, whatever their dilation."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

NEIGHBOR_COUNT = 9


def compute_gathered_attention(
    q: Tensor, k: Tensor, v: Tensor, dilations: tuple[int, ...]
) -> Tensor:
    """Return Eq. 4 for `q`, `k` and `v`. They and the result are (B, H, W, heads, D)."""
    _, height, width, head_count, head_dim = q.shape
    index_array = _compute_neighbor_indices(height, width, head_count, dilations)
    neighbor_indices = torch.from_numpy(index_array).to(q.device)

    def gather_windows(tensor: Tensor) -> Tensor:
        padded_rows = F.pad(tensor.flatten(1, 3), (0, 0, 0, 1))
        return padded_rows.index_select(1, neighbor_indices).unflatten(1, (-1, NEIGHBOR_COUNT))

    logits = gather_windows(k) @ (q.flatten(1, 3) * head_dim**-0.5)[..., None]
    weights = logits.squeeze(3).softmax(dim=2)
    return (weights[:, :, None] @ gather_windows(v)).view_as(q)


def _compute_neighbor_indices(
    height: int, width: int, head_count: int, dilations: tuple[int, ...]
) -> np.ndarray:
    """Return nine row indices for each position and head.

    A neighbor outside the feature map gets the index of an appended row of zeros.
    """
    y, x, head, neighbor = np.ogrid[:height, :width, :head_count, :NEIGHBOR_COUNT]
    dilation = np.repeat(dilations, head_count // len(dilations))[head]
    neighbor_y = y + (neighbor // 3 - 1) * dilation
    neighbor_x = x + (neighbor % 3 - 1) * dilation
    is_inside = (neighbor_y >= 0) & (neighbor_y < height) & (neighbor_x >= 0) & (neighbor_x < width)
    row_indices = (neighbor_y * width + neighbor_x) * head_count + head
    zero_row_index = height * width * head_count
    return np.where(is_inside, row_indices, zero_row_index).astype(np.int32).ravel()
