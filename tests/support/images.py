"""Image files for tests, well-formed and malformed."""

import io
import struct

import numpy as np
from PIL import ExifTags, Image
from pillow_heif import register_heif_opener

# TIFF field types
BYTE = 1
ASCII = 2
SHORT = 3
LONG = 4
RATIONAL = 5
UNDEFINED = 7
TYPE_SIZES = {SHORT: 2, LONG: 4, RATIONAL: 8}


def encode_image(image, image_format, **options):
    """Return `image` as a file in `image_format`, saved with Pillow's `options`."""
    register_heif_opener()
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def create_textured_image(size=(96, 64), seed=0):
    """Return a smooth random RGB image, which survives lossy compression."""
    noise = np.random.default_rng(seed).integers(0, 256, (6, 9, 3), dtype=np.uint8)
    return Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC)


def create_truncated_heic():
    """Return a HEIC file without its last bytes."""
    return encode_image(create_textured_image(), "HEIF")[:-20]


def encode_exif(entries):
    """Return an EXIF block for `{tag: (type, payload)}`; a dict value is a subdirectory."""
    return b"Exif\0\0II*\0" + struct.pack("<I", 8) + _encode_directory(entries, 8)


def encode_exif_with_capture_time(entries, capture_time=(ASCII, b"2024:05:06 07:08:09\0")):
    """Return an EXIF block for `entries`, with `capture_time` as DateTimeOriginal."""
    return encode_exif(
        entries | {ExifTags.IFD.Exif: {ExifTags.Base.DateTimeOriginal: capture_time}}
    )


def _encode_directory(entries, offset):
    table = struct.pack("<H", len(entries))
    heap = b""
    heap_offset = offset + 2 + 12 * len(entries) + 4
    for tag, entry in sorted(entries.items()):
        pointer = heap_offset + len(heap)
        if isinstance(entry, dict):
            table += struct.pack("<HHII", tag, LONG, 1, pointer)
            heap += _encode_directory(entry, pointer)
            continue
        value_type, payload = entry
        table += struct.pack("<HHI", tag, value_type, len(payload) // TYPE_SIZES.get(value_type, 1))
        if len(payload) <= 4:
            table += payload.ljust(4, b"\0")
        else:
            table += struct.pack("<I", pointer)
            heap += payload
    return table + bytes(4) + heap
