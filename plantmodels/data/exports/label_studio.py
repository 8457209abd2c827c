"""Parse Label Studio's JSON, JSON-MIN and CSV exports. Predictions and drafts are not read."""

import json
from contextlib import suppress
from typing import Any

from plantmodels.common.iterables import group_by
from plantmodels.data.crops import Region
from plantmodels.data.exports.shapes import (
    PhotoAnnotation,
    Shape,
    enclose_points,
    list_corners,
    list_ellipse_extremes,
    pair_coordinates,
    parse_frame,
    parse_number,
)
from plantmodels.data.labels.delimited import parse_delimited_text
from plantmodels.data.labels.headers import get_role
from plantmodels.data.labels.paths import has_image_suffix

Record = dict[str, Any]
LABEL_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "brushlabels", "labels")
BRUSH_PROBLEM = "it has only brush masks, which are not read; export it as COCO"


def parse_label_studio(text: str) -> list[PhotoAnnotation]:
    """Parse a JSON or JSON-MIN export."""
    records = json.loads(text)
    if all("data" in record for record in records):
        return list(map(_parse_task, records))
    return _parse_flat_records(records)


def parse_label_studio_csv(text: str) -> list[PhotoAnnotation]:
    """Parse a CSV export, which is JSON-MIN with the regions of a row in one cell."""

    def parse_cell(cell: str) -> Any:
        if cell.startswith('["'):  # the choices of several regions, or else plain text
            with suppress(ValueError):
                return json.loads(cell)
        return json.loads(cell) if cell.startswith("[{") else cell

    header, *rows = filter(None, parse_delimited_text("it", text))
    return _parse_flat_records(
        [dict(zip(header, map(parse_cell, row), strict=True)) for row in rows]
    )


def _parse_task(task: Record) -> PhotoAnnotation:
    """Return the ground truth of `task`, or else its latest annotation."""
    submitted = [item for item in task.get("annotations") or () if not item.get("was_cancelled")]
    submitted = [item for item in submitted if item.get("ground_truth")] or submitted
    submitted.sort(key=lambda item: item.get("updated_at") or "")
    candidates = [_parse_results(task["data"], item.get("result") or []) for item in submitted]
    return _select_annotation(candidates or [_parse_results(task["data"], [])])


def _parse_flat_records(records: list[Record]) -> list[PhotoAnnotation]:
    """Parse JSON-MIN, which has one record for each annotation, and one key for each control."""
    annotations = []
    for record in sorted(records, key=lambda record: record.get("updated_at") or ""):
        results = [
            {"id": index, "from_name": name, "value": value, **value}
            for name, values in record.items()
            if isinstance(values, list)
            for index, value in enumerate(values)
            if isinstance(value, dict) and "original_width" in value
        ]
        for result in results:  # the controls of one region repeat its coordinates
            result["id"] = _parse_region(result) or result["id"]
        annotations.append(_parse_results(record, results))
    annotations_by_photo = group_by(annotations, lambda annotation: annotation.reference)
    return list(map(_select_annotation, annotations_by_photo.values()))


def _select_annotation(annotations: list[PhotoAnnotation]) -> PhotoAnnotation:
    """Return the last of one photo's `annotations`. Those of a whole photo must agree."""
    annotation = annotations[-1]
    choices = sorted({";".join(item.tags) for item in annotations if item.tags})
    if len(choices) > 1 and not annotation.shapes:
        annotation.problem = f"its annotators label it {' and '.join(choices)}"
    return annotation


def _parse_results(data: Record, results: list[Record]) -> PhotoAnnotation:
    results = [result for result in results if result.get("value")]  # a relation has none
    references = [value for value in data.values() if has_image_suffix(str(value))]
    reference = data.get("image") or next(iter(references), "")
    attributes = {name: value for name, value in data.items() if value != reference}
    annotation = PhotoAnnotation(reference, attributes=attributes)
    photo_results = [result for result in results if result["value"].keys() == {"choices"}]
    annotation.tags, choices = _read_labels(photo_results)
    annotation.attributes |= choices

    # A region's geometry, labels and choices may be separate results, which then share an id.
    indexed_results = group_by(enumerate(results), lambda item: item[1].get("id", item[0]))
    for items in indexed_results.values():
        region_results = [result for _, result in items]
        region = _parse_region(region_results[0])
        if region:
            annotation.shapes.append(Shape(region, *_read_labels(region_results)))
    if annotation.shapes and len(photo_results) == 1:
        name = photo_results[0].get("from_name", "choice")
        annotation.attributes[name] = ";".join(annotation.tags)
    if not annotation.shapes and any("rle" in result["value"] for result in results):
        annotation.problem = BRUSH_PROBLEM
    return annotation


def _read_labels(results: list[Record]) -> tuple[list[str], dict[str, str]]:
    """Return the labels in `results`, and the values of the other controls by name.

    Without a Labels control, the labels are the only choices, or those named like a class column.
    """
    values = [result["value"] for result in results]
    labels = [name for value in values for key in LABEL_KEYS for name in value.get(key) or ()]
    choices = {
        result.get("from_name", "choice"): sorted(result["value"]["choices"])
        for result in results
        if "choices" in result["value"]
    }
    label_controls = [name for name in choices if len(choices) == 1 or get_role(name) == "label"]
    if not labels and len(label_controls) == 1:
        labels = choices.pop(label_controls[0])
    return labels, {name: ";".join(items) for name, items in choices.items()}


def _parse_region(result: Record) -> Region | None:
    """Return the region of `result`, whose coordinates are percentages of the photo's size."""
    value = result["value"]
    frame = parse_frame(result.get("original_width"), result.get("original_height"))
    width, height = frame or (1, 1)

    def scale_points(values: list[Any]) -> list[tuple[float, float]]:
        return [(x * width / 100, y * height / 100) for x, y in pair_coordinates(values)]

    degrees = parse_number(value.get("rotation") or 0)
    if "points" in value:
        points = scale_points([number for point in value["points"] for number in point])
    elif "radiusX" in value:
        center, radii = scale_points([value[key] for key in ("x", "y", "radiusX", "radiusY")])
        points = list_ellipse_extremes(center, radii, degrees)
    elif "height" in value:
        origin, size = scale_points([value[key] for key in ("x", "y", "width", "height")])
        points = list_corners(origin, size, degrees, pivot=origin)
    else:
        return None
    return enclose_points([(x / width, y / height) for x, y in points], frame, is_relative=True)
