"""Read the rows of an annotation file: select its tabs and columns, and match its images."""

from collections.abc import Callable, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from plantmodels.common.errors import PlantlabError
from plantmodels.common.files import detect_encoding
from plantmodels.data.labels.columns import Column, find_named_columns, format_column_names
from plantmodels.data.labels.delimited import UnclosedQuoteError
from plantmodels.data.labels.directories import parse_split_name
from plantmodels.data.labels.extra_columns import is_data_list, select_extra_columns
from plantmodels.data.labels.file_columns import FileColumn, select_file_column
from plantmodels.data.labels.flag_labels import read_flag_labels
from plantmodels.data.labels.headers import (
    Role,
    get_role,
    get_subject,
    is_annotator_header,
    is_box_header,
    is_key_header,
)
from plantmodels.data.labels.id_columns import (
    format_ignored_id_note,
    infer_id_columns,
    read_ids,
    select_id_columns,
)
from plantmodels.data.labels.label_columns import read_labels, select_label_columns
from plantmodels.data.labels.layout import TableLayout, detect_layout, validate_rows
from plantmodels.data.labels.leaf_ids import create_scoped_id
from plantmodels.data.labels.names import normalize_name
from plantmodels.data.labels.paths import PathIndex, has_image_suffix
from plantmodels.data.labels.predictions import is_prediction_table
from plantmodels.data.labels.split_columns import find_split_flags, read_split_flags
from plantmodels.data.labels.tables import Table, parse_tables

MAX_HEADER_ROWS = 20
MAX_DISPLAYED_ROWS = 3


@dataclass(frozen=True)
class AnnotationFile:
    """The content of a `--labels` or `--groups` file, and the options for parsing it.

    A column option is a header or a 1-based position. The column is inferred if it is None.
    """

    name: str
    data: bytes
    value_column: str | None = None  # the labels of a label file, or the ids of a group file
    id_column: str | None = None  # the ids of a label file, or "none" to use no ids
    file_column: str | None = None  # the image paths
    encoding: str | None = None  # detected if None
    location: str = ""  # the scope of its ids; by default `name`
    # Whether another batch's file may replace it at `location`, as happens in an inbox.
    is_replaceable: bool = True
    directory: str = ""  # within the source, if the file is there
    on_summary: Callable[[list[str]], None] | None = None  # receives lines for the user

    @cached_property
    def tables(self) -> dict[str, Table]:
        """The parsed tables, keyed by tab title."""
        return parse_tables(self.name, self.data, self.encoding)


class AnnotationRow(NamedTuple):
    """One data row of an annotation file."""

    line_number: int
    file_reference: str  # the cell of the file column
    paths: list[str]  # the source's files that match `file_reference`
    values: dict[Role, str]  # blank cells are left out
    columns: dict[str, str]  # the cells of the columns that have no role, blank ones included
    annotator: str  # tells apart the rows of different people; empty if no column does
    is_box: bool  # whether the row describes one region of its image

    def format_ambiguity(self, file: AnnotationFile) -> str:
        """Return the rejection reason for a row of `file` that matches several paths."""
        return (
            f"Line {self.line_number} of {file.name} names '{self.file_reference}', which could be "
            f"{' or '.join(self.paths[:2])}; give its folder too"
        )


