"""Packing of new images into shards, which are staged until their version is committed."""

import hashlib
import shutil
import zipfile
from collections.abc import Iterable
from pathlib import Path

from plantmodels.common.files import write_atomically
from plantmodels.data.store import DatasetStore

SHARD_BYTES = 64 * 2**20


class ShardWriter:
    """Buffers image files, and writes them to `staging_directory` as uncompressed ZIP files."""

    def __init__(self, staging_directory: Path) -> None:
        self.staging_directory = staging_directory
        self.hashes_by_shard: dict[str, list[str]] = {}
        self._buffered_images: dict[str, bytes] = {}
        self._buffered_bytes = 0

    def add_image(self, sha256: str, data: bytes) -> None:
        """Buffer the image file `data`, and write a shard if the buffer has `SHARD_BYTES`."""
        self._buffered_images[sha256] = data
        self._buffered_bytes += len(data)
        if self._buffered_bytes >= SHARD_BYTES:
            self.flush()

    def flush(self) -> None:
        """Write the buffered images as one shard, named by a hash of their hashes."""
        if not self._buffered_images:
            return
        hashes = list(self._buffered_images)
        shard = hashlib.sha256("".join(hashes).encode()).hexdigest()[:16]
        with zipfile.ZipFile(self.staging_directory / shard, "w") as archive:
            for sha256, data in self._buffered_images.items():
                # A bare `ZipInfo` has a fixed timestamp, which makes the shard reproducible.
                archive.writestr(zipfile.ZipInfo(sha256), data)
        self.hashes_by_shard[shard] = hashes
        self._buffered_images = {}
        self._buffered_bytes = 0

    def get_shards_by_hash(self) -> dict[str, str]:
        """Return the shard of each image that has been written."""
        return {
            sha256: shard for shard, hashes in self.hashes_by_shard.items() for sha256 in hashes
        }

    def publish_shards(self, store: DatasetStore, shards: Iterable[str]) -> None:
        """Move `shards` from the staging directory into `store`."""
        for shard in shards:
            with write_atomically(store.get_shard_path(shard)) as temporary_path:
                shutil.move(self.staging_directory / shard, temporary_path)
