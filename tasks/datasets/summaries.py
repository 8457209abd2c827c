"""Messages that describe a dataset version, or its difference from the previous one."""

import logging
import shlex
from collections import Counter
from collections.abc import Container, Mapping
from difflib import get_close_matches

from plantmodels.data.labels.multi_label import find_joined_classes, join_labels
from plantmodels.data.labels.names import MIN_MISSPELLING_SIMILARITY
from plantmodels.data.manifest import EXCLUDED, SPLITS, SUPERSEDED, Manifest
from plantmodels.data.splitting.hold_outs import get_rule_value, is_held_out

logger = logging.getLogger(__name__)


def format_version_summary(manifest: Manifest) -> str:
    """Return the id of `manifest`, with its image, class and split counts."""
    counts = manifest.count_by_split()
    split_counts = ", ".join(f"{counts[name]} {name}" for name in dict.fromkeys([*SPLITS, *counts]))
    reject_count = len(manifest.reject_examples)
    reject_summary = f", and {reject_count} reject examples" if reject_count else ""
    kinds = {"crops" if record.photo_sha256 else "photos" for record in manifest.records}
    noun = " and ".join(sorted(kinds, reverse=True)) or "photos"
    rules = ", ".join(map(str, manifest.hold_outs))
    hold_out_summary = f" Held out in test: {rules}." if rules else ""
    return (
        f"Dataset version {manifest.id}: {len(manifest.records)} {noun} of "
        f"{len(manifest.classes)} classes ({split_counts}){reject_summary}.{hold_out_summary}"
    )


def log_new_classes(previous: Manifest, current: Manifest) -> None:
    """Log the classes of `current` that `previous` lacks."""
    new_classes = sorted(set(current.classes) - set(previous.classes))
    if new_classes:
        title = "New classes" if previous.records else "Classes"
        logger.info("%s: %s.", title, ", ".join(new_classes))


def log_labels_and_columns(
    previous: Manifest, current: Manifest, declared_classes: Container[str]
) -> None:
    """Log the new images with several labels, the changed columns, and any joined class."""
    previous_records = {record.sha256: record for record in previous.records}
    multi_label_records = []
    updated_count = 0
    for record in current.records:
        previous_record = previous_records.get(record.sha256)
        if record.additional_labels and not (previous_record and previous_record.additional_labels):
            multi_label_records.append(record)
        updated_count += bool(previous_record and previous_record.columns != record.columns)
    if multi_label_records:
        example = multi_label_records[0]
        logger.info(
            "%d photos have several classes, such as %s: %s.",
            len(multi_label_records),
            example.path,
            " and ".join(example.labels),
        )
    new_names = sorted(set(current.column_names) - set(previous.column_names))
    if new_names:
        logger.info("New columns: %s.", ", ".join(new_names))
    if updated_count:
        logger.info("Updated the columns of %d stored photos.", updated_count)
    for name, parts in find_joined_classes(current.classes).items():
        if name not in declared_classes:
            logger.warning(
                "The class '%s' joins other classes. To give its photos each of them, run "
                "`plantlab data relabel --class %s --to %s`; to keep it, list it under "
                "data.classes.",
                name,
                shlex.quote(name),
                shlex.quote(join_labels(parts)),
            )


def log_replaced_crops(previous: Manifest, current: Manifest) -> None:
    """Log the crops that a corrected export superseded, or that another export may correct."""
    previous_hashes = {record.sha256 for record in previous.records}
    superseded_count = sum(
        record.removal_reason == SUPERSEDED and record.sha256 in previous_hashes
        for record in current.removed_records
    )
    if superseded_count:
        logger.info("Removed %d crops whose boxes were moved or deleted.", superseded_count)
    crops = [record for record in current.records if record.photo_sha256]
    new_origins = {
        record.photo_sha256: record.origin
        for record in crops
        if record.sha256 not in previous_hashes
    }
    other_origins = {
        record.origin
        for record in crops
        if new_origins.get(record.photo_sha256, record.origin) != record.origin
    }
    for origin in sorted(other_origins):
        logger.warning(
            "Some of these photos keep their crops from %s. If this export replaces that one, run "
            "`plantlab data remove --origin %s`, and add this one again with --restore.",
            origin,
            shlex.quote(origin),
        )


