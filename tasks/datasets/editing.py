"""Relabel, remove, restore and export the images of a workspace's dataset."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import TextIO

from plantmodels.common.errors import PlantlabError
from plantmodels.common.files import validate_empty_directory
from plantmodels.data import edits
from plantmodels.data.config import DataConfig, SplitConfig
from plantmodels.data.export import REJECT_DIRECTORY, export_images
from plantmodels.data.ingestion import regroup_records
from plantmodels.data.labels.annotation_files import AnnotationFile
from plantmodels.data.labels.declarations import ClassPolicy, resolve_declared_labels
from plantmodels.data.labels.multi_label import join_labels
from plantmodels.data.manifest import REJECT_SPLIT, ImageRecord, Manifest
from plantmodels.data.record_index import RecordIndex
from plantmodels.data.store import DatasetStore
from plantmodels.data.user_columns import CROP_HEADERS, RECORD_HEADERS
from tasks.common.console import write_csv
from tasks.common.workspace import Workspace
from tasks.datasets.summaries import log_hold_outs, log_new_classes, log_new_exclusions
from tasks.datasets.transactions import load_existing_version, open_dataset_transaction

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RecordSelector:
    """Selects the records that satisfy every given criterion."""

    image_references: Sequence[str] = ()  # files, paths or hash prefixes
    class_name: str | None = None
    origin: str | None = None
    batch: str | None = None  # the version that added them
    only_reject_examples: bool = False

    @property
    def is_whole_class(self) -> bool:
        return not (self.image_references or self.origin or self.batch)

    def select_records(self, store: DatasetStore, manifest: Manifest) -> list[ImageRecord]:
        """Return the selected records of `manifest`. Raises `PlantlabError` if there are none."""
        candidates = manifest.reject_examples
        if not self.only_reject_examples:
            candidates = [*edits.get_labelable_records(manifest), *candidates]
        elif not candidates:
            raise PlantlabError(
                f"Version {manifest.id} has no reject examples; omit --reject to select labelled "
                "photos."
            )
        index = RecordIndex(candidates)
        records = index.select_records(self.image_references, self.class_name, self.origin)
        if not self.batch:
            return records
        version_id = store.resolve_version(self.batch)
        batch_hashes = store.list_added_hashes().get(version_id, set())
        batch_hashes |= store.list_added_hashes(reject_examples=True).get(version_id, set())
        records = [record for record in records if record.sha256 in batch_hashes]
        if not records:
            raise PlantlabError(
                f"No such photo came with version {self.batch} (--batch); see "
                "`plantlab data versions`."
            )
        return records


def relabel_images(
    workspace: Workspace,
    selection: RecordSelector | AnnotationFile,
    config: DataConfig,
    label: str = "",
    domain: str = "",
) -> Manifest:
    """Give the selected images `label`, `domain` or both, or else an annotation file's labels."""
    with open_dataset_transaction(workspace) as transaction:
        previous = load_existing_version(transaction.store)
        if isinstance(selection, AnnotationFile):
            manifest = apply_label_file(previous, selection, config)
        else:
            manifest = previous
            records = selection.select_records(transaction.store, previous)
            records = [record for record in records if record.split != REJECT_SPLIT]
            if not records:
                raise PlantlabError(
                    "Nothing was relabelled: the selection has only reject examples. Take them "
                    "out with `plantlab data remove --reject`, then add them with their class."
                )
            if domain:
                manifest = edits.move_to_domain(manifest, records, domain)
            if label:
                class_name = selection.class_name
                manifest = edits.relabel_images(
                    manifest,
                    {record.sha256: label for record in records},
                    config.aliases,
                    is_class_rename=selection.is_whole_class,
                    declared_classes=config.classes,
                    replaced_classes=(
                        RecordIndex(records).match_labels(class_name) if class_name else ()
                    ),
                )
        changed_count = len(set(manifest.records) - set(previous.records))
        if manifest.hold_outs:  # an image may have gained a value that is held out
            cache = transaction.pixel_cache
            manifest = regroup_records(manifest.all_records, previous, cache, config.split)
        transaction.store.commit_manifest(manifest, f"relabel {changed_count} photos")
    logger.info("Relabelled %d photos.", changed_count)
    log_new_classes(previous, manifest)
    log_hold_outs(previous, manifest)
    log_new_exclusions(previous, manifest)
    return manifest


