"""Fitting one domain of an `OodDetector`: regressions on `train`, scales and threshold on `val`."""

import math

import torch
from scipy.stats import t as student_t
from torch import Tensor

from plantmodels.inference.ood_detector import (
    OodDetector,
    apply_kernel,
    get_class_tokens,
    get_reject_features,
)
from plantmodels.networks.base import NetworkOutputs

IN_DISTRIBUTION_FRACTION = 0.95  # of a domain's unseen images, which its threshold accepts
OUTLIER_FENCE = 3  # in interquartile ranges above the third quartile
# The weights of the signals beside the main one, for a model that makes no error.
AUXILIARY_WEIGHTS = {"distance": 0.5, "disagreement": 0.75, "uncertainty": 0.25}
ONE_CLASS_RIDGE = 0.003
REJECT_RIDGE = 0.001
MIN_THRESHOLD_GAP = 0.1  # above the median, in standard deviations
EPSILON = 1e-4  # the lower limit of a scale, which identical images would make 0


def fit_detector_tensors(
    train: NetworkOutputs,
    val: NetworkOutputs,
    val_distances: Tensor,
    val_accuracy: float,
    reject_examples: NetworkOutputs | None = None,
) -> dict[str, Tensor]:
    """Return one domain's `OodDetector` buffers, each with a leading dimension of 1.

    `val_distances` (B, 1) are the squared Mahalanobis distances of the embeddings in `val`.
    """
    tensors = {}
    if train.frozen_embedding is not None:
        class_tokens = get_class_tokens(train.frozen_embedding)
        tensors["prototypes"] = class_tokens.T[None]
        tensors["prototype_weights"] = fit_one_class_weights(class_tokens)[None]
    if reject_examples is not None:
        weights = fit_reject_weights(*map(get_reject_features, (train, reject_examples)))
        products = get_reject_features(val) @ weights
        scale = _compute_scale(products)
        tensors["reject_weights"] = weights[None, :, None] / scale
        tensors["reject_biases"] = -products.median()[None] / scale

    signals = OodDetector(tensors).compute_signals(val, val_distances)
    signal_weights = compute_signal_weights(list(signals), val_accuracy)
    scales = torch.stack([_compute_scale(values) for values in signals.values()])
    tensors["signal_weights"] = (signal_weights / scales)[None]

    (raw_scores,) = OodDetector(tensors).compute_raw_scores(val, val_distances)
    tensors["medians"] = raw_scores.median()[None]
    min_threshold = tensors["medians"] + MIN_THRESHOLD_GAP
    tensors["thresholds"] = fit_ood_threshold(raw_scores).maximum(min_threshold)
    return tensors


def compute_signal_weights(names: list[str], accuracy: float) -> Tensor:
    """Return the weights of the standardized signals `names`, with a Euclidean norm of 1.

    A model with a low `accuracy` is as uncertain of familiar images as of others, and its embedding
    separates little, so the auxiliary signals fade out towards an accuracy of 50%.
    """
    main_name = "one_class" if "one_class" in names else "distance"
    reliability = max(0.0, 2 * accuracy - 1) ** 2
    weights = torch.tensor(
        [1.0 if name == main_name else reliability * AUXILIARY_WEIGHTS[name] for name in names]
    )
    return weights / weights.norm()


def fit_one_class_weights(class_tokens: Tensor) -> Tensor:
    """Return the dual weights (N,) of a kernel ridge regression of `class_tokens` on the target 1.

    The regression decays to 0 with the loss of what all the training images have in common, which
    is their crop. A distance would also grow with everything in which they differ.
    """
    kernel = apply_kernel(class_tokens @ class_tokens.T).double()
    image_count = len(kernel)
    ridge = ONE_CLASS_RIDGE * image_count * max(1 - kernel.mean().item(), EPSILON)
    return _solve_ridge(kernel, torch.full((image_count,), ridge), torch.ones(image_count))


def fit_reject_weights(train_features: Tensor, reject_features: Tensor) -> Tensor:
    """Return the weights (F,) of a ridge classifier in which both sets have the same total weight.

    Its output has an arbitrary offset, and is higher for `reject_features`.
    """
    scales = train_features.std(dim=0, correction=0)
    # A feature that is nearly constant in training must not get an unbounded weight.
    scales = scales.clamp(min=max(0.1 * scales.mean().item(), 1e-9)) * math.sqrt(len(scales))
    features = (torch.cat([train_features, reject_features]) - train_features.mean(dim=0)) / scales
    counts = torch.tensor([len(train_features), len(reject_features)])
    targets = torch.tensor([0.0, 1.0]).repeat_interleave(counts)
    ridges = REJECT_RIDGE * counts.repeat_interleave(counts)
    features = features.double()
    # The constant in the kernel is the intercept.
    dual_weights = _solve_ridge(features @ features.T + 1, ridges, targets)
    return (dual_weights.double() @ features).float() / scales


def fit_ood_threshold(scores: Tensor) -> Tensor:
    """Return the score that `IN_DISTRIBUTION_FRACTION` of unseen images like `scores` are below."""
    scores = scores.sort().values
    count = len(scores)
    # The conformal rank, unlike the plain quantile, makes the fraction hold for unseen images.
    rank = math.ceil(IN_DISTRIBUTION_FRACTION * (count + 1))
    if rank < count or count == 1:
        return scores[min(rank, count) - 1]
    # In a small sample that rank is the maximum, so one outlier would make the threshold useless.
    first_quartile, third_quartile = scores.quantile(torch.tensor([0.25, 0.75]))
    fence = third_quartile + OUTLIER_FENCE * (third_quartile - first_quartile)
    scores = scores.clamp(max=fence.maximum(scores[-2]))
    if rank == count:
        return scores[-1]
    # Even the maximum accepts too few, so extrapolate with a normal prediction bound.
    factor = student_t.ppf(IN_DISTRIBUTION_FRACTION, count - 1) * math.sqrt(1 + 1 / count)
    return scores[-1].maximum(scores.mean() + factor * scores.std())


def _solve_ridge(kernel: Tensor, ridges: Tensor, targets: Tensor) -> Tensor:
    return torch.linalg.solve(kernel + ridges.double().diag(), targets.double()).float()


def _compute_scale(values: Tensor) -> Tensor:
    return values.std(correction=0).clamp(min=EPSILON)
