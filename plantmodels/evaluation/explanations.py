"""Rendering saliency maps over the input image."""

import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from plantmodels.common.output_directory import OutputDirectory
from plantmodels.data.decoding.decoder import decode_square
from plantmodels.data.sources import read_file_bytes
from plantmodels.evaluation.saliency import SaliencyMap, compute_saliency_maps, has_point_selection
from plantmodels.inference.trained_model import TrainedModel

PANEL_SIZE = 320  # pixels
CAPTION_HEIGHT = 24  # pixels
EXPLANATION_COLUMN_COUNT = 3
GRAD_CAM_COLUMN_COUNT = 4  # two pairs of an image and its map
HEATMAP_OPACITY = 0.55


class _Panel(NamedTuple):
    caption: str
    image: Image.Image


def decode_preview(model: TrainedModel, data: bytes) -> Image.Image:
    """Decode the region of the encoded image `data` that `model` sees, at `PANEL_SIZE`."""
    size = math.ceil(PANEL_SIZE * model.decode_spec.size / model.preprocessing.crop_size)
    pixels = decode_square(data, replace(model.decode_spec, size=size))
    margin = (len(pixels) - PANEL_SIZE) // 2
    return Image.fromarray(pixels).crop((margin, margin, margin + PANEL_SIZE, margin + PANEL_SIZE))


def draw_explanation(model: TrainedModel, pixels: np.ndarray, preview: Image.Image) -> Image.Image:
    """Draw `preview`, from `decode_preview`, and each saliency map of `pixels` over it."""
    panels = _create_panels("What the model saw", preview, compute_saliency_maps(model, pixels))
    return _draw_grid(panels, EXPLANATION_COLUMN_COUNT)


def draw_comparison_grid(model: TrainedModel, encoded_images: list[bytes]) -> Image.Image:
    """Draw each of `encoded_images` beside its Grad-CAM map and any entropy maps."""
    panels = []
    for number, data in enumerate(encoded_images, start=1):
        pixels = decode_square(data, model.decode_spec)
        saliency_maps = compute_saliency_maps(model, pixels, always_include_grad_cam=True)
        panels += _create_panels(f"Photo {number}", decode_preview(model, data), saliency_maps)
    if has_point_selection(model):
        return _draw_grid(panels, column_count=len(panels) // len(encoded_images))
    return _draw_grid(panels, GRAD_CAM_COLUMN_COUNT)


def _create_panels(
    caption: str, preview: Image.Image, saliency_maps: list[SaliencyMap]
) -> list[_Panel]:
    panels = [_Panel(caption, preview)]
    for saliency_map in saliency_maps:
        panels.append(_Panel(saliency_map.title, _draw_heatmap(preview, saliency_map)))
    return panels


def _draw_grid(panels: list[_Panel], column_count: int) -> Image.Image:
    row_count = math.ceil(len(panels) / column_count)
    row_height = CAPTION_HEIGHT + PANEL_SIZE
    width = PANEL_SIZE * min(column_count, len(panels))
    grid = Image.new("RGB", (width, row_height * row_count), "white")
    canvas = ImageDraw.Draw(grid)
    for index, panel in enumerate(panels):
        row, column = divmod(index, column_count)
        left = column * PANEL_SIZE
        top = row * row_height
        grid.paste(panel.image, (left, top + CAPTION_HEIGHT))
        canvas.text((left + 4, top + 4), panel.caption, "black", font_size=14)
    return grid


def _draw_heatmap(preview: Image.Image, saliency_map: SaliencyMap) -> Image.Image:
    """Blend the heatmap into a copy of `preview`, and mark the selected points."""
    grayscale = Image.fromarray((255 * saliency_map.heatmap).astype(np.uint8))
    grayscale = grayscale.resize(preview.size, Image.Resampling.BILINEAR)
    heatmap = ImageOps.colorize(grayscale, black="#000030", white="#ffff60", mid="#c03070")
    blended = Image.blend(preview, heatmap, HEATMAP_OPACITY)

    canvas = ImageDraw.Draw(blended)
    map_size = len(saliency_map.heatmap)
    cell_size = PANEL_SIZE / map_size
    radius = min(5, 1 + cell_size / 4)
    for point_index in saliency_map.point_indices:
        row, column = divmod(point_index, map_size)
        center = ((column + 0.5) * cell_size, (row + 0.5) * cell_size)
        canvas.circle(center, radius, fill="cyan", outline="black")
    return blended


class ExplanationWriter(OutputDirectory):
    """Writes one explanation per image to `output_directory`, and never overwrites a file."""

    def __init__(self, model: TrainedModel, output_directory: Path) -> None:
        super().__init__(output_directory, suffix=".explained.jpg")
        self._model = model

    def write_explanation(self, image_path: Path) -> Path:
        """Write the explanation of the image at `image_path`, and return its path."""
        data = read_file_bytes(image_path)
        pixels = decode_square(data, self._model.decode_spec)
        explanation = draw_explanation(self._model, pixels, decode_preview(self._model, data))
        return self.save_image(explanation, image_path, quality=90)
