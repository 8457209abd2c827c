"""Turn a source that is an annotation tool's export into a source of labeled crops."""

from collections import Counter
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from threading import Lock
from typing import Any

from plantmodels.common.errors import PlantlabError
from plantmodels.common.iterables import group_by
from plantmodels.data.crops import Crop, ExportContents, PhotoCropper, format_crop_path
from plantmodels.data.exports.formats import ExportReader
from plantmodels.data.exports.matching import MatchedExport, apply_split_lists, match_annotations
from plantmodels.data.exports.shapes import PhotoAnnotation, Shape
from plantmodels.data.labels.columns import MISSING_VALUES
from plantmodels.data.labels.extra_columns import find_skip_reason, is_bookkeeping_header
from plantmodels.data.labels.healthy_classes import find_healthy_classes
from plantmodels.data.labels.multi_label import join_labels
from plantmodels.data.sources import FileReader, Source, format_path, is_image_path
from plantmodels.data.user_columns import (
    MAX_COLUMN_COUNT,
    normalize_column_name,
    normalize_column_value,
)

MAX_CACHED_PHOTOS = 2
# CVAT writes these for every shape.
TOOL_ATTRIBUTES = {"occluded", "rotation", "track_id", "keyframe", "outside", "z_order"}
UNASSIGNED_VALUES_PROBLEM = (
    "its attribute '{name}' is a list that does not say which box has which value, as in Label "
    "Studio's JSON-MIN and CSV; export the project as JSON"
)


def read_export(
    source: Source, boxes: Source | None = None, encoding: str | None = None
) -> MatchedExport:
    """Return the annotations of the photos of `source`, from `boxes` or else from `source`.

    Raises:
        PlantlabError: if `boxes` is given, and annotates no photo.
    """
    files = ExportReader(boxes or source, encoding, is_requested=bool(boxes)).parse_files()
    if not (files or boxes):
        return MatchedExport()
    photo_paths = list(filter(is_image_path, source.files))
    export = match_annotations(files, photo_paths, is_same_source=not boxes)
    if boxes and not export.annotations:
        raise PlantlabError(format_empty_export_error(boxes.origin, export))
    apply_split_lists(export, boxes or source)
    return export


def format_empty_export_error(origin: str, export: MatchedExport) -> str:
    """Return the message for the annotations `export` at `origin`, which describe no photo."""
    if not export.errors:
        return (
            f"{origin} has no boxes; give Pascal VOC, COCO, YOLO, CVAT, Label Studio or LabelMe "
            "annotations, or a CSV file with the columns file, xmin, ymin, xmax and ymax."
        )
    path, reason = min(export.errors.items())
    return (
        f"No annotation in {origin} can be used; {path}: {reason}. Export it again, together "
        "with its photos."
    )


def create_cropper_cache(photos: Mapping[str, FileReader]) -> Callable[[str], PhotoCropper]:
    """Return a thread-safe lookup of the cropper of each of `photos`, which keeps the latest."""
    lock = Lock()
    create_cropper = lru_cache(MAX_CACHED_PHOTOS)(lambda path: PhotoCropper(photos[path]))

    def get_cropper(path: str) -> PhotoCropper:
        with lock:
            return create_cropper(path)

    return get_cropper


def expand_source(
    source: Source,
    export: MatchedExport,
    label_attribute: str | None = None,
    unannotated_paths: Container[str] = (),
) -> Source:
    """Return `source` with a file for each box in place of its photo, and with `Source.export`.

    No photo is read until one of its crops is. `label_attribute` names the attribute that holds
    the classes, if the boxes' own labels do not. The photos at `unannotated_paths` are known to
    have no box, so any crops that the dataset has of them are superseded.
    """
    photos = {
        path: read
        for path, read in source.files.items()
        if path in export.annotations or path in unannotated_paths
    }
    contents = ExportContents(photos, rejected_files=dict(export.errors))
    get_cropper = create_cropper_cache(photos)
    names = {
        _clean_name(name)
        for annotation in export.annotations.values()
        for labels in (annotation.tags, *(shape.labels for shape in annotation.shapes))
        for name in labels
    }
    recorder = _ContentsRecorder(
        contents, set(find_healthy_classes(sorted(names))), label_attribute
    )

    def read_crop(crop: Crop) -> bytes:
        cropper = get_cropper(crop.photo_path)
        return cropper.encode_crop(cropper.locate_region(crop.region))

    files: dict[str, FileReader] = {}
    annotation_paths = {file.path for file in export.files.values()} | export.errors.keys()
    for photo_path, read_file in source.files.items():
        if photo_path in export.annotations:
            paths = recorder.record_photo(photo_path, export.annotations[photo_path])
            for path in paths:
                crop = contents.crops.get(path)
                files[path] = partial(read_crop, crop) if crop else read_file
            if export.splits[photo_path]:
                contents.splits.update(dict.fromkeys(paths, export.splits[photo_path]))
        elif is_image_path(photo_path) or photo_path not in annotation_paths:
            files[photo_path] = read_file
    contents.summary.extend(_summarize_export(export, contents, recorder.skipped_columns))
    return replace(source, files=files, export=contents)


