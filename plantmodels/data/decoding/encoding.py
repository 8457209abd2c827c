"""Encode an image that is in memory, so that the one decoder prepares it like any file."""

import io
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from plantmodels.data.decoding.decoder import UnreadableImageError


def encode_image(image: Any) -> bytes:
    """Return a lossless file of `image`: a Pillow image, or an array (H, W) or (H, W, 1|3|4).

    Raises:
        UnreadableImageError: `image` is neither, or its values have an unknown range.
    """
    buffer = io.BytesIO()
    try:
        if not isinstance(image, Image.Image):
            image = _convert_array(np.asarray(image))
        if image.has_transparency_data:  # TIFF drops a palette's transparency
            image = image.convert("RGBA")
        icc_profile = image.info.get("icc_profile")
        # A plain copy has none of the tags or the compression of the file that it came from.
        upright_image = ImageOps.exif_transpose(image).copy()
        upright_image.info = {}
        upright_image.save(buffer, "TIFF", icc_profile=icc_profile)
    except (OSError, ValueError) as error:  # Pillow reads a file lazily
        raise UnreadableImageError(str(error)) from error
    return buffer.getvalue()


def _convert_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise UnreadableImageError(
            f"an array of shape {array.shape}; give (height, width, 3) in RGB order"
        )
    if array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1:
        array = (array * 255).round()
    elif array.dtype.kind not in "iu" or array.min() < 0 or array.max() > 255:
        raise UnreadableImageError(
            f"an array of {array.dtype} outside the known ranges; give integers from 0 to 255, "
            "or floats from 0 to 1"
        )
    return Image.fromarray(array.astype(np.uint8))
