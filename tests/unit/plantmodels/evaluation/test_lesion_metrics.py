import math

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import average_precision_score

from plantmodels.evaluation import lesion_metrics
from plantmodels.evaluation.lesion_metrics import PixelAveragePrecision, compute_color_index_map
from tests.support.lesions import encode_image


@pytest.mark.parametrize("level_count", [1, 4, 256])
def test_precision_equals_scikit_learn(level_count, monkeypatch):
    monkeypatch.setattr(lesion_metrics, "CHUNK_SIZE", 77)
    rng = np.random.default_rng(level_count)
    maps = rng.integers(0, level_count, (4, 20, 30), dtype=np.uint8)
    masks = rng.random(maps.shape) < (maps + 1.0) / level_count / 2
    masks[0] = False
    precision = PixelAveragePrecision()

    first_value, *values = map(precision.add_image, maps, masks)

    expected = [average_precision_score(masks[i].ravel(), maps[i].ravel()) for i in (1, 2, 3)]
    assert math.isnan(first_value)
    assert values == pytest.approx(expected)
    assert precision.image_mean == pytest.approx(np.mean(expected))
    assert precision.pooled == pytest.approx(average_precision_score(masks.ravel(), maps.ravel()))
    assert precision.lesion_fraction == pytest.approx(masks.mean())


def test_color_index_orders_green_gray_and_brown():
    pixels = np.array([[(70, 130, 55), (128, 128, 128), (120, 80, 45)]], np.uint8)

    [(green, gray, brown)] = compute_color_index_map(encode_image(Image.fromarray(pixels)))

    assert green < gray < brown


def test_precision_is_undefined_without_images():
    precision = PixelAveragePrecision()

    assert np.isnan([precision.pooled, precision.image_mean, precision.lesion_fraction]).all()


def test_mask_of_another_shape_is_rejected():
    with pytest.raises(ValueError, match="shape"):
        PixelAveragePrecision().add_image(np.zeros((2, 3), np.uint8), np.zeros((3, 2), bool))
