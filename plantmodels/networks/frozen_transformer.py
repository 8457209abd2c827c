"""A vision transformer that is never trained, so that its features can be cached."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from timm.models import is_model_in_modules
from torch import Tensor, nn

from plantmodels.common.errors import PlantlabError
from plantmodels.networks.timm_classifier import create_timm_model, validate_timm_name

TIMM_MODULES = ["vision_transformer", "deit", "eva", "beit"]
# The blocks of these take any subset of the tokens. The others encode positions in each block.
TUNABLE_TIMM_MODULES = ["vision_transformer", "deit"]
# A simple pyramid: the patch grid of each depth, shallow to deep, is average-pooled by this factor.
POOLING_FACTORS = (1, 1, 2, 2)
STATISTICS_PER_DEPTH = 3  # the class token, and the mean and standard deviation of the patches
STATISTIC_COUNT = STATISTICS_PER_DEPTH * len(POOLING_FACTORS)


class FrozenFeatures(NamedTuple):
    """The output of a `FrozenTransformer`, unpacked."""

    embedding: Tensor  # (B, STATISTIC_COUNT * C)
    levels: list[Tensor]  # (B, C, H, W), shallow to deep
    trunk_tokens: Tensor  # (B, N, C): the input of the tuned blocks; N is 0 without any


class FrozenTransformer(nn.Module):
    """Maps images to the tokens of four evenly spaced depths, packed as one tensor (B, T, C).

    With a `tuned_block_count`, the tokens that enter that many last blocks are packed too.
    """

    def __init__(
        self, name: str, image_size: int, pretrained: bool, tuned_block_count: int = 0
    ) -> None:
        super().__init__()
        if not is_vision_transformer(name):
            validate_timm_name(name)
            raise PlantlabError(
                f"transformer '{name}' is not a plain vision transformer; "
                "choose one such as vit_small_patch14_dinov2.lvd142m."
            )
        self.name = name
        self.model = create_timm_model(name, image_size, pretrained, num_classes=0)
        self.requires_grad_(False)
        self.eval()
        depth = len(self.model.blocks)
        level_count = len(POOLING_FACTORS)
        if depth < level_count:
            raise PlantlabError(
                f"transformer '{name}' has {depth} blocks, and needs {level_count} or more."
            )
        if tuned_block_count:
            _validate_tuned_block_count(name, depth, tuned_block_count)
        self.tuned_block_count = tuned_block_count
        self.trunk_index = depth - tuned_block_count - 1
        self.block_indices = [
            depth * level // level_count - 1 for level in range(1, level_count + 1)
        ]
        self.channel_count: int = self.model.embed_dim
        self.embedding_size = STATISTIC_COUNT * self.channel_count
        patch_grid_size, _ = self.model.patch_embed.dynamic_feat_size((image_size, image_size))
        self.grid_sizes = [math.ceil(patch_grid_size / factor) for factor in POOLING_FACTORS]
        self._trunk_start = STATISTIC_COUNT + sum(grid_size**2 for grid_size in self.grid_sizes)

    def train(self, mode: bool = True) -> "FrozenTransformer":
        """Stay in evaluation mode, whatever `mode` is."""
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        indices = sorted({*self.block_indices, self.trunk_index})
        outputs = self.model.forward_intermediates(
            images, indices=indices, return_prefix_tokens=True, intermediates_only=True
        )
        outputs_by_index = dict(zip(indices, map(_split_output, outputs), strict=True))
        statistics = []
        patch_tokens = []
        for index, grid_size in zip(self.block_indices, self.grid_sizes, strict=True):
            prefix, patch_grid = (
                self.model.norm(tokens).float() for tokens in outputs_by_index[index]
            )
            statistics += _compute_statistics(prefix, patch_grid.flatten(1, 2))
            pooled_grid = F.adaptive_avg_pool2d(patch_grid.permute(0, 3, 1, 2), grid_size)
            patch_tokens.append(pooled_grid.flatten(2).mT)
        trunk_tokens = []
        if self.tuned_block_count:
            prefix, patch_grid = outputs_by_index[self.trunk_index]
            trunk_tokens = [prefix.float(), patch_grid.flatten(1, 2).float()]
        return torch.cat(statistics + patch_tokens + trunk_tokens, dim=1)

    def unpack_features(self, features: Tensor) -> FrozenFeatures:
        """Split `features` (B, T, C), an output of `forward`. `trunk_tokens` keep their type."""
        token_counts = [grid_size**2 for grid_size in self.grid_sizes]
        level_tokens = features[:, STATISTIC_COUNT : self._trunk_start].split(token_counts, dim=1)
        levels = [
            tokens.float().unflatten(1, (grid_size, grid_size)).permute(0, 3, 1, 2)
            for tokens, grid_size in zip(level_tokens, self.grid_sizes, strict=True)
        ]
        return FrozenFeatures(get_embedding(features), levels, self.get_trunk_tokens(features))

    def get_trunk_tokens(self, features: Tensor) -> Tensor:
        """Return the input of the tuned blocks (B, N, C), as a view of `features` (B, T, C)."""
        return features[:, self._trunk_start :]


def get_embedding(features: Tensor) -> Tensor:
    """Return the statistics of all depths (B, F), from the packed `features` (B, T, C)."""
    return features[:, :STATISTIC_COUNT].flatten(1).float()


def is_vision_transformer(name: str) -> bool:
    """Return whether timm model `name` keeps one grid of patch tokens through all its blocks."""
    return is_model_in_modules(name, TIMM_MODULES)


def _validate_tuned_block_count(name: str, depth: int, tuned_block_count: int) -> None:
    if not is_model_in_modules(name, TUNABLE_TIMM_MODULES):
        raise PlantlabError(
            f"tuned_blocks={tuned_block_count} needs a ViT or DeiT, and the blocks of '{name}' "
            "depend on token positions; set tuned_blocks to 0."
        )
    if tuned_block_count >= depth:
        raise PlantlabError(
            f"tuned_blocks must be less than the {depth} blocks of '{name}', "
            f"not {tuned_block_count}."
        )


def _split_output(output: Tensor | tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Return the prefix tokens (B, N, C) and the patches (B, H, W, C) of a block's timm output."""
    if isinstance(output, Tensor):  # the model has no prefix token
        output = (output, output.flatten(2).mT[:, :0])
    patches, prefix = output
    return prefix, patches.permute(0, 2, 3, 1)


def _compute_statistics(prefix: Tensor, patches: Tensor) -> list[Tensor]:
    """Return the class token, and the mean and standard deviation of `patches`, as (B, 1, C)."""
    mean = patches.mean(dim=1, keepdim=True)
    std = (patches - mean).square().mean(dim=1, keepdim=True).sqrt()
    return [prefix[:, :1] if prefix.shape[1] else mean, mean, std]
