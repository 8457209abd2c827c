"""Lesion maps: each pixel's discoloration, weighted by a model's leaf and lesion scores."""

from typing import TYPE_CHECKING

import cv2
import numpy as np
from PIL import Image, ImageOps

from plantmodels.data.decoding.decoder import decode_image, open_image
from plantmodels.evaluation.lesion_colors import (
    ColorEvidence,
    apply_sigmoid,
    compute_color_evidence,
    resize_to_area,
    resize_to_match,
)

if TYPE_CHECKING:
    from plantmodels.inference.trained_model import TrainedModel

MAX_WORKING_SIZE = 1024  # the longer side, in pixels; a larger image's map is upsampled
COLOR_ONLY_SOFTNESS = 4
# With a probe, which finds the pale and gray lesions that color misses, color is a softer cue.
DISCOLORATION_MIDPOINT = 10
DISCOLORATION_SOFTNESS = 6
LEAF_SCORE_SOFTNESS = 1 / 12
MIN_LESION_SCORE = 0.01  # so that color still ranks the pixels that the probe rejects
LESION_SCORE_EXPONENT = 0.7
BRIGHTNESS_GAIN = 2.5  # a lesion rarely gets the maximum of all three factors
GUIDED_LESION_WEIGHT = 0.7  # the rest is the unfiltered score, which keeps textured lesions whole
GUIDE_SIZE = 96  # the guided filter runs at the area of a square with this side
GUIDE_WINDOW = (11, 11)
GUIDE_REGULARIZATION = 4  # a variance in CIELAB units, below which a color difference is no edge
GUIDE_CHANNEL_WEIGHTS = np.array([0.3, 1, 1], np.float32)  # lightness is mostly shading
OVERLAY_SIZE = 640  # the longer side, in pixels
OUTLINE_LEVEL = 128  # of a map's 255
MIN_OUTLINE_AREA = 20  # pixels; the outline of a smaller region would hide it
OUTLINE_COLOR = (255, 0, 255)  # magenta, which no leaf has


def compute_lesion_map(model: "TrainedModel | None", data: bytes) -> np.ndarray:
    """Return the lesion map of the encoded image `data`: uint8 (H, W), at its full upright size.

    The scale is the same for all images. Without a `model` that has a lesion probe, color alone
    decides.

    Raises:
        UnreadableImageError: if `data` cannot be decoded.
    """
    image, full_size = decode_working_image(data)
    return convert_to_map(compute_lesion_scores(model, image), full_size)


def compute_lesion_scores(model: "TrainedModel | None", image: Image.Image) -> np.ndarray:
    """Return the scores, from 0 to 1, of the pixels of an `image` from `decode_working_image`."""
    evidence = compute_color_evidence(np.asarray(image))
    if model is None or model.lesion_probe is None:
        return evidence.score_lesions(COLOR_ONLY_SOFTNESS)
    return combine_evidence(evidence, compute_patch_scores(model, image))


def draw_lesion_overlay(model: "TrainedModel", image: Image.Image) -> Image.Image:
    """Return `image` at `OVERLAY_SIZE`, with an outline around each lesion."""
    pixels = np.array(ImageOps.contain(image, (OVERLAY_SIZE, OVERLAY_SIZE)))
    lesion_map = convert_to_map(compute_lesion_scores(model, image), pixels.shape[1::-1])
    mask = (lesion_map >= OUTLINE_LEVEL).astype(np.uint8)
    contours, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    contours = [contour for contour in contours if cv2.contourArea(contour) >= MIN_OUTLINE_AREA]
    return Image.fromarray(cv2.drawContours(pixels, contours, -1, OUTLINE_COLOR, 2, cv2.LINE_AA))


