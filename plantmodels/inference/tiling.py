"""Refine the prediction on a whole frame with the predictions on its tiles.

An image is diseased if any part of it is, so tiles are not averaged: healthy ones would outvote a
diseased one. Their out-of-distribution (OOD) scores tell whether the model was trained on images
like the tiles, as when several leaves share a frame, or on images like the frame.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from plantmodels.data.decoding.tiles import TiledImage, Tiles
from plantmodels.inference.backend import InferenceBackend
from plantmodels.inference.predictions import CONFIDENCE_THRESHOLD, OOD_THRESHOLD, Predictions

MAX_TYPICAL_OOD_SCORE = 0.5  # a diseased frame up to this score is not tiled
OOD_SCORE_MARGIN = 0.15  # tiles replace the frame if their mean score is lower by this much
# A tile with this probability against the frame's class contradicts the frame. Averaging the two
# then leaves that class at most (1 + 0.2) / 2, which is CONFIDENCE_THRESHOLD.
MIN_CONTRADICTION_PROBABILITY = 0.8
TIE_BREAK_WEIGHT = 0.15  # of the frame; too low to lift a tie to CONFIDENCE_THRESHOLD
MEAN_TILES_PER_IMAGE = 4  # assumed when images are grouped, to bound the tiles in memory

# Yields any of the given image indices, in any order, each with its grids from coarse to fine
TileLoader = Callable[[list[int]], Iterable[tuple[int, list[Tiles]]]]


class _Estimate(NamedTuple):
    probabilities: np.ndarray  # (classes,)
    ood_score: float


def predict_tiled_images(backend: InferenceBackend, images: Sequence[TiledImage]) -> Predictions:
    """Predict on the frame of each of `images`, and on its tiles where they are needed."""
    frames = backend.predict_batch([image.frame for image in images])
    return refine_with_tiles(
        backend, frames, lambda indices: [(index, images[index].grids) for index in indices]
    )


def refine_with_tiles(
    backend: InferenceBackend, frames: Predictions, load_tiles: TileLoader
) -> Predictions:
    """Return the predictions `frames` of `backend`, revised where tiles give other evidence.

    `load_tiles` is called once, with only the indices whose prediction tiles could change. The
    severity and the embedding stay those of the frame.
    """
    if backend.decode_spec.framing != "whole":
        return frames
    pooler = _TilePooler(np.isin(frames.classes, backend.healthy_classes))
    estimates = list(map(_Estimate, frames.probabilities, frames.ood_scores))
    indices = [index for index, frame in enumerate(estimates) if pooler.needs_tiles(frame)]
    tiled_images = ((index, grids) for index, grids in load_tiles(indices) if grids)
    images_per_call = max(1, backend.chunk_size // MEAN_TILES_PER_IMAGE)
    probabilities, ood_scores = frames.probabilities.copy(), frames.ood_scores.copy()
    while pending_grids := dict(islice(tiled_images, images_per_call)):
        while pending_grids:
            grid_predictions = _predict_grids(
                backend, [grids[0] for grids in pending_grids.values()]
            )
            for index, tiles in zip(pending_grids, grid_predictions, strict=True):
                estimates[index] = pooler.pool_grid(estimates[index], tiles)
                probabilities[index], ood_scores[index] = estimates[index]
            pending_grids = {
                index: grids[1:]
                for index, grids in pending_grids.items()
                if grids[1:] and pooler.needs_finer_tiles(estimates[index])
            }
    return replace(frames, probabilities=probabilities, ood_scores=ood_scores)


def _predict_grids(backend: InferenceBackend, grids: Sequence[Tiles]) -> list[Predictions]:
    predictions = backend.predict_batch([tile for tiles in grids for tile in tiles])
    grid_indices = np.repeat(np.arange(len(grids)), [len(tiles) for tiles in grids])
    return [predictions.select_rows(grid_indices == index) for index in range(len(grids))]


class _TilePooler:
    """The pooling rule of one model. If no class is known to be healthy, any class may be."""

    def __init__(self, healthy_mask: np.ndarray) -> None:
        self._healthy_mask = healthy_mask
        self._has_healthy_class = bool(healthy_mask.any())

    def needs_tiles(self, frame: _Estimate) -> bool:
        """Return whether the coarsest grid is worth predicting on."""
        if not self._has_healthy_class:
            return frame.ood_score > 0  # otherwise no tile has a lower score
        return self._is_healthy(frame) or frame.ood_score > MAX_TYPICAL_OOD_SCORE

    def needs_finer_tiles(self, estimate: _Estimate) -> bool:
        """Return whether `estimate` is healthy and `ok`, which must not hide a small lesion."""
        is_confident = estimate.probabilities.max() >= CONFIDENCE_THRESHOLD
        return self._is_healthy(estimate) and is_confident and estimate.ood_score <= OOD_THRESHOLD

    def pool_grid(self, frame: _Estimate, tiles: Predictions) -> _Estimate:
        """Combine the estimate so far, `frame`, with the `tiles` of one grid."""
        if tiles.ood_scores.mean() < min(OOD_THRESHOLD, frame.ood_score - OOD_SCORE_MARGIN):
            return self._pool_tiles(frame, tiles)
        contradiction_mask = self._find_contradictions(frame, tiles)
        if not contradiction_mask.any():
            return frame
        contradiction = tiles.probabilities[contradiction_mask].mean(axis=0)
        return _Estimate((frame.probabilities + contradiction) / 2, frame.ood_score)

    def _is_healthy(self, estimate: _Estimate) -> bool:
        return bool(self._healthy_mask[estimate.probabilities.argmax()])

    def _pool_tiles(self, frame: _Estimate, tiles: Predictions) -> _Estimate:
        """Average the tiles that decide the image: the diseased ones, or the least healthy one."""
        if self._has_healthy_class:
            disease_probabilities = tiles.probabilities @ ~self._healthy_mask
            weights = disease_probabilities * (disease_probabilities > 0.5)
            weights[disease_probabilities.argmax()] += not weights.any()
        else:  # every predicted class gets an equal weight, however many tiles have it
            class_indices = tiles.probabilities.argmax(axis=1)
            weights = 1 / np.bincount(class_indices)[class_indices]
        weights = weights / weights.sum()
        # Familiar healthy tiles must not hide that the deciding ones are unfamiliar.
        ood_score = max(tiles.ood_scores.mean(), weights @ tiles.ood_scores)
        probabilities = weights @ tiles.probabilities
        if not self._has_healthy_class:
            probabilities += TIE_BREAK_WEIGHT * (frame.probabilities - probabilities)
        return _Estimate(probabilities, ood_score)

    def _find_contradictions(self, frame: _Estimate, tiles: Predictions) -> np.ndarray:
        """Return a mask of the familiar tiles that confidently deny a possibly healthy `frame`."""
        if self._has_healthy_class:
            opposing_probabilities = tiles.probabilities @ ~self._healthy_mask
            is_eligible = (tiles.ood_scores <= OOD_THRESHOLD) & self._is_healthy(frame)
        else:  # the healthy part of a diseased leaf also differs, so the bar is higher
            opposing_probabilities = 1 - tiles.probabilities[:, frame.probabilities.argmax()]
            is_eligible = tiles.ood_scores < min(OOD_THRESHOLD, frame.ood_score)
        return is_eligible & (opposing_probabilities > MIN_CONTRADICTION_PROBABILITY)
