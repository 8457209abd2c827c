"""EA-HFA on a frozen vision transformer, in an ensemble with a linear probe.

A CNN and a fine-tuned copy of the transformer's last blocks are optional members.
No one member is best on every dataset, so the trainer fits their weights on validation.
"""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plantmodels.networks.base import NetworkOutputs
from plantmodels.networks.criterion import CROSS_ENTROPY, Criterion
from plantmodels.networks.ea_hfa.cnn_model import EAHFA
from plantmodels.networks.ea_hfa.config import EAHFAConfig
from plantmodels.networks.ea_hfa.transformer_head import TransformerHead
from plantmodels.networks.frozen_transformer import FrozenTransformer
from plantmodels.networks.linear_probe import LinearProbe
from plantmodels.networks.tuned_blocks import TunedBlocks

REQUIRED_MEMBER_NAMES = ("head", "probe")


class TransformerEAHFA(TransformerHead):
    """Mixes the logits of EA-HFA's head, a probe, an `EAHFA` and `TunedBlocks`, which train apart.

    If a method is given `features`, only the CNN reads `images`, which may then be smaller than
    the transformer's.
    """

    member_weights: Tensor  # (members,)
    cnn_normalization: Tensor  # (2, 3, 1, 1): the scale and shift from the transformer's input

    def __init__(
        self,
        config: EAHFAConfig,
        num_classes: int,
        image_size: int,
        pretrained: bool,
        has_cnn: bool,
    ) -> None:
        transformer_name = config.transformer if has_cnn else config.backbone
        transformer = FrozenTransformer(
            transformer_name, image_size, pretrained, config.tuned_blocks or 0
        )
        super().__init__(config, num_classes, transformer)
        self.pretrained = pretrained
        self.member_names = REQUIRED_MEMBER_NAMES
        self.cnn: EAHFA | None = None
        if has_cnn:
            cnn_size = min(config.backbone_size or image_size, image_size)
            self.cnn = EAHFA(config, num_classes, cnn_size, pretrained)
            self.min_image_size = self.cnn.min_image_size
            self.member_names += ("cnn",)
            statistics = [self.input_mean, self.input_std, self.cnn.input_mean, self.cnn.input_std]
            mean, std, cnn_mean, cnn_std = torch.tensor(statistics)[..., None, None]
            # A buffer, since a copy from the host in each step would prevent a CUDA graph.
            normalization = torch.stack([std, mean - cnn_mean]) / cnn_std
            self.register_buffer("cnn_normalization", normalization, persistent=False)
        self.probe = LinearProbe(self.transformer.embedding_size, num_classes)
        self.tuned_blocks: TunedBlocks | None = None
        if config.tuned_blocks:
            self.tuned_blocks = TunedBlocks(self.transformer, num_classes)
            self.member_names += ("blocks",)
        member_count = len(self.member_names)
        self.register_buffer("member_weights", torch.full((member_count,), 1 / member_count))

    def forward(self, images: Tensor, features: Tensor | None = None) -> Tensor:
        return self.compute_outputs(images, features).logits

    def compute_outputs(
        self, images: Tensor, features: Tensor | None = None, patch_stride: int = 1
    ) -> NetworkOutputs:
        """Return the outputs. With a `patch_stride`, the tuned blocks give a cheaper estimate."""
        frozen = self.get_frozen_features(images, features)
        levels, score_maps = self.forward_neck(frozen.levels)
        all_logits = [self.forward_head(levels, score_maps), self.probe(frozen.embedding)]
        embedding = F.normalize(frozen.embedding)
        if self.cnn is not None:
            cnn_outputs = self.cnn.compute_outputs(self._resize_for_cnn(images, self.cnn))
            all_logits.append(cnn_outputs.logits)
            embedding = cnn_outputs.embedding
        if self.tuned_blocks is not None:
            all_logits.append(self.tuned_blocks(frozen.trunk_tokens, patch_stride))
        member_logits = torch.stack([logits.float() for logits in all_logits], dim=1)
        return NetworkOutputs(
            logits=(member_logits * self.member_weights[:, None]).sum(dim=1),
            embedding=embedding,
            member_logits=member_logits,
            frozen_embedding=frozen.embedding,
            patch_features=frozen.levels,
            score_maps=score_maps,
        )

    def compute_losses(
        self,
        images: Tensor,
        labels: Tensor,
        progress: Tensor | float,
        criterion: Criterion = CROSS_ENTROPY,
        features: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Return the sum of the members' objectives, which share no parameter."""
        if features is None:
            features = self.transformer(images)
        losses = super().compute_losses(images, labels, progress, criterion, features)
        if self.cnn is not None:
            cnn_images = self._resize_for_cnn(images, self.cnn)
            cnn_losses = self.cnn.compute_losses(cnn_images, labels, progress, criterion)
            losses = {name: loss + cnn_losses[name] for name, loss in losses.items()}
        if self.tuned_blocks is not None:
            trunk_tokens = self.transformer.get_trunk_tokens(features)
            loss = self.tuned_blocks.compute_loss(trunk_tokens, labels, criterion)
            losses |= {"loss": losses["loss"] + loss, "blocks_loss": loss}
        return losses

    def get_pretrained_parameters(self) -> Iterable[nn.Parameter]:
        return self.cnn.backbone.parameters() if self.cnn is not None and self.pretrained else ()

    def get_lr_scales(self) -> dict[nn.Parameter, float]:
        return self.tuned_blocks.get_lr_scales() if self.tuned_blocks else {}

    def _resize_for_cnn(self, images: Tensor, cnn: EAHFA) -> Tensor:
        """Reduce `images` to the CNN's size, by the sampling that augmentation uses."""
        if images.shape[2] > cnn.image_size:
            images = F.interpolate(images, cnn.image_size, mode="nearest-exact")
        if (cnn.input_mean, cnn.input_std) == (self.input_mean, self.input_std):
            return images
        scale, shift = self.cnn_normalization
        return images * scale + shift
