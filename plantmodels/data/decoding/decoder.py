"""Decode file bytes to upright sRGB pixels, for ingestion, training and prediction alike."""

import hashlib
import io
import warnings
from functools import cache

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from plantmodels.common.errors import PlantlabError
from plantmodels.config import DecodeSpec
from plantmodels.data.decoding.color import convert_to_srgb, read_color_profile
from plantmodels.data.decoding.exif import read_capture_time, read_transpose_method
from plantmodels.data.decoding.metadata import strip_metadata
from plantmodels.data.decoding.pixels import normalize_pixels
from plantmodels.data.decoding.truncation import is_container_truncated, is_jpeg_scan_truncated

# Part of every cache file's name. Increment it when the same bytes decode to different pixels.
DECODER_VERSION = 2
MAX_PIXELS = 120_000_000
# An allowlist, so that Pillow's other plug-ins, one of which runs Ghostscript, never parse input.
SUPPORTED_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "HEIF", "AVIF")
PLACEHOLDER_SIZE = 64
MIN_OVERSAMPLING_FACTOR = 2  # of a reduced image, over the size that it is then resized to
_TOO_MANY_PIXELS_REASON = f"more than {MAX_PIXELS // 10**6} megapixels"
_TRUNCATED_REASON = "damaged image (the file is truncated)"


class UnreadableImageError(PlantlabError):
    """A file cannot be read or decoded. The message is a short reason that fits a table cell."""


def open_image(data: bytes) -> Image.Image:
    """Parse the header of the image file `data`, without decoding its pixels.

    Raises:
        UnreadableImageError: if `data` is empty, truncated, not an image or above `MAX_PIXELS`.
    """
    _configure_pillow()
    if not data:
        raise UnreadableImageError("empty file")
    try:
        if is_container_truncated(data):
            raise UnreadableImageError(_TRUNCATED_REASON)
        image = _open_with_metadata_fallback(data)
    except UnreadableImageError:
        raise
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(_TOO_MANY_PIXELS_REASON) from error
    except UnidentifiedImageError as error:
        raise UnreadableImageError("not an image") from error
    except Exception as error:
        raise UnreadableImageError(f"damaged image ({error})") from error
    if image.width * image.height > MAX_PIXELS:
        raise UnreadableImageError(_TOO_MANY_PIXELS_REASON)
    return image


def decode_image(data: bytes, decode_size: int) -> Image.Image:
    """Decode `data` to an upright, uncropped sRGB image.

    A large image may be reduced, but not below twice `decode_size`, so that resizing the result
    to `decode_size` loses no detail.

    Raises:
        UnreadableImageError: if `data` cannot be decoded.
    """
    image = open_image(data)
    min_size = MIN_OVERSAMPLING_FACTOR * decode_size
    try:
        image.draft("RGB", (min_size, min_size))  # DCT scaling makes a large JPEG cheap to decode
        image.load()
        if image.format == "JPEG" and is_jpeg_scan_truncated(data, image):
            raise UnreadableImageError(_TRUNCATED_REASON)
        transpose_method = read_transpose_method(image)
        profile = read_color_profile(image, data)
        image = convert_to_srgb(normalize_pixels(image, min_size), profile)
        return image if transpose_method is None else image.transpose(transpose_method)
    except UnreadableImageError:
        raise
    except Exception as error:  # Pillow's codecs share no exception type
        raise UnreadableImageError(f"damaged image ({error})") from error


def decode_square(data: bytes, spec: DecodeSpec) -> np.ndarray:
    """Decode `data` to a uint8 array of shape `(spec.size, spec.size, 3)`."""
    return resize_to_square(decode_image(data, spec.size), spec)


def resize_to_square(image: Image.Image, spec: DecodeSpec) -> np.ndarray:
    """Convert the decoded `image` to a uint8 array of shape `(spec.size, spec.size, 3)`."""
    shape = (spec.size, spec.size)
    if spec.framing == "whole":
        return np.asarray(image.resize(shape, Image.Resampling.BILINEAR))
    return np.asarray(ImageOps.fit(image, shape, Image.Resampling.BILINEAR))


def get_capture_time(data: bytes) -> float | None:
    """Return the EXIF capture time of `data` in seconds by the camera's clock, if it has one."""
    return read_capture_time(open_image(data))


def find_decode_error(data: bytes) -> str | None:
    """Return the reason why `data` cannot be decoded, or None if it can."""
    try:
        decode_image(data, PLACEHOLDER_SIZE)
    except UnreadableImageError as error:
        return str(error)
    return None


def create_placeholder(data: bytes) -> bytes:
    """Return a PNG file to substitute for `data`, a stored image that cannot be decoded.

    It is noise seeded by `data`, so it resembles no class and is no other image's duplicate.
    """
    noise = hashlib.shake_128(data).digest(3 * PLACEHOLDER_SIZE**2)
    buffer = io.BytesIO()
    Image.frombytes("RGB", (PLACEHOLDER_SIZE, PLACEHOLDER_SIZE), noise).save(buffer, "PNG")
    return buffer.getvalue()


def replace_if_unreadable(data: bytes) -> bytes:
    """Return the stored image `data`, or the placeholder that the pixel cache has for it."""
    return create_placeholder(data) if find_decode_error(data) else data


@cache
def _configure_pillow() -> None:
    from pillow_heif import register_heif_opener

    register_heif_opener()
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    # This plug-in parses the EXIF of every format, and warns about each malformed tag.
    warnings.filterwarnings("ignore", category=UserWarning, module="PIL.TiffImagePlugin")


def _open_with_metadata_fallback(data: bytes) -> Image.Image:
    """Open `data`. If Pillow cannot parse it, retry without its metadata."""
    try:
        return Image.open(io.BytesIO(data), formats=SUPPORTED_FORMATS)
    except Exception:
        stripped_data, info = strip_metadata(data)
        if stripped_data == data:
            raise
    image = Image.open(io.BytesIO(stripped_data), formats=SUPPORTED_FORMATS)
    image.info.update(info)
    return image
