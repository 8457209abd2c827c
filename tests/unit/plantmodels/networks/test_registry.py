import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from plantmodels import create_model
from plantmodels.common.errors import PlantlabError


@pytest.mark.parametrize(
    ("name", "class_count", "published_parameter_count", "published_mac_count"),
    [("ea-hfa", 10, 32.588e6, 6.88e9), ("pltransformer", 16, 19.21e6, 3.4e9)],
)
def test_size_is_within_three_percent_of_the_paper(
    name, class_count, published_parameter_count, published_mac_count
):
    network = create_model(name, num_classes=class_count, pretrained=False).eval()

    with FlopCounterMode(display=False) as counter:
        network(torch.zeros(1, 3, 224, 224))

    parameter_count = sum(parameter.numel() for parameter in network.parameters())
    assert parameter_count == pytest.approx(published_parameter_count, rel=0.03)
    assert counter.get_total_flops() / 2 == pytest.approx(published_mac_count, rel=0.03)


@pytest.mark.parametrize(
    "name",
    ["resnet10t", "vit_tiny_patch16_224", "deit_tiny_distilled_patch16_224", "squeezenet1_1"],
)
def test_baseline_is_created_for_any_image_size(name):
    network = create_model(name, num_classes=3, pretrained=False, image_size=64)

    assert network(torch.randn(2, 3, 64, 64)).shape == (2, 3)


@pytest.mark.parametrize(
    ("name", "expected_suggestion"),
    [("eahfa", "did you mean 'ea-hfa'"), ("resnet18.a1_in2k", "resnet18.a1_in1k")],
)
def test_misspelled_name_gets_a_suggestion(name, expected_suggestion):
    with pytest.raises(PlantlabError, match=expected_suggestion):
        create_model(name, num_classes=3, pretrained=False)


@pytest.mark.parametrize("name", ["pltransformer", "alexnet"])
def test_network_without_weights_rejects_pretrained(name):
    with pytest.raises(PlantlabError, match="pretrained"):
        create_model(name, num_classes=3, pretrained=True)
