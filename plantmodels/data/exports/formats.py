"""Recognize the annotation files among a source's files by their content, and parse them."""

import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from plantmodels.common.errors import PlantlabError
from plantmodels.common.files import decode_text
from plantmodels.common.iterables import group_by
from plantmodels.common.parallel import map_in_threads
from plantmodels.data.exports import json_formats, label_studio, tables, xml_formats, yolo
from plantmodels.data.exports.shapes import PhotoAnnotation
from plantmodels.data.labels.tables import Table, parse_tables
from plantmodels.data.sources import FileReader, Source

MAX_SAMPLED_FILES = 20
WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods")
PARSE_ERRORS = (ValueError, KeyError, IndexError, TypeError, AttributeError, RecursionError)


class ExportFormat(NamedTuple):
    """A format, and the patterns that the text of its files has."""

    name: str
    suffixes: tuple[str, ...]
    patterns: tuple[str, ...]
    parse: Callable[[str], list[PhotoAnnotation]] | None = None  # if it needs only the text
    is_per_photo: bool = False  # whether each file is named after the one photo that it describes


YOLO = ExportFormat("YOLO", (".txt",), (r"\A\s*\d+(\.0)?([ \t]+[-\d.,e]+){4}",), is_per_photo=True)
BOX_TABLE = ExportFormat("CSV", (".csv", ".tsv"), (r"(?i)(\b|_)(x[ _]?(min|1|center)|bbox)",))
CLASS_TABLE = ExportFormat("Roboflow", ("_classes.csv",), (r"\Afilename,",))
# In order of precedence, where a source describes one photo in several formats
FORMATS = (
    ExportFormat("CVAT", (".xml",), (r"<annotations>", r"<(image|track) "), xml_formats.parse_cvat),
    ExportFormat(
        "Label Studio",
        (".json",),
        (r"\A\s*\[\s*\{", r'"(original_width|from_name)"\s*:'),
        label_studio.parse_label_studio,
    ),
    ExportFormat(
        "Label Studio", (".csv", ".tsv"), ('original_width"',), label_studio.parse_label_studio_csv
    ),
    ExportFormat(
        "COCO",
        (".json",),
        (r'"file_name"\s*:', r'"(categories|image_id)"\s*:'),
        json_formats.parse_coco,
    ),
    ExportFormat(
        "LabelMe",
        (".json",),
        (r'"shapes"\s*:\s*\[',),
        json_formats.parse_labelme,
        is_per_photo=True,
    ),
    ExportFormat(
        "Pascal VOC", (".xml",), (r"<annotation[\s>]",), xml_formats.parse_voc, is_per_photo=True
    ),
    YOLO,
    ExportFormat(
        "Create ML",
        (".json",),
        (r'"coordinates"\s*:\s*\{', r'"image(filename)?"\s*:'),
        json_formats.parse_create_ml,
    ),
    CLASS_TABLE,
    BOX_TABLE,
)
ANNOTATION_SUFFIXES = tuple(suffix for item in FORMATS for suffix in item.suffixes)


class ParsedFile(NamedTuple):
    """The contents of one annotation file, or why it cannot be parsed."""

    path: str
    format: ExportFormat
    annotations: list[PhotoAnnotation]
    error: str = ""


