"""Convert an image from its file's color space to sRGB."""

import io
from functools import lru_cache
from itertools import product

import numpy as np
from PIL import Image, ImageCms

from plantmodels.data.decoding.exif import has_adobe_rgb_index
from plantmodels.data.decoding.heif import read_nclx_codes
from plantmodels.data.decoding.nclx import create_adobe_rgb_profile, create_nclx_profile

PROBE_LEVELS = (0, 8, 32, 64, 128, 192, 255)
# Variants of the sRGB profile differ by rounding. In 8-bit levels:
MAX_SRGB_DEVIATION = 2
MIN_PROFILE_CONTRAST = 128


def read_color_profile(image: Image.Image, data: bytes) -> bytes | None:
    """Return the ICC profile that `image`, opened from `data`, embeds or names."""
    profile = image.info.get("icc_profile")
    if profile and isinstance(profile, bytes):
        return profile
    is_gray = Image.getmodebase(image.mode) == "L"
    if image.format == "AVIF":
        codes = read_nclx_codes(data)
        return create_nclx_profile(*codes, is_gray) if codes else None
    nclx = image.info.get("nclx_profile")
    if nclx:
        primaries = nclx["color_primaries"]
        return create_nclx_profile(primaries, nclx["transfer_characteristics"], is_gray)
    return create_adobe_rgb_profile() if has_adobe_rgb_index(image) else None


def convert_to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Return the RGB, L or CMYK `image` in sRGB. An RGB image is converted in place."""
    transform = _create_transform(profile, image.mode) if profile else None
    if transform is None:
        return image if image.mode == "RGB" else image.convert("RGB")
    return transform.apply(image, image if image.mode == "RGB" else None)


@lru_cache(maxsize=16)
def _create_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Create the transform from `profile` to sRGB.

    Returns None if `profile` is equivalent to sRGB, malformed, or for another `mode`.
    """
    colors = list(product(PROBE_LEVELS, repeat=Image.getmodebands(mode)))
    probe = Image.frombytes(mode, (len(colors), 1), np.array(colors, np.uint8).tobytes())
    try:
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    converted = np.asarray(transform.apply(probe), int)[0]
    if np.abs(converted - np.asarray(probe.convert("RGB"))[0]).max() <= MAX_SRGB_DEVIATION:
        return None
    # A profile with corrupt tables may still parse; it no longer separates white from black.
    contrast = converted[-1] - converted[0]
    if mode == "CMYK":  # full ink coverage is black
        contrast = -contrast
    return transform if contrast.min() >= MIN_PROFILE_CONTRAST else None
