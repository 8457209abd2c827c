"""Add images, or leaf ids for them, to a workspace's dataset."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

from plantmodels.common.errors import PlantlabError
from plantmodels.data import edits
from plantmodels.data.config import DataConfig
from plantmodels.data.ingestion import regroup_records
from plantmodels.data.labels.collection import collect_annotations
from plantmodels.data.labels.declarations import ClassPolicy, validate_multiple_classes
from plantmodels.data.labels.exports import expand_export
from plantmodels.data.labels.source_annotations import SourceAnnotations
from plantmodels.data.manifest import HoldOut, Manifest, validate_class_count
from plantmodels.data.sources import Source, is_image_path
from tasks.common.workspace import Workspace
from tasks.datasets.configured_source import is_configured_source, record_source_read
from tasks.datasets.ingester import Ingester, log_unmatched_ids
from tasks.datasets.locations import (
    AnnotationOptions,
    log_summary_once,
    open_annotation_files,
    open_box_source,
    open_source,
    resolve_location,
)
from tasks.datasets.summaries import log_hold_outs, log_new_exclusions
from tasks.datasets.transactions import load_existing_version, open_dataset_transaction

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AddRequest:
    """The arguments of `plantlab data add`, with absolute locations."""

    source: str  # empty if `data.source` is null
    labels: str | None = None  # the location of a label file
    groups: str | None = None  # the location of a leaf id file
    options: AnnotationOptions = field(default_factory=AnnotationOptions)
    restore: tuple[str, ...] = ()  # the removal reasons whose images return
    accepted_classes: tuple[str, ...] = ()
    columns: tuple[tuple[str, str], ...] = ()  # (name, value), for images that have no other value
    hold_outs: tuple[HoldOut, ...] = ()
    boxes: str | None = None  # the location of annotations that are not within `source`

    @classmethod
    def for_source(
        cls, workspace: Workspace, config: DataConfig, location: str | None = None
    ) -> "AddRequest":
        """Request the absolute `location`, by default `data.source`.

        `data.labels` and `data.groups` apply whenever the source is `data.source`.
        """
        if location and not is_configured_source(workspace, config, location):
            return cls(location)

        def resolve_setting(value: str | None) -> str | None:
            return value and resolve_location(value, workspace.root)

        return cls(
            source=resolve_setting(config.source) or "",
            labels=resolve_setting(config.labels),
            groups=resolve_setting(config.groups),
        )

    def expand_export(self, source: Source, manifest: Manifest, config: DataConfig) -> Source:
        """Return `source` with crops in place of its photos, if annotations give them boxes.

        With `labels`, the photos stay whole. Reads no image.
        """
        if self.labels or source.export:
            return source
        policy = ClassPolicy.for_command(manifest, config, self.accepted_classes)
        with open_box_source(self.boxes, source) if self.boxes else nullcontext() as boxes:
            options = self.options
            # `groups` overrides the export's ids, as it does those of `labels`.
            id_attribute = "none" if self.groups else options.group_column
            source = expand_export(
                source, policy, boxes, options.label_column, options.encoding, id_attribute
            )
        if source.export:
            log_summary_once(source.origin, *source.export.summary)
        return source

    def collect_annotations(
        self, source: Source, manifest: Manifest, config: DataConfig, require_trainable: bool
    ) -> SourceAnnotations:
        """Return the annotations of `source`, for a dataset whose latest version is `manifest`.

        Reads no image. With `require_trainable`, refuses a result of only one class. An export's
        annotations are those of the source that `expand_export` returns.
        """
        source = self.expand_export(source, manifest, config)
        label_file, id_file = open_annotation_files(self.labels, self.groups, self.options, source)
        annotations = collect_annotations(
            source, manifest, config, label_file, id_file, accepted_classes=self.accepted_classes
        )
        for path in (*annotations.labels, *annotations.held_files):
            annotations.add_default_columns(path, dict(self.columns))
        policy = ClassPolicy.for_command(manifest, config, self.accepted_classes)
        validate_multiple_classes(annotations, policy)
        classes = {
            label
            for path in filter(is_image_path, annotations.labels)
            for label in annotations.get_labels(path)
        }
        if require_trainable and classes:
            validate_class_count(sorted({*classes, *manifest.classes}))
        return annotations


def add_images(
    workspace: Workspace, request: AddRequest, config: DataConfig, require_trainable: bool = False
) -> Manifest:
    """Add the images of `request.source` as a new version, and return its manifest.

    With `require_trainable`, nothing is stored unless the result can be trained on.
    """
    if not request.source:
        raise PlantlabError("data.source is null; give a folder, an archive or an s3:// prefix.")
    # Without an annotation file, `--encoding` is that of a zip file's member names.
    name_encoding = None if request.labels or request.groups else request.options.encoding
    with (
        open_dataset_transaction(workspace) as transaction,
        open_source(request.source, transaction.temporary_directory, name_encoding) as source,
    ):
        manifest = transaction.store.load_manifest()
        source = request.expand_export(source, manifest, config)
        annotations = request.collect_annotations(source, manifest, config, require_trainable)
        ingester = Ingester(
            transaction, config, require_trainable, request.restore, request.hold_outs
        )
        manifest = ingester.add_source(source, annotations)
        # Before the push, whose retry may have no source left to read.
        if is_configured_source(workspace, config, request.source):
            record_source_read(workspace, AddRequest.for_source(workspace, config).source)
    return manifest


def add_reject_examples(workspace: Workspace, request: AddRequest, config: DataConfig) -> Manifest:
    """Add the images of `request.source` as reject examples, and return the new manifest."""
    with (
        open_dataset_transaction(workspace) as transaction,
        open_source(
            request.source, transaction.temporary_directory, request.options.encoding
        ) as source,
    ):
        ingester = Ingester(transaction, config, restorable_reasons=request.restore)
        return ingester.add_reject_examples(source)


def add_released_images(workspace: Workspace, config: DataConfig) -> Manifest:
    """Add the review queue's images whose class `config` declares, and return the manifest."""
    with open_dataset_transaction(workspace) as transaction:
        Ingester(transaction, config).release_held_images()
        return transaction.store.load_manifest()


