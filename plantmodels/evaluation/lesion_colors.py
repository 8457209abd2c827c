"""The evidence for lesions that color alone gives: a leaf mask, and a discoloration index.

Colors are in CIELAB, where a* runs from green to red and b* from blue to yellow.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np

MASK_SIZE = 128  # the leaf mask has the area of a square with this side, in pixels
BORDER_WIDTH = 3  # in mask pixels
MAX_GREEN_A = -6
MIN_GREEN_B = 3
MIN_BACKGROUND_FRACTION = 0.15  # of a border; a greener one gives no background color
MAX_BACKGROUND_CHROMA_RATIO = 1.3  # of a background pixel to the median of its border
MIN_LEAF_DISTANCE = 7  # from the background's color
MIN_GREEN_FRACTION = 0.03  # of a connected component that is a leaf
# The index is the projection of (L*, a*, b*) on this axis: reddening, and some yellowing.
DISCOLORATION_AXIS = np.array([0, 1, 0.25], np.float32)
TYPICAL_LEAF_INDEX = -12  # of (a*, b*) = (-18, 25)
LESION_DISCOLORATION = 12  # at which color alone gives a score of 0.5


class ColorEvidence(NamedTuple):
    """Arrays of float32 at the size of one image."""

    lab: np.ndarray  # (H, W, 3), denoised
    leaf: np.ndarray  # (H, W), from 0 to 1
    discoloration: np.ndarray  # (H, W), about 0 on healthy tissue

    def score_lesions(self, softness: float) -> np.ndarray:
        """Return scores from 0 to 1. `softness` is the width of the threshold, in CIELAB units."""
        return self.leaf * apply_sigmoid((self.discoloration - LESION_DISCOLORATION) / softness)


def compute_color_evidence(pixels: np.ndarray) -> ColorEvidence:
    """Analyze the colors of uint8 sRGB `pixels` (H, W, 3)."""
    lab = cv2.cvtColor(pixels.astype(np.float32) / 255, cv2.COLOR_RGB2Lab)
    small_lab = resize_to_area(lab, MASK_SIZE)
    mask = segment_leaves(small_lab)
    # Half of the reference is this image's own leaf color, which absorbs lighting and variety. The
    # other half is fixed, so that a leaf that is discolored all over is not its own reference.
    leaf_index = np.median(small_lab[mask] @ DISCOLORATION_AXIS) if mask.any() else 0
    reference_index = (float(leaf_index) + TYPICAL_LEAF_INDEX) / 2
    # Erosion drops the outline, where the leaf's color mixes with the background's.
    inner_mask = cv2.erode(mask.astype(np.float32), np.ones((3, 3), np.uint8))
    leaf = resize_to_match(cv2.GaussianBlur(inner_mask, (0, 0), 0.8), lab)
    lab = cv2.GaussianBlur(lab, (0, 0), max(1, _get_mean_side(lab) / 400))
    return ColorEvidence(lab, leaf, lab @ DISCOLORATION_AXIS - reference_index)


def segment_leaves(lab: np.ndarray) -> np.ndarray:
    """Return a boolean mask of the leaves, with their lesions, in an image of `MASK_SIZE`."""
    is_green = (lab[..., 1] < MAX_GREEN_A) & (lab[..., 2] > MIN_GREEN_B)
    is_foreground = is_green | (_compute_background_distance(lab, is_green) > MIN_LEAF_DISTANCE)
    mask = _apply_morphology(is_foreground, cv2.MORPH_OPEN, diameter=3)

    component_count, components = cv2.connectedComponents(mask, connectivity=4)
    areas = np.bincount(components[mask > 0], minlength=component_count)
    green_areas = np.bincount(components[is_green], minlength=component_count)
    is_leaf = green_areas >= MIN_GREEN_FRACTION * areas
    is_leaf[areas.argmax()] = True  # a dead leaf has no green
    is_leaf[0] = False  # the background

    mask = _apply_morphology(is_leaf[components.astype(int)], cv2.MORPH_CLOSE, diameter=7)
    outlines, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return cv2.drawContours(mask, outlines, -1, (1,), cv2.FILLED) > 0


def apply_sigmoid(values: np.ndarray) -> np.ndarray:
    """Return the logistic function of `values`, without overflow."""
    return 0.5 + 0.5 * np.tanh(values / 2)


def resize_to_area(array: np.ndarray, side: int) -> np.ndarray:
    """Resize `array` (H, W, ...) to the area of a square of `side`, and keep its aspect ratio."""
    scale = side / _get_mean_side(array)
    size = [max(1, round(length * scale)) for length in array.shape[1::-1]]
    return cv2.resize(array, size, interpolation=cv2.INTER_AREA)


def resize_to_match(
    array: np.ndarray, reference: np.ndarray, interpolation: int = cv2.INTER_LINEAR
) -> np.ndarray:
    """Resize `array` to the height and width of `reference`."""
    return cv2.resize(array, reference.shape[1::-1], interpolation=interpolation)


def _compute_background_distance(lab: np.ndarray, is_green: np.ndarray) -> np.ndarray:
    """Return how far each pixel's chroma is from the background's, which the borders show.

    A shadow has the background's hue with less chroma, so the distance is to the line segment from
    gray to that color. No leaf tissue is bluer than the background, so that direction is ignored.
    """
    chroma = lab[..., 1:]
    width = BORDER_WIDTH
    distances = []
    for border in (np.s_[:width], np.s_[-width:], np.s_[:, :width], np.s_[:, -width:]):
        samples = chroma[border][~is_green[border]]
        offsets = chroma
        if len(samples) > MIN_BACKGROUND_FRACTION * is_green[border].size:
            color = np.median(samples, axis=0)
            ratios = (chroma @ color / (color @ color + 1e-3)).clip(0, MAX_BACKGROUND_CHROMA_RATIO)
            offsets = chroma - ratios[..., None] * color
        redness, yellowness = offsets[..., 0], offsets[..., 1]
        distances.append(np.hypot(np.minimum(redness, redness / 2), yellowness.clip(min=0)))
    # The second smallest, since a lesion may cover one border.
    return np.sort(distances, axis=0)[1]


def _apply_morphology(mask: np.ndarray, operation: int, diameter: int) -> np.ndarray:
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (diameter, diameter))
    return cv2.morphologyEx(mask.astype(np.uint8), operation, kernel)


def _get_mean_side(array: np.ndarray) -> float:
    return math.sqrt(array.shape[0] * array.shape[1])
