"""Tiny distinct images for tests whose subject is a sheet or a directory layout."""

import zlib

import numpy as np
from PIL import Image

from tests.support.images import encode_image


def create_noise_files(*paths):
    """Return a PNG file for each of `paths`. Its pixels depend only on the file's name."""
    files = {}
    for path in paths:
        rng = np.random.default_rng(zlib.crc32(path.rpartition("/")[2].encode()))
        pixels = rng.integers(0, 256, (8, 8, 3), dtype=np.uint8)
        files[path] = encode_image(Image.fromarray(pixels), "PNG")
    return files


def index_by_path(manifest):
    return {record.path: record for record in manifest.records}
