"""Compiled blocks against eager ones. A CPU runs the traced graphs without generating code."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from plantmodels import create_model
from plantmodels.common.hardware import select_device
from plantmodels.kernels.compiled_blocks import create_compiled_patches
from plantmodels.kernels.patching import MethodPatcher
from plantmodels.kernels.selection import create_gpu_patches
from plantmodels.networks.pltransformer.config import PLTransformerConfig
from plantmodels.networks.pltransformer.model import SymmetricBlock
from tests.support.training import flatten_gradients, flatten_weights

DEVICE = select_device()


@pytest.fixture(autouse=True)
def select_backend(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if DEVICE.type == "cpu":
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))


def create_stage(dilations=(1, 2, 3)):
    """Return one stage of PLTransformer and its loss. Triton's interpreter is too slow for four."""
    config = PLTransformerConfig(dilations=dilations, attention_dropout=0)
    stage = nn.Sequential(SymmetricBlock(6, 3, config))
    features = torch.randn(2, 6, 3, 3, device=DEVICE)
    return stage, lambda network: network(features).square().mean()


def create_ea_hfa(**overrides):
    settings = {"backbone": "test_resnet", "width": 16, "selection": "none"}
    network = create_model("ea-hfa", 4, image_size=64, pretrained=False, **settings | overrides)
    images = torch.randn(4, 3, 64, 64, device=DEVICE)
    labels = torch.arange(4, device=DEVICE)
    return network, lambda network: network.compute_losses(images, labels, 0.5)["loss"]


def run_step(network, compute_loss, compiled_patches):
    torch.manual_seed(0)
    with MethodPatcher(create_gpu_patches(network, DEVICE) + compiled_patches):
        loss = compute_loss(network)
    loss.backward()
    return loss.item()


@pytest.mark.parametrize(
    ("create_network", "other_trial"),
    [
        (create_stage, {"dilations": (2,)}),
        (create_ea_hfa, {"k": (128, 64, 32, 16), "alpha": 0.7, "t_start": 3}),
    ],
)
def test_compiled_step_matches_eager_and_serves_other_trials(create_network, other_trial):
    torch.manual_seed(0)
    for stance, overrides in (("default", {}), ("fail_on_recompile", other_trial)):
        expected, compute_loss = create_network(**overrides)
        actual = copy.deepcopy(expected.to(DEVICE))

        expected_loss = run_step(expected, compute_loss, [])
        with torch.compiler.set_stance(stance):
            actual_loss = run_step(actual, compute_loss, create_compiled_patches(actual))

        assert actual_loss == pytest.approx(expected_loss, rel=1e-4)
        error = flatten_gradients(actual) - flatten_gradients(expected)
        assert error.norm() < 0.01 * flatten_gradients(expected).norm()
        # These include the running statistics of the batch norms.
        assert flatten_weights(actual).allclose(flatten_weights(expected), atol=1e-3)


@pytest.mark.parametrize(
    ("name", "expected_types"),
    [
        ("pltransformer", {"Sequential", "SymmetricBlock"}),
        ("ea-hfa", {"Bottleneck", "EAHFA"}),
        ("convnext_atto", {"Sequential", "ConvNeXtBlock", "NormMlpClassifierHead"}),
        ("vit_tiny_patch16_224", {"PatchEmbed", "Block"}),
    ],
)
def test_blocks_are_the_repeated_units(name, expected_types):
    with torch.device("meta"):
        network = create_model(name, 4, pretrained=False)

    patches = create_compiled_patches(network)

    assert {type(patch.layer).__name__ for patch in patches} == expected_types
