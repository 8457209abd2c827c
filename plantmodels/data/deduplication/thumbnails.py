"""Matching of images by the DCT of their thumbnails, under mirroring and quarter turns.

This finds what keypoints miss: stretched copies, and images with little texture.
"""

from collections.abc import Iterator

import cv2
import faiss
import numpy as np

from plantmodels.data.deduplication.signatures import GRAYSCALE_SIZE, THUMBNAIL_SIZE

NEIGHBOR_COUNT = 8
SEARCH_FREQUENCY_COUNT = 7  # the lowest frequencies on each axis
MIN_CORRELATION = 0.95


def find_thumbnail_candidates(
    thumbnails: np.ndarray, query_indices: np.ndarray
) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yield one of `query_indices`, a similar image's index, and the affine matrix between them."""
    spectra = np.stack([cv2.dct(image) for image in thumbnails.mean(axis=3, dtype=np.float32)])
    # Any two leaves on plain backgrounds share their coarse shape, so detail gets more weight.
    frequencies = np.arange(THUMBNAIL_SIZE, dtype=np.float32)
    spectra *= np.hypot(frequencies[:, None], frequencies[None, :])
    spectra /= np.linalg.norm(spectra, axis=(1, 2), keepdims=True).clip(1.0)

    # Mirroring only changes the coefficients' signs, and transposing only swaps them.
    magnitudes = np.abs(spectra[:, :SEARCH_FREQUENCY_COUNT, :SEARCH_FREQUENCY_COUNT])
    rows, columns = np.triu_indices(SEARCH_FREQUENCY_COUNT)
    invariants = (magnitudes + magnitudes.transpose(0, 2, 1))[:, rows, columns]
    neighbor_count = min(NEIGHBOR_COUNT, len(spectra))
    _, neighbors_by_query = faiss.knn(invariants[query_indices], invariants, neighbor_count)

    mirror_signs = np.stack([np.ones_like(frequencies), (-1) ** frequencies])
    for neighbors in neighbors_by_query.T:
        neighbor_spectra = spectra[neighbors]
        transposes = np.stack([neighbor_spectra, neighbor_spectra.transpose(0, 2, 1)], axis=1)
        products = spectra[query_indices, None] * transposes
        # One correlation for each of the eight orientations.
        correlations = (mirror_signs @ products @ mirror_signs.T).reshape(-1, 8)
        is_match = (correlations.max(axis=1) >= MIN_CORRELATION) & (neighbors != query_indices)
        for index in np.flatnonzero(is_match):
            orientation = np.unravel_index(correlations[index].argmax(), (2, 2, 2))
            affine = _create_orientation_matrix(*map(bool, orientation))
            yield int(query_indices[index]), int(neighbors[index]), affine


def _create_orientation_matrix(transpose: bool, flip_y: bool, flip_x: bool) -> np.ndarray:
    """Return the affine matrix of one orientation, in the coordinates of `grayscale`."""
    max_coordinate = GRAYSCALE_SIZE - 1
    x_row = [-1, 0, max_coordinate] if flip_x else [1, 0, 0]
    y_row = [0, -1, max_coordinate] if flip_y else [0, 1, 0]
    return np.array([y_row, x_row] if transpose else [x_row, y_row], dtype=np.float64)
