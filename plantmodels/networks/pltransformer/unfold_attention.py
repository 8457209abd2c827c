"""The reference implementation of Eq. 4, against which the others are tested and timed."""

import torch
import torch.nn.functional as F
from torch import Tensor


def compute_unfold_attention(q: Tensor, k: Tensor, v: Tensor, dilations: tuple[int, ...]) -> Tensor:
    """Return Eq. 4 for `q`, `k` and `v`. They and the result are (B, H, W, heads, D)."""
    batch_size, height, width, _, head_dim = q.shape

    def unfold_windows(tensor: Tensor, dilation: int) -> Tensor:
        """Return the windows as (B, H, W, heads, D, 9)."""
        feature_map = tensor.flatten(3).permute(0, 3, 1, 2)
        windows = F.unfold(feature_map, 3, dilation=dilation, padding=dilation)
        return windows.view(batch_size, -1, head_dim, 9, height, width).permute(0, 4, 5, 1, 2, 3)

    outputs = []
    head_groups = [tensor.chunk(len(dilations), dim=3) for tensor in (q, k, v)]
    for dilation, queries, keys, values in zip(dilations, *head_groups, strict=True):
        logits = queries[..., None, :] @ unfold_windows(keys, dilation) * head_dim**-0.5
        weights = logits.softmax(dim=-1)
        outputs.append((weights @ unfold_windows(values, dilation).mT).squeeze(-2))
    return torch.cat(outputs, dim=3)
