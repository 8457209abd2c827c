"""The first dataset in format 5: additional labels, columns, crops and a hold-out rule."""

import hashlib
import shutil
from pathlib import Path

import pytest

from tests.support.dataset_builder import DatasetBuilder
from tests.support.sheets import create_noise_files, index_by_path


@pytest.fixture
def dataset(tmp_path):
    dataset = DatasetBuilder(tmp_path)
    shutil.copytree(Path(__file__).with_name("dataset-format-5"), dataset.store.directory)
    return dataset


def test_versions_keep_their_ids_and_table_hashes(dataset):
    for commit in dataset.store.read_commits():
        rewritten = dataset.store.create_commit(dataset.store.read_manifest(commit), "", [], [])
        assert rewritten.version_id == commit.version_id
        assert rewritten.manifest_table == commit.manifest_table
        assert rewritten.format_version == 5


def test_records_keep_their_labels_columns_and_pixels(dataset):
    manifest = dataset.store.load_manifest()
    records = index_by_path(manifest)
    assert records["c.png"].labels == ("scab", "rust")
    assert records["c.png"].columns == (("farm", "valley"), ("severity", "3"))
    assert records["farm=hill/d.png#1.bmp"].box == (10, 5, 40, 45)
    hashes = [
        hashlib.sha256(data).hexdigest() for _, data in dataset.store.read_images(manifest.records)
    ]
    assert sorted(hashes) == [record.sha256 for record in manifest.records]


def test_hold_out_applies_to_a_later_addition(dataset):
    manifest = dataset.add_files(create_noise_files("farm=Hill/rust/e.png")).manifest
    assert index_by_path(manifest)["farm=Hill/rust/e.png"].split == "test"
