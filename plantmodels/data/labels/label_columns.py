"""Select and read the column, or the 0/1 columns, of an annotation table that give the classes."""

import ast
import json

from plantmodels.common.errors import PlantlabError
from plantmodels.data.labels.columns import (
    FLAG_VALUES,
    INTEGER_PATTERN,
    Column,
    format_column_names,
    is_majority,
    select_named_columns,
)
from plantmodels.data.labels.headers import (
    LABEL_STUDIO_HEADERS,
    PRIMARY_LABEL_HEADERS,
    get_role,
    get_subject,
    is_file_header,
    is_key_header,
    is_revised_label_header,
)
from plantmodels.data.labels.multi_label import join_labels

MIN_ROWS_FOR_UNIQUENESS = 8  # with fewer, every row may have a different class
MIN_ONE_HOT_FRACTION = 0.9


def select_label_columns(
    table_name: str, columns: list[Column], requested: str | None
) -> list[Column]:
    """Return one column of class names, or several 0/1 columns whose headers are the classes.

    `columns` excludes the file column. `requested` is the value of `--label-column`, if any.
    """
    if not requested:
        return _infer_label_columns(table_name, columns)
    selected = select_named_columns(table_name, columns, requested)
    for column in selected:
        if len(selected) > 1 and not column.is_flag:
            raise PlantlabError(
                f"In {table_name}, '{column.name}' is not a column of 0 and 1; give "
                "--label-column one column of classes, or several columns of 0 and 1."
            )
    _validate_not_empty(table_name, selected)
    return selected


def read_labels(table_name: str, column: Column, line_numbers: list[int]) -> list[str]:
    """Return each row's label. The items of a list give one label that names them all."""
    labels = []
    for row_index, line_number in enumerate(line_numbers):
        try:
            labels.append(_parse_label_cell(column.get_value(row_index)))
        except ValueError as error:
            raise PlantlabError(
                f"Line {line_number} of {table_name} has regions or other nested data under "
                f"'{column.name}' ({str(error)[:60]}); give class names, or pass a file of boxes "
                "to --boxes."
            ) from error
    return _merge_integer_labels(labels)


def _merge_integer_labels(labels: list[str]) -> list[str]:
    """Return `labels` with `1` for `1.0` where both occur, as after concatenating two exports."""
    integers = set(filter(INTEGER_PATTERN.fullmatch, set(labels)))
    spellings = {f"{integer}.0": integer for integer in integers}
    return [spellings.get(label, label) for label in labels]


def _parse_label_cell(cell: str) -> str:
    """Return the class in `rust`, `['rust']` or `{"choices": ["rust"]}`.

    Raises:
        ValueError: if the cell holds any other structure, such as boxes.
    """
    if not cell.startswith(("[", "{")):
        return cell
    try:
        value = ast.literal_eval(cell) if cell.startswith("['") else json.loads(cell)
    except (ValueError, SyntaxError, RecursionError):
        return cell  # a name such as "[old] rust"
    items = value.get("choices") if isinstance(value, dict) else value
    if not isinstance(items, list) or not all(isinstance(item, str | int) for item in items):
        raise ValueError(cell)
    return join_labels(sorted(map(str, items)))


def _infer_label_columns(table_name: str, columns: list[Column]) -> list[Column]:
    """Select by header, or else the 0/1 columns, or else the only column that has no role."""
    label_header_columns = _find_label_header_columns(columns)
    columns = [column for column in columns if column.values and not column.has_image_suffixes]
    flags = [column for column in columns if column.header and column.is_flag]
    if not _is_one_hot(flags):
        flags = [column for column in flags if column.role in (None, "label")]
    if label_header_columns:
        selected = _select_label_header_column(table_name, label_header_columns)
        _reject_competing_flags(table_name, selected, flags)
        _reject_revised_labels(table_name, selected, columns)
        return [selected]

    candidates = [
        column for column in columns if column.is_unassigned and not _is_key_column(column)
    ]
    if len(flags) > 1:
        alternatives = [
            column for column in candidates if column not in flags and column.distinct_count > 1
        ]
        _reject_alternative_columns(table_name, flags, alternatives)
        _validate_single_property(table_name, flags)
        return flags
    if not candidates:
        raise PlantlabError(
            f"{table_name} has no column of classes; add one named 'label', or select one with "
            "--label-column."
        )
    # Beside a column with a known role, the only candidate may be any attribute of the image.
    if len(candidates) > 1 or any(get_role(column.header) for column in columns):
        options = format_column_names(candidates)
        if len(candidates) > 1:
            options = f"one of {options}"
        raise PlantlabError(
            f"In {table_name}, it is not clear which column holds the labels; name {options} with "
            "--label-column, or rename it to 'label'."
        )
    return candidates


def _find_label_header_columns(columns: list[Column]) -> list[Column]:
    """Return the columns with a label header. `label` and `class` outrank `disease` and others."""
    candidates = [
        column for column in columns if column.role == "label" and not column.has_image_suffixes
    ]
    subjects = {column: get_subject(column.header) for column in candidates}
    if PRIMARY_LABEL_HEADERS.isdisjoint(subjects.values()):
        return candidates
    preferred_subjects = PRIMARY_LABEL_HEADERS | LABEL_STUDIO_HEADERS
    return [column for column in candidates if subjects[column] in preferred_subjects]


