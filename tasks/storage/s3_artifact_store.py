"""The artifact store for nodes that share no disk: the workspace's DVC remote on S3.

Ray workers import this module, so it must not import Prefect, MLflow or DVC.
"""

import io
import json
import os
import shutil
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import IO, Any, TypeVar

import psutil
from filelock import FileLock

from plantmodels.common.errors import InfrastructureError, OutageTimeoutError
from plantmodels.common.files import write_atomically
from plantmodels.common.parallel import map_in_threads
from plantmodels.data.cache import PixelCache
from plantmodels.data.store import DatasetStore
from tasks.common.retry import OUTAGE_TIMEOUT_SECONDS, retry_until_timeout
from tasks.storage.artifact_store import ArtifactStore
from tasks.storage.aws_profile import remove_missing_profile
from tasks.storage.dvc_objects import compute_md5, get_object_path
from tasks.storage.s3_client import (
    OBJECT_ERROR_CAUSES,
    S3_ERRORS,
    create_s3_client,
    format_s3_error,
    get_error_code,
    is_transient_error,
    list_objects,
    parse_s3_url,
)

Result = TypeVar("Result")

DOWNLOAD_THREAD_COUNT = 4
# boto3's names for the upload options of a DVC remote
UPLOAD_OPTIONS = {"sse": "ServerSideEncryption", "sse_kms_key_id": "SSEKMSKeyId", "acl": "ACL"}
# These name files that nodes may lack, or need request headers that are not sent here.
UNSUPPORTED_OPTIONS = ("credentialpath", "configpath", "sse_customer_", "grant_")


