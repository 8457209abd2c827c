"""Streaming inference over any number of encoded images, in input order and bounded memory."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from plantmodels.common.parallel import map_in_threads
from plantmodels.data.decoding.decoder import UnreadableImageError
from plantmodels.data.decoding.tiles import TiledImage, decode_tiled_image
from plantmodels.inference.backend import InferenceBackend
from plantmodels.inference.predictions import STATUS_UNREADABLE, Diagnosis, Predictions
from plantmodels.inference.tiling import MEAN_TILES_PER_IMAGE, predict_tiled_images

Source = TypeVar("Source")


@dataclass(frozen=True)
class ClassificationResult:
    """What users get for one image. `error` is set only if the image is unreadable."""

    label: str
    confidence: float
    status: str
    error: str = ""
    additional_labels: tuple[str, ...] | None = None  # None unless the model is multi-label
    severity: str = ""  # empty unless the model has that output
    probabilities: dict[str, float] | None = None  # by class; None unless requested
    embedding: np.ndarray | None = field(default=None, compare=False)  # (F,); likewise

    @classmethod
    def from_predictions(
        cls, predictions: Predictions | str, include_probabilities: bool = False
    ) -> "ClassificationResult":
        """Convert one image's `predictions`, or the message of its decoding error."""
        if isinstance(predictions, str):
            return cls(label="", confidence=math.nan, status=STATUS_UNREADABLE, error=predictions)
        [(labels, severity)] = predictions.diagnoses
        probabilities = None
        if include_probabilities:
            probabilities = dict(
                zip(predictions.classes, predictions.probabilities[0].tolist(), strict=True)
            )
        return cls(
            label=labels[0],
            confidence=float(predictions.confidences[0]),
            status=str(predictions.statuses[0]),
            additional_labels=labels[1:] if predictions.label_rule else None,
            severity=severity,
            probabilities=probabilities,
            embedding=None if predictions.embeddings is None else predictions.embeddings[0],
        )

    @property
    def diagnosis(self) -> Diagnosis:
        """The labels and the severity."""
        return Diagnosis((self.label, *(self.additional_labels or ())), self.severity)

    def to_dict(self) -> dict[str, Any]:
        """Serialize with the keys of the HTTP response and the MLflow model's columns."""
        values: dict[str, Any] = {
            "label": self.label,
            "confidence": self.confidence,
            "status": self.status,
            "error": self.error,
        }
        if self.additional_labels is not None:
            values["additional_labels"] = list(self.additional_labels)
        if self.severity:
            values["severity"] = self.severity
        if self.probabilities is not None:
            values["probabilities"] = self.probabilities
        if self.embedding is not None:
            values["embedding"] = self.embedding.tolist()
        return values


def classify_images(
    backend: InferenceBackend,
    sources: Iterable[Source],
    read_bytes: Callable[[Source], bytes],
    include_probabilities: bool = False,
) -> Iterator[tuple[Source, ClassificationResult]]:
    """Yield each of `sources` with its result. `read_bytes` returns a source's encoded image."""
    for source, predictions in predict_images(backend, sources, read_bytes):
        yield source, ClassificationResult.from_predictions(predictions, include_probabilities)


def predict_images(
    backend: InferenceBackend, sources: Iterable[Source], read_bytes: Callable[[Source], bytes]
) -> Iterator[tuple[Source, Predictions | str]]:
    """Yield each of `sources` with its one-row `Predictions`, or its decoding error's message."""

    def decode_source(source: Source) -> tuple[Source, TiledImage | str]:
        try:
            return source, decode_tiled_image(read_bytes(source), backend.decode_spec)
        except UnreadableImageError as error:
            return source, str(error)

    decoded_sources = map_in_threads(decode_source, sources)
    while chunk := _take_chunk(decoded_sources, backend.chunk_size):
        images = [decoded for _, decoded in chunk if not isinstance(decoded, str)]
        image_predictions = _iterate_predictions(backend, images)
        for source, decoded in chunk:
            if isinstance(decoded, str):
                yield source, decoded
            else:
                yield source, next(image_predictions)


def _take_chunk(
    decoded_sources: Iterator[tuple[Source, TiledImage | str]], chunk_size: int
) -> list[tuple[Source, TiledImage | str]]:
    """Return the next `chunk_size` items, or fewer if they have many tiles."""
    chunk = []
    tile_count = 0
    for source, decoded in islice(decoded_sources, chunk_size):
        chunk.append((source, decoded))
        if not isinstance(decoded, str):
            tile_count += sum(map(len, decoded.grids))
        if tile_count >= MEAN_TILES_PER_IMAGE * chunk_size:
            break
    return chunk


def _iterate_predictions(
    backend: InferenceBackend, images: list[TiledImage]
) -> Iterator[Predictions]:
    """Yield one row per image. Being lazy, it never calls `backend` with an empty batch."""
    predictions = predict_tiled_images(backend, images)
    for index in range(len(images)):
        yield predictions.select_rows(np.array([index]))
