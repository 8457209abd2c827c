"""Matching of images by local features, under rotation, mirroring, scaling and cropping.

Each image's strongest SIFT features vote for the images that hold their nearest neighbors. Only the
few with the most votes are then matched in full, which keeps the cost near linear.
"""

import math
from collections.abc import Sequence
from typing import Any

import cv2
import faiss
import numpy as np
from faiss.contrib.ivf_tools import add_preassigned

# Candidate search.
MAX_VOTING_FEATURES = 48  # per image
NEIGHBOR_COUNT = 12  # per voting feature
MAX_CANDIDATES = 6  # per image
MIN_VOTES = 0.5
FEATURE_DIMENSIONS = 64  # of a mirror-invariant descriptor
PCA_DIMENSIONS = 32
FEATURES_PER_CELL = 64  # of the inverted index
PROBED_CELL_COUNT = 16
MAX_SCANNED_FEATURES = 1024  # per voting feature
MAX_TRAINING_FEATURES = 50_000
CHUNK_SIZE = 2048  # images

# Alignment.
MIN_DESCRIPTOR_SIMILARITY = 0.85
MIN_INLIERS = 6
CONCLUSIVE_INLIERS = 12
MAX_AREA_SCALE = 9

# How mirroring an image permutes a SIFT descriptor's 4 x 4 cells and 8 orientations.
MIRROR_PERMUTATION = np.arange(128).reshape(4, 4, 8)[::-1, :, -np.arange(8)].ravel()


def find_keypoint_candidates(
    signatures: Sequence[np.ndarray], query_indices: np.ndarray
) -> set[tuple[int, int]]:
    """Return pairs of one of `query_indices` and another image that shares features with it."""
    feature_counts = np.array(
        [min(int(signature["keypoint_count"]), MAX_VOTING_FEATURES) for signature in signatures]
    )
    image_by_feature = np.repeat(np.arange(len(signatures)), feature_counts)
    textured_indices = np.flatnonzero(feature_counts)
    if len(image_by_feature) < 2 * PCA_DIMENSIONS:  # too few features to train an index
        return {
            (query, other)
            for query in query_indices.tolist()
            for other in textured_indices.tolist()
            if query != other
        }

    def stack_features(image_indices: np.ndarray) -> np.ndarray:
        """Return the voting features, which are equal for an image and its mirror image."""
        descriptors = np.concatenate(
            [signatures[index]["descriptors"][: feature_counts[index]] for index in image_indices]
        )
        mirrored_half = descriptors[:, MIRROR_PERMUTATION[:FEATURE_DIMENSIONS]]
        return descriptors[:, :FEATURE_DIMENSIONS].astype(np.float32) + mirrored_half

    search_index = _create_search_index(len(image_by_feature))
    training_stride = 1 + len(image_by_feature) // MAX_TRAINING_FEATURES
    search_index.train(stack_features(textured_indices[::training_stride]))
    for chunk in _split_into_chunks(textured_indices):
        _add_features(search_index, stack_features(chunk))

    pairs = set()
    for chunk in _split_into_chunks(query_indices[feature_counts[query_indices] > 0]):
        distances, neighbors = search_index.search(stack_features(chunk), NEIGHBOR_COUNT)
        boundaries = np.cumsum(feature_counts[chunk])[:-1]
        voted_images = np.split(image_by_feature[neighbors], boundaries)
        weights = np.split(_compute_vote_weights(distances, neighbors), boundaries)
        for query, images, image_weights in zip(chunk.tolist(), voted_images, weights, strict=True):
            pairs |= {(query, other) for other in _select_candidates(query, images, image_weights)}
    return pairs


def estimate_alignment(first: np.ndarray, second: np.ndarray) -> np.ndarray | None:
    """Return the affine matrix from the signature `first` to `second`, by RANSAC.

    Returns None unless `MIN_INLIERS` keypoints agree on one.
    """
    if min(first["keypoint_count"], second["keypoint_count"]) < MIN_INLIERS:
        return None
    first_descriptors = _get_unit_descriptors(first)
    second_descriptors = _get_unit_descriptors(second)
    correspondences = []
    for descriptors in (first_descriptors, first_descriptors[:, MIRROR_PERMUTATION]):
        first_indices, second_indices = _match_descriptors(descriptors, second_descriptors)
        correspondences.append((first["points"][first_indices], second["points"][second_indices]))
    correspondences.sort(key=lambda point_sets: -len(point_sets[0]))

    best_affine = None
    best_inlier_count = MIN_INLIERS - 1
    for source_points, target_points in correspondences:
        if len(source_points) <= best_inlier_count or best_inlier_count >= CONCLUSIVE_INLIERS:
            break
        affine, inlier_mask = cv2.estimateAffine2D(
            source_points, target_points, ransacReprojThreshold=1.0, maxIters=200
        )
        if affine is None or not 1 / MAX_AREA_SCALE < compute_area_scale(affine) < MAX_AREA_SCALE:
            continue
        # One position can have several keypoints, each with another orientation.
        inlier_points = source_points[inlier_mask.ravel() > 0]
        inlier_count = len(set(map(tuple, inlier_points.tolist())))
        if inlier_count > best_inlier_count:
            best_affine = affine
            best_inlier_count = inlier_count
    return best_affine


