"""The order in which unlabeled images are worth labeling: greedy, uncertainty-weighted coverage.

An image covers those that resemble it. Each step selects the image that adds the most coverage,
where an image counts by the model's uncertainty about it. Typical images of a kind that the model
confuses thus come first, and the near-duplicates of a selected image come last.
"""

import heapq

import numpy as np

KERNEL_SHARPNESS = 3.0  # the kernel of two unit vectors is exp(sharpness * (cosine - 1))
MAX_COVERED_IMAGES = 5000  # their kernel matrix takes 100 MB
MIN_UNCERTAINTY = 1e-3  # so that coverage still orders the images that the model is certain of


def compute_margins(probabilities: np.ndarray) -> np.ndarray:
    """Return the gap (N,) between the two largest of each row of `probabilities` (N, classes)."""
    top_two = np.sort(probabilities, axis=1)[:, -2:]
    return top_two[:, 1] - top_two[:, 0]


def order_by_coverage(embeddings: np.ndarray, margins: np.ndarray) -> list[int]:
    """Return the row indices of `embeddings` (N, F) and `margins` (N,), the most useful first.

    Only the first `MAX_COVERED_IMAGES` rows are selected by coverage, so they should be a random
    sample. The others follow by increasing margin.
    """
    if len(embeddings) == 0:
        return []
    kernel = _compute_kernel(embeddings[:MAX_COVERED_IMAGES])
    covered_count = len(kernel)
    weights = np.maximum(1 - margins[:covered_count], MIN_UNCERTAINTY).astype(np.float32)
    coverage = np.zeros(covered_count, np.float32)
    # A gain only falls as coverage grows, so a stale one is an upper bound (lazy greedy).
    heap = [(-gain, index) for index, gain in enumerate((kernel @ weights).tolist())]
    heapq.heapify(heap)
    order = []
    while heap:
        _, index = heapq.heappop(heap)
        gain = float(np.maximum(kernel[index] - coverage, 0) @ weights)
        if heap and gain < -heap[0][0]:
            heapq.heappush(heap, (-gain, index))
        else:
            order.append(index)
            np.maximum(coverage, kernel[index], out=coverage)
    return order + (covered_count + np.argsort(margins[covered_count:], kind="stable")).tolist()


def _compute_kernel(embeddings: np.ndarray) -> np.ndarray:
    """Return the similarities (N, N). Centering removes what all of the images have in common."""
    vectors = _normalize_rows(np.nan_to_num(embeddings.astype(np.float32), posinf=0, neginf=0))
    vectors = _normalize_rows(vectors - vectors.mean(axis=0))
    kernel = vectors @ vectors.T
    kernel -= 1
    kernel *= KERNEL_SHARPNESS
    return np.exp(kernel, out=kernel)


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-6)
