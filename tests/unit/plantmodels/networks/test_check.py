"""timm models that need special handling either pass the check, or are refused by it."""

import copy

import pytest
import torch
from torch import nn

from plantmodels.common.errors import PlantlabError
from plantmodels.networks import check
from plantmodels.networks.strided_convolutions import replace_unsafe_strides
from plantmodels.networks.timm_classifier import create_timm_model
from plantmodels.networks.weights import move_to_device
from plantmodels.training.warm_start import interpolate_weights
from tasks.config.loader import load_settings
from tasks.pipeline.preflight import validate_networks
from tests.support.training import InterruptAfterEpoch, create_run_config, create_trainer


def test_tied_weights_are_checkpointed_saved_and_interpolated_once(tmp_path):
    options = {"network": "coat_lite_tiny", "image_size": 32, "passes": 0.01, "batch_size": 2}
    trainer = create_trainer(**options)
    with pytest.raises(InterruptedError):
        trainer.fit(InterruptAfterEpoch(), tmp_path / "checkpoint")
    trainer.model.save(tmp_path)
    loaded_model = type(trainer.model).load(tmp_path)
    tied_weight = trainer.network.model.cpe1.proj.weight
    expected_weight = tied_weight / 2

    tied_weight.data.zero_()
    interpolate_weights(trainer.network, loaded_model, 0.5)

    torch.testing.assert_close(tied_weight, expected_weight)


def test_only_four_dimensional_weights_become_channels_last():
    layers = move_to_device(nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv3d(3, 4, 3)), "cpu")

    assert layers[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert layers[1].weight.is_contiguous()


@pytest.mark.parametrize(("image_size", "expected_size"), [(224, 240), (120, 120)])
def test_crossvit_resizes_images_that_its_patches_do_not_tile(image_size, expected_size):
    with torch.device("meta"):
        model = create_timm_model("crossvit_tiny_240", image_size, pretrained=False)

    assert model.img_size == (expected_size, expected_size)


def test_strided_pointwise_convolution_of_the_image_has_the_same_gradient():
    layer = nn.Conv2d(3, 48, 1, stride=2)
    expected_layer = copy.deepcopy(layer).double()
    images = torch.randn(2, 33, 33, 3).permute(0, 3, 1, 2)

    replace_unsafe_strides(move_to_device(layer, "cpu"))
    layer(images).square().mean().backward()

    expected_layer(images.double()).square().mean().backward()
    torch.testing.assert_close(layer.weight.grad, expected_layer.weight.grad.float())


@pytest.mark.parametrize(
    ("network", "overrides"), [("halonet26t", {}), ("ea-hfa", {"backbone": "halonet26t"})]
)
def test_unsupported_image_size_is_refused_with_a_supported_one(network, overrides):
    with pytest.raises(PlantlabError, match=r"at 64 px.*Set train.image_size to 256"):
        check.validate_network(create_run_config(network, image_size=64, **overrides))


def test_default_networks_are_not_run(params_path, monkeypatch):
    checked_names = []
    monkeypatch.setattr(check, "check_network", lambda name, *_: checked_names.append(name))
    check.validate_network.cache_clear()

    validate_networks(load_settings(params_path, overrides=["search.ea-hfa.k=null"]))

    assert checked_names == []
