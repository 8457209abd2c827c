"""Find the segmentation masks among a source's images."""

import re

from plantmodels.common.iterables import group_by
from plantmodels.data.decoding.decoder import UnreadableImageError, open_image
from plantmodels.data.labels.directories import get_parent_directories
from plantmodels.data.sources import Source, is_image_path

MASK_REASON = "a segmentation mask, not a photo"
LOSSLESS_SUFFIXES = (".png", ".bmp", ".gif", ".tif", ".tiff")
STEM_SUFFIX_PATTERN = re.compile(r"[_.-][^\W\d_]+$")  # as in `x_mask.png`
MAX_MASK_COLORS = 32
MAX_SAMPLED_MASKS = 3
# Compression blurs the edges of a black-and-white JPEG mask.
JPEG_TOLERANCE = 24
MIN_BINARY_FRACTION = 0.98


def find_masks(source: Source, include_jpeg: bool = True) -> set[str]:
    """Return the paths of the masks in `source`, in mask directories or beside their images.

    A mask has few colors, and is named after an image. Without `include_jpeg`, only lossless
    files are candidates, so a source of camera JPEGs is not read at all.
    """
    image_paths = filter(is_image_path, source.files)
    paths_by_directory = group_by(image_paths, lambda path: "/".join(get_parent_directories(path)))
    directories_by_stem: dict[str, set[str]] = {}
    for directory, paths in paths_by_directory.items():
        for path in paths:
            directories_by_stem.setdefault(_get_stem(path), set()).add(directory)

    def is_mask(path: str, directory: str) -> bool:
        stem = _get_stem(path)
        return (
            (include_jpeg or path.lower().endswith(LOSSLESS_SUFFIXES))
            and any(
                other != directory
                for image_stem in (stem, STEM_SUFFIX_PATTERN.sub("", stem))
                for other in directories_by_stem.get(image_stem, ())
            )
            and _has_few_colors(source, path)
        )

    mask_directories = []
    for directory, paths in paths_by_directory.items():
        sampled_paths = paths[:: 1 + len(paths) // MAX_SAMPLED_MASKS]
        if all(is_mask(path, directory) for path in sampled_paths):
            mask_directories.append(directory)
    masks = _find_adjacent_masks(source, include_jpeg)
    if len(mask_directories) < len(paths_by_directory):  # some directory must hold the images
        masks.update(path for name in mask_directories for path in paths_by_directory[name])
    return masks


def _find_adjacent_masks(source: Source, include_jpeg: bool) -> set[str]:
    """Return each mask that lies beside its image, as `a.png` or `a_mask.png` beside `a.jpg`."""
    paths_by_stem = group_by(
        filter(is_image_path, source.files), lambda path: path.rpartition(".")[0]
    )
    masks = set()
    for stem, paths in paths_by_stem.items():
        same_stem_paths = {*paths, *paths_by_stem.get(STEM_SUFFIX_PATTERN.sub("", stem), ())}
        for path in paths:
            # Augmented datasets have many JPEGs such as `a_flipped.jpg`; none is read.
            is_jpeg_candidate = include_jpeg and stem.lower().endswith("mask")
            if (
                len(same_stem_paths) > 1
                and (is_jpeg_candidate or path.lower().endswith(LOSSLESS_SUFFIXES))
                and _has_few_colors(source, path)
                and not all(_has_few_colors(source, other) for other in same_stem_paths - {path})
            ):
                masks.add(path)
    return masks


def _get_stem(path: str) -> str:
    return path.rpartition("/")[2].rpartition(".")[0]


def _has_few_colors(source: Source, path: str) -> bool:
    try:
        image = open_image(source.files[path]())
        if path.lower().endswith(LOSSLESS_SUFFIXES):
            return image.convert("RGB").getcolors(MAX_MASK_COLORS) is not None
        histogram = image.convert("L").histogram()
    except (UnreadableImageError, OSError, ValueError, SyntaxError):
        return False  # ingestion reports damaged files
    binary_count = sum(histogram[:JPEG_TOLERANCE]) + sum(histogram[-JPEG_TOLERANCE:])
    return binary_count >= MIN_BINARY_FRACTION * sum(histogram)
