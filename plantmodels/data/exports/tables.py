"""Parse a table with one box a row, and Roboflow's table of classes."""

import re
from collections.abc import Sequence

from plantmodels.common.iterables import group_by
from plantmodels.data.exports.shapes import (
    Frame,
    PhotoAnnotation,
    Point,
    Shape,
    enclose_points,
    find_prediction_problem,
    list_corners,
    pair_coordinates,
    parse_frame,
)
from plantmodels.data.labels.columns import MISSING_VALUES, TRUE_FLAGS
from plantmodels.data.labels.headers import get_role, is_file_header, split_header
from plantmodels.data.labels.paths import has_image_suffix
from plantmodels.data.labels.placeholders import is_placeholder
from plantmodels.data.labels.tables import Table

CORNER_KEYS = (
    ("xmin", "ymin", "xmax", "ymax"),
    ("x1", "y1", "x2", "y2"),
    ("left", "top", "right", "bottom"),
)
# A position and a size. The position is the top left corner, unless its name says otherwise.
SIZE_KEYS = tuple(
    (*position, *size)
    for position in (("xmin", "ymin"), ("left", "top"), ("xcenter", "ycenter"), ("x", "y"))
    for size in (("w", "h"), ("width", "height"))
)
LIST_KEYS = ("bbox",)  # one cell with left, top, width and height, as in COCO
MAX_HEADER_ROWS = 20


def has_boxes(table: Table) -> bool:
    """Return whether a row of `table` has the headers of a box."""
    return any(map(_find_box_keys, table[:MAX_HEADER_ROWS]))


def parse_box_table(table: Table) -> list[PhotoAnnotation]:
    """Parse the rows below the first one of `table` that has the headers of a box."""
    header_index = next((index for index, row in enumerate(table) if _find_box_keys(row)), None)
    if header_index is None:
        raise ValueError("it has no columns xmin, ymin, xmax and ymax, or x, y, width and height")
    header = table[header_index]
    box_keys = _find_box_keys(header)
    headers_by_key = {_get_key(cell): cell for cell in header}
    rows = {
        line_number: dict(zip(header, [*cells, *[""] * len(header)], strict=False))
        for line_number, cells in enumerate(table[header_index + 1 :], header_index + 2)
        if any(cells) and cells != header
    }
    file_header = _select_file_header(header, list(rows.values()))
    label_headers = [cell for cell in header if get_role(cell) == "label"]
    # `class_name` outranks the `class_id` that numbers it.
    label_header = min(label_headers, key=lambda cell: _get_key(cell).endswith("id"), default="")
    split_header_name = next((cell for cell in header if get_role(cell) == "split"), "")
    box_headers = [headers_by_key[key] for key in box_keys]
    size_headers = [headers_by_key.get(key, "") for key in ("width", "height")]
    used_headers = {file_header, *label_headers, split_header_name, *box_headers, *size_headers}

    points_by_line = {}
    for line_number, row in rows.items():
        try:
            points_by_line[line_number] = _read_points(
                [row[name] for name in box_headers], box_keys
            )
        except ValueError as error:
            raise ValueError(f"line {line_number}: {error}") from error
    values = [value for points in points_by_line.values() for point in points for value in point]
    is_relative = max(values, default=0) < 2

    annotations = []
    lines_by_photo = group_by(
        rows,
        lambda line: (
            rows[line][file_header],
            rows[line][split_header_name] if split_header_name else "",
        ),
    )
    for (reference, split), lines in lines_by_photo.items():
        annotation = PhotoAnnotation(reference, split=split)
        for line_number in filter(points_by_line.get, lines):
            row = rows[line_number]
            frame: Frame = None
            if "width" not in box_keys:
                frame = parse_frame(*map(row.get, size_headers))
            region = enclose_points(points_by_line[line_number], frame, is_relative)
            label = row[label_header] if label_header else ""
            attributes = {name: row[name] for name in header if name not in used_headers}
            labels = [] if label.lower() in MISSING_VALUES else [label]
            problem = find_prediction_problem(attributes)
            annotation.shapes.append(Shape(region, labels, attributes, problem))
        annotations.append(annotation)
    return [annotation for annotation in annotations if annotation.reference]


def parse_class_table(table: Table) -> list[PhotoAnnotation]:
    """Parse Roboflow's `_classes.csv`: a file name, and then a 0/1 column for each class."""
    (_, *classes), *rows = filter(None, table)
    return [
        PhotoAnnotation(
            reference,
            tags=[
                name
                for name, cell in zip(classes, cells, strict=True)
                if cell.lower() in TRUE_FLAGS and not is_placeholder(name)
            ],
        )
        for reference, *cells in rows
    ]


def _get_key(header: str) -> str:
    """Return `xmin` for `X_min`, and `x` for `bbox_x`."""
    words = split_header(header)
    return "".join(words[1:] if words[1:] and words[0] in ("bbox", "box") else words)


def _find_box_keys(header: Sequence[str]) -> tuple[str, ...]:
    keys = set(map(_get_key, header))
    layouts = (*CORNER_KEYS, *SIZE_KEYS, LIST_KEYS)
    return next((layout for layout in layouts if keys.issuperset(layout)), ())


def _select_file_header(header: Sequence[str], rows: Sequence[dict[str, str]]) -> str:
    candidates = [name for name in header if any(has_image_suffix(row[name]) for row in rows)]
    named_candidates = list(filter(is_file_header, candidates or header))
    if not (named_candidates or candidates):
        raise ValueError("no column names the photos")
    return (named_candidates or candidates)[0]


def _read_points(cells: list[str], box_keys: tuple[str, ...]) -> list[Point]:
    """Return the corners of one row's box; none if the row has no box."""
    if all(cell.lower() in MISSING_VALUES for cell in cells):
        return []
    if box_keys == LIST_KEYS:
        cells = re.split(r"[,\s]+", cells[0].strip("[]() "))
    first, second = pair_coordinates(cells)
    if box_keys in CORNER_KEYS:
        return [first, second]
    if "xcenter" in box_keys:
        first = (first[0] - second[0] / 2, first[1] - second[1] / 2)
    return list_corners(first, second)
