"""Overlays: alternative, possibly leaky splits, for comparing with published figures."""

import hashlib
import re
from collections import defaultdict
from dataclasses import replace
from itertools import accumulate
from urllib.parse import quote, unquote

from plantmodels.common.errors import PlantlabError, format_suggestion
from plantmodels.common.iterables import group_by
from plantmodels.data.column_lookup import resolve_column_name
from plantmodels.data.labels.names import get_canonical_name
from plantmodels.data.manifest import EXCLUDED, ImageRecord, Manifest
from plantmodels.data.splitting.reservations import get_reservation

# The tenths for train and val. EA-HFA's paper uses the first, and PLTransformer's the second.
RANDOM_OVERLAYS = {"random-7-1-2": (7, 1), "random-7-2-1": (7, 2)}
SUPPLIED_OVERLAY = "supplied"
SUPPLIED_VAL_DIVISOR = 8  # one training group in this many validates, if the user gave no `val`
FOLD_PATTERN = re.compile(
    r"(?P<unit>grouped|random)-fold-(?P<fold>[1-9]\d*)-of-(?P<count>[1-9]\d*)"
)
FOLD_VAL_FRACTION = 0.1
DOMAIN_OVERLAY_PREFIX = "only-"
LEAVE_OUT_PATTERN = re.compile(r"without-(?P<column>[^=]+)=(?P<value>.+)")


def format_fold_name(fold: int, fold_count: int, by_group: bool) -> str:
    """Return the overlay name of cross-validation fold number `fold`, counted from 1."""
    unit = "grouped" if by_group else "random"
    return f"{unit}-fold-{fold}-of-{fold_count}"


def format_leave_out_name(column: str, value: str) -> str:
    """Return the name of the overlay that tests on `value` of the user's `column`."""
    return f"without-{quote(column, safe='')}={quote(value, safe='')}"


def validate_overlay_name(name: str) -> None:
    """Raise `PlantlabError` unless `name` is an overlay."""
    fold_match = FOLD_PATTERN.fullmatch(name)
    fixed_names = [*RANDOM_OVERLAYS, SUPPLIED_OVERLAY]
    if fold_match:
        if int(fold_match["fold"]) > int(fold_match["count"]):
            raise PlantlabError(
                f"There is no overlay '{name}'; choose a fold from 1 to {fold_match['count']}."
            )
    elif not (
        name in fixed_names
        or name.startswith(DOMAIN_OVERLAY_PREFIX)
        or LEAVE_OUT_PATTERN.fullmatch(name)
    ):
        patterns = [f"{DOMAIN_OVERLAY_PREFIX}DOMAIN", format_leave_out_name("COLUMN", "VALUE")]
        remedy = format_suggestion(name, [*fixed_names, *patterns])
        raise PlantlabError(f"There is no overlay '{name}'; {remedy}")


def apply_overlay(manifest: Manifest, name: str) -> Manifest:
    """Return `manifest` with the splits of the overlay `name`, and the id `<version>+<name>`."""
    validate_overlay_name(name)
    fold_match = FOLD_PATTERN.fullmatch(name)
    if name in RANDOM_OVERLAYS:
        records = _split_randomly(manifest.records, *RANDOM_OVERLAYS[name])
    elif fold_match:
        records = _split_by_fold(
            manifest.records,
            fold=int(fold_match["fold"]),
            fold_count=int(fold_match["count"]),
            by_group=fold_match["unit"] == "grouped",
        )
    elif leave_out_match := LEAVE_OUT_PATTERN.fullmatch(name):
        records = _split_by_column_value(manifest.records, *map(unquote, leave_out_match.groups()))
    elif name.startswith(DOMAIN_OVERLAY_PREFIX):
        records = _filter_by_domain(manifest.records, name.removeprefix(DOMAIN_OVERLAY_PREFIX))
    else:
        records = _split_as_supplied(manifest.records)
    overlaid_manifest = Manifest.from_records([*records, *manifest.reject_examples])
    return replace(overlaid_manifest, overlay_id=f"{manifest.id}+{name}")


def _compute_shuffle_key(identifier: str) -> bytes:
    """Return a sort key that shuffles identically on every machine."""
    return hashlib.sha256(identifier.encode()).digest()


