"""Compute a teacher's targets once, for the training images and any unlabeled ones."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from plantmodels.common.errors import PlantlabError
from plantmodels.config import DecodeSpec
from plantmodels.data.cache import PixelCache
from plantmodels.data.decoding.decoder import resize_to_square
from plantmodels.data.image_dataset import ImageDataset
from plantmodels.inference.predictions import OOD_THRESHOLD
from plantmodels.inference.trained_model import TrainedModel
from plantmodels.training.inputs import UNLABELED, TeacherTargets, TrainingData

logger = logging.getLogger(__name__)

# The teacher's deepest levels are pooled to one grid, and reduced to their principal components.
LEVEL_COUNT = 3
GRID_SIZE = 8
COMPONENT_COUNT = 64
PCA_SAMPLE_SIZE = 256  # images
MIN_VARIANCE = 1e-8


def add_teacher_targets(
    data: TrainingData,
    cache: PixelCache,
    teacher: TrainedModel,
    student_spec: DecodeSpec,
    unlabeled_pixels: Sequence[np.ndarray] = (),
) -> TrainingData:
    """Return `data` with the targets of `teacher`, which must know all of its classes.

    Args:
        student_spec: The teacher sees each image with this framing, and uncropped, so that its
            feature maps are aligned with the student's input.
        unlabeled_pixels: Square images of any size. Those that are familiar to `teacher` are
            appended to the training images.
    """
    unknown_classes = [name for name in data.classes if name not in teacher.classes]
    if unknown_classes:
        raise PlantlabError(
            f"The teacher does not know the classes {', '.join(unknown_classes)}; run "
            "`plantlab retrain --force` first, or pass another --teacher."
        )
    decode_spec = replace(student_spec, size=teacher.preprocessing.crop_size)
    teacher = replace(
        teacher, preprocessing=replace(teacher.preprocessing, decode_spec=decode_spec)
    )
    teacher = teacher.attach_feature_cache(cache.feature_directory)
    records = cache.store.load_manifest(data.dataset_id).get_split("train")
    pixels = cache.load_pixels(records, decode_spec)

    familiar_pixels = _select_familiar_images(teacher, unlabeled_pixels)
    pixels += _resize_images(familiar_pixels, decode_spec.size)
    logger.info("Computing the teacher's targets for %d photos.", len(pixels))
    targets = compute_teacher_targets(teacher, pixels, data.classes)
    counts = np.broadcast_to(data.oversampling_counts, len(data.train))
    high_resolution_train = data.high_resolution_train
    if high_resolution_train:
        high_resolution_train = _append_unlabeled(high_resolution_train, familiar_pixels)
    return replace(
        data,
        train=_append_unlabeled(data.train, familiar_pixels),
        high_resolution_train=high_resolution_train,
        oversampling_counts=np.append(counts, np.ones(len(familiar_pixels), int)),
        teacher_targets=targets,
    )


def compute_teacher_targets(
    teacher: TrainedModel, pixels: Sequence[np.ndarray], classes: list[str]
) -> TeacherTargets:
    """Return the logits of `teacher` for `classes`, and its compressed feature maps."""
    sample = pixels[:: math.ceil(len(pixels) / PCA_SAMPLE_SIZE)]
    sample_levels = teacher.map_batches(
        lambda batch: _pool_levels(teacher.compute_patch_features(batch)), sample
    )
    projections = [_fit_projection(tokens.flatten(0, 2)) for tokens in sample_levels]
    # After a merge of classes, several of the teacher's columns have one name.
    class_masks = torch.tensor([[name == other for other in teacher.classes] for name in classes])

    def compute_batch_targets(batch: Tensor) -> tuple[Tensor, Tensor]:
        outputs = teacher.run_network(batch)
        maps = torch.zeros(len(batch), len(projections), GRID_SIZE, GRID_SIZE, COMPONENT_COUNT)
        for depth, tokens in enumerate(_pool_levels(outputs.patch_features)):
            mean, matrix = projections[depth]
            maps[:, depth] = (tokens.cpu() - mean) @ matrix
        logits = outputs.logits.float().cpu()[:, None].masked_fill(~class_masks, -math.inf)
        return logits.logsumexp(dim=2), maps.permute(0, 1, 4, 2, 3).half()

    return TeacherTargets(*teacher.map_batches(compute_batch_targets, pixels))


def _pool_levels(patch_features: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Return the deepest levels as (B, GRID_SIZE, GRID_SIZE, C), deep to shallow."""
    levels = list(reversed(patch_features))[:LEVEL_COUNT]
    return tuple(
        F.adaptive_avg_pool2d(level.float(), GRID_SIZE).permute(0, 2, 3, 1) for level in levels
    )


def _fit_projection(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the matrix (C, COMPONENT_COUNT) that compress `tokens` (N, C).

    The components have a mean variance of 1. They are half whitened, so that the first few do not
    take all of the loss, and the last are not mostly noise.
    """
    mean = tokens.mean(dim=0)
    std = tokens.var(dim=0).clamp(min=MIN_VARIANCE).sqrt()
    variances, axes = torch.linalg.eigh(((tokens - mean) / std).T.cov())
    variances = variances[-COMPONENT_COUNT:].clamp(min=MIN_VARIANCE)
    scales = variances**-0.25 / variances.sqrt().mean().sqrt()
    matrix = axes[:, -COMPONENT_COUNT:] * scales / std[:, None]
    return mean, F.pad(matrix, (0, COMPONENT_COUNT - matrix.shape[1]))


def _select_familiar_images(
    teacher: TrainedModel, pixels: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Leave out the images that are out of distribution, whose labels `teacher` cannot know."""
    if len(pixels) == 0:
        return []
    predictions = teacher.predict_batch(_resize_images(pixels, teacher.decode_spec.size))
    indices = np.flatnonzero(predictions.ood_scores <= OOD_THRESHOLD).tolist()
    logger.info(
        "%d of %d unlabelled photos are familiar to the teacher.", len(indices), len(pixels)
    )
    return [pixels[index] for index in indices]


def _append_unlabeled(images: ImageDataset, pixels: Sequence[np.ndarray]) -> ImageDataset:
    probabilities = images.label_probabilities
    if probabilities is not None:
        probabilities = np.pad(probabilities, [(0, len(pixels)), (0, 0)])
    return ImageDataset(
        [*images.pixels, *_resize_images(pixels, len(images.pixels[0]))],
        np.append(images.labels, np.full(len(pixels), UNLABELED)),
        label_probabilities=probabilities,
    )


def _resize_images(pixels: Sequence[np.ndarray], size: int) -> list[np.ndarray]:
    spec = DecodeSpec(size, "whole")
    return [
        image if len(image) == size else resize_to_square(Image.fromarray(image), spec)
        for image in pixels
    ]
