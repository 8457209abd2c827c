"""Select the columns of an annotation table that identify a leaf or a plant."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import compress
from statistics import median

from plantmodels.common.errors import PlantlabError
from plantmodels.data.labels.columns import (
    MISSING_VALUES,
    Column,
    format_column_names,
    is_majority,
    select_named_columns,
)
from plantmodels.data.labels.headers import ID_HIERARCHY, get_role, get_subject
from plantmodels.data.labels.leaf_ids import is_oversized_group
from plantmodels.data.labels.names import normalize_name
from plantmodels.data.manifest import SPLITS

MISSING_IDS = {*MISSING_VALUES, "none", "unknown"}
# These headers are used for treatments, batches and serial numbers too.
GENERIC_SUBJECTS = {"group", "plot", "sample"}
MIN_GENERIC_ID_COUNT = 8
MAX_IMAGES_PER_LEAF = 8


def select_id_columns(
    table_name: str, columns: list[Column], requested: str | None
) -> list[Column]:
    """Return the `requested` id columns, or infer those of a group file, from coarse to fine."""
    if requested:
        selected = select_named_columns(table_name, columns, requested)
        if not any(column.values for column in selected):
            raise PlantlabError(
                f"In {table_name}, the column '{requested}' is empty; fill in the ids."
            )
        return selected
    columns = [column for column in columns if column.values]
    id_header_columns = _sort_id_columns(columns)
    if id_header_columns:
        code_columns = [column for column in id_header_columns if not _has_name_values(column)]
        return _compose_id_columns(id_header_columns, code_columns or id_header_columns)
    candidates = [column for column in columns if column.is_unassigned]
    if len(candidates) > 1:
        candidates = [column for column in candidates if not column.is_row_index]
    if len(candidates) != 1 or any(get_role(column.header) for column in columns):
        options = f"one of {format_column_names(candidates)}" if candidates else "it"
        raise PlantlabError(
            f"In {table_name}, it is not clear which column holds the ids; name {options} with "
            "--group-column, or rename it to 'leaf' or 'plant'."
        )
    return candidates


def infer_id_columns(
    columns: list[Column], labels: Sequence[str], is_matched: Sequence[bool], dataset_size: int
) -> tuple[list[Column], dict[Column, str]]:
    """Return the id columns of a file of labels, and the reason for each one that is not used.

    `labels` and `is_matched`, which tells whether the source has the image, have one item per row.
    """
    id_header_columns = _sort_id_columns([column for column in columns if column.values])
    reasons = {column: _get_categorical_reason(column, labels) for column in id_header_columns}
    identifying_columns = [column for column in id_header_columns if not reasons[column]]
    selected = _compose_id_columns(id_header_columns, identifying_columns)
    if selected and not _is_declared_id(selected[-1]):
        rows = compress(zip(read_ids(selected), labels, strict=True), is_matched)
        labeled_rows = [(leaf_id, label) for leaf_id, label in rows if label]
        reason = _get_unsplittable_reason(labeled_rows, dataset_size)
        if reason:
            reasons |= dict.fromkeys(selected, reason)
            selected = []
    ignored_columns = {
        column: reason for column, reason in reasons.items() if reason and column not in selected
    }
    return selected, ignored_columns


def format_ignored_id_note(column: Column, reason: str) -> str:
    """Return the line that tells the user why `infer_id_columns` did not select `column`."""
    return (
        f"'{column.name}' is not used as an id: {reason}. To use it, pass --group-column, "
        f"or rename it to '{get_subject(column.header)} id'."
    )


def read_ids(columns: Sequence[Column]) -> list[str]:
    """Return each row's id, such as `2/1` for leaf 1 of plant 2; empty if it has none.

    A blank cell beside a finer id repeats the cell above, as when a plant is written only once.
    """
    ids = []
    previous_parts = [""] * len(columns)
    for row in zip(*(map(_normalize_id, column.cells) for column in columns), strict=True):
        parts = list(row)
        for level in range(len(parts) - 1):
            if not parts[level] and any(parts[level + 1 :]):
                parts[level] = previous_parts[level]
        if any(parts):
            previous_parts = parts
        ids.append("/".join(parts).rstrip("/"))
    return ids


def _normalize_id(cell: str) -> str:
    value = cell.casefold().removesuffix(".0")
    return "" if value in MISSING_IDS else value


def _sort_id_columns(columns: list[Column]) -> list[Column]:
    id_header_columns = [column for column in columns if column.role == "group"]
    return sorted(
        id_header_columns, key=lambda column: ID_HIERARCHY.index(get_subject(column.header))
    )


def _compose_id_columns(
    id_header_columns: list[Column], identifying_columns: list[Column]
) -> list[Column]:
    """Return the columns that together identify the finest unit in `identifying_columns`."""
    # A serial number for each image would separate the images of one leaf.
    serial_columns = [
        column
        for column in identifying_columns
        if column.distinct_count == len(column.cells) and get_subject(column.header) != "leaf"
    ]
    if any(not column.is_unique for column in identifying_columns):
        identifying_columns = [
            column for column in identifying_columns if column not in serial_columns
        ]
    if not identifying_columns:
        return []
    finest_index = id_header_columns.index(identifying_columns[-1])
    # A crop or a plot qualifies the ids within it. A treatment group may change between images.
    return [
        column
        for column in id_header_columns[: finest_index + 1]
        if column in identifying_columns
        or (column not in serial_columns and get_subject(column.header) not in ("group", "sample"))
    ]


def _has_id_suffix(column: Column) -> bool:
    return normalize_name(column.header).endswith("id")


def _is_declared_id(column: Column) -> bool:
    return get_subject(column.header) == "leaf" or _has_id_suffix(column)


def _has_name_values(column: Column) -> bool:
    """Return whether the values are words such as `Tomato` or `control`, and not codes."""
    return not _has_id_suffix(column) and is_majority(map(_is_word, column.distinct_values))


def _is_word(value: str) -> bool:
    if not value.isascii():
        return value.isalpha()
    return len(value) > 2 and not any(map(str.isdigit, value))


def _get_categorical_reason(column: Column, labels: Sequence[str]) -> str:
    """Return why the column holds categories and not ids; empty if it holds ids."""
    if _has_id_suffix(column):
        return ""
    counts = Counter(column.values)
    has_large_groups = median(counts.values()) > MAX_IMAGES_PER_LEAF
    has_few_values = len(counts) < MIN_GENERIC_ID_COUNT
    pairs = {(label, cell) for label, cell in zip(labels, column.cells, strict=True) if label}
    follows_labels = len(pairs) == len({label for label, _ in pairs})
    if _has_name_values(column) and (has_large_groups or has_few_values or follows_labels):
        return f"its values, such as '{column.values[0]}', name a crop or a category"
    is_generic = get_subject(column.header) in GENERIC_SUBJECTS
    if is_generic and has_large_groups and (has_few_values or follows_labels):
        return f"its {len(counts)} values, such as '{column.values[0]}', look like treatments"
    return ""


def _get_unsplittable_reason(rows: list[tuple[str, str]], dataset_size: int) -> str:
    """Return why images with these (id, label) pairs could not be split; empty if they could."""
    labels_by_id = defaultdict(list)
    for leaf_id, label in rows:
        labels_by_id[leaf_id].append(label)
    labels_without_id = labels_by_id.pop("", [])
    if not labels_without_id and len(rows) > dataset_size:
        # These ids alone must fill the splits.
        has_large_groups = len(rows) > MAX_IMAGES_PER_LEAF * len(labels_by_id)
        has_one_id_per_class = len(set(rows)) == len({label for _, label in rows})
        if has_large_groups and (len(labels_by_id) < len(SPLITS) or has_one_id_per_class):
            return f"its {len(labels_by_id)} values are too few to hold out images of each class"
    for leaf_id, labels in labels_by_id.items():
        if is_oversized_group(labels, max(dataset_size, len(rows))):
            return f"'{leaf_id}' is on {len(labels)} images, too many for one group"
    return ""