def compute_area_scale(affine: np.ndarray) -> float:
    """Return the factor by which the 2 x 3 matrix `affine` scales areas."""
    return abs(affine[0, 0] * affine[1, 1] - affine[0, 1] * affine[1, 0])


def _create_search_index(feature_count: int) -> faiss.Index:
    """Create an untrained inverted multi-index with about `FEATURES_PER_CELL` in each cell."""
    # Each half of a feature selects one of 2^bits centroids, so cells are small and cheap to find.
    bits = max(1, round(math.log2(feature_count / FEATURES_PER_CELL) / 2))
    index = faiss.index_factory(FEATURE_DIMENSIONS, f"PCAR{PCA_DIMENSIONS},IMI2x{bits},Flat")
    inverted_index = faiss.extract_index_ivf(index)
    inverted_index.nprobe = PROBED_CELL_COUNT
    inverted_index.max_codes = MAX_SCANNED_FEATURES
    quantizer: Any = faiss.downcast_index(inverted_index.quantizer)
    quantizer.pq.cp.min_points_per_centroid = 1  # suppresses a warning on small datasets
    return index


def _add_features(index: Any, features: np.ndarray) -> None:
    """Do `index.add`, but find the cells by `faiss.knn`, which stores no table of distances."""
    projected = index.chain.at(0).apply(features)
    inverted_index: Any = faiss.downcast_index(index.index)
    quantizer = faiss.downcast_index(inverted_index.quantizer).pq  # type: ignore[attr-defined]
    centroids = faiss.vector_to_array(quantizer.centroids).reshape(2, quantizer.ksub, -1)
    low_codes, high_codes = (
        faiss.knn(np.ascontiguousarray(half), half_centroids, 1)[1].ravel()
        for half, half_centroids in zip(np.hsplit(projected, 2), centroids, strict=True)
    )
    add_preassigned(inverted_index, projected, low_codes + quantizer.ksub * high_codes)


def _split_into_chunks(indices: np.ndarray) -> list[np.ndarray]:
    return [indices[start : start + CHUNK_SIZE] for start in range(0, len(indices), CHUNK_SIZE)]


def _compute_vote_weights(distances: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
    """Weight each neighbor by how much closer it is than the feature's farthest one.

    A feature that many images share, as on a watermark or a backdrop, thus has no vote.
    """
    is_missing = neighbors < 0
    max_distances = np.where(is_missing, 0, distances).max(axis=1, keepdims=True).clip(1)
    return np.where(is_missing, 0, 1 - np.minimum(distances, max_distances) / max_distances) ** 2


def _select_candidates(query: int, voted_images: np.ndarray, weights: np.ndarray) -> list[int]:
    """Return the images other than `query` that have the most weighted votes."""
    images, inverse_indices = np.unique(voted_images.ravel(), return_inverse=True)
    votes = np.bincount(inverse_indices, weights.ravel()) * (images != query)
    top_indices = np.argsort(-votes)[:MAX_CANDIDATES]
    return images[top_indices[votes[top_indices] >= MIN_VOTES]].tolist()


def _get_unit_descriptors(signature: np.ndarray) -> np.ndarray:
    return signature["descriptors"][: signature["keypoint_count"]].astype(np.float32) / 255


def _match_descriptors(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices in `first` and in `second` of the similar mutual nearest neighbors."""
    similarities = first @ second.T
    first_indices = np.arange(len(first))
    second_indices = similarities.argmax(axis=1)
    is_mutual = similarities.argmax(axis=0)[second_indices] == first_indices
    is_similar = similarities[first_indices, second_indices] >= MIN_DESCRIPTOR_SIMILARITY
    is_match = is_mutual & is_similar
    return first_indices[is_match], second_indices[is_match]
