"""High-throughput CPU inference: fused batch norm, and bf16 with a float32 pass for low margins."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import nn

from plantmodels.common.hardware import create_autocast, has_native_bf16
from plantmodels.inference.fusion import fuse_conv_batch_norm
from plantmodels.inference.predictions import CONFIDENCE_THRESHOLD, OOD_THRESHOLD, Predictions
from plantmodels.inference.trained_model import TrainedModel
from plantmodels.kernels.selection import select_prediction_kernels
from plantmodels.networks.ea_hfa.transformer_model import TransformerEAHFA

MIN_OPTIMIZED_IMAGE_COUNT = 16
# Thresholds on `estimate_cpu_work`. Below the first, copying the network takes longer than fusion
# saves. Below the second, bf16 gains little speed and causes the largest errors.
MIN_FUSION_WORK = 5e10
MIN_BF16_WORK = 5e11
CONFIDENCE_MARGIN = 0.05  # exceeds the 99th percentile of bf16's rounding error
# The OOD score includes the confidence, and amplifies its error about twofold near the threshold.
OOD_SCORE_MARGIN = 0.15


def estimate_cpu_work(model: TrainedModel) -> int:
    """Return the parameter count times the input's pixel count, or 0 for a model on a GPU.

    A frozen transformer does not count: it has no batch norm, and a precision of its own.
    """
    if model.device.type != "cpu":
        return 0
    network = model.network
    image_size = model.preprocessing.crop_size
    if isinstance(network, TransformerEAHFA):
        if network.cnn is None:
            return 0
        image_size = network.cnn.image_size
        network = network.cnn
    return sum(parameter.numel() for parameter in network.parameters()) * image_size**2


class TorchPredictor:
    """An `InferenceBackend` that selects the fastest way to run `model` on each batch.

    It caches optimized copies of the network, so the weights of `model` must not change.
    """

    def __init__(self, model: TrainedModel) -> None:
        # As in the feature cache, so that the gate scores what `predict` returns.
        self.model = replace(model, transformer_precision="auto")
        self.decode_spec = model.decode_spec
        self.classes = model.classes
        self.label_rule = model.label_rule
        self.severity_grades = model.severity_grades
        self.healthy_classes = model.healthy_classes
        self.chunk_size = model.chunk_size
        self._cpu_work = estimate_cpu_work(model)

    def predict_batch(self, pixels: Sequence[np.ndarray]) -> Predictions:
        """Predict on any number of images that are decoded with `decode_spec`."""
        if self._cpu_work < MIN_FUSION_WORK or len(pixels) < MIN_OPTIMIZED_IMAGE_COUNT:
            return self.model.predict_batch(pixels)
        if self._cpu_work < MIN_BF16_WORK or not has_native_bf16(self.model.device):
            return _predict_with_kernels(self._fused_model, pixels, bf16=False)

        predictions = _predict_with_kernels(self._bf16_model, pixels, bf16=True)
        low_margin_indices = find_low_margin_indices(predictions)
        if len(low_margin_indices) > 0:
            images = [pixels[index] for index in low_margin_indices]
            float32_predictions = _predict_with_kernels(self._fused_model, images, bf16=False)
            predictions.probabilities[low_margin_indices] = float32_predictions.probabilities
            predictions.ood_scores[low_margin_indices] = float32_predictions.ood_scores
        return predictions

    @cached_property
    def _fused_model(self) -> TrainedModel:
        shape = (1, self.decode_spec.size, self.decode_spec.size, 3)
        random_pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        example_input = self.model.preprocessing(torch.from_numpy(random_pixels))
        return replace(self.model, network=fuse_conv_batch_norm(self.model.network, example_input))

    @cached_property
    def _bf16_model(self) -> TrainedModel:
        """The fused model with bf16 weights, which autocast would otherwise convert per batch."""
        network = copy.deepcopy(self._fused_model.network)
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                layer.bfloat16()
        return replace(self.model, network=network)


def _predict_with_kernels(
    model: TrainedModel, pixels: Sequence[np.ndarray], bf16: bool
) -> Predictions:
    kernel_patcher = select_prediction_kernels(model.network, model.device, bf16)
    with create_autocast(model.device, "bf16" if bf16 else "float32"), kernel_patcher:
        return model.predict_batch(pixels)


def find_low_margin_indices(predictions: Predictions) -> np.ndarray:
    """Return the indices of the images whose label or status a rounding error could change."""
    top_two = np.sort(predictions.probabilities, axis=1)[:, -2:]
    # Both probabilities can move, so half their gap changes the label. One class has no gap.
    label_margins = np.diff(top_two).min(axis=1, initial=1) / 2
    if predictions.label_rule:
        # Rounding changes a small probability in proportion to its size.
        threshold = predictions.label_rule.threshold
        threshold_margins = abs(predictions.probabilities - threshold) / min(1, 4 * threshold)
        label_margins = np.minimum(label_margins, threshold_margins.min(axis=1))
    status_margins = abs(predictions.confidences - CONFIDENCE_THRESHOLD)
    has_low_confidence_margin = np.minimum(label_margins, status_margins) < CONFIDENCE_MARGIN
    has_low_ood_margin = abs(predictions.ood_scores - OOD_THRESHOLD) < OOD_SCORE_MARGIN
    return np.flatnonzero(has_low_confidence_margin | has_low_ood_margin)
