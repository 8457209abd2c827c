"""Every way to predict gives the same result on an image that needs tiles."""

import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from plantmodels.data.cache import PixelCache
from plantmodels.data.decoding.decoder import decode_square
from plantmodels.data.store import DatasetStore
from plantmodels.evaluation.evaluators import predict_records
from plantmodels.inference.predictions import Predictions
from plantmodels.inference.streaming import predict_images
from plantmodels.inference.tiling import predict_tiled_images
from plantmodels.inference.trained_model import TrainedModel
from tasks.serving.app import create_response_body, decode_upload
from tests.support.inference import SAVED_MODEL_DIRECTORY, generate_leaf
from tests.support.shards import write_shard

HEALTHY = "synthetic_healthy"
DISEASES = [
    "synthetic_white_powder",
    "synthetic_yellow_patches",
]  # those that the model has learned


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The stored test model with `whole` framing, after a round trip through its format."""
    model = TrainedModel.load(SAVED_MODEL_DIRECTORY)
    decode_spec = replace(model.decode_spec, framing="whole")
    preprocessing = replace(model.preprocessing, decode_spec=decode_spec)
    directory = tmp_path_factory.mktemp("model")
    replace(model, preprocessing=preprocessing, healthy_classes=[HEALTHY]).save(directory)
    return TrainedModel.load(directory)


@pytest.fixture(scope="module")
def files():
    """A leaf of each disease beside two healthy leaves."""
    files = []
    for seed, disease in enumerate(DISEASES, start=1):
        leaves = [generate_leaf(label, seed, 96) for label in (HEALTHY, HEALTHY, disease)]
        buffer = io.BytesIO()
        Image.fromarray(np.hstack(leaves)).save(buffer, "PNG")
        files.append(buffer.getvalue())
    return files


@pytest.fixture(scope="module")
def expected(model, files):
    return Predictions.concatenate([row for _, row in predict_images(model, files, bytes)])


def test_tiles_find_diseases_that_the_frame_misses(model, files, expected):
    frames = model.predict_batch([decode_square(data, model.decode_spec) for data in files])

    assert expected.labels == DISEASES
    assert frames.labels != DISEASES


def test_server_gives_the_same_result(model, files, expected):
    images = [decode_upload(model, False, False, data).image for data in files]
    batch = predict_tiled_images(model, images)
    bodies = [create_response_body(batch.select_rows([index])) for index in range(len(files))]

    assert [body["confidence"] for body in bodies] == pytest.approx(expected.confidences, abs=1e-4)


def test_stored_images_give_the_same_result(model, files, expected, tmp_path):
    store = DatasetStore(tmp_path / "store")
    records = write_shard(store, [b"not an image", *files], tmp_path)

    actual = predict_records(model, PixelCache(store, tmp_path), records[::-1])

    np.testing.assert_allclose(actual.probabilities[-2::-1], expected.probabilities, atol=1e-4)


def test_each_source_is_read_once(model, files):
    unread_files = dict(enumerate(files))

    results = list(predict_images(model, range(len(files)), unread_files.pop))

    assert len(results) == len(files)
