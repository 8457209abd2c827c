"""Match lesion masks to images by name, and decode them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np
from PIL import Image

from plantmodels.common.errors import PlantlabError
from plantmodels.common.iterables import group_by
from plantmodels.data.decoding.decoder import UnreadableImageError, open_image
from plantmodels.data.decoding.exif import read_transpose_method
from plantmodels.data.sources import IMAGE_SUFFIXES, Source

MASK_SUFFIX_PATTERN = re.compile(r"[ _.-]?(mask|lesions?|labels?|gt|seg|segmentation)$")
MIN_LESION_INTENSITY = 192  # halfway between a leaf at 128 and a lesion at 255
MAX_INDEX_VALUE = 15  # a lossless mask with no larger value holds class indices
MAX_LESION_INDEX = 2  # background, leaf, lesion
MAX_GRAY_CHROMA = 16  # the difference between a gray pixel's channels
MAX_ASPECT_RATIO_ERROR = 0.02


def match_masks(image_paths: Iterable[str], mask_paths: Iterable[str]) -> dict[str, str]:
    """Return the mask of each image that has exactly one, by the image's path.

    A mask has its image's name, in any case, with any extension and an optional suffix such as
    `_mask`. Among equal names, a pair must share more directory names than any other does.
    """
    images_by_stem = group_by(image_paths, _get_stem)

    def get_image_stem(mask_path: str) -> str:
        stem = _get_stem(mask_path)
        return stem if stem in images_by_stem else _get_stem(MASK_SUFFIX_PATTERN.sub("", stem))

    masks_by_image = {}
    for stem, masks in group_by(mask_paths, get_image_stem).items():
        images = images_by_stem.get(stem, [])
        for mask_path in masks:
            image_path = _find_closest_path(mask_path, images)
            if image_path and _find_closest_path(image_path, masks) == mask_path:
                masks_by_image[image_path] = mask_path
    return masks_by_image


@dataclass(frozen=True)
class MaskSet:
    """The masks in `source`, with the rule that tells their lesion pixels."""

    source: Source
    lesion_index: int  # the lesion's value in a mask of class indices; 0 if there is no such mask

    @classmethod
    def inspect_masks(cls, source: Source, paths: Iterable[str]) -> "MaskSet":
        """Read `paths`, since one mask cannot show whether its 1 is a leaf or a lesion.

        Raises:
            PlantlabError: if the lesion's value is ambiguous, or no mask has a lesion.
        """
        lesion_index = 0
        max_intensity = 0
        colors: set[tuple[int, ...]] = set()
        for path in paths:
            try:
                mask = _decode_mask(source.files[path]())
            except UnreadableImageError:
                continue  # reported with its image
            colors |= mask.colors
            max_value = int(mask.values.max())
            max_intensity = max(max_intensity, max_value)
            if mask.has_indices:
                lesion_index = max(lesion_index, max_value)
            if len(colors) > 1 or lesion_index > MAX_LESION_INDEX or mask.has_mixed_values:
                values = sorted(colors)[:4] if len(colors) > 1 else np.unique(mask.values).tolist()
                raise PlantlabError(
                    f"With the mask {path}, --masks has the values {values}, of which any could "
                    "be the lesion; save the masks in grayscale, with 255 for lesions and 0 "
                    "elsewhere."
                )
        if not lesion_index and max_intensity < MIN_LESION_INTENSITY:
            raise PlantlabError(
                f"No readable mask in {source.origin} has a lesion: the highest value is "
                f"{max_intensity}, and a lesion needs {MIN_LESION_INTENSITY}; save the masks in "
                "grayscale, with 255 for lesions and 0 elsewhere."
            )
        return cls(source, lesion_index)

    def load_mask(self, path: str, shape: tuple[int, ...]) -> np.ndarray:
        """Return whether each pixel is a lesion, resized to `shape`, the image's height and width.

        Raises:
            UnreadableImageError: if the mask cannot be decoded, or has another aspect ratio.
        """
        mask = _decode_mask(self.source.files[path]())
        threshold = max(self.lesion_index, 1) if mask.has_indices else MIN_LESION_INTENSITY
        mask_height, mask_width = mask.values.shape
        height, width = shape
        if abs(mask_width * height / (mask_height * width) - 1) > MAX_ASPECT_RATIO_ERROR:
            raise UnreadableImageError(
                f"{mask_width}x{mask_height} pixels, and the photo has {width}x{height}"
            )
        is_lesion = Image.fromarray(mask.values >= threshold)
        return np.asarray(is_lesion.resize((width, height), Image.Resampling.NEAREST))


@dataclass(frozen=True)
class _DecodedMask:
    values: np.ndarray  # upright, (height, width); a colored pixel is 255
    is_lossless: bool
    colors: frozenset[tuple[int, ...]] = frozenset()  # all but black, if any is not gray

    @property
    def has_indices(self) -> bool:
        return self.is_lossless and bool(self.values.max() <= MAX_INDEX_VALUE)

    @property
    def has_mixed_values(self) -> bool:
        """Whether it has only indices and 255, which there may mean an unannotated pixel."""
        if not self.is_lossless:
            return False
        counts = np.bincount(self.values.ravel(), minlength=256)
        has_low_values = counts[1 : MAX_INDEX_VALUE + 1].any()
        return bool(has_low_values and counts[255] and not counts[MAX_INDEX_VALUE + 1 : 255].any())


def _decode_mask(data: bytes) -> _DecodedMask:
    """Decode the stored values of `data`, which `decode_image` would stretch and color-manage."""
    image = open_image(data)
    is_lossless = image.format not in ("JPEG", "MPO")
    try:
        image.load()
        transpose_method = read_transpose_method(image)
        if transpose_method is not None:
            image = image.transpose(transpose_method)
        if image.mode.startswith("I"):  # 16 or 32 bits
            values = np.asarray(image)
            values = values >> 8 if values.max() > 255 else values
            return _DecodedMask(values.clip(0, 255).astype(np.uint8), is_lossless)
        background = Image.new("RGBA", image.size, "black")
        image = Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")
    except Exception as error:  # Pillow's codecs share no exception type
        raise UnreadableImageError(f"damaged image ({error})") from error

    color_counts = image.getcolors(image.width * image.height) or []
    colors = frozenset(tuple(np.ravel(color).tolist()) for _, color in color_counts) - {(0, 0, 0)}
    if all(max(color) - min(color) <= MAX_GRAY_CHROMA for color in colors):
        return _DecodedMask(np.asarray(image.convert("L")), is_lossless)
    is_colored = np.asarray(image).any(axis=2)
    return _DecodedMask(np.where(is_colored, np.uint8(255), np.uint8(0)), is_lossless, colors)


def _get_stem(path: str) -> str:
    """Return the case-folded file name of `path` without image extensions, as in `a.jpg.png`."""
    name = PurePosixPath(path).name.casefold()
    while name.endswith(IMAGE_SUFFIXES):
        name = name.rpartition(".")[0]
    return name


def _find_closest_path(path: str, candidates: list[str]) -> str | None:
    """Return the one of `candidates` with the most directory names of `path`; None for a tie."""
    directory_names = set(path.casefold().split("/")[:-1])
    candidates_by_count = group_by(
        candidates,
        lambda other: len(directory_names.intersection(other.casefold().split("/")[:-1])),
    )
    closest_paths = candidates_by_count.get(max(candidates_by_count, default=0), [])
    return closest_paths[0] if len(closest_paths) == 1 else None
