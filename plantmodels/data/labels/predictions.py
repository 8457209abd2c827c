"""Recognize the output of `plantlab predict`, which must never be read as labels."""

import re
from collections.abc import Callable, Sequence
from itertools import dropwhile, zip_longest

from plantmodels.data.labels.tables import Table

PREDICTION_STATUSES = {"ok", "unsure", "unfamiliar", "unreadable"}
PREDICTION_HEADERS = {"confidence", "status", "error"}
# A spreadsheet may drop trailing zeros, use a decimal comma, or format the value as a percentage.
PROBABILITY_PATTERN = re.compile(r"[01]([.,]\d+)?|\d+([.,]\d+)? ?%")
PRECISE_PROBABILITY_PATTERN = re.compile(r"[01][.,]\d{3,}|\d+[.,]\d\d ?%")
MAX_INSPECTED_ROWS = 2000


def is_prediction_table(table: Table) -> bool:
    """Return whether `table` has the `confidence` or `status` column of `plantlab predict`.

    The values decide, so reordered, renamed and deleted columns are recognized, and manually
    filled columns with those headers (`high`, `done`) are not.
    """
    rows = [row for row in table[:MAX_INSPECTED_ROWS] if sum(map(bool, row)) > 1]
    columns = [
        [cell.casefold() for cell in column if cell] for column in zip_longest(*rows, fillvalue="")
    ]
    is_precise = [
        _has_majority(column, PRECISE_PROBABILITY_PATTERN.fullmatch) for column in columns
    ]
    confidence_indices = [
        index
        for index, column in enumerate(columns)
        if "confidence" in column and _has_majority(column, PROBABILITY_PATTERN.fullmatch)
    ]
    if any(is_precise[index] for index in confidence_indices):
        return True
    has_error_header = any("error" in column for column in columns)
    return any(
        confidence_indices
        or (has_error_header and "status" in column)
        or (index > 0 and is_precise[index - 1])
        for index, column in enumerate(columns)
        if _is_status_column(column)
    )


def _is_status_column(column: Sequence[str]) -> bool:
    values = set(dropwhile(lambda cell: cell not in PREDICTION_STATUSES, column))
    return values <= {*PREDICTION_STATUSES, "status"} and _has_majority(
        column, PREDICTION_STATUSES.__contains__
    )


def _has_majority(column: Sequence[str], predicate: Callable[[str], object]) -> bool:
    values = [cell for cell in column if cell not in PREDICTION_HEADERS]
    return bool(values) and 2 * sum(bool(predicate(value)) for value in values) >= len(values)
