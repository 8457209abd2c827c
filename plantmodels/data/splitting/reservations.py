"""Reservations, and the resolution of groups that span splits.

An image that the user supplied as `val` or `test` is reserved: it is never trained on.
"""

from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import replace

from plantmodels.common.iterables import group_by
from plantmodels.data.deduplication.result import GroupingResult
from plantmodels.data.manifest import EXCLUDED, ID_LENGTH, SPLITS, ImageRecord


def get_reservation(supplied_splits: Collection[str]) -> str:
    """Return the strictest reservation in `supplied_splits`: `test`, `val` or an empty string."""
    return next((split for split in ("test", "val") if split in supplied_splits), "")


def find_reservations(
    records: Iterable[ImageRecord], previous_records: Iterable[ImageRecord]
) -> dict[str, str]:
    """Return `val` or `test`, by SHA-256, for each record that must stay out of training.

    A training record counts only if `previous_records` has it without the reservation. Otherwise
    that was overruled when the record was split, as by `data.split.supplied: ignore`.
    """
    previously_unreserved_hashes = {
        record.sha256 for record in previous_records if not get_reservation(record.supplied_splits)
    }
    reservations = {}
    for record in records:
        reservation = get_reservation(record.supplied_splits)
        is_overruled = record.split == "train" and record.sha256 not in previously_unreserved_hashes
        if reservation and not is_overruled:
            reservations[record.sha256] = reservation
    return reservations


def partition_by_reservation(
    group: list[ImageRecord], reservations: Mapping[str, str]
) -> tuple[list[ImageRecord], list[ImageRecord]]:
    """Give a new `group` its id, and return its retained and its excluded records.

    The records with the group's strictest reservation are retained.
    """
    group_id = group[0].sha256[:ID_LENGTH]
    strictest = get_reservation({reservations.get(record.sha256, "") for record in group})
    retained_records = []
    excluded_records = []
    for record in group:
        if reservations.get(record.sha256, "") == strictest:
            retained_records.append(replace(record, group=group_id))
        else:
            excluded_records.append(replace(record, group=group_id, split=EXCLUDED))
    return retained_records, excluded_records


def find_exposed_images(grouping: GroupingResult) -> set[str]:
    """Return the SHA-256 of each image where a burst joins training to a reserved image.

    Models may have seen the burst, so its reserved images cannot be scored; the user holds it out,
    so its other images cannot be trained on.
    """

    def get_burst_id(record: ImageRecord) -> int | str:
        return grouping.burst_ids.get(record.sha256, record.sha256)

    trained_bursts = set()
    reserved_bursts = set()
    for group in grouping.groups:
        is_trained = any(record.split == "train" for record in group)
        for record in group:
            if record.split == "train":
                trained_bursts.add(get_burst_id(record))
            # A burst alone is too weak evidence to exclude what earlier versions have scored.
            is_pending = not record.split or (is_trained and record.split != EXCLUDED)
            if is_pending and record.sha256 in grouping.reservations:
                reserved_bursts.add(get_burst_id(record))
    exposed_bursts = trained_bursts & reserved_bursts
    return {
        record.sha256
        for group in grouping.groups
        for record in group
        if record.split in ("", "train") and get_burst_id(record) in exposed_bursts
    }


def resolve_split_conflict(
    group: list[ImageRecord], reservations: Mapping[str, str], exposed_images: Container[str]
) -> list[ImageRecord]:
    """Return `group`, some of whose records have a split, with one split and otherwise `EXCLUDED`.

    The first of `SPLITS` that the group has takes precedence, since models have seen most of it.
    """
    assigned_records = [record for record in group if record.split]
    splits = {record.split for record in assigned_records}
    # A group that is excluded as a whole was once in training.
    for previous_group in group_by(assigned_records, lambda record: record.group).values():
        if all(record.split == EXCLUDED for record in previous_group):
            splits.add("train")
    group_split = next(split for split in SPLITS if split in splits)
    is_reserved = group_split != "train" and all(
        record.sha256 in reservations for record in group if record.split == group_split
    )

    def is_retained(record: ImageRecord) -> bool:
        if record.sha256 in exposed_images:
            return False
        if record.split:
            return record.split == group_split
        match reservations.get(record.sha256):
            case "test":
                return group_split == "test"
            case "val":
                return group_split != "train"
        return splits == {group_split} and not is_reserved

    group_id = min(record.group for record in group if record.group)
    return [
        replace(record, group=group_id, split=group_split if is_retained(record) else EXCLUDED)
        for record in group
    ]
