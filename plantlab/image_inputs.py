"""Expand the argument of `Model.predict` into single images, each of which is read on demand."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from plantmodels.common.errors import PlantlabError


class InputImage(NamedTuple):
    """One image or crop. `read_bytes` returns its file, or raises `UnreadableImageError`."""

    read_bytes: Callable[[], bytes]
    path: str = ""
    box: tuple[int, int, int, int] | None = None
    box_label: str = ""


def list_image_inputs(images: Any) -> Iterator[InputImage]:
    """Yield each image of `images`, with a directory expanded into its files."""
    from plantmodels.data.decoding.encoding import encode_image
    from plantmodels.data.sources import format_path, read_file_bytes, walk_files

    if isinstance(images, str | os.PathLike):
        location = _to_path(images)
        for path in walk_files(location) if location.is_dir() else [location]:
            yield InputImage(partial(read_file_bytes, path), format_path(path))
    elif isinstance(images, bytes | bytearray | memoryview):
        yield InputImage(partial(bytes, images))
    elif hasattr(images, "read"):  # an open file, which would be iterated by line
        yield InputImage(partial(bytes, images.read()))
    elif not isinstance(images, Iterable) or getattr(images, "ndim", 0) in (2, 3):
        yield InputImage(partial(encode_image, images))
    else:  # also a batch of arrays, or a pandas column of paths
        for image in images:
            yield from list_image_inputs(image)


def list_box_inputs(images: Any, boxes: Path) -> Iterator[InputImage]:
    """Return the crop of each box that the annotations at `boxes` give the paths `images`."""
    from plantmodels.data.exports.photo_boxes import iterate_photo_boxes
    from plantmodels.data.sources import format_path

    is_single = isinstance(images, str) or not isinstance(images, Iterable)
    locations = [images] if is_single else list(images)
    if not all(isinstance(location, str | os.PathLike) for location in locations):
        raise PlantlabError("boxes are matched by file name, so every image must be a path.")
    photo_boxes = iterate_photo_boxes(map(_to_path, locations), _to_path(boxes))
    first_boxes = list(islice(photo_boxes, 1))  # raises now if the annotations are unusable
    return (
        InputImage(item.read_crop, format_path(item.photo_path), item.box, item.label)
        for item in chain(first_boxes, photo_boxes)
    )


def _to_path(location: str | os.PathLike[str]) -> Path:
    return Path(location).expanduser() if isinstance(location, str) else Path(location)
