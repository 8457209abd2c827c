"""The scripts of a web export compute in Chromium what their Python counterparts do."""

import base64
import json
from importlib.resources import files
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import ExifTags, Image

from plantmodels.config import DecodeSpec
from plantmodels.data.decoding.nclx import create_adobe_rgb_profile
from plantmodels.data.decoding.tiles import decode_tiled_image
from plantmodels.inference.label_rule import LabelRule
from plantmodels.inference.predictions import Predictions
from plantmodels.inference.tiling import refine_with_tiles
from tasks.serving.web.settings import create_web_settings
from tests.support.images import create_textured_image, encode_image
from tests.support.web_export import create_metadata, serve_directory

DECODE_SCRIPT = """async ([encodedFile, metadata]) => {
    const {decodeImage} = await import("/decoder.js");
    const {cutTiles, planGrids, resizeToSquare} = await import("/tiles.js");
    const file = await (await fetch(`data:;base64,${encodedFile}`)).blob();
    const {image, width, height} = await decodeImage(file, metadata.web.decoding);
    const grids = planGrids(width, height, metadata);
    const tiles = grids.flatMap(grid => cutTiles(image, grid, metadata.preprocessing));
    const squares = [resizeToSquare(image, metadata.preprocessing), ...tiles];
    return squares.map(pixels => btoa(String.fromCharCode(...pixels)));
}"""
REFINE_SCRIPT = """async ([encodedCases, metadata]) => {
    const {refineWithTiles} = await import("/tiling.js");
    const parseRow = ([oodScore, ...probabilities]) => ({oodScore, probabilities});
    const results = [];
    for (const [frameRow, ...tileRows] of JSON.parse(encodedCases)) {
        const frame = parseRow(frameRow);
        const grids = [tileRows.slice(0, 2), tileRows.slice(2)];
        const estimate = await refineWithTiles(frame, grids, rows => rows.map(parseRow), metadata);
        results.push([estimate.oodScore, ...estimate.probabilities]);
    }
    return JSON.stringify(results);
}"""
RESULT_SCRIPT = """async ([encodedCases, metadata]) => {
    const {createResult} = await import("/results.js");
    return JSON.stringify(JSON.parse(encodedCases).map(([probabilities, oodScore, severity]) =>
        createResult({probabilities, oodScore}, severity, metadata)));
}"""


@pytest.fixture(scope="module")
def page(browser):
    with serve_directory(files("tasks.serving.web") / "scripts") as (url, _):
        page = browser.new_page()
        page.goto(url)
        yield page


def create_page_metadata(framing="whole", **overrides):
    metadata = create_metadata(framing, **overrides)
    return metadata | {"web": create_web_settings(metadata)}


def measure_pixel_errors(page, data, framing="whole", **decoding_overrides):
    """Return the absolute differences between the browser's frame and tiles, and Python's."""
    metadata = create_page_metadata(framing)
    metadata["web"]["decoding"] |= decoding_overrides
    image = decode_tiled_image(data, DecodeSpec.from_dict(metadata["preprocessing"]))
    expected = np.stack([image.frame, *(tile for tiles in image.grids for tile in tiles)])
    squares = page.evaluate(DECODE_SCRIPT, [base64.b64encode(data).decode(), metadata])
    actual = np.frombuffer(b"".join(map(base64.b64decode, squares)), np.uint8)
    return np.abs(actual.reshape(expected.shape).astype(int) - expected)


def create_noise_image(width, height, channel_count=3):
    shape = (height, width, channel_count)
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, shape, np.uint8))


@pytest.mark.parametrize("framing", ["center", "whole"])
@pytest.mark.parametrize(
    "size", [(48, 48), (1, 1), (30, 21), (125, 100), (77, 250), (901, 60), (384, 385), (541, 391)]
)
def test_lossless_image_has_the_same_squares(page, size, framing):
    data = encode_image(create_noise_image(*size), "PNG", compress_level=0)
    # Pillow may resize a tall image vertically first, which rounds differently.
    tolerance = 1 if size[1] > 2 * size[0] else 0
    assert measure_pixel_errors(page, data, framing).max() <= tolerance


