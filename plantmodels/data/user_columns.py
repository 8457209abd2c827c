"""The user's columns, such as farm or severity: their canonical names, and their values."""

import re
import unicodedata
from collections.abc import Iterable, Mapping

from plantmodels.common.errors import PlantlabError
from plantmodels.data.manifest import ImageRecord

ColumnValues = tuple[tuple[str, str], ...]  # as in `ImageRecord.columns`
# The headers that `data list` prints for every image, and in addition for crops
RECORD_HEADERS = ("path", "label", "split", "group", "domain", "origin", "sha256", "shot")
CROP_HEADERS = ("photo_sha256", "box")
RENAMED_COLUMN_PREFIX = "user_"
UNNAMED_LEVEL_PREFIX = "folder_"
MAX_COLUMN_COUNT = 32  # in one annotation file
MAX_TEXT_LENGTH = 200  # of a name or a value
# The suffixes that a spreadsheet gives to an integer or to a date
REDUNDANT_SUFFIX_PATTERN = re.compile(r"(-?\d+)[.,]0{1,2}|(\d{4}-\d\d-\d\d)[ T]00:00:00")


def normalize_column_name(name: str) -> str:
    """Return `name` trimmed and in lower case, with a prefix if `data list` has that header."""
    key = _collapse_whitespace(name).lower()
    return RENAMED_COLUMN_PREFIX + key if key in (*RECORD_HEADERS, *CROP_HEADERS) else key


def normalize_column_value(value: str) -> str:
    """Return `value` trimmed, and with `2` for `2.0`."""
    text = _collapse_whitespace(value)
    match = REDUNDANT_SUFFIX_PATTERN.fullmatch(text)
    return (match[1] or match[2]) if match else text


def get_value_key(value: str) -> str:
    """Return one key for all spellings of a column's `value`, as for `Hill_top` and `hill top.`."""
    text = unicodedata.normalize("NFKC", value).replace("_", " ").casefold()
    return normalize_column_value(text.rstrip(". ") or value) or value


def parse_assignment(text: str, option: str) -> tuple[str, str]:
    """Return the name and the value in `NAME=VALUE`, the argument of `option`."""
    name, _, value = map(str.strip, text.partition("="))
    if not (name and value) or max(len(name), len(value)) > MAX_TEXT_LENGTH:
        raise PlantlabError(
            f"{option} takes NAME=VALUE, such as farm=hill, of at most {MAX_TEXT_LENGTH} "
            f"characters each; got '{text[:MAX_TEXT_LENGTH]}'."
        )
    return name, value


class ColumnUpdater:
    """Updates records' columns. A value keeps the first spelling that it had in its column."""

    def __init__(self, records: Iterable[ImageRecord], dropped_names: Iterable[str] = ()) -> None:
        self._dropped_names = set(map(normalize_column_name, dropped_names))
        self._spellings: dict[tuple[str, str], str] = {}
        for name, value in sorted({pair for record in records for pair in record.columns}):
            self._get_spelling(name, value)

    def update_columns(self, columns: ColumnValues, updates: Mapping[str, str]) -> ColumnValues:
        """Return `columns` with `updates`, in which an empty value deletes its column."""
        values = {
            name: self._get_spelling(name, value)
            for name, value in (dict(columns) | dict(updates)).items()
            if value and name not in self._dropped_names
        }
        unnamed_levels = {name for name in values if name.startswith(UNNAMED_LEVEL_PREFIX)}
        named_keys = {get_value_key(values[name]) for name in values.keys() - unnamed_levels}
        # A directory level needs no default name once the user has named it.
        for name in unnamed_levels:
            if get_value_key(values[name]) in named_keys:
                del values[name]
        return tuple(sorted(values.items()))

    def _get_spelling(self, name: str, value: str) -> str:
        key = (name, get_value_key(value))
        return self._spellings.setdefault(key, normalize_column_value(value))


def _collapse_whitespace(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())
