"""Read each row's classes from the 0/1 columns of an annotation table."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from plantmodels.data.labels.columns import Column, format_column_names
from plantmodels.data.labels.headers import is_metadata_header, split_header
from plantmodels.data.labels.healthy_classes import is_healthy_name
from plantmodels.data.labels.multi_label import join_labels
from plantmodels.data.labels.names import normalize_name
from plantmodels.data.user_columns import normalize_column_value

HEALTHY_CLASS = "healthy"
PREDOMINANT_WORDS = {"predominant", "dominant", "primary", "main", "principal"}
# Words that mark a flag which describes the photo, the plant or the annotation, and is no class
ATTRIBUTE_WORDS = {
    *("blur", "blurry", "blurred", "focus", "flash", "shade", "shadow", "occluded", "cropped"),
    *("augmented", "duplicate", "indoor", "outdoor", "lab", "field", "greenhouse", "background"),
    *("sprayed", "treated", "irrigated", "fertilized", "inoculated", "organic", "control", "wet"),
    *("checked", "verified", "reviewed", "confirmed", "labeled", "labelled", "valid", "done"),
}


class FlagLabels(NamedTuple):
    """One label per row, and the lines that tell the user how they were derived."""

    labels: list[str]
    notes: list[str]


def read_flag_labels(
    flags: Sequence[Column], other_columns: Sequence[Column], is_requested: bool
) -> FlagLabels:
    """Return the headers of the `flags` that each row sets, the predominant one first.

    A row of zeros is `HEALTHY_CLASS`, unless a flag has that meaning. Flags that were inferred and
    not `is_requested` must also be multi-hot, since one-hot flags need not be diseases.
    """
    names_by_row = [
        [flag.header for flag in flags if flag.flag_values[row_index]]
        for row_index in range(len(flags[0].cells))
    ]
    is_multi_hot = any(len(names) > 1 for names in names_by_row)
    notes = []
    if is_multi_hot:
        notes += _move_predominant_first(names_by_row, other_columns)
    if (is_requested or is_multi_hot) and not any(is_healthy_name(flag.header) for flag in flags):
        notes += _label_healthy_rows(names_by_row, flags, other_columns)
    return FlagLabels(list(map(join_labels, names_by_row)), notes)


def _move_predominant_first(names_by_row: list[list[str]], columns: Sequence[Column]) -> list[str]:
    """Reorder each row in place, by a column such as `main_disease` that has names or codes."""
    candidates = [
        column for column in columns if PREDOMINANT_WORDS.intersection(split_header(column.header))
    ]
    for column in candidates:
        values = [normalize_name(normalize_column_value(cell)) for cell in column.cells]
        # The rows with one flag show which class each code stands for.
        names_by_code = defaultdict(set)
        for value, names in zip(values, names_by_row, strict=True):
            if value and len(names) == 1:
                names_by_code[value].add(names[0])
        is_used = False
        for value, names in zip(values, names_by_row, strict=True):
            for name in names:
                if normalize_name(name) == value or names_by_code[value] == {name}:
                    names.insert(0, names.pop(names.index(name)))
                    is_used = True
                    break
        if is_used:
            return [f"'{column.name}' gives the predominant class of a row with several flags."]
    return []


def _label_healthy_rows(
    names_by_row: list[list[str]], flags: Sequence[Column], other_columns: Sequence[Column]
) -> list[str]:
    """Label the rows of zeros in place. A row with a blank flag may be unfinished, and is not."""
    other_flags = [column for column in other_columns if column.values and column.is_flag]
    healthy_flags = [column for column in other_flags if is_healthy_name(column.header)]
    row_indices = [
        index
        for index, names in enumerate(names_by_row)
        if not names
        and all(flag.get_value(index) for flag in flags)
        and all(flag.flag_values[index] for flag in healthy_flags)
    ]
    class_flags = [
        column
        for column in other_flags
        if _may_be_disease(column) and any(column.flag_values[index] for index in row_indices)
    ]
    healthy_indices = [
        index for index in row_indices if not any(flag.flag_values[index] for flag in class_flags)
    ]
    for index in healthy_indices:
        names_by_row[index].append(HEALTHY_CLASS)
    notes = []
    if healthy_indices:
        notes.append(
            f"{len(healthy_indices)} rows set no flag, and are labelled '{HEALTHY_CLASS}'; "
            "data.aliases gives that class another name."
        )
    if class_flags:
        notes.append(
            f"{len(row_indices) - len(healthy_indices)} rows set only "
            f"{format_column_names(class_flags)}, and have no label. If that is a class, add it to "
            "--label-column; otherwise delete the column."
        )
    return notes


def _may_be_disease(flag: Column) -> bool:
    """Return whether the 0/1 column `flag` may be a class other than the healthy one."""
    if flag.role not in (None, "label") or is_metadata_header(flag.header):
        return False
    is_attribute = all(flag.flag_values) or ATTRIBUTE_WORDS.intersection(split_header(flag.header))
    return not (is_attribute or is_healthy_name(flag.header))
