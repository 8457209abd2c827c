import json
from unittest.mock import patch

import pytest

from plantmodels.common.errors import PlantlabError
from plantmodels.data import history
from plantmodels.data.edits import remove_images
from plantmodels.data.store import RejectedFile


@pytest.fixture
def store(ingested_dataset):
    return ingested_dataset.store


def test_corrupt_shard_is_detected(store):
    record = store.load_manifest().records[0]
    path = store.get_shard_path(record.shard)
    path.write_bytes(path.read_bytes().replace(store.read_image(record)[-60:], bytes(60)))
    with pytest.raises(PlantlabError, match=rf"{record.shard}\.zip is damaged"):
        store.read_image(record)


def test_later_format_is_refused(store):
    (store.directory / "index.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(PlantlabError, match="format 99"):
        store.load_manifest()


@pytest.mark.parametrize("version", ["zz", " "])
def test_unknown_version_is_refused(store, version):
    with pytest.raises(PlantlabError, match=f"'{version}'"):
        store.load_manifest(version)


def test_commit_parses_index_once(store):
    manifest = store.load_manifest()
    with patch("plantmodels.data.store.read_index", wraps=history.read_index) as read_index:
        store.commit_manifest(remove_images(manifest, manifest.records[:1]), "remove")
    assert read_index.call_count == 1
    assert len(store.read_history()) == 2


def test_commit_keeps_dataset_id_and_rejected_files(store):
    manifest = store.load_manifest()
    rejected_files = [RejectedFile("a.jpg", "empty file", "origin")]
    store.write_index(store.read_commits(), "dataset-id")
    store.commit_manifest(manifest, "reject", rejected_files)

    store.commit_manifest(remove_images(manifest, manifest.records[:1]), "remove")

    assert store.read_index().dataset_id == "dataset-id"
    assert store.list_rejected_files() == rejected_files


def test_commit_of_only_rejected_files_is_not_a_version(store):
    store.commit_manifest(store.load_manifest(), "reject", [RejectedFile("a.jpg", "empty", "b")])
    assert len(store.read_commits()) == 2
    assert len(store.read_history()) == 1