def _select_label_header_column(table_name: str, candidates: list[Column]) -> Column:
    _validate_not_empty(table_name, candidates)
    candidates = [column for column in candidates if column.values]
    # A column such as `class_id` only numbers the classes of `class_name`.
    text_columns = [column for column in candidates if not column.is_numeric]
    if len(text_columns) == 1:
        numeric_columns = [column for column in candidates if column.is_numeric]
        if all(_is_redundant(text_columns[0], [column]) for column in numeric_columns):
            return text_columns[0]
    if len(candidates) > 1:
        raise PlantlabError(
            f"In {table_name}, it is not clear which column holds the labels: "
            f"{format_column_names(candidates, ' or ')}; choose one with --label-column, or make "
            "it the only one named 'label'."
        )
    return candidates[0]


def _reject_competing_flags(table_name: str, selected: Column, flags: list[Column]) -> None:
    """Raise if the 0/1 columns `flags` could be the labels instead of `selected`."""
    subject = get_subject(selected.header)
    # Flags such as `blurry` and `sprayed` are attributes, unless they are one-hot. But `category`
    # may be the crop, and `disease` may be one of the flags.
    has_weak_header = subject == "category" or (
        selected in flags and subject not in PRIMARY_LABEL_HEADERS
    )
    can_be_labels = len(flags) > 1 and (has_weak_header or _is_one_hot(flags))
    if can_be_labels and (selected in flags or not _is_redundant(selected, flags)):
        raise PlantlabError(_format_ambiguity_error(table_name, [selected], flags))


def _reject_revised_labels(table_name: str, selected: Column, columns: list[Column]) -> None:
    """Raise if a column such as `corrected_label` changes any class of `selected`."""
    for column in columns:
        if not is_revised_label_header(column.header) or _is_redundant(selected, [column]):
            continue
        is_confirmation = column.is_flag and not selected.is_flag  # as in `verified label: yes`
        if not is_confirmation:
            raise PlantlabError(
                f"In {table_name}, the columns '{selected.name}' and '{column.name}' disagree; "
                "choose one with --label-column, or delete the other."
            )


def _validate_not_empty(table_name: str, columns: list[Column]) -> None:
    if not any(column.values for column in columns):
        raise PlantlabError(
            f"In {table_name}, the column {format_column_names(columns)} is empty; fill in the "
            "classes, and save the file."
        )


def _reject_alternative_columns(
    table_name: str, flags: list[Column], alternatives: list[Column]
) -> None:
    """Raise if there are `alternatives`, the other columns that could be the labels."""
    for column in alternatives:
        invalid_values = [value for value in column.values if value.lower() not in FLAG_VALUES]
        if 0 < 10 * len(invalid_values) <= len(column.values):  # a 0/1 column with a few typos
            raise PlantlabError(
                f"In {table_name}, the 0/1 column '{column.name}' contains "
                f"'{invalid_values[0]}'; change it to 0 or 1."
            )
    if alternatives:
        raise PlantlabError(_format_ambiguity_error(table_name, alternatives, flags))


def _validate_single_property(table_name: str, flags: list[Column]) -> None:
    """Raise if `flags` encode several properties, such as the crop and the disease."""
    flag_counts = _count_set_flags(flags)
    if max(flag_counts) < 2:
        return
    one_hot_block = _find_one_hot_block(flags)
    if one_hot_block or is_majority(count > 1 for count in flag_counts):
        example = ",".join(column.header for column in one_hot_block or flags[:2])
        raise PlantlabError(
            f"In {table_name}, the 0/1 columns {format_column_names(flags)} describe more than one "
            "property of an image; list those that are classes, as in "
            f"--label-column '{example}', or delete the others."
        )


def _find_one_hot_block(flags: list[Column]) -> list[Column]:
    """Return adjacent columns of which exactly one is set in each flagged row, if there are any."""
    row_sets = [
        {row_index for row_index, is_set in enumerate(column.flag_values) if is_set}
        for column in flags
    ]
    flagged_rows = set().union(*row_sets)
    for start in range(len(flags)):
        covered_rows: set[int] = set()
        for end in range(start, len(flags)):
            if not covered_rows.isdisjoint(row_sets[end]):
                break
            covered_rows |= row_sets[end]
            if covered_rows == flagged_rows:
                return flags[start : end + 1]
    return []


def _format_ambiguity_error(table_name: str, columns: list[Column], flags: list[Column]) -> str:
    return (
        f"In {table_name}, the labels could be the column {format_column_names(columns, ' or ')}, "
        f"or the 0/1 columns {format_column_names(flags)}; give --label-column one header, or "
        "the 0/1 columns' headers joined by commas, or delete the columns that are not labels."
    )


def _count_set_flags(flags: list[Column]) -> list[int]:
    """Return for each row the number of `flags` that are set."""
    return list(map(sum, zip(*(column.flag_values for column in flags), strict=True)))


def _is_one_hot(flags: list[Column]) -> bool:
    """Return whether nearly every row sets exactly one flag, and not always the same one."""
    used_flags = [column for column in flags if any(column.flag_values)]
    flag_counts = _count_set_flags(used_flags)
    return len(used_flags) > 1 and flag_counts.count(1) >= MIN_ONE_HOT_FRACTION * len(flag_counts)


def _is_redundant(column: Column, others: list[Column]) -> bool:
    """Return whether `column` and `others` partition the rows in the same way."""
    other_values = (other.flag_values if other.is_flag else other.cells for other in others)
    patterns = list(zip(*other_values, strict=True))
    pairs = set(zip(column.cells, patterns, strict=True))
    return len(pairs) == len(set(column.cells)) == len(set(patterns))


def _is_key_column(column: Column) -> bool:
    """Return whether `column` identifies rows, as a row number or a task id does."""
    if is_file_header(column.header) or (column.header and column.is_row_index):
        return True
    has_id_header = is_key_header(column.header) or column.header.lower().endswith("_id")
    return column.is_unique and (has_id_header or len(column.values) >= MIN_ROWS_FOR_UNIQUENESS)
