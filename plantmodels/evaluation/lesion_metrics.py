"""Pixel average precision (AP) of lesion maps, and the color index that is their baseline."""

import math

import numpy as np

from plantmodels.evaluation.lesion_maps import convert_to_map, decode_working_image

LEVEL_COUNT = 256
CHUNK_SIZE = 1 << 20  # pixels; `bincount` widens its input to 8 bytes a pixel
# The index spans -510 to 510. Foliage and lesions lie within this range, which gets all the levels.
COLOR_INDEX_RANGE = (-128, 255)


class PixelAveragePrecision:
    """Accumulates the AP of uint8 maps exactly, in histograms of constant size."""

    def __init__(self) -> None:
        self.image_count = 0
        self._histogram = np.zeros((2, LEVEL_COUNT), np.int64)  # other pixels, then lesion pixels
        self._lesion_image_count = 0
        self._precision_sum = 0.0

    def add_image(self, lesion_map: np.ndarray, is_lesion: np.ndarray) -> float:
        """Add a uint8 map and its boolean mask. Return their AP, or NaN if the mask is empty."""
        if lesion_map.dtype != np.uint8 or lesion_map.shape != is_lesion.shape:
            raise ValueError(
                f"lesion_map must be uint8 with the shape of is_lesion, {is_lesion.shape}, "
                f"not {lesion_map.dtype} {lesion_map.shape}."
            )
        histogram = np.zeros_like(self._histogram)
        values, labels = lesion_map.ravel(), is_lesion.astype(bool, copy=False).ravel()
        for start in range(0, len(values), CHUNK_SIZE):
            chunk = slice(start, start + CHUNK_SIZE)
            bins = LEVEL_COUNT * labels[chunk] + values[chunk]
            histogram += np.bincount(bins, minlength=histogram.size).reshape(histogram.shape)
        self._histogram += histogram
        self.image_count += 1
        precision = _compute_average_precision(histogram)
        if not math.isnan(precision):
            self._lesion_image_count += 1
            self._precision_sum += precision
        return precision

    @property
    def pooled(self) -> float:
        """The AP over all pixels of all images, or NaN if none is a lesion."""
        return _compute_average_precision(self._histogram)

    @property
    def image_mean(self) -> float:
        """The mean AP of the images that have a lesion, or NaN if none has."""
        image_count = self._lesion_image_count
        return self._precision_sum / image_count if image_count else math.nan

    @property
    def lesion_fraction(self) -> float:
        """The fraction of all pixels that are lesions, which is the pooled AP of a random map."""
        pixel_count = self._histogram.sum()
        return float(self._histogram[1].sum() / pixel_count) if pixel_count else math.nan


def compute_color_index_map(data: bytes) -> np.ndarray:
    """Return 2R - G - B of the encoded image `data`, as uint8 at the shape of its lesion map."""
    image, full_size = decode_working_image(data)
    index = np.asarray(image, np.float32) @ np.array([2, -1, -1], np.float32)
    low, high = COLOR_INDEX_RANGE
    return convert_to_map((index - low) / (high - low), full_size)


def _compute_average_precision(histogram: np.ndarray) -> float:
    """Return the mean precision over lesion pixels, with each level as one threshold."""
    other_counts, lesion_counts = histogram[:, ::-1]
    if not lesion_counts.any():
        return math.nan
    precisions = lesion_counts.cumsum() / (lesion_counts + other_counts).cumsum().clip(min=1)
    return float(precisions @ lesion_counts / lesion_counts.sum())
