"""Reject an object detection dataset that could not be read as an export."""

import re
from collections.abc import Collection, Sequence

from plantmodels.common.errors import PlantlabError
from plantmodels.common.iterables import group_by
from plantmodels.data.decoding.decoder import UnreadableImageError
from plantmodels.data.labels.names import normalize_name
from plantmodels.data.sources import Source

# By file suffix: each format's name, and a pattern that its files match.
ANNOTATION_FORMATS = {
    ".txt": {
        # Normalized coordinates, and for keypoints a visibility flag of up to 2.
        "YOLO": re.compile(rb"\A\s*\d+([ \t]+(-?[0-2]?\.\d+|[0-2]|\d(\.\d+)?e-\d+)){4,}\s*(\n|\Z)"),
        "Darknet or Keras": re.compile(rb"\A[^\n]+\.\w{3,4} (\d+,){4}\d+\s"),
    },
    ".xml": {
        "Pascal VOC": re.compile(rb"<bndbox>"),
        "CVAT": re.compile(rb"<(box|polygon|mask) label="),
    },
    ".json": {
        "COCO": re.compile(rb'"(bbox|segmentation)"\s*:\s*[\[{]'),
        "LabelMe": re.compile(rb'"shape_type"\s*:'),
        "VIA": re.compile(rb'"shape_attributes"\s*:'),
        "CreateML": re.compile(rb'"coordinates"\s*:\s*\{'),
    },
    ".csv": {"CSV": re.compile(rb"\A[^\n]*\b(x_?min|bbox)", re.IGNORECASE)},
}
# In VOC, CVAT, COCO, LabelMe and CreateML files.
CATEGORY_NAME_PATTERN = re.compile(
    r'<name>([^<]+)<|(?:"name"\s*:|"label"\s*:|\blabel=)\s*"([^"]+)"'
)
YOLO_CATEGORY_FILES = ("classes.txt", "labels.txt", ".names", ".labels", ".yaml", ".yml")
MAX_SAMPLED_FILES = 20


def reject_detection_layout(source: Source, directory_names: Collection[str]) -> None:
    """Raise `PlantlabError` if `source` has box or polygon annotations.

    Class directories may hold such files too: one of `directory_names` is then a category.
    """
    files_by_suffix = group_by(source.files, lambda path: path[path.rfind(".") :].lower())
    matches = []
    categories: set[str] = set()
    for suffix, formats in ANNOTATION_FORMATS.items():
        for path in _sample_paths(files_by_suffix.get(suffix, []), MAX_SAMPLED_FILES):
            content = _read_file(source, path)
            format_names = [name for name, pattern in formats.items() if pattern.search(content)]
            if format_names:
                matches.append((format_names[0], path))
                categories.update(_parse_categories(suffix, content))
    if not matches:
        return
    category_files = [path for path in source.files if path.lower().endswith(YOLO_CATEGORY_FILES)]
    for path in _sample_paths(category_files, MAX_SAMPLED_FILES):
        categories.update(_parse_yolo_categories(path, _read_file(source, path)))
    if set(map(normalize_name, directory_names)).isdisjoint(map(normalize_name, categories)):
        format_name, path = matches[0]
        raise PlantlabError(
            f"{source.origin} is an object detection dataset ({format_name} annotations in "
            f"{path}), but none of its boxes could be read, and its directories are not classes; "
            "pass the annotations to --boxes to see why, or give each image's class in a --labels "
            "file. If the directories are classes, list them under data.classes in params.yaml."
        )


def _parse_categories(suffix: str, content: bytes) -> list[str]:
    text = content.decode(errors="replace")
    if suffix == ".csv":
        return re.findall(r'[^,;"\r\n]+', text)
    return list(map("".join, CATEGORY_NAME_PATTERN.findall(text)))


def _parse_yolo_categories(path: str, content: bytes) -> list[str]:
    text = content.decode(errors="replace")
    if not path.lower().endswith((".yaml", ".yml")):
        return text.splitlines()
    names_match = re.search(r"(?m)^names:(.*(\n[ \t-].*)*)", text)
    if not names_match:
        return []
    return [name.strip("'\" -") for name in re.split(r"[\n,\[\]]|\d+:", names_match[1])]


def _sample_paths(paths: Sequence[str], max_count: int) -> Sequence[str]:
    """Return at most `max_count` evenly spaced `paths`."""
    return paths[:: 1 + len(paths) // (max_count + 1)]


def _read_file(source: Source, path: str) -> bytes:
    try:
        return source.files[path]()
    except UnreadableImageError:
        return b""
