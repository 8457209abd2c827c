"""Creation and update of the record of each image that an ingestion has scanned."""

from collections.abc import Collection, Container, Mapping
from dataclasses import replace
from typing import NamedTuple

from plantmodels.data.labels.multi_label import is_same_label, join_labels
from plantmodels.data.labels.source_annotations import SourceAnnotations
from plantmodels.data.manifest import CONFLICTING, CROPPED, SUPERSEDED, HoldOut, ImageRecord
from plantmodels.data.scanning import ScanResult
from plantmodels.data.user_columns import ColumnUpdater, get_value_key


class QueuedImage(NamedTuple):
    """What the source of an image in the review queue specified, besides the queue's own fields."""

    columns: dict[str, str]
    photo_sha256: str = ""  # if the image is a crop


def describe_removal(record: ImageRecord) -> str:
    """Return the stored rejection reason for a file whose `record` has a `removal_reason`."""
    return f"{record.removal_reason} from the dataset; `plantlab data add --restore` brings it back"


def describe_label_conflict(record: ImageRecord, labels: str) -> str:
    """Return the stored rejection reason for an image that two clones labeled as `labels`."""
    return (
        f"two clones labelled it {labels}; choose with "
        f"`plantlab data relabel {record.sha256[:12]} --to CLASS`"
    )


class RecordBuilder:
    """Combines one source's annotations and scanned files with the stored records."""

    def __init__(
        self,
        origin: str,
        annotations: SourceAnnotations,
        scan: ScanResult,
        shards_by_hash: Mapping[str, str],
        column_updater: ColumnUpdater,
        queued_images: Mapping[str, QueuedImage],
        hold_outs: Collection[HoldOut],
    ) -> None:
        self.hold_outs = hold_outs
        self.column_updater = column_updater
        self.queued_images = queued_images
        self.origin = origin
        self.annotations = annotations
        self.scan = scan
        self.shards_by_hash = shards_by_hash
        supplied_splits = {annotations.supplied_splits.get(path, "") for path in annotations.labels}
        self.has_several_splits = len(supplied_splits) > 1

    def find_rejection_reason(
        self,
        stored_record: ImageRecord | None,
        paths: list[str],
        restorable_reasons: Container[str],
    ) -> str:
        """Return why the identical files at `paths` cannot be added, or an empty string."""
        labels = {join_labels(sorted(self.annotations.get_labels(path))) for path in paths}
        outcome = ""
        if stored_record and stored_record.removal_reason:
            removal_reason = stored_record.removal_reason
            if removal_reason == CONFLICTING:
                return describe_label_conflict(stored_record, "differently")
            is_automatic = removal_reason in (CROPPED, SUPERSEDED)
            if not is_automatic and removal_reason not in restorable_reasons:
                return describe_removal(stored_record)
        elif stored_record:
            outcome = f"; the dataset keeps it as {join_labels(stored_record.labels)}"
            is_other_origin = stored_record.origin != self.origin
            if is_other_origin and self._has_new_source_label(stored_record, paths[0]):
                labels.add(join_labels(sorted(stored_record.labels)))
        if len(labels) == 1:
            return ""
        return f"the same photo is labelled {' and '.join(sorted(labels))}{outcome}"

    def build_record(self, sha256: str, stored_record: ImageRecord | None) -> ImageRecord:
        """Return the record of the scanned image `sha256`, updating `stored_record` if given."""
        paths = sorted(self.scan.paths_by_hash[sha256])
        record = stored_record or self._create_record(sha256, paths[0])
        # A first source that is only named `test` has no supplied split, and must not gain one
        # when it is added again.
        is_added_again = (
            stored_record is not None
            and stored_record.origin == self.origin
            and stored_record.path in paths
        )
        if self.has_several_splits or not is_added_again:
            record = self._add_supplied_splits(record, paths)
        record = self._update_columns(self._update_label(record, paths[0]), paths)
        crop = self.scan.crops.get(paths[0])
        if crop and record.removal_reason:  # the export that restores a crop can later correct it
            record = replace(record, origin=self.origin)
        if record.origin == self.origin:
            record = replace(record, path=paths[0], duplicate_paths=tuple(paths[1:]))
        if crop and (record.origin == self.origin or not record.photo_sha256):
            record = replace(
                record, photo_sha256=crop.photo_sha256, box=crop.box, region_key=crop.region_key
            )

        leaf_ids = set(record.leaf_ids)
        for path in paths:
            leaf_ids.update(self.annotations.leaf_ids.get(path, ()))
        return replace(record, leaf_ids=tuple(sorted(leaf_ids)), removal_reason="")

    def _create_record(self, sha256: str, path: str) -> ImageRecord:
        queued_image = self.queued_images.get(sha256, QueuedImage({}))
        return ImageRecord(
            sha256=sha256,
            origin=self.origin,
            path=path,
            label=self.annotations.labels[path],
            domain=self.annotations.domains[path],
            capture_time=self.scan.capture_times[sha256],
            shard=self.shards_by_hash[sha256],
            columns=self.column_updater.update_columns((), queued_image.columns),
            photo_sha256=queued_image.photo_sha256,
        )

    def _update_columns(self, record: ImageRecord, paths: list[str]) -> ImageRecord:
        """Apply the columns at `paths`. Only the image's own origin deletes one, by a blank.

        Where identical files differ in a column, a value that is held out takes precedence.
        """
        updates: dict[str, str] = {}
        for path in paths:
            for name, value in self.annotations.columns.get(path, {}).items():
                is_first = not updates.get(name) and (value or record.origin == self.origin)
                if is_first or (name, get_value_key(value)) in self.hold_outs:
                    updates[name] = value
        if not (updates or record.columns):
            return record
        return replace(record, columns=self.column_updater.update_columns(record.columns, updates))

    def _add_supplied_splits(self, record: ImageRecord, paths: list[str]) -> ImageRecord:
        splits = {self.annotations.supplied_splits.get(path, "") for path in paths} - {""}
        return replace(record, supplied_splits=tuple(sorted(splits.union(record.supplied_splits))))

    def _update_label(self, record: ImageRecord, path: str) -> ImageRecord:
        """Apply the label at `path`. A correction holds until the source changes its label."""
        labels = self.annotations.get_labels(path)
        is_outdated = self._has_new_source_label(record, path) or (
            labels != record.labels and not record.is_corrected
        )
        can_relabel = record.origin == self.origin or bool(record.removal_reason)
        if not (is_outdated and can_relabel):
            return record
        return replace(
            record.with_labels(labels),
            source_label=self.annotations.source_labels[path],
            origin=self.origin,
            is_corrected=False,
            former_labels=(),
            additional_renames=(),
        )

    def _has_new_source_label(self, record: ImageRecord, path: str) -> bool:
        source_label = self.annotations.source_labels[path]
        return not is_same_label(source_label, record.source_label)
