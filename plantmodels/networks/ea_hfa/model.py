"""EA-HFA: "Tomato Leaf Disease Identification via Information-Theoretic Entropy Attention and
Hierarchical Feature Alignment".

It classifies from a few hundred selected points instead of a global average. The graph classifier
is linear across those points, so a network is created for one image size.
"""

from plantmodels.common.errors import PlantlabError
from plantmodels.networks.base import Network
from plantmodels.networks.ea_hfa.cnn_model import EAHFA
from plantmodels.networks.ea_hfa.config import EAHFAConfig
from plantmodels.networks.ea_hfa.transformer_model import TransformerEAHFA
from plantmodels.networks.frozen_transformer import is_vision_transformer
from plantmodels.networks.timm_classifier import TimmClassifier


def create_network(
    config: EAHFAConfig, num_classes: int, image_size: int, pretrained: bool
) -> Network:
    """Create EA-HFA, or its plain backbone if every module is disabled, as in Table 8."""
    if is_vision_transformer(config.backbone):
        if config.has_transformer:
            raise PlantlabError(
                f"backbone '{config.backbone}' and transformer '{config.transformer}' are both "
                "vision transformers; set transformer to none, or choose a CNN as the backbone."
            )
        return TransformerEAHFA(config, num_classes, image_size, pretrained, has_cnn=False)
    if config.has_transformer:
        return TransformerEAHFA(config, num_classes, image_size, pretrained, has_cnn=True)
    if not config.pan and not config.uses_score_maps:
        return TimmClassifier(config.backbone, num_classes, image_size, pretrained)
    return EAHFA(config, num_classes, image_size, pretrained)
