"""The settings that change what a run is fitted to: class weights, focal loss and mixup."""

import numpy as np
import torch
from torch import Tensor

from plantmodels.config import TrainingConfig
from plantmodels.networks.criterion import Criterion, to_probabilities
from plantmodels.training.inputs import TrainingData

# A class's weight is its frequency to this power.
CLASS_WEIGHT_EXPONENTS = {"sqrt": -0.5, "balanced": -1.0}


def create_criterion(config: TrainingConfig, data: TrainingData, device: torch.device) -> Criterion:
    """Return the loss that `config` selects, with class weights for the images of `data`."""
    class_weights = None
    if config.class_weights != "none":
        targets = to_probabilities(torch.from_numpy(data.train.targets), len(data.classes))
        sampling_counts = torch.tensor(np.broadcast_to(data.oversampling_counts, len(data.train)))
        frequencies = sampling_counts.float() @ targets
        exponent = CLASS_WEIGHT_EXPONENTS[config.class_weights]
        class_weights = compute_class_weights(frequencies, exponent).to(device)
    return Criterion(config.label_smoothing, config.focal_gamma, class_weights)


def compute_class_weights(frequencies: Tensor, exponent: float) -> Tensor:
    """Return `frequencies ** exponent`, scaled so that a sampled image has a mean weight of 1."""
    weights = frequencies.clamp(min=1) ** exponent
    return weights * frequencies.sum() / (weights @ frequencies)


def mix_batch(batch: list[Tensor], alpha: float, rng: np.random.Generator) -> list[Tensor]:
    """Apply mixup: blend each row of every tensor with the previous row, by Beta(alpha, alpha)."""
    fractions = torch.from_numpy(rng.beta(alpha, alpha, len(batch[0]))).to(batch[0].device)

    def mix_rows(tensor: Tensor) -> Tensor:
        weights = fractions.to(tensor.dtype).view(-1, *[1] * (tensor.ndim - 1))
        return tensor.lerp(tensor.roll(1, dims=0), weights)

    return [mix_rows(tensor) for tensor in batch]
