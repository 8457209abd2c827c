"""Read EXIF values, tolerating wrong types in them and in adjacent entries."""

import re
import struct
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from PIL import ExifTags, Image

EXIF_HEADER = b"Exif\0\0"
# An `Image.info` key for an AVIF file's own EXIF, since "exif" holds the container's orientation
DETACHED_EXIF = "detached_exif"
TRANSPOSE_METHODS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
TIMESTAMP_PATTERN = re.compile(r"(\d{4})\D(\d\d?)\D(\d\d?)\D+(\d\d?)\D(\d\d?)\D(\d\d?)")
# `struct` formats of the TIFF types SHORT, LONG, SSHORT and SLONG
INTEGER_FORMATS = {3: "H", 4: "I", 8: "h", 9: "i"}
BYTE_TYPES = (1, 2, 7)  # BYTE, ASCII, UNDEFINED
ENTRY_BYTES = 12


def read_transpose_method(image: Image.Image) -> Image.Transpose | None:
    """Return the transposition that makes the loaded `image` upright, if it needs one."""
    if image.format == "HEIF":  # libheif has applied the container's, which overrides EXIF
        return None
    value = _read_value(image, image.info.get("exif"), ExifTags.Base.Orientation)
    if isinstance(value, tuple):
        value = next(filter(None, value), None)
    if isinstance(value, bytes | str):
        character = _convert_to_text(value).strip("\0 ")[:1]
        value = int(character) if character.isdecimal() else ord(character or "\0")
    return TRANSPOSE_METHODS.get(value)


def read_capture_time(image: Image.Image) -> float | None:
    """Return DateTimeOriginal in seconds, with the camera's clock taken as UTC."""
    block = image.info.get(DETACHED_EXIF) or image.info.get("exif")
    tag = ExifTags.Base.DateTimeOriginal
    value = _read_value(image, block, ExifTags.IFD.Exif, tag) or _read_value(image, block, tag)
    match = TIMESTAMP_PATTERN.search(_convert_to_text(value))
    if not match:
        return None
    try:
        year, month, day, hour, minute, second = map(int, match.groups())
        return datetime(year, month, day, hour, minute, second, tzinfo=UTC).timestamp()
    except ValueError:  # such as the zeros of a clock that was never set
        return None


def has_adobe_rgb_index(image: Image.Image) -> bool:
    """Return whether a camera marked `image` as Adobe RGB (DCF 2.0), with no embedded profile."""
    block = image.info.get("exif")
    if not block or b"R03" not in block:
        return False
    path = ExifTags.IFD.Exif, ExifTags.IFD.Interop, ExifTags.Interop.InteropIndex
    return _convert_to_text(_read_value(image, block, *path)).startswith("R03")


def _read_value(image: Image.Image, block: bytes | None, *path: int) -> Any:
    """Return the value at `path`, which is subdirectory tags and then the value's own tag.

    Pillow abandons a directory at its first malformed entry, so the EXIF `block` is searched
    directly. Pillow supplies rarer types, and what is stored in TIFF tags, PNG text or XMP.
    """
    with suppress(struct.error):
        value = _find_value(block.removeprefix(EXIF_HEADER), path) if block else None
        if value is not None:
            return value
    with suppress(Exception):  # Pillow's parser raises SyntaxError, TypeError and others
        exif = image.getexif()
        return (exif.get_ifd(path[-2]) if len(path) > 1 else exif).get(path[-1])
    return None


def _find_value(tiff: bytes, path: tuple[int, ...]) -> int | bytes | None:
    """Return the integer or byte string at the tag `path` in `tiff`; None for any other type."""
    byte_order = "<" if tiff.startswith(b"II") else ">"
    (offset,) = struct.unpack_from(f"{byte_order}I", tiff, 4)
    for expected_tag in path:
        (entry_count,) = struct.unpack_from(f"{byte_order}H", tiff, offset)
        for start in range(offset + 2, offset + 2 + ENTRY_BYTES * entry_count, ENTRY_BYTES):
            tag, value_type, count, offset = struct.unpack_from(f"{byte_order}HHII", tiff, start)
            if tag == expected_tag:
                break
        else:
            return None
    inline_offset = start + 8  # a value of up to four bytes is stored in place of its offset
    if value_type in INTEGER_FORMATS and count == 1:
        return struct.unpack_from(byte_order + INTEGER_FORMATS[value_type], tiff, inline_offset)[0]
    if value_type in BYTE_TYPES:
        value_offset = inline_offset if count <= 4 else offset
        return tiff[value_offset : value_offset + count]
    return None


def _convert_to_text(value: Any) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)
