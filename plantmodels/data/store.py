"""The dataset on disk: immutable shards and tables, and an index of commits.

    index.json                format version, dataset id, and the commits, oldest first
    versions/<hash>.parquet   a manifest
    set-aside/<hash>.parquet  rejected files, with the reasons
    shards/<hash>.zip         original bytes, or descriptors of crops, named by SHA-256

Only the index is ever replaced, and it is written last. The directory thus holds the whole history,
and an interrupted write leaves the previous version current.
"""

import hashlib
import json
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from plantmodels.common.errors import PlantlabError
from plantmodels.common.files import write_atomically
from plantmodels.common.iterables import group_by
from plantmodels.data.crop_descriptors import DESCRIPTOR_PREFIX, CropDescriptor, resolve_descriptors
from plantmodels.data.history import (
    FORMAT_VERSION,
    FORMAT_WITH_REJECT_EXAMPLES,
    FORMAT_WITHOUT_REJECT_EXAMPLES,
    Commit,
    DatasetIndex,
    format_index,
    read_index,
)
from plantmodels.data.manifest import CROPPED, REJECT_SPLIT, HoldOut, ImageRecord, Manifest
from plantmodels.data.splitting.overlays import apply_overlay

MANIFEST_DIRECTORY = "versions"
REJECTED_FILES_DIRECTORY = "set-aside"
HOLD_OUTS_KEY = b"hold_outs"  # in the metadata of a manifest table
DATA_FILE_PATTERN = re.compile(r"(shards|versions|set-aside)/[0-9a-f]+\.(zip|parquet)")


class RejectedFile(NamedTuple):
    """A source file that is not in the dataset, and the reason."""

    path: str
    reason: str
    origin: str

    def to_dict(self) -> dict[str, str]:
        """Return the values by stored column name."""
        return {"path": self.path, "reason": self.reason, "origin": self.origin}


