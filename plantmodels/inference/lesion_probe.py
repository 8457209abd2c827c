"""A linear probe from a network's patch features to leaf and lesion scores."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

GRID_SIZE = 16  # patches a side


@dataclass(frozen=True)
class LesionProbe:
    """Scores each patch as leaf and as lesion. The field names are the keys of its stored file."""

    weight: Tensor  # (2, F)
    bias: Tensor  # (2,)

    def __call__(self, patch_features: Sequence[Tensor]) -> Tensor:
        """Return (B, GRID_SIZE, GRID_SIZE, 2): leaf and lesion scores, mostly from 0 to 1."""
        features = stack_patch_features(patch_features)
        return F.linear(features, self.weight.to(features.device), self.bias.to(features.device))


def stack_patch_features(patch_features: Sequence[Tensor]) -> Tensor:
    """Normalize each level (B, C, H, W), and concatenate them as (B, GRID_SIZE, GRID_SIZE, F)."""
    levels = []
    for level in patch_features:
        mode = "area" if level.shape[2] > GRID_SIZE else "bilinear"
        features = F.interpolate(level.float(), (GRID_SIZE, GRID_SIZE), mode=mode)
        levels.append(F.layer_norm(features.permute(0, 2, 3, 1), [level.shape[1]]))
    return torch.cat(levels, dim=3)
