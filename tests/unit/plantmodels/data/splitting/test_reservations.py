"""Ingestion of a source that has its own train, validation and test directories."""

import pytest

from plantmodels.audit.leakage import measure_supplied_split_leakage
from plantmodels.data.config import DataConfig, SplitConfig
from plantmodels.data.manifest import EXCLUDED
from plantmodels.data.splitting.overlays import apply_overlay
from tests.support.dataset_builder import COPY_TRANSFORMS, POWDER, SPOTS, draw_leaves, encode_jpeg

LABELS = (SPOTS, POWDER)


@pytest.fixture(scope="module")
def files():
    """Per class: 30 training, 5 validation and 5 test images, and a training image's copy."""
    files = {}
    directories = ["train"] * 30 + ["valid"] * 5 + ["test"] * 5
    for label in LABELS:
        images = draw_leaves(len(directories), seed=len(label), label=label)
        for index, (directory, image) in enumerate(zip(directories, images, strict=True)):
            # Names without digits have no capture order.
            files[f"{directory}/{label}/{'x' * (index + 1)}.jpg"] = encode_jpeg(image)
        files[f"test/{label}/leak.jpg"] = encode_jpeg(COPY_TRANSFORMS["rotated"](images[0]))
    return files


@pytest.fixture(scope="module")
def manifest(files, create_dataset):
    return create_dataset().add_files(files).manifest


def get_assigned_splits(manifest, supplied_split):
    return {record.split for record in manifest.records if supplied_split in record.supplied_splits}


def test_supplied_held_out_images_stay_held_out(manifest):
    assert get_assigned_splits(manifest, "test") == {"test"}
    assert get_assigned_splits(manifest, "val") <= {"val", "gate"}


def test_training_duplicate_of_test_image_is_excluded(manifest):
    actual = {record.path for record in manifest.get_split(EXCLUDED)}
    assert actual == {f"train/{label}/x.jpg" for label in LABELS}


def test_leakage_of_supplied_split_is_measured(manifest):
    results = measure_supplied_split_leakage(manifest.records)
    assert [(result.split, result.proven_count) for result in results] == [("val", 0), ("test", 2)]


def test_supplied_overlay_omits_only_leaking_images(manifest):
    expected = {"train": 58, "val": 10, "test": 12, EXCLUDED: 2}
    assert apply_overlay(manifest, "supplied").count_by_split() == expected


def test_ignored_supplied_split_lets_test_images_train(files, dataset):
    config = DataConfig(split=SplitConfig(supplied="ignore"))
    train_records = dataset.add_files(files, config).manifest.get_split("train")
    assert any(record.path.startswith("test/") and "x" in record.path for record in train_records)


def test_identical_file_in_train_and_test_is_assigned_to_test(dataset):
    images = draw_leaves(12, seed=0)
    files = {
        f"train/a/{'x' * length}.jpg": encode_jpeg(image) for length, image in enumerate(images, 1)
    }
    files["test/a/same.jpg"] = files["train/a/x.jpg"]

    manifest = dataset.add_files(files).manifest

    for version in (manifest, apply_overlay(manifest, "supplied")):
        assert [record.split for record in version.records if record.duplicate_paths] == ["test"]
