"""Fitting a `LesionProbe` without masks, by ridge regression on pseudo-labels from color."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import cv2
import numpy as np
import torch
from torch import Tensor

from plantmodels.common.iterables import interleave_by_key
from plantmodels.data.cache import PixelCache
from plantmodels.data.manifest import ImageRecord, Manifest
from plantmodels.evaluation.lesion_colors import compute_color_evidence
from plantmodels.inference.lesion_probe import GRID_SIZE, LesionProbe, stack_patch_features
from plantmodels.inference.trained_model import TrainedModel

MAX_DISEASED_IMAGES = 160
MAX_HEALTHY_IMAGES = 80
MAX_HEALTHY_WEIGHT = 2
PSEUDO_LABEL_SOFTNESS = 2
RIDGE_PENALTY = 0.3  # as a fraction of each feature's variance
BATCH_SIZE = 16


def fit_lesion_probe(model: TrainedModel, cache: PixelCache, manifest: Manifest) -> TrainedModel:
    """Return a copy of `model` with a lesion probe, if its network has patch features."""
    records = select_probe_records(manifest.get_split("train"), model.healthy_classes)
    pixels = cache.load_pixels(records, model.decode_spec)
    is_healthy = [record.label in model.healthy_classes for record in records]
    return replace(model, lesion_probe=fit_probe_to_images(model, pixels, is_healthy))


def select_probe_records(
    records: Sequence[ImageRecord], healthy_classes: Sequence[str]
) -> list[ImageRecord]:
    """Return samples of the diseased and the healthy `records`, balanced by domain and class."""
    records = interleave_by_key(records, lambda record: (record.domain, record.label))
    diseased_records = [record for record in records if record.label not in healthy_classes]
    healthy_records = [record for record in records if record.label in healthy_classes]
    return diseased_records[:MAX_DISEASED_IMAGES] + healthy_records[:MAX_HEALTHY_IMAGES]


def fit_probe_to_images(
    model: TrainedModel, pixels: Sequence[np.ndarray], is_healthy: Sequence[bool]
) -> LesionProbe | None:
    """Fit a probe to decoded images, or return None if the network has no patch features."""
    if not _has_patch_features(model, pixels[0]):
        return None
    targets = np.stack([create_pseudo_labels(model, image) for image in pixels])
    # Discoloration in a healthy image counts against a patch. Soil, fruit and hands occur in both
    # kinds of image, so their targets cancel, and only what diseased images add remains.
    healthy_count = sum(is_healthy)
    healthy_weight = min((len(pixels) - healthy_count) / max(healthy_count, 1), MAX_HEALTHY_WEIGHT)
    targets[np.array(is_healthy), ..., 1] *= -healthy_weight
    return _solve_ridge(_generate_samples(model, pixels, torch.from_numpy(targets)))


def create_pseudo_labels(model: TrainedModel, image: np.ndarray) -> np.ndarray:
    """Return the leaf and lesion targets (GRID_SIZE, GRID_SIZE, 2) of the crop of `image`."""
    crop_size = model.preprocessing.crop_size
    start = (len(image) - crop_size) // 2
    evidence = compute_color_evidence(image[start : start + crop_size, start : start + crop_size])
    scores = np.dstack([evidence.leaf, evidence.score_lesions(PSEUDO_LABEL_SOFTNESS)])
    fractions = cv2.resize(scores, (GRID_SIZE, GRID_SIZE), interpolation=cv2.INTER_AREA)
    fractions[..., 1] = np.sqrt(fractions[..., 1].clip(min=0))  # a small spot still counts
    return fractions


def _has_patch_features(model: TrainedModel, image: np.ndarray) -> bool:
    def count_levels(batch: Tensor) -> tuple[Tensor]:
        return (torch.tensor([len(model.compute_patch_features(batch))]),)

    return bool(model.map_batches(count_levels, [image])[0])


def _generate_samples(
    model: TrainedModel, pixels: Sequence[np.ndarray], targets: Tensor
) -> Iterator[Tensor]:
    """Yield batches (N, F + 2) of features followed by `targets`, for a checkerboard of patches."""
    indices = torch.arange(GRID_SIZE)
    is_sampled = (indices[:, None] + indices) % 2 == 0
    for start in range(0, len(pixels), BATCH_SIZE):
        (features,) = model.map_batches(
            lambda batch: (stack_patch_features(model.compute_patch_features(batch)),),
            pixels[start : start + BATCH_SIZE],
        )
        batch_targets = targets[start : start + BATCH_SIZE]
        yield torch.cat([features[:, is_sampled], batch_targets[:, is_sampled]], 2).flatten(0, 1)


def _solve_ridge(batches: Iterator[Tensor]) -> LesionProbe:
    """Regress the last two columns of `batches` on the others, from accumulated moments."""
    samples = next(batches)
    origin = samples.mean(dim=0)  # near the mean, so that the moments do not cancel in float32
    samples = samples - origin
    sample_count, sums, products = len(samples), samples.sum(dim=0), samples.T @ samples
    for batch in batches:
        samples = batch - origin
        sample_count += len(samples)
        sums += samples.sum(dim=0)
        products.addmm_(samples.T, samples)
    offsets = sums / sample_count
    covariance = (products / sample_count - offsets.outer(offsets)).double()
    feature_covariance = covariance[:-2, :-2]
    feature_covariance.diagonal().mul_(1 + RIDGE_PENALTY).add_(1e-4)
    weight = torch.linalg.solve(feature_covariance, covariance[:-2, -2:]).T.float().contiguous()
    means = origin + offsets
    return LesionProbe(weight, bias=means[-2:] - weight @ means[:-2])
