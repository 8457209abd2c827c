"""EA-HFA as published: on a fine-tuned backbone with four feature levels."""

import math
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from plantmodels.common.errors import PlantlabError
from plantmodels.networks.base import NetworkOutputs, pool_feature_statistics
from plantmodels.networks.criterion import CROSS_ENTROPY, Criterion
from plantmodels.networks.ea_hfa.config import LEVEL_COUNT, EAHFAConfig
from plantmodels.networks.ea_hfa.head import EAHFABase
from plantmodels.networks.ea_hfa.pan import create_lateral_projection
from plantmodels.networks.timm_classifier import (
    create_timm_model,
    get_min_image_size,
    has_nhwc_output,
)


class EAHFA(EAHFABase):
    """A timm backbone, a PAN, entropy attention at each level, and a graph classifier."""

    def __init__(
        self, config: EAHFAConfig, num_classes: int, image_size: int, pretrained: bool
    ) -> None:
        super().__init__(config)
        self.pretrained = pretrained
        self.image_size = image_size
        self.backbone = _create_backbone(config.backbone, image_size, pretrained)
        self.input_mean = self.backbone.pretrained_cfg["mean"]
        self.input_std = self.backbone.pretrained_cfg["std"]
        self.min_image_size = get_min_image_size(self.backbone, image_size)

        strides = self.backbone.feature_info.reduction()
        point_counts = config.compute_point_counts(
            strides, [image_size // stride for stride in strides]
        )
        laterals = [
            create_lateral_projection(channel_count, config.width)
            for channel_count in self.backbone.feature_info.channels()
        ]
        grid_sizes = [math.ceil(image_size / stride) for stride in strides]
        self.create_head(laterals, grid_sizes, point_counts, num_classes)

    def forward_features(self, images: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Return each level's features F (B, C, H, W) and score map Z (B, classes, H, W)."""
        return self.forward_neck(self._forward_backbone(images))

    def forward(self, images: Tensor) -> Tensor:
        levels, score_maps = self.forward_features(images)
        return self.forward_head(levels, score_maps, self._get_area_fraction(images))

    def compute_outputs(self, images: Tensor) -> NetworkOutputs:
        backbone_levels = self._forward_backbone(images)
        levels, score_maps = self.forward_neck(backbone_levels)
        return NetworkOutputs(
            logits=self.forward_head(levels, score_maps, self._get_area_fraction(images)),
            embedding=pool_feature_statistics(backbone_levels),
            patch_features=backbone_levels,
            score_maps=score_maps,
        )

    def compute_losses(
        self,
        images: Tensor,
        labels: Tensor,
        progress: Tensor | float,
        criterion: Criterion = CROSS_ENTROPY,
    ) -> dict[str, Tensor]:
        levels, score_maps = self.forward_features(images)
        logits = self.forward_head(levels, score_maps, self._get_area_fraction(images))
        return self.compute_head_losses(logits, score_maps, labels, progress, criterion)

    def get_pretrained_parameters(self) -> Iterable[nn.Parameter]:
        return self.backbone.parameters() if self.pretrained else ()

    def _forward_backbone(self, images: Tensor) -> list[Tensor]:
        levels = self.backbone(images)
        if has_nhwc_output(self.backbone):
            return [features.permute(0, 3, 1, 2) for features in levels]
        return levels

    def _get_area_fraction(self, images: Tensor) -> float:
        return images.shape[2] * images.shape[3] / self.image_size**2


def _create_backbone(name: str, image_size: int, pretrained: bool) -> Any:
    """Create timm model `name` as an extractor of its deepest `LEVEL_COUNT` feature levels."""
    message = (
        f"backbone '{name}' does not have {LEVEL_COUNT} feature levels; "
        "choose one such as resnet50."
    )
    level_count = _count_feature_levels(name, image_size)
    if level_count < LEVEL_COUNT:
        raise PlantlabError(message)
    level_indices = tuple(range(level_count - LEVEL_COUNT, level_count))
    backbone = create_timm_model(
        name, image_size, pretrained, features_only=True, out_indices=level_indices
    )
    if len(set(backbone.feature_info.reduction())) != LEVEL_COUNT:
        raise PlantlabError(message)
    return backbone


@cache
def _count_feature_levels(name: str, image_size: int) -> int:
    """Return the number of feature levels of timm model `name`; 0 if it cannot give any."""
    try:
        with torch.device("meta"):
            skeleton = create_timm_model(name, image_size, pretrained=False, features_only=True)
    except RuntimeError:
        return 0
    return len(skeleton.feature_info)
