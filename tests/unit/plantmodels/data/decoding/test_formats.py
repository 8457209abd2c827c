"""Formats, EXIF, color profiles and truncation, through the decoder's public functions."""

import io
import struct
from datetime import UTC, datetime
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, ImageOps

from plantmodels.config import DecodeSpec
from plantmodels.data.decoding import pixels
from plantmodels.data.decoding.decoder import (
    UnreadableImageError,
    decode_image,
    decode_square,
    get_capture_time,
    open_image,
)
from plantmodels.data.decoding.nclx import create_adobe_rgb_profile, create_nclx_profile
from tests.support.images import (
    ASCII,
    BYTE,
    LONG,
    RATIONAL,
    SHORT,
    UNDEFINED,
    create_textured_image,
    encode_exif,
    encode_exif_with_capture_time,
    encode_image,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL.TiffImagePlugin")

Tag = ExifTags.Base
IMAGE = create_textured_image()
CAPTURE_TIME = datetime(2024, 5, 6, 7, 8, 9, tzinfo=UTC).timestamp()
ROTATED = {Tag.Orientation: (SHORT, b"\x06\0")}
COLOR = (90, 160, 60)
# `COLOR` in sRGB, by the conversion matrices and transfer functions of CSS Color 4
COLOR_FROM_P3 = (61, 162, 39)
COLOR_FROM_ADOBE_RGB = (0, 161, 47)
COLOR_FROM_BT2020_PRIMARIES = (0, 167, 30)
ENCODINGS = {
    "jpeg": ("JPEG", {}),
    "progressive-jpeg": ("JPEG", {"progressive": True}),
    "lzw-tiff": ("TIFF", {"compression": "tiff_lzw"}),
    **{name.lower(): (name, {}) for name in ("PNG", "WEBP", "GIF", "BMP", "TIFF", "HEIF", "AVIF")},
}


def decode_pixels(data):
    return np.asarray(decode_image(data, 256), int)


def encode_color(image_format, color=COLOR, mode="RGB", **options):
    return encode_image(Image.new(mode, (64, 64), color), image_format, quality=100, **options)


def decode_color(data):
    return decode_image(data, 64).getpixel((32, 32))


def set_nclx_codes(data, primaries, transfer):
    offset = data.index(b"colrnclx") + 8
    return data[:offset] + struct.pack(">HH", primaries, transfer) + data[offset + 4 :]


def create_cmyk_profile():
    """Return a profile whose inks are all neutral, so that it differs from naive conversion."""
    lab_grid = [(255 if not any(inks) else 0, 128, 128) for inks in product((0, 1), repeat=4)]
    identity_matrix = (65536 * np.eye(3)).astype(">i4").tobytes()
    ramp = bytes(range(256))
    table = b"mft1\0\0\0\0\x04\x03\x02\0" + identity_matrix
    table += 4 * ramp + np.array(lab_grid, np.uint8).tobytes() + 3 * ramp
    header = struct.pack(
        ">I4xI4s4s4s12x4s88x", 144 + len(table), 0x02400000, b"prtr", b"CMYK", b"Lab ", b"acsp"
    )
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_truncated_file_is_rejected_unless_its_pixels_are_complete(encoding):
    image_format, options = ENCODINGS[encoding]
    data = encode_image(IMAGE, image_format, **options)
    expected = decode_pixels(data)
    assert np.abs(expected - np.asarray(IMAGE)).mean() < 10
    assert np.array_equal(decode_pixels(data + b"vendor trailer" + bytes(64)), expected)

    for length in [*range(0, len(data), len(data) // 40), *range(len(data) - 30, len(data))]:
        try:
            actual = decode_pixels(data[:length])
        except UnreadableImageError:
            continue
        assert length > len(data) - 30
        assert np.array_equal(actual, expected)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "HEIF", "AVIF"])
@pytest.mark.parametrize("fraction", [0.5, 0.7, 0.95])
def test_zero_filled_download_is_rejected(image_format, fraction):
    data = encode_image(IMAGE, image_format)
    with pytest.raises(UnreadableImageError):
        decode_image(data[: int(fraction * len(data))].ljust(len(data), b"\0"), 32)


@pytest.mark.parametrize("options", [{}, {"restart_marker_rows": 1}])
def test_jpeg_with_early_end_marker_is_rejected_but_gray_padding_is_not(options):
    data = encode_image(IMAGE, "JPEG", **options)
    with pytest.raises(UnreadableImageError, match="truncated"):
        decode_image(data[: len(data) * 3 // 4] + b"\xff\xd9", 32)

    padded = ImageOps.expand(IMAGE, (0, 0, 0, 32), (128, 128, 128))
    for progressive in (False, True):
        data = encode_image(padded, "JPEG", progressive=progressive, **options)
        assert (decode_pixels(data)[-1] == 128).all()


def test_phone_heic_is_converted_from_p3_and_rejected_when_truncated(real_images_directory):
    data = (real_images_directory / "image-formats/IMG_5195.HEIC").read_bytes()
    with pytest.raises(UnreadableImageError, match="truncated"):
        decode_image(data[: len(data) // 2], 32)

    phone_profile = open_image(data).info["icc_profile"]
    tagged = encode_image(IMAGE, "PNG", icc_profile=phone_profile)
    generated = encode_image(IMAGE, "PNG", icc_profile=create_nclx_profile(12, 13))
    assert np.abs(decode_pixels(tagged) - decode_pixels(generated)).max() <= 2


@pytest.mark.parametrize(
    "orientation",
    [
        (ASCII, b"6\0"),
        (BYTE, b"\x06"),
        (UNDEFINED, b"\x06\0"),
        (LONG, struct.pack("<I", 6)),
        (RATIONAL, struct.pack("<II", 6, 1)),
        (SHORT, struct.pack("<HH", 6, 0)),
    ],
)
def test_mistyped_orientation_is_applied(orientation):
    data = encode_image(IMAGE, "PNG", exif=encode_exif({Tag.Orientation: orientation}))
    assert np.array_equal(decode_pixels(data), np.rot90(IMAGE, -1))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_matches_pillow(orientation):
    data = encode_image(
        IMAGE, "PNG", exif=encode_exif({Tag.Orientation: (SHORT, bytes([orientation, 0]))})
    )
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert np.array_equal(decode_pixels(data), expected)


@pytest.mark.parametrize("image_format", ["TIFF", "HEIF", "AVIF"])
def test_orientation_is_applied_once(image_format):
    exif = Image.Exif()
    exif[Tag.Orientation] = 6
    data = encode_image(IMAGE, image_format, exif=exif.tobytes())
    assert np.abs(decode_pixels(data) - np.rot90(IMAGE, -1)).mean() < 10


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@settings(derandomize=True, deadline=None)
@given(
    tag=st.sampled_from([Tag.XResolution, Tag.Make, Tag.YCbCrPositioning, ExifTags.IFD.GPSInfo]),
    value_type=st.integers(0, 14),
    payload=st.binary(max_size=16),
)
def test_mistyped_tag_keeps_orientation_and_capture_time(image_format, tag, value_type, payload):
    rows = ROTATED | {Tag.ResolutionUnit: (SHORT, b"\x02\0"), tag: (value_type, payload)}
    data = encode_image(IMAGE, image_format, exif=encode_exif_with_capture_time(rows))

    assert decode_image(data, 256).size == IMAGE.size[::-1]
    assert get_capture_time(data) == CAPTURE_TIME


def test_avif_with_mistyped_tag_keeps_orientation_and_capture_time():
    exif = encode_exif_with_capture_time(ROTATED | {Tag.XResolution: (RATIONAL, 2 * b"H\0\0\0")})
    data = encode_image(IMAGE, "AVIF", exif=exif)
    row = struct.pack("<HH", Tag.XResolution, RATIONAL)
    assert row in data
    data = data.replace(row, struct.pack("<HH", Tag.XResolution, ASCII))

    assert decode_image(data, 256).size == IMAGE.size[::-1]
    assert get_capture_time(data) == CAPTURE_TIME


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ((UNDEFINED, b"2024:05:06 07:08:09\0\0"), CAPTURE_TIME),
        ((ASCII, b"2024-05-06T07:08:09+02:00\0"), CAPTURE_TIME),
        ((ASCII, b"0000:00:00 00:00:00\0"), None),
        ((LONG, bytes(4)), None),
    ],
)
def test_mistyped_capture_time_is_parsed_or_ignored(value, expected):
    data = encode_image(IMAGE, "JPEG", exif=encode_exif_with_capture_time({}, value))
    assert get_capture_time(data) == expected


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@settings(derandomize=True, deadline=None)
@given(exif=st.binary(max_size=40), header=st.sampled_from([b"", b"II*\0\x08\0\0\0"]))
def test_corrupt_exif_does_not_reject_image(image_format, exif, header):
    data = encode_image(IMAGE, image_format, exif=b"Exif\0\0" + header + exif)
    assert decode_square(data, DecodeSpec(16)).std() > 10
    assert get_capture_time(data) is None


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "HEIF", "AVIF"])
def test_embedded_profile_is_applied(image_format):
    data = encode_color(image_format, icc_profile=create_nclx_profile(12, 13))
    assert decode_color(data) == pytest.approx(COLOR_FROM_P3, abs=4)


def test_adobe_rgb_is_applied_from_profile_or_camera_index():
    index = {ExifTags.IFD.Interop: {ExifTags.Interop.InteropIndex: (ASCII, b"R03\0")}}
    from_camera = encode_color("PNG", exif=encode_exif({ExifTags.IFD.Exif: index}))
    from_editor = encode_color("PNG", icc_profile=create_adobe_rgb_profile())
    with_similar_model_name = encode_color(
        "PNG", exif=encode_exif({Tag.Model: (ASCII, b"DSC-R03\0")})
    )

    assert decode_color(from_camera) == pytest.approx(COLOR_FROM_ADOBE_RGB, abs=2)
    assert decode_color(from_editor) == decode_color(from_camera)
    assert decode_color(with_similar_model_name) == COLOR


@pytest.mark.parametrize("image_format", ["HEIF", "AVIF"])
@pytest.mark.parametrize(
    ("color", "primaries", "transfer", "expected"),
    [
        (COLOR, 12, 13, COLOR_FROM_P3),
        (COLOR, 9, 13, COLOR_FROM_BT2020_PRIMARIES),
        (COLOR, 2, 2, COLOR),
        # BT.2408: an 18% gray card is at 38% of the signal in PQ and HLG.
        ((97, 97, 97), 9, 16, (100, 100, 100)),
        ((97, 97, 97), 9, 18, (100, 100, 100)),
    ],
)
def test_nclx_is_applied(image_format, color, primaries, transfer, expected):
    # The option makes every pillow-heif release write an nclx box.
    data = set_nclx_codes(encode_color(image_format, color, color_primaries=9), primaries, transfer)
    assert decode_color(data) == pytest.approx(expected, abs=4)


def test_gray_and_cmyk_profiles_are_applied():
    linear_gray = create_nclx_profile(2, 8, is_gray=True)
    gray = encode_color("PNG", (55, 255), "LA", icc_profile=linear_gray)
    assert decode_color(gray) == pytest.approx((128, 128, 128), abs=1)

    cmyk = encode_color("JPEG", (128, 0, 0, 0), "CMYK", icc_profile=create_cmyk_profile())
    assert decode_color(cmyk) == pytest.approx((118, 118, 118), abs=3)  # L* = 50


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_srgb_and_unusable_profiles_leave_pixels_unchanged(image_format):
    valid = create_adobe_rgb_profile()
    profiles = [
        ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
        b"not a profile",
        valid[:200],
        valid.replace(valid[-512:], bytes(512)),  # parses, and maps every color to black
        create_cmyk_profile(),
        bytes(2**21),  # above Pillow's limit for a PNG chunk
    ]
    expected = decode_pixels(encode_image(IMAGE, image_format))
    for profile in profiles:
        data = encode_image(IMAGE, image_format, icc_profile=profile)
        assert np.array_equal(decode_pixels(data), expected)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "LA", "1", "I;16", "CMYK"])
def test_strips_match_whole_image_conversion(mode, monkeypatch):
    image = create_textured_image((203, 131))
    if mode == "I;16":
        image = Image.fromarray(np.asarray(image.convert("L"), np.uint16) * 16)
    elif mode in ("RGBA", "LA"):
        image.putalpha(image.getchannel("R"))
    data = encode_image(image.convert(mode), "TIFF")
    expected = decode_image(data, 16).reduce(4)

    monkeypatch.setattr(pixels, "STRIP_PIXELS", 2000)

    assert np.abs(np.asarray(decode_image(data, 16), int) - expected).max() <= 1
