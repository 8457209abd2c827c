"""Convert any pixel format to 8 bits without alpha, with no full-size copy."""

import math
from collections.abc import Iterator

import numpy as np
from PIL import Image

# Larger images are reduced and converted in strips of about this many pixels.
STRIP_PIXELS = 4_000_000


def normalize_pixels(image: Image.Image, min_size: int) -> Image.Image:
    """Return `image` in mode RGB, L or CMYK, with transparency on white.

    An image above `STRIP_PIXELS` is also reduced by an integer factor, as long as its width and
    height remain at least `min_size`.
    """
    full_scale = _estimate_full_scale(image) if image.mode.startswith(("I", "F")) else None
    if image.width * image.height <= STRIP_PIXELS:
        return _convert_mode(image, full_scale)
    factor = max(1, min(image.size) // min_size)
    size = (math.ceil(image.width / factor), math.ceil(image.height / factor))
    reduced_image = Image.new(_get_target_mode(image), size)
    for top, strip in _iterate_strips(image, factor):
        reduced_image.paste(_convert_mode(strip, full_scale).reduce(factor), (0, top // factor))
    return reduced_image


def _iterate_strips(image: Image.Image, row_multiple: int = 1) -> Iterator[tuple[int, Image.Image]]:
    """Yield the first row's index and the pixels of each horizontal strip."""
    row_count = row_multiple * max(1, STRIP_PIXELS // (image.width * row_multiple))
    for top in range(0, image.height, row_count):
        yield top, image.crop((0, top, image.width, min(top + row_count, image.height)))


def _estimate_full_scale(image: Image.Image) -> int:
    """Return the value of white: floats run to 1, and sensors save 12 bits in 16-bit files."""
    maximum = max(_read_values(strip).max() for _, strip in _iterate_strips(image))
    return next((scale for scale in (1, 2**8, 2**12) if maximum <= scale), 2**16)


def _read_values(image: Image.Image) -> np.ndarray:
    return np.nan_to_num(np.asarray(image, np.float32))


def _get_target_mode(image: Image.Image) -> str:
    if image.mode == "CMYK":
        return "CMYK"
    return "L" if Image.getmodebase(image.mode) == "L" else "RGB"


def _convert_mode(image: Image.Image, full_scale: int | None) -> Image.Image:
    mode = _get_target_mode(image)
    if full_scale:  # `convert` would clip
        values = _read_values(image) * (256 / full_scale)
        image = Image.fromarray(values.clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)