@dataclass(frozen=True)
class DatasetStore:
    """Reads and appends the dataset versions in `directory`. It has no state of its own."""

    directory: Path
    index_name: str = "index.json"

    def read_index(self) -> DatasetIndex:
        """Parse the index file. A missing file has no commits."""
        return read_index(self.directory / self.index_name)

    def read_commits(self) -> list[Commit]:
        """Return all commits, oldest first."""
        return self.read_index().commits

    def read_history(self) -> list[dict[str, Any]]:
        """Return `Commit.to_dict` of each commit that changed the manifest, oldest first."""
        runs = groupby(self.read_commits(), lambda commit: commit.manifest_table)
        return [next(commits).to_dict() for _, commits in runs]

    def has_version(self, version: str | None) -> bool:
        """Return whether the history has the full version id `version`.

        A model trained on any other version may have seen this dataset's held-out images.
        """
        return any(commit.version_id == version for commit in self.read_commits())

    def count_trained_hold_outs(self, version: str) -> int:
        """Count the training images of `version` that a hold-out rule has since taken out.

        If there are any, a model that starts from one of `version` has seen the test split.
        """
        latest = self.load_manifest()
        if not latest.hold_outs:
            return 0
        groups = {record.group for record in latest.get_split("test")}
        hashes = {record.sha256 for record in latest.all_records if record.group in groups}
        training_records = self.load_manifest(version).get_split("train")
        return sum(record.sha256 in hashes for record in training_records)

    def resolve_version(self, version: str) -> str:
        """Return the one version id that starts with `version`."""
        return _find_commit(self.read_commits(), version).version_id

    def load_manifest(self, version: str | None = None) -> Manifest:
        """Load the version whose id starts with `version`, or by default the latest.

        `<id>+<overlay>` applies that overlay. A store with no commits gives an empty manifest.
        """
        id_prefix, _, overlay_name = (version or "").partition("+")
        commits = self.read_commits()
        if id_prefix:
            commit = _find_commit(commits, id_prefix)
        elif commits:
            commit = commits[-1]
        else:
            return Manifest([])
        manifest = self.read_manifest(commit)
        return apply_overlay(manifest, overlay_name) if overlay_name else manifest

    def read_manifest(self, commit: Commit) -> Manifest:
        """Read the manifest of `commit`."""
        path = self._get_table_path(MANIFEST_DIRECTORY, commit.manifest_table)
        _validate_file_exists(path)
        return Manifest.from_records(*_read_manifest_table(path))

    def read_rejected_files(self, commit: Commit) -> list[RejectedFile]:
        """Read the rejected files of `commit`."""
        if not commit.rejected_files_table:
            return []
        rows = self._read_table(REJECTED_FILES_DIRECTORY, commit.rejected_files_table)
        return [RejectedFile(row["path"], row["reason"], row["origin"]) for row in rows]

    def list_rejected_files(self) -> list[RejectedFile]:
        """Return the rejected files of the latest commit."""
        commits = self.read_commits()
        return self.read_rejected_files(commits[-1]) if commits else []

    def list_added_hashes(
        self, since: str | None = None, reject_examples: bool = False
    ) -> dict[str, set[str]]:
        """Return the hashes that each version was the first to hold, by its id, oldest first.

        Omits the images of the version `since`. The hashes are those of labeled images, or with
        `reject_examples` those of reject examples.
        """
        seen_hashes: set[str] = set()
        if since:
            seen_hashes = {record.sha256 for record in self.load_manifest(since).records}
        hashes_by_version: dict[str, set[str]] = {}
        for commit in self.read_commits():
            columns = ["sha256", "split", "absent"]  # format 1 lacks the last
            rows = self._read_table(MANIFEST_DIRECTORY, commit.manifest_table, columns)
            hashes = {
                row["sha256"]
                for row in rows
                if (row["split"] == REJECT_SPLIT) == reject_examples
                and row.get("absent") != CROPPED
            }
            added_hashes = hashes - seen_hashes
            if added_hashes:
                hashes_by_version[commit.version_id] = added_hashes
                seen_hashes |= added_hashes
        return hashes_by_version

    def list_data_files(self) -> set[str]:
        """Return the relative paths of the shards and tables."""
        # `is_file` omits dangling links to DVC's cache.
        paths = filter(Path.is_file, self.directory.glob("*/*"))
        relative_paths = (path.relative_to(self.directory).as_posix() for path in paths)
        return set(filter(DATA_FILE_PATTERN.fullmatch, relative_paths))

    def get_shard_path(self, shard: str) -> Path:
        """Return the path of the shard named `shard`, which need not exist."""
        return self.directory / "shards" / f"{shard}.zip"

    @contextmanager
    def open_shard(self, shard: str) -> Iterator[zipfile.ZipFile]:
        """Open `shard` for reading. Raises `PlantlabError` if it is missing or corrupt."""
        path = self.get_shard_path(shard)
        _validate_file_exists(path)
        try:
            with zipfile.ZipFile(path) as archive:
                yield archive
        except zipfile.BadZipFile as error:
            raise PlantlabError(
                f"{path} is damaged; delete it, and run the command again."
            ) from error

    def read_image(self, record: ImageRecord) -> bytes:
        """Return the file of `record`, as `read_images` does."""
        [(_, data)] = self.read_images([record])
        return data

    def read_images(self, records: Sequence[ImageRecord]) -> Iterator[tuple[ImageRecord, bytes]]:
        """Yield each of `records` with its verified file, ordered by shard and then by photo."""
        records_by_shard = group_by(records, lambda record: record.shard)
        for shard in sorted(records_by_shard):
            shard_records = sorted(records_by_shard[shard], key=lambda record: record.photo_sha256)
            files = self.read_files(shard, [record.sha256 for record in shard_records])
            yield from zip(shard_records, files, strict=True)

    def read_files(self, shard: str, hashes: Sequence[str]) -> Iterator[bytes]:
        """Yield the files `hashes` of `shard`: original bytes, or crops of verified originals."""
        with self.open_shard(shard) as archive:
            if not _has_descriptors(archive):
                for sha256 in hashes:
                    data = archive.read(sha256)
                    if hashlib.sha256(data).hexdigest() != sha256:
                        raise zipfile.BadZipFile(f"{sha256} has another hash")
                    yield data
                return
            descriptors = [CropDescriptor.from_bytes(archive.read(sha256)) for sha256 in hashes]
        yield from resolve_descriptors(descriptors, self.read_files)

    def list_photo_shards(self, shard: str) -> set[str]:
        """Return the shards that hold the photos of the crops in `shard`, if it has any."""
        with self.open_shard(shard) as archive:
            names = archive.namelist() if _has_descriptors(archive) else []
            return {CropDescriptor.from_bytes(archive.read(name)).shard for name in names}

    def commit_manifest(
        self,
        manifest: Manifest,
        description: str,
        rejected_files: list[RejectedFile] | None = None,
    ) -> None:
        """Append a commit, unless `manifest` and `rejected_files` equal those of the latest one.

        With `rejected_files=None`, the new commit keeps the latest commit's rejected files. It
        always keeps its hold-out rules.
        """
        dataset_id, commits = self.read_index()
        parent = commits[-1] if commits else None
        previous_manifest = self.read_manifest(parent) if parent else Manifest([])
        hold_outs = sorted({*previous_manifest.hold_outs, *manifest.hold_outs})
        manifest = replace(manifest, hold_outs=tuple(hold_outs))
        previous_rejected_files = self.read_rejected_files(parent) if parent else []
        if rejected_files is None:
            rejected_files = previous_rejected_files

        is_same_manifest = manifest == previous_manifest
        if is_same_manifest and (not parent or rejected_files == previous_rejected_files):
            return
        commit = self.create_commit(manifest, description, rejected_files, parents=commits[-1:])
        if parent and is_same_manifest:
            # An earlier format's table has another hash, which would count as a new version.
            commit = replace(commit, manifest_table=parent.manifest_table)
        self._replace_index(dataset_id, [*commits, commit])

    def create_commit(
        self,
        manifest: Manifest,
        description: str,
        rejected_files: Sequence[RejectedFile],
        parents: Sequence[Commit],
        created: str | None = None,
    ) -> Commit:
        """Write the tables of a commit, and return it. The index does not change."""
        manifest_rows = [
            record.to_dict() for record in (*manifest.all_records, *manifest.reject_records)
        ]
        manifest_table = self._write_table(MANIFEST_DIRECTORY, manifest_rows, manifest.hold_outs)
        rejected_files_table = ""
        if rejected_files:
            rejected_rows = [file.to_dict() for file in rejected_files]
            rejected_files_table = self._write_table(REJECTED_FILES_DIRECTORY, rejected_rows)
        return Commit(
            version_id=manifest.id,
            created=created or datetime.now(UTC).isoformat(timespec="seconds"),
            image_count=len(manifest.records),
            classes=tuple(manifest.classes),
            description=description,
            manifest_table=manifest_table,
            rejected_files_table=rejected_files_table,
            parents=tuple(parent.key for parent in parents),
            format_version=_get_format_version(manifest),
        )

    def write_index(self, commits: Iterable[Commit], dataset_id: str = "") -> None:
        """Replace the index. It keeps its dataset id unless `dataset_id` is given."""
        self._replace_index(dataset_id or self.read_index().dataset_id, commits)

    def _replace_index(self, dataset_id: str, commits: Iterable[Commit]) -> None:
        text = format_index(dataset_id, commits)
        with write_atomically(self.directory / self.index_name) as temporary_path:
            temporary_path.write_text(text)

    def _get_table_path(self, subdirectory: str, name: str) -> Path:
        return self.directory / subdirectory / f"{name}.parquet"

    def _read_table(
        self, subdirectory: str, name: str, columns: list[str] | None = None
    ) -> list[dict[str, Any]]:
        path = self._get_table_path(subdirectory, name)
        _validate_file_exists(path)
        return pq.ParquetFile(path).read(columns).to_pylist()

    def _write_table(
        self, subdirectory: str, rows: list[dict[str, Any]], hold_outs: Sequence[HoldOut] = ()
    ) -> str:
        """Write a Parquet file, and return its name, which is a hash of `rows` and `hold_outs`."""
        name = hashlib.sha256(json.dumps([*rows, *hold_outs]).encode()).hexdigest()[:16]
        metadata = {HOLD_OUTS_KEY: json.dumps(hold_outs)} if hold_outs else None
        path = self._get_table_path(subdirectory, name)
        if not path.exists():
            # A row omits its empty optional values, so no one row need have every column.
            keys = dict.fromkeys(key for row in rows for key in row)
            table = pa.table(
                {key: [row.get(key) for row in rows] for key in keys}, metadata=metadata
            )
            with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
                pq.write_table(table, file, compression="zstd")
        return name


