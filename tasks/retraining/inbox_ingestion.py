"""Store the inbox's new images: labeled ones in the dataset, the others in the review queue."""

import logging
from dataclasses import replace

from plantmodels.common.iterables import group_by
from plantmodels.data.ingestion import NoUsableFileError, UnusableIdsError
from plantmodels.data.labels.inbox import get_directory_prefix
from plantmodels.data.manifest import Manifest
from tasks.datasets.ingester import Ingester
from tasks.datasets.ingestion_state import IngestionState
from tasks.datasets.queued_images import enqueue_images
from tasks.datasets.transactions import open_dataset_transaction
from tasks.retraining.inbox import InboxImage, InboxScan, UploadBatch

logger = logging.getLogger(__name__)


def ingest_labeled_images(inbox: InboxScan) -> None:
    """Version the new labeled images, then record them in the ingestion state.

    The state is saved only once the remote has the version. After a failure in between, the files
    are read again, which adds nothing twice.
    """
    images_by_batch = _group_by_batch(inbox.list_labeled_images())
    results = []
    # Also with no images: an earlier poll may have stopped before its push.
    with open_dataset_transaction(inbox.workspace) as transaction:
        ingester = Ingester(transaction, inbox.config)
        for batch, images in images_by_batch.items():
            paths = {image.path for image in images}
            try:
                hashes, errors = _ingest_batch(ingester, inbox.state, batch, paths)
            except UnusableIdsError as error:
                inbox.hold_images(images, reason=error.reason)
            else:
                results.append((batch, paths, hashes, errors))
    for batch, paths, hashes, errors in results:
        inbox.mark_processed(batch, paths, hashes, errors)


def enqueue_unlabeled_images(inbox: InboxScan) -> set[str]:
    """Copy the new images that have no declared class into the queue, and return their hashes."""
    hashes: set[str] = set()
    for batch, images in _group_by_batch(inbox.list_unlabeled_images()).items():
        paths = [image.path for image in images]
        result = enqueue_images(inbox.queue, batch.source, batch.annotations, paths, inbox.manifest)
        inbox.mark_processed(batch, paths, result.hashes, result.read_errors)
        hashes.update(result.hashes.values())
    return hashes


def _group_by_batch(images: list[InboxImage]) -> dict[UploadBatch, list[InboxImage]]:
    return group_by(images, lambda image: image.batch)


def _ingest_batch(
    ingester: Ingester, state: IngestionState, batch: UploadBatch, paths: set[str]
) -> tuple[dict[str, str], dict[str, str]]:
    """Ingest `paths`. Return the hashes of the files, and why others were rejected, by path."""
    stored_hashes = _get_stored_hashes(state, batch, ingester.transaction.store.load_manifest())
    crops = batch.source.export.crops if batch.source.export else {}
    labels = {
        path: label
        for path, label in batch.annotations.labels.items()
        if path in paths or (path in stored_hashes and path not in crops)
    }
    source = replace(batch.source, hashes=stored_hashes)
    annotations = replace(batch.annotations, labels=labels, unlabeled_files={})
    for annotation_path, summary_lines in annotations.summaries.items():
        directory_prefix = get_directory_prefix(annotation_path)
        if any(path.startswith(directory_prefix) for path in paths):
            for line in summary_lines:
                logger.info("%s", line)
    try:
        if batch.is_released:
            result = ingester.ingest_partial_source(source, annotations)
        else:
            result = ingester.ingest_source(source, annotations)
    except NoUsableFileError as error:
        return {}, error.rejected_files
    return result.hashes_by_path, result.rejected_files


def _get_stored_hashes(
    state: IngestionState, batch: UploadBatch, manifest: Manifest
) -> dict[str, str]:
    """Return, by path, the hashes of the unchanged files of `batch` that `manifest` has.

    They reveal duplicates and label conflicts without being read again. An image that a checkout
    removed is omitted.
    """
    manifest_hashes = {record.sha256 for record in manifest.records}
    hashes = {}
    for path, fingerprint in batch.fingerprints.items():
        address = batch.get_address(path)
        sha256 = state.dataset_hashes.get(address, "")
        if state.is_processed(address, fingerprint) and sha256 in manifest_hashes:
            hashes[path] = sha256
    return hashes
