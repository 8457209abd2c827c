"""Wrap any timm classifier. Every timm model in plantlab is created here."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cache
from typing import Any

import timm
import torch
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError
from torch import Tensor, nn

from plantmodels.common.errors import PlantlabError, format_suggestion
from plantmodels.networks.base import Network, NetworkOutputs, pool_feature_statistics
from plantmodels.networks.custom.names import list_entry_points
from plantmodels.networks.registry import NETWORKS
from plantmodels.networks.strided_convolutions import replace_unsafe_strides

EMBEDDING_STAGE_COUNT = 4


def validate_timm_name(name: str) -> None:
    """Check that timm has the architecture and the weights tag in `name`, or suggest another."""
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        known_names = [*NETWORKS, *list_entry_points(), *timm.list_models()]
        hint = format_suggestion(architecture, known_names)
        if not hint.endswith("?"):  # with no close match, the hint lists every timm model
            hint = "use ea-hfa, pltransformer, a timm name or your own module:factory."
        raise PlantlabError(f"There is no network called '{name}'; {hint}")
    weight_names = timm.list_pretrained(f"{architecture}.*")
    if tag and name not in weight_names:
        hint = format_suggestion(name, weight_names)
        raise PlantlabError(f"timm has no weights called '{name}'; {hint}")


def create_timm_model(name: str, image_size: int, pretrained: bool, **options: Any) -> Any:
    """Create timm model `name`, passing `options` to `timm.create_model`."""
    validate_timm_name(name)
    architecture, _, _ = name.partition(".")
    if pretrained and not timm.is_model_pretrained(architecture):
        raise PlantlabError(
            f"timm has no pretrained weights for '{name}'; set pretrained to false."
        )
    pretrained_config = timm.get_pretrained_cfg(name)
    if (
        pretrained_config
        and pretrained_config.fixed_input_size
        and _is_valid_size(name, image_size)
    ):
        options["img_size"] = image_size
    try:
        model = timm.create_model(name, pretrained=pretrained, **options)
    except (EntryNotFoundError, HfHubHTTPError) as error:
        raise PlantlabError(
            f"The weights of '{name}' could not be fetched from huggingface.co; "
            "check the connection, or set pretrained to false."
        ) from error
    except RuntimeError as error:
        if not (pretrained and pretrained_config and "size mismatch" in str(error)):
            raise
        raise PlantlabError(
            f"The pretrained weights of '{name}' do not fit an image_size of {image_size}; "
            f"set it to {pretrained_config.input_size[-1]}."
        ) from error
    replace_unsafe_strides(model)
    return model


@cache
def _is_valid_size(name: str, image_size: int) -> bool:
    """Return whether to create the fixed-size model `name` at `image_size`, or at its default.

    CrossViT miscounts its patches unless they tile the image, but resizes any input by itself.
    """
    if not name.startswith("crossvit"):
        return True
    with torch.device("meta"):
        model: Any = timm.create_model(name, img_size=image_size)
        images = torch.empty(1, 3, image_size, image_size)
        try:
            model(images)
        except RuntimeError:
            return False
    return True


def get_min_image_size(model: Any, image_size: int) -> int:
    """Return the smallest input side of a timm `model` that was created for `image_size`."""
    pretrained_config = model.pretrained_cfg
    if pretrained_config.get("fixed_input_size"):
        return image_size
    declared_min_size = pretrained_config.get("min_input_size") or ()
    # Inception declares no minimum, and needs a quarter of its default size.
    quarter_size = math.ceil(max(pretrained_config["input_size"]) / 4)
    return max(Network.min_image_size, quarter_size, *declared_min_size)


def has_nhwc_output(model: Any) -> bool:
    """Return whether the feature maps of a timm `model` are (B, H, W, C), as Swin's are."""
    return getattr(model, "output_fmt", None) == "NHWC"


class TimmClassifier(Network):
    """A timm model with a new classifier head."""

    def __init__(self, name: str, num_classes: int, image_size: int, pretrained: bool) -> None:
        super().__init__()
        self.pretrained = pretrained
        self.model = create_timm_model(name, image_size, pretrained, num_classes=num_classes)
        self.input_mean = self.model.pretrained_cfg["mean"]
        self.input_std = self.model.pretrained_cfg["std"]
        self.min_image_size = get_min_image_size(self.model, image_size)

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)

    def compute_outputs(self, images: Tensor) -> NetworkOutputs:
        """Return the logits, and the outputs of the deepest stages, pooled as the embedding."""
        feature_maps: list[Tensor] = []

        def record_output(_layer: object, _inputs: object, output: object) -> None:
            if isinstance(output, Tensor):  # the stages of HRNet, PiT and TNT return several
                feature_maps.append(self.to_feature_map(output))

        with ExitStack() as hooks:
            for stage in self._get_deepest_stages():
                hooks.enter_context(stage.register_forward_hook(record_output))
            logits = self(images)
        embedding = pool_feature_statistics(feature_maps) if feature_maps else logits
        return NetworkOutputs(logits, embedding, patch_features=feature_maps)

    def get_saliency_layers(self) -> list[nn.Module]:
        return [*super().get_saliency_layers(), *self._get_deepest_stages()]

    def to_feature_map(self, output: Tensor) -> Tensor:
        if output.ndim == 3:  # (B, tokens, C), where class and register tokens precede the patches
            grid_size = math.isqrt(output.shape[1])
            patches = output[:, -grid_size * grid_size :]
            return patches.unflatten(1, (grid_size, grid_size)).permute(0, 3, 1, 2)
        return output.permute(0, 3, 1, 2) if has_nhwc_output(self.model) else output

    def get_pretrained_parameters(self) -> Iterable[nn.Parameter]:
        if not self.pretrained:
            return ()
        classifier = self.model.get_classifier()
        heads = classifier if isinstance(classifier, tuple) else (classifier,)  # DeiT has two
        head_parameters = set(nn.ModuleList(heads).parameters())
        return [parameter for parameter in self.parameters() if parameter not in head_parameters]

    def _get_deepest_stages(self) -> list[nn.Module]:
        layers = dict(self.model.named_modules())
        stage_names = [stage["module"] for stage in getattr(self.model, "feature_info", ())]
        return [layers[name] for name in stage_names if name in layers][-EMBEDDING_STAGE_COUNT:]
