"""Synthetic leaves with known lesions, for the tests of lesion maps."""

import io

import numpy as np

from plantmodels.data.synthetic import draw_leaf_with_mask
from plantmodels.evaluation.lesion_metrics import PixelAveragePrecision

NECROTIC_CLASS = "synthetic_brown_spots"
CHLOROTIC_CLASS = "synthetic_yellow_patches"
HEALTHY_CLASS = "synthetic_healthy"


def encode_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def generate_leaves_with_masks(label, image_count=4):
    """Return pairs of an encoded image and its boolean lesion mask."""
    rng = np.random.default_rng(7)
    pairs = [draw_leaf_with_mask(label, rng) for _ in range(image_count)]
    return [(encode_image(image), np.asarray(mask) > 0) for image, mask in pairs]


def measure_pooled_precision(compute_map, labels):
    precision = PixelAveragePrecision()
    for label in labels:
        for data, is_lesion in generate_leaves_with_masks(label):
            precision.add_image(compute_map(data), is_lesion)
    return precision.pooled
