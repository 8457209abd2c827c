import shutil

import pytest
from PIL import Image

from plantmodels.common.errors import PlantlabError
from plantmodels.data.config import DataConfig
from plantmodels.data.ingestion import NoUsableFileError, UnusableIdsError
from tests.support.dataset_builder import (
    HEALTHY,
    SPOTS,
    count_labels,
    draw_leaves,
    encode_jpeg,
    read_directory,
)


def create_files(directory, count, seed):
    images = draw_leaves(count, seed)
    return {f"{directory}/{index}.jpg": encode_jpeg(image) for index, image in enumerate(images)}


def test_store_returns_ingested_records_and_original_bytes(small_image_directory, dataset):
    records = dataset.add_source(small_image_directory).manifest.records

    assert len(records) == 12
    assert dataset.store.load_manifest().records == records
    for record in records:
        expected = (small_image_directory / record.path).read_bytes()
        assert dataset.store.read_image(record) == expected


def test_adding_stored_images_again_writes_nothing(small_image_directory, dataset, tmp_path):
    copied_directory = shutil.copytree(small_image_directory, tmp_path / "copy")
    (small_image_directory / HEALTHY / "empty.jpg").touch()
    dataset.add_source(small_image_directory)
    expected = read_directory(dataset.store.directory)

    dataset.add_source(small_image_directory)
    dataset.add_source(copied_directory)

    assert read_directory(dataset.store.directory) == expected


def test_version_id_is_independent_of_origin_and_rejected_files(
    image_directory, dataset, ingested_dataset
):
    (image_directory / HEALTHY / "empty.jpg").touch()
    manifest = dataset.add_source(image_directory).manifest
    assert manifest.id == ingested_dataset.store.load_manifest().id


def test_unusable_files_are_rejected_with_reasons(small_image_directory, dataset):
    directory = small_image_directory
    conflicting_path, valid_path = sorted((directory / HEALTHY).iterdir())[:2]
    (directory / HEALTHY / "empty.jpg").touch()
    (directory / HEALTHY / "truncated.jpg").write_bytes(valid_path.read_bytes()[:1500])
    (directory / HEALTHY / "notes.txt").write_text("x")
    shutil.copy(valid_path, directory / "unlabeled.jpg")
    shutil.copy(conflicting_path, directory / SPOTS / "duplicate.jpg")

    result = dataset.add_source(directory)

    reasons = {path: reason.partition(" (")[0] for path, reason in result.rejected_files.items()}
    conflict = f"the same photo is labelled {SPOTS} and {HEALTHY}"
    assert reasons == {
        f"{HEALTHY}/truncated.jpg": "damaged image",
        f"{HEALTHY}/empty.jpg": "empty file",
        f"{HEALTHY}/notes.txt": "not an image",
        f"{HEALTHY}/{conflicting_path.name}": conflict,
        f"{SPOTS}/duplicate.jpg": conflict,
        "unlabeled.jpg": "not in a class's folder",
    }
    stored_reasons = {file.path: file.reason for file in dataset.store.list_rejected_files()}
    assert stored_reasons == result.rejected_files
    assert len(result.manifest.records) == 11


def test_resolved_label_conflict_leaves_rejected_files(small_image_directory, dataset):
    (small_image_directory / HEALTHY / "empty.jpg").touch()
    duplicate_path = small_image_directory / SPOTS / "duplicate.jpg"
    shutil.copy(max((small_image_directory / HEALTHY).iterdir()), duplicate_path)
    assert len(dataset.add_source(small_image_directory).rejected_files) == 3

    duplicate_path.unlink()

    assert len(dataset.add_source(small_image_directory).manifest.records) == 12
    assert [file.path for file in dataset.store.list_rejected_files()] == [f"{HEALTHY}/empty.jpg"]


def test_source_with_no_usable_file_is_refused(dataset):
    with pytest.raises(NoUsableFileError, match=r"a/1\.jpg: empty file") as error:
        dataset.add_files({"a/1.jpg": b"", "b/2.jpg": b"text"})
    assert error.value.rejected_files.keys() == {"a/1.jpg", "b/2.jpg"}


def test_moved_image_is_relabeled_in_new_version_only(small_image_directory, dataset):
    before = dataset.add_source(small_image_directory).manifest
    moved_path = small_image_directory / SPOTS / "moved.jpg"
    min((small_image_directory / HEALTHY).iterdir()).rename(moved_path)

    after = dataset.add_source(small_image_directory).manifest

    assert count_labels(after)[SPOTS] == 5
    assert [record.split for record in after.records] == [record.split for record in before.records]
    assert dataset.store.load_manifest(before.id[:6]).records == before.records


def test_directory_named_test_is_held_out_unless_it_is_the_first_source(
    small_image_directory, dataset, tmp_path
):
    first_directory = shutil.copytree(small_image_directory, tmp_path / "first/test")
    assert dataset.add_source(first_directory).manifest.get_split("train")

    result = dataset.add_files(create_files(SPOTS, 8, seed=2), origin="/later/Test")

    later_records = [record for record in result.manifest.records if record.origin == "/later/Test"]
    assert [record.split for record in later_records] == ["test"] * 8


def test_first_source_named_test_gains_no_supplied_split_when_added_again(dataset):
    files = create_files("a", 8, seed=0)
    expected = dataset.add_files(files, origin="test").manifest
    assert dataset.add_files(files, origin="test").manifest == expected


def test_symlink_to_class_directory_does_not_rename_class(small_image_directory, dataset):
    (small_image_directory / "latest").symlink_to(small_image_directory / HEALTHY)
    result = dataset.add_source(small_image_directory)
    assert HEALTHY in result.manifest.classes
    assert result.rejected_files == {}


def test_leaf_numbers_within_plants_are_refused_as_ids(shared_image_directory, dataset):
    paths = sorted(shared_image_directory.glob("*/*"))
    rows = [
        f"{path.parent.name}/{path.name},{path.parent.name},{index % 3}"
        for index, path in enumerate(paths)
    ]
    with pytest.raises(UnusableIdsError, match="of the 80 photos"):
        dataset.add_source(shared_image_directory, labels="\n".join(["file,class,Leaf", *rows]))


def test_domain_column_reuses_existing_spelling(small_image_directory, dataset):
    dataset.add_source(small_image_directory, DataConfig(domain="Field"))
    labels = f"photo,class,domain\nnew/0.jpg,{HEALTHY},field\nnew/1.jpg,{HEALTHY},\n"

    manifest = dataset.add_files(create_files("new", 2, seed=2), labels=labels).manifest

    assert sorted(record.domain for record in manifest.records) == [*["Field"] * 13, "lab"]


def test_untrainable_source_stores_nothing(dataset):
    files = create_files("a", 1, seed=0) | create_files("b", 1, seed=1)
    with pytest.raises(PlantlabError, match="2 photos are too few"):
        dataset.add_files(files, require_trainable=True)
    assert not dataset.store.directory.exists()


def test_uniform_and_tiny_images_are_ingested(dataset):
    sizes = {"a/1.jpg": (1, 1), "a/2.jpg": (3000, 2), "b/1.jpg": (50, 50), "b/2.jpg": (2, 900)}
    files = {path: encode_jpeg(Image.new("RGB", size, "green")) for path, size in sizes.items()}
    assert len(dataset.add_files(files).manifest.records) == 4
