import math

import pytest
import torch

from plantmodels import create_model
from plantmodels.common.errors import PlantlabError
from plantmodels.networks.ea_hfa.auto_transformer import select_transformer
from tests.support.training import create_run_config

BASE = "vit_base_patch14_dinov2.lvd142m"
SMALL = "vit_small_patch14_dinov2.lvd142m"


def create_network(image_size=64, **settings):
    torch.manual_seed(0)
    settings = {"backbone": "test_vit", "width": 16} | settings
    return create_model("ea-hfa", 5, pretrained=False, image_size=image_size, **settings)


@pytest.mark.parametrize(
    "backbone",
    [
        SMALL,
        "vit_small_patch14_reg4_dinov2",
        "vit_base_patch16_siglip_224",
        "deit_tiny_distilled_patch16_224",
        "eva02_tiny_patch14_224",
        "vit_small_patch16_dinov3",
        "beit_base_patch16_224",
    ],
)
def test_timm_vision_transformers_give_four_levels(backbone):
    with torch.device("meta"):
        transformer = create_network(112, backbone=backbone).transformer
        features = transformer.unpack_features(transformer(torch.zeros(2, 3, 112, 112)))
    assert features.embedding.shape == (2, transformer.embedding_size)
    assert [level.shape[2] for level in features.levels] == transformer.grid_sizes


def test_k_selects_the_same_fraction_as_on_a_cnn():
    network = create_network(224, k=(56**2 // 2, 28**2 // 4, 14**2, 1))
    assert network.transformer.grid_sizes == [14, 14, 7, 7]
    assert network.k == [14**2 // 2, 14**2 // 4, 7**2, 1]


@pytest.mark.parametrize("setting", [{"alpha": 0.9}, {"t_start": 2.0}])
def test_alignment_settings_change_the_gradient(setting):
    images = torch.randn(4, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    gradients = []
    for network in (create_network().eval(), create_network(**setting).eval()):
        network.compute_losses(images, torch.arange(4), 0.0)["loss"].backward()
        gradients.append(network.laterals[0][0].weight.grad)
    assert not torch.allclose(*gradients)


def test_cnn_gets_its_own_size_and_normalization():
    network = create_network(96, backbone="resnet10t", transformer="test_vit", backbone_size=64)
    assert network.input_std != network.cnn.input_std
    cnn_inputs = []
    network.cnn.backbone.register_forward_pre_hook(lambda _, inputs: cnn_inputs.extend(inputs))
    network(torch.ones(2, 3, 96, 96))

    red = network.input_mean[0] + network.input_std[0]
    expected = (red - network.cnn.input_mean[0]) / network.cnn.input_std[0]
    torch.testing.assert_close(cnn_inputs[0][:, 0], torch.full((2, 64, 64), expected))


@pytest.mark.parametrize(
    ("backbone", "transformer"), [("test_resnet", "resnet18"), ("test_vit", "test_vit2")]
)
def test_unusable_transformer_is_named(backbone, transformer):
    with pytest.raises(PlantlabError, match=transformer):
        create_network(backbone=backbone, transformer=transformer)


@pytest.mark.parametrize(
    ("image_count", "budget_seconds", "settings", "expected"),
    [
        (2_000, math.inf, {}, BASE),
        (8_000, math.inf, {}, SMALL),
        (50_000, math.inf, {}, "none"),
        (2_000, 1_200, {}, SMALL),
        (8_000, 600, {}, "none"),
        (2_000, math.inf, {"image_size": 448}, SMALL),
        (2_000, math.inf, {"pretrained": False}, "none"),
        (2_000, math.inf, {"backbone": SMALL}, "none"),
        (50_000, 60, {"transformer": BASE}, BASE),
    ],
)
def test_auto_selects_what_the_dataset_affords(image_count, budget_seconds, settings, expected):
    config = create_run_config("ea-hfa", **{"transformer": "auto", "pretrained": True} | settings)
    assert select_transformer(config, image_count, budget_seconds).model.transformer == expected


def test_auto_keeps_the_cnn_at_its_size_and_shortens_its_schedule():
    config = create_run_config(
        "ea-hfa", transformer="auto", pretrained=True, image_size=160, min_steps=600, passes=1
    )
    config = select_transformer(config, 100)
    assert (config.model.backbone_size, config.training.image_size) == (160, 224)
    assert (config.training.min_steps, config.training.passes) == (360, 0.6)


@pytest.mark.parametrize(("tuned_blocks", "expected"), [(None, 3), (0, 0), (6, 6)])
def test_auto_tunes_three_blocks_by_default(tuned_blocks, expected):
    settings = {"transformer": "auto", "pretrained": True, "tuned_blocks": tuned_blocks}
    config = select_transformer(create_run_config("ea-hfa", **settings), 100)
    assert config.model.tuned_blocks == expected


def test_auto_keeps_an_explicit_duration():
    config = create_run_config("ea-hfa", transformer="auto", pretrained=True, min_steps=0, passes=2)
    assert select_transformer(config, 100).training.passes == 2
