"""Combine the requests that wait for the inference thread into batches. None waits for a batch."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from plantmodels.data.decoding.tiles import TiledImage
from plantmodels.inference.predictions import Predictions
from plantmodels.inference.tiling import predict_tiled_images
from tasks.serving.reloader import LoadedModel
from tasks.serving.workers import DisconnectCheck, SerialWorker

MAX_BATCH_SIZE = 16


@dataclass(eq=False)
class _Request:
    loaded: LoadedModel
    image: TiledImage
    predictions: Predictions | None = None


class BatchPredictor:
    """Predicts on `worker`. A request whose turn has come also computes those behind it."""

    def __init__(self, worker: SerialWorker) -> None:
        self._worker = worker
        self._requests: list[_Request] = []

    async def predict_image(
        self, loaded: LoadedModel, image: TiledImage, is_disconnected: DisconnectCheck
    ) -> Predictions:
        """Return the one row of predictions of `loaded` for `image`."""
        request = _Request(loaded, image)
        self._requests.append(request)
        try:
            return await self._worker.run(partial(self._complete_request, request), is_disconnected)
        finally:
            self._requests.remove(request)

    def _complete_request(self, request: _Request) -> Predictions:
        if request.predictions is None:
            waiting_requests = [
                other
                for other in self._requests.copy()  # the event loop's thread changes the list
                if other is not request
                and other.predictions is None
                and other.loaded is request.loaded
            ]
            _predict_requests([request, *waiting_requests][:MAX_BATCH_SIZE])
        assert request.predictions is not None
        return request.predictions


def _predict_requests(requests: list[_Request]) -> None:
    loaded = requests[0].loaded
    torch.set_num_threads(loaded.thread_count if len(requests) == 1 else loaded.max_thread_count)
    predictions = predict_tiled_images(loaded.model, [request.image for request in requests])
    for index, request in enumerate(requests):
        request.predictions = predictions.select_rows(np.array([index]))
