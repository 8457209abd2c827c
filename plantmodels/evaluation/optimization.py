"""Minimize a small, smooth loss with L-BFGS."""

from collections.abc import Callable

import torch
from torch import Tensor

MAX_ITERATIONS = 60
LBFGS_HISTORY_SIZE = 10


def minimize_loss(compute_loss: Callable[[], Tensor], parameters: list[Tensor]) -> None:
    """Update `parameters` in place."""
    optimizer = torch.optim.LBFGS(
        parameters,
        max_iter=MAX_ITERATIONS,
        history_size=LBFGS_HISTORY_SIZE,
        line_search_fn="strong_wolfe",
    )

    def compute_gradients() -> Tensor:
        optimizer.zero_grad()
        loss = compute_loss()
        loss.backward()
        return loss

    optimizer.step(compute_gradients)