class _ContentsRecorder:
    """Records each photo's crops, labels and columns in `contents`."""

    def __init__(
        self, contents: ExportContents, healthy_names: set[str], label_attribute: str | None
    ) -> None:
        self.contents = contents
        self.healthy_names = healthy_names
        self.label_attribute = label_attribute and normalize_column_name(label_attribute)
        self.skipped_columns: dict[str, str] = {}  # the reason, by name

    def record_photo(self, photo_path: str, annotation: PhotoAnnotation) -> list[str]:
        """Return the paths of the photo's crops, or its own if it has no box."""
        if not annotation.shapes:
            if annotation.tags or annotation.problem:
                self._record_image(
                    photo_path, annotation.tags, annotation.attributes, annotation.problem
                )
            return [photo_path]
        paths = []
        # Most tools give a box one label, so a leaf with two diseases has its box twice.
        shapes_by_region = group_by(annotation.shapes, lambda shape: shape.region)
        for number, (region, shapes) in enumerate(shapes_by_region.items(), 1):
            path = format_crop_path(photo_path, number)
            self.contents.crops[path] = Crop(photo_path, region)
            self._record_image(path, *_merge_shapes(shapes, annotation.attributes))
            paths.append(path)
        return paths

    def _record_image(
        self, path: str, labels: list[str], attributes: Mapping[str, Any], problem: str
    ) -> None:
        texts = {
            header: _format_value(value)
            for header, value in attributes.items()
            if isinstance(value, str | int | float)
        }
        if self.label_attribute:
            labels = []
            for header, value in attributes.items():
                if normalize_column_name(header) == self.label_attribute:
                    labels.append(texts.pop(header, ""))
                    if value and isinstance(value, list):
                        problem = problem or UNASSIGNED_VALUES_PROBLEM.format(name=header)
        names = list(dict.fromkeys(filter(None, map(_clean_name, labels))))
        if not names:
            subject = f"attribute '{self.label_attribute}'" if self.label_attribute else "label"
            problem = problem or f"its annotation has no {subject}"
        elif len(names) > 1 and self.healthy_names.intersection(names):
            problem = problem or f"it is labelled {' and '.join(names)}"
        if problem:
            self.contents.rejected_files[path] = problem
        else:
            self.contents.labels[path] = join_labels(names)
            self.contents.attributes[path] = texts
            self.contents.columns[path] = self._select_columns(texts)

    def _select_columns(self, attributes: Mapping[str, str]) -> dict[str, str]:
        columns: dict[str, str] = {}
        for header, text in attributes.items():
            name = normalize_column_name(header)
            if not name or name in TOOL_ATTRIBUTES or is_bookkeeping_header(header):
                continue
            reason = find_skip_reason(header, [text])
            if len(columns) == MAX_COLUMN_COUNT:
                reason = f"over the limit of {MAX_COLUMN_COUNT} columns"
            if reason:
                self.skipped_columns[name] = reason
            else:
                columns[name] = text
        return columns


def _merge_shapes(
    shapes: list[Shape], photo_attributes: Mapping[str, Any]
) -> tuple[list[str], dict[str, Any], str]:
    """Return the labels, the attributes and any problem of `shapes`, which have one region."""
    labels = sorted(label for shape in shapes for label in shape.labels)
    attributes = dict(photo_attributes)
    for shape in shapes:
        attributes.update(shape.attributes)
    return labels, attributes, max(shape.problem for shape in shapes)


def _format_value(value: str | float) -> str:
    text = normalize_column_value(str(value))
    return "" if text.lower() in MISSING_VALUES else text


def _clean_name(name: str) -> str:
    return format_path(str(name)).strip()


def _summarize_export(
    export: MatchedExport, contents: ExportContents, skipped_columns: Mapping[str, str]
) -> list[str]:
    format_counts = Counter(file.format.name for file in export.files.values())
    cropped_count = len({crop.photo_path for crop in contents.crops.values()})
    whole_count = len(contents.labels.keys() - contents.crops.keys())
    counts = [f"{len(contents.crops)} boxes in {cropped_count} photos"] if cropped_count else []
    if whole_count or not counts:
        counts.append(f"{whole_count} photos labelled whole")
    lines = [f"{' and '.join(format_counts)} annotations: {', and '.join(counts)}."]
    if export.repeated_paths:
        path = min(export.repeated_paths)
        lines.append(
            f"  {len(export.repeated_paths)} photos are in several annotation files, and take the "
            f"boxes of one, as {path} does of {export.files[path].path}; --boxes selects a file."
        )
    lines += [f"  Not kept: '{name}' ({reason})." for name, reason in skipped_columns.items()]
    return lines
