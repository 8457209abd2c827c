"""The artifact store of a cluster whose nodes share no disk, on a real S3 server."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from plantmodels.common.errors import InfrastructureError
from plantmodels.data.store import DatasetStore
from tasks.storage.s3_artifact_store import S3ArtifactStore
from tests.support.s3_server import BUCKET

DATASET_DIRECTORY = Path(__file__).parents[1] / "compatibility" / "dataset-format-1"


def get_dvc_key(md5):
    return f"nodes/files/md5/{md5[:2]}/{md5[2:]}"


@pytest.fixture
def dataset_directory():
    return DATASET_DIRECTORY


@pytest.fixture
def manifest(dataset_directory):
    return DatasetStore(dataset_directory).load_manifest()


@pytest.fixture
def artifact_store(dataset_directory, s3_client, tmp_path, monkeypatch):
    """A store whose remote has a dataset in DVC's layout, and whose node cache is empty."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    md5_by_path = {}
    for path in filter(Path.is_file, dataset_directory.rglob("*")):
        md5 = hashlib.md5(path.read_bytes()).hexdigest()
        md5_by_path[path.relative_to(dataset_directory).as_posix()] = md5
        s3_client.upload_file(str(path), BUCKET, get_dvc_key(md5))
    options = (("endpointurl", s3_client.meta.endpoint_url),)
    return S3ArtifactStore(f"s3://{BUCKET}/nodes/", "test", options, md5_by_path)


def test_concurrent_trials_download_each_file_once(artifact_store, manifest):
    downloaded_keys = []
    artifact_store._client.meta.events.register(
        "provide-client-params.s3.GetObject",
        lambda params, **_: downloaded_keys.append(params["Key"]),
    )

    with ThreadPoolExecutor(6) as pool:
        pixel_caches = list(pool.map(artifact_store.open_dataset, [manifest.id] * 6))

    assert downloaded_keys
    assert len(downloaded_keys) == len(set(downloaded_keys))
    images = list(pixel_caches[-1].store.read_images(manifest.records))
    assert len(images) == len(manifest.records)


@pytest.mark.parametrize("dataset_directory", [DATASET_DIRECTORY.with_name("dataset-format-5")])
def test_worker_downloads_the_photos_of_crops(artifact_store, manifest):
    crops = [record for record in manifest.records if record.photo_sha256]
    images = artifact_store.open_dataset(manifest.id).store.read_images(crops)
    assert {hashlib.sha256(data).hexdigest() for _, data in images} == {
        record.sha256 for record in crops
    }
    assert crops


def test_object_with_a_wrong_checksum_is_an_error(artifact_store, manifest, s3_client):
    key = get_dvc_key(artifact_store.dataset_md5s["index.json"])
    s3_client.put_object(Bucket=BUCKET, Key=key, Body=b"{}")

    with pytest.raises(InfrastructureError, match=key):
        artifact_store.open_dataset(manifest.id)


def test_wrong_credentials_fail_at_once_without_revealing_the_secret(artifact_store):
    credentials = (("access_key_id", "test"), ("secret_access_key", "not-the-secret"))
    unauthorized_store = replace(artifact_store, options=artifact_store.options + credentials)

    with pytest.raises(InfrastructureError, match="AWS credentials") as error_info:
        unauthorized_store.exists("anything")

    assert "not-the-secret" not in f"{error_info.value} {unauthorized_store}"


def test_deleting_a_key_keeps_the_keys_that_start_with_it(artifact_store):
    for key in ("models/a-1", "models/a-10"):
        with artifact_store.open_local_path(key) as directory:
            directory.mkdir()
            (directory / "weights").write_text(key)
            artifact_store.upload(key, directory)

    artifact_store.delete("models/a-1")

    assert not artifact_store.exists("models/a-1")
    with artifact_store.open_local_path("models/a-10") as directory:
        downloaded_directory = artifact_store.download("models/a-10", directory)
        assert (downloaded_directory / "weights").read_text() == "models/a-10"
