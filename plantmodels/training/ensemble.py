"""Fit the convex parts of a `TransformerEAHFA`: its linear probe, and its members' weights."""

import copy
import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from plantmodels.evaluation.optimization import minimize_loss
from plantmodels.evaluation.temperature import fit_temperature
from plantmodels.networks.criterion import to_probabilities
from plantmodels.networks.ea_hfa.transformer_model import TransformerEAHFA
from plantmodels.networks.frozen_transformer import POOLING_FACTORS
from plantmodels.networks.linear_probe import LinearProbe

PROBE_L2_PENALTY = 0.005  # added to the summed loss, for embeddings of unit expected norm
# Of the three shallower depths, whose textures help on one crop and distract among many.
SHALLOW_SCALES = (1.0, 0.15)
MIN_FEATURE_STD = 1e-4
MEMBER_WEIGHT_PENALTY = 4.0  # pulls the weights toward equality, which matters on few images


class LabeledEmbeddings(NamedTuple):
    """The frozen embeddings of N images, with their labels."""

    embeddings: Tensor  # (N, F)
    labels: Tensor  # class indices (N,), or probabilities (N, classes)


def select_linear_probe(
    probe: LinearProbe,
    train: LabeledEmbeddings,
    val: LabeledEmbeddings,
    class_weights: Tensor | None = None,
) -> None:
    """Fit `probe` on `train` with each of `SHALLOW_SCALES`, and keep the best fit to `val`."""
    shallow_size = len(probe.mean) - len(probe.mean) // len(POOLING_FACTORS)
    feature_scales = torch.ones_like(probe.mean)
    candidates = []
    for shallow_scale in SHALLOW_SCALES:
        feature_scales[:shallow_size] = shallow_scale
        fit_linear_probe(probe, train.embeddings, train.labels, feature_scales, class_weights)
        logits = probe(val.embeddings).cpu()
        labels = val.labels.cpu()
        loss = F.cross_entropy(logits / fit_temperature(logits, labels), labels).item()
        candidates.append((loss, copy.deepcopy(probe.state_dict())))
    _, best_state = min(candidates, key=lambda candidate: candidate[0])
    probe.load_state_dict(best_state)


def fit_linear_probe(
    probe: LinearProbe,
    embeddings: Tensor,
    labels: Tensor,
    feature_scales: Tensor,
    class_weights: Tensor | None = None,
) -> None:
    """Set `probe` to the L2-regularized logistic regression of `labels` on `embeddings` (N, F).

    A standardized feature is multiplied by its entry of `feature_scales`, so a low one is penalized
    more. The result does not depend on `probe`'s former weights, so retraining forgets nothing.
    """
    probe.mean.copy_(embeddings.mean(dim=0))
    probe.std.copy_(embeddings.std(dim=0, correction=0).clamp(min=MIN_FEATURE_STD))
    unit_scales = F.normalize(feature_scales, dim=0)
    inputs = (embeddings - probe.mean).mul_(unit_scales / probe.std)
    weight = torch.zeros_like(probe.linear.weight, requires_grad=True)
    bias = torch.zeros_like(probe.linear.bias, requires_grad=True)

    def compute_loss() -> Tensor:
        loss = F.cross_entropy(
            F.linear(inputs, weight, bias), labels, class_weights, reduction="sum"
        )
        return loss + PROBE_L2_PENALTY * weight.square().sum()

    minimize_loss(compute_loss, [weight, bias])
    with torch.no_grad():
        probe.linear.weight.copy_(weight * unit_scales)
        probe.linear.bias.copy_(bias)


def weight_members(
    network: TransformerEAHFA, member_logits: Tensor, labels: np.ndarray
) -> tuple[Tensor, dict[str, float]]:
    """Fit the member weights of `network`. Return its logits, and each member's metrics."""
    targets = torch.from_numpy(labels)
    weights = fit_member_weights(member_logits, targets)
    network.member_weights.copy_(weights)
    is_label = to_probabilities(targets, member_logits.shape[2]) > 0
    accuracies = is_label.gather(1, member_logits.argmax(dim=2)).double().mean(dim=0)
    metrics = {}
    for name, accuracy, weight in zip(network.member_names, accuracies, weights, strict=True):
        metrics[f"{name}_accuracy"] = accuracy.item()
        metrics[f"{name}_weight"] = weight.item()
    return (member_logits * weights[:, None]).sum(dim=1), metrics


def fit_member_weights(member_logits: Tensor, labels: Tensor) -> Tensor:
    """Return the positive weights of `member_logits` (N, members, classes) that fit `labels`."""
    member_count = member_logits.shape[1]
    log_weights = torch.full((member_count,), -math.log(member_count), requires_grad=True)

    def compute_loss() -> Tensor:
        weights = log_weights.exp()
        logits = (member_logits * weights[:, None]).sum(dim=1)
        loss = F.cross_entropy(logits, labels, reduction="sum")
        return loss + MEMBER_WEIGHT_PENALTY * (weights - 1 / member_count).square().sum()

    if member_logits.isfinite().all():  # the trainer reports a diverged run
        minimize_loss(compute_loss, [log_weights])
    return log_weights.detach().exp()
