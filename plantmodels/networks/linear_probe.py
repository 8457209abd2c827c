"""A linear classifier on standardized features, which is fitted without the optimizer."""

import torch
from torch import Tensor, nn


class LinearProbe(nn.Module):
    """Maps embeddings (B, F) to logits.

    The standardization is not folded into the weights, where it would not survive bf16 or int8.
    """

    mean: Tensor  # (F,)
    std: Tensor  # (F,)

    def __init__(self, embedding_size: int, num_classes: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(embedding_size))
        self.register_buffer("std", torch.ones(embedding_size))
        self.linear = nn.Linear(embedding_size, num_classes).requires_grad_(False)

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.linear((embeddings - self.mean) / self.std)
