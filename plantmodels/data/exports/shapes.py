"""The form to which every export format is parsed."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from plantmodels.data.crops import Region

Point = tuple[float, float]
Frame = tuple[float, float] | None
PREDICTION_PROBLEM = "its box has a confidence, and a model's predictions are never used as labels"
CONFIDENCE_KEYS = ("confidence", "conf")
MAX_RATING = 10  # a greater confidence is a percentage


class Shape(NamedTuple):
    """One box or polygon."""

    region: Region
    labels: Sequence[str]
    attributes: Mapping[str, Any]
    problem: str = ""  # why it cannot be a training example, though it can be classified


@dataclass
class PhotoAnnotation:
    """What one annotation file specifies for one photo."""

    reference: str  # the photo's name, path or URL; may be empty in a file named after its photo
    shapes: list[Shape] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)  # the classes of the whole photo
    attributes: dict[str, Any] = field(default_factory=dict)
    split: str = ""  # as the file spells it
    problem: str = ""  # why the photo cannot be labeled


def parse_number(value: Any) -> float:
    """Return `value` as a finite number. Text may have a decimal comma."""
    try:
        number = float(value.replace(",", ".") if isinstance(value, str) else value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"the coordinate {value!r} is not a finite number")
    return number


def find_prediction_problem(*records: Mapping[str, Any]) -> str:
    """Return `PREDICTION_PROBLEM` if the fields `records` of a box have a model's confidence.

    Some tools write 0 or 1 for a person's annotation, and a `score` above 1 is a rating.
    """
    for record in records:
        for name, value in record.items():
            key = str(name).strip().lower().removeprefix("box_").removeprefix("bbox_")
            if key not in (*CONFIDENCE_KEYS, "score"):
                continue
            with suppress(ValueError):
                number = parse_number(value)
                if 0 < number < 1 or (key in CONFIDENCE_KEYS and number > MAX_RATING):
                    return PREDICTION_PROBLEM
    return ""


def parse_frame(width: Any, height: Any) -> Frame:
    """Return the size that a file gives for a photo, or None if it is missing or zero."""
    try:
        frame = parse_number(width), parse_number(height)
    except ValueError:
        return None
    return frame if min(frame) > 0 else None


def pair_coordinates(values: Iterable[Any]) -> list[Point]:
    """Return the points in the flat sequence `x, y, x, y, ...`."""
    numbers = list(map(parse_number, values))
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def enclose_points(points: Iterable[Point], frame: Frame, is_relative: bool = False) -> Region:
    """Return the smallest upright region that contains `points`."""
    x_values, y_values = zip(*points, strict=True)
    return Region((min(x_values), min(y_values), max(x_values), max(y_values)), frame, is_relative)


def list_corners(
    origin: Point, size: Point, degrees: float = 0, pivot: Point | None = None
) -> list[Point]:
    """Return the corners of a box, rotated clockwise about `pivot`, by default its center."""
    (left, top), (width, height) = origin, size
    corners = [(x, y) for x in (left, left + width) for y in (top, top + height)]
    if not degrees:
        return corners
    center = complex(*(pivot or (left + width / 2, top + height / 2)))
    rotation = complex(math.cos(math.radians(degrees)), math.sin(math.radians(degrees)))
    rotated_corners = (center + (complex(*corner) - center) * rotation for corner in corners)
    return [(corner.real, corner.imag) for corner in rotated_corners]


def list_ellipse_extremes(center: Point, radii: Point, degrees: float = 0) -> list[Point]:
    """Return two opposite corners of the upright box around a rotated ellipse."""
    cosine = math.cos(math.radians(degrees))
    sine = math.sin(math.radians(degrees))
    half_width = math.hypot(radii[0] * cosine, radii[1] * sine)
    half_height = math.hypot(radii[0] * sine, radii[1] * cosine)
    return [(center[0] + sign * half_width, center[1] + sign * half_height) for sign in (-1, 1)]
