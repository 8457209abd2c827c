"""Create the network of a search trial that trains only EA-HFA's head on cached features."""

from functools import lru_cache

import torch

from plantmodels.config import RunConfig, TrainingConfig
from plantmodels.networks.ea_hfa.transformer_head import TransformerHead
from plantmodels.networks.frozen_transformer import FrozenTransformer
from plantmodels.training.random_state import preserve_random_state, seed_default_generators


def create_transformer_head(config: RunConfig, class_count: int) -> TransformerHead:
    """Create the head of `config`. Consecutive calls share one frozen transformer."""
    model = config.model
    transformer = _load_transformer(
        model.transformer,
        config.training.image_size,
        model.pretrained,
        model.tuned_blocks or 0,  # the ensemble's count, so that both use the same cache entries
    )
    return TransformerHead(model, class_count, transformer)


@lru_cache(maxsize=1)
def _load_transformer(
    name: str, image_size: int, pretrained: bool, tuned_block_count: int
) -> FrozenTransformer:
    """Load the transformer without advancing the random state, which initializes the head."""
    device = torch.device("cpu")
    with preserve_random_state(device):
        seed_default_generators(device, TrainingConfig.seed)  # for a transformer without weights
        return FrozenTransformer(name, image_size, pretrained, tuned_block_count)
