"""S3 sources and artifact storage against SeaweedFS, behind a fault-injecting proxy."""

import hashlib
import json
import math
import random
import uuid
from functools import partial

import pytest
from botocore.retries.standard import ExponentialBackoff

from plantmodels.common.errors import InfrastructureError
from plantmodels.data.scanning import scan_files
from plantmodels.data.shards import ShardWriter
from plantmodels.data.sources import find_restored_addresses
from tasks.common import retry
from tasks.datasets import hash_cache
from tasks.storage.s3_artifact_store import S3ArtifactStore
from tasks.storage.s3_client import MAX_ATTEMPTS
from tasks.storage.s3_location import S3Location
from tests.support.s3_fault_proxy import DROPPED_CONNECTION, TRUNCATED_BODY, start_fault_proxy
from tests.support.s3_server import BUCKET
from tests.support.workspace_driver import WorkspaceDriver

TRANSIENT_FAULTS = ["RequestTimeout", "InternalError", TRUNCATED_BODY, DROPPED_CONNECTION]


@pytest.fixture
def proxy(s3_client, monkeypatch, tmp_path):
    monkeypatch.setattr(ExponentialBackoff, "delay_amount", lambda self, context: 0)
    monkeypatch.setattr(retry, "RETRY_DELAY_SECONDS", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with start_fault_proxy(s3_client.meta.endpoint_url) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy


@pytest.fixture
def prefix():
    return uuid.uuid4().hex


@pytest.fixture
def images(s3_client, prefix, sample_directory):
    paths = sorted(sample_directory.glob("*/*.jpg"))[:4]
    images = {f"rust/{index}.jpg": path.read_bytes() for index, path in enumerate(paths)}
    for path, data in images.items():
        s3_client.put_object(Bucket=BUCKET, Key=f"{prefix}/{path}", Body=data)
    return images


@pytest.fixture
def artifact_store(proxy, prefix):
    return S3ArtifactStore(f"s3://{BUCKET}/{prefix}", "test", (("endpointurl", proxy.url),))


def scan_source(source, directory):
    return scan_files(
        source, list(source.files), (), ShardWriter(directory), lambda read_count, total_count: None
    )


@pytest.mark.parametrize("kind", TRANSIENT_FAULTS)
def test_source_retries_listing_and_reads(proxy, prefix, images, kind):
    faults = [proxy.inject_fault(kind, "GET", part, 2) for part in ("list-type", "rust/1.jpg")]

    source = S3Location(f"s3://{BUCKET}/{prefix}").list_source()

    assert {path: read() for path, read in source.files.items()} == images
    assert [fault.remaining_count for fault in faults] == [0, 0]


def test_source_skips_nas_directories_and_sends_one_request_per_object(
    s3_client, proxy, prefix, images
):
    for path in ("rust/@eaDir/0.jpg/thumbnail.jpg", "#recycle/rust/9.jpg"):
        s3_client.put_object(Bucket=BUCKET, Key=f"{prefix}/{path}", Body=images["rust/0.jpg"])
    s3_client.put_object(Bucket=BUCKET, Key=f"{prefix}/rust/empty.jpg", Body=b"")

    source = S3Location(f"s3://{BUCKET}/{prefix}").list_source()

    expected = images | {"rust/empty.jpg": b""}
    assert {path: read() for path, read in source.files.items()} == expected
    assert len(proxy.requests) == 1 + len(expected)


def test_multipart_download_retries_truncated_parts(s3_client, proxy, prefix, tmp_path):
    expected = random.Random(0).randbytes(9 * 2**20)
    s3_client.put_object(Bucket=BUCKET, Key=f"{prefix}.zip", Body=expected)
    fault = proxy.inject_fault(TRUNCATED_BODY, "GET", ".zip", 3)

    path = S3Location(f"s3://{BUCKET}/{prefix}.zip").download(tmp_path / "archive")

    assert path.read_bytes() == expected
    assert fault.remaining_count == 0


def test_unavailable_objects_are_rejected_until_restored(
    s3_client, proxy, prefix, images, tmp_path
):
    archived = proxy.inject_fault("InvalidObjectState", "GET", "rust/0.jpg", math.inf)
    proxy.inject_fault("AccessDenied", "GET", "rust/1.jpg", math.inf)
    source = S3Location(f"s3://{BUCKET}/{prefix}").list_source()
    s3_client.delete_object(Bucket=BUCKET, Key=f"{prefix}/rust/2.jpg")

    result = scan_source(source, tmp_path)

    assert list(result.paths_by_hash.values()) == [["rust/3.jpg"]]
    for index, cause in enumerate(["archived", "access denied", "deleted"]):
        assert cause in result.read_errors[f"rust/{index}.jpg"]
    reasons = {f"{source.origin}/{path}": reason for path, reason in result.read_errors.items()}
    reasons[f"{source.origin}/rust/3.jpg"] = "not an image"
    assert find_restored_addresses(source, reasons) == []
    archived.remaining_count = 0
    assert find_restored_addresses(source, reasons) == [f"{source.origin}/rust/0.jpg"]
    relisted_source = S3Location(f"s3://{BUCKET}/{prefix}").list_source()
    assert f"{source.origin}/rust/2.jpg" in find_restored_addresses(relisted_source, reasons)


def test_later_add_downloads_only_changed_objects(
    s3_client, proxy, prefix, images, tmp_path, monkeypatch, sample_directory
):
    monkeypatch.setattr(hash_cache, "MIN_FILE_AGE_SECONDS", 0)
    driver = WorkspaceDriver(tmp_path / "workspace", monkeypatch)
    driver.add_first_version()
    driver.run("data", "add", f"s3://{BUCKET}/{prefix}")
    new_image = max(sample_directory.glob("*/*.jpg")).read_bytes()
    s3_client.put_object(Bucket=BUCKET, Key=f"{prefix}/rust/2.jpg", Body=new_image)
    proxy.requests.clear()

    driver.run("data", "add", f"s3://{BUCKET}/{prefix}")

    downloads = [path for _, path in proxy.requests if path.endswith(".jpg")]
    assert downloads == [f"/{BUCKET}/{prefix}/rust/2.jpg"]
    assert hashlib.sha256(new_image).hexdigest() in {r.sha256 for r in driver.get_records()}


def test_inbox_ingests_archived_object_once_restored(proxy, prefix, images, tmp_path, monkeypatch):
    driver = WorkspaceDriver(tmp_path / "workspace", monkeypatch)
    driver.add_first_version()
    driver.workspace.params_path.write_text(
        f"retrain: {{settle: 0, inbox: 's3://{BUCKET}/{prefix}'}}"
    )
    archived = proxy.inject_fault("InvalidObjectState", "GET", "rust/3.jpg", math.inf)

    for _ in range(2):
        unusable_files = driver.poll_inbox().get_unusable_files()
        assert list(unusable_files) == [f"s3://{BUCKET}/{prefix}/rust/3.jpg"]
        assert images.keys() - driver.get_labels() == {"rust/3.jpg"}
    archived.remaining_count = 0

    assert driver.poll_inbox().get_unusable_files() == {}
    assert driver.get_labels()["rust/3.jpg"] == "rust"


@pytest.mark.parametrize("kind", ["InternalError", TRUNCATED_BODY])
def test_persistent_outage_stops_scan_without_rejecting_images(
    proxy, prefix, images, tmp_path, kind
):
    source = S3Location(f"s3://{BUCKET}/{prefix}").list_source()
    proxy.inject_fault(kind, "GET", "rust/", math.inf)

    with pytest.raises(InfrastructureError, match="cannot be read"):
        scan_source(source, tmp_path)


@pytest.mark.parametrize("kind", TRANSIENT_FAULTS)
@pytest.mark.parametrize("fault_count", [1, 2 * MAX_ATTEMPTS + 1])
def test_artifact_store_tolerates_faults_and_outages(
    proxy, artifact_store, tmp_path, kind, fault_count
):
    (tmp_path / "upload").write_bytes(b"weights" * 100)
    inject_fault = partial(proxy.inject_fault, kind, count=fault_count)
    faults = [inject_fault("GET", "list-type"), inject_fault("GET", "/model")]
    if kind != TRUNCATED_BODY:  # the response to a PUT has no body
        faults.append(inject_fault("PUT", "/model"))

    artifact_store.upload("model", tmp_path / "upload", retry=fault_count > 1)

    assert artifact_store.download("model", tmp_path / "download").read_bytes() == b"weights" * 100
    assert not any(fault.remaining_count for fault in faults)


def test_dataset_listing_is_retried_and_archived_object_is_named(
    s3_client, proxy, prefix, artifact_store
):
    key = f"{prefix}/files/md5/ab/cd.dir"
    s3_client.put_object(
        Bucket=BUCKET, Key=key, Body=json.dumps([{"relpath": "index.json", "md5": "e"}])
    )
    proxy.inject_fault(TRUNCATED_BODY, "GET", "/cd.dir")
    assert artifact_store.with_dataset("abcd.dir").dataset_md5s == {"index.json": "e"}

    proxy.inject_fault("InvalidObjectState", "GET", "/cd.dir", math.inf)
    with pytest.raises(InfrastructureError, match=f"{key}.*restore-object"):
        artifact_store.with_dataset("abcd.dir")
