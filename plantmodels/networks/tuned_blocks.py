"""A fine-tuned copy of a frozen transformer's last blocks, which trains from cached tokens."""

import copy
import math

import torch
from torch import Tensor, nn

from plantmodels.networks.criterion import Criterion
from plantmodels.networks.frozen_transformer import FrozenTransformer

# Multiples of `lr`, which suits layers that start from random weights.
BLOCK_LR_SCALE = 0.014
CLASSIFIER_LR_SCALE = 1 / 3
TRAINING_PATCH_FRACTION = 1 / 8
# Up to this width, the blocks train on a whole batch. Their cost grows with its square, so wider
# ones take a proportionally smaller part.
MAX_FULL_BATCH_WIDTH = 470


class TunedBlocks(nn.Module):
    """Maps the `trunk_tokens` (B, N, C) of `transformer` to logits.

    A training step sees a random subset of each image's patches, which makes it cheap and takes the
    place of augmentation.
    """

    def __init__(self, transformer: FrozenTransformer, num_classes: int) -> None:
        super().__init__()
        model = transformer.model
        self.prefix_count: int = model.num_prefix_tokens
        self.blocks = copy.deepcopy(model.blocks[-transformer.tuned_block_count :])
        self.blocks.requires_grad_(True)
        self.norm = copy.deepcopy(model.norm)
        self.classifier = nn.Linear(2 * transformer.channel_count, num_classes)
        nn.init.zeros_(self.classifier.weight)
        self.batch_fraction = min(1, (MAX_FULL_BATCH_WIDTH / transformer.channel_count) ** 2)

    def forward(self, tokens: Tensor, patch_stride: int = 1) -> Tensor:
        """Return the logits from the prefix tokens and every `patch_stride`-th patch."""
        patches = tokens[:, self.prefix_count :: patch_stride]
        return self._classify(tokens[:, : self.prefix_count], patches)

    def compute_loss(self, tokens: Tensor, labels: Tensor, criterion: Criterion) -> Tensor:
        """Return the loss on random patches of the first images of a shuffled batch."""
        image_count = math.ceil(self.batch_fraction * len(tokens))
        prefix = tokens[:image_count, : self.prefix_count]
        patches = tokens[:image_count, self.prefix_count :]
        patch_count = math.ceil(TRAINING_PATCH_FRACTION * patches.shape[1])
        indices = torch.rand(patches.shape[:2], device=tokens.device).argsort(dim=1)
        patches = patches.take_along_dim(indices[:, :patch_count, None], dim=1)
        return criterion(self._classify(prefix, patches), labels[:image_count])

    def get_lr_scales(self) -> dict[nn.Parameter, float]:
        """Return the multiple of `lr` for each trained parameter."""
        block_scales = dict.fromkeys(self.blocks.parameters(), BLOCK_LR_SCALE)
        return block_scales | dict.fromkeys(self.classifier.parameters(), CLASSIFIER_LR_SCALE)

    def _classify(self, prefix: Tensor, patches: Tensor) -> Tensor:
        # Cached tokens are float16, which `cat` refuses under a CPU's bf16 autocast.
        tokens = self.norm(self.blocks(torch.cat([prefix.float(), patches.float()], dim=1)))
        patch_mean = tokens[:, self.prefix_count :].mean(dim=1)
        class_token = tokens[:, 0] if self.prefix_count else patch_mean
        return self.classifier(torch.cat([class_token, patch_mean], dim=1))
