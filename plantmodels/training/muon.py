"""Muon (Jordan et al., 2024): update each weight matrix along its orthogonalized momentum.

Updates are scaled to AdamW's RMS (Liu et al., 2025), so one learning rate serves both. The
implementations in torch and timm always compute in bf16, which most CPUs can only emulate.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9
ADAMW_UPDATE_RMS = 0.2
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_ITERATIONS = 5
# Limits on a matrix's smaller dimension. VGG's classifier would take seconds per step.
MIN_MATRIX_SIZE = 4
MAX_MATRIX_SIZE = 2048


class Muon(torch.optim.AdamW):
    """Muon for weight matrices, and AdamW for biases, norms and depthwise kernels.

    `dtype` is the precision of the orthogonalization. A step clears the matrices' gradients.
    With `is_batched`, matrices of one rank are orthogonalized together. That launches fewer kernels
    on a GPU, and would only add arithmetic on a CPU.
    """

    def __init__(
        self, parameter_groups: list[dict[str, Any]], dtype: torch.dtype, is_batched: bool = False
    ) -> None:
        super().__init__(parameter_groups, fused=True)
        self.dtype = dtype
        self.is_batched = is_batched

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [
                weight
                for weight in group["params"]
                if weight.grad is not None and _is_eligible_matrix(weight)
            ]
            batches = (
                _group_by_rank(weights) if self.is_batched else [[weight] for weight in weights]
            )
            for batch in batches:
                torch._foreach_mul_(batch, 1 - group["lr"] * group["weight_decay"])
                self._update_matrices(batch, torch.as_tensor(group["lr"]))
        super().step()

    def _update_matrices(self, weights: list[Tensor], lr: Tensor) -> None:
        gradients: list[Any] = [weight.grad for weight in weights]
        for weight in weights:
            weight.grad = None  # so that AdamW skips it
            if not self.state[weight]:  # AdamW expects `step` in every state that it loads
                self.state[weight].update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
        momenta = [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        nesterov_updates = torch._foreach_lerp(gradients, momenta, MOMENTUM)
        # Convolution weights are channels-last in memory, and the column order does not matter.
        matrices = [update.movedim(1, -1).flatten(1) for update in nesterov_updates]
        directions = orthogonalize_matrices(matrices, self.dtype)
        for weight, direction in zip(weights, directions, strict=True):
            scale = ADAMW_UPDATE_RMS * max(direction.shape) ** 0.5
            target = weight.movedim(1, -1)
            target.addcmul_(direction.reshape(target.shape), lr, value=-scale)


def _group_by_rank(weights: list[Tensor]) -> list[list[Tensor]]:
    batches = defaultdict(list)
    for weight in weights:
        batches[_get_max_rank(weight)].append(weight)
    return list(batches.values())


def _get_max_rank(weight: Tensor) -> int:
    return min(len(weight), weight.shape[1:].numel())


def _is_eligible_matrix(weight: Tensor) -> bool:
    if weight.ndim < 2 or weight.shape[1] == 1:
        return False
    return MIN_MATRIX_SIZE <= _get_max_rank(weight) <= MAX_MATRIX_SIZE


def orthogonalize_matrices(matrices: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Move all but the smallest singular values of each matrix near 1, by Newton-Schulz.

    The matrices have the same smaller dimension. They are padded with zeros to one batch, which
    does not change their singular values.
    """
    rank = min(matrices[0].shape)
    length = max(max(matrix.shape) for matrix in matrices)
    x = matrices[0].new_zeros(len(matrices), rank, length, dtype=dtype)

    def get_views(batch: Tensor) -> list[Tensor]:
        # A tall matrix is transposed, for the smaller Gram matrix.
        return [
            padded[:, : matrix.shape[1]] if len(matrix) == rank else padded[:, : len(matrix)].T
            for padded, matrix in zip(batch, matrices, strict=True)
        ]

    for view, matrix in zip(get_views(x), matrices, strict=True):
        view.copy_(matrix)
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)  # b G + c G^2
        x = torch.baddbmm(x, polynomial, x, beta=a)
    return get_views(x)
