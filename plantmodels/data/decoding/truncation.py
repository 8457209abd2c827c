"""Detect truncated files that a codec would decode without an error."""

import hashlib
import io

from PIL import Image

from plantmodels.data.decoding.heif import is_heif, read_items

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
JPEG_END_MARKER = b"\xff\xd9"
# An interrupted download into a preallocated file leaves zeros. PNG files, and HEVC and AV1 images,
# end in a non-zero marker.
ZERO_TAIL = bytes(8)
CODED_ITEM_TYPES = (b"hvc1", b"av01")
# Arbitrary entropy-coded data, without the byte 0xFF that starts a marker
JPEG_FILLER = hashlib.shake_128().digest(4096).replace(b"\xff", b"")


def is_container_truncated(data: bytes) -> bool:
    """Return whether data that a HEIC, AVIF or PNG file declares is missing or zero-filled.

    libheif leaves the missing tiles of a HEIC image green.
    """
    if data.startswith(PNG_SIGNATURE):
        return data.endswith(ZERO_TAIL) and b"IEND" not in data
    if not is_heif(data):
        return False
    return any(
        end > len(data) or (item.type in CODED_ITEM_TYPES and data.endswith(ZERO_TAIL, start, end))
        for item in read_items(data)
        for start, end in item.extents
    )


def is_jpeg_scan_truncated(data: bytes, image: Image.Image) -> bool:
    """Return whether the JPEG file `data`, loaded as `image`, ends before its last block.

    Recovery tools and failing cameras append an end marker to a truncated scan, and libjpeg leaves
    the missing blocks mid-gray. Only then does data inserted before the marker change the pixels.
    """
    if image.getpixel((image.width - 1, image.height - 1)) not in (128, (128, 128, 128)):
        return False
    scan_data = data.rpartition(JPEG_END_MARKER)[0]
    if not scan_data:
        return False
    try:
        return _decode_preview(data) != _decode_preview(scan_data + JPEG_FILLER + JPEG_END_MARKER)
    except OSError:  # the decoder consumed the filler
        return True


def _decode_preview(data: bytes) -> bytes:
    image = Image.open(io.BytesIO(data), formats=["JPEG"])
    image.draft(None, (1, 1))
    return image.tobytes()
