"""Cut an annotated region out of a photo, for ingestion, training and prediction alike."""

import hashlib
import io
import json
import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from PIL import Image

from plantmodels.data.decoding.decoder import (
    MAX_PIXELS,
    UnreadableImageError,
    decode_image,
    open_image,
)
from plantmodels.data.decoding.exif import read_transpose_method

Bounds = tuple[float, float, float, float]  # left, top, right, bottom
PixelBox = tuple[int, int, int, int]  # likewise, in the upright photo; right and bottom exclusive

MIN_CROP_SIZE = 8  # pixels per side
MAX_CROP_SIZE = 1024  # a larger crop is scaled down
MIN_VISIBLE_FRACTION = 0.5  # of a box's area
ASPECT_RATIO_TOLERANCE = 0.02
# Where each transposition that swaps the axes moves a point, in fractions of the image's size
AXIS_SWAPS: dict[Image.Transpose | None, Callable[[float, float], tuple[float, float]]] = {
    Image.Transpose.TRANSPOSE: lambda x, y: (y, x),
    Image.Transpose.ROTATE_270: lambda x, y: (1 - y, x),
    Image.Transpose.TRANSVERSE: lambda x, y: (1 - y, 1 - x),
    Image.Transpose.ROTATE_90: lambda x, y: (y, 1 - x),
}


class Region(NamedTuple):
    """The bounds of a box or a polygon, as an annotation file states them."""

    bounds: Bounds
    frame: tuple[float, float] | None = None  # the width and height that it gives for the photo
    is_relative: bool = False  # whether `bounds` are fractions of the photo's size, or pixels

    def get_key(self, photo_sha256: str) -> str:
        """Return a hash that identifies this region of the photo `photo_sha256`."""
        return hashlib.sha256(json.dumps([photo_sha256, *self]).encode()).hexdigest()[:16]


class Crop(NamedTuple):
    """A region of the photo at `photo_path` in a source."""

    photo_path: str
    region: Region


@dataclass(frozen=True)
class ExportContents:
    """What an annotation tool's export specifies. Each mapping is keyed by a path in its source."""

    photos: Mapping[str, Callable[[], bytes]]  # the readers of the photos that it covers
    crops: dict[str, Crop] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)  # of crops, and of photos labeled whole
    columns: dict[str, dict[str, str]] = field(default_factory=dict)
    # The scalar attributes by their original names, including those that are not columns
    attributes: dict[str, dict[str, str]] = field(default_factory=dict)
    leaf_ids: dict[str, str] = field(default_factory=dict)
    domains: dict[str, str] = field(default_factory=dict)
    splits: dict[str, str] = field(default_factory=dict)
    directory_labeled_paths: set[str] = field(default_factory=set)  # whole, in class directories
    rejected_files: dict[str, str] = field(default_factory=dict)  # the reasons
    summary: list[str] = field(default_factory=list)  # lines for the user

    def get_photo_path(self, path: str) -> str:
        """Return the path of the photo of the crop `path`, or `path` if it is not a crop."""
        return self.crops[path].photo_path if path in self.crops else path


def format_crop_path(photo_path: str, number: int) -> str:
    """Return the path of a photo's crop, counting from 1."""
    return f"{photo_path}#{number}.bmp"


def get_photo_path(crop_path: str) -> str:
    """Return the argument of `format_crop_path` that gave `crop_path`."""
    return crop_path.rpartition("#")[0]


