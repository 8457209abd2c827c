"""Learned position embeddings (§3.1.4)."""

import torch
from torch import Tensor, nn

INITIAL_STD = 0.02


class PositionEmbedding(nn.Module):
    """Adds a row embedding to the first half of the channels, and a column's to the second."""

    def __init__(self, width: int, grid_size: int) -> None:
        super().__init__()
        self.rows = nn.Parameter(torch.randn(grid_size, width // 2) * INITIAL_STD)
        self.columns = nn.Parameter(torch.randn(grid_size, width // 2) * INITIAL_STD)

    def forward(self, features: Tensor) -> Tensor:
        height, width = features.shape[2:]
        rows = self.rows[:height, None].expand(-1, width, -1)
        columns = self.columns[None, :width].expand(height, -1, -1)
        embedding = torch.cat([rows, columns], dim=-1)
        # Without the cast, the float32 embedding would promote the whole level out of bf16.
        # With the channels last, its gradient is summed over the batch many times faster.
        return (features.permute(0, 2, 3, 1) + embedding.to(features.dtype)).permute(0, 3, 1, 2)