def remove_images(workspace: Workspace, selector: RecordSelector) -> Manifest:
    """Commit a version without the selected images. Earlier versions keep them."""
    with open_dataset_transaction(workspace) as transaction:
        previous = load_existing_version(transaction.store)
        records = selector.select_records(transaction.store, previous)
        manifest = edits.remove_images(previous, records)
        removed_count = len(previous.records) - len(manifest.records)
        removed_count += len(previous.reject_hashes - manifest.reject_hashes)
        transaction.store.commit_manifest(manifest, f"remove {removed_count} photos")
    logger.info("Removed %d photos.", removed_count)
    return manifest


def checkout_version(workspace: Workspace, requested: Manifest) -> Manifest:
    """Commit the images and labels of the earlier version `requested` as the latest version."""
    with open_dataset_transaction(workspace) as transaction:
        previous = transaction.store.load_manifest()
        manifest = edits.restore_version(previous, requested)
        if manifest.hold_outs:  # no image is new, so the split fractions have no effect
            cache = transaction.pixel_cache
            records = manifest.all_records
            manifest = regroup_records(records, manifest, cache, SplitConfig())
        transaction.store.commit_manifest(manifest, f"checkout {requested.id}")
    if manifest.id != requested.id:
        logger.info(
            "These are the photos and labels of %s, with today's groups and exclusions.",
            requested.id,
        )
    return manifest


def export_version(store: DatasetStore, manifest: Manifest, output_directory: Path) -> None:
    """Write the images of `manifest`, a directory for each class, with `manifest.csv`."""
    validate_empty_directory(output_directory)
    output_directory.mkdir(parents=True, exist_ok=True)
    exported = sorted(export_images(store, manifest, output_directory), key=itemgetter(0))
    with (output_directory / "manifest.csv").open("w", encoding="utf-8", newline="") as file:
        write_records_csv(file, exported)
    logger.info(
        "Wrote version %s (%d photos and manifest.csv) to %s.",
        manifest.id,
        len(exported),
        output_directory,
    )
    if manifest.reject_examples:
        logger.info("Its reject examples are in %s.", output_directory / REJECT_DIRECTORY)


def write_records_csv(file: TextIO, records: Iterable[tuple[str, ImageRecord]]) -> None:
    """Write `records` as CSV. Each is a pair of the path to show and the record."""
    records = list(records)
    column_names = sorted({name for _, record in records for name, _ in record.columns})
    has_crops = any(record.photo_sha256 for _, record in records)
    rows = (
        [
            path,
            join_labels(record.labels),
            record.split,
            record.group,
            record.domain,
            record.origin,
            record.sha256,
            record.duplicate_cluster_id,
            *([record.photo_sha256, " ".join(map(str, record.box))] if has_crops else []),
            *map(record.get_column, column_names),
        ]
        for path, record in records
    )
    write_csv(file, [*RECORD_HEADERS, *(CROP_HEADERS if has_crops else ()), *column_names], rows)


def apply_label_file(
    manifest: Manifest, label_file: AnnotationFile, config: DataConfig
) -> Manifest:
    """Return `manifest` with the labels and the columns of `label_file`."""
    index = RecordIndex(edits.get_labelable_records(manifest))
    labels, columns = index.read_labels_and_columns(label_file)
    classes = resolve_declared_labels(labels, ClassPolicy(manifest, config), label_file.name)
    manifest = edits.relabel_images(
        manifest,
        {sha256: join_labels(names) for sha256, names in classes.items()},
        aliases={},
        declared_classes={name for names in classes.values() for name in names},
    )
    return edits.update_columns(manifest, columns, config.drop_columns)
