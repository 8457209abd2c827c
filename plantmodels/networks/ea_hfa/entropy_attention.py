"""Entropy attention (§3.1.2): select the K positions where a pixel classifier is most confident."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

EPSILON = 1e-8
PEAK_FRACTION = 0.1  # of a score map's positions


def create_pixel_classifier(width: int, num_classes: int) -> nn.Module:
    """Create the map of Eq. 4, from features (B, C, H, W) to scores Z (B, classes, H, W)."""
    return nn.Sequential(
        nn.Conv2d(width, width, 1, bias=False),
        nn.BatchNorm2d(width),
        nn.ReLU(inplace=True),
        nn.Conv2d(width, num_classes, 1),
    )


def pool_image_logits(scores: Tensor, include_peaks: bool) -> Tensor:
    """Pool a score map to logits (B, classes), which the image's label supervises.

    The mean rewards confidence at every position. With `include_peaks`, it is averaged with the
    mean of each class's highest scores, which rewards confidence on lesions.
    """
    flat_scores = scores.float().flatten(2)
    if not include_peaks:
        return flat_scores.mean(dim=2)
    peak_count = max(1, int(PEAK_FRACTION * flat_scores.shape[2]))
    peaks = flat_scores.topk(peak_count, dim=2, sorted=False).values
    return (flat_scores.mean(dim=2) + peaks.mean(dim=2)) / 2


def compute_entropy_map(scores: Tensor) -> Tensor:
    """Return E of Eq. 5-6, (B, H*W), in float32: in bf16 most positions would tie."""
    probabilities = scores.float().flatten(2).softmax(dim=1)
    return -(probabilities * (probabilities + EPSILON).log()).sum(dim=1)


def select_points(entropy: Tensor, k: int, selection: str = "low-entropy") -> Tensor:
    """Return the indices (B, K) of the `k` best positions, best first.

    `selection` prefers the lowest entropy (`low-entropy`) or the nearest to the map's mean
    (`mean-entropy`). Ties go to the lower index on every device.
    """
    if selection == "mean-entropy":
        entropy = (entropy - entropy.mean(dim=1, keepdim=True)).abs()
    if torch.compiler.is_exporting():  # ONNX has no stable sort, but its TopK is stable
        return entropy.topk(k, dim=1, largest=False).indices
    return entropy.argsort(dim=1, stable=True)[:, :k]


def compute_straight_through_mask(entropy: Tensor, point_indices: Tensor, beta: float) -> Tensor:
    """Return M of Eq. 7-9, (B, H*W), with the hard mask's value and the soft mask's gradient."""
    weights = torch.sigmoid(-beta * entropy)
    soft_mask = weights * point_indices.shape[1] / weights.sum(dim=1, keepdim=True)
    hard_mask = torch.zeros_like(soft_mask).scatter(1, point_indices, 1.0)
    return hard_mask + (soft_mask - soft_mask.detach())


def apply_entropy_attention(
    features: Tensor, scores: Tensor, k: int, beta: float, selection: str
) -> Tensor:
    """Return the `features` at the `k` selected positions times their mask, (B, K, C)."""
    entropy = compute_entropy_map(scores)
    point_indices = select_points(entropy.detach(), k, selection)
    mask = compute_straight_through_mask(entropy, point_indices, beta).gather(1, point_indices)
    flat_features = features.flatten(2).transpose(1, 2)
    channel_count = flat_features.shape[2]
    points = flat_features.gather(1, point_indices[..., None].expand(-1, -1, channel_count))
    return points * mask[..., None].to(points.dtype)


def pool_uniformly(features: Tensor, k: int) -> Tensor:
    """Average all positions into `k` points (B, K, C): the ablation without entropy attention."""
    return F.adaptive_avg_pool1d(features.flatten(2), k).transpose(1, 2)
