"""S3 as a source of images. Credentials and the endpoint come from boto3's usual settings."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from plantmodels.common.errors import InfrastructureError, PlantlabError
from plantmodels.data.sources import (
    FileMetadata,
    Source,
    UnavailableFileError,
    format_path,
    is_ignored_file,
    validate_file_size,
)
from tasks.storage.s3_client import (
    OBJECT_ERROR_CAUSES,
    S3_ERRORS,
    create_s3_client,
    download_listed_object,
    format_s3_error,
    get_error_code,
    is_transient_error,
    list_objects,
    parse_s3_url,
)

MAX_CONCURRENT_READS = 16
# After a successful listing, a denial comes from that object's ACL or encryption key.
LISTED_OBJECT_ERROR_CAUSES = OBJECT_ERROR_CAUSES | {
    "AccessDenied": "access denied on S3; check s3:GetObject and its encryption key"
}


class S3Location:
    """The object or prefix at an `s3://` URL."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.bucket, self.key = parse_s3_url(url)
        with self._translate_errors():
            self.client = create_s3_client()

    def list_source(self) -> Source:
        """List the objects under the prefix as a directory: `s3://b/leaf` excludes `leaf-2/`."""
        prefix = f"{self.key.rstrip('/')}/" if self.key else ""
        files = {}
        file_metadata = {}
        with self._translate_errors():
            for entry in list_objects(self.client, self.bucket, prefix):
                key = entry["Key"]
                path = format_path(key.removeprefix(prefix))
                if key.endswith("/") or any(map(is_ignored_file, path.split("/"))):
                    continue
                files[path] = partial(self._read_object, entry)
                file_metadata[path] = FileMetadata(
                    entry["ETag"], entry["LastModified"].timestamp(), f"s3://{self.bucket}/{key}"
                )
        return Source(self.url.rstrip("/"), files, MAX_CONCURRENT_READS, file_metadata)

    def download(self, output_path: Path) -> Path:
        """Write the object to `output_path`, and return `output_path`."""
        with self._translate_errors(), output_path.open("wb") as file:
            self.client.download_fileobj(self.bucket, self.key, file)
        return output_path

    def _read_object(self, entry: dict[str, Any]) -> bytes:
        """Raise `UnavailableFileError` for a fault of this object; an outage stops the command."""
        validate_file_size(entry["Size"])
        buffer = io.BytesIO()
        with self._translate_errors():
            try:
                download_listed_object(self.client, self.bucket, entry, buffer)
            except S3_ERRORS as error:
                cause = LISTED_OBJECT_ERROR_CAUSES.get(get_error_code(error))
                if not cause:
                    raise
                raise UnavailableFileError(cause) from error
        return buffer.getvalue()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except S3_ERRORS as error:
            cause = OBJECT_ERROR_CAUSES.get(get_error_code(error))
            if cause:
                raise PlantlabError(f"{self.url} cannot be read: {cause}.") from error
            error_class = InfrastructureError if is_transient_error(error) else PlantlabError
            raise error_class(
                f"{self.url} cannot be read ({format_s3_error(error)}); "
                "check the address and your AWS settings."
            ) from error
