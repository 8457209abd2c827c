import asyncio
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from plantmodels.inference.predictions import Predictions
from tasks.serving import batching
from tasks.serving.batching import MAX_BATCH_SIZE, BatchPredictor
from tasks.serving.reloader import LoadedModel
from tasks.serving.workers import SerialWorker


def create_loaded_model(offset):
    return LoadedModel("1", offset, torch.get_num_threads(), torch.get_num_threads())


def predict_sums(offset, images):
    """Stand in for a model, which is a number, on images that are numbers."""
    return Predictions(["a"], np.ones((len(images), 1)), np.array(images) + offset)


@pytest.fixture
def predict(monkeypatch):
    mock = Mock(side_effect=predict_sums)
    monkeypatch.setattr(batching, "predict_tiled_images", mock)
    return mock


def send_requests(models):
    """Send image `i` to `models[i]`, all at once, and return each score or error."""

    async def is_disconnected():
        await asyncio.sleep(0)
        return False

    async def gather_results():
        predictor = BatchPredictor(SerialWorker())
        requests = [
            predictor.predict_image(model, image, is_disconnected)
            for image, model in enumerate(models)
        ]
        return await asyncio.gather(*requests, return_exceptions=True)

    return [
        result.ood_scores.item() if isinstance(result, Predictions) else result
        for result in asyncio.run(gather_results())
    ]


def test_waiting_requests_share_batches_and_get_their_own_rows(predict):
    assert send_requests([create_loaded_model(0)] * (MAX_BATCH_SIZE + 2)) == [
        *range(MAX_BATCH_SIZE + 2)
    ]
    assert [len(call.args[1]) for call in predict.call_args_list] == [MAX_BATCH_SIZE, 2]


def test_requests_from_both_sides_of_a_reload_get_their_own_model(predict):
    assert send_requests([create_loaded_model(0), create_loaded_model(100)] * 2) == [0, 101, 2, 103]


def test_failed_batch_fails_only_its_first_request(predict):
    error = MemoryError()
    predict.side_effect = [error, predict_sums(0, [1, 2])]

    assert send_requests([create_loaded_model(0)] * 3) == [error, 1, 2]
