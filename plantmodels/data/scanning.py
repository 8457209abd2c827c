"""The one pass over a source's files: each is hashed, and decoded and packed if it is new."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from plantmodels.common.parallel import map_in_threads
from plantmodels.data.decoding.decoder import UnreadableImageError, get_capture_time
from plantmodels.data.deduplication.signatures import compute_signature
from plantmodels.data.shards import ShardWriter
from plantmodels.data.sources import FileReader, Source

ProgressCallback = Callable[[int, int], None]  # receives the completed and the total file count


class ScannedCrop(NamedTuple):
    """The fields of `ImageRecord` that locate a crop."""

    photo_sha256: str
    box: tuple[int, ...]
    region_key: str


@dataclass
class ScanResult:
    """The contents of the scanned files."""

    paths_by_hash: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    signatures: dict[str, np.ndarray] = field(default_factory=dict)  # of new images, by hash
    capture_times: dict[str, float | None] = field(default_factory=dict)  # likewise
    read_errors: dict[str, str] = field(default_factory=dict)  # by path
    crops: dict[str, ScannedCrop] = field(default_factory=dict)  # likewise
    photo_hashes: dict[str, str] = field(default_factory=dict)  # of the cropped photos, likewise

    @property
    def hashes_by_path(self) -> dict[str, str]:
        """The SHA-256 of each readable file."""
        return self.photo_hashes | {
            path: sha256 for sha256, paths in self.paths_by_hash.items() for path in paths
        }


def read_files(
    readers: Mapping[str, FileReader],
    paths: Iterable[str],
    max_concurrent_reads: int,
    read_errors: dict[str, str],
) -> Iterator[tuple[str, bytes]]:
    """Yield each of `paths` with its contents, which are empty if `read_errors` gets the reason."""

    def read_file(path: str) -> tuple[str, bytes]:
        try:
            return path, readers[path]()
        except UnreadableImageError as error:
            read_errors[path] = str(error)
            return path, b""

    if max_concurrent_reads > 1:
        return map_in_threads(read_file, paths, max_concurrent_reads)
    return map(read_file, paths)


def scan_files(
    source: Source,
    paths: list[str],
    stored_hashes: Container[str],
    shard_writer: ShardWriter,
    on_progress: ProgressCallback,
) -> ScanResult:
    """Read `paths` from `source`, and add the images not in `stored_hashes` to `shard_writer`.

    A file is not read if `source.hashes` already identifies it as a stored image.
    """
    result = ScanResult()

    def inspect_file(file: tuple[str, bytes]) -> tuple[str, bytes, str]:
        path, data = file
        sha256 = hashlib.sha256(data).hexdigest()
        if sha256 not in stored_hashes and sha256 not in result.signatures:
            try:
                signature = compute_signature(data)
                result.capture_times[sha256] = get_capture_time(data)
                result.signatures[sha256] = signature
            except UnreadableImageError as error:
                result.read_errors.setdefault(path, str(error))
        return path, data, sha256

    paths_to_read = []
    for path in paths:
        sha256 = source.hashes.get(path, "")
        if sha256 in stored_hashes:
            result.paths_by_hash[sha256].append(path)
        else:
            paths_to_read.append(path)

    files = read_files(source.files, paths_to_read, source.max_concurrent_reads, result.read_errors)
    for completed_count, (path, data, sha256) in enumerate(map_in_threads(inspect_file, files), 1):
        on_progress(completed_count, len(paths_to_read))
        if path in result.read_errors:
            continue
        if sha256 not in stored_hashes and sha256 not in result.paths_by_hash:
            shard_writer.add_image(sha256, data)
        result.paths_by_hash[sha256].append(path)
    shard_writer.flush()
    return result
