from collections import Counter

import pytest

from plantmodels.data import edits
from plantmodels.data.config import DataConfig
from plantmodels.data.manifest import REMOVED
from tests.support.dataset_builder import (
    HEALTHY,
    POWDER,
    SPOTS,
    count_labels,
    draw_leaves,
    filter_by_label,
)

NEW_IMAGE_PATH = f"{HEALTHY}/new.jpg"


@pytest.fixture
def source_directory(small_image_directory):
    return small_image_directory


@pytest.fixture
def first_version(dataset, source_directory):
    return dataset.add_source(source_directory).manifest


@pytest.fixture
def healthy_records(first_version):
    return filter_by_label(first_version.records, HEALTHY)


def write_new_image(directory):
    [image] = draw_leaves(1, seed=2, label=HEALTHY)
    image.save(directory / NEW_IMAGE_PATH)


def test_corrections_persist_when_source_is_added_again(dataset, source_directory, healthy_records):
    mislabeled, removed = healthy_records[:2]
    dataset.apply_edit(edits.relabel_images, {mislabeled.sha256: "Synthetic brown spots"}, {})
    expected = dataset.apply_edit(edits.remove_images, [removed])

    result = dataset.add_source(source_directory)

    assert result.manifest == expected
    assert count_labels(expected) == Counter({HEALTHY: 2, SPOTS: 5, POWDER: 4})
    assert "--restore" in result.rejected_files[removed.path]


def test_removed_image_returns_if_restorable(dataset, source_directory, first_version):
    dataset.apply_edit(edits.remove_images, first_version.records[:1])
    result = dataset.add_source(source_directory, restorable_reasons=[REMOVED])
    assert result.manifest == first_version


def test_restored_version_has_its_original_id(dataset, first_version, healthy_records):
    dataset.apply_edit(edits.relabel_images, {healthy_records[0].sha256: SPOTS}, {})
    dataset.apply_edit(edits.remove_images, healthy_records[1:2])

    assert dataset.apply_edit(edits.restore_version, first_version).id == first_version.id
    assert len({entry["id"] for entry in dataset.store.read_history()}) == 3


def test_class_rename_persists_and_applies_to_later_images(
    dataset, source_directory, healthy_records
):
    mislabeled, *remaining = healthy_records
    dataset.apply_edit(edits.relabel_images, {mislabeled.sha256: SPOTS}, {})
    labels = {record.sha256: "Well" for record in remaining}
    renamed = dataset.apply_edit(edits.relabel_images, labels, {}, is_class_rename=True)

    for _ in range(2):
        assert dataset.add_source(source_directory).manifest == renamed
    write_new_image(source_directory)
    manifest = dataset.add_source(source_directory).manifest
    assert count_labels(manifest) == {"Well": 4, SPOTS: 5, POWDER: 4}


def test_correction_takes_precedence_over_alias(dataset, source_directory, healthy_records):
    dataset.apply_edit(edits.relabel_images, {healthy_records[0].sha256: SPOTS}, {})
    manifest = dataset.add_source(source_directory, DataConfig(aliases={HEALTHY: "Well"})).manifest
    assert count_labels(manifest) == {"Well": 3, SPOTS: 5, POWDER: 4}


def test_correction_of_last_image_is_not_a_class_rename(dataset, source_directory, healthy_records):
    mislabeled, *remaining = healthy_records
    dataset.apply_edit(edits.relabel_images, {mislabeled.sha256: SPOTS}, {})
    dataset.add_source(source_directory, DataConfig(aliases={HEALTHY: "Well"}))
    dataset.apply_edit(edits.remove_images, remaining)
    write_new_image(source_directory)

    records = dataset.add_source(source_directory).manifest.records

    assert [record.label for record in records if record.path == NEW_IMAGE_PATH] == [HEALTHY]


def test_restored_version_keeps_its_removals(dataset, source_directory, first_version):
    second_version = dataset.apply_edit(edits.remove_images, first_version.records[:1])
    dataset.apply_edit(edits.restore_version, first_version)
    dataset.apply_edit(edits.restore_version, second_version)
    assert dataset.add_source(source_directory).manifest == second_version


@pytest.mark.parametrize("aliases", [{}, {SPOTS: "Spots"}])
def test_adding_unchanged_source_keeps_restored_version(
    dataset, source_directory, first_version, aliases
):
    min((source_directory / HEALTHY).iterdir()).rename(source_directory / SPOTS / "moved.jpg")
    write_new_image(source_directory)
    config = DataConfig(aliases=aliases)
    second_version = dataset.add_source(source_directory, config).manifest

    for expected in (first_version, first_version, second_version):
        dataset.apply_edit(edits.restore_version, expected)
        assert dataset.add_source(source_directory, config).manifest.id == expected.id
