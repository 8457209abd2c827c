"""Parse COCO, LabelMe and Create ML."""

import json
import math
from typing import Any

from plantmodels.data.exports.shapes import (
    PhotoAnnotation,
    Point,
    Shape,
    enclose_points,
    find_prediction_problem,
    list_corners,
    list_ellipse_extremes,
    pair_coordinates,
    parse_frame,
    parse_number,
)

LABELME_AREA_TYPES = ("rectangle", "polygon", "mask", "rotation", "oriented_rectangle")


def parse_coco(text: str) -> list[PhotoAnnotation]:
    """Parse a COCO file of instances. An annotation without a region labels its whole photo."""
    document = json.loads(text)
    names = {str(category["id"]): str(category["name"]) for category in document["categories"]}
    images = {str(image["id"]): image for image in document["images"]}
    annotations = {key: PhotoAnnotation(image["file_name"]) for key, image in images.items()}
    for item in document["annotations"]:
        image_id = str(item["image_id"])
        if image_id not in images:  # a subset of a dataset often keeps all its annotations
            continue
        label = names.get(str(item["category_id"]), "")
        points = _list_coco_points(item)
        if not points:
            annotations[image_id].tags.append(label)
            continue
        frame = parse_frame(images[image_id].get("width"), images[image_id].get("height"))
        attributes = item.get("attributes") or {}
        problem = find_prediction_problem(item, attributes)
        shape = Shape(enclose_points(points, frame), [label], attributes, problem)
        annotations[image_id].shapes.append(shape)
    return list(annotations.values())


def parse_labelme(text: str) -> list[PhotoAnnotation]:
    """Parse the LabelMe file of one photo. The photo's flags that are set are its classes."""
    document = json.loads(text)
    frame = parse_frame(document.get("imageWidth"), document.get("imageHeight"))
    tags = [name for name, is_set in (document.get("flags") or {}).items() if is_set]
    annotation = PhotoAnnotation(document.get("imagePath") or "", tags=tags)
    for shape in document["shapes"]:
        shape_type = shape.get("shape_type") or "polygon"
        points = pair_coordinates(value for point in shape["points"] for value in point)
        if shape_type == "circle":  # its center, and a point on its circumference
            radius = math.dist(*points)
            points = list_ellipse_extremes(points[0], (radius, radius))
        elif shape_type not in LABELME_AREA_TYPES:
            continue
        attributes = (shape.get("flags") or {}) | (shape.get("attributes") or {})
        region = enclose_points(points, frame)
        problem = find_prediction_problem(shape, attributes)
        annotation.shapes.append(Shape(region, [str(shape["label"] or "")], attributes, problem))
    return [annotation]


def parse_create_ml(text: str) -> list[PhotoAnnotation]:
    """Parse a Create ML file, whose boxes are given by their centers."""
    annotations = []
    for record in json.loads(text):
        annotation = PhotoAnnotation(record.get("image") or record["imagefilename"])
        for item in record.get("annotations") or record.get("annotation") or ():
            values = (item["coordinates"][key] for key in ("x", "y", "width", "height"))
            (x, y), (width, height) = pair_coordinates(values)
            corners = list_corners((x - width / 2, y - height / 2), (width, height))
            region = enclose_points(corners, None)
            problem = find_prediction_problem(item)
            annotation.shapes.append(Shape(region, [str(item["label"])], {}, problem))
        annotations.append(annotation)
    return annotations


def _list_coco_points(item: dict[str, Any]) -> list[Point]:
    polygons = item.get("segmentation")
    if any(item.get("bbox") or ()):
        origin, size = pair_coordinates(item["bbox"])
        # CVAT stores a rotated box as the upright one and an attribute.
        degrees = parse_number((item.get("attributes") or {}).get("rotation") or 0)
        return list_corners(origin, size, degrees)
    if isinstance(polygons, list):
        return [point for polygon in polygons for point in pair_coordinates(polygon)]
    return []
