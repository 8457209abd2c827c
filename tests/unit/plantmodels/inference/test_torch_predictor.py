"""The optimized CPU paths give the results of plain float32 inference."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from plantmodels.inference import torch_predictor
from plantmodels.inference.fusion import fuse_conv_batch_norm
from plantmodels.inference.predictions import Predictions
from plantmodels.networks.base import Network
from tests.support.inference import (
    DECODE_SIZE,
    NETWORK_NAMES,
    generate_held_out_leaves,
    generate_noise_images,
    get_calibrated_model,
)

pytestmark = pytest.mark.xdist_group("calibrated-models")  # each process trains them once


class NormBeforeConvNetwork(Network):
    """Registers a convolution and a batch norm in the reverse of their execution order."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 3)
        self.norm = nn.BatchNorm2d(3)
        self.norm.running_mean += 1

    def forward(self, images):
        return self.conv(self.norm(images)).mean(dim=(2, 3))


def count_batch_norms(network):
    return sum(isinstance(module, nn.BatchNorm2d) for module in network.modules())


@pytest.mark.parametrize("network_name", NETWORK_NAMES)
@pytest.mark.parametrize(
    ("min_bf16_work", "tolerance"), [(math.inf, 1e-4), (0, 1e-2)], ids=["fused", "bf16"]
)
def test_optimized_path_matches_float32(monkeypatch, network_name, min_bf16_work, tolerance):
    monkeypatch.setattr(torch_predictor, "MIN_FUSION_WORK", 0)
    monkeypatch.setattr(torch_predictor, "MIN_BF16_WORK", min_bf16_work)
    model = get_calibrated_model(network_name)
    images = generate_held_out_leaves() + generate_noise_images()
    expected = model.predict_batch(images)

    actual = torch_predictor.TorchPredictor(model).predict_batch(images)

    assert actual.labels == expected.labels
    np.testing.assert_array_equal(actual.statuses, expected.statuses)
    assert np.median(abs(actual.confidences - expected.confidences)) < tolerance


@pytest.mark.parametrize("network_name", NETWORK_NAMES)
def test_fusion_removes_most_batch_norms(network_name):
    torch.manual_seed(0)
    network = get_calibrated_model(network_name).network
    fused_network = fuse_conv_batch_norm(network, torch.randn(1, 3, DECODE_SIZE, DECODE_SIZE))
    assert count_batch_norms(fused_network) < count_batch_norms(network) / 2


def test_norm_that_precedes_its_convolution_is_not_fused():
    torch.manual_seed(0)
    network = NormBeforeConvNetwork()
    example_input, images = torch.randn(2, 1, 3, 8, 8)
    fused_network = fuse_conv_batch_norm(network, example_input)
    torch.testing.assert_close(fused_network(images), network(images))


@pytest.mark.parametrize(
    ("probabilities", "ood_score", "has_low_margin"),
    [
        ([0.9, 0.1], 0.5, False),
        ([0.52, 0.48], 0.5, True),
        ([0.62, 0.38], 0.5, True),
        ([0.9, 0.1], 1.01, True),
        ([1.0], 0.5, False),
    ],
    ids=["clear", "label", "confidence", "ood", "one class"],
)
def test_low_margin_is_near_a_label_or_status_boundary(probabilities, ood_score, has_low_margin):
    classes = ["a", "b"][: len(probabilities)]
    predictions = Predictions(classes, np.array([probabilities]), np.array([ood_score]))
    assert len(torch_predictor.find_low_margin_indices(predictions)) == has_low_margin
