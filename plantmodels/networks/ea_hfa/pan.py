"""Feature aggregation (§3.1.4): project the levels to one width, and mix them with a PAN."""

import torch.nn.functional as F
from torch import Tensor, nn


def create_lateral_projection(channel_count: int, width: int) -> nn.Module:
    """Create the projection of one backbone level from `channel_count` channels to `width`."""
    return nn.Sequential(
        nn.Conv2d(channel_count, channel_count, 1),
        nn.ReLU(inplace=True),
        nn.Conv2d(channel_count, width, 1),
    )


def pool_to_size_of(features: Tensor, reference: Tensor) -> Tensor:
    """Average-pool `features` to the height and width of `reference`."""
    return F.adaptive_avg_pool2d(features, (reference.shape[2], reference.shape[3]))


def aggregate_paths(levels: list[Tensor]) -> list[Tensor]:
    """Apply a parameter-free path aggregation network to `levels` (B, C, H, W), shallow to deep."""
    outputs = list(levels)
    for index in reversed(range(len(outputs) - 1)):  # top-down
        upsampled = F.interpolate(outputs[index + 1], size=outputs[index].shape[2:])
        outputs[index] = outputs[index] + upsampled
    for index in range(1, len(outputs)):  # bottom-up
        outputs[index] = outputs[index] + pool_to_size_of(outputs[index - 1], outputs[index])
    return outputs
