"""A dataset that release 0.1.0 wrote. It missed that one image is a rotated copy of another."""

import shutil
from pathlib import Path

import pytest

from plantmodels.data.manifest import EXCLUDED
from tests.support.dataset_builder import SPOTS, DatasetBuilder, draw_leaves, encode_jpeg


@pytest.fixture
def dataset(tmp_path):
    dataset = DatasetBuilder(tmp_path)
    shutil.copytree(Path(__file__).with_name("dataset-format-1"), dataset.store.directory)
    return dataset


def load_versions(store):
    return {entry["id"]: store.load_manifest(entry["id"]) for entry in store.read_history()}


def add_new_image(dataset):
    [image] = draw_leaves(1, seed=1)
    return dataset.add_files({f"{SPOTS}/new.jpg": encode_jpeg(image)}).manifest


def test_versions_keep_their_ids_and_images(dataset):
    versions = load_versions(dataset.store)
    assert [manifest.id for manifest in versions.values()] == list(versions)
    image_counts = [
        len(list(dataset.store.read_images(manifest.records))) for manifest in versions.values()
    ]
    assert image_counts == [16, 17]


def test_addition_changes_only_the_split_of_the_missed_copy(dataset):
    splits = {record.sha256: record.split for record in dataset.store.load_manifest().records}

    manifest = add_new_image(dataset)

    changes = [
        (splits[record.sha256], record.split)
        for record in manifest.records
        if splits.get(record.sha256, record.split) != record.split
    ]
    assert changes == [("test", EXCLUDED)]


def test_addition_leaves_earlier_versions_unchanged(dataset):
    expected = load_versions(dataset.store)
    add_new_image(dataset)
    assert {version: dataset.store.load_manifest(version) for version in expected} == expected
