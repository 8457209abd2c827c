"""EA-HFA's head on the features of a frozen vision transformer."""

from collections.abc import Sequence

from torch import Tensor, nn

from plantmodels.networks.criterion import CROSS_ENTROPY, Criterion
from plantmodels.networks.ea_hfa.config import EAHFAConfig
from plantmodels.networks.ea_hfa.head import EAHFABase
from plantmodels.networks.frozen_transformer import FrozenFeatures, FrozenTransformer

LATERAL_DROPOUT_RATE = 0.1
# `k` is stated for a CNN's levels, and selects the same fraction of each of the transformer's.
CNN_STRIDES = [4, 8, 16, 32]


class TransformerHead(EAHFABase):
    """The first member of a `TransformerEAHFA`. A search trial may train it without the others.

    Methods take the `features` that `transformer` gives for `images`, if the caller has them.
    """

    def __init__(
        self, config: EAHFAConfig, num_classes: int, transformer: FrozenTransformer
    ) -> None:
        super().__init__(config)
        self.transformer = transformer
        self.input_mean = transformer.model.pretrained_cfg["mean"]
        self.input_std = transformer.model.pretrained_cfg["std"]
        grid_sizes = transformer.grid_sizes
        laterals = [
            _create_token_projection(transformer.channel_count, config.width) for _ in grid_sizes
        ]
        point_counts = config.compute_point_counts(CNN_STRIDES, grid_sizes)
        self.create_head(laterals, grid_sizes, point_counts, num_classes)

    def forward(self, images: Tensor, features: Tensor | None = None) -> Tensor:
        levels = self.get_frozen_features(images, features).levels
        return self.forward_head(*self.forward_neck(levels))

    def compute_patch_features(
        self, images: Tensor, features: Tensor | None = None
    ) -> Sequence[Tensor]:
        return self.get_frozen_features(images, features).levels

    def compute_losses(
        self,
        images: Tensor,
        labels: Tensor,
        progress: Tensor | float,
        criterion: Criterion = CROSS_ENTROPY,
        features: Tensor | None = None,
    ) -> dict[str, Tensor]:
        levels, score_maps = self.forward_neck(self.get_frozen_features(images, features).levels)
        logits = self.forward_head(levels, score_maps)
        return self.compute_head_losses(logits, score_maps, labels, progress, criterion)

    def get_trained_state(self) -> dict[str, Tensor]:
        state = self.state_dict()
        return {key: state[key] for key in state if not key.startswith(("transformer.", "probe."))}

    def get_frozen_features(self, images: Tensor, features: Tensor | None) -> FrozenFeatures:
        """Unpack `features`, or if they are None, compute them from `images`."""
        if features is None:
            features = self.transformer(images)
        return self.transformer.unpack_features(features)


def _create_token_projection(channel_count: int, width: int) -> nn.Module:
    """Create a lateral projection. The paper's hidden layer would dominate the head's cost."""
    return nn.Sequential(
        nn.Conv2d(channel_count, width, 1, bias=False),
        nn.BatchNorm2d(width),
        nn.Dropout2d(LATERAL_DROPOUT_RATE),
    )