class PhotoCropper:
    """Crops one photo, which it reads and decodes at most once. It is thread-safe.

    Its methods raise `UnreadableImageError` if the photo or the region is unusable.
    """

    def __init__(self, read_photo: Callable[[], bytes]) -> None:
        self._read_photo = read_photo
        self._lock = threading.RLock()
        self._data: bytes | None = None
        self._image: Image.Image | None = None
        self._geometry: tuple[tuple[int, int], Image.Transpose | None] | None = None

    def locate_region(self, region: Region) -> PixelBox:
        """Return the pixels of `region` in the upright photo, clipped to its edges."""
        with self._lock:
            self._geometry = self._geometry or self._read_geometry()
        size, transpose_method = self._geometry
        return _clip_bounds(_convert_to_pixels(region, size, transpose_method), size)

    def encode_crop(self, box: PixelBox) -> bytes:
        """Return `box` as a BMP file, which is lossless and the same for the same pixels."""
        crop = self._decode_photo().crop(box)
        crop.thumbnail((MAX_CROP_SIZE, MAX_CROP_SIZE), Image.Resampling.BILINEAR)
        buffer = io.BytesIO()
        crop.save(buffer, "BMP")
        return buffer.getvalue()

    def _read_data(self) -> bytes:
        if self._data is None:
            self._data = self._read_photo()
        return self._data

    def _decode_photo(self) -> Image.Image:
        with self._lock:
            if self._image is None:
                self._image = decode_image(self._read_data(), MAX_PIXELS)  # never reduced
            return self._image

    def _read_geometry(self) -> tuple[tuple[int, int], Image.Transpose | None]:
        """Return the upright size, and the transposition that makes the stored pixels upright."""
        header = open_image(self._read_data())
        if header.format not in (
            "JPEG",
            "MPO",
        ):  # other codecs may apply the orientation themselves
            return self._decode_photo().size, read_transpose_method(header)
        method = read_transpose_method(header)
        return (header.height, header.width) if method in AXIS_SWAPS else header.size, method


def _convert_to_pixels(
    region: Region, size: tuple[int, int], transpose_method: Image.Transpose | None
) -> Bounds:
    """Return the bounds of `region` in the upright photo of `size`.

    A frame with the photo's aspect ratio means that the photo was resized after annotation. One
    with the inverse ratio means that the tool ignored the EXIF orientation. Any other is wrong.
    """
    width, height = size
    frame_width, frame_height = region.frame or size

    def has_frame_ratio(ratio: float) -> bool:
        return math.isclose(frame_width / frame_height, ratio, rel_tol=ASPECT_RATIO_TOLERANCE)

    is_transposed = not has_frame_ratio(width / height) and has_frame_ratio(height / width)
    mismatch = (
        f"it was annotated as {frame_width:g}x{frame_height:g}, but the photo is {width}x{height}"
    )
    if is_transposed and transpose_method not in AXIS_SWAPS:
        raise UnreadableImageError(f"{mismatch}, and may have been rotated since")
    left, top, right, bottom = region.bounds
    if not region.is_relative:
        if not (is_transposed or has_frame_ratio(width / height)):
            if right > width + 1 or bottom > height + 1:
                raise UnreadableImageError(f"{mismatch}, which does not contain its box")
            return region.bounds
        left, right = left / frame_width, right / frame_width
        top, bottom = top / frame_height, bottom / frame_height
    if is_transposed:
        move_point = AXIS_SWAPS[transpose_method]
        corners = (move_point(left, top), move_point(right, bottom))
        (left, right), (top, bottom) = map(sorted, zip(*corners, strict=True))
    return left * width, top * height, right * width, bottom * height


def _clip_bounds(bounds: Bounds, size: tuple[int, int]) -> PixelBox:
    left, top, right, bottom = (
        round(min(max(value, 0), limit)) for value, limit in zip(bounds, size * 2, strict=True)
    )
    full_width = bounds[2] - bounds[0]
    full_height = bounds[3] - bounds[1]
    is_clipped = (right - left) * (bottom - top) < MIN_VISIBLE_FRACTION * full_width * full_height
    if is_clipped and min(full_width, full_height) >= MIN_CROP_SIZE:
        raise UnreadableImageError("most of its box is outside the photo")
    if min(right - left, bottom - top) < MIN_CROP_SIZE:
        raise UnreadableImageError(f"its box is under {MIN_CROP_SIZE} pixels wide or high")
    return left, top, right, bottom