def _split_by_fold(
    records: list[ImageRecord], fold: int, fold_count: int, by_group: bool
) -> list[ImageRecord]:
    """Return one fold of a stratified cross-validation, whose units are groups or images.

    Each class's units are shuffled into a cyclic order. The fold's interval of it is the test
    split, and the interval after it is the validation split.
    """
    units_by_id = group_by(records, lambda record: record.group if by_group else record.sha256)
    units = [units_by_id[unit_id] for unit_id in sorted(units_by_id, key=_compute_shuffle_key)]
    assigned_records = []
    for class_units in group_by(units, lambda unit: unit[0].label).values():
        end_offsets = list(accumulate(map(len, class_units)))
        for unit, end_offset in zip(class_units, end_offsets, strict=True):
            midpoint = (end_offset - len(unit) / 2) / end_offsets[-1] * fold_count  # in folds
            if int(midpoint) == fold - 1:
                split = "test"
            elif (midpoint - fold) % fold_count < FOLD_VAL_FRACTION * fold_count:
                split = "val"
            else:
                split = "train"
            assigned_records += [replace(record, split=split) for record in unit]
    return assigned_records


def _filter_by_domain(records: list[ImageRecord], domain: str) -> list[ImageRecord]:
    """Exclude the images of other domains than `domain` from every split but `test`."""

    def is_in_domain(record: ImageRecord) -> bool:
        return record.domain.casefold() == domain.casefold()

    if not any(map(is_in_domain, records)):
        raise PlantlabError(
            f"The dataset has no photos of the domain '{domain}'; "
            f"add some with `plantlab data add SOURCE --domain {domain}`."
        )
    return [
        record
        if record.split == "test" or is_in_domain(record)
        else replace(record, split=EXCLUDED)
        for record in records
    ]


def _split_by_column_value(
    records: list[ImageRecord], column: str, value: str
) -> list[ImageRecord]:
    """Test on every image whose `column` is `value`. The others keep `train` and `val`.

    An image that shares a group with a test image is excluded, whatever its own value.
    """
    column = resolve_column_name(column, records)
    values = {record.get_column(column) for record in records} - {""}
    if value not in values:
        value = get_canonical_name(value, values)
    if value not in values:
        raise PlantlabError(f"No photo has {column}={value}; {format_suggestion(value, values)}")
    test_groups = {record.group for record in records if record.get_column(column) == value}

    def select_split(record: ImageRecord) -> str:
        if record.get_column(column) == value:
            return "test"
        is_usable = record.split in ("train", "val") and record.group not in test_groups
        return record.split if is_usable else EXCLUDED

    return [replace(record, split=select_split(record)) for record in records]


def _split_randomly(
    records: list[ImageRecord], train_tenths: int, val_tenths: int
) -> list[ImageRecord]:
    """Return a split by image that is stratified by class and ignores groups."""
    shuffled_records = sorted(records, key=lambda record: _compute_shuffle_key(record.sha256))
    test_tenths = 10 - train_tenths - val_tenths
    splits_by_decile = ["train"] * train_tenths + ["val"] * val_tenths + ["test"] * test_tenths
    return [
        replace(record, split=splits_by_decile[10 * index // len(class_records)])
        for class_records in group_by(shuffled_records, lambda record: record.label).values()
        for index, record in enumerate(class_records)
    ]


def _split_as_supplied(records: list[ImageRecord]) -> list[ImageRecord]:
    """Return the user's split, less the images that share a group with a stricter part of it.

    If the user gave only one held-out part, it is the test split.
    """
    supplied_splits = {split for record in records for split in record.supplied_splits}
    if "train" not in supplied_splits or len(supplied_splits) < 2:
        raise PlantlabError(
            f"data.overlay is '{SUPPLIED_OVERLAY}', but these photos came with no split of their "
            "own; set data.overlay to none."
        )
    splits_by_group: dict[str, set[str]] = defaultdict(set)
    for record in records:
        splits_by_group[record.group].update(record.supplied_splits)

    def select_split(record: ImageRecord) -> str:
        group_split = get_reservation(splits_by_group[record.group]) or "train"
        if group_split not in record.supplied_splits:
            return EXCLUDED
        if len(supplied_splits) == 3:
            return group_split
        if group_split != "train":
            return "test"
        return "val" if int(record.group, 16) % SUPPLIED_VAL_DIVISOR == 0 else "train"

    return [replace(record, split=select_split(record)) for record in records]
