"""An `Evaluator` for selected images, in a module that workers can import without Prefect."""

from collections.abc import Sequence

from plantmodels.data.cache import PixelCache
from plantmodels.data.manifest import ImageRecord, Manifest
from plantmodels.evaluation.evaluators import predict_records
from plantmodels.inference.predictions import Predictions
from plantmodels.inference.trained_model import TrainedModel


def predict_selection(
    records: Sequence[ImageRecord], model: TrainedModel, cache: PixelCache, manifest: Manifest
) -> Predictions:
    """Predict on `records` of `manifest`. With `records` bound, this is an `Evaluator`."""
    return predict_records(model, cache, records)
