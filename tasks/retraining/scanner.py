"""Scan the inbox: list its settled files, open its archives, and collect their annotations."""

import hashlib
import json
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from plantmodels.common.errors import PlantlabError
from plantmodels.common.iterables import group_by
from plantmodels.data.decoding.decoder import UnreadableImageError
from plantmodels.data.labels.annotation_files import AnnotationFile
from plantmodels.data.labels.declarations import ClassPolicy
from plantmodels.data.labels.exports import expand_inbox_exports
from plantmodels.data.labels.inbox import (
    NO_MATCHING_IMAGE_REASON,
    can_contain_annotations,
    collect_inbox_annotations,
    get_directory_prefix,
    is_annotation_path,
    list_annotation_files,
)
from plantmodels.data.labels.source_annotations import SourceAnnotations
from plantmodels.data.manifest import Manifest
from plantmodels.data.sources import (
    Source,
    create_directory_source,
    find_restored_addresses,
    is_image_path,
)
from plantmodels.data.user_columns import UNNAMED_LEVEL_PREFIX
from tasks.common.workspace import Workspace
from tasks.config.schema import Settings
from tasks.datasets.ingestion_state import IngestionState
from tasks.datasets.locations import (
    ARCHIVE_SUFFIXES,
    is_s3_url,
    open_s3_location,
    open_source,
    resolve_location,
)
from tasks.datasets.review.annotation_files import collect_review_annotations, has_review_ids
from tasks.datasets.review.held_images import list_released_images
from tasks.datasets.review.queue import ReviewQueue
from tasks.retraining.inbox import InboxScan, UploadBatch, get_fingerprints

UNSUPPORTED_ARCHIVE_SUFFIXES = (".7z", ".rar")


def scan_inbox(
    workspace: Workspace, settings: Settings, manifest: Manifest, exit_stack: ExitStack
) -> InboxScan:
    """Scan `retrain.inbox` for a dataset whose latest version is `manifest`.

    The inbox's archives stay open until `exit_stack` closes. Nothing is saved.
    """
    config = replace(settings.data, domain=settings.retrain.domain.strip())
    queue = ReviewQueue(workspace)
    state = IngestionState.load(workspace)
    state.reset_missing_files(manifest.known_hashes, queue.entries)
    inbox = _list_inbox(workspace, settings.retrain.inbox)
    for address in find_restored_addresses(inbox, state.rejection_reasons):
        state.fingerprints.pop(address, None)  # read it again; `mark_processed` clears the reason

    settled_paths = _list_settled_paths(inbox, settings.retrain.settle_seconds)
    collector = _BatchCollector(inbox, queue, state, ClassPolicy(manifest, config), exit_stack)
    batches = collector.collect_batches(settled_paths)

    # Any change to a held batch counts as an attempt to correct it.
    fingerprints = get_fingerprints(batches)
    state.held_batches = [
        batch for batch in state.held_batches if batch.fingerprints.items() <= fingerprints.items()
    ]
    return InboxScan(
        workspace=workspace,
        config=config,
        manifest=manifest,
        queue=queue,
        state=state,
        origin=inbox.origin,
        batches=batches,
        archive_fingerprints=collector.archive_fingerprints,
        scan_errors=collector.errors,
        unsettled_count=len(inbox.file_metadata) - len(settled_paths),
    )


def _list_inbox(workspace: Workspace, configured_location: str) -> Source:
    location = resolve_location(configured_location, workspace.root)
    if is_s3_url(location):
        return open_s3_location(location).list_source()
    directory = Path(location)
    if directory == workspace.inbox_directory:
        directory.mkdir(exist_ok=True)
    if not directory.is_dir():
        raise PlantlabError(f"The inbox {directory} is not a folder; check retrain.inbox.")
    return create_directory_source(directory, include_metadata=True)


