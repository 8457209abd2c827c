"""The ordinal severity output: a cumulative-link model on a network's embeddings.

`plantmodels.evaluation.severity_fitting` fits the parameters.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plantmodels.networks.base import NetworkOutputs


class SeverityHead(nn.Module):
    """Maps a network's outputs to one score, and that to the probability of each of `grades`."""

    # The buffer names are the keys of severity.safetensors.
    mean: Tensor  # (F,): of the training images' features
    weights: Tensor  # (1, F, 1); rank 3 keeps it in float32 in a quantized export
    cut_points: Tensor  # (grades - 1,), ascending: the scores between adjacent grades

    def __init__(self, grades: Sequence[str], tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self.grades = tuple(grades)
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.float().contiguous())

    def forward(self, outputs: NetworkOutputs) -> Tensor:
        """Return probabilities (B, grades)."""
        scores = ((get_severity_features(outputs) - self.mean)[None] @ self.weights)[0]
        return compute_grade_probabilities(scores, self.cut_points)


def get_severity_features(outputs: NetworkOutputs) -> Tensor:
    """Return the embedding (B, F), joined with a frozen transformer's if there is one."""
    embeddings = [outputs.embedding, outputs.frozen_embedding]
    return torch.cat([features.float() for features in embeddings if features is not None], dim=1)


def compute_grade_probabilities(scores: Tensor, cut_points: Tensor) -> Tensor:
    """Return probabilities (B, grades) for `scores` (B, 1), under the proportional-odds model."""
    cumulative = (cut_points - scores).sigmoid()
    return F.pad(cumulative, (0, 1), value=1.0) - F.pad(cumulative, (1, 0))
