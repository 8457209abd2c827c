"""Create networks by name: a built-in one, a user's own factory, or else a timm classifier.

A network's factory is registered by import path, so that its config can be read without torch.
"""

from dataclasses import dataclass, fields
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from plantmodels.common.errors import PlantlabError, format_suggestion
from plantmodels.networks.custom.config import CODE_HASH_KEY
from plantmodels.networks.custom.factory import load_factory
from plantmodels.networks.custom.names import refers_to_code
from plantmodels.networks.ea_hfa.config import EAHFAConfig
from plantmodels.networks.pltransformer.config import PLTransformerConfig

if TYPE_CHECKING:
    from plantmodels.networks.base import Network


@dataclass(frozen=True)
class TimmConfig:
    """The settings of a timm classifier."""

    pretrained: bool = True


@dataclass(frozen=True)
class TorchvisionConfig:
    """The settings of a torchvision classifier."""

    pretrained: bool = False


TORCHVISION_NETWORKS = ("alexnet", "squeezenet1_0", "squeezenet1_1")  # timm lacks these

# A name's config class and its factory(config, num_classes, image_size, pretrained).
NETWORKS: dict[str, tuple[type, str]] = {
    "ea-hfa": (EAHFAConfig, "plantmodels.networks.ea_hfa.model:create_network"),
    "pltransformer": (
        PLTransformerConfig,
        "plantmodels.networks.pltransformer.model:create_network",
    ),
}


def is_custom_network(name: str) -> bool:
    """Return whether `name` is a `module:factory` or an entry point. This imports neither."""
    return name not in NETWORKS and name not in TORCHVISION_NETWORKS and refers_to_code(name)


def get_config_class(name: str, code_hash: str | None = None) -> type:
    """Return the config dataclass of network `name`. Its defaults are the paper's, if any.

    A custom network is imported, at the version `code_hash` if that is given.
    """
    if is_custom_network(name):
        return load_factory(name, code_hash).config_class
    if name in TORCHVISION_NETWORKS:
        return TorchvisionConfig
    if name in NETWORKS:
        config_class, _ = NETWORKS[name]
        return config_class
    return TimmConfig


def get_paper_hyperparameters(name: str) -> dict[str, Any]:
    """Return the hyperparameters that the paper of network `name` tuned, with its choices."""
    if name not in NETWORKS:
        return {}
    paper_config = get_config_class(name)()
    tuned_keys = getattr(paper_config, "TUNED_IN_PAPER", ())
    return {key: getattr(paper_config, key) for key in tuned_keys}


def create_model(
    name: str,
    num_classes: int,
    pretrained: bool | None = None,
    image_size: int = 224,
    **settings: Any,
) -> "Network":
    """Create network `name`.

    Args:
        name: A key of `NETWORKS`, one of `TORCHVISION_NETWORKS`, a timm model name, an entry point
            in `plantlab.networks`, or a `module:factory` that `allow_network` has allowed.
        num_classes: The number of logits.
        pretrained: Whether to load ImageNet weights. By default, wherever they exist.
        image_size: The side of the input, in pixels.
        settings: Fields of the network's config class.
    """
    from plantmodels.networks.custom.classifier import create_custom_network
    from plantmodels.networks.timm_classifier import TimmClassifier
    from plantmodels.networks.torchvision_classifier import TorchvisionClassifier

    if is_custom_network(name):
        factory = load_factory(name, settings.pop(CODE_HASH_KEY, None))
        if pretrained is not None:
            settings["pretrained"] = pretrained
        config = _create_config(name, factory.config_class, settings)
        return create_custom_network(factory, config, num_classes, image_size)
    if CODE_HASH_KEY in settings:
        raise PlantlabError(
            f"The network {name!r} is an entry point that is not installed; install its package."
        )
    config = _create_config(name, get_config_class(name), settings)
    if pretrained is None:
        pretrained = getattr(config, "pretrained", False)
    if name in NETWORKS:
        _, factory_path = NETWORKS[name]
        return resolve_name(factory_path)(config, num_classes, image_size, pretrained)
    if name in TORCHVISION_NETWORKS:
        return TorchvisionClassifier(name, num_classes, image_size, pretrained)
    return TimmClassifier(name, num_classes, image_size, pretrained)


def _create_config(name: str, config_class: type, settings: dict[str, Any]) -> Any:
    known_keys = [field.name for field in fields(config_class) if field.init]
    for key in settings:
        if key not in known_keys:
            suggestion = format_suggestion(key, known_keys)
            raise PlantlabError(f"The network {name!r} has no setting {key!r}; {suggestion}")
    return config_class(**settings)
