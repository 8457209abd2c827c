"""In-memory sources, manifests and workbooks for the tests of `plantmodels.data.labels`."""

import io
from functools import partial

from openpyxl import Workbook

from plantmodels.data.manifest import ImageRecord, Manifest
from plantmodels.data.sources import Source


def create_source(*paths, contents=None):
    """Return a source of empty files at `paths`, and of `contents`: text or bytes by path."""
    files = {}
    for path, content in (dict.fromkeys(paths, b"") | (contents or {})).items():
        files[path] = partial(bytes, encode_content(content))
    return Source("source", files)


def create_manifest(*classes):
    """Return a manifest with one image of each of `classes`."""
    return Manifest([ImageRecord(name, "", "", name, "lab", source_label=name) for name in classes])


def encode_content(content):
    """Return `content` as bytes, in UTF-8 if it is text."""
    return content.encode() if isinstance(content, str) else content


def encode_workbook(rows_by_title, merged_ranges=None):
    """Return an .xlsx file with a tab per title. `merged_ranges` has a range by title."""
    workbook = Workbook()
    workbook.remove(workbook.active)
    for title, rows in rows_by_title.items():
        tab = workbook.create_sheet(title)
        for row in rows:
            tab.append(row)
    for title, cell_range in (merged_ranges or {}).items():
        workbook[title].merge_cells(cell_range)
    buffer = io.BytesIO()
    workbook.save(buffer)
    return buffer.getvalue()
