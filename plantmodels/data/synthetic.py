"""Synthetic leaf images for trying the pipeline. Scores on them say nothing about real plants."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageFilter

from plantmodels.common.errors import PlantlabError

IMAGE_SIZE = 128
CENTER = IMAGE_SIZE / 2
BLADE_COLOR = (70, 130, 55)
MIDRIB_COLOR = (110, 165, 90)
BACKGROUND_COLOR = (140, 130, 135)


class LesionStyle(NamedTuple):
    """How the circular lesions of one class are drawn."""

    color: tuple[int, int, int]
    count_range: tuple[int, int]  # inclusive
    radius_range: tuple[int, int]  # in pixels


SYNTHETIC_CLASSES = {
    "synthetic_healthy": LesionStyle((0, 0, 0), (0, 0), (0, 0)),
    "synthetic_brown_spots": LesionStyle((90, 55, 25), (8, 16), (3, 5)),
    "synthetic_yellow_patches": LesionStyle((215, 200, 60), (2, 4), (9, 15)),
    "synthetic_white_powder": LesionStyle((230, 235, 225), (30, 60), (1, 3)),
}


def get_synthetic_data_warnings(classes: list[str]) -> list[str]:
    """Return the warnings to show with any score on `classes`: one if any class is synthetic."""
    if any(name in SYNTHETIC_CLASSES for name in classes):
        return ["These photos are synthetic. The scores say nothing about real leaves."]
    return []


def write_synthetic_dataset(directory: Path, images_per_class: int = 120, seed: int = 0) -> None:
    """Write JPEG files to one subdirectory of `directory` per class.

    `directory` may hold an earlier synthetic dataset, but no other files.
    """
    if directory.exists() and not _is_synthetic_directory(directory):
        raise PlantlabError(
            f"{directory} already holds other files; name a new directory for the synthetic sample."
        )
    rng = np.random.default_rng(seed)
    for label in SYNTHETIC_CLASSES:
        class_directory = directory / label
        class_directory.mkdir(parents=True, exist_ok=True)
        for index in range(images_per_class):
            draw_leaf(label, rng).save(class_directory / f"synthetic_{index:04}.jpg", quality=90)


def draw_leaf(label: str, rng: np.random.Generator) -> Image.Image:
    """Draw a random leaf of the class `label`."""
    image, _ = draw_leaf_with_mask(label, rng)
    return image


def draw_leaf_with_mask(label: str, rng: np.random.Generator) -> tuple[Image.Image, Image.Image]:
    """Draw a random leaf of the class `label`, and a mask that is white on its lesions."""
    half_length = rng.uniform(44, 58)
    half_width = rng.uniform(26, 40)
    leaf_mask = _draw_leaf_mask(half_length, half_width)
    blade, lesion_mask = _draw_blade(SYNTHETIC_CLASSES[label], half_length, half_width, rng)

    background = rng.integers(-35, 36, (8, 8, 1)) + np.array(_sample_color(BACKGROUND_COLOR, rng))
    image = Image.fromarray(background.astype(np.uint8)).resize((IMAGE_SIZE, IMAGE_SIZE))
    angle = rng.uniform(0, 360)
    offset = tuple(rng.integers(-8, 9, 2).tolist())

    def transform_layer(layer: Image.Image) -> Image.Image:
        return layer.rotate(angle, translate=offset)

    image.paste(transform_layer(blade), mask=transform_layer(leaf_mask))
    visible_lesion_mask = transform_layer(ImageChops.darker(lesion_mask, leaf_mask))
    return image.filter(ImageFilter.GaussianBlur(0.6)), visible_lesion_mask


def _is_synthetic_directory(directory: Path) -> bool:
    return directory.is_dir() and all(
        entry.name in SYNTHETIC_CLASSES for entry in directory.iterdir()
    )


def _sample_color(color: tuple[int, ...], rng: np.random.Generator) -> tuple[int, ...]:
    return tuple((color + rng.integers(-15, 16, 3)).tolist())


def _draw_leaf_mask(half_length: float, half_width: float) -> Image.Image:
    """Draw the shape of a horizontal leaf."""
    positions = np.linspace(-1, 1, 24)
    x = CENTER + half_length * positions
    y_offsets = half_width * (1 - positions**2) * (1 - 0.25 * positions)
    vertices = np.stack([np.r_[x, x[::-1]], CENTER + np.r_[y_offsets, -y_offsets[::-1]]], axis=1)
    mask = Image.new("L", (IMAGE_SIZE, IMAGE_SIZE))
    ImageDraw.Draw(mask).polygon(vertices.ravel().tolist(), fill=255)
    return mask


def _draw_blade(
    style: LesionStyle, half_length: float, half_width: float, rng: np.random.Generator
) -> tuple[Image.Image, Image.Image]:
    """Draw a leaf's texture over the whole image, and the mask of its lesions."""
    blade = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), _sample_color(BLADE_COLOR, rng))
    canvas = ImageDraw.Draw(blade)
    canvas.line([0, CENTER, IMAGE_SIZE, CENTER], fill=_sample_color(MIDRIB_COLOR, rng), width=2)
    lesion_mask = Image.new("L", (IMAGE_SIZE, IMAGE_SIZE))
    for _ in range(rng.integers(*style.count_range, endpoint=True)):
        position = (CENTER + rng.uniform(-0.65, 0.65, 2) * (half_length, half_width)).tolist()
        radius = rng.uniform(*style.radius_range)
        canvas.circle(position, radius, fill=_sample_color(style.color, rng))
        ImageDraw.Draw(lesion_mask).circle(position, radius, fill=255)
    return blade, lesion_mask
