"""Write annotations in each tool's export format. A box is (label, left, top, right, bottom)."""

import json

from tests.support.images import create_textured_image, encode_image

WIDTH = 100
HEIGHT = 50
BOXES = [("rust", 10, 5, 40, 45), ("scab", 50, 10, 90, 30)]
CLASSES = ["rust", "scab"]


def create_photo(seed=0):
    return encode_image(create_textured_image((WIDTH, HEIGHT), seed), "PNG")


def format_voc(boxes=BOXES, size=(WIDTH, HEIGHT), name="a.png"):
    objects = "".join(
        f"<object><name>{label}</name><bndbox><xmin>{left + 1}</xmin><ymin>{top + 1}</ymin>"
        f"<xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>"
        for label, left, top, right, bottom in boxes
    )
    return (
        f"<annotation><filename>{name}</filename><size><width>{size[0]}</width>"
        f"<height>{size[1]}</height></size>{objects}</annotation>"
    )


def format_yolo(boxes=BOXES):
    return "".join(
        f"{CLASSES.index(label)} {(left + right) / 2 / WIDTH} {(top + bottom) / 2 / HEIGHT} "
        f"{(right - left) / WIDTH} {(bottom - top) / HEIGHT}\r\n"
        for label, left, top, right, bottom in boxes
    )


def format_coco(boxes=BOXES, name="a.png"):
    annotations = [
        {"image_id": 7, "category_id": CLASSES.index(label), "bbox": [x, y, right - x, bottom - y]}
        for label, x, y, right, bottom in boxes
    ]
    document = {
        "images": [{"id": 7, "file_name": name, "width": WIDTH, "height": HEIGHT}],
        "categories": [{"id": index, "name": name} for index, name in enumerate(CLASSES)],
        "annotations": annotations,
    }
    return json.dumps(document)


def format_cvat(elements):
    image = f'<image id="0" name="a.png" width="{WIDTH}" height="{HEIGHT}">{elements}</image>'
    return f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>{image}</annotations>'


def format_label_studio(*values, **data):
    """Return a task with one result for each of `values`. Its `id` links results, if given."""
    results = [
        {
            "id": value.pop("id", index),
            "from_name": value.pop("from_name", "label"),
            "original_width": WIDTH,
            "original_height": HEIGHT,
            "value": value,
        }
        for index, value in enumerate(map(dict, values))
    ]
    data["image"] = "/data/upload/3/0a1b2c3d-a.png"
    return json.dumps([{"data": data, "annotations": [{"result": results}]}])
