"""Annotation files on disk, from the command's options to the dataset's records."""

from dataclasses import replace
from unittest.mock import patch
from uuid import uuid4

import pytest

from plantmodels.data.cache import PixelCache
from plantmodels.data.config import DataConfig
from plantmodels.data.edits import add_leaf_ids
from plantmodels.data.ingestion import ingest_images
from plantmodels.data.labels.collection import collect_annotations
from plantmodels.data.labels.leaf_ids import strip_scope
from plantmodels.data.manifest import Manifest
from plantmodels.data.sources import create_directory_source
from plantmodels.data.store import DatasetStore
from plantmodels.data.synthetic import write_synthetic_dataset
from tasks.datasets import locations
from tasks.datasets.locations import AnnotationOptions, open_annotation_files
from tests.support.annotations import create_source

BATCH_SIZE = 8
IMAGES_PER_LEAF = 2
DEFAULT_OPTIONS = AnnotationOptions()


@pytest.fixture(scope="module")
def encoded_images(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sample") / "images"
    write_synthetic_dataset(directory, images_per_class=BATCH_SIZE, seed=3)
    return [path.read_bytes() for path in sorted(directory.glob("*/*"))]


@pytest.fixture
def cache(tmp_path):
    (tmp_path / "cache").mkdir()
    return PixelCache(DatasetStore(tmp_path / "dataset"), tmp_path / "cache")


def write_batch(directory, images, prefix="IMG"):
    """Write `images` and a `labels.csv` that numbers their leaves from 1; return its rows."""
    directory.mkdir()
    rows = ""
    for index, image in enumerate(images):
        (directory / f"{prefix}_{index}.jpg").write_bytes(image)
        leaf = 1 + index // IMAGES_PER_LEAF
        rows += f"{prefix}_{index}.jpg,{('rust', 'scab')[leaf % 2]},{leaf}\n"
    (directory / "labels.csv").write_text(f"file,label,leaf\n{rows}")
    return rows


def add_batch(cache, directory, labels="labels.csv", groups=None):
    source = create_directory_source(directory)
    files = open_annotation_files(str(directory / labels), groups, DEFAULT_OPTIONS, source)
    annotations = collect_annotations(source, cache.store.load_manifest(), DataConfig(), *files)
    return ingest_images(source, annotations, cache, DataConfig().split).manifest


def count_ids(records):
    return len({leaf_id for record in records for leaf_id in record.leaf_ids})


def test_identical_files_of_two_batches_share_no_id(tmp_path, cache, encoded_images):
    for index, name in enumerate(["june", "july"]):
        write_batch(tmp_path / name, encoded_images[index * BATCH_SIZE :][:BATCH_SIZE])
        manifest = add_batch(cache, tmp_path / name)
    assert count_ids(manifest.records) == 2 * BATCH_SIZE // IMAGES_PER_LEAF


def test_one_id_file_links_several_adds_as_it_grows(tmp_path, cache, encoded_images):
    id_path = tmp_path / "ids.csv"
    rows = ""
    for index, name in enumerate(["june", "july"]):
        images = encoded_images[index * BATCH_SIZE :][:BATCH_SIZE]
        rows = write_batch(tmp_path / name, images, name) + rows
        id_path.write_text(f"file,label,leaf\n{rows}")
        manifest = add_batch(cache, tmp_path / name, groups=str(id_path))
    assert count_ids(manifest.records) == BATCH_SIZE // IMAGES_PER_LEAF

    _, id_file = open_annotation_files(None, str(id_path), DEFAULT_OPTIONS)
    manifest_without_ids = Manifest.from_records(
        replace(record, leaf_ids=()) for record in manifest.records
    )
    records, _ = add_leaf_ids(manifest_without_ids, id_file)
    assert [record.leaf_ids for record in records] == [
        record.leaf_ids for record in manifest.records
    ]


def test_adding_a_source_again_keeps_groups_made_by_unscoped_ids(tmp_path, cache, encoded_images):
    write_batch(tmp_path / "june", encoded_images[: 2 * BATCH_SIZE])
    records = add_batch(cache, tmp_path / "june").records
    unscoped_manifest = Manifest.from_records(
        replace(record, leaf_ids=tuple(map(strip_scope, record.leaf_ids))) for record in records
    )
    cache.store.commit_manifest(unscoped_manifest, "unscoped ids")
    assert cache.store.load_manifest().records == unscoped_manifest.records
    assert add_batch(cache, tmp_path / "june").id == unscoped_manifest.id


def collect_from_metadata_file(file_name):
    """Label a source from `train/<file_name>`, whose image names also occur in `test`."""
    metadata = '{"file_name": "1.jpg", "label": "rust"}\n{"file_name": "2.jpg", "label": "scab"}\n'
    paths = ["test/1.jpg", "test/2.jpg", "train/1.jpg", "train/2.jpg"]
    source = create_source(*paths, contents={f"train/{file_name}": metadata})
    label_file, _ = open_annotation_files(file_name, None, DEFAULT_OPTIONS, source)
    return collect_annotations(source, Manifest([]), DataConfig(), label_file)


def test_file_names_resolve_relative_to_the_annotation_file():
    annotations = collect_from_metadata_file("metadata.jsonl")
    assert annotations.labels == {"train/1.jpg": "rust", "train/2.jpg": "scab"}


def test_summary_is_logged_once():
    file_name = f"{uuid4().hex}.jsonl"  # summaries are deduplicated per process
    with patch.object(locations.logger, "info") as log_info:
        for _ in range(2):
            collect_from_metadata_file(file_name)
    log_text = "\n".join(call.args[0] % call.args[1:] for call in log_info.call_args_list)
    assert log_text.count("file 'file_name', label 'label'") == 1
    assert "line 2: train/2.jpg: label scab" in log_text


def test_file_column_applies_to_the_file_that_has_it(tmp_path):
    (tmp_path / "labels.csv").write_text("a,b,label\n1,2,rust\n2,1,scab\n")
    (tmp_path / "ids.csv").write_text("photo,leaf\n1.jpg,7\n")
    source = create_source("1.jpg", "2.jpg")
    files = open_annotation_files(
        str(tmp_path / "labels.csv"), str(tmp_path / "ids.csv"), AnnotationOptions(file_column="b")
    )
    annotations = collect_annotations(source, Manifest([]), DataConfig(), *files)
    assert annotations.labels == {"2.jpg": "rust", "1.jpg": "scab"}
    assert annotations.leaf_ids.keys() == {"1.jpg"}
