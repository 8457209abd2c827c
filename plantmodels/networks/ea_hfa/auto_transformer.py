"""Resolve `transformer: auto` to the strongest transformer whose features the dataset affords.

The choice uses fixed costs and not a measurement, so that it is the same on every machine.
"""

import math

from plantmodels.config import RunConfig
from plantmodels.networks.ea_hfa.config import REFERENCE_IMAGE_SIZE

# The name, its seconds per image at the reference size on two CPU cores without bf16, and the most
# seconds that it may take for a dataset. The last limit keeps its features within the cache.
CANDIDATES = (
    ("vit_base_patch14_dinov2.lvd142m", 0.3, 900),
    ("vit_small_patch14_dinov2.lvd142m", 0.1, 2800),
)
MAX_BUDGET_FRACTION = 0.25
TUNED_BLOCK_COUNT = 3
DURATION_SCALE = 0.6  # the ensemble stops gaining sooner than the CNN alone


def select_transformer(
    config: RunConfig, image_count: int, budget_seconds: float = math.inf
) -> RunConfig:
    """Return `config` with `transformer: auto` resolved for a dataset of `image_count` images.

    The CNN keeps its `image_size`, and the transformer gets the reference size or more.
    """
    if getattr(config.model, "transformer", None) != "auto":
        return config
    from plantmodels.networks.frozen_transformer import is_vision_transformer  # imports torch

    cnn_size = config.model.backbone_size or config.training.image_size
    image_size = max(config.training.image_size, REFERENCE_IMAGE_SIZE)
    tuned_blocks = config.model.tuned_blocks
    min_steps = config.training.min_steps
    duration_scale = DURATION_SCALE if min_steps else 1  # an explicit duration disables `min_steps`
    if config.model.pretrained and not is_vision_transformer(config.model.backbone):
        for name, seconds_per_image, max_seconds in CANDIDATES:
            seconds = image_count * seconds_per_image * (image_size / REFERENCE_IMAGE_SIZE) ** 2
            if seconds <= min(max_seconds, MAX_BUDGET_FRACTION * budget_seconds):
                return config.apply_overrides(
                    transformer=name,
                    tuned_blocks=TUNED_BLOCK_COUNT if tuned_blocks is None else tuned_blocks,
                    backbone_size=cnn_size,
                    image_size=image_size,
                    min_steps=round(duration_scale * min_steps),
                    passes=duration_scale * config.training.passes,
                )
    return config.apply_overrides(transformer="none")
