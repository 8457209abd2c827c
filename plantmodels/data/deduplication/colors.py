"""Color descriptors, as weak evidence that two images show one leaf."""

from collections.abc import Sequence

import faiss
import numpy as np

NEIGHBOR_COUNT = 3
MAX_COLOR_DISTANCE = 45  # 97% of the nearest pairs that show one lab leaf are closer


def compute_color_descriptors(signatures: Sequence[np.ndarray]) -> np.ndarray:
    """Return one row per image, of quantiles of its log color ratios and brightness.

    These hardly change when a leaf is rotated, moved or shaded.
    """
    pixels = np.stack([signature["thumbnail"].reshape(-1, 3) for signature in signatures])
    red, green, blue = np.log(pixels.astype(np.float32) + 12).transpose(2, 0, 1)
    channels = (green - blue, 2 * (red - green), green / 5)
    return 100 * np.hstack([np.sort(channel, axis=1)[:, 8::16] for channel in channels])


def find_similar_color_pairs(colors: np.ndarray) -> list[tuple[int, int]]:
    """Return each row index of `colors` paired with its nearest neighbors, closest pairs first."""
    # A row's nearest neighbor is the row itself.
    squared_distances, neighbors = faiss.knn(colors, colors, min(NEIGHBOR_COUNT + 1, len(colors)))
    entries = [
        (float(squared_distance), index, int(neighbors[index, rank]))
        for (index, rank), squared_distance in np.ndenumerate(squared_distances)
        if squared_distance <= MAX_COLOR_DISTANCE**2
    ]
    return [(index, neighbor) for _, index, neighbor in sorted(entries)]
