"""The training objective of a distilled network."""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plantmodels.networks.base import Network
from plantmodels.networks.criterion import Criterion, to_probabilities

LOGIT_TEMPERATURE = 3.0
FEATURE_LOSS_WEIGHT = 4.0


class Student(Network):
    """Wraps `network` during training, to fit it to a teacher's logits and feature maps.

    A few thousand labels cannot teach a small network what to see, and neither can the logits of
    a teacher that has memorized them. A feature map is a target at every position.
    """

    def __init__(self, network: Network, example_images: Tensor, map_shape: Sequence[int]) -> None:
        """`map_shape` is (levels, channels, H, W), of one image's teacher maps."""
        super().__init__()
        self.network = network
        self.min_image_size = network.min_image_size
        level_count, channel_count = map_shape[:2]
        with torch.no_grad():
            levels = network.eval().compute_outputs(example_images).patch_features
        deepest_levels = list(reversed(levels))[:level_count]
        self.projections = nn.ModuleList(
            nn.Linear(level.shape[1], channel_count) for level in deepest_levels
        )
        self.to(example_images.device).train()

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)

    def compute_losses(  # type: ignore[override]
        self,
        images: Tensor,
        labels: Tensor,
        progress: Tensor | float,
        criterion: Criterion,
        teacher_logits: Tensor,
        teacher_maps: Tensor,
    ) -> dict[str, Tensor]:
        """Return the network's own objective, plus the two distillation terms.

        An `UNLABELED` image takes the teacher's probabilities as its label. `teacher_maps` is
        (B, levels, channels, H, W), deep to shallow, and aligned with `images`.
        """
        outputs = self.network.compute_outputs(images)
        targets = to_probabilities(labels, teacher_logits.shape[1])
        unlabeled_fractions = 1 - targets.sum(dim=1, keepdim=True)
        targets = targets + unlabeled_fractions * teacher_logits.softmax(dim=1)
        losses = self.network.compute_output_losses(outputs, targets, progress, criterion)
        losses["logit_loss"] = LOGIT_TEMPERATURE**2 * F.kl_div(
            F.log_softmax(outputs.logits.float() / LOGIT_TEMPERATURE, dim=1),
            F.softmax(teacher_logits / LOGIT_TEMPERATURE, dim=1),
            reduction="batchmean",
        )
        losses["loss"] = losses["loss"] + losses["logit_loss"]
        if self.projections:
            losses["feature_loss"] = self._compute_feature_loss(
                outputs.patch_features, teacher_maps
            )
            losses["loss"] = losses["loss"] + FEATURE_LOSS_WEIGHT * losses["feature_loss"]
        return losses

    def get_pretrained_parameters(self) -> Iterable[nn.Parameter]:
        return self.network.get_pretrained_parameters()

    def _compute_feature_loss(self, levels: Sequence[Tensor], teacher_maps: Tensor) -> Tensor:
        """Sum the mean squared errors of the projected `levels`, each on the coarser grid."""
        level_losses = []
        for depth, projection in enumerate(self.projections):
            level = levels[-1 - depth]
            grid_size = min(level.shape[-1], teacher_maps.shape[-1])
            tokens = F.adaptive_avg_pool2d(level, grid_size).permute(0, 2, 3, 1)
            predictions = projection(F.layer_norm(tokens, tokens.shape[-1:]))
            targets = F.adaptive_avg_pool2d(teacher_maps[:, depth], grid_size)
            level_losses.append(F.mse_loss(predictions.float(), targets.permute(0, 2, 3, 1)))
        return torch.stack(level_losses).sum()
