"""The interface of everything that predicts on decoded images."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from plantmodels.config import DecodeSpec
from plantmodels.inference.label_rule import LabelRule
from plantmodels.inference.predictions import Predictions


class InferenceBackend(Protocol):
    """The interface of `TrainedModel`, `TorchPredictor` and `OnnxPredictor`."""

    @property
    def decode_spec(self) -> DecodeSpec:
        """How an input image is decoded to a square."""

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the probabilities."""

    @property
    def label_rule(self) -> LabelRule | None:
        """How several labels are reported for one image. It is None for a single-label model."""

    @property
    def severity_grades(self) -> tuple[str, ...]:
        """The grades of the severity output, ascending. It is empty if there is none."""

    @property
    def healthy_classes(self) -> list[str]:
        """The classes that denote no disease. It is empty if none is known."""

    @property
    def chunk_size(self) -> int:
        """The number of images to decode before each call of `predict_batch`."""

    def predict_batch(self, pixels: Sequence[np.ndarray]) -> Predictions:
        """Predict on images that are decoded with `decode_spec`."""