@pytest.mark.parametrize("orientation", range(1, 9))
def test_reduced_jpeg_matches_in_every_orientation(page, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    # Neither side is a multiple of the reduction factor, 4, and the image takes several strips.
    image = create_noise_image(130, 98).resize((517, 389))
    data = encode_image(image, "JPEG", exif=exif, quality=90, subsampling=0)

    errors = measure_pixel_errors(page, data, strip_pixels=50_000)

    assert errors.mean() < 0.5
    assert errors.max() <= 8  # in the partial blocks, which libjpeg pads


def test_png_above_strip_size_is_reduced_alike(page):
    image = create_noise_image(120, 90).resize((2401, 1799), Image.Resampling.NEAREST)
    assert measure_pixel_errors(page, encode_image(image, "PNG", compress_level=1)).max() <= 1


def test_transparency_is_composited_on_white(page):
    data = encode_image(create_noise_image(90, 60, channel_count=4), "PNG")
    assert measure_pixel_errors(page, data).max() <= 1


def test_color_profile_is_converted_to_srgb(page):
    data = encode_image(create_textured_image(), "JPEG", icc_profile=create_adobe_rgb_profile())
    assert measure_pixel_errors(page, data).mean() < 1


def test_image_above_max_pixels_is_unreadable(page):
    data = encode_image(Image.new("RGB", (1001, 1000)), "PNG")
    with pytest.raises(Exception, match="more than 1 megapixels"):
        measure_pixel_errors(page, data, max_pixels=10**6)


@pytest.mark.parametrize("healthy_class_count", [0, 1, 2])
def test_tile_refinement_matches(page, healthy_class_count):
    classes = ["a", "b", "c", "d"]
    healthy_classes = classes[:healthy_class_count]
    metadata = create_page_metadata(classes=classes, healthy_classes=healthy_classes)
    generator = np.random.default_rng(healthy_class_count)
    shape = (400, 9)  # a frame, a grid of two tiles and a grid of six
    probabilities = generator.dirichlet([0.8, 0.2, 0.2, 0.2], shape)
    ood_scores = generator.uniform(0, 1, (shape[0], 1)) + generator.uniform(-0.1, 0.6, shape)
    cases = np.dstack([ood_scores, probabilities])

    def parse_rows(rows):  # A tile's "pixels" are the row of outputs that the backend returns.
        return Predictions(classes, np.array(rows)[:, 1:], np.array(rows)[:, 0])

    backend = SimpleNamespace(
        decode_spec=DecodeSpec(48, "whole"),
        healthy_classes=healthy_classes,
        chunk_size=64,
        predict_batch=parse_rows,
    )
    expected = refine_with_tiles(
        backend,
        parse_rows(cases[:, 0]),
        lambda indices: [(index, [cases[index, 1:3], cases[index, 3:]]) for index in indices],
    )

    results = json.loads(page.evaluate(REFINE_SCRIPT, [json.dumps(cases.tolist()), metadata]))

    actual = parse_rows(results)
    np.testing.assert_allclose(actual.probabilities, expected.probabilities, atol=1e-9)
    np.testing.assert_allclose(actual.ood_scores, expected.ood_scores, atol=1e-9)
    assert 0.1 < np.mean((expected.probabilities != probabilities[:, 0]).any(axis=1)) < 0.9


@pytest.mark.parametrize("label_rule", [None, LabelRule((1, 2, 3), 0.2)])
def test_labels_status_and_severity_match(page, label_rule):
    grades = ("0", "1", "2")
    metadata = create_page_metadata(
        additional_labels=label_rule and label_rule.to_dict(), severity_grades=list(grades)
    )
    generator = np.random.default_rng(0)
    probabilities = generator.dirichlet([0.7] * 4, 200)
    ood_scores = generator.uniform(0, 1.3, 200)
    severities = generator.dirichlet([1] * len(grades), 200)
    expected = Predictions(
        metadata["classes"], probabilities, ood_scores, label_rule, grades, severities
    )
    cases = list(zip(probabilities.tolist(), ood_scores, severities.tolist(), strict=True))

    results = json.loads(page.evaluate(RESULT_SCRIPT, [json.dumps(cases), metadata]))

    diagnoses = [((row["label"], *row["additional_labels"]), row["severity"]) for row in results]
    assert diagnoses == expected.diagnoses
    assert [row["status"] for row in results] == expected.statuses.tolist()
    np.testing.assert_allclose([row["confidence"] for row in results], expected.confidences)
    assert max(len(labels) for labels, _ in diagnoses) == (3 if label_rule else 1)