def _list_settled_paths(inbox: Source, settle_seconds: float) -> list[str]:
    """Return the paths that have not changed for `settle_seconds`.

    An annotation file that is still being written makes the images under its directory wait too.
    """
    cutoff_time = time.time() - settle_seconds
    unsettled_paths = {
        path
        for path, metadata in inbox.file_metadata.items()
        if metadata.arrival_time > cutoff_time
    }
    unsettled_prefixes = tuple(
        {
            get_directory_prefix(path)
            for path in unsettled_paths
            if is_annotation_path(path) and can_contain_annotations(inbox, path)
        }
    )
    return [
        path
        for path in inbox.file_metadata
        if path not in unsettled_paths
        and not (is_image_path(path) and path.startswith(unsettled_prefixes))
    ]


class _BatchCollector:
    """Divides the inbox into batches, and records the files that cannot be used."""

    def __init__(
        self,
        inbox: Source,
        queue: ReviewQueue,
        state: IngestionState,
        policy: ClassPolicy,
        exit_stack: ExitStack,
    ) -> None:
        self.inbox = inbox
        self.queue = queue
        self.state = state
        self.policy = policy
        self.exit_stack = exit_stack
        self.errors: dict[str, str] = {}  # by address
        self.archive_fingerprints: dict[str, str] = {}  # by address

    def collect_batches(self, paths: list[str]) -> list[UploadBatch]:
        """Return the batches of the inbox files at `paths`, in order of precedence."""
        for path in paths:
            if path.lower().endswith(UNSUPPORTED_ARCHIVE_SUFFIXES):
                self.errors[self._get_address(path)] = "only zip and tar archives are read"

        review_sheets = self._find_review_sheets(paths)
        plain_source = self._select_files([path for path in paths if path not in review_sheets])
        plain_batch = self._collect_batch(
            plain_source,
            {path: self.inbox.file_metadata[path].fingerprint for path in paths},
        )
        unmatched_paths = [
            path
            for path, reason in plain_batch.annotations.rejected_files.items()
            if reason == NO_MATCHING_IMAGE_REASON
        ]
        inbox_batches = [plain_batch]
        for path in paths:
            if path.lower().endswith(ARCHIVE_SUFFIXES):
                archive_batch = self._open_archive(path, unmatched_paths)
                if archive_batch:
                    inbox_batches.append(archive_batch)

        # A reviewer's label takes precedence over a directory's.
        queue_batches = self._collect_queue_batches(list(review_sheets.values()), inbox_batches)
        return queue_batches + inbox_batches

    def _find_review_sheets(self, paths: list[str]) -> dict[str, AnnotationFile]:
        review_sheets = {}
        for path in list_annotation_files(self._select_files(paths)):
            with suppress(UnreadableImageError):  # `collect_inbox_annotations` reports it
                data = self.inbox.files[path]()
                file = AnnotationFile(path, data, location=self._get_address(path))
                if has_review_ids(file, self.queue):
                    review_sheets[path] = file
        return review_sheets

    def _open_archive(self, path: str, unmatched_paths: list[str]) -> UploadBatch | None:
        """Return the batch of the archive at `path`; None if it is processed or unreadable.

        `unmatched_paths` are the annotation files that name none of the plain images. Those in
        the archive's directory apply to the archive.
        """
        address = self._get_address(path)
        metadata = self.inbox.file_metadata[path]
        annotation_paths = {
            annotation_path.rpartition("/")[2]: annotation_path
            for annotation_path in unmatched_paths
            if get_directory_prefix(annotation_path) == get_directory_prefix(path)
        }
        annotation_fingerprints = [
            self.inbox.file_metadata[annotation_path].fingerprint
            for annotation_path in annotation_paths.values()
        ]
        # New aliases may resolve a conflict between two labels of one of its images.
        aliases = self.policy.config.aliases
        fingerprint = json.dumps([metadata.fingerprint, aliases, *annotation_fingerprints])

        batch = None
        if not self.state.is_processed(address, fingerprint):
            try:
                archive = self._open_archive_source(metadata.location)
            except PlantlabError as error:
                self.errors[address] = str(error)
                return None
            files = {
                name: self.inbox.files[annotation_path]
                for name, annotation_path in annotation_paths.items()
            }
            source = Source(address, files | dict(archive.files))
            batch = self._collect_batch(source, dict.fromkeys(source.files, metadata.fingerprint))
        self.archive_fingerprints[address] = fingerprint
        for name, annotation_path in annotation_paths.items():
            self.errors.pop(self._get_address(annotation_path), None)
            if self.errors.get(f"{address}/{name}") == NO_MATCHING_IMAGE_REASON:
                del self.errors[f"{address}/{name}"]
        return batch

    def _open_archive_source(self, location: str) -> Source:
        parent_directory = self.queue.workspace.get_state_directory("scratch")
        temporary_directory = self.exit_stack.enter_context(
            tempfile.TemporaryDirectory(dir=parent_directory)
        )
        return self.exit_stack.enter_context(open_source(location, Path(temporary_directory)))

    def _collect_queue_batches(
        self, review_sheets: list[AnnotationFile], inbox_batches: list[UploadBatch]
    ) -> list[UploadBatch]:
        """Return the queue's images that `review_sheets` label, or whose class is now declared."""
        # An image that is still in the inbox is read from there, unless a reviewer labeled it.
        inbox_hashes = {
            self.state.queue_hashes.get(batch.get_address(path))
            for batch in inbox_batches
            for path in batch.annotations.labels
        }
        excluded_hashes = {
            sha256
            for sha256, entry in self.queue.entries.items()
            if sha256 in inbox_hashes and not entry.is_reviewed
        }
        batches = []
        if review_sheets:
            source, annotations, errors = collect_review_annotations(
                review_sheets, self.queue, self.policy
            )
            self.errors |= {self._get_address(path): error for path, error in errors.items()}
            entry_hashes = {entry.path: sha256 for sha256, entry in self.queue.entries.items()}
            hashes = {path: entry_hashes.get(path, "") for path in source.files}
            reviewed_batch = self._create_batch(source, annotations, hashes)
            excluded_hashes.update(hashes[path] for path in reviewed_batch.fingerprints)
            batches.append(reviewed_batch)
        for source, annotations in list_released_images(self.queue, self.policy, excluded_hashes):
            fingerprints = {
                path: json.dumps([source.hashes[path], label])
                for path, label in annotations.labels.items()
            }
            address_prefix = f"queue:{source.origin}"
            batches.append(
                UploadBatch(source, annotations, fingerprints, address_prefix, is_released=True)
            )
        return batches

    def _collect_batch(self, source: Source, file_fingerprints: dict[str, str]) -> UploadBatch:
        """Return the batch of the uploaded files `source`, with crops for its annotated photos."""
        source = expand_inbox_exports(source, self.policy)
        crops = source.export.crops if source.export else {}
        for photo_path, paths in group_by(crops, lambda path: crops[path].photo_path).items():
            # Deleting one box changes the photo's other crops too, so that the photo is read.
            content = json.dumps([file_fingerprints[photo_path], *map(crops.get, paths)])
            file_fingerprints |= dict.fromkeys(paths, hashlib.sha256(content.encode()).hexdigest())
        annotations = collect_inbox_annotations(source, self.policy)
        return self._create_batch(source, annotations, file_fingerprints)

    def _create_batch(
        self, source: Source, annotations: SourceAnnotations, file_fingerprints: Mapping[str, str]
    ) -> UploadBatch:
        """Combine `file_fingerprints` with `annotations`, and record the unusable files."""
        self.errors |= {
            f"{source.origin}/{path}": reason
            for path, reason in annotations.rejected_files.items()
            if path not in annotations.held_files
        }
        fingerprints = {path: file_fingerprints[path] for path in annotations.unlabeled_files}
        for path in [*annotations.labels, *annotations.held_files]:
            label = annotations.held_files.get(path) or annotations.source_labels[path]
            leaf_ids = sorted(annotations.leaf_ids.get(path, ()))
            # Whether a level has a default name depends on the inbox's other files.
            columns = sorted(
                (name, value)
                for name, value in annotations.columns.get(path, {}).items()
                if value and not name.startswith(UNNAMED_LEVEL_PREFIX)
            )
            fingerprints[path] = json.dumps([file_fingerprints[path], label, *leaf_ids, *columns])
        return UploadBatch(source, annotations, fingerprints, source.origin)

    def _select_files(self, paths: list[str]) -> Source:
        return replace(self.inbox, files={path: self.inbox.files[path] for path in paths})

    def _get_address(self, path: str) -> str:
        return f"{self.inbox.origin}/{path}"
