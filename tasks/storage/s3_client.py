"""The S3 client, whose retries are botocore's and s3transfer's, and its error classification."""

from collections.abc import Iterator, Mapping
from typing import IO, Any, NamedTuple

import boto3
from botocore import exceptions
from botocore.config import Config
from s3transfer.exceptions import RetriesExceededError, S3DownloadFailedError
from s3transfer.futures import NonThreadedExecutor
from s3transfer.manager import TransferConfig, TransferManager
from s3transfer.subscribers import BaseSubscriber

MAX_ATTEMPTS = 5
MAX_CONNECTIONS = 40
CONNECT_TIMEOUT_SECONDS = 10
# boto3's names for the options of a DVC remote
SESSION_OPTIONS = {
    "access_key_id": "aws_access_key_id",
    "secret_access_key": "aws_secret_access_key",
    "session_token": "aws_session_token",
    "region": "region_name",
    "profile": "profile_name",
}
TRANSPORT_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    RetriesExceededError,
    S3DownloadFailedError,  # the object was replaced between two ranged requests
)
S3_ERRORS = (exceptions.BotoCoreError, exceptions.ClientError, *TRANSPORT_ERRORS)
_MISSING_OBJECT = "does not exist on S3, or was deleted after the listing"
# Errors that concern one object and not the service, by error code
OBJECT_ERROR_CAUSES = {
    "InvalidObjectState": "archived on S3 (Glacier); restore it with `aws s3api restore-object`",
    "NoSuchKey": _MISSING_OBJECT,
    "404": _MISSING_OBJECT,  # a response to HEAD has no body, and hence no named code
}


class S3Url(NamedTuple):
    """The parts of an `s3://` URL."""

    bucket: str
    key: str


def parse_s3_url(url: str) -> S3Url:
    """Split `url` into its bucket and its key. Unlike `urlsplit`, keep `?` and `#` in the key."""
    bucket, _, key = url[len("s3://") :].partition("/")
    return S3Url(bucket, key)


def create_s3_client(remote_options: Mapping[str, str] | None = None) -> Any:
    """Return a client for the options of a DVC remote; boto3's own settings supply the rest."""
    options = remote_options or {}
    session = boto3.Session(
        **{SESSION_OPTIONS[name]: options[name] for name in options.keys() & SESSION_OPTIONS}
    )
    config = Config(
        connect_timeout=CONNECT_TIMEOUT_SECONDS,
        max_pool_connections=MAX_CONNECTIONS,
        retries={"mode": "standard", "total_max_attempts": MAX_ATTEMPTS},
    )
    ssl_verify = options.get("ssl_verify", "true")  # or the path of a certificate
    verify = {"true": None, "false": False}.get(ssl_verify.lower(), ssl_verify)
    return session.client(
        "s3", endpoint_url=options.get("endpointurl"), verify=verify, config=config
    )


def list_objects(client: Any, bucket: str, prefix: str) -> Iterator[dict[str, Any]]:
    """Yield the `list_objects_v2` entry of each object whose key starts with `prefix`."""
    for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
        yield from page.get("Contents", ())


class _ListedMetadata(BaseSubscriber):
    """Gives s3transfer the size and ETag from a listing, which saves its HEAD request."""

    def __init__(self, entry: Mapping[str, Any]) -> None:
        self.entry = entry

    def on_queued(self, future: Any, **kwargs: Any) -> None:
        future.meta.provide_transfer_size(self.entry["Size"])
        future.meta.provide_object_etag(self.entry["ETag"])


def download_listed_object(
    client: Any, bucket: str, entry: Mapping[str, Any], file: IO[bytes]
) -> None:
    """Write the object of a `list_objects_v2` entry to `file` with one GET, on this thread.

    Unlike `get_object`, s3transfer also retries a response body that is interrupted.
    """
    config = TransferConfig(multipart_threshold=entry["Size"] + 1)
    with TransferManager(client, config, executor_cls=NonThreadedExecutor) as manager:
        manager.download(bucket, entry["Key"], file, subscribers=[_ListedMetadata(entry)]).result()


def get_error_code(error: Exception) -> str:
    """Return the S3 error code of `error`, or an empty string if the server sent none."""
    if isinstance(error, exceptions.ClientError):
        return error.response.get("Error", {}).get("Code", "")
    return ""


def is_transient_error(error: Exception) -> bool:
    """Return whether `error`, raised after the client's retries, may clear with time."""
    if isinstance(error, exceptions.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        return status >= 500 or status in (408, 429) or get_error_code(error) == "RequestTimeout"
    return isinstance(error, TRANSPORT_ERRORS)


def format_s3_error(error: Exception) -> str:
    """Return the cause of `error` on one line."""
    cause = error.last_exception if isinstance(error, RetriesExceededError) else error
    return " ".join(str(cause).split())