def _has_descriptors(archive: zipfile.ZipFile) -> bool:
    with archive.open(archive.infolist()[0]) as file:
        return file.read(len(DESCRIPTOR_PREFIX)) == DESCRIPTOR_PREFIX


def _get_format_version(manifest: Manifest) -> int:
    """Return the lowest format that can hold `manifest`."""
    if manifest.hold_outs or any(record.get_format_5_values() for record in manifest.all_records):
        return FORMAT_VERSION
    if manifest.reject_records:
        return FORMAT_WITH_REJECT_EXAMPLES
    return FORMAT_WITHOUT_REJECT_EXAMPLES


@lru_cache(maxsize=1)
def _read_manifest_table(path: Path) -> tuple[tuple[ImageRecord, ...], tuple[HoldOut, ...]]:
    """Parse a manifest table. Its name is a hash of its rows, so the result cannot be stale."""
    table = pq.ParquetFile(path).read()
    rules = json.loads((table.schema.metadata or {}).get(HOLD_OUTS_KEY, "[]"))
    records = tuple(map(ImageRecord.from_dict, table.to_pylist()))
    return records, tuple(map(HoldOut._make, rules))


def _find_commit(commits: Iterable[Commit], version: str) -> Commit:
    """Return the latest commit of the one version whose id starts with `version`."""
    prefix = version.strip().lower()
    matches = [commit for commit in commits if prefix and commit.version_id.startswith(prefix)]
    if len({commit.version_id for commit in matches}) != 1:
        raise PlantlabError(
            f"'{version}' names no one dataset version; see `plantlab data versions`."
        )
    return matches[-1]


def _validate_file_exists(path: Path) -> None:
    if not path.exists():
        raise PlantlabError(f"{path} is missing; restore it with `dvc pull`.")
