"""Faithfulness of EA-HFA's selected points, compared with Grad-CAM and random selection.

At each pyramid level, every method selects the same number of feature map cells.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from plantmodels.data.cache import PixelCache
from plantmodels.data.manifest import Manifest
from plantmodels.data.synthetic import SYNTHETIC_CLASSES, draw_leaf_with_mask
from plantmodels.evaluation.saliency import compute_grad_cam, has_point_selection
from plantmodels.inference.trained_model import TrainedModel
from plantmodels.networks.ea_hfa.entropy_attention import compute_entropy_map, select_points
from plantmodels.networks.ea_hfa.head import EAHFABase

SELECTION_METHODS = ("entropy", "grad_cam", "random")
MAX_TEST_IMAGES = 200
DELETION_LEVEL_COUNT = 2  # deeper levels select a third of the image or more, with any method
INPAINT_RADIUS = 3  # pixels
SYNTHETIC_IMAGES_PER_CLASS = 40
SYNTHETIC_SEED = 1_000_003  # not the synthetic dataset's seed, so no model has trained on these


class _LevelSelection(NamedTuple):
    masks: dict[str, np.ndarray]  # the selected cells as a boolean (H, W) array, by method
    predicted_class: int  # from the mean logits of the level's per-pixel classifier


def evaluate_test_faithfulness(
    model: TrainedModel, cache: PixelCache, manifest: Manifest
) -> dict[str, float]:
    """Run `measure_faithfulness` on the test split, or return {} if `model` selects no points."""
    if not has_point_selection(model):
        return {}
    records = manifest.get_split("test")[:MAX_TEST_IMAGES]
    pixels = cache.load_pixels(records, model.decode_spec)
    return measure_faithfulness(model, pixels, [record.label for record in records])


def measure_faithfulness(
    model: TrainedModel, pixels: Sequence[np.ndarray], labels: list[str]
) -> dict[str, float]:
    """Return these metrics of an EA-HFA `model`, as fractions averaged over images.

    - `accuracy/<level>`: the accuracy of the per-pixel classifier's mean logits.
    - `deletion/<level>/<method>`: the drop in the true class's probability when the selected cells
      are inpainted.
    - `on_lesions/<level>/<method>`: the fraction of selected cells that overlap a lesion. Only for
      a model of the synthetic dataset, which has lesion masks.
    """
    metric_values: dict[str, list[float]] = defaultdict(list)
    rng = np.random.default_rng(0)
    for image, label in zip(pixels, labels, strict=True):
        target = model.classes.index(label)
        selections = _select_cells(model, image, rng)
        for level, selection in enumerate(selections, start=1):
            metric_values[f"accuracy/{level}"].append(selection.predicted_class == target)
        for name, drop in _measure_deletion(model, image, target, selections).items():
            metric_values[name].append(drop)
    if set(model.classes) == set(SYNTHETIC_CLASSES):
        metric_values.update(_measure_lesion_overlap(model, rng))
    return {name: float(np.mean(values)) for name, values in metric_values.items()}


def _measure_deletion(
    model: TrainedModel, image: np.ndarray, target: int, selections: list[_LevelSelection]
) -> dict[str, float]:
    """Return the drop in the probability of `target` for each level and method."""
    inpainted_images = {}
    for level, selection in enumerate(selections[:DELETION_LEVEL_COUNT], start=1):
        for method, cell_mask in selection.masks.items():
            inpainted_images[f"deletion/{level}/{method}"] = cv2.inpaint(
                image, _upsample_cell_mask(model, cell_mask), INPAINT_RADIUS, cv2.INPAINT_TELEA
            )
    predictions = model.predict_batch([image, *inpainted_images.values()])
    probabilities = predictions.probabilities[:, target]
    return dict(zip(inpainted_images, probabilities[0] - probabilities[1:], strict=True))


def _measure_lesion_overlap(
    model: TrainedModel, rng: np.random.Generator
) -> dict[str, list[float]]:
    """Return each method's fraction of cells on a lesion, for newly generated synthetic images."""
    overlaps = defaultdict(list)
    synthesis_rng = np.random.default_rng(SYNTHETIC_SEED)
    decoded_shape = (model.decode_spec.size, model.decode_spec.size)
    crop_start = _get_crop_margin(model)
    crop = slice(crop_start, crop_start + model.preprocessing.crop_size)
    for label in list(SYNTHETIC_CLASSES) * SYNTHETIC_IMAGES_PER_CLASS:
        leaf_image, mask_image = draw_leaf_with_mask(label, synthesis_rng)
        mask_pixels = np.array(mask_image.resize(decoded_shape))
        lesion_mask = torch.tensor(mask_pixels[None, crop, crop] > 127).float()
        if not lesion_mask.any():
            continue
        selections = _select_cells(model, np.array(leaf_image.resize(decoded_shape)), rng)
        for level, selection in enumerate(selections, start=1):
            level_shape = selection.masks["random"].shape
            has_lesion = F.adaptive_max_pool2d(lesion_mask, level_shape)[0].numpy()
            for method, cell_mask in selection.masks.items():
                overlaps[f"on_lesions/{level}/{method}"].append(has_lesion[cell_mask].mean())
    return overlaps


def _select_cells(
    model: TrainedModel, pixels: np.ndarray, rng: np.random.Generator
) -> list[_LevelSelection]:
    """Select the cells of one decoded image with every method, at every level."""
    network = model.network.eval()
    assert isinstance(network, EAHFABase)
    image = model.preprocessing(torch.tensor(pixels[None], device=model.device))
    grad_cam = torch.tensor(compute_grad_cam(network, image).heatmap)[None, None]
    with torch.no_grad():
        score_maps = [score_map.cpu() for score_map in network.compute_outputs(image).score_maps]

    selections = []
    for score_map, point_count in zip(score_maps, network.k, strict=True):
        shape = score_map.shape[2:]
        entropy = compute_entropy_map(score_map)
        resized_grad_cam = F.interpolate(grad_cam, shape, mode="bilinear").flatten()
        indices_by_method = {
            "entropy": select_points(entropy, point_count, network.config.selection)[0],
            "grad_cam": resized_grad_cam.topk(point_count).indices,
            "random": torch.from_numpy(rng.permutation(shape.numel())[:point_count]),
        }
        masks = {
            method: _create_cell_mask(indices_by_method[method], shape)
            for method in SELECTION_METHODS
        }
        selections.append(_LevelSelection(masks, int(score_map.mean(dim=(2, 3)).argmax())))
    return selections


def _create_cell_mask(flat_indices: Tensor, shape: torch.Size) -> np.ndarray:
    return np.isin(np.arange(shape.numel()), flat_indices).reshape(shape)


def _upsample_cell_mask(model: TrainedModel, cell_mask: np.ndarray) -> np.ndarray:
    """Convert `cell_mask`, which covers the center crop, to a pixel mask of the decoded image."""
    crop_size = model.preprocessing.crop_size
    crop_mask = cv2.resize(
        cell_mask.astype(np.uint8), (crop_size, crop_size), interpolation=cv2.INTER_NEAREST
    )
    margin = _get_crop_margin(model)
    return np.pad(crop_mask, (margin, model.decode_spec.size - crop_size - margin))


def _get_crop_margin(model: TrainedModel) -> int:
    return (model.decode_spec.size - model.preprocessing.crop_size) // 2
