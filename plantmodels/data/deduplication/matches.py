"""Detection of duplicates and near-duplicates.

Thumbnails and keypoints propose candidate pairs, and a comparison of the aligned pixels decides.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from threadpoolctl import threadpool_limits

from plantmodels.data.deduplication.keypoints import (
    compute_area_scale,
    estimate_alignment,
    find_keypoint_candidates,
)
from plantmodels.data.deduplication.signatures import GRAYSCALE_SIZE, compute_content_mask
from plantmodels.data.deduplication.thumbnails import find_thumbnail_candidates

MIN_COPY_CORRELATION = 0.9
MIN_NEAR_DUPLICATE_CORRELATION = 0.6
# The local mismatch is 0 for equal detail, and about 1 for unrelated detail.
MAX_COPY_MISMATCH = 0.4
MAX_IDENTITY_MISMATCH = 0.08  # stricter, since all images of a fixed camera align by the identity
MAX_IDENTITY_DISPLACEMENT = 1.5  # pixels
MIN_OVERLAP_FRACTION = 0.2
NOISE_LEVEL = 3  # gray levels; a smaller difference may come from compression


@dataclass(frozen=True)
class ImageMatch:
    """The indices of two images that show the same scene."""

    first: int
    second: int
    is_copy: bool  # of one shot; otherwise they are probably two shots of one leaf
    correlation: float


class _Comparison(NamedTuple):
    is_copy: bool
    correlation: float


def find_matches(signatures: Sequence[np.ndarray], query_indices: np.ndarray) -> list[ImageMatch]:
    """Return the matches between one of `query_indices` and any other image, closest first."""
    # Each candidate pair, with its smaller index first, and its alignment if that is known.
    alignments: dict[tuple[int, int], np.ndarray | None] = {
        (min(pair), max(pair)): None for pair in find_keypoint_candidates(signatures, query_indices)
    }
    thumbnails = np.stack([signature["thumbnail"] for signature in signatures])
    for query, other, affine in find_thumbnail_candidates(thumbnails, query_indices):
        if query < other:
            alignments[query, other] = affine
        else:
            alignments[other, query] = cv2.invertAffineTransform(affine)

    matches = []
    with threadpool_limits(1):  # the matrix products are too small to gain from threads
        for first, second in sorted(alignments):
            is_copy, correlation = _compare_signatures(
                signatures[first], signatures[second], alignments[first, second]
            )
            if correlation >= MIN_NEAR_DUPLICATE_CORRELATION:
                matches.append(ImageMatch(first, second, is_copy, correlation))
    return sorted(matches, key=lambda match: -match.correlation)


def _compare_signatures(
    first: np.ndarray, second: np.ndarray, thumbnail_affine: np.ndarray | None
) -> _Comparison:
    """Return the better comparison, under `thumbnail_affine` or the keypoints' alignment."""
    comparisons = []
    if thumbnail_affine is not None:
        comparison = _compare_pixels(first["grayscale"], second["grayscale"], thumbnail_affine)
        if comparison.is_copy:
            return comparison
        comparisons.append(comparison)
    keypoint_affine = estimate_alignment(first, second)
    if keypoint_affine is not None:
        comparisons.append(
            _compare_pixels(first["grayscale"], second["grayscale"], keypoint_affine)
        )
    return max(comparisons, default=_Comparison(False, 0.0))


def _compare_pixels(first: np.ndarray, second: np.ndarray, affine: np.ndarray) -> _Comparison:
    """Compare the band-pass detail of two grayscale images, where `affine` makes them overlap."""
    if compute_area_scale(affine) > 1:  # compare at the lower of the two resolutions
        first, second = second, first
        affine = cv2.invertAffineTransform(affine)

    warped_mask = _warp_image(compute_content_mask(first), affine) > 0.99
    overlap = (warped_mask * compute_content_mask(second)).astype(np.float32)
    if cv2.countNonZero(overlap) < MIN_OVERLAP_FRACTION * overlap.size:
        return _Comparison(False, 0.0)

    images = [_warp_image(first, affine), second.astype(np.float32)]
    first_fine, second_fine = _apply_masked_blur(images, overlap, kernel_size=5, sigma=0.8)
    first_coarse, second_coarse = _apply_masked_blur(images, overlap, kernel_size=15, sigma=3)
    first_detail = (first_fine - first_coarse) * overlap
    second_detail = (second_fine - second_coarse) * overlap
    first_norm = cv2.norm(first_detail) + 1e-6
    second_norm = cv2.norm(second_detail) + 1e-6
    correlation = float(np.vdot(first_detail, second_detail)) / (first_norm * second_norm)
    if correlation < MIN_COPY_CORRELATION:
        return _Comparison(False, correlation)

    # Another leaf on the same backdrop also correlates, but somewhere its detail is unrelated.
    first_detail *= second_norm / first_norm
    mismatch = _compute_local_mismatch(first_detail, second_detail, overlap)
    max_mismatch = MAX_IDENTITY_MISMATCH if _is_near_identity(affine) else MAX_COPY_MISMATCH
    return _Comparison(bool(mismatch.size and mismatch.max() <= max_mismatch), correlation)


def _compute_local_mismatch(
    first_detail: np.ndarray, second_detail: np.ndarray, overlap: np.ndarray
) -> np.ndarray:
    """Return the local squared error relative to the local energy, at each interior pixel."""
    squared_error, energy = _apply_masked_blur(
        [(first_detail - second_detail) ** 2, first_detail**2 + second_detail**2],
        overlap,
        kernel_size=11,
        sigma=2,
    )
    # The border is omitted: a rotation smears its fill color there, and captions go there.
    is_interior = cv2.erode(overlap, np.ones((13, 13)), borderValue=0) > 0
    return (squared_error / (energy + 2 * NOISE_LEVEL**2))[is_interior]


def _warp_image(image: np.ndarray, affine: np.ndarray) -> np.ndarray:
    return cv2.warpAffine(image.astype(np.float32), affine, (GRAYSCALE_SIZE, GRAYSCALE_SIZE))


def _apply_masked_blur(
    images: list[np.ndarray], mask: np.ndarray, kernel_size: int, sigma: float
) -> list[np.ndarray]:
    """Return a Gaussian blur of each of `images` that uses only the pixels within `mask`."""
    kernel_shape = (kernel_size, kernel_size)
    weights = cv2.GaussianBlur(mask, kernel_shape, sigma) + 1e-6
    return [cv2.GaussianBlur(image * mask, kernel_shape, sigma) / weights for image in images]


def _is_near_identity(affine: np.ndarray) -> bool:
    corners = np.array([[0, 0, 1], [0, GRAYSCALE_SIZE, 1], [GRAYSCALE_SIZE, 0, 1]])
    displacements = np.abs(corners @ affine.T - corners[:, :2])
    return bool(displacements.max() < MAX_IDENTITY_DISPLACEMENT)
