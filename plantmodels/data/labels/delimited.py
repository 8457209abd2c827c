"""Parse CSV, TSV and space-separated text into rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterable

from plantmodels.common.errors import PlantlabError
from plantmodels.data.sources import is_image_path

DELIMITERS = ",;\t|"
MAX_SAMPLE_LINES = 2000
# Appended to the text. The csv module reads it into the last cell if a quote is left open.
END_MARKER = "\ue000"


class UnclosedQuoteError(PlantlabError):
    """A quoted cell does not end. `preceding_rows` has the rows that were parsed before it."""

    def __init__(
        self, file_name: str, line_number: int, preceding_rows: Iterable[list[str]] = ()
    ) -> None:
        super().__init__(
            f'Line {line_number} of {file_name} has an unclosed quote ("), which would merge the '
            "following rows into one cell; close it or delete it."
        )
        self.preceding_rows = list(preceding_rows)


def parse_delimited_text(file_name: str, text: str) -> list[list[str]]:
    """Return one row per line of `text`; a cell that spans lines is followed by empty rows."""
    lines = re.split(r"\r\n?|\n", text)
    sample = [line for line in lines if line.strip()][:MAX_SAMPLE_LINES]
    scores = {
        delimiter: _score_rows(_split_line(line, delimiter) for line in sample)
        for delimiter in DELIMITERS
    }
    delimiter = max(scores, key=scores.__getitem__)
    splits_file_names, *_ = scores[delimiter]
    if not splits_file_names and _is_space_separated(sample, delimiter):
        return _parse_space_separated_lines(lines)
    return _parse_csv_lines(file_name, lines, delimiter)


def _split_line(line: str, delimiter: str) -> list[str]:
    # The slice keeps a long line within the csv module's field size limit.
    line = line.strip(" ")[: csv.field_size_limit()]
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _score_rows(rows: Iterable[list[str]]) -> tuple[bool, int, int]:
    """Return a sort key for the delimiter that produced `rows`; higher is more plausible.

    Its items are whether most rows have a file name beside other cells, the number of rows with
    the modal width, and that width. The width breaks a tie with a comma in every row's free text.
    """
    rows = list(rows)
    multi_cell_rows = [row for row in rows if len(row) > 1]
    file_row_count = sum(
        any(is_image_path(cell.strip()) for cell in row) for row in multi_cell_rows
    )
    width_counts = Counter(map(len, multi_cell_rows))
    modal_row_count, modal_width = max(
        ((row_count, width) for width, row_count in width_counts.items()), default=(0, 0)
    )
    return 2 * file_row_count > len(rows), modal_row_count, modal_width


def _parse_csv_lines(file_name: str, lines: list[str], delimiter: str) -> list[list[str]]:
    terminated_lines = (f"{line}\n" for line in (*lines, END_MARKER))
    reader = csv.reader(terminated_lines, delimiter=delimiter, skipinitialspace=True)
    rows: list[list[str]] = []
    try:
        for row in reader:
            if reader.line_num > len(lines):
                if row != [END_MARKER]:
                    raise UnclosedQuoteError(file_name, len(rows) + 1, rows)
                break
            rows.append(row)
            while len(rows) < reader.line_num:
                rows.append([])
    except csv.Error as error:  # the cell exceeds the csv module's field size limit
        if max(map(len, lines)) <= csv.field_size_limit():
            raise UnclosedQuoteError(file_name, len(rows) + 1, rows) from error
        raise PlantlabError(
            f"Line {len(rows) + 1} of {file_name} has an oversized cell ({error}); delete its "
            "column."
        ) from error
    return rows


def _is_space_separated(lines: list[str], delimiter: str) -> bool:
    """Return whether `lines` are a list such as `a.jpg 3`, and neither CSV nor prose."""
    rows = [row for row in _parse_space_separated_lines(lines) if len(row) > 1]
    if 2 * sum(is_image_path(row[0]) for row in rows) >= len(lines):
        return True
    if 2 * sum(delimiter in line for line in lines) > len(lines):
        return False
    widths = {len(_split_line(line, " ")) for line in lines[1:]}
    return len(widths) == 1 and len({row[0] for row in rows}) > 2


def _parse_space_separated_lines(lines: list[str]) -> list[list[str]]:
    """Split at spaces, except inside a leading file name or inside a label that follows it."""
    first_row = next((_split_line(line, " ") for line in lines if line.strip()), [])
    has_header = not any(map(is_image_path, first_row))
    rows = []
    for line in lines:
        cells = _split_line(line, " ")
        matches_header = has_header and len(cells) == len(first_row)
        if not matches_header and '"' not in line:
            cells = _join_split_cells(cells)
        rows.append(cells)
    return rows


def _join_split_cells(cells: list[str]) -> list[str]:
    """Rejoin a leading file name that contains spaces, and the non-numeric label after it."""
    name_end = next((index + 1 for index, cell in enumerate(cells) if is_image_path(cell)), 0)
    if not 0 < name_end < len(cells):
        return cells
    path = " ".join(cells[:name_end])
    values = cells[name_end:]
    if any(re.fullmatch(r"[-\d.,]+", value) for value in values):
        return [path, *values]
    return [path, " ".join(values)]