class ExportReader:
    """Parses the annotation files in `source`.

    With `is_requested`, the user has named `source` as the annotations, so a table needs no
    unambiguous header such as `xmin`, and every file is read.
    """

    def __init__(self, source: Source, encoding: str | None, is_requested: bool) -> None:
        self.files: Mapping[str, FileReader] = source.files
        self.max_concurrent_reads = source.max_concurrent_reads
        self.encoding = encoding
        self.is_requested = is_requested

    def parse_files(self) -> list[ParsedFile]:
        """Return the annotation files. Of many files of another kind, only a sample is read."""
        suffixes = ANNOTATION_SUFFIXES + (WORKBOOK_SUFFIXES if self.is_requested else ())
        paths = [path for path in self.files if path.lower().endswith(suffixes)]
        paths_by_kind = group_by(
            paths, lambda path: (posixpath.dirname(path), posixpath.splitext(path)[1].lower())
        )
        selected_paths = {
            path
            for kind_paths in paths_by_kind.values()
            if self.is_requested or self._may_have_annotations(kind_paths)
            for path in kind_paths
        }
        paths = [path for path in paths if path in selected_paths]
        results = map_in_threads(self._parse_file, paths, self.max_concurrent_reads)
        parsed_files = list(filter(None, results))
        # An empty file says that a photo has no box only beside other YOLO files.
        if not any(file.format == YOLO and any(_list_shapes(file)) for file in parsed_files):
            return [file for file in parsed_files if file.format != YOLO or file.error]
        return parsed_files

    @cached_property
    def _name_files(self) -> list[yolo.YoloClasses]:
        return yolo.read_name_files(self.files, self._read_text)

    def _may_have_annotations(self, paths: list[str]) -> bool:
        if len(paths) <= MAX_SAMPLED_FILES:
            return True
        # One file for all photos, among other sidecars, tends to sort at an end or be longest.
        ordered_paths = [max(paths, key=len), paths[-1], *paths]
        files = ((path, self._read_text(path)) for path in ordered_paths)
        sample = islice(((path, text) for path, text in files if text.strip()), MAX_SAMPLED_FILES)
        return any(self._detect_format(path, text) for path, text in sample)

    def _read_text(self, path: str) -> str:
        """Return the text of the file at `path`; empty if it has none."""
        with suppress(PlantlabError):
            return self._decode_data(path, self.files[path]())
        return ""

    def _decode_data(self, path: str, data: bytes) -> str:
        if path.lower().endswith(WORKBOOK_SUFFIXES) or not data:
            return ""
        return decode_text(data, path, self.encoding).lstrip("\ufeff")

    def _detect_format(self, path: str, text: str) -> ExportFormat | None:
        name = path.lower()
        for export_format in FORMATS:
            if name.endswith(export_format.suffixes) and all(
                re.search(pattern, text) for pattern in export_format.patterns
            ):
                return export_format
        if name.endswith(YOLO.suffixes) and not text.strip():
            return YOLO
        is_table = name.endswith((*BOX_TABLE.suffixes, *WORKBOOK_SUFFIXES))
        return BOX_TABLE if is_table and self.is_requested else None

    def _parse_file(self, path: str) -> ParsedFile | None:
        try:
            data = self.files[path]()
            text = self._decode_data(path, data)
        except PlantlabError as error:
            if self.is_requested:
                raise PlantlabError(f"{path} cannot be read: {error}") from error
            return None
        export_format = self._detect_format(path, text)
        if not export_format or yolo.is_name_file(path):
            return None
        try:
            if export_format.parse:
                annotations = export_format.parse(text)
            elif export_format == YOLO:
                annotations = yolo.parse_yolo(text, yolo.select_name_file(path, self._name_files))
            else:
                table = self._read_table(path, data)
                if (
                    export_format == BOX_TABLE
                    and not self.is_requested
                    and not tables.has_boxes(table)
                ):
                    return None
                is_boxes = export_format == BOX_TABLE
                annotations = (tables.parse_box_table if is_boxes else tables.parse_class_table)(
                    table
                )
        except (*PARSE_ERRORS, PlantlabError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)[:200]
            return ParsedFile(path, export_format, [], f"not valid {export_format.name} ({cause})")
        return ParsedFile(path, export_format, annotations)

    def _read_table(self, path: str, data: bytes) -> Table:
        """Return the tab that has boxes, or else the first."""
        tabs = list(parse_tables(path, data, self.encoding).values())
        return next(filter(tables.has_boxes, tabs), tabs[0])


def _list_shapes(file: ParsedFile) -> Iterator[object]:
    return (shape for annotation in file.annotations for shape in annotation.shapes)
