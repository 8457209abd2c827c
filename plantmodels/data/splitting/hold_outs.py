"""Hold-out rules, such as `farm=hill`: every image that matches one is in `test`.

Unlike a supplied split, a rule also moves the stored images that it matches. Other images that
show the same leaves are excluded.
"""

import hashlib
from collections.abc import Collection, Iterable, Sequence, Set
from dataclasses import replace

from plantmodels.common.errors import PlantlabError, format_suggestion
from plantmodels.data.deduplication.result import GroupingResult
from plantmodels.data.manifest import EXCLUDED, ID_LENGTH, HoldOut, ImageRecord, Manifest
from plantmodels.data.user_columns import get_value_key, normalize_column_name

DOMAIN_COLUMN = "domain"  # a rule may select by the domain as by a column


def create_hold_out(column: str, value: str) -> HoldOut:
    """Return the rule for `column=value`, which is the same for every spelling."""
    name = column.strip().lower()
    return HoldOut(
        name if name == DOMAIN_COLUMN else normalize_column_name(name), get_value_key(value)
    )


def get_rule_value(record: ImageRecord, column: str) -> str:
    """Return the value of `record` that a rule on `column` tests."""
    return record.domain if column == DOMAIN_COLUMN else record.get_column(column)


def is_held_out(record: ImageRecord, rules: Iterable[HoldOut]) -> bool:
    """Return whether `record` matches any of `rules`."""
    return any(get_value_key(get_rule_value(record, column)) == value for column, value in rules)


def are_separated(first: ImageRecord, second: ImageRecord, rules: Collection[HoldOut]) -> bool:
    """Return whether a rule holds out one image, and the other has a different value there.

    Two farms share no leaf, however close the file numbers of two such images are.
    """
    return is_held_out(first, rules) != is_held_out(second, rules) and any(
        is_held_out(first, [rule]) != is_held_out(second, [rule])
        and all(get_rule_value(record, rule.column) for record in (first, second))
        for rule in rules
    )


def list_held_out_groups(manifest: Manifest) -> set[str]:
    """Return the ids of the groups that the rules of `manifest` keep in `test`."""
    return {
        record.group for record in manifest.all_records if is_held_out(record, manifest.hold_outs)
    }


def validate_new_hold_outs(manifest: Manifest, rules: Iterable[HoldOut]) -> None:
    """Raise unless each of `rules` matches an image of `manifest`, and two classes can be learned.

    A rule is permanent, so a misspelled one must not be stored.
    """
    rules = list(rules)
    for rule in rules:
        if any(is_held_out(record, [rule]) for record in manifest.records):
            continue
        values = {get_rule_value(record, rule.column) for record in manifest.records} - {""}
        if values:
            cause = f"no photo has that {rule.column}; {format_suggestion(rule.value, values)}"
        else:
            suggestion = format_suggestion(rule.column, [*manifest.column_names, DOMAIN_COLUMN])
            cause = (
                f"no photo has the column '{rule.column}'; {suggestion} A sheet, --folder-columns "
                "or --column adds one."
            )
        raise PlantlabError(f"Nothing was changed by --hold-out {rule}: {cause}")
    classes = {label for record in manifest.get_split("train") for label in record.labels}
    if rules and len(classes) < 2:
        remainder = f"only the class '{classes.pop()}'" if classes else "no photo"
        raise PlantlabError(
            f"Nothing was changed: --hold-out {', '.join(map(str, rules))} would leave {remainder} "
            "to train on; add the other photos first."
        )


def detach_held_out_records(
    records: Sequence[ImageRecord], held_out_hashes: Set[str]
) -> list[ImageRecord]:
    """Return `records`, with the held-out ones outside `test` reset for regrouping."""
    return [
        replace(record, group="", split="", duplicate_cluster_id="")
        if record.sha256 in held_out_hashes and record.split != "test"
        else record
        for record in records
    ]


def separate_held_out_records(
    grouping: GroupingResult, held_out_hashes: Set[str]
) -> tuple[list[ImageRecord], GroupingResult]:
    """Assign the held images and those of their bursts, and return them with the other groups."""
    assigned_records = []
    group_ids_by_burst: dict[int, str] = {}
    for group in grouping.groups:
        held_out_records = [record for record in group if record.sha256 in held_out_hashes]
        if not held_out_records:
            continue
        group_id = _select_group_id(group, held_out_records)
        assigned_records += [
            replace(record, group=group_id, split="test") for record in held_out_records
        ]
        for record in group:
            if record.sha256 in held_out_hashes or (record.split, record.group) == (
                EXCLUDED,
                group_id,
            ):
                group_ids_by_burst.setdefault(grouping.burst_ids[record.sha256], group_id)

    other_groups = []
    for group in grouping.groups:
        other_records = []
        for record in group:
            if record.sha256 in held_out_hashes:
                continue
            held_group_id = group_ids_by_burst.get(grouping.burst_ids[record.sha256])
            if held_group_id is None:
                other_records.append(record)
                continue
            is_test = (record.split or grouping.reservations.get(record.sha256)) == "test"
            split = "test" if is_test else EXCLUDED
            assigned_records.append(replace(record, group=held_group_id, split=split))
        if other_records:
            other_groups.append(other_records)
    return assigned_records, replace(grouping, groups=other_groups)


def _select_group_id(group: list[ImageRecord], held_out_records: list[ImageRecord]) -> str:
    """Return an id for `held_out_records` that no image of `group` in another split keeps."""
    used_ids = {record.group for record in group if record.split not in ("test", EXCLUDED)}
    own_ids = {record.group for record in held_out_records} - used_ids - {""}
    # The hash of a moved image may be the id of the group that it left.
    derived_id = hashlib.sha256(held_out_records[0].sha256.encode()).hexdigest()[:ID_LENGTH]
    return min(own_ids, default=derived_id)