def log_hold_outs(previous: Manifest, current: Manifest) -> None:
    """Log what the hold-out rules of `current` did to the images, and what they cannot decide."""
    rules = current.hold_outs
    if not rules:
        return
    previous_splits = {record.sha256: record.split for record in previous.records}
    held_out_records = [record for record in current.records if is_held_out(record, rules)]
    former_splits = Counter(previous_splits.get(record.sha256) for record in held_out_records)
    added_count = len(held_out_records) - former_splits["test"]
    if added_count:
        logger.info("The hold-out put %d photos in test.", added_count)
    if former_splits["train"]:
        logger.warning(
            "%d of them were in train. A model of an earlier version has seen them, so train a "
            "new one with `plantlab train` or `plantlab sweep`.",
            former_splits["train"],
        )
    has_new_rule = rules != previous.hold_outs
    other_records = [
        record
        for record in current.records
        if (has_new_rule or record.sha256 not in previous_splits) and not is_held_out(record, rules)
    ]
    for column in sorted({rule.column for rule in rules}):
        missing_count = sum(not get_rule_value(record, column) for record in other_records)
        if missing_count:
            logger.warning(
                "%d photos have no %s, so they are not held out; give it in a sheet, in a folder "
                "named %s=VALUE, or with --column.",
                missing_count,
                column,
                column,
            )
    for rule in rules:
        values = {get_rule_value(record, rule.column).casefold() for record in other_records}
        for value in get_close_matches(rule.value, values, cutoff=MIN_MISSPELLING_SIMILARITY):
            if not any(map(str.isdigit, value)):  # 2025 is no misspelling of 2026
                logger.warning(
                    "Photos with the %s '%s' are not held out. If that means '%s', correct it "
                    "and add them again.",
                    rule.column,
                    value,
                    rule.value,
                )
    other_test_count = sum(record.split == "test" for record in other_records)
    if has_new_rule and other_test_count:
        logger.info("Test also keeps %d photos that the hold-out does not match.", other_test_count)
    trained_classes = {label for record in current.get_split("train") for label in record.labels}
    untrained_classes = {label for record in held_out_records for label in record.labels}
    untrained_classes -= trained_classes
    if added_count and untrained_classes:
        logger.warning(
            "No photo is left to train on for: %s.", ", ".join(sorted(untrained_classes))
        )


def log_new_exclusions(previous: Manifest, current: Manifest) -> None:
    """Log how many images `current` excludes that `previous` did not."""
    previous_hashes = {record.sha256 for record in previous.all_records if record.split == EXCLUDED}
    current_hashes = {record.sha256 for record in current.get_split(EXCLUDED)}
    excluded_count = len(current_hashes - previous_hashes)
    if excluded_count:
        logger.warning(
            "Excluded %d photos from training and scoring: they match photos marked val or "
            "test, or photos of another split. `plantlab data list` shows them.",
            excluded_count,
        )


def summarize_rejections(reasons: Mapping[str, str], max_count: int) -> list[tuple[str, str]]:
    """Return the `max_count` most common of `reasons`, which is keyed by path.

    Each is a pair of its files, as in `a.jpg and 3 more`, and the reason.
    """
    first_paths = {reason: path for path, reason in reversed(list(reasons.items()))}
    summaries = []
    for reason, file_count in Counter(reasons.values()).most_common(max_count):
        files = first_paths[reason]
        if file_count > 1:
            files += f" and {file_count - 1} more"
        summaries.append((files, reason))
    return summaries
