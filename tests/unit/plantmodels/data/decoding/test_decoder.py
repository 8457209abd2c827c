"""Bit depths, transparency, size limits and rejection reasons of the decoder."""

import numpy as np
import pytest
from PIL import Image

from plantmodels.config import DecodeSpec
from plantmodels.data.decoding import decoder
from plantmodels.data.decoding.decoder import UnreadableImageError, decode_square
from tests.support.images import create_textured_image, encode_image

JPEG_DATA = encode_image(create_textured_image(), "JPEG")


@pytest.mark.parametrize(
    ("image_format", "dtype", "value", "expected_value"),
    [
        pytest.param("PNG", np.uint16, 0x4000, 0x40, id="16-bit"),
        pytest.param("TIFF", np.uint16, 2048, 128, id="12-bit"),
        pytest.param("TIFF", np.float32, 0.5, 128, id="float"),
    ],
)
def test_high_bit_depth_is_scaled_to_8_bits(image_format, dtype, value, expected_value):
    data = encode_image(Image.fromarray(np.full((8, 8), value, dtype)), image_format)
    assert (decode_square(data, DecodeSpec(4)) == expected_value).all()


def test_transparency_is_composited_on_white():
    data = encode_image(Image.new("RGBA", (8, 8)), "PNG")
    assert (decode_square(data, DecodeSpec(4)) == 255).all()


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        pytest.param(b"", "empty", id="empty"),
        pytest.param(b"%!PS-Adobe-3.0", "not an image", id="postscript"),
        pytest.param(JPEG_DATA[: len(JPEG_DATA) // 2], "damaged", id="truncated"),
    ],
)
def test_invalid_file_raises_with_its_reason(data, reason):
    with pytest.raises(UnreadableImageError, match=reason):
        decode_square(data, DecodeSpec(16))


def test_image_above_the_pixel_limit_is_rejected(monkeypatch):
    monkeypatch.setattr(decoder, "MAX_PIXELS", 100)
    with pytest.raises(UnreadableImageError, match="megapixels"):
        decode_square(JPEG_DATA, DecodeSpec(16))


def test_48_megapixel_jpeg_is_decoded():
    color = (40, 160, 40)
    data = encode_image(Image.new("RGB", (8000, 6000), color), "JPEG")
    assert np.abs(decode_square(data, DecodeSpec(32)) - np.array(color)).max() <= 2


def test_real_file_of_each_format_is_decoded(real_images_directory):
    paths = sorted((real_images_directory / "image-formats").iterdir())
    assert paths
    for path in paths:
        pixels = decode_square(path.read_bytes(), DecodeSpec(32))
        assert pixels.shape == (32, 32, 3), path
        assert pixels.std() > 5, path


@pytest.mark.parametrize("orientation", [6, 7])
def test_real_jpeg_is_turned_upright(real_images_directory, orientation):
    def decode_landscape(exif_orientation):
        (path,) = real_images_directory.glob(f"image-formats/Landscape_{exif_orientation}.*")
        return decode_square(path.read_bytes(), DecodeSpec(32)).astype(float)

    assert np.abs(decode_landscape(orientation) - decode_landscape(1)).mean() < 4
