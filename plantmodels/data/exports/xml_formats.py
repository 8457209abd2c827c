"""Parse Pascal VOC and CVAT for images."""

import re
from xml.etree import ElementTree

from plantmodels.data.exports.shapes import (
    Frame,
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

Element = ElementTree.Element
BARE_AMPERSAND_PATTERN = re.compile(r"&(?!(?:amp|lt|gt|quot|apos|#\w+);)")


def parse_voc(text: str) -> list[PhotoAnnotation]:
    """Parse the Pascal VOC file of one photo."""
    root = _parse_xml(text)
    frame = parse_frame(root.findtext("size/width"), root.findtext("size/height"))
    annotation = PhotoAnnotation(root.findtext("filename", "").strip())
    for element in root.findall("object"):
        box = element.find("bndbox")
        if box is None:
            continue
        corners = pair_coordinates(box.findtext(tag) for tag in ("xmin", "ymin", "xmax", "ymax"))
        region = enclose_points(corners, frame)
        left, top, right, bottom = region.bounds
        # VOC numbers pixels from 1, and includes the last.
        region = region._replace(bounds=(left - 1, top - 1, right, bottom))
        attributes = {
            attribute.findtext("name", ""): attribute.findtext("value")
            for attribute in element.findall("attributes/attribute")
        }
        problem = find_prediction_problem({child.tag: child.text for child in element}, attributes)
        annotation.shapes.append(Shape(region, [element.findtext("name", "")], attributes, problem))
    return [annotation]


def parse_cvat(text: str) -> list[PhotoAnnotation]:
    """Parse the `annotations.xml` of a CVAT task, job or project."""
    root = _parse_xml(text)
    if root.find("track") is not None:
        raise ValueError("it has video tracks; export it as 'CVAT for images'")
    return list(map(_parse_cvat_image, root.findall("image")))


def _parse_cvat_image(image: Element) -> PhotoAnnotation:
    frame: Frame = parse_frame(image.get("width"), image.get("height"))
    annotation = PhotoAnnotation(image.attrib["name"], split=image.get("subset", ""))
    for element in image:
        label = element.get("label", "")
        attributes = {item.get("name", ""): item.text for item in element.findall("attribute")}
        points = _list_cvat_points(element)
        if points:
            region = enclose_points(points, frame)
            problem = find_prediction_problem(attributes)
            annotation.shapes.append(Shape(region, [label], attributes, problem))
        elif element.tag == "tag":
            annotation.tags.append(label)
            annotation.attributes |= attributes
    return annotation


def _list_cvat_points(element: Element) -> list[Point]:
    """Return points that span the shape `element`; none if it has no area, as a polyline has."""

    def read_point(x_name: str, y_name: str) -> Point:
        return parse_number(element.attrib[x_name]), parse_number(element.attrib[y_name])

    degrees = parse_number(element.get("rotation", 0))
    match element.tag:
        case "box":
            left, top = read_point("xtl", "ytl")
            right, bottom = read_point("xbr", "ybr")
            return list_corners((left, top), (right - left, bottom - top), degrees)
        case "polygon":
            return pair_coordinates(re.split("[,;]", element.attrib["points"]))
        case "ellipse":
            return list_ellipse_extremes(read_point("cx", "cy"), read_point("rx", "ry"), degrees)
        case "mask":
            return list_corners(read_point("left", "top"), read_point("width", "height"))
    return []


def _parse_xml(text: str) -> Element:
    if "<!ENTITY" in text:  # entities can expand without bound, and no tool writes any
        raise ValueError("it declares XML entities")
    try:
        # Scripts that write VOC from a template leave the `&` of a file name unescaped.
        return ElementTree.fromstring(BARE_AMPERSAND_PATTERN.sub("&amp;", text.strip()))
    except ElementTree.ParseError as error:
        raise ValueError(str(error)) from error
