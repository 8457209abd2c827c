"""Which directory level names the class, in a source that introduces new classes."""

import pytest

from plantmodels.common.errors import PlantlabError
from plantmodels.data.labels.directory_labels import infer_directory_labels
from tests.support.annotations import create_source

CROP_PATHS = ("potato/rust/1.jpg", "tomato/rust/1.jpg", "tomato/mold/1.jpg")


def infer_labels(paths, class_level="auto", declared_names=()):
    """Return the label of each of `paths`, in order."""
    return list(infer_directory_labels(create_source(*paths), class_level, declared_names).values())


@pytest.mark.parametrize(
    "template",
    ["{}/1.jpg", "export/all/{}/1.JPG", "x/Train/{}/1.png", "{}/test_set/1.jpg", "{}/day 1/1.jpg"],
)
def test_class_level_is_inferred_in_common_layouts(template):
    assert infer_labels([template.format("rust"), template.format("番茄")]) == ["rust", "番茄"]


@pytest.mark.parametrize("templates", [("train/{}", "extra/{}"), ("Set/{}", "set/Set/{}")])
def test_directory_that_repeats_the_classes_is_not_a_class(templates):
    classes = ["rust", "scab"]
    paths = [f"{template.format(name)}/1.jpg" for template in templates for name in classes]
    assert infer_labels(paths) == classes * 2


@pytest.mark.parametrize(
    ("paths", "class_level", "declared_names", "expected_labels"),
    [
        (["rust/day1/1.jpg", "rust/day2/1.jpg"], "outer", ["scab"], ["rust", "rust"]),
        (["tomato/rust/1.jpg"], "both", [], ["tomato rust"]),
        (["june/scab/1.jpg"], "outer", ["scab"], ["scab"]),
    ],
)
def test_single_outer_directory_follows_the_class_level(
    paths, class_level, declared_names, expected_labels
):
    assert infer_labels(paths, class_level, declared_names) == expected_labels


def test_two_varying_levels_are_ambiguous():
    with pytest.raises(PlantlabError, match="'potato/rust'"):
        infer_labels(CROP_PATHS)


@pytest.mark.parametrize(
    ("class_level", "declared_names", "expected_labels"),
    [
        ("auto", ["Tomato", "Potato"], ["potato", "tomato", "tomato"]),
        ("inner", [], ["rust", "rust", "mold"]),
        ("both", [], ["potato rust", "tomato rust", "tomato mold"]),
    ],
)
def test_configuration_selects_among_varying_levels(class_level, declared_names, expected_labels):
    assert infer_labels(CROP_PATHS, class_level, declared_names) == expected_labels


@pytest.mark.parametrize("seasons", [("2026", "2026"), ("wet", "dry")])
def test_farms_and_seasons_are_never_classes(seasons):
    expected = {
        f"{farm}/{season}/{name}/{index}.jpg": name
        for farm, season in zip(("Nakuru", "Kisumu"), seasons, strict=True)
        for name in ("rust", "scab")
        for index in range(2)
    }
    expected |= {"Eldoret/rust/1.jpg": "rust", "Eldoret/rust/close-ups/1.jpg": "rust"}
    source = create_source(*expected, f"Nakuru/{seasons[0]}/stray.jpg")
    with pytest.raises(PlantlabError, match="outer for 'Nakuru', inner for 'rust'"):
        infer_directory_labels(source, "auto")
    assert infer_directory_labels(source, "inner") == expected


def test_nested_directory_beside_flat_classes_is_ambiguous():
    paths = [f"{name}/{index}.jpg" for name in ("rust", "healthy") for index in range(3)]
    paths += ["rust/close-ups/1.jpg", "Nakuru/scab/1.jpg"]
    with pytest.raises(PlantlabError, match="'Nakuru/scab'"):
        infer_labels(paths)
    assert set(infer_labels(paths, "inner")) == {"rust", "healthy", "scab"}
