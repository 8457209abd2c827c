import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from plantmodels import create_model
from plantmodels.common.errors import PlantlabError
from plantmodels.networks.ea_hfa.alignment import compute_alignment_loss
from plantmodels.networks.ea_hfa.config import EAHFAConfig
from plantmodels.networks.timm_classifier import TimmClassifier

STRIDES = [4, 8, 16, 32]
IMAGES = torch.randn(4, 3, 64, 64, generator=torch.Generator().manual_seed(0))
LABELS = torch.tensor([0, 1, 2, 0])
ABLATIONS = {
    "PAN": {"alignment": False, "selection": "none"},
    "PAN and HFA": {"selection": "none"},
    "PAN and EA": {"alignment": False},
    "no PAN": {"pan": False},
    "no position embedding": {"position_embedding": False},
    "reduced K": {"k": (128, 64, 32, 16)},
    "no GCN": {"classifier": "linear"},
    "T = 1": {"t_start": 1},
    "T = 10": {"t_end": 10},
    "mean entropy": {"selection": "mean-entropy"},
}


def get_grid_sizes(image_size):
    return [image_size // stride for stride in STRIDES]


def create_small_network(image_size=64, backbone="test_resnet", **settings):
    torch.manual_seed(0)
    return create_model("ea-hfa", 3, False, image_size, backbone=backbone, width=16, **settings)


def test_mask_alone_carries_gradient_to_the_pixel_classifiers():
    network = create_small_network(alignment=False, pixel_loss=0)

    network.compute_losses(IMAGES, LABELS, progress=0)["loss"].backward()

    for classifier in network.pixel_classifiers:
        assert classifier[-1].weight.grad.abs().sum() > 0


def test_loss_follows_equation_14():
    network = create_small_network(alpha=0.3, pixel_loss=0).eval()
    _, score_maps = network.forward_features(IMAGES)
    alignment_loss = compute_alignment_loss(score_maps, torch.tensor(5.5))
    expected = 0.3 * alignment_loss + F.cross_entropy(network(IMAGES), LABELS)

    actual = network.compute_losses(IMAGES, LABELS, progress=0.5)["loss"]

    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("settings", ABLATIONS.values(), ids=ABLATIONS)
def test_ablation_changes_the_loss_and_has_no_unused_parameter(settings):
    full_loss = create_small_network().compute_losses(IMAGES, LABELS, progress=0.5)["loss"]
    network = create_small_network(**settings)

    loss = network.compute_losses(IMAGES, LABELS, progress=0.5)["loss"]
    loss.backward()

    assert loss != full_loss
    assert [name for name, parameter in network.named_parameters() if parameter.grad is None] == []


def test_disabling_every_module_leaves_the_backbone():
    network = create_small_network(pan=False, alignment=False, selection="none")

    assert isinstance(network, TimmClassifier)


@pytest.mark.parametrize(
    ("backbone", "image_size"),
    [("mobilenetv3_small_050", 100), ("convnext_atto", 100), ("swin_tiny_patch4_window7_224", 64)],
)
def test_any_backbone_with_four_levels_is_accepted(backbone, image_size):
    network = create_small_network(image_size, backbone)

    assert network(torch.randn(2, 3, image_size, image_size)).shape == (2, 3)


def test_backbone_without_four_levels_is_rejected():
    with pytest.raises(PlantlabError, match="'mixer_s32_224' does not have 4 feature"):
        create_small_network(backbone="mixer_s32_224")


@pytest.mark.parametrize(
    ("image_size", "expected"), [(224, [256, 128, 64, 32]), (448, [1024, 512, 256, 128])]
)
def test_point_counts_scale_with_area(image_size, expected):
    assert EAHFAConfig().compute_point_counts(STRIDES, get_grid_sizes(image_size)) == expected


@given(
    st.integers(32, 512), st.tuples(*(st.integers(1, (224 // stride) ** 2) for stride in STRIDES))
)
def test_valid_k_fits_at_every_image_size(image_size, k):
    point_counts = EAHFAConfig(k=k).compute_point_counts(STRIDES, get_grid_sizes(image_size))

    for point_count, stride in zip(point_counts, STRIDES, strict=True):
        assert 1 <= point_count <= (image_size // stride) ** 2


def test_k_above_a_levels_position_count_is_rejected():
    with pytest.raises(PlantlabError, match="level 4 has only 49 positions"):
        EAHFAConfig(k=(1, 1, 1, 50)).compute_point_counts(STRIDES, get_grid_sizes(224))
