"""Temperature scaling of logits."""

import torch
import torch.nn.functional as F
from torch import Tensor

TEMPERATURE_GRID = torch.logspace(-1, 1.3, 140)


def fit_temperature(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the maximum-likelihood temperature in `TEMPERATURE_GRID`.

    Platt's label smoothing keeps a validation split without errors from giving a confidence of 1.
    """
    label_smoothing = 1 / (len(targets) + 2)
    losses = [
        F.cross_entropy(logits / temperature, targets, label_smoothing=label_smoothing)
        for temperature in TEMPERATURE_GRID
    ]
    return TEMPERATURE_GRID[torch.stack(losses).argmin()]
