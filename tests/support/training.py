"""Small datasets and trainers, for tests that train in-process."""

from functools import cache

import numpy as np
import pytest
import torch

from plantmodels.config import RunConfig, TrainingConfig
from plantmodels.data.cache import PixelCache
from plantmodels.data.image_dataset import ImageDataset
from plantmodels.data.store import DatasetStore
from plantmodels.data.synthetic import SYNTHETIC_CLASSES, draw_leaf
from plantmodels.networks.registry import get_config_class
from plantmodels.training.data import load_training_data
from plantmodels.training.inputs import TrainingData
from plantmodels.training.trainer import Trainer, TrainingCallback

CPU = torch.device("cpu")
CLASSES = sorted(SYNTHETIC_CLASSES)
TRAIN_IMAGE_COUNT = 160
VAL_IMAGE_COUNT = 24
TINY_NETWORK_SETTINGS = {
    "ea-hfa": {"backbone": "test_resnet", "pretrained": False, "width": 16},
    "pltransformer": {"width": 12, "depths": (1, 1, 1, 1), "head_dropout": 0.1},
}

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class MemoryLimitSimulator:
    """Makes `network` run out of memory above `max_batch_size`, and counts its validated images."""

    def __init__(self, network, max_batch_size):
        self.max_batch_size = max_batch_size
        self.validated_count = 0
        network.register_forward_hook(self._check_batch)

    def _check_batch(self, network, inputs, _output):
        batch_size = len(inputs[0])
        if batch_size > self.max_batch_size:
            raise torch.OutOfMemoryError
        if not network.training:
            self.validated_count += batch_size


class InterruptAfterEpoch(TrainingCallback):
    """Stops a run with InterruptedError after its first epoch and checkpoint."""

    def on_epoch(self, metrics, progress):
        raise InterruptedError


@cache
def _draw_images():
    generator = np.random.default_rng(0)
    labels = np.arange(TRAIN_IMAGE_COUNT + VAL_IMAGE_COUNT) % len(CLASSES)
    return [draw_leaf(CLASSES[label], generator) for label in labels], labels


@cache
def create_training_data(decode_size):
    """Return synthetic leaves of four balanced classes, in memory. Do not modify the result."""
    images, labels = _draw_images()
    pixels = [np.array(image.resize((decode_size, decode_size))) for image in images]
    train = ImageDataset(pixels[:TRAIN_IMAGE_COUNT], labels[:TRAIN_IMAGE_COUNT])
    val = ImageDataset(pixels[TRAIN_IMAGE_COUNT:], labels[TRAIN_IMAGE_COUNT:])
    return TrainingData("synthetic", CLASSES, train, val)


def create_pixel_cache(image_directory, cache_directory):
    """Ingest `image_directory` into a new store in `cache_directory`, and return its cache."""
    # Imported here, since ingestion loads OpenCV and faiss.
    from plantmodels.data.config import DataConfig, SplitConfig
    from plantmodels.data.ingestion import ingest_images
    from plantmodels.data.labels.collection import collect_annotations
    from plantmodels.data.manifest import Manifest
    from plantmodels.data.sources import create_directory_source

    source = create_directory_source(image_directory)
    pixel_cache = PixelCache(DatasetStore(cache_directory), cache_directory)
    annotations = collect_annotations(source, Manifest([]), DataConfig())
    ingest_images(source, annotations, pixel_cache, SplitConfig())
    return pixel_cache


def create_run_config(network="pltransformer", **overrides):
    """Return the config of a tiny `network`, for 3 epochs of 3 steps at 48 px."""
    training = TrainingConfig(epochs=3, passes=0.3, batch_size=16, image_size=48, lr=2e-3)
    config = RunConfig(network, get_config_class(network)(), training)
    network_settings = TINY_NETWORK_SETTINGS.get(network, {"pretrained": False})
    return config.apply_overrides(**network_settings | overrides)


def create_trainer(data=None, network="pltransformer", device=CPU, **overrides):
    """Return a trainer for `create_run_config`.

    `data` is a TrainingData, a PixelCache whose latest dataset version is loaded, or None for
    `create_training_data`.
    """
    config = create_run_config(network, **overrides)
    decode_spec = config.training.decode_spec
    if data is None:
        data = create_training_data(decode_spec.size)
    elif isinstance(data, PixelCache):
        data = load_training_data(data, data.store.load_manifest().id, config.training)
    return Trainer(config, data, device)


def flatten_weights(network):
    """Return a copy of every tensor in the state dict of `network`, as one vector."""
    return torch.cat([tensor.flatten().float() for tensor in network.state_dict().values()])


def flatten_gradients(network):
    """Return the gradients of the parameters that have one, as one vector."""
    gradients = [parameter.grad for parameter in network.parameters()]
    return torch.cat([gradient.flatten() for gradient in gradients if gradient is not None])
