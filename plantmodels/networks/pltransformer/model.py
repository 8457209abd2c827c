"""PLTransformer: "A Symmetric Multi-Scale Convolutional Transformer Network for Plant Disease
Image Classification".

Each block adds a convolutional branch (MRC) to an attention branch (MDCA), whose heads attend to
3x3 windows at different dilation rates. It has no pretrained weights.
"""

from timm.layers import LayerNorm2d
from torch import Tensor, nn

from plantmodels.common.errors import PlantlabError
from plantmodels.networks.base import Network, NetworkOutputs, pool_feature_statistics
from plantmodels.networks.pltransformer.config import PLTransformerConfig
from plantmodels.networks.pltransformer.downsampler import create_downsampler
from plantmodels.networks.pltransformer.mdca import MDCA
from plantmodels.networks.pltransformer.mrc import MRC

PATCH_SIZE = 4


class SymmetricBlock(nn.Module):
    """Algorithm 1. The branches share one residual: two would double the signal at each block."""

    def __init__(self, width: int, head_count: int, config: PLTransformerConfig) -> None:
        super().__init__()
        self.mdca = MDCA(width, head_count, config)
        self.mrc = MRC(width) if config.mrc else None

    def forward(self, x: Tensor) -> Tensor:
        if self.mrc is None:
            return self.mdca(x)
        return self.mdca(x) + self.mrc(x)


class PLTransformer(Network):
    """A patch embedding, four stages of symmetric blocks, and a linear head."""

    def __init__(self, config: PLTransformerConfig, num_classes: int) -> None:
        super().__init__()
        width = config.width
        head_count = config.head_count
        self.patches = nn.Sequential(
            nn.Conv2d(3, width, PATCH_SIZE, stride=PATCH_SIZE), LayerNorm2d(width)
        )
        self.stages = nn.Sequential()
        for stage_index, depth in enumerate(config.depths):
            layers = []
            if stage_index > 0:
                layers.append(create_downsampler(width, config.channel_attention))
                width *= 2
                head_count *= 2
            layers += [SymmetricBlock(width, head_count, config) for _ in range(depth)]
            self.stages.append(nn.Sequential(*layers))
        self.norm = LayerNorm2d(width)
        self.dropout = nn.Dropout(config.head_dropout)
        self.head = nn.Linear(width, num_classes)

    def forward_features(self, images: Tensor) -> Tensor:
        """Map `images` (B, 3, H, W) to features (B, 8C, H/32, W/32)."""
        return self.norm(self.stages(self.patches(images)))

    def forward_head(self, features: Tensor) -> Tensor:
        """Average `features` over their positions, and return the logits."""
        return self.head(self.dropout(features.mean(dim=(2, 3))))

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))

    def compute_outputs(self, images: Tensor) -> NetworkOutputs:
        """Return the logits, and the outputs of the stages, pooled as the embedding."""
        features = self.patches(images)
        stage_outputs = []
        for stage in self.stages:
            features = stage(features)
            stage_outputs.append(features)
        return NetworkOutputs(
            logits=self.forward_head(self.norm(features)),
            embedding=pool_feature_statistics(stage_outputs),
            patch_features=stage_outputs,
        )

    def get_saliency_layers(self) -> list[nn.Module]:
        return [self.norm]


def create_network(
    config: PLTransformerConfig, num_classes: int, image_size: int, pretrained: bool
) -> Network:
    """Create PLTransformer. It accepts any `image_size`."""
    if pretrained:
        raise PlantlabError("PLTransformer has no pretrained weights; omit pretrained.")
    return PLTransformer(config, num_classes)
