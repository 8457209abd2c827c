"""Image signatures: all that deduplication needs of an image's pixels, at a fixed size."""

import cv2
import numpy as np
from PIL import Image

from plantmodels.common.parallel import map_in_threads
from plantmodels.data.cache import CachedFeatureSpec
from plantmodels.data.decoding.decoder import decode_image

THUMBNAIL_SIZE = 16
GRAYSCALE_SIZE = 64
DETECTION_SIZE = 112  # keypoints are detected in an image with the area of this square
MAX_ASPECT_RATIO = 4
MAX_KEYPOINTS = 96
SIGNATURE_DTYPE = np.dtype(
    [
        # Both show the whole image, resized to a square.
        ("thumbnail", np.uint8, (THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3)),
        ("grayscale", np.uint8, (GRAYSCALE_SIZE, GRAYSCALE_SIZE)),
        ("border", np.uint8, (8, 3)),  # the pixels at the corners and the midpoints of the edges
        ("keypoint_count", np.int32),
        ("points", np.float32, (MAX_KEYPOINTS, 2)),  # x and y in `grayscale`, strongest first
        ("descriptors", np.uint8, (MAX_KEYPOINTS, 128)),  # RootSIFT, times 255
    ]
)
# Increment the number in the name when signatures change, to invalidate the cached ones.
SIGNATURE_SPEC = CachedFeatureSpec(
    "1.signatures", SIGNATURE_DTYPE, lambda files: map_in_threads(compute_signature, files)
)


def compute_signature(data: bytes) -> np.ndarray:
    """Return the signature of the image file `data`.

    This decodes the whole file, and thus raises `UnreadableImageError` if it is damaged.
    """
    image = decode_image(data, DETECTION_SIZE)
    # Keypoints survive a rotation only if the aspect ratio is kept. Only extreme ones are reduced.
    aspect_ratio = np.clip(image.width / image.height, 1 / MAX_ASPECT_RATIO, MAX_ASPECT_RATIO)
    stretch = aspect_ratio**0.5
    detection_size = (round(DETECTION_SIZE * stretch), round(DETECTION_SIZE / stretch))
    resized_image = image.resize(detection_size, Image.Resampling.BILINEAR, reducing_gap=3)
    grayscale_image = resized_image.convert("L")

    signature = np.zeros((), SIGNATURE_DTYPE)
    signature["thumbnail"] = resized_image.resize((THUMBNAIL_SIZE,) * 2, Image.Resampling.BOX)
    signature["grayscale"] = grayscale_image.resize(
        (GRAYSCALE_SIZE,) * 2, Image.Resampling.BILINEAR
    )
    signature["border"] = _sample_border_pixels(image)
    points, descriptors = _detect_keypoints(np.asarray(grayscale_image))
    signature["keypoint_count"] = len(points)
    signature["points"][: len(points)] = (points + 0.5) * GRAYSCALE_SIZE / detection_size - 0.5
    signature["descriptors"][: len(points)] = np.rint(255 * descriptors)
    return signature


def compute_content_mask(grayscale: np.ndarray) -> np.ndarray:
    """Return a mask that is 0 on and next to the uniform corners that a rotation fills in."""
    height, width = grayscale.shape
    padded_fill_mask = np.zeros((height + 2, width + 2), np.uint8)
    corner_values = grayscale[:: height - 1, :: width - 1]
    if np.ptp(corner_values) <= 4:
        # With 4-connectivity, write 1 into the mask where a pixel is within 3 levels of the corner.
        flags = 4 | cv2.FLOODFILL_MASK_ONLY | cv2.FLOODFILL_FIXED_RANGE | 1 << 8
        for corner in ((0, 0), (0, height - 1), (width - 1, 0), (width - 1, height - 1)):
            cv2.floodFill(grayscale.copy(), padded_fill_mask, corner, 0, 3, 3, flags)
    fill_mask = padded_fill_mask[1:-1, 1:-1]
    # A rotated image is large and convex. Anything else is a leaf on a uniform backdrop.
    if 0 < fill_mask.mean() < 0.6 and _is_convex(1 - fill_mask):
        return 1 - cv2.dilate(fill_mask, np.ones((5, 5), np.uint8))
    return np.ones_like(grayscale)


def _sample_border_pixels(image: Image.Image) -> list:
    columns = (0, image.width // 2, image.width - 1)
    rows = (0, image.height // 2, image.height - 1)
    pixels = [image.getpixel((x, y)) for y in rows for x in columns]
    del pixels[4]  # the center
    return pixels


def _detect_keypoints(grayscale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions and RootSIFT descriptors of up to `MAX_KEYPOINTS`, strongest first."""
    sift = cv2.SIFT.create(contrastThreshold=0.01, enable_precise_upscale=True)
    keypoints, descriptors = sift.detectAndCompute(grayscale, compute_content_mask(grayscale))
    if not keypoints:
        return np.empty((0, 2)), np.empty((0, 128))
    # Large features are the ones that a smaller or blurrier copy still has.
    strengths = np.array([keypoint.response * keypoint.size for keypoint in keypoints])
    indices = np.argsort(-strengths, kind="stable")[:MAX_KEYPOINTS]
    points = np.array([keypoints[index].pt for index in indices])
    descriptors = descriptors[indices]
    return points, np.sqrt(descriptors / descriptors.sum(axis=1, keepdims=True).clip(1))


def _is_convex(mask: np.ndarray) -> bool:
    hull_area = cv2.contourArea(cv2.convexHull(cv2.findNonZero(mask)))
    return bool(hull_area <= 1.05 * np.count_nonzero(mask))
