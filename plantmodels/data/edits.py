"""Corrections to a dataset version. Each returns a new manifest, and none changes a split."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from plantmodels.common.errors import PlantlabError
from plantmodels.data.labels.annotation_files import AnnotationFile
from plantmodels.data.labels.annotations import apply_group_file
from plantmodels.data.labels.classes import resolve_class_names
from plantmodels.data.labels.multi_label import split_label_list
from plantmodels.data.labels.names import get_canonical_name
from plantmodels.data.labels.source_annotations import SourceAnnotations
from plantmodels.data.manifest import (
    CONFLICTING,
    REJECT_SPLIT,
    REMOVED,
    ROLLED_BACK,
    ImageRecord,
    Manifest,
)
from plantmodels.data.record_index import RecordIndex
from plantmodels.data.user_columns import ColumnUpdater


def get_labelable_records(manifest: Manifest) -> list[ImageRecord]:
    """Return the version's records, and those that wait for a label conflict to be resolved."""
    return [record for record in manifest.all_records if record.removal_reason in ("", CONFLICTING)]


def relabel_images(
    manifest: Manifest,
    labels_by_hash: Mapping[str, str],
    aliases: Mapping[str, str],
    is_class_rename: bool = False,
    declared_classes: Iterable[str] = (),
    replaced_classes: Collection[str] = (),
) -> Manifest:
    """Apply `labels_by_hash`, after resolving each label to one class or, as `a;b`, to several.

    A label replaces those of the image's classes that are in `replaced_classes`, or by default all.
    With `is_class_rename`, `labels_by_hash` covers a whole class, and later images with its former
    name also get the new one.
    """

    def list_replaced_labels(record: ImageRecord) -> list[str]:
        if record.sha256 not in labels_by_hash:
            return []
        if replaced_classes:
            return [label for label in record.labels if label in replaced_classes]
        return [record.label] if is_class_rename else list(record.labels)

    # Only unchanged images fix a class's spelling, so that a class can be respelled, or a former
    # name used again.
    unchanged_classes = {
        label
        for record in manifest.records
        for label in record.labels
        if label not in list_replaced_labels(record)
        or label
        in (labels_by_hash[record.sha256], *split_label_list(labels_by_hash[record.sha256]))
    }
    resolution = resolve_class_names(
        Counter(labels_by_hash.values()),
        Manifest([ImageRecord("", "", "", label, "") for label in unchanged_classes]),
        aliases,
        declared_classes,
    )
    if resolution.hold_reasons:
        reason = next(iter(resolution.hold_reasons.values()))
        raise PlantlabError(f"Nothing was relabelled; the new label is {reason}.")

    updated_records = []
    for record in get_labelable_records(manifest):
        if record.sha256 not in labels_by_hash:
            continue
        new_labels = resolution.get_classes(labels_by_hash[record.sha256])
        updated_record = record
        for label in list_replaced_labels(record):
            if is_class_rename and len(new_labels) == 1:
                updated_record = rename_label(updated_record, label, new_labels[0])
        if not (is_class_rename and len(new_labels) == 1):
            updated_record = _replace_labels(record, list_replaced_labels(record), new_labels)
        if updated_record.labels != record.labels or record.removal_reason:
            updated_records.append(replace(updated_record, is_corrected=True, removal_reason=""))
    return _replace_records(manifest, updated_records)


def rename_label(record: ImageRecord, former_label: str, label: str) -> ImageRecord:
    """Return `record` with its class `former_label` renamed to `label`, and that name recorded."""
    renamed_record = _replace_labels(record, [former_label], [label])
    former_labels = record.former_labels
    renames = {
        (former, label if current == former_label else current)
        for former, current in record.additional_renames
    }
    if former_label == record.label:
        former_labels += (former_label,)
    else:
        renames.add((former_label, label))
    return replace(
        renamed_record,
        is_corrected=True,
        former_labels=former_labels,
        additional_renames=tuple(sorted(renames)),
    )


def _replace_labels(
    record: ImageRecord, replaced_labels: Collection[str], new_labels: Sequence[str]
) -> ImageRecord:
    labels = [
        label
        for old_label in record.labels
        for label in (new_labels if old_label in replaced_labels else [old_label])
    ]
    return replace(record.with_labels(labels), former_labels=(), additional_renames=())


