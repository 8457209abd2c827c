"""Ingest annotated sources within a dataset transaction, and log what changed."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from plantmodels.audit.leak_risks import assess_leak_risks
from plantmodels.audit.leakage import measure_supplied_split_leakage
from plantmodels.common.errors import PlantlabError
from plantmodels.data.config import DataConfig
from plantmodels.data.ingestion import (
    IngestionResult,
    NoUsableFileError,
    UnusableIdsError,
    ingest_images,
)
from plantmodels.data.labels.declarations import ClassPolicy
from plantmodels.data.labels.source_annotations import SourceAnnotations
from plantmodels.data.manifest import HoldOut, Manifest
from plantmodels.data.reject_examples import ingest_reject_examples
from plantmodels.data.scanning import ProgressCallback
from plantmodels.data.sources import Source
from tasks.common.console import stderr_console, write_csv
from tasks.datasets.hash_cache import SourceHashCache
from tasks.datasets.ingestion_state import IngestionState
from tasks.datasets.queued_images import enqueue_images, load_queued_images
from tasks.datasets.review.held_images import format_held_summary, list_released_images
from tasks.datasets.review.queue import ReviewQueue
from tasks.datasets.summaries import (
    log_hold_outs,
    log_labels_and_columns,
    log_new_classes,
    log_new_exclusions,
    log_replaced_crops,
    summarize_rejections,
)
from tasks.datasets.transactions import DatasetTransaction

logger = logging.getLogger(__name__)

MAX_DISPLAYED_REASONS = 8
PROGRESS_INTERVAL = 50  # images


@dataclass(frozen=True)
class Ingester:
    """Adds images to the dataset of `transaction`."""

    transaction: DatasetTransaction
    config: DataConfig
    require_trainable: bool = False  # store nothing unless the result can be trained on
    restorable_reasons: tuple[str, ...] = ()  # the removal reasons whose images return
    hold_outs: tuple[HoldOut, ...] = ()  # the rules to add to the dataset

    def add_source(self, source: Source, annotations: SourceAnnotations) -> Manifest:
        """Queue the held images of `source`, ingest the others, and return the new manifest.

        Also ingests the queued images whose class is now declared.
        """
        store = self.transaction.store
        queue = ReviewQueue(self.transaction.workspace)
        held_paths = list(annotations.held_files)
        if held_paths:
            result = enqueue_images(queue, source, annotations, held_paths, store.load_manifest())
            annotations.rejected_files |= result.read_errors
        hash_cache = SourceHashCache(self.transaction.workspace, source)
        source = replace(source, hashes={**source.hashes, **hash_cache.load_hashes()})
        try:
            ingestion = self.ingest_source(source, annotations)
        except PlantlabError as error:
            manifest = store.load_manifest()
            queue.publish(manifest)
            if isinstance(error, NoUsableFileError) and held_paths:
                message = f"{error} {format_held_summary(queue, manifest)}".strip()
                raise NoUsableFileError(message, error.rejected_files) from error
            raise
        hash_cache.save_hashes(ingestion.hashes_by_path)
        self.release_held_images()
        manifest = store.load_manifest()
        if held_paths:
            held_summary = format_held_summary(ReviewQueue(self.transaction.workspace), manifest)
            if held_summary:
                logger.warning("%s", held_summary)
        return manifest

    def release_held_images(self) -> None:
        """Ingest the review queue's images whose class is now declared."""
        workspace = self.transaction.workspace
        store = self.transaction.store
        queue = ReviewQueue(workspace)
        if not queue.entries:
            return
        policy = ClassPolicy(store.load_manifest(), self.config)
        excluded_hashes = IngestionState.load(workspace).get_held_hashes()
        # This ingester's options concern the command's own source.
        ingester = Ingester(self.transaction, self.config)
        for source, annotations in list_released_images(queue, policy, excluded_hashes):
            try:
                ingester.ingest_partial_source(source, annotations)
            except (NoUsableFileError, UnusableIdsError) as error:
                # They must not block every later addition.
                logger.warning(
                    "The photos held from %s stay in the review queue. %s", source.origin, error
                )
        queue.publish(store.load_manifest())

    def ingest_partial_source(
        self, source: Source, annotations: SourceAnnotations
    ) -> IngestionResult:
        """Ingest part of an origin, keeping the record of its other rejected files."""
        rejected_files = {
            file.path: file.reason
            for file in self.transaction.store.list_rejected_files()
            if file.origin == source.origin and file.path not in annotations.labels
        }
        return self.ingest_source(source, replace(annotations, rejected_files=rejected_files))

    def ingest_source(self, source: Source, annotations: SourceAnnotations) -> IngestionResult:
        """Commit the labeled images of `source` as the next dataset version."""
        source = ReviewQueue(self.transaction.workspace).exclude_discarded(source)
        with _open_progress_display(final_status="Grouping") as show_progress:
            result = ingest_images(
                source,
                annotations,
                self.transaction.pixel_cache,
                self.config.split,
                require_trainable=self.require_trainable,
                hold_outs=self.hold_outs,
                dropped_columns=self.config.drop_columns,
                queued_images=load_queued_images(self.transaction.workspace),
                restorable_reasons=self.restorable_reasons,
                temporary_directory=self.transaction.temporary_directory,
                on_progress=show_progress,
            )
        _log_image_counts(result.previous_manifest, result.manifest)
        log_new_classes(result.previous_manifest, result.manifest)
        log_labels_and_columns(result.previous_manifest, result.manifest, self.config.classes)
        self._log_leakage(result.previous_manifest, result.manifest)
        log_unmatched_ids(annotations.unmatched_ids)
        self._log_rejected_files(result.rejected_files)
        return result

    def add_reject_examples(self, source: Source) -> Manifest:
        """Commit the images of `source` as reject examples, and return the new manifest."""
        with _open_progress_display(final_status="Storing") as show_progress:
            result = ingest_reject_examples(
                source,
                self.transaction.pixel_cache,
                self.config.domain,
                restorable_reasons=self.restorable_reasons,
                temporary_directory=self.transaction.temporary_directory,
                on_progress=show_progress,
            )
        added_count = len(result.manifest.reject_hashes - result.previous_manifest.reject_hashes)
        logger.info("Added %d new reject examples.", added_count)
        if added_count:
            logger.info("They take effect in the next `plantlab train` or `retrain --force`.")
        self._log_rejected_files(result.rejected_files)
        ReviewQueue(self.transaction.workspace).publish(result.manifest)
        return result.manifest

    def _log_leakage(self, previous: Manifest, current: Manifest) -> None:
        previous_splits = {record.sha256: record.supplied_splits for record in previous.records}
        has_new_supplied_splits = any(
            record.supplied_splits != previous_splits.get(record.sha256, ())
            for record in current.records
        )
        if has_new_supplied_splits:
            for leakage in measure_supplied_split_leakage(current.records):
                logger.warning("In the split that came with the photos, %s.", leakage)
        log_hold_outs(previous, current)
        log_new_exclusions(previous, current)
        risks = assess_leak_risks(previous, current, self.transaction.pixel_cache)
        for warning in risks.format_warnings():
            logger.warning("%s", warning)

    def _log_rejected_files(self, rejected_files: dict[str, str]) -> None:
        """Write all of `rejected_files` to a CSV file, and log the most common reasons."""
        if not rejected_files:
            return
        csv_path = self.transaction.workspace.get_state_directory("logs") / "set-aside.csv"
        with csv_path.open("w", encoding="utf-8", newline="") as file:
            write_csv(file, ["path", "reason"], rejected_files.items())
        logger.warning("Set aside %d (all are listed in %s):", len(rejected_files), csv_path)
        for files, reason in summarize_rejections(rejected_files, MAX_DISPLAYED_REASONS):
            logger.warning("  %s: %s", files, reason)


