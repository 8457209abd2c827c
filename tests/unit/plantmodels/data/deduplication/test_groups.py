"""Grouping of synthetic images through ingestion, and its effect on their splits."""

import random

import pytest
from PIL import ExifTags, Image, ImageOps

from plantmodels.data import edits
from plantmodels.data.config import SplitConfig
from plantmodels.data.ingestion import UnusableIdsError, regroup_records
from plantmodels.data.manifest import EXCLUDED, HELD_OUT_SPLITS
from tests.support.dataset_builder import (
    COPY_TRANSFORMS,
    POWDER,
    SPOTS,
    create_annotation_file,
    draw_leaves,
    encode_jpeg,
    filter_by_label,
)

LINK_PATH = f"{SPOTS}/link.jpg"


@pytest.fixture
def first_version(ingested_dataset):
    return ingested_dataset.store.load_manifest()


def get_excluded_paths(manifest):
    return {record.path for record in manifest.get_split(EXCLUDED)}


def get_group_paths(manifest, group):
    return {record.path for record in manifest.records if record.group == group}


def link_test_group_to_training(dataset, manifest):
    """Add a copy of a test image with a training image's leaf id, and return the test group."""
    train_record = filter_by_label(manifest.get_split("train"), SPOTS)[0]
    test_record = filter_by_label(manifest.get_split("test"), SPOTS)[0]
    files = {
        LINK_PATH: encode_jpeg(ImageOps.mirror(dataset.open_image(test_record))),
        f"{SPOTS}/trained.jpg": dataset.store.read_image(train_record),
    }
    dataset.add_files(files, groups="file,leaf\nlink.jpg,7\ntrained.jpg,7\n")
    return get_group_paths(manifest, test_record.group)


def regroup_with_shared_id(dataset, manifest, records):
    text = "photo;Leaf ID\n" + "".join(f"{record.path};a\n" for record in records)
    updated_records, _ = edits.add_leaf_ids(manifest, create_annotation_file(text))
    return regroup_records(updated_records, manifest, dataset.cache, SplitConfig())


def test_copy_inherits_held_out_split_even_of_removed_image(ingested_dataset, first_version):
    records = filter_by_label(first_version.records, SPOTS)
    held_out_records = [record for record in records if record.split != "train"]
    ingested_dataset.apply_edit(edits.remove_images, held_out_records[:3])
    files = {}
    expected = {}
    for record, (name, transform) in zip(held_out_records, COPY_TRANSFORMS.items(), strict=False):
        path = f"Synthetic Brown Spots/{name}.jpg"
        files[path] = encode_jpeg(transform(ingested_dataset.open_image(record)))
        expected[path] = record.split

    manifest = ingested_dataset.add_files(files).manifest

    actual = {record.path: record.split for record in manifest.records if record.path in files}
    assert actual == expected


def test_image_linking_test_to_training_is_excluded_with_test_group(
    ingested_dataset, first_version
):
    test_group_paths = link_test_group_to_training(ingested_dataset, first_version)

    manifest = ingested_dataset.store.load_manifest()

    assert get_excluded_paths(manifest) == {*test_group_paths, LINK_PATH}
    assert manifest.count_by_split()["train"] == first_version.count_by_split()["train"]


def test_excluded_group_stays_excluded_in_restored_version(ingested_dataset, first_version):
    test_group_paths = link_test_group_to_training(ingested_dataset, first_version)
    restored = ingested_dataset.apply_edit(edits.restore_version, first_version)
    assert get_excluded_paths(restored) == test_group_paths


def test_late_leaf_id_excludes_leaking_group(ingested_dataset, first_version):
    train_record = first_version.get_split("train")[0]
    gate_record = first_version.get_split("gate")[0]
    manifest = regroup_with_shared_id(ingested_dataset, first_version, [train_record, gate_record])
    assert get_excluded_paths(manifest) == get_group_paths(first_version, gate_record.group)


def test_late_leaf_id_on_all_images_is_refused(ingested_dataset, first_version):
    with pytest.raises(UnusableIdsError, match="'a' is on 80 of the 80 photos"):
        regroup_with_shared_id(ingested_dataset, first_version, first_version.records)


def test_training_image_added_again_as_test_is_excluded_with_copies(
    ingested_dataset, first_version
):
    identical, mirrored = filter_by_label(first_version.get_split("train"), POWDER)[:2]
    copy_path = f"test/{POWDER}/copy.jpg"
    files = {
        f"test/{POWDER}/same.jpg": ingested_dataset.store.read_image(identical),
        copy_path: encode_jpeg(ImageOps.mirror(ingested_dataset.open_image(mirrored))),
    }

    manifest = ingested_dataset.add_files(files).manifest

    assert get_excluded_paths(manifest) == {identical.path, mirrored.path, copy_path}
    for split in HELD_OUT_SPLITS:
        assert manifest.count_by_split()[split] == first_version.count_by_split()[split]


def test_capture_times_group_shots_of_one_leaf(dataset):
    rng = random.Random(0)
    files = {}
    for index, image in enumerate(draw_leaves(120, seed=5)):
        leaf, shot = divmod(index, 4)
        exif = Image.Exif()
        timestamp = f"2026:05:{leaf + 1:02} 10:00:{shot * 5:02}"
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = timestamp
        files[f"a/{leaf}-{rng.getrandbits(96):024x}.jpg"] = encode_jpeg(image, exif=exif)

    records = dataset.add_files(files).manifest.records

    assert len({(record.path.partition("-")[0], record.group) for record in records}) == 30
    assert len({record.group for record in records}) >= 25
