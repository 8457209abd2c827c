"""Small models and in-memory images for the tests of inference and evaluation."""

from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from plantmodels.config import DecodeSpec
from plantmodels.data.manifest import ImageRecord, Manifest
from plantmodels.data.preprocessing import Preprocessing
from plantmodels.data.synthetic import draw_leaf
from plantmodels.evaluation.calibration import fit_calibration
from plantmodels.inference.trained_model import TrainedModel, create_untrained_network
from tests.support.training import CLASSES, create_trainer

COMPATIBILITY_DIRECTORY = Path(__file__).parents[1] / "compatibility"
# Release 7e87027 wrote both. The model is a PLTransformer, trained on synthetic images.
SAVED_MODEL_DIRECTORY = COMPATIBILITY_DIRECTORY / "model-format-2"
GOLDEN_DIRECTORY = COMPATIBILITY_DIRECTORY / "inference-7e87027"

NETWORK_NAMES = ("ea-hfa", "pltransformer")
DECODE_SIZE = 48


class SyntheticPixelCache:
    """A stand-in for `PixelCache` that generates the image of each record."""

    def load_pixels(self, records, decode_spec):
        return [
            generate_leaf(record.label, int(record.sha256), decode_spec.size) for record in records
        ]


@cache
def generate_leaf(label, seed, size):
    image = draw_leaf(label, np.random.default_rng(seed))
    return np.array(image.resize((size, size), Image.Resampling.BILINEAR))


def create_manifest(image_counts):
    """Return a class-balanced manifest with `image_counts[domain, split]` records."""
    records = []
    for (domain, split), image_count in image_counts.items():
        for index in range(image_count):
            image_id = str(1000 + len(records))
            label = CLASSES[index % len(CLASSES)]
            records.append(ImageRecord(image_id, "", "", label, domain, split=split))
    return Manifest(records)


def generate_noise_images(size=DECODE_SIZE):
    return list(np.random.default_rng(0).integers(0, 256, (5, size, size, 3), dtype=np.uint8))


def generate_held_out_leaves(size=DECODE_SIZE, image_count=36):
    """Return decoded images that no model here was trained or calibrated on."""
    return [
        generate_leaf(CLASSES[index % len(CLASSES)], 5000 + index, size)
        for index in range(image_count)
    ]


def create_untrained_model(network_name, image_size, **settings):
    torch.manual_seed(0)
    network = create_untrained_network(network_name, settings, len(CLASSES), image_size)
    preprocessing = Preprocessing(
        DecodeSpec(image_size), image_size, network.input_mean, network.input_std
    )
    return TrainedModel(network_name, settings, CLASSES, preprocessing, network)


@cache
def get_calibrated_model(network_name):
    """Return a trained and calibrated model of one of NETWORK_NAMES. Callers must not modify it."""
    if network_name == "pltransformer":
        model = TrainedModel.load(SAVED_MODEL_DIRECTORY)
    else:
        model = create_trainer(network=network_name, epochs=4, passes=2).fit()
    manifest = create_manifest({("lab", "train"): 160, ("lab", "val"): 40})
    return fit_calibration(model, SyntheticPixelCache(), manifest)
