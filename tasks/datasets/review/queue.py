"""The review queue: copies of the images that have no label, or whose class is not declared.

Entries are never deleted. One is pending while the dataset lacks its image, so an image that the
dataset loses is pending again. A discarded entry is not pending, and keeps its copy.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from plantmodels.common.files import write_atomically
from plantmodels.common.parallel import map_in_threads
from plantmodels.data.decoding.decoder import UnreadableImageError, decode_image
from plantmodels.data.export import allocate_unique_path
from plantmodels.data.labels.directories import infer_directory_splits
from plantmodels.data.labels.source_annotations import SourceAnnotations
from plantmodels.data.manifest import Manifest
from plantmodels.data.sources import Source, format_path, read_file_bytes
from tasks.common.locks import acquire_workspace_lock
from tasks.common.workspace import Workspace
from tasks.config.loader import load_settings_without_code
from tasks.datasets.review.entry import ReviewEntry, sort_by_priority
from tasks.datasets.review.page import load_thumbnails, write_review_page, write_review_sheet
from tasks.datasets.state_files import REVIEW_QUEUE, read_state_file, write_state_file

VALIDATION_DECODE_SIZE = 32
DISCARDED_REASON = "it was discarded in `plantlab review`, which can restore it"


@dataclass
class EnqueueResult:
    """The files that `ReviewQueue.add_images` read, by path in their source."""

    hashes: dict[str, str] = field(default_factory=dict)
    read_errors: dict[str, str] = field(default_factory=dict)


class ReviewQueue:
    """A workspace's queue. Each method that changes it locks, reloads and saves it."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.image_directory = workspace.review_images_directory
        self.page_path = workspace.review_directory / "review-queue.html"
        self.origin = format_path(self.image_directory.resolve())  # of images that a person labels
        self.entries: dict[str, ReviewEntry] = {}  # by hash
        self._sheet_hash = ""
        self._page_hash = ""
        self._load_state()

    @property
    def cache_directory(self) -> Path:
        """The directory of the queue's thumbnails and embeddings, which is safe to delete."""
        return self.workspace.get_state_directory("pixels") / "review"

    def get_pending(self, manifest: Manifest) -> dict[str, ReviewEntry]:
        """Return the entries of `get_unlabeled` that are not discarded."""
        entries = self.get_unlabeled(manifest)
        return {sha256: entry for sha256, entry in entries.items() if not entry.is_discarded}

    def get_unlabeled(self, manifest: Manifest) -> dict[str, ReviewEntry]:
        """Return, by hash, the entries that are not in `manifest` and whose copies still exist."""
        stored_hashes = manifest.known_hashes
        return {
            sha256: entry
            for sha256, entry in self.entries.items()
            if sha256 not in stored_hashes and (self.image_directory / entry.path).is_file()
        }

    def list_unranked_hashes(self, model_version: str, manifest: Manifest) -> list[str]:
        """Return the hashes of the pending entries that `model_version` has not ranked."""
        return [
            sha256
            for sha256, entry in self.get_pending(manifest).items()
            if entry.model_version != model_version or not entry.rank
        ]

    def read_image(self, sha256: str) -> bytes:
        """Return the bytes of the queue's copy of an image."""
        return read_file_bytes(self.image_directory / self.entries[sha256].path)

    def create_source(self, origin: str, hashes: dict[str, str]) -> Source:
        """Return a source that reads the copy with each of `hashes`, which is keyed by path."""
        files = {path: partial(self.read_image, sha256) for path, sha256 in hashes.items()}
        return Source(origin, files, hashes=hashes)

    def add_images(
        self,
        source: Source,
        annotations: SourceAnnotations,
        paths: Iterable[str],
        manifest: Manifest,
    ) -> EnqueueResult:
        """Copy the images at `paths` that `manifest` lacks, and record their `annotations`."""
        result = EnqueueResult()
        stored_hashes = manifest.known_hashes
        with self._open_transaction():
            used_paths = self._list_used_paths()
            added_hashes = set()
            known_hashes = stored_hashes | self.entries.keys()
            for path, data, sha256 in _read_images(source, paths, known_hashes, result.read_errors):
                result.hashes[path] = sha256
                if sha256 in stored_hashes:
                    continue
                entry = self.entries.get(sha256)
                if entry is None:
                    # Directories and names are kept: grouping reads the camera's order from them.
                    directories = [name for name in path.split("/")[:-1] if name]
                    entry = ReviewEntry(allocate_unique_path(directories, path, sha256, used_paths))
                copy_path = self.image_directory / entry.path
                if not copy_path.is_file():
                    with write_atomically(copy_path) as temporary_path:
                        temporary_path.write_bytes(data)
                if source.origin == self.origin:
                    entry = entry.with_review(annotations, path)
                else:
                    is_duplicate = sha256 in added_hashes
                    entry = entry.with_annotations(source.origin, annotations, path, is_duplicate)
                self.entries[sha256] = entry
                added_hashes.add(sha256)
        return result

    def record_ranking(self, ranked_entries: Mapping[str, ReviewEntry]) -> None:
        """Save the predictions and ranks of `ranked_entries`, and keep any concurrent change."""
        with self._open_transaction():
            for sha256 in ranked_entries.keys() & self.entries.keys():
                self.entries[sha256] = self.entries[sha256].with_prediction(ranked_entries[sha256])

    def set_discarded(self, flags_by_hash: Mapping[str, bool]) -> None:
        """Discard the entries whose flag is true, and return the others to the queue."""
        with self._open_transaction():
            for sha256, is_discarded in flags_by_hash.items():
                self.entries[sha256] = replace(self.entries[sha256], is_discarded=is_discarded)

    def exclude_discarded(self, source: Source) -> Source:
        """Return `source` with readers that raise `UnreadableImageError` for a discarded image."""
        discarded_hashes = {sha256 for sha256, entry in self.entries.items() if entry.is_discarded}
        if not discarded_hashes:
            return source

        def read_unless_discarded(path: str) -> bytes:
            data = source.files[path]()
            if hashlib.sha256(data).hexdigest() in discarded_hashes:
                raise UnreadableImageError(DISCARDED_REASON)
            return data

        files = {path: partial(read_unless_discarded, path) for path in source.files}
        return replace(source, files=files)

    def publish(self, manifest: Manifest) -> None:
        """Rewrite the page and the sheet, if the pending entries or the classes have changed."""
        if not self.entries:
            return
        with self._open_transaction():
            self._assign_numbers(self.get_pending(manifest))
            pending = self.get_pending(manifest)
            content = json.dumps([manifest.classes, *map(ReviewEntry.to_dict, pending.values())])
            page_hash = hashlib.sha256(content.encode()).hexdigest()
            if page_hash == self._page_hash and self.page_path.exists():
                return
            sheet_path, self._sheet_hash = write_review_sheet(
                self.workspace.review_directory, pending, self._sheet_hash
            )
            write_review_page(
                self.page_path,
                pending,
                load_thumbnails(self.cache_directory, pending, self.read_image),
                sheet_path.name,
                manifest.classes,
            )
            self._page_hash = page_hash

    def _assign_numbers(self, entries: dict[str, ReviewEntry]) -> None:
        """Give the next numbers, in order of priority, to those of `entries` that have none."""
        last_number = max((entry.number for entry in self.entries.values()), default=0)
        unnumbered = {sha256: entry for sha256, entry in entries.items() if not entry.number}
        for number, sha256 in enumerate(sort_by_priority(unnumbered), last_number + 1):
            self.entries[sha256] = replace(unnumbered[sha256], number=number)

    def _list_used_paths(self) -> set[str]:
        """Return the case-folded paths that a new copy must not take."""
        files = self.image_directory.rglob("*")
        paths = {file.relative_to(self.image_directory).as_posix() for file in files}
        paths.update(entry.path for entry in self.entries.values())
        return {path.casefold() for path in paths}

    @contextmanager
    def _open_transaction(self) -> Iterator[None]:
        """Reload the state and save it afterwards: polls and data commands both change it."""
        holder_description = "another command that is changing the review queue"
        with acquire_workspace_lock(self.workspace, "review", holder_description):
            self._load_state()
            yield
            state = {
                "entries": {sha256: entry.to_dict() for sha256, entry in self.entries.items()},
                "sheet_hash": self._sheet_hash,
                "page_hash": self._page_hash,
            }
            write_state_file(self.workspace, REVIEW_QUEUE, state)

    def _load_state(self) -> None:
        has_images = self.image_directory.is_dir()
        state = read_state_file(self.workspace, REVIEW_QUEUE) if has_images else {}
        self.entries = {
            sha256: ReviewEntry.from_dict(values)
            for sha256, values in state.get("entries", {}).items()
        }
        self._sheet_hash = state.get("sheet_hash", "")
        self._page_hash = state.get("page_hash", "")
        if self.entries and "page_hash" not in state:
            self._migrate_format_1()

    def _migrate_format_1(self) -> None:
        """Fill in the domain and the split, which format 1 left to the sheet and the path."""
        domain = load_settings_without_code(self.workspace.params_path).retrain.domain.strip()
        hashes = {entry.path: sha256 for sha256, entry in self.entries.items()}
        source = self.create_source(self.origin, hashes)
        splits = infer_directory_splits(source, is_first_version=False)
        for path, sha256 in hashes.items():
            self.entries[sha256] = replace(self.entries[sha256], domain=domain, split=splits[path])


def _read_images(
    source: Source, paths: Iterable[str], known_hashes: set[str], read_errors: dict[str, str]
) -> Iterator[tuple[str, bytes, str]]:
    """Yield each image's path, bytes and hash. Record in `read_errors` why a file is no image.

    A file whose hash is in `known_hashes` is not decoded.
    """

    def read_file(path: str) -> tuple[str, bytes]:
        try:
            return path, source.files[path]()
        except UnreadableImageError as error:
            read_errors[path] = str(error)
            return path, b""

    def validate_file(file: tuple[str, bytes]) -> tuple[str, bytes, str]:
        path, data = file
        sha256 = hashlib.sha256(data).hexdigest()
        try:
            if sha256 not in known_hashes:
                decode_image(data, VALIDATION_DECODE_SIZE)
        except UnreadableImageError as error:
            read_errors.setdefault(path, str(error))
        return path, data, sha256

    files = map_in_threads(read_file, paths, source.max_concurrent_reads)
    for path, data, sha256 in map_in_threads(validate_file, files):
        if path not in read_errors:
            yield path, data, sha256
