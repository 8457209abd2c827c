"""The labels of an evaluated source."""

import pytest

from plantmodels.common.errors import PlantlabError
from plantmodels.data.config import DataConfig
from plantmodels.data.manifest import ImageRecord, Manifest
from plantmodels.data.sources import Source
from tasks.datasets.additions import AddRequest
from tasks.evaluation.labels import create_class_policy, label_source, resolve_model_classes

MANIFEST = Manifest(
    [
        ImageRecord("0", "", "", "Leaf rust", "lab", former_labels=("orange dust",)),
        ImageRecord("1", "", "", "Scab", "lab"),
    ]
)
POLICY = create_class_policy(MANIFEST, DataConfig(aliases={"roya": "Leaf rust"}), ["Mildew"])


def label_paths(paths, label_file=None, require_labels=True):
    """Return each path's label."""
    source = Source("/photos", dict.fromkeys(paths, bytes))
    request = AddRequest(source.origin, label_file and str(label_file))
    results = label_source(source, request, POLICY, require_labels)
    return {result.record.path: result.record.label for result in results}


@pytest.mark.parametrize(
    ("directory", "expected_label"),
    [
        ("leaf_rust", "Leaf rust"),
        ("roya", "Leaf rust"),
        ("orange dust", "Leaf rust"),
        ("test/farm 1/scab", "Scab"),
        ("mildew", "Mildew"),
        ("Leaf rsut", "Leaf rsut"),
        ("scab/roya", ""),
    ],
)
def test_directory_resolves_to_label(directory, expected_label):
    assert list(label_paths([f"{directory}/1.jpg"]).values()) == [expected_label]


def test_model_classes_follow_renames_and_aliases():
    current_names = resolve_model_classes(POLICY, ["orange dust", "roya", "Mildew"])
    assert current_names == {"orange dust": "Leaf rust", "roya": "Leaf rust", "Mildew": "Mildew"}


def test_aliases_that_swap_classes_leave_model_classes_unchanged():
    config = DataConfig(aliases={"Scab": "Leaf rust", "Leaf rust": "Scab"})
    policy = create_class_policy(MANIFEST, config, MANIFEST.classes)
    current_names = resolve_model_classes(policy, MANIFEST.classes)
    assert current_names == {"Leaf rust": "Leaf rust", "Scab": "Scab"}


def test_unknown_label_has_the_directories_that_differ():
    paths = ["all/potato/healthy/1.jpg", "all/pepper/healthy/2.jpg", "all/Pepper/Healthy/3.jpg"]
    expected_labels = ["potato/healthy", "pepper/healthy", "pepper/healthy"]
    assert list(label_paths(paths).values()) == expected_labels


def test_unlisted_images_and_missing_files_are_kept(tmp_path):
    label_file = tmp_path / "labels.csv"
    label_file.write_text("file,label\n1.jpg,scab\n2.jpg,blight\n4.jpg,scab\n")
    labels = label_paths(["1.jpg", "2.jpg", "3.jpg", "notes.txt"], label_file)
    assert labels == {"1.jpg": "Scab", "2.jpg": "blight", "3.jpg": "", "4.jpg": ""}


def test_flat_directory_is_refused_unless_labels_are_optional():
    with pytest.raises(PlantlabError, match="no class"):
        label_paths(["1.jpg"])
    labels = label_paths(["1.jpg", "images/2.jpg"], require_labels=False)
    assert labels == {"1.jpg": "", "images/2.jpg": ""}