def decode_working_image(data: bytes) -> tuple[Image.Image, tuple[int, int]]:
    """Decode `data` within `MAX_WORKING_SIZE`, and return it with its full upright size."""
    image = decode_image(data, MAX_WORKING_SIZE // 4)
    short_side, long_side = sorted(open_image(data).size)
    if image.width == image.height and short_side != long_side:
        image = decode_image(data, long_side)  # the reduction has hidden which side is longer
    full_size = (long_side, short_side) if image.width > image.height else (short_side, long_side)
    image.thumbnail((MAX_WORKING_SIZE, MAX_WORKING_SIZE), Image.Resampling.BILINEAR)
    return image, full_size


def convert_to_map(scores: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Quantize `scores` from 0 to 1 as uint8, and resize them to `size`, a width and a height."""
    values = (255 * scores.clip(0, 1)).round().astype(np.uint8)
    return cv2.resize(values, size, interpolation=cv2.INTER_LINEAR)


def compute_patch_scores(model: "TrainedModel", image: Image.Image) -> np.ndarray:
    """Return the scores (rows, columns, 2) of the model's lesion probe for all of `image`."""
    probe = model.lesion_probe
    assert probe is not None
    (scores,) = model.map_batches(
        lambda pixels: (probe(model.compute_patch_features(pixels)),),
        [resize_for_network(model, image)],
    )
    return scores[0].numpy()


def resize_for_network(model: "TrainedModel", image: Image.Image) -> np.ndarray:
    """Return input pixels whose central crop is all of `image`, whatever the model's framing."""
    crop_size = model.preprocessing.crop_size
    pixels = np.asarray(image.resize((crop_size, crop_size), Image.Resampling.BILINEAR))
    margin = model.decode_spec.size - crop_size
    padding = (margin // 2, margin - margin // 2)
    return np.pad(pixels, (padding, padding, (0, 0)))


def combine_evidence(evidence: ColorEvidence, patch_scores: np.ndarray) -> np.ndarray:
    """Return each pixel's score from 0 to 1, from its color and a probe's `patch_scores`."""
    leaf_scores, lesion_scores = upsample_along_edges(patch_scores, evidence.lab)
    smooth_lesion_scores = resize_to_match(patch_scores[..., 1], evidence.lab, cv2.INTER_CUBIC)
    lesion_scores += (1 - GUIDED_LESION_WEIGHT) * (smooth_lesion_scores - lesion_scores)
    scores = (
        apply_sigmoid((leaf_scores - 0.5) / LEAF_SCORE_SOFTNESS)
        * apply_sigmoid((evidence.discoloration - DISCOLORATION_MIDPOINT) / DISCOLORATION_SOFTNESS)
        * (lesion_scores.clip(min=0) + MIN_LESION_SCORE).clip(max=1) ** LESION_SCORE_EXPONENT
    )
    return np.tanh(BRIGHTNESS_GAIN * scores)


def upsample_along_edges(grid: np.ndarray, lab: np.ndarray) -> list[np.ndarray]:
    """Upsample each channel of `grid` to the size of `lab`, with a fast guided filter.

    In each window the channel is regressed on the color, so that its edges become the image's.
    """

    def average_windows(values: np.ndarray) -> np.ndarray:
        channels = values.reshape(*values.shape[:2], -1)
        return cv2.blur(channels, GUIDE_WINDOW).reshape(values.shape)

    guide = lab * GUIDE_CHANNEL_WEIGHTS
    colors = resize_to_area(guide, GUIDE_SIZE)[..., :, None]  # (h, w, 3, 1)
    targets = resize_to_match(grid, colors, cv2.INTER_CUBIC).reshape(*colors.shape[:2], 1, -1)
    color_means = average_windows(colors)
    target_means = average_windows(targets)
    covariances = average_windows(colors * colors.mT) - color_means * color_means.mT
    covariances += GUIDE_REGULARIZATION * np.eye(3, dtype=np.float32)
    cross_covariances = average_windows(colors * targets) - color_means * target_means
    slopes = np.linalg.solve(covariances, cross_covariances)
    intercepts = average_windows(target_means - color_means.mT @ slopes)
    slopes = average_windows(slopes)
    return [
        np.einsum("hwc,hwc->hw", resize_to_match(slopes[..., channel], guide), guide)
        + resize_to_match(intercepts[..., 0, channel], guide)
        for channel in range(grid.shape[2])
    ]
