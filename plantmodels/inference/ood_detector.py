"""The out-of-distribution (OOD) score: a standardized sum of signals, with a per-domain threshold.

`plantmodels.evaluation.ood_fitting` fits the parameters.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plantmodels.networks.base import NetworkOutputs
from plantmodels.networks.ea_hfa.transformer_model import REQUIRED_MEMBER_NAMES
from plantmodels.networks.frozen_transformer import STATISTIC_COUNT, STATISTICS_PER_DEPTH

KERNEL_SHARPNESS = 3.0  # the kernel of two unit vectors is exp(sharpness * (cosine - 1))
PROBE_MEMBER_INDEX = REQUIRED_MEMBER_NAMES.index("probe")
# In standard deviations of familiar images. Below it the reject detector adds nothing, so that
# examples of an unrelated kind add no noise to the score.
REJECT_MARGIN = 2.0
MEDIAN_SCORE = 0.3  # of a domain's validation images; its threshold scores 1


class OodDetector(nn.Module):
    """Scores a network's outputs against each of D domains.

    Every matrix has rank 3, which is what keeps it in float32 in a quantized export.
    """

    # The buffer names are keys of calibration.safetensors, after the prefix `detector.`.
    # S is the number of signals, N of prototypes, W of channels, and F of features.
    signal_weights: Tensor  # (D, S): each signal's weight, divided by its standard deviation
    medians: Tensor  # (D,): of the raw scores of validation images
    thresholds: Tensor  # (D,): on the raw score
    # Only with a frozen transformer:
    prototypes: Tensor  # (D, W, N): the normalized class tokens of training images
    prototype_weights: Tensor  # (D, N): of the one-class kernel regression; 0 for padding
    # Only with reject examples. The output is standardized on validation images.
    reject_weights: Tensor  # (D, F, 1)
    reject_biases: Tensor  # (D,)

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.float().contiguous())

    def compute_signals(self, outputs: NetworkOutputs, distances: Tensor) -> dict[str, Tensor]:
        """Return the signals (D, B) that `outputs` allow, each higher for an unfamiliar image.

        `distances` (B, D) are the squared Mahalanobis distances of the embeddings.
        """
        signals = {"distance": distances.T.clamp(min=1e-6).log()}
        logits = outputs.logits.float()
        if outputs.frozen_embedding is not None:
            cosines = get_class_tokens(outputs.frozen_embedding)[None] @ self.prototypes
            support = (apply_kernel(cosines) * self.prototype_weights[:, None]).sum(dim=2)
            signals["one_class"] = 1 - support
        if outputs.member_logits is not None:
            probabilities = outputs.member_logits.float().softmax(dim=2)
            # The probability that the members, each sampling a label, do not all agree
            signals["disagreement"] = 1 - probabilities.log().sum(dim=1).exp().sum(dim=1)
            logits = outputs.member_logits[:, PROBE_MEMBER_INDEX].float()
        signals["uncertainty"] = 1 - logits.softmax(dim=1).amax(dim=1)
        return {name: values.expand_as(signals["distance"]) for name, values in signals.items()}

    def compute_raw_scores(self, outputs: NetworkOutputs, distances: Tensor) -> Tensor:
        """Return the weighted sum (D, B) of the signals, plus the reject detector's excess."""
        signals = torch.stack(list(self.compute_signals(outputs, distances).values()), dim=2)
        raw_scores = (signals * self.signal_weights[:, None]).sum(dim=2)
        if not hasattr(self, "reject_weights"):
            return raw_scores
        products = get_reject_features(outputs)[None] @ self.reject_weights
        return raw_scores + F.relu(products[:, :, 0] + self.reject_biases[:, None] - REJECT_MARGIN)

    def forward(self, outputs: NetworkOutputs, distances: Tensor) -> Tensor:
        """Return positive scores (B, D): `MEDIAN_SCORE` at the median, and 1 at the threshold."""
        raw_scores = self.compute_raw_scores(outputs, distances).T
        fractions = (raw_scores - self.medians) / (self.thresholds - self.medians)
        start = _invert_softplus(MEDIAN_SCORE)
        return F.softplus(start + fractions * (_invert_softplus(1) - start))


def get_class_tokens(frozen_embedding: Tensor) -> Tensor:
    """Return the last block's class token (B, W) at unit length. It tells crops apart best."""
    statistics = frozen_embedding.float().unflatten(1, (STATISTIC_COUNT, -1))
    return F.normalize(statistics[:, -STATISTICS_PER_DEPTH])


def get_reject_features(outputs: NetworkOutputs) -> Tensor:
    """Return the input (B, F) of the reject detector: frozen features, if there are any."""
    if outputs.frozen_embedding is None:
        return outputs.embedding.float()
    return outputs.frozen_embedding.float()


def apply_kernel(cosines: Tensor) -> Tensor:
    """Return the Gaussian kernel of the pairs of unit vectors that have `cosines`."""
    return (KERNEL_SHARPNESS * (cosines - 1)).exp()


def _invert_softplus(value: float) -> float:
    return math.log(math.expm1(value))
