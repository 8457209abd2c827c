"""The `Evaluator` interface: a function of a trained model and a dataset version."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from plantmodels.common.iterables import group_by
from plantmodels.common.parallel import map_in_threads
from plantmodels.data.cache import PixelCache
from plantmodels.data.decoding.tiles import Tiles, decode_tiles
from plantmodels.data.manifest import ImageRecord, Manifest
from plantmodels.inference.predictions import Predictions
from plantmodels.inference.tiling import refine_with_tiles
from plantmodels.inference.torch_predictor import TorchPredictor
from plantmodels.inference.trained_model import TrainedModel

Evaluator = Callable[[TrainedModel, PixelCache, Manifest], Any]

MAX_CAUSE_LENGTH = 200  # characters


@dataclass(frozen=True)
class EvaluatorFailure:
    """The result of an evaluator that raised an exception."""

    cause: str


def try_evaluator(
    evaluator: Evaluator, model: TrainedModel, cache: PixelCache, manifest: Manifest
) -> Any:
    """Return the result of `evaluator`, or an `EvaluatorFailure` if it raises an exception."""
    try:
        return evaluator(model, cache, manifest)
    except Exception as error:  # an arbitrary timm network can raise any exception type
        return EvaluatorFailure(f"{type(error).__name__}: {error}"[:MAX_CAUSE_LENGTH])


def predict_split(
    split: str, model: TrainedModel, cache: PixelCache, manifest: Manifest
) -> Predictions:
    """Predict on the images of `split`, with the backend that `plantlab predict` uses."""
    return predict_records(model, cache, manifest.get_split(split))


def predict_records(
    model: TrainedModel, cache: PixelCache, records: Sequence[ImageRecord]
) -> Predictions:
    """Predict on stored images as `plantlab predict` does on files, tiles included."""

    def decode_file(file: tuple[ImageRecord, bytes]) -> tuple[str, list[Tiles]]:
        record, data = file
        return record.sha256, decode_tiles(data, model.decode_spec)

    def load_tiles(indices: list[int]) -> Iterator[tuple[int, list[Tiles]]]:
        indices_by_hash = group_by(indices, lambda index: records[index].sha256)
        decode_errors = cache.get_decode_errors(records)
        decodable_records = [
            records[same_indices[0]]
            for sha256, same_indices in indices_by_hash.items()
            if sha256 not in decode_errors
        ]
        for sha256, grids in map_in_threads(
            decode_file, cache.store.read_images(decodable_records)
        ):
            for index in indices_by_hash[sha256]:
                yield index, grids

    predictor = TorchPredictor(model)
    frames = predictor.predict_batch(cache.load_pixels(records, model.decode_spec))
    return refine_with_tiles(predictor, frames, load_tiles)
