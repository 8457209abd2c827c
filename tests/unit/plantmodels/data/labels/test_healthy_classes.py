import pytest

from plantmodels.data.labels.healthy_classes import find_healthy_classes, is_healthy_name
from plantmodels.data.labels.public_datasets import PLANTDOC_CLASS_MAP


@pytest.mark.parametrize(
    "name",
    [
        *("healthy", "HEALTHY", "Tomato___healthy", "Pepper,_bell___healthy", "TomatoHealthy"),
        *("tomatohealthy", "0-healthy", "healthy2", "rice/normal", "Healthy Leaf", "Hoja sana"),
        *("no disease", "Disease-Free", "non_infected", "fresh cotton leaf", "番茄健康"),
    ],
)
def test_name_denotes_health(name):
    assert is_healthy_name(name)


@pytest.mark.parametrize(
    "name",
    [
        *("unhealthy", "UnHealthy", "not healthy", "non-healthy", "nothealthy", "abnormal"),
        *("poor health", "healthy and diseased", "diseased", "fresh lesion", "不健康", "0"),
        *("Cassava Mosaic Disease", "Tomato_Leaf_Mold", "rust leaf", "banana"),
    ],
)
def test_name_does_not_denote_health(name):
    assert not is_healthy_name(name)


def test_plantdoc_crop_names_are_healthy_beside_its_diseases():
    expected = [name for name, target in PLANTDOC_CLASS_MAP.items() if target.endswith("healthy")]

    assert find_healthy_classes(list(PLANTDOC_CLASS_MAP)) == expected


def test_crop_names_of_a_species_classifier_are_not_healthy():
    assert find_healthy_classes(["Apple leaf", "Tomato leaf"]) == []


@pytest.mark.parametrize(
    ("configured_names", "expected"),
    [
        (["control-plot", "0"], ["0", "Control_plot"]),
        (["CP"], ["Control_plot"]),
        (["Tomato leaf"], ["Tomato_healthy"]),
        (["missing"], []),
        ([], []),
    ],
)
def test_configured_names_replace_the_default(configured_names, expected):
    classes = ["0", "Control_plot", "Tomato_healthy", "rust"]

    assert find_healthy_classes(classes, configured_names, {"cp": "control plot"}) == expected