@dataclass
class _ColumnSelection:
    """The columns of one tab that serve each role, and their values, one per data row."""

    columns: dict[Role, list[Column]] = field(default_factory=dict)
    values: dict[Role, list[str]] = field(default_factory=dict)
    # The reason why each column with an id header is not used
    ignored_id_columns: dict[Column, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # further lines for the summary


def read_annotation_file(
    file: AnnotationFile,
    required_role: Role,
    path_index: PathIndex,
    dataset_size: int = 0,
    paths_without_ids: Set[str] = frozenset(),
) -> list[AnnotationRow]:
    """Return the data rows of `file`, with each leaf id scoped to the file.

    Args:
        file: the file and its options.
        required_role: "label" or "group", the column that the file must have.
        path_index: the files that the rows may refer to.
        dataset_size: the number of images already in the dataset, which bounds the group size of
            an inferred id column.
        paths_without_ids: the stored images that have no id. If `file` refers to any of them,
            `dataset_size` is ignored: a column that was too coarse when they were added must not
            regroup them later.
    """
    if required_role == "label" and any(map(is_prediction_table, file.tables.values())):
        raise PlantlabError(
            f"{file.name} contains a model's predictions, which are never used as labels; pass a "
            "file of labels that a person assigned, with no confidence or status column."
        )
    tabs = _select_tabs(file, required_role, path_index)
    if any(not paths_without_ids.isdisjoint(file_column.files) for _, file_column in tabs):
        dataset_size = 0
    rows = []
    for layout, file_column in tabs:
        # The title of a single tab, such as `test`, may be an arbitrary name.
        default_split = parse_split_name(layout.title) if len(tabs) > 1 else ""
        rows += _read_tab(file, required_role, layout, file_column, dataset_size, default_split)
    _report_encoding(file)
    _apply_id_scope(file, rows)
    return rows


def has_header(file: AnnotationFile, role: Role) -> bool:
    """Return whether one of the first rows of `file` has a header with `role`."""
    return role in map(get_role, _list_header_cells(file))


def has_column(file: AnnotationFile, header: str) -> bool:
    """Return whether one of the first rows of `file` has `header`, in any spelling."""
    return normalize_name(header) in map(normalize_name, _list_header_cells(file))


def has_image_references(file: AnnotationFile, path_index: PathIndex) -> bool:
    """Return whether any cell of `file` matches a path in `path_index`."""
    return bool(_detect_layouts(file, path_index))


def _list_header_cells(file: AnnotationFile) -> list[str]:
    try:
        tables = list(file.tables.values())
    except UnclosedQuoteError as error:  # the header still distinguishes it from a text note
        tables = [error.preceding_rows]
    rows = (row for table in tables for row in table[:MAX_HEADER_ROWS])
    return [cell for row in rows if sum(map(bool, row)) > 1 for cell in row]


def _detect_layouts(file: AnnotationFile, path_index: PathIndex) -> list[TableLayout]:
    column_options = (file.value_column, file.id_column, file.file_column)
    requested_headers = [header for header in column_options if header]
    layouts = (
        detect_layout(file.name, title, table, path_index, requested_headers)
        for title, table in file.tables.items()
    )
    return [layout for layout in layouts if layout]


def _select_tabs(
    file: AnnotationFile, required_role: Role, path_index: PathIndex
) -> list[tuple[TableLayout, FileColumn]]:
    """Return the tabs that refer to images, preferring those that have the required columns."""

    def has_required_column(layout: TableLayout) -> bool:
        if file.value_column:
            return bool(find_named_columns(layout.columns, file.value_column))
        return any(column.role == required_role and column.values for column in layout.columns)

    layouts = _detect_layouts(file, path_index)
    if not layouts:
        raise PlantlabError(_format_no_images_error(file))
    if file.file_column:
        layouts = [
            layout for layout in layouts if find_named_columns(layout.columns, file.file_column)
        ] or layouts
    layouts = list(filter(has_required_column, layouts)) or layouts
    tabs = [
        (layout, select_file_column(layout, path_index, file.file_column, file.directory))
        for layout in layouts
    ]
    # The counts on a summary tab match files such as 12.jpg.
    tabs = [
        (layout, file_column)
        for layout, file_column in tabs
        if not file_column.is_incidental or is_key_header(file_column.column.header)
    ] or tabs
    for layout, file_column in tabs:
        validate_rows(layout, file_column.column, path_index)
    return tabs


def _format_no_images_error(file: AnnotationFile) -> str:
    cells = (cell for table in file.tables.values() for row in table for cell in row)
    example = next(filter(has_image_suffix, cells), None)
    detail = f" (the source has no '{example[:200]}')" if example else ""
    return f"No column of {file.name} names the images{detail}; add a column of their file names."


def _read_tab(
    file: AnnotationFile,
    required_role: Role,
    layout: TableLayout,
    file_column: FileColumn,
    dataset_size: int,
    default_split: str,
) -> list[AnnotationRow]:
    references = file_column.column.cells
    row_indices = [
        index for index in range(len(references)) if _is_data_row(layout, file_column, index)
    ]
    line_numbers = [layout.line_numbers[index] for index in row_indices]
    columns = [column for column in layout.columns if column is not file_column.column]
    if len(row_indices) < len(references):
        columns = [
            replace(column, cells=[column.cells[index] for index in row_indices])
            for column in columns
        ]

    if required_role == "group":
        id_columns = select_id_columns(layout.name, columns, file.value_column)
        selection = _ColumnSelection(columns={"group": id_columns})
    else:
        is_matched = [len(file_column.paths[index]) == 1 for index in row_indices]
        selection = _select_label_file_columns(
            file, layout.name, columns, line_numbers, is_matched, dataset_size
        )
        if default_split:
            selection.values.setdefault("split", [default_split] * len(row_indices))
    if selection.columns.get("group"):
        selection.values["group"] = read_ids(selection.columns["group"])
    # A column such as `farm` is kept even where --group-column makes it the id.
    used_columns = [
        column
        for role, role_columns in selection.columns.items()
        for column in role_columns
        if role != "group" or column.role == "group" or not (file.id_column or file.value_column)
    ]
    if required_role == "group":
        used_columns += [column for column in columns if column.role]
    extra_columns = select_extra_columns(columns, used_columns)
    selection.notes += extra_columns.notes
    annotator_columns = [column for column in columns if is_annotator_header(column.header)]
    has_boxes = any(is_box_header(column.header) for column in columns)

    rows = [
        AnnotationRow(
            line_numbers[position],
            references[row_index],
            file_column.paths[row_index],
            {role: cells[position] for role, cells in selection.values.items() if cells[position]},
            {name: cells[position] for name, cells in extra_columns.values.items()},
            " ".join(column.cells[position] for column in annotator_columns),
            has_boxes,
        )
        for position, row_index in enumerate(row_indices)
    ]
    if file.on_summary:
        file.on_summary(_format_tab_summary(layout, file_column.column, selection, rows))
    return [row for row in rows if row.paths or row.values]


def _is_data_row(layout: TableLayout, file_column: FileColumn, row_index: int) -> bool:
    """Return whether the row describes an image, present or not, and is no total or remark."""
    reference = file_column.column.cells[row_index]
    if file_column.paths[row_index] or has_image_suffix(reference):
        return True
    is_total = reference.casefold().rstrip(":s") in ("", "total", "sum", "grand total")
    return not is_total and sum(bool(column.cells[row_index]) for column in layout.columns) > 1


def _select_label_file_columns(
    file: AnnotationFile,
    table_name: str,
    columns: list[Column],
    line_numbers: list[int],
    is_matched: list[bool],
    dataset_size: int,
) -> _ColumnSelection:
    """Select the label, id, domain and split columns, and read the values of all but the ids."""
    split_flags = find_split_flags(columns)
    columns = [column for column in columns if column not in split_flags]
    # The user's columns in the output of `data list` must not compete with its own.
    requested_header = file.value_column or ("label" if is_data_list(columns) else None)
    label_columns = select_label_columns(table_name, columns, requested_header)
    columns = [column for column in columns if column not in label_columns]
    notes: list[str] = []
    if len(label_columns) > 1:
        labels, notes = read_flag_labels(label_columns, columns, bool(file.value_column))
    else:
        labels = read_labels(table_name, label_columns[0], line_numbers)
    selection = _ColumnSelection({"label": label_columns}, {"label": labels}, notes=notes)

    if not file.id_column:
        id_columns, ignored_columns = infer_id_columns(columns, labels, is_matched, dataset_size)
        selection.columns["group"] = id_columns
        selection.ignored_id_columns = ignored_columns
    elif file.id_column != "none":
        selection.columns["group"] = select_id_columns(table_name, columns, file.id_column)

    for role in ("domain", "split"):
        column = _select_optional_column(table_name, columns, role)
        if column:
            selection.columns[role] = [column]
            selection.values[role] = list(map(column.get_value, range(len(line_numbers))))
    if split_flags and "split" not in selection.values:
        selection.columns["split"] = split_flags
        selection.values["split"] = read_split_flags(split_flags)
    return selection


def _select_optional_column(table_name: str, columns: list[Column], role: Role) -> Column | None:
    """Return the column with `role`. A header outranks the values, and `split` outranks `set`."""
    candidates = [column for column in columns if column.role == role and column.values]
    candidates = [column for column in candidates if get_role(column.header)] or candidates
    exact_matches = [column for column in candidates if get_subject(column.header) == role]
    candidates = exact_matches or candidates
    if len({tuple(column.cells) for column in candidates}) > 1:
        raise PlantlabError(
            f"In {table_name}, each of {format_column_names(candidates)} could be the {role}; "
            "rename all but one."
        )
    return candidates[0] if candidates else None


def _apply_id_scope(file: AnnotationFile, rows: list[AnnotationRow]) -> None:
    """Qualify each id in place, so that two files that both count from 1 share no id."""
    scoped_ids: dict[str, str] = {}
    for row in rows:
        leaf_id = row.values.get("group")
        if not leaf_id:
            continue
        if leaf_id not in scoped_ids:
            # The id's first image distinguishes a replaced file from one that was appended to.
            first_reference = row.file_reference if file.is_replaceable else ""
            scope = f"{file.location or file.name}\n{first_reference}"
            scoped_ids[leaf_id] = create_scoped_id(leaf_id, scope)
        row.values["group"] = scoped_ids[leaf_id]


def _report_encoding(file: AnnotationFile) -> None:
    """Report a detected legacy encoding, since a short file can be valid in several."""
    is_text = "" in file.tables
    if not file.on_summary or not is_text or file.encoding or file.data.isascii():
        return
    encoding = detect_encoding(file.data) or ""
    if not encoding.lower().startswith("utf"):
        message = (
            f"{file.name} was read as {encoding}. If its names are garbled, pass --encoding, or "
            "save it as UTF-8."
        )
        file.on_summary([message])


def _format_tab_summary(
    layout: TableLayout, file_column: Column, selection: _ColumnSelection, rows: list[AnnotationRow]
) -> list[str]:
    """Return lines that name the selected columns and show rows of different classes."""

    def format_role(role: Role) -> str:
        return "id" if role == "group" else role

    matched_rows = [row for row in rows if len(row.paths) == 1]
    column_descriptions = [
        f"{format_role(role)} {format_column_names(columns, ' + ')}"
        for role, columns in selection.columns.items()
        if columns
    ]
    lines = [
        f"{layout.name}: {len(matched_rows)} of {len(rows)} rows name a photo. "
        f"Columns: file '{file_column.name}', {', '.join(column_descriptions)}."
    ]
    example_rows: dict[str, AnnotationRow] = {}
    for row in matched_rows:
        if row.values:
            example_rows.setdefault(row.values.get("label") or row.values.get("group", ""), row)
    # Non-ASCII names come first, since they reveal a wrong encoding.
    for key in sorted(example_rows, key=str.isascii)[:MAX_DISPLAYED_ROWS]:
        row = example_rows[key]
        cells = ", ".join(f"{format_role(role)} {value}" for role, value in row.values.items())
        lines.append(f"  line {row.line_number}: {row.paths[0]}: {cells}")
    id_notes = [format_ignored_id_note(*item) for item in selection.ignored_id_columns.items()]
    return [*lines, *(f"  {note}" for note in (*id_notes, *selection.notes))]
