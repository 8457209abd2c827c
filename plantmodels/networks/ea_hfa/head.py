"""The part of EA-HFA that follows the backbone: a PAN, entropy attention and a graph classifier."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from plantmodels.networks.base import Network, NetworkOutputs
from plantmodels.networks.criterion import Criterion
from plantmodels.networks.ea_hfa.alignment import compute_alignment_loss, compute_temperature
from plantmodels.networks.ea_hfa.config import LEVEL_COUNT, EAHFAConfig
from plantmodels.networks.ea_hfa.entropy_attention import (
    apply_entropy_attention,
    create_pixel_classifier,
    pool_image_logits,
    pool_uniformly,
)
from plantmodels.networks.ea_hfa.graph import GraphClassifier, create_linear_classifier
from plantmodels.networks.ea_hfa.pan import aggregate_paths
from plantmodels.networks.ea_hfa.position import PositionEmbedding


class EAHFABase(Network):
    """Classifies from four feature levels, which a subclass takes from its backbone."""

    def __init__(self, config: EAHFAConfig) -> None:
        super().__init__()
        self.config = config

    def create_head(
        self,
        laterals: Iterable[nn.Module],
        grid_sizes: list[int],
        point_counts: list[int],
        num_classes: int,
    ) -> None:
        """Create the layers. `laterals` project each level to `config.width` channels."""
        config = self.config
        width = config.width
        self.k = point_counts
        self.laterals = nn.ModuleList(laterals)
        self.positions = nn.ModuleList(
            PositionEmbedding(width, grid_size) if config.position_embedding else nn.Identity()
            for grid_size in grid_sizes
        )
        score_map_count = LEVEL_COUNT if config.uses_score_maps else 0
        self.pixel_classifiers = nn.ModuleList(
            create_pixel_classifier(width, num_classes) for _ in range(score_map_count)
        )
        create_head = GraphClassifier if config.classifier == "graph" else create_linear_classifier
        self.classifier = create_head(width, sum(self.k), num_classes)

    def forward_neck(self, backbone_levels: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Return each level's features F (B, C, H, W) and score map Z (B, classes, H, W)."""
        projected_levels = _apply_per_level(self.laterals, backbone_levels)
        levels = aggregate_paths(projected_levels) if self.config.pan else projected_levels
        levels = _apply_per_level(self.positions, levels)
        if not self.config.uses_score_maps:
            return levels, []
        # PAN propagates the deepest level's prediction to every position, which lowers the
        # entropy of the background. `local_scores` avoids that.
        scored_levels = projected_levels if self.config.local_scores else levels
        return levels, _apply_per_level(self.pixel_classifiers, scored_levels)

    def forward_head(
        self, levels: list[Tensor], score_maps: list[Tensor], area_fraction: float = 1
    ) -> Tensor:
        """Select points from `levels` by their `score_maps`, and return the logits.

        During progressive resizing, the input has `area_fraction` of the full area. That fraction
        of the points is selected, and they are repeated to fill the classifier's input.
        """
        config = self.config
        point_counts = [max(1, int(k * min(area_fraction, 1))) for k in self.k]
        if config.selection == "none":
            level_points = [
                pool_uniformly(features, count)
                for features, count in zip(levels, point_counts, strict=True)
            ]
        else:
            level_points = [
                apply_entropy_attention(features, scores, count, config.beta, config.selection)
                for features, scores, count in zip(levels, score_maps, point_counts, strict=True)
            ]
        if area_fraction < 1:
            level_points = [
                _repeat_points(points, k) for points, k in zip(level_points, self.k, strict=True)
            ]
        return self.classifier(torch.cat(level_points, dim=1))

    def compute_head_losses(
        self,
        logits: Tensor,
        score_maps: list[Tensor],
        labels: Tensor,
        progress: Tensor | float,
        criterion: Criterion,
    ) -> dict[str, Tensor]:
        """Return Eq. 13-14, plus the cross-entropy that §3.1.2 gives the pixel classifiers."""
        config = self.config
        loss = criterion(logits, labels)
        terms = {"classification_loss": loss}
        if config.alignment:
            temperature = compute_temperature(config, progress)
            terms["alignment_loss"] = compute_alignment_loss(score_maps, temperature)
            loss = loss + config.alpha * terms["alignment_loss"]
        if score_maps and config.pixel_loss:
            level_losses = [
                criterion(pool_image_logits(scores, include_peaks=config.local_scores), labels)
                for scores in score_maps
            ]
            terms["pixel_loss"] = torch.stack(level_losses).sum()
            loss = loss + config.pixel_loss * terms["pixel_loss"]
        return {"loss": loss, **terms}

    def compute_output_losses(
        self,
        outputs: NetworkOutputs,
        targets: Tensor,
        progress: Tensor | float,
        criterion: Criterion,
    ) -> dict[str, Tensor]:
        score_maps = list(outputs.score_maps)
        return self.compute_head_losses(outputs.logits, score_maps, targets, progress, criterion)

    def get_saliency_layers(self) -> list[nn.Module]:
        return [self.laterals[-1]]


def _apply_per_level(layers: nn.ModuleList, levels: list[Tensor]) -> list[Tensor]:
    return [layer(features) for layer, features in zip(layers, levels, strict=True)]


def _repeat_points(points: Tensor, point_count: int) -> Tensor:
    """Resample `points` (B, N, C) to (B, `point_count`, C) by repetition, keeping their order."""
    indices = torch.arange(point_count, device=points.device) * points.shape[1] // point_count
    return points.index_select(1, indices)
