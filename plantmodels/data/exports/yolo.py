"""Parse YOLO's label files, and find the names of their class indices."""

import posixpath
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ruamel.yaml import YAML, YAMLError

from plantmodels.data.exports.shapes import (
    PREDICTION_PROBLEM,
    PhotoAnnotation,
    Shape,
    enclose_points,
    list_corners,
    pair_coordinates,
)

NAME_FILE_SUFFIXES = (".yaml", ".yml", ".names", ".labels", "/classes.txt", "/labels.txt")
MAX_COORDINATE = 2  # a fraction of the photo's size; a box may overlap the edge


class YoloClasses(NamedTuple):
    """The contents of a file such as `data.yaml` or `classes.txt`."""

    path: str
    names: dict[int, str]
    has_keypoints: bool = False


def is_name_file(path: str) -> bool:
    """Return whether the file at `path` may list the class names."""
    return f"/{path}".lower().endswith(NAME_FILE_SUFFIXES)


def read_name_files(paths: Iterable[str], read_text: Callable[[str], str]) -> list[YoloClasses]:
    """Return the contents of those of `paths` that list class names, YAML files first."""
    name_files = []
    for path in sorted(filter(is_name_file, paths)):
        text = read_text(path)
        if not path.lower().endswith((".yaml", ".yml")):
            name_files.append(YoloClasses(path, dict(enumerate(text.rstrip().splitlines()))))
            continue
        try:
            # The base loader leaves a name such as `no` or `01` as it is written.
            document = YAML(typ="base").load(text)
            names = document["names"]
            items = enumerate(names) if isinstance(names, list) else names.items()
            names = {int(index): name for index, name in items if isinstance(name, str)}
        except (YAMLError, AttributeError, KeyError, TypeError, ValueError):
            continue  # some other configuration file
        name_files.insert(0, YoloClasses(path, names, "kpt_shape" in document))
    return [name_file for name_file in name_files if name_file.names]


def select_name_file(label_path: str, name_files: list[YoloClasses]) -> YoloClasses | None:
    """Return the nearest of `name_files` above `label_path`, or else the names that all have."""
    parents = [
        name_file
        for name_file in name_files
        if label_path.startswith(posixpath.join(posixpath.dirname(name_file.path), ""))
    ]
    if parents:
        return max(parents, key=lambda name_file: name_file.path.count("/"))
    is_unanimous = name_files and all(other.names == name_files[0].names for other in name_files)
    return name_files[0] if is_unanimous else None


def parse_yolo(text: str, classes: YoloClasses | None) -> list[PhotoAnnotation]:
    """Parse the label file of one photo: boxes, polygons, oriented boxes or poses."""
    annotation = PhotoAnnotation("")
    for line_number, line in enumerate(text.splitlines(), 1):
        if line.strip():
            try:
                annotation.shapes.append(_parse_row(line.split(), classes))
            except ValueError as error:
                raise ValueError(f"line {line_number}: {error}") from error
    return [annotation]


def _parse_row(cells: list[str], classes: YoloClasses | None) -> Shape:
    index_text, *values = cells
    if classes and classes.has_keypoints:
        values = values[:4]
    if len(values) < 4:
        raise ValueError(f"expected a class and at least 4 coordinates, got {len(values)}")
    has_confidence = len(values) % 2 == 1
    points = pair_coordinates(values[: len(values) - has_confidence])
    if max(map(max, points)) > MAX_COORDINATE:
        raise ValueError("its coordinates are not fractions of the photo's size")
    if len(points) == 2:
        (x, y), (width, height) = points
        points = list_corners((x - width / 2, y - height / 2), (width, height))

    index = int(index_text.removesuffix(".0"))
    label = classes.names.get(index, "") if classes else ""
    problem = ""
    if has_confidence:
        problem = PREDICTION_PROBLEM
    elif not classes:
        problem = "its YOLO class has no name; add data.yaml, or classes.txt with a name a line"
    elif not label:
        problem = f"its YOLO class {index} has no name in {classes.path}"
    return Shape(enclose_points(points, None, is_relative=True), [label], {}, problem)
