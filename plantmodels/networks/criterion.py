"""The loss between logits and labels, which every classifier of a network is trained with."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

# The focal factor's derivative is infinite at 0, for a `focal_gamma` below 1.
MIN_ERROR_PROBABILITY = 1e-6


@dataclass(frozen=True)
class Criterion:
    """Cross-entropy, with label smoothing, class weights and the focal factor (1 - p) ** gamma."""

    label_smoothing: float = 0.0
    focal_gamma: float = 0.0
    class_weights: Tensor | None = None  # (classes,)

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the mean loss. `targets` are class indices (B,) or probabilities (B, classes).

        The mean is over the images, and not over their weights, so that micro-batches add up.
        """
        logits = logits.float()
        if not self.focal_gamma and self.class_weights is None:
            return F.cross_entropy(logits, targets, label_smoothing=self.label_smoothing)
        class_count = logits.shape[1]
        targets = to_probabilities(targets, class_count)
        log_probabilities = logits.log_softmax(dim=1)
        class_losses = -log_probabilities
        if self.focal_gamma:
            errors = (1 - log_probabilities.exp()).clamp(min=MIN_ERROR_PROBABILITY)
            class_losses = class_losses * errors**self.focal_gamma
        label_losses = class_losses.lerp(
            class_losses.mean(dim=1, keepdim=True), self.label_smoothing
        )
        # The weight is the label's. That of a rare class must not amplify every image's smoothing.
        if self.class_weights is not None:
            targets = targets * self.class_weights
        return (targets * label_losses).sum(dim=1).mean()


CROSS_ENTROPY = Criterion()


def to_probabilities(targets: Tensor, class_count: int) -> Tensor:
    """Return `targets` as probabilities (B, classes). A negative class index gives zeros."""
    if targets.ndim == 2:
        return targets
    return (targets[:, None] == torch.arange(class_count, device=targets.device)).float()