@contextmanager
def _open_progress_display(final_status: str) -> Iterator[ProgressCallback]:
    """Yield a callback that shows how many images are read, and `final_status` once all are."""
    with stderr_console.status("Reading the photos") as status:

        def show_progress(read_count: int, total_count: int) -> None:
            if read_count == total_count:
                status.update(final_status)
            elif read_count % PROGRESS_INTERVAL == 0:
                status.update(f"Reading photo {read_count} of {total_count}")

        yield show_progress


def log_unmatched_ids(file_references: Sequence[str]) -> None:
    """Warn of the rows of an id file whose `file_references` match no image."""
    if file_references:
        logger.warning(
            "%d rows with ids name no photo here, such as '%s'.",
            len(file_references),
            file_references[0],
        )


def _log_image_counts(previous: Manifest, current: Manifest) -> None:
    previous_labels = {record.sha256: record.labels for record in previous.records}
    new_records = [record for record in current.records if record.sha256 not in previous_labels]
    photo_hashes = [record.photo_sha256 for record in new_records if record.photo_sha256]
    counts = []
    if len(new_records) > len(photo_hashes) or not photo_hashes:
        counts.append(f"{len(new_records) - len(photo_hashes)} new photos")
    if photo_hashes:
        counts.append(f"{len(photo_hashes)} new crops of {len(set(photo_hashes))} photos")
    relabeled_count = sum(
        previous_labels.get(record.sha256, record.labels) != record.labels
        for record in current.records
    )
    relabeled = f", and relabelled {relabeled_count} that had moved" if relabeled_count else ""
    logger.info("Added %s%s.", " and ".join(counts), relabeled)
    log_replaced_crops(previous, current)
