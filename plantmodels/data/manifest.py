"""A dataset version, as one record per image."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from plantmodels.common.errors import PlantlabError

SPLITS = ("train", "val", "gate", "test")
HELD_OUT_SPLITS = SPLITS[1:]
EXCLUDED = "excluded"  # the split of an image that is linked to two; never trained on or scored
REJECT_SPLIT = "reject"  # the split of a reject example, which has no label and no group

# Values of `ImageRecord.removal_reason`.
REMOVED = "removed"  # by `data remove`
ROLLED_BACK = "rolled back"  # added after the version that was then restored
CONFLICTING = "conflicting"  # two clones gave it different labels
UNREADABLE = "unreadable"  # only an earlier release's decoder accepted it
CROPPED = "cropped"  # a photo that is stored for its crops, and links them to related photos
SUPERSEDED = "superseded"  # a crop whose box a corrected export has moved or deleted

ID_LENGTH = 12  # hexadecimal digits in the id of a version, a group or a duplicate cluster


class HoldOut(NamedTuple):
    """A rule that keeps every image whose `column` has `value` in the `test` split."""

    column: str
    value: str  # case-folded

    def __str__(self) -> str:
        return f"{self.column}={self.value}"


@dataclass(frozen=True)
class ImageRecord:
    """The metadata of one stored image file."""

    sha256: str
    origin: str  # the directory, archive or URL that was added
    path: str  # relative to `origin`
    label: str
    domain: str
    capture_time: float | None = None  # in seconds, by the camera's clock
    shard: str = ""
    group: str = ""
    split: str = ""
    source_label: str = ""  # the class name as `origin` spells it
    is_corrected: bool = False  # by `data relabel`, which holds until `source_label` changes
    former_labels: tuple[str, ...] = ()  # the names of its class before that was renamed
    duplicate_paths: tuple[str, ...] = ()  # other paths in `origin` with identical bytes
    leaf_ids: tuple[str, ...] = ()  # from the user's annotation files
    supplied_splits: tuple[str, ...] = ()  # the splits that the user had it in
    duplicate_cluster_id: str = ""  # shared by copies of one shot; empty before deduplication
    removal_reason: str = ""  # empty while the image is in the version
    additional_labels: tuple[str, ...] = ()  # its classes besides `label`, sorted
    columns: tuple[tuple[str, str], ...] = ()  # the user's (name, value) pairs, sorted; none empty
    # The (former, current) names of those of `additional_labels` whose class was renamed
    additional_renames: tuple[tuple[str, str], ...] = ()
    # A crop has the SHA-256 of its photo, its pixels there as (left, top, right, bottom), and a
    # hash of that photo and the annotated region, by which it is recognized without decoding.
    photo_sha256: str = ""
    box: tuple[int, ...] = ()
    region_key: str = ""

    @property
    def labels(self) -> tuple[str, ...]:
        """All of the image's classes, beginning with `label`."""
        return (self.label, *self.additional_labels)

    def get_column(self, name: str) -> str:
        """Return the value of the user's column `name`, or an empty string."""
        return dict(self.columns).get(name, "")

    def with_labels(self, labels: Sequence[str]) -> "ImageRecord":
        """Return a copy that has the classes `labels`, of which the first is predominant."""
        additional_labels = tuple(sorted(set(labels) - {labels[0]}))
        return replace(self, label=labels[0], additional_labels=additional_labels)

    def get_format_5_values(self) -> dict[str, Any]:
        """Return the values that format 5 added. Empty ones are omitted, to keep tables' hashes."""
        values = {
            "additional_labels": self.additional_labels,
            "columns": self.columns,
            "additional_renames": self.additional_renames,
            "photo": self.photo_sha256,
            "box": self.box,
            "region": self.region_key,
        }
        return {key: value for key, value in values.items() if value}

    def to_dict(self) -> dict[str, Any]:
        """Return the values by stored column name. The key order is part of a table's hash."""
        return {
            "sha256": self.sha256,
            "origin": self.origin,
            "path": self.path,
            "label": self.label,
            "domain": self.domain,
            "taken": self.capture_time,
            "shard": self.shard,
            "group": self.group,
            "split": self.split,
            "listed_as": self.source_label,
            "corrected": self.is_corrected,
            "formerly": self.former_labels,
            "twins": self.duplicate_paths,
            "leaves": self.leaf_ids,
            "supplied": self.supplied_splits,
            "shot": self.duplicate_cluster_id,
            "absent": self.removal_reason,
            **self.get_format_5_values(),
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "ImageRecord":
        """Parse one row of a manifest table in any format. Format 1 lacks the later columns."""
        return cls(
            sha256=values["sha256"],
            origin=values["origin"],
            path=values["path"],
            label=values["label"],
            domain=values["domain"],
            capture_time=values.get("taken"),
            shard=values["shard"],
            group=values["group"],
            split=values["split"],
            source_label=values.get("listed_as", values["label"]),
            is_corrected=values.get("corrected", False),
            former_labels=tuple(values.get("formerly", ())),
            duplicate_paths=tuple(values.get("twins", ())),
            leaf_ids=tuple(values.get("leaves", ())),
            supplied_splits=tuple(values.get("supplied", ())),
            duplicate_cluster_id=values.get("shot", ""),
            removal_reason=values.get("absent", ""),
            additional_labels=tuple(values.get("additional_labels") or ()),
            columns=tuple(map(tuple, values.get("columns") or ())),
            additional_renames=tuple(map(tuple, values.get("additional_renames") or ())),
            photo_sha256=values.get("photo") or "",
            box=tuple(values.get("box") or ()),
            region_key=values.get("region") or "",
        )


@dataclass(frozen=True)
class Manifest:
    """The images of one dataset version."""

    records: list[ImageRecord]
    # Models may have seen these, so they keep their splits, which later duplicates inherit.
    removed_records: list[ImageRecord] = field(default_factory=list)
    overlay_id: str = ""  # `<version>+<overlay>`, if the splits are an overlay's
    # The records in `REJECT_SPLIT`, removed ones included. They are not part of `all_records`.
    reject_records: list[ImageRecord] = field(default_factory=list)
    hold_outs: tuple[HoldOut, ...] = ()  # sorted; every later version has them too

    @classmethod
    def from_records(
        cls, records: Iterable[ImageRecord], hold_outs: Iterable[HoldOut] = ()
    ) -> "Manifest":
        """Sort `records` by SHA-256, and separate the removed ones and the reject examples."""
        sorted_records = sorted(records, key=lambda record: record.sha256)
        labeled_records = [record for record in sorted_records if record.split != REJECT_SPLIT]
        return cls(
            records=[record for record in labeled_records if not record.removal_reason],
            removed_records=[record for record in labeled_records if record.removal_reason],
            reject_records=[record for record in sorted_records if record.split == REJECT_SPLIT],
            hold_outs=tuple(sorted(set(hold_outs))),
        )

    @cached_property
    def id(self) -> str:
        """The version id: a hash of the fields that affect training and calibration."""
        if self.overlay_id:
            return self.overlay_id
        content = sorted(
            (
                record.sha256,
                record.label,
                record.domain,
                record.group,
                record.split,
                *record.supplied_splits,
                *_list_optional_id_fields(record),
            )
            for record in (*self.records, *self.reject_examples)
        )
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:ID_LENGTH]

    @cached_property
    def classes(self) -> list[str]:
        """The class names, sorted."""
        return sorted({label for record in self.records for label in record.labels})

    @cached_property
    def column_names(self) -> list[str]:
        """The names of the user's columns, sorted."""
        return sorted({name for record in self.records for name, _ in record.columns})

    @cached_property
    def reject_examples(self) -> list[ImageRecord]:
        """The version's examples of out-of-distribution images. A label takes precedence."""
        labeled_hashes = {record.sha256 for record in self.records}
        return [
            record
            for record in self.reject_records
            if not record.removal_reason and record.sha256 not in labeled_hashes
        ]

    @cached_property
    def reject_hashes(self) -> set[str]:
        """The SHA-256 of each of `reject_examples`."""
        return {record.sha256 for record in self.reject_examples}

    @cached_property
    def known_hashes(self) -> set[str]:
        """The images that need no review: those of `all_records` and `reject_examples`."""
        return {record.sha256 for record in self.all_records} | self.reject_hashes

    @property
    def overlay_name(self) -> str:
        """The name of the applied overlay, or an empty string."""
        return self.overlay_id.partition("+")[2]

    @property
    def all_records(self) -> list[ImageRecord]:
        """`records`, followed by `removed_records`."""
        return [*self.records, *self.removed_records]

    @cached_property
    def domains(self) -> set[str]:
        """The domain names, including those of removed images."""
        return {record.domain for record in self.all_records}

    @cached_property
    def class_renames(self) -> dict[str, str]:
        """The current name of each renamed class, by a former name that is no longer in use."""
        renames = {
            (former_label, record.label)
            for record in self.records
            for former_label in record.former_labels
        }
        renames.update(rename for record in self.records for rename in record.additional_renames)
        # If a former name has several successors, the alphabetically first one is kept.
        return {
            former_label: label
            for former_label, label in sorted(renames, reverse=True)
            if former_label not in self.classes
        }

    def find_changed_hashes(self, previous: "Manifest") -> set[str]:
        """Return the images added, removed, or given another class or domain since `previous`."""

        def collect_keys(manifest: Manifest) -> set[tuple[str, tuple[str, ...], str]]:
            return {(record.sha256, record.labels, record.domain) for record in manifest.records}

        return {sha256 for sha256, _, _ in collect_keys(self) ^ collect_keys(previous)}

    def get_split(self, split: str) -> list[ImageRecord]:
        """Return the records in `split`."""
        return [record for record in self.records if record.split == split]

    def count_by_split(self) -> Counter[str]:
        """Return the number of images in each split."""
        return Counter(record.split for record in self.records)

    def validate_trainable(self) -> None:
        """Raise `PlantlabError` unless there are two classes and no split is empty.

        An overlay needs no `gate` split, since its models are never promoted.
        """
        if not self.records:
            raise PlantlabError("The dataset has no photos; add some with `plantlab data add`.")
        validate_class_count(self.classes)
        counts = self.count_by_split()
        for split in SPLITS:
            is_optional = bool(self.overlay_id) and split == "gate"
            if not counts[split] and not is_optional:
                raise PlantlabError(
                    f"{len(self.records)} photos are too few to fill the {split} split; "
                    "add more, to at least 10 different leaves a class."
                )


def _list_optional_id_fields(record: ImageRecord) -> list[Any]:
    """Return nothing for a record without them, so that earlier versions keep their ids."""
    has_values = record.additional_labels or record.columns
    return [record.additional_labels, record.columns] if has_values else []


def validate_class_count(classes: list[str]) -> None:
    """Raise `PlantlabError` if there are fewer than two `classes`."""
    if len(classes) < 2:
        raise PlantlabError(
            f"The photos have only one class ({', '.join(classes)}) and a classifier needs two; "
            "give a folder with a sub-folder for each class."
        )
