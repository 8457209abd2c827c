"""Select the columns of an annotation table that are stored with its images."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from plantmodels.data.labels.columns import Column, format_column_names
from plantmodels.data.labels.headers import is_annotator_header, is_box_header, split_header
from plantmodels.data.user_columns import (
    CROP_HEADERS,
    MAX_COLUMN_COUNT,
    MAX_TEXT_LENGTH,
    RECORD_HEADERS,
    normalize_column_name,
    normalize_column_value,
)

# The dataset is shared and its history is permanent, so it takes no contact or location.
PRIVATE_WORDS = {
    *("mail", "tel", "mobile", "token", "secret"),
    *("lat", "lon", "lng", "easting", "northing"),
}
# These are private within a word too, as in `farmerphone`. A `smartphone` column names the camera.
PRIVATE_TEXT_PATTERN = re.compile(
    r"email|(?<!smart)phone|whatsapp|address|password|gps|latitude|longitude|latlo?ng?"
    r"|geo(point|location)|\blong( dd| deg\w*)?$"
)
# The words of `GPSLat`, `farmerTel` and `lat1`
WORD_PATTERN = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# Annotation tools write these about their own work.
BOOKKEEPING_HEADERS = {"id", "created_at", "updated_at", "lead_time", "review_id", "agreement"}


class ExtraColumns(NamedTuple):
    """The cells of each stored column by its name, and the lines that tell the user of them."""

    values: dict[str, list[str]]
    notes: list[str]


def is_data_list(columns: Sequence[Column]) -> bool:
    """Return whether `columns` are those of `plantlab data list`, with or without its paths."""
    return {"label", "origin", "shot"} <= {column.header for column in columns}


def select_extra_columns(all_columns: Sequence[Column], used: Sequence[Column]) -> ExtraColumns:
    """Return the values of those of `all_columns` that are not `used` for another purpose."""
    own_headers = (*RECORD_HEADERS, *CROP_HEADERS) if is_data_list(all_columns) else ()
    has_boxes = any(is_box_header(column.header) for column in all_columns)
    values: dict[str, list[str]] = {}
    skipped_columns: dict[str, list[Column]] = {}
    for column in all_columns:
        name = normalize_column_name(column.header)
        is_geometry = has_boxes and (is_box_header(name) or name in ("width", "height"))
        if column in used or column.header in own_headers or is_geometry or column.is_row_index:
            continue
        if not name or is_bookkeeping_header(column.header):
            continue
        reason = find_skip_reason(column.header, column.distinct_values)
        if name in values:
            reason = "its header is repeated"
        elif len(values) == MAX_COLUMN_COUNT:
            reason = f"over the limit of {MAX_COLUMN_COUNT} columns"
        if not reason:
            cells = map(column.get_value, range(len(column.cells)))
            values[name] = list(map(normalize_column_value, cells))
        elif column.values:
            skipped_columns.setdefault(reason, []).append(column)

    kept_names = [name for name, cells in values.items() if any(cells)]
    notes = [f"Other columns, kept: {', '.join(kept_names)}."] if kept_names else []
    notes += [
        f"Not kept: {format_column_names(columns)} ({reason})."
        for reason, columns in skipped_columns.items()
    ]
    return ExtraColumns(values, notes)


def is_bookkeeping_header(header: str) -> bool:
    """Return whether the column `header` describes the annotation and not the image."""
    return "_".join(split_header(header)) in BOOKKEEPING_HEADERS or is_annotator_header(header)


@lru_cache(maxsize=4096)
def is_private_header(header: str) -> bool:
    """Return whether `header`, in its original case, names a contact, a secret or a location."""
    words = [word.lower() for word in WORD_PATTERN.findall(header)]
    if PRIVATE_WORDS.intersection((*words, *split_header(header))):
        return True
    return any(map(PRIVATE_TEXT_PATTERN.search, (" ".join(words), header.casefold())))


def find_skip_reason(header: str, values: Iterable[str]) -> str:
    """Return why the column `header`, in its original case, must not be stored; else empty."""
    if is_private_header(header):
        return "personal data or a location; rename the column to keep it"
    for text in (header, *sorted(values)):
        if len(text) > MAX_TEXT_LENGTH:
            return f"text of over {MAX_TEXT_LENGTH} characters"
        if "://" in text:
            return "URLs, which may contain credentials"
    return ""
