"""Images that any browser can show: upright sRGB JPEG files, with no metadata."""

import io

from plantmodels.data.decoding.decoder import decode_image

MAX_SIDES = {"preview": 1600, "zoom": 4096}  # in pixels, by the name in the URL
JPEG_QUALITY = 90


def encode_preview(data: bytes, max_side: int) -> bytes:
    """Re-encode the image file `data`. Raises `UnreadableImageError` if it cannot be decoded."""
    image = decode_image(data, max_side // 2)  # decodes at twice the size that it is given
    image.thumbnail((max_side, max_side))
    image.info.clear()  # Pillow would copy a comment and XMP, which may have the GPS position
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=JPEG_QUALITY)
    return buffer.getvalue()
