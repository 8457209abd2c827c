"""Cut an elongated or large image into tiles, which show what the resized frame loses."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from plantmodels.config import DecodeSpec
from plantmodels.data.decoding.decoder import decode_image, open_image, resize_to_square

MIN_ELONGATED_ASPECT_RATIO = 1.25
MIN_LARGE_IMAGE_SIZE = 384  # pixels on the short side
MAX_TILES_ON_LONG_SIDE = 4
MAX_TILE_STRETCH = 1.15  # a tile may be this much longer than wide, if that saves a tile

Tiles = list[np.ndarray]  # the squares of one grid, which together cover the frame


class TiledImage(NamedTuple):
    """The squares, each (H, W, 3) uint8, that a model may predict on for one image."""

    frame: np.ndarray
    grids: list[Tiles]  # coarse to fine, each in row-major order


class Grid(NamedTuple):
    """The number of tiles along each side of an image."""

    short_side_count: int
    long_side_count: int


def plan_grids(data: bytes, spec: DecodeSpec) -> list[Grid]:
    """Return the grids of the image file `data`, coarse to fine, from its header alone.

    An elongated image has a grid of 1 x 2 to 1 x 4, and a large one a grid of 2 x 2 to 2 x 4, so
    no image has more than 12 tiles. With `center` framing, no image has any.
    """
    if spec.framing != "whole":
        return []
    short_side, long_side = sorted(open_image(data).size)
    aspect_ratio = long_side / short_side
    short_side_counts = []
    if aspect_ratio >= MIN_ELONGATED_ASPECT_RATIO:
        short_side_counts.append(1)
    if short_side >= MIN_LARGE_IMAGE_SIZE:
        short_side_counts.append(2)
    return [
        Grid(count, min(math.ceil(count * aspect_ratio / MAX_TILE_STRETCH), MAX_TILES_ON_LONG_SIDE))
        for count in short_side_counts
    ]


def decode_tiled_image(data: bytes, spec: DecodeSpec) -> TiledImage:
    """Decode `data` once, to its frame and its tiles.

    Raises:
        UnreadableImageError: if `data` cannot be decoded.
    """
    image = decode_image(data, spec.size)
    grids = [
        [resize_to_square(image.crop(box), spec) for box in _list_boxes(image, grid)]
        for grid in plan_grids(data, spec)
    ]
    return TiledImage(resize_to_square(image, spec), grids)


def decode_tiles(data: bytes, spec: DecodeSpec) -> list[Tiles]:
    """Return the tiles of each grid of `data`. An image without a grid is not decoded."""
    return decode_tiled_image(data, spec).grids if plan_grids(data, spec) else []


def _list_boxes(image: Image.Image, grid: Grid) -> list[tuple[int, int, int, int]]:
    row_count, column_count = grid if image.width >= image.height else reversed(grid)
    min_length = math.ceil(min(image.size) / grid.short_side_count)
    return [
        (left, top, right, bottom)
        for top, bottom in _list_intervals(image.height, row_count, min_length)
        for left, right in _list_intervals(image.width, column_count, min_length)
    ]


def _list_intervals(total_length: int, count: int, min_length: int) -> list[tuple[int, int]]:
    """Return `count` evenly spaced intervals that cover `total_length`, and may overlap."""
    length = max(min_length, math.ceil(total_length / count))
    starts = np.linspace(0, total_length - length, count).round().astype(int).tolist()
    return [(start, start + length) for start in starts]
