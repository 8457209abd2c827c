"""The result of an inbox scan. Inbox files are only read: `IngestionState` records their fate."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from plantmodels.data.config import DataConfig
from plantmodels.data.labels.source_annotations import SourceAnnotations
from plantmodels.data.manifest import Manifest
from plantmodels.data.sources import Source
from tasks.common.workspace import Workspace
from tasks.datasets.ingestion_state import HeldBatch, IngestionState
from tasks.datasets.review.queue import ReviewQueue


@dataclass(frozen=True, eq=False)
class UploadBatch:
    """The inbox's plain files, one archive in it, or images from the review queue."""

    source: Source
    annotations: SourceAnnotations
    fingerprints: dict[str, str]  # by path; each changes with the file or its annotations
    address_prefix: str
    is_released: bool = False  # held in the review queue until its class was declared

    def get_address(self, path: str) -> str:
        """Return the key of `path` in `IngestionState`."""
        return f"{self.address_prefix}/{path}"


class InboxImage(NamedTuple):
    """One file of a batch."""

    batch: UploadBatch
    path: str

    @property
    def address(self) -> str:
        return self.batch.get_address(self.path)

    @property
    def fingerprint(self) -> str:
        return self.batch.fingerprints[self.path]

    @property
    def label(self) -> str | None:
        """Its class; None if it has no label, or one that is not declared."""
        return self.batch.annotations.labels.get(self.path)

    def read_bytes(self) -> bytes:
        """Read the file from its source."""
        return self.batch.source.files[self.path]()


@dataclass(frozen=True, eq=False)
class InboxScan:
    """The files that a scan found, and the stores that record what becomes of them."""

    workspace: Workspace
    config: DataConfig  # with `retrain.domain` as its domain
    manifest: Manifest  # the dataset at the time of the scan
    queue: ReviewQueue
    state: IngestionState
    origin: str
    batches: list[UploadBatch]  # in order of precedence
    archive_fingerprints: dict[str, str]  # by address
    scan_errors: dict[str, str]  # by address; found without reading any image
    unsettled_count: int  # files that are newer than `retrain.settle`

    def list_labeled_images(self) -> list[InboxImage]:
        """Return the new images that have a declared class, and are not in a held batch."""
        held_addresses = {
            address for batch in self.state.held_batches for address in batch.fingerprints
        }
        return [
            image
            for image in self._list_new_images()
            if image.label is not None and image.address not in held_addresses
        ]

    def list_unlabeled_images(self) -> list[InboxImage]:
        """Return the new images that have no label, or whose class is not declared."""
        return [image for image in self._list_new_images() if image.label is None]

    def has_labels_for_queue(self) -> bool:
        """Return whether an image that was put in the review queue now has a class."""
        return any(
            image.batch.is_released
            or image.batch.source.origin == self.queue.origin
            or image.address in self.state.queue_hashes
            for image in self.list_labeled_images()
        )

    def get_unusable_files(self) -> dict[str, str]:
        """Return, by address, why each file that is still in the inbox cannot be used."""
        state = self.state
        fingerprints = get_fingerprints(self.batches)
        processed_archives = tuple(
            f"{address}/"
            for address, fingerprint in self.archive_fingerprints.items()
            if state.is_processed(address, fingerprint)
        )
        return self.scan_errors | {
            address: reason
            for address, reason in state.rejection_reasons.items()
            if address.startswith(processed_archives)
            or state.is_processed(address, fingerprints.get(address, ""))
        }

    def hold_images(self, images: list[InboxImage], reason: str) -> None:
        """Record `images` as a held batch, which polls skip until one of its files changes."""
        queue_hashes = {
            image.batch.source.hashes.get(image.path) or self.state.queue_hashes.get(image.address)
            for image in images
        }
        fingerprints = {image.address: image.fingerprint for image in images}
        batch = HeldBatch(reason, fingerprints, sorted(filter(None, queue_hashes)))
        self.state.held_batches.append(batch)
        self.state.save(self.workspace)

    def mark_processed(
        self,
        batch: UploadBatch,
        paths: Collection[str],
        hashes: Mapping[str, str],
        errors: Mapping[str, str],
    ) -> None:
        """Record `paths` as durably stored under `hashes`, or as unusable for `errors`."""
        state = self.state
        # Discard the reasons of files that have since been changed or deleted.
        state.rejection_reasons = {
            address: reason
            for address, reason in self.get_unusable_files().items()
            if address in state.rejection_reasons
        }
        for path in paths:
            address = batch.get_address(path)
            state.dataset_hashes.pop(address, None)
            state.queue_hashes.pop(address, None)
            state.rejection_reasons.pop(address, None)
            state.fingerprints[address] = batch.fingerprints[path]
            if path in hashes and path in batch.annotations.labels:
                state.dataset_hashes[address] = hashes[path]
            elif path in hashes:
                state.queue_hashes[address] = hashes[path]
            if path in errors:
                state.rejection_reasons[address] = errors[path]
        self._mark_archives_processed()
        state.save(self.workspace)

    def _mark_archives_processed(self) -> None:
        """Record each archive that has no new image left, so that it is not downloaded again."""
        pending_prefixes = {image.batch.address_prefix for image in self._list_new_images()}
        for archive_address in self.archive_fingerprints.keys() - pending_prefixes:
            self.state.fingerprints[archive_address] = self.archive_fingerprints[archive_address]
            self.state.rejection_reasons |= {
                address: reason
                for address, reason in self.scan_errors.items()
                if address.startswith(f"{archive_address}/")
            }

    def _list_new_images(self) -> list[InboxImage]:
        return [
            InboxImage(batch, path)
            for batch in self.batches
            for path, fingerprint in batch.fingerprints.items()
            if not self.state.is_processed(batch.get_address(path), fingerprint)
        ]


def get_fingerprints(batches: list[UploadBatch]) -> dict[str, str]:
    """Return the fingerprint of each file of `batches`, by address."""
    return {
        batch.get_address(path): fingerprint
        for batch in batches
        for path, fingerprint in batch.fingerprints.items()
    }
