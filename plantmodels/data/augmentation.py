"""Batched augmentation on the training device, with independent parameters for each image.

torchvision's transforms sample their parameters once per batch. Here crop, zoom, flips and rotation
are one resampling, and color jitter is one matrix product.
"""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from plantmodels.config import TrainingConfig

LUMA_WEIGHTS = (0.299, 0.587, 0.114)
# Uniform random numbers per image.
GEOMETRY_PARAMETER_COUNT = 7
COLOR_PARAMETER_COUNT = 3


def sample_augmentation_parameters(image_count: int, generator: torch.Generator) -> Tensor:
    """Sample one column of uniform random numbers per image.

    Slicing the columns gives the same augmentation however a batch is divided among ranks.
    """
    parameter_count = GEOMETRY_PARAMETER_COUNT + COLOR_PARAMETER_COUNT
    return torch.rand(parameter_count, image_count, generator=generator, device=generator.device)


def augment_batch(
    pixels: Tensor, config: TrainingConfig, parameters: Tensor, output_size: int
) -> Tensor:
    """Augment square uint8 images (B, H, W, 3) with the columns of `parameters`.

    `pixels` are decoded with `config.augmentation_decode_spec` or `config.decode_spec`.
    Returns floats from 0 to 255, of shape (B, output_size, output_size, 3).
    """
    batch_size, decode_size = pixels.shape[:2]
    is_larger = config.decode_spec.size < decode_size == config.augmentation_decode_spec.size
    # The geometry is normalized, so it is the same at either size.
    plain_size = config.decode_spec.size if is_larger else decode_size
    theta = _compute_affine_matrices(parameters[:GEOMETRY_PARAMETER_COUNT], plain_size, config)
    grid = F.affine_grid(theta, [batch_size, 3, output_size, output_size], align_corners=False)
    images = pixels.permute(0, 3, 1, 2).float()
    # At the plain size, bilinear sampling would blur only the training images, which costs two
    # points of validation accuracy. Larger images are reduced, and would alias without it.
    mode = "bilinear" if is_larger else "nearest"
    images = F.grid_sample(images, grid, mode, "reflection", align_corners=False)
    images = images.permute(0, 2, 3, 1).contiguous()
    if not config.jitter:
        return images
    return _apply_color_jitter(images, config.jitter, parameters[GEOMETRY_PARAMETER_COUNT:])


def transform_feature_maps(maps: Tensor, config: TrainingConfig, parameters: Tensor) -> Tensor:
    """Give `maps` (B, ..., H, W) the geometry that `augment_batch` gives their images."""
    channels = maps.flatten(1, -3).float()
    if channels.numel() == 0:
        return maps.float()
    geometry = parameters[:GEOMETRY_PARAMETER_COUNT]
    theta = _compute_affine_matrices(geometry, config.decode_spec.size, config)
    grid = F.affine_grid(theta, list(channels.shape), align_corners=False)
    channels = F.grid_sample(channels, grid, "bilinear", "reflection", align_corners=False)
    return channels.reshape(maps.shape)


def _compute_affine_matrices(
    parameters: Tensor, decode_size: int, config: TrainingConfig
) -> Tensor:
    """Return affine matrices (B, 2, 3) from normalized output coordinates to the input's."""
    zoom, rotation, offset_x, offset_y, flip_x, flip_y, quarter_turn = parameters
    window_size = config.image_size / (1 + zoom * (config.zoom - 1))
    # Whole-pixel offsets keep a plain crop exact.
    max_offset = (decode_size - window_size)[:, None]
    offsets = (torch.stack([offset_x, offset_y], dim=1) * (max_offset + 1)).floor()
    translation = (2 * offsets.minimum(max_offset) - max_offset) / decode_size

    sign_x = torch.where((flip_x < 0.5) & (config.flips != "none"), -1.0, 1.0)
    sign_y = torch.where((flip_y < 0.5) & (config.flips == "all"), -1.0, 1.0)
    has_quarter_turn = (quarter_turn < 0.5) & (config.flips == "all")
    angle = (2 * rotation - 1) * math.radians(config.rotation) + has_quarter_turn * math.pi / 2
    scaled_cos = angle.cos() * window_size / decode_size
    scaled_sin = angle.sin() * window_size / decode_size
    first_row = [scaled_cos * sign_x, -scaled_sin * sign_y, translation[:, 0]]
    second_row = [scaled_sin * sign_x, scaled_cos * sign_y, translation[:, 1]]
    return torch.stack([*first_row, *second_row], dim=1).view(-1, 2, 3)


def _apply_color_jitter(images: Tensor, strength: float, parameters: Tensor) -> Tensor:
    """Scale brightness, contrast and saturation by factors within 1 ± `strength`."""
    brightness, contrast, saturation = 1 + strength * (2 * parameters[..., None, None] - 1)
    luma_weights = _get_luma_weights(images.device)
    identity = torch.eye(3, device=images.device)
    saturation_matrix = saturation * identity + (1 - saturation) * luma_weights
    flat_pixels = images.flatten(1, 2)
    mean_luma = (flat_pixels @ luma_weights).mean(dim=1, keepdim=True)
    bias = brightness * (1 - contrast) * mean_luma
    jittered = torch.baddbmm(bias, flat_pixels, brightness * contrast * saturation_matrix)
    return jittered.clamp_(0, 255).view_as(images)


@cache
def _get_luma_weights(device: torch.device) -> Tensor:
    """Return the weights (3, 1). They are cached, since a graph cannot capture their copy."""
    return torch.tensor(LUMA_WEIGHTS, device=device)[:, None]