def update_columns(
    manifest: Manifest,
    columns_by_hash: Mapping[str, Mapping[str, str]],
    dropped_columns: Iterable[str] = (),
) -> Manifest:
    """Set the columns `columns_by_hash`, in which an empty value deletes its column.

    The columns of a photo also apply to its crops.
    """
    updater = ColumnUpdater(manifest.all_records, dropped_columns)
    updated_records = []
    for record in manifest.all_records:
        updates = columns_by_hash.get(record.sha256) or columns_by_hash.get(record.photo_sha256)
        if updates:
            columns = updater.update_columns(record.columns, updates)
            updated_records.append(replace(record, columns=columns))
    return _replace_records(manifest, updated_records)


def move_to_domain(manifest: Manifest, records: list[ImageRecord], domain: str) -> Manifest:
    """Set the domain of `records`, in the spelling that `manifest` already has for it."""
    canonical_domain = get_canonical_name(domain, manifest.domains)
    current_records = _get_current_records(manifest, records)
    return _replace_records(
        manifest, (replace(record, domain=canonical_domain) for record in current_records)
    )


def remove_images(manifest: Manifest, records: list[ImageRecord]) -> Manifest:
    """Mark `records` as removed. Their files stay in the shards."""
    current_records = _get_current_records(manifest, records)
    return _replace_records(
        manifest, (replace(record, removal_reason=REMOVED) for record in current_records)
    )


def restore_version(manifest: Manifest, target: Manifest) -> Manifest:
    """Return `manifest` with the images, labels, columns and domains of its ancestor `target`.

    Reject examples are restored too. Images that have since been excluded as leaks stay excluded.
    """
    current_records = {record.sha256: record for record in manifest.all_records}
    updated_records = {
        record.sha256: replace(record, removal_reason=ROLLED_BACK) for record in manifest.records
    }
    for target_record in target.all_records:
        current_record = current_records[target_record.sha256]
        # `source_label` stays current, so that adding the unchanged source again changes no label.
        is_same_label = target_record.labels == current_record.labels
        if current_record.is_corrected:
            is_same_source_label = target_record.source_label == current_record.source_label
            overrides_source = is_same_label or not is_same_source_label
        else:
            overrides_source = not is_same_label
        updated_records[target_record.sha256] = replace(
            current_record,
            label=target_record.label,
            additional_labels=target_record.additional_labels,
            additional_renames=target_record.additional_renames,
            columns=target_record.columns,
            is_corrected=target_record.is_corrected or overrides_source,
            former_labels=target_record.former_labels,
            domain=target_record.domain,
            removal_reason=target_record.removal_reason,
        )
    # A later update of an image replaces an earlier one.
    reject_records = [
        replace(record, removal_reason=record.removal_reason or ROLLED_BACK)
        for record in manifest.reject_records
    ]
    return _replace_records(
        manifest, [*updated_records.values(), *reject_records, *target.reject_records]
    )


def add_leaf_ids(
    manifest: Manifest, annotation_file: AnnotationFile, dropped_columns: Iterable[str] = ()
) -> tuple[list[ImageRecord], list[str]]:
    """Return all records with the ids and columns in `annotation_file`, and its unmatched names."""
    record_index = RecordIndex(manifest.all_records)
    annotations = SourceAnnotations()
    apply_group_file(annotations, annotation_file, record_index.path_index)
    columns_by_hash = {
        record_index.find_record(path, [path]).sha256: columns
        for path, columns in annotations.columns.items()
    }
    manifest = update_columns(manifest, columns_by_hash, dropped_columns)
    records = {record.sha256: record for record in manifest.all_records}
    for path, leaf_ids in annotations.leaf_ids.items():
        sha256 = record_index.find_record(path, [path]).sha256
        merged_ids = tuple(sorted({*records[sha256].leaf_ids, *leaf_ids}))
        records[sha256] = replace(records[sha256], leaf_ids=merged_ids)
    return list(records.values()), annotations.unmatched_ids


def _get_current_records(manifest: Manifest, records: list[ImageRecord]) -> list[ImageRecord]:
    """Return `manifest`'s records of the images in `records`, which may predate another edit."""
    keys = set(map(_get_record_key, records))
    stored_records = (*manifest.all_records, *manifest.reject_records)
    return [record for record in stored_records if _get_record_key(record) in keys]


def _get_record_key(record: ImageRecord) -> tuple[str, bool]:
    """Return a key that is unique in a manifest. A removed image may also be a reject example."""
    return record.sha256, record.split == REJECT_SPLIT


def _replace_records(manifest: Manifest, updated_records: Iterable[ImageRecord]) -> Manifest:
    updates = {_get_record_key(record): record for record in updated_records}
    return Manifest.from_records(
        (
            updates.get(_get_record_key(record), record)
            for record in (*manifest.all_records, *manifest.reject_records)
        ),
        manifest.hold_outs,
    )
