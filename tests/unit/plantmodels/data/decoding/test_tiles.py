import io

import numpy as np
import pytest
from PIL import Image

from plantmodels.config import DecodeSpec
from plantmodels.data.decoding.decoder import decode_square
from plantmodels.data.decoding.tiles import decode_tiles

SPEC = DecodeSpec(32, "whole")


def encode_image(image, **options):
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=0, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("size", "expected_counts"),
    [
        ((256, 256), []),
        ((1, 1), []),
        ((300, 256), []),
        ((427, 320), [2]),
        ((256, 512), [2]),
        ((768, 256), [3]),
        ((512, 512), [4]),
        ((800, 600), [2, 6]),
        ((4000, 400), [4, 8]),
        ((2, 1), [2]),
    ],
)
def test_tile_counts_follow_the_shape(size, expected_counts):
    grids = decode_tiles(encode_image(Image.new("L", size)), SPEC)

    assert [len(tiles) for tiles in grids] == expected_counts


def test_center_framing_has_no_tiles():
    assert decode_tiles(encode_image(Image.new("L", (800, 400))), DecodeSpec(32, "center")) == []


@pytest.mark.parametrize("seed", range(12))
def test_every_grid_covers_a_spot_at_any_position(seed):
    rng = np.random.default_rng(seed)
    pixels = np.zeros((rng.integers(384, 600), rng.integers(384, 2400)), np.uint8)
    top, left = (rng.choice([0, rng.integers(length - 16), length - 16]) for length in pixels.shape)
    pixels[top : top + 16, left : left + 16] = 255

    grids = decode_tiles(encode_image(Image.fromarray(pixels)), SPEC)

    assert 4 <= sum(map(len, grids)) <= 12
    assert all(np.max(tiles) > 0 for tiles in grids)


def test_tiles_are_cut_from_the_upright_image():
    image = Image.new("L", (128, 64))
    image.paste(255, (0, 0, 64, 64))
    exif = Image.Exif()
    exif[0x0112] = 8  # the left edge is displayed at the bottom

    ((top_tile, bottom_tile),) = decode_tiles(encode_image(image, exif=exif), SPEC)

    assert (top_tile.max(), bottom_tile.min()) == (0, 255)


def test_only_whole_framing_keeps_the_edges():
    image = Image.new("L", (256, 64))
    image.paste(255, (0, 0, 32, 64))
    data = encode_image(image)

    assert decode_square(data, SPEC).max() == 255
    assert decode_square(data, DecodeSpec(32, "center")).max() == 0
