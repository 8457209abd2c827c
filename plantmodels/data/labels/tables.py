"""Parse a delimited text, JSON, Excel or OpenDocument file into rows of strings."""

import io
import re
import unicodedata
import zipfile
from collections.abc import Iterable
from functools import lru_cache
from pathlib import PurePath
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook

from plantmodels.common.errors import PlantlabError
from plantmodels.common.files import decode_text
from plantmodels.data.labels.delimited import parse_delimited_text
from plantmodels.data.labels.json_records import parse_json_text

Table = list[list[str]]
MAX_WORKBOOK_BYTES = 2**30  # uncompressed
MAX_CACHED_CELLS = 4096
ZIP_SIGNATURE = b"PK\x03\x04"  # .xlsx and .ods
OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"  # .xls
JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
JSON_START_PATTERN = re.compile(r'\s*(\[\s*)?\{\s*"')
SUPPORTED_FORMATS = "CSV, Excel, OpenDocument, JSON or JSON Lines"
# A leading apostrophe keeps a spreadsheet from evaluating the cell as a formula.
ESCAPED_FORMULA_PREFIXES = ("'=", "'+", "'@", "'-")


class RecordTable(Table):
    """A table of JSON records, whose header row is not a line of the file."""


def parse_tables(file_name: str, data: bytes, encoding: str | None = None) -> dict[str, Table]:
    """Return the tables in `data`, keyed by tab title. A text file has one, with an empty title.

    `encoding` is that of a text file, and is detected if None.
    """
    try:
        if data.startswith((ZIP_SIGNATURE, OLE_SIGNATURE)):
            return _parse_workbook(file_name, data)
        text = decode_text(data, file_name, encoding).lstrip("\ufeff")
        return {"": _parse_text(file_name, text)}
    except (CalamineError, zipfile.BadZipFile, ValueError, RecursionError) as error:
        raise PlantlabError(f"{file_name} cannot be read ({error}); save it again.") from error


def _parse_text(file_name: str, text: str) -> Table:
    if not text.strip():
        raise PlantlabError(f"{file_name} is empty; pass a file with one row per image.")
    if text.lstrip().startswith("<?xml"):
        raise PlantlabError(
            f"{file_name} is XML, which is not supported; export it as {SUPPORTED_FORMATS}."
        )
    if PurePath(file_name).suffix.lower() in JSON_SUFFIXES or JSON_START_PATTERN.match(text):
        return RecordTable(_format_rows(parse_json_text(file_name, text)))
    return _format_rows(parse_delimited_text(file_name, text))


def _parse_workbook(file_name: str, data: bytes) -> dict[str, Table]:
    if data.startswith(ZIP_SIGNATURE):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            uncompressed_bytes = sum(member.file_size for member in archive.infolist())
        if uncompressed_bytes > MAX_WORKBOOK_BYTES:
            raise PlantlabError(
                f"{file_name} expands to {uncompressed_bytes:,} bytes, over the limit of 1 GB; "
                "save it as CSV."
            )
    workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
    is_excel = b"opendocument" not in data[:100]  # calamine reads merged cells only from Excel
    tables = {}
    for title in workbook.sheet_names:
        tab = workbook.get_sheet_by_name(title, load_merged_cells=is_excel)
        rows = _format_rows(tab.to_python(skip_empty_area=False))
        # A vertically merged cell, such as one leaf's id, applies to all its rows.
        for (top, left), (bottom, _) in tab.merged_cell_ranges or []:
            for row in rows[top + 1 : bottom + 1]:
                row[left : left + 1] = rows[top][left : left + 1]
        tables[title] = rows
    return tables


def _format_rows(rows: Iterable[Iterable[Any]]) -> Table:
    format_cell = lru_cache(MAX_CACHED_CELLS, typed=True)(_format_cell)
    return [list(map(format_cell, row)) for row in rows]


def _format_cell(cell: Any) -> str:
    if isinstance(cell, float) and cell.is_integer():  # Excel has no integer type
        cell = int(cell)
    text = unicodedata.normalize("NFC", "" if cell is None else str(cell))
    text = text.replace("\0", "").replace("\u200b", "").strip()
    return text[1:] if text.startswith(ESCAPED_FORMULA_PREFIXES) else text