@dataclass(frozen=True)
class S3ArtifactStore(ArtifactStore):
    """Objects under `<url>/plantlab/<workspace_name>/`, with the dataset in DVC's objects."""

    url: str
    workspace_name: str  # separates its keys from DVC's and from other workspaces'
    options: tuple[tuple[str, str], ...] = field(default=(), repr=False)  # may hold a secret
    dataset_md5s: dict[str, str] = field(default_factory=dict, repr=False)  # by relative path

    @property
    def location(self) -> str:
        return self.url.rstrip("/")

    def with_dataset(self, listing_md5: str) -> "S3ArtifactStore":
        """Return a copy that reads the dataset whose hash in `dvc.lock` is `listing_md5`.

        Its `dataset_md5s` is empty if DVC has not pushed that dataset.
        """
        listing_key = self._get_dvc_object_key(listing_md5)

        def read_listing() -> list[dict[str, str]]:
            if not self._list_object_keys(listing_key):
                return []
            buffer = io.BytesIO()
            self._download_to_file(listing_key, buffer)
            return json.loads(buffer.getvalue())

        listing = self._call_with_retries(read_listing)
        return replace(self, dataset_md5s={entry["relpath"]: entry["md5"] for entry in listing})

    def open_dataset(self, version: str) -> PixelCache:
        # Every other file is named by its content, so all workspaces can share one directory.
        index_name = f"index-{self.dataset_md5s['index.json']}.json"
        store = DatasetStore(get_node_directory("dataset"), index_name)
        with FileLock(get_node_directory("locks") / "dataset"):
            for partial_path in store.directory.rglob(".*.partial"):
                partial_path.unlink()
            metadata_paths = {"index.json": store.directory / index_name}
            for path in self.dataset_md5s:
                if path.startswith("versions/"):
                    metadata_paths[path] = store.directory / path
            self._download_dataset_files(metadata_paths)

            manifest = store.load_manifest(version)
            shards = {record.shard for record in (*manifest.records, *manifest.reject_examples)}
            self._download_shards(store, shards)
            photo_shards = {name for shard in shards for name in store.list_photo_shards(shard)}
            self._download_shards(store, photo_shards)
        return PixelCache(store, get_node_directory("pixels"))

    def _download_shards(self, store: DatasetStore, shards: set[str]) -> None:
        shard_paths = map(store.get_shard_path, shards)
        self._download_dataset_files(
            {path.relative_to(store.directory).as_posix(): path for path in shard_paths}
        )

    @contextmanager
    def open_local_path(self, key: str) -> Iterator[Path]:
        # Nodes may share a home directory, and a process id is valid on one node only.
        parent_directory = get_node_directory(f"scratch-{socket.gethostname()}")
        _delete_orphaned_directories(parent_directory)
        with tempfile.TemporaryDirectory(
            dir=parent_directory, prefix=f"{os.getpid()}-"
        ) as temporary_directory:
            yield Path(temporary_directory, Path(key).name)

    def exists(self, key: str) -> bool:
        list_keys = partial(self._list_object_keys, self._get_artifact_key(key))
        return bool(self._call_with_retries(list_keys))

    def download(self, key: str, local_path: Path) -> Path:
        artifact_key = self._get_artifact_key(key)

        def download_objects() -> None:
            for object_key in self._list_object_keys(artifact_key):
                relative_path = Path(object_key).relative_to(artifact_key)
                self._download_object(object_key, local_path / relative_path)

        self._call_with_retries(download_objects)
        return local_path

    def upload(self, key: str, local_path: Path, retry: bool = True) -> None:
        artifact_key = self._get_artifact_key(key)
        extra_arguments = {
            UPLOAD_OPTIONS[name]: value for name, value in self.options if name in UPLOAD_OPTIONS
        }

        def upload_files() -> None:
            paths = sorted(local_path.iterdir()) if local_path.is_dir() else [local_path]
            for path in paths:
                object_key = Path(artifact_key, path.relative_to(local_path)).as_posix()
                with path.open("rb") as file:  # stays intact if a newer file replaces it meanwhile
                    self._client.upload_fileobj(file, self._bucket, object_key, extra_arguments)

        timeout_seconds = OUTAGE_TIMEOUT_SECONDS if retry else 0
        self._call_with_retries(upload_files, timeout_seconds)

    def delete(self, key: str) -> None:
        def delete_objects() -> None:
            for object_key in self._list_object_keys(self._get_artifact_key(key)):
                self._client.delete_object(Bucket=self._bucket, Key=object_key)

        self._call_with_retries(delete_objects, timeout_seconds=0)

    def _download_dataset_files(self, local_paths: dict[str, Path]) -> None:
        """Download each missing file of `local_paths`, which is keyed by path in the dataset."""

        def download_file(path: str) -> None:
            md5 = self.dataset_md5s[path]
            object_key = self._get_dvc_object_key(md5)
            self._call_with_retries(
                partial(self._download_object, object_key, local_paths[path], md5)
            )

        missing_paths = [path for path in local_paths if not local_paths[path].exists()]
        list(map_in_threads(download_file, missing_paths, DOWNLOAD_THREAD_COUNT))

    def _download_object(self, object_key: str, path: Path, expected_md5: str = "") -> None:
        with write_atomically(path) as temporary_path:
            with temporary_path.open("wb") as file:
                self._download_to_file(object_key, file)
            if expected_md5 and compute_md5(temporary_path) != expected_md5:
                raise InfrastructureError(
                    f"s3://{self._bucket}/{object_key} is damaged (its MD5 is not "
                    f"{expected_md5}); delete it, and run `dvc push`."
                )

    def _download_to_file(self, object_key: str, file: IO[bytes]) -> None:
        try:
            self._client.download_fileobj(self._bucket, object_key, file)
        except S3_ERRORS as error:
            cause = OBJECT_ERROR_CAUSES.get(get_error_code(error))
            if not cause:
                raise
            raise InfrastructureError(
                f"s3://{self._bucket}/{object_key} cannot be read: {cause}."
            ) from None

    def _list_object_keys(self, path: str) -> list[str]:
        """Return the key `path` and the keys below it: `a-1` does not match `a-10`."""
        keys = (entry["Key"] for entry in list_objects(self._client, self._bucket, path))
        return [key for key in keys if key == path or key.startswith(f"{path}/")]

    def _call_with_retries(
        self, operation: Callable[[], Result], timeout_seconds: float = OUTAGE_TIMEOUT_SECONDS
    ) -> Result:
        try:
            return retry_until_timeout(operation, is_transient_error, timeout_seconds)
        except S3_ERRORS as error:
            raise (OutageTimeoutError if is_transient_error(error) else InfrastructureError)(
                f"{self.location} cannot be used ({format_s3_error(error)}); check the "
                "server, and that every node has AWS credentials for it."
            ) from None

    def _get_artifact_key(self, key: str) -> str:
        return parse_s3_url(f"{self.location}/plantlab/{self.workspace_name}/{key}").key

    def _get_dvc_object_key(self, md5: str) -> str:
        return parse_s3_url(get_object_path(self.location, md5)).key

    @property
    def _bucket(self) -> str:
        return parse_s3_url(self.url).bucket

    @property
    def _client(self) -> Any:
        return _get_cached_client(self.options)


def get_node_directory(name: str) -> Path:
    """Return the directory `name` in this node's cache, creating it if necessary."""
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache_directory = cache_home / "plantlab"
    cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    directory = cache_directory / name
    directory.mkdir(exist_ok=True)
    return directory


def _delete_orphaned_directories(parent_directory: Path) -> None:
    """Delete each `<pid>-*` directory whose process has exited."""
    for directory in parent_directory.glob("[0-9]*-*"):
        pid = int(directory.name.partition("-")[0])
        if not psutil.pid_exists(pid):
            shutil.rmtree(directory, ignore_errors=True)


@cache  # outside the store, which is pickled for workers
def _get_cached_client(remote_options: tuple[tuple[str, str], ...]) -> Any:
    return create_s3_client(remove_missing_profile(dict(remote_options)))