def add_hold_outs(
    workspace: Workspace, hold_outs: Sequence[HoldOut], config: DataConfig
) -> Manifest:
    """Store the rules `hold_outs`, and move the dataset's images that match them to `test`."""
    with open_dataset_transaction(workspace) as transaction:
        previous = load_existing_version(transaction.store)
        cache = transaction.pixel_cache
        manifest = regroup_records(
            previous.all_records, previous, cache, config.split, None, hold_outs
        )
        transaction.store.commit_manifest(manifest, f"hold out {', '.join(map(str, hold_outs))}")
        log_hold_outs(previous, manifest)
        log_new_exclusions(previous, manifest)
    return manifest


def import_leaf_ids(
    workspace: Workspace,
    location: str,
    options: AnnotationOptions,
    config: DataConfig,
    hold_outs: Sequence[HoldOut] = (),
) -> Manifest:
    """Apply the leaf ids in the file at `location` to the dataset's images, and regroup them."""
    _, id_file = open_annotation_files(None, location, options)
    assert id_file
    with open_dataset_transaction(workspace) as transaction:
        previous = load_existing_version(transaction.store)
        records, unmatched_references = edits.add_leaf_ids(previous, id_file, config.drop_columns)
        manifest = regroup_records(
            records, previous, transaction.pixel_cache, config.split, None, hold_outs
        )
        transaction.store.commit_manifest(manifest, f"ids from {id_file.name}")
        identified_count = sum(bool(record.leaf_ids) for record in manifest.records)
        logger.info("%d photos have an id.", identified_count)
        log_unmatched_ids(unmatched_references)
        log_hold_outs(previous, manifest)
        log_new_exclusions(previous, manifest)
    return manifest
