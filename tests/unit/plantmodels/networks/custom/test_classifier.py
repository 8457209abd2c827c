"""What plantlab adds to a plain module, and which modules it refuses before training."""

import pytest
import torch

from plantmodels import create_model
from plantmodels.common.errors import PlantlabError
from plantmodels.evaluation.saliency import compute_grad_cam
from plantmodels.kernels.cpu_patches import create_cpu_patches
from plantmodels.networks.check import validate_network
from plantmodels.training.student import Student
from plantmodels.training.warm_start import resize_classifier_head
from tests.support.custom_networks import NETWORK_NAME
from tests.support.training import create_run_config, create_trainer

IMAGES = torch.randn(2, 48, 48, 3, generator=torch.Generator().manual_seed(0)).permute(0, 3, 1, 2)
MODULE_TEMPLATE = """
    import torch
    from torch import nn

    class create(nn.Module):
        def __init__(self, num_classes):
            super().__init__()
            self.conv = nn.Conv2d(3, 8, 8, stride=8)
            self.head = nn.Linear(8, num_classes)
            {constructor}

        def forward(self, x):
            logits = self.head(self.conv(x).mean(dim=(2, 3)))
            return {output}
"""


def test_embedding_has_each_resolution_and_the_input_of_the_head():
    outputs = create_trainer(network=NETWORK_NAME).network.eval().compute_outputs(IMAGES)

    shapes = [tuple(level.shape[1:]) for level in outputs.patch_features]
    assert shapes == [(16, 24, 24), (32, 12, 12), (32, 6, 6)]
    assert outputs.embedding.shape == (2, 2 * (16 + 32 + 32) + 128)


def test_student_fits_its_feature_maps_to_the_teacher():
    student = Student(create_model(NETWORK_NAME, 4), IMAGES, map_shape=(2, 5, 6, 6))

    assert [projection.in_features for projection in student.projections] == [32, 32]


@pytest.mark.parametrize(
    ("layers", "expected_size"),
    [
        ("nn.Conv2d(3, 8, 8, 8), nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1)", 6),
        ("nn.Conv2d(3, 8, 4, 4).requires_grad_(False)", 12),
        ("nn.Identity()", 48),
    ],
)
def test_grad_cam_uses_the_last_feature_map(define_network, layers, expected_size):
    name = define_network(f"""
        from torch import nn
        def create(num_classes):
            return nn.Sequential({layers}, nn.Flatten(), nn.LazyLinear(num_classes))
    """)
    network = create_model(name, 4, image_size=48).eval()

    assert compute_grad_cam(network, IMAGES[:1]).heatmap.shape == (expected_size, expected_size)


def test_fused_kernels_keep_an_activation_that_several_layers_share():
    features = create_model(NETWORK_NAME, 4).model.features

    patched_layers = [patch.layer for patch in create_cpu_patches(features, bf16=False)]

    assert features[2] in patched_layers
    assert features[7] not in patched_layers


def test_pretrained_factory_gets_its_arguments_and_keeps_the_head_apart(define_network):
    name = define_network("""
        from torch import nn
        def create(num_classes, image_size, pretrained=True, widths=[4]):
            model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, num_classes))
            model.arguments = (image_size, pretrained, widths)
            model.input_mean = [0.5, 0.5, 0.5]
            return model
    """)

    network = create_model(name, 4, image_size=96, widths=(2, 3))

    assert network.model.arguments == (96, True, [2, 3])
    assert set(network.get_pretrained_parameters()) == set(network.model[0].parameters())
    assert (network.input_mean, network.min_image_size) == ((0.5, 0.5, 0.5), 96)


def test_network_subclass_is_not_wrapped(define_network):
    source = MODULE_TEMPLATE.format(constructor="", output="logits").replace("nn.Module", "Network")
    name = define_network("\n    from plantmodels.networks.base import Network" + source)

    assert type(create_model(name, 4)).__name__ == "create"


def test_warm_start_keeps_known_classes_in_any_dimension(define_network):
    constructor = "self.prototypes = nn.Parameter(torch.randn(3, num_classes))"
    output = "logits + x.mean(dim=(2, 3)) @ self.prototypes"
    name = define_network(MODULE_TEMPLATE.format(constructor=constructor, output=output))
    model = create_trainer(network=name).model

    network = resize_classifier_head(model, [model.classes[3], "new", model.classes[0]])

    torch.testing.assert_close(network(IMAGES)[:, [0, 2]], model.network(IMAGES)[:, [3, 0]])


@pytest.mark.parametrize(
    ("constructor", "output", "expected_pattern"),
    [
        ("1 / 0", "logits", r"cannot be created: ZeroDivisionError.*mine.py:9: `1 / 0`"),
        ("", "self.head(x)", r"cannot train at 96 px.*mine.py:13: `return self.head\(x\)`"),
        ("", "logits, x", r"\(2, 7\) here, but returns tuple"),
        ("", "logits[:, :2]", r"returns \(2, 2\)"),
        ("", "logits.softmax(dim=1)", "returns probabilities"),
        ("", "logits.detach()", "no trainable parameter"),
        ("", "logits / 0", "loss of the untrained network"),
        ("", "logits.exp().add_(1)", "cannot train.*inplace operation"),
        ("self.bias = torch.randn(num_classes)", "logits + self.bias", "saved and loaded"),
        ("", "logits + (x + torch.ones(96)).mean()", "at 64 px.*Set train.start_size"),
    ],
)
def test_module_that_cannot_train_or_be_saved_is_refused(
    define_network, constructor, output, expected_pattern
):
    name = define_network(MODULE_TEMPLATE.format(constructor=constructor, output=output))

    with pytest.raises(PlantlabError, match=expected_pattern) as error:
        validate_network(create_run_config(name, image_size=96, start_size=0.5))
    assert "\n" not in str(error.value)


def test_check_keeps_the_random_state():
    expected_state = torch.get_rng_state()

    validate_network(create_run_config(NETWORK_NAME, width=4))

    assert torch.equal(torch.get_rng_state(), expected_state)
