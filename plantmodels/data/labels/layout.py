"""Locate an annotation table's header row and data rows."""

import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import zip_longest

from plantmodels.common.errors import PlantlabError
from plantmodels.data.labels.columns import INTEGER_PATTERN, Column, is_majority
from plantmodels.data.labels.delimited import DELIMITERS, UnclosedQuoteError
from plantmodels.data.labels.headers import get_role, is_file_header, is_key_header
from plantmodels.data.labels.names import normalize_name
from plantmodels.data.labels.paths import PathIndex, has_image_suffix
from plantmodels.data.labels.tables import RecordTable, Table

MAX_SAMPLE_ROWS = 2000
MIN_SAMPLE_MATCHES = 20


@dataclass(frozen=True)
class TableLayout:
    """The columns and data rows of one table."""

    name: str  # of the file and its tab, for messages
    title: str  # of the tab; empty for a text file
    line_numbers: list[int]  # of the data rows
    columns: list[Column]
    header_width: int  # 0 if there is no header row
    row_widths: list[int]


def detect_layout(
    file_name: str, title: str, table: Table, path_index: PathIndex, requested_headers: list[str]
) -> TableLayout | None:
    """Return the table's layout, or None if no cell names a file in `path_index`.

    `requested_headers` holds the headers that the user named, which help to find the header row.
    """
    anchor_index = _find_anchor_column(table, path_index)
    if anchor_index is None:
        return None
    anchor_cells = [row[anchor_index] if anchor_index < len(row) else "" for row in table]
    first_data_index = _find_first_data_row(anchor_cells, path_index)
    header_index = _find_header_row(table[:first_data_index], anchor_index, requested_headers)
    header = [] if header_index is None else table[header_index]
    start = first_data_index if header_index is None else header_index + 1
    first_line_number = 0 if isinstance(table, RecordTable) else 1
    rows = {
        line_number: row
        for line_number, row in enumerate(table[start:], start + first_line_number)
        if any(row) and row != header
    }
    if header and all(
        len(row) == len(header) + 1 and row[0] == str(row_number)
        for row_number, row in enumerate(rows.values(), 1)
    ):
        header = ["", *header]  # R's write.table gives its row names no header
    columns = [
        Column(column_index, cells[0], cells[1:])
        for column_index, cells in enumerate(zip_longest(header, *rows.values(), fillvalue=""))
    ]
    return TableLayout(
        name=f"{file_name} (tab '{title}')" if title else file_name,
        title=title,
        line_numbers=list(rows),
        columns=columns,
        header_width=len(header),
        row_widths=list(map(len, rows.values())),
    )


def validate_rows(layout: TableLayout, file_column: Column, path_index: PathIndex) -> None:
    """Raise if a stray quote joined two rows, or an unquoted delimiter split a cell."""
    for column in layout.columns:
        is_beyond_header = 0 < layout.header_width <= column.index
        for row_index, cell in enumerate(column.cells):
            line_number = layout.line_numbers[row_index]
            if "\n" in cell and _contains_row(cell, column, file_column, path_index):
                raise UnclosedQuoteError(layout.name, line_number)
            if is_beyond_header and cell and path_index.find_paths(file_column.cells[row_index]):
                raise PlantlabError(
                    f"Line {line_number} of {layout.name} has {layout.row_widths[row_index]} "
                    f"cells and the header has {layout.header_width}; put quotes around a cell "
                    f"that contains the delimiter, or add a header above '{cell}'."
                )


def _contains_row(cell: str, column: Column, file_column: Column, path_index: PathIndex) -> bool:
    """Return whether a line of the multi-line `cell` names a file where a row would."""
    # The padding restores the cells that precede this one on its first line.
    for line in (DELIMITERS[0] * column.index + cell).split("\n"):
        parts = re.split(f"[{DELIMITERS}]", line)
        if len(parts) > max(1, file_column.index):
            text = parts[file_column.index].strip(' "')
            if text and path_index.find_paths(text):
                return True
    return False


def _find_anchor_column(table: Table, path_index: PathIndex) -> int | None:
    """Return the column that names the most files. It locates the rows, and need not be chosen."""
    matches: dict[int, set[str]] = defaultdict(set)
    step = 1 + len(table) // MAX_SAMPLE_ROWS
    for offset in range(step):
        for row in table[offset::step]:
            for column_index, cell in enumerate(row):
                if cell and path_index.find_paths(cell):
                    matches[column_index].add(cell)
        if any(len(cells) >= MIN_SAMPLE_MATCHES for cells in matches.values()):
            break

    def rank_column(column_index: int) -> tuple[int, int, int]:
        cells = matches[column_index]
        return sum(map(has_image_suffix, cells)), len(cells), -column_index

    return max(matches, key=rank_column, default=None)


def _find_first_data_row(anchor_cells: list[str], path_index: PathIndex) -> int:
    """Return the index of the first of `anchor_cells` that refers to an image."""
    has_suffixes = is_majority(map(has_image_suffix, filter(None, anchor_cells)))
    for row_index, cell in enumerate(anchor_cells):
        if has_image_suffix(cell):
            return row_index
        if not has_suffixes and cell and not is_file_header(cell) and path_index.find_paths(cell):
            return row_index
    return 0


def _find_header_row(rows: Table, anchor_index: int, requested_headers: list[str]) -> int | None:
    """Return the header's index. Titles may precede it, and rows for absent files follow it."""
    requested_keys = set(map(normalize_name, requested_headers))

    def is_known_header(cell: str) -> bool:
        return bool(cell) and bool(
            get_role(cell)
            or is_file_header(cell)
            or is_key_header(cell)
            or normalize_name(cell) in requested_keys
        )

    def rank_row(row_index: int) -> tuple[bool, bool, int, int]:
        row = rows[row_index]
        text_count = sum(bool(cell) and not INTEGER_PATTERN.fullmatch(cell) for cell in row)
        return (
            is_known_header(row[anchor_index]),
            any(map(is_known_header, row)),
            text_count,
            row_index,
        )

    def can_be_header(row: list[str]) -> bool:
        return len(row) > anchor_index and (
            sum(map(bool, row)) > 1
            or any(map(is_known_header, row[1:]))
            or is_file_header(row[anchor_index])
        )

    candidates = [row_index for row_index, row in enumerate(rows) if can_be_header(row)]
    return max(candidates, key=rank_row, default=None)
