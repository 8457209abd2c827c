"""Export a saved model for `predict`, and check it. `tasks.pipeline.onnx_storage` runs this.

    python -m tasks.registry.onnx_export_script MODEL_DIRECTORY IMAGES.npy OUTPUT.onnx

It is a process of its own, since tracing sets flags that every thread's torch reads.
"""

import sys
from pathlib import Path

import numpy as np

from plantmodels.inference.onnx_export import export_float32
from plantmodels.inference.onnx_predictor import OnnxPredictor
from plantmodels.inference.predictions import Predictions
from plantmodels.inference.trained_model import TrainedModel

MAX_PROBABILITY_ERROR = 1e-3
MAX_OOD_SCORE_ERROR = 1e-2


def count_mismatches(actual: Predictions, expected: Predictions) -> int:
    """Return the number of images whose outputs differ by more than rounding, or are NaN."""
    probability_errors = np.abs(actual.probabilities - expected.probabilities).max(axis=1)
    has_same_score = np.isclose(
        actual.ood_scores, expected.ood_scores, rtol=MAX_OOD_SCORE_ERROR, atol=MAX_OOD_SCORE_ERROR
    )
    return int(np.sum(~((probability_errors <= MAX_PROBABILITY_ERROR) & has_same_score)))


def main(model_directory: Path, images_path: Path, output_path: Path) -> None:
    model = TrainedModel.load(model_directory)
    images = list(np.load(images_path))
    expected = model.predict_batch(images)
    export_float32(model, output_path, dynamic_batch=False)
    actual = OnnxPredictor(output_path).predict_batch(images)
    mismatch_count = count_mismatches(actual, expected)
    # EA-HFA's point selection is discontinuous, so rounding can change one image's outputs.
    max_mismatch_count = int(model.network_name == "ea-hfa" and len(images) > 1)
    is_finite = np.isfinite(actual.probabilities).all() and np.isfinite(actual.ood_scores).all()
    if mismatch_count > max_mismatch_count or not is_finite:
        sys.exit(f"The file differs from PyTorch on {mismatch_count} of {len(images)} images.")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
