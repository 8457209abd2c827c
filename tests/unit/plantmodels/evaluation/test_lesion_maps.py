from functools import partial

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw

from plantmodels.config import DecodeSpec
from plantmodels.data.preprocessing import Preprocessing
from plantmodels.evaluation.lesion_maps import (
    compute_lesion_map,
    resize_for_network,
    upsample_along_edges,
)
from plantmodels.inference.trained_model import TrainedModel
from tests.support.inference import SAVED_MODEL_DIRECTORY
from tests.support.lesions import (
    CHLOROTIC_CLASS,
    HEALTHY_CLASS,
    NECROTIC_CLASS,
    encode_image,
    generate_leaves_with_masks,
    measure_pooled_precision,
)

LEAF_COLOR = (70, 130, 55)
LESION_COLOR = (120, 80, 45)


def draw_scene(background, leaf_color=LEAF_COLOR):
    """Draw a 300 x 200 image: a leaf with a lesion at (100, 100), and a shadow at (250, 100)."""
    image = Image.new("RGB", (300, 200), background)
    canvas = ImageDraw.Draw(image)
    canvas.ellipse((100, 40, 280, 170), fill=tuple(value // 5 for value in background))
    canvas.ellipse((40, 30, 220, 160), fill=leaf_color)
    canvas.circle((100, 100), 15, fill=LESION_COLOR)
    return image


def test_model_of_an_earlier_format_locates_lesions():
    compute_map = partial(compute_lesion_map, TrainedModel.load(SAVED_MODEL_DIRECTORY))
    labels = [NECROTIC_CLASS, CHLOROTIC_CLASS, HEALTHY_CLASS]

    precision = measure_pooled_precision(compute_map, labels)

    assert precision > 0.9


def test_healthy_leaves_are_dark():
    for data, _ in generate_leaves_with_masks(HEALTHY_CLASS):
        assert np.quantile(compute_lesion_map(None, data), 0.99) < 64


@pytest.mark.parametrize(
    "background", [(255, 255, 255), (160, 135, 140), (70, 90, 150), (150, 115, 80), (0, 0, 0)]
)
def test_only_the_lesion_is_bright_on_any_background(background):
    lesion_map = compute_lesion_map(None, encode_image(draw_scene(background)))

    assert lesion_map[100, 100] > 200
    assert max(lesion_map[100, 170], lesion_map[100, 250], lesion_map[10, 10]) < 40


def test_dead_leaf_is_bright():
    data = encode_image(draw_scene((200, 200, 200), leaf_color=LESION_COLOR))

    assert compute_lesion_map(None, data)[100, 170] > 128


@pytest.mark.parametrize(("image_format", "scale"), [("JPEG", 1), ("JPEG", 7), ("PNG", 1)])
def test_map_has_the_full_upright_shape(image_format, scale):
    upright_image = draw_scene((200, 200, 200)).resize((300 * scale, 200 * scale), 0)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    stored_image = upright_image.transpose(Image.Transpose.ROTATE_90)

    lesion_map = compute_lesion_map(None, encode_image(stored_image, image_format, exif=exif))

    assert lesion_map.shape == (200 * scale, 300 * scale)
    assert lesion_map[100 * scale, 100 * scale] > 200


@pytest.mark.parametrize("size", [(1, 1), (3000, 1), (2, 700), (1028, 1027), (1027, 1028)])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_unusual_shapes_are_kept(size, mode):
    lesion_map = compute_lesion_map(None, encode_image(Image.new(mode, size, "green"), "JPEG"))

    assert (lesion_map.shape, lesion_map.dtype) == (size[::-1], np.uint8)


def test_network_that_crops_sees_the_whole_frame():
    preprocessing = Preprocessing(DecodeSpec(37), 32, (0, 0, 0), (1, 1, 1))
    model = TrainedModel("", {}, [], preprocessing, network=None)
    image = draw_scene((200, 200, 200))

    pixels = resize_for_network(model, image)

    assert pixels.shape == (37, 37, 3)
    assert np.array_equal(pixels[2:34, 2:34], image.resize((32, 32), Image.Resampling.BILINEAR))


def test_upsampling_moves_a_blurred_edge_to_the_color_edge():
    lab = np.zeros((128, 128, 3), np.float32)
    lab[:, 68:, 1] = 30
    grid = (lab[..., 1:2] / 30).reshape(16, 8, 16, 8, 1).mean(axis=(1, 3))

    (values,) = upsample_along_edges(grid, lab)

    assert values[64, 68] - values[64, 67] > 0.4  # linear interpolation gives 1 / 16
