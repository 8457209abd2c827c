"""Refuse, before training, a network that cannot be trained, saved or loaded again."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor

from plantmodels.common.errors import PlantlabError
from plantmodels.config import RunConfig
from plantmodels.networks.base import Network
from plantmodels.networks.ea_hfa.config import EAHFAConfig
from plantmodels.networks.frozen_transformer import is_vision_transformer
from plantmodels.networks.registry import create_model, get_config_class, is_custom_network
from plantmodels.networks.timm_classifier import TimmClassifier
from plantmodels.networks.tracebacks import explain_errors
from plantmodels.networks.weights import load_weights, move_to_device, save_tensors

BATCH_SIZE = 2
CLASS_COUNT = 7  # unlike the batch size and any usual width
ROUND_TRIP_TOLERANCE = 1e-4
MAX_CHECKED_PARAMETER_COUNT = 200_000_000  # the driver holds the weights twice
PRESET_ARCHITECTURES = (  # known to pass, so the presets' flows skip the check
    "convnext_tiny",
    "mobilenetv3_large_100",
    "resnet10t",
    "resnet50",
    "vit_base_patch14_dinov2",
)


@cache
def validate_network(config: RunConfig) -> None:
    """Raise `PlantlabError` if the network of `config` cannot be created, or fails the check."""
    name = config.network
    training = config.training
    if is_custom_network(name):  # its code may read values, which the meta device does not have
        check_network(name, config.model, training.image_size, training.get_image_size(0))
        return
    with torch.device("meta"):
        network = _create_network(name, config.model, training.image_size)
    timm_name = getattr(config.model, "backbone", name)
    parameter_count = sum(parameter.numel() for parameter in network.parameters())
    is_tested = name == "pltransformer" or timm_name.partition(".")[0] in PRESET_ARCHITECTURES
    if is_tested or parameter_count > MAX_CHECKED_PARAMETER_COUNT:
        return
    if name != "ea-hfa" or isinstance(network, TimmClassifier):
        model_config = get_config_class(timm_name)()
        check_network(timm_name, model_config, training.image_size, training.get_image_size(0))
    elif not is_vision_transformer(timm_name):  # which would stay frozen
        # Only the backbone is untested, so all of a search's settings share this small head.
        model_config = EAHFAConfig(backbone=timm_name, width=16, k=(8, 8, 8, 8))
        if config.model.has_transformer and config.model.backbone_size:
            training = replace(training, image_size=config.model.backbone_size)
        check_network(name, model_config, training.image_size, training.get_image_size(0))


@cache
def check_network(name: str, model_config: Any, image_size: int, start_size: int) -> None:
    """Run a training step and a save and load of network `name`, on the CPU, with random weights.

    `start_size` is the smallest image side that progressive resizing requests, in pixels.
    """
    remedy = _get_remedy(name, model_config, image_size)

    def create_network() -> Network:
        return move_to_device(_create_network(name, model_config, image_size), "cpu")

    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        network = create_network()
        with explain_errors(f"The network '{name}' cannot train at {image_size} px", remedy):
            _run_training_step(name, network, image_size)
        min_size = max(start_size, network.min_image_size)
        if min_size < image_size:
            with explain_errors(
                f"The network '{name}' cannot train at {min_size} px",
                "Set train.start_size and sweep.trial_start_size to 1.",
            ):
                _run_training_step(name, network, min_size)
        with explain_errors(f"The network '{name}' cannot be saved, loaded and run", remedy):
            _check_round_trip(name, network, create_network, _create_images(image_size))


def _create_network(name: str, model_config: Any, image_size: int) -> Network:
    options = vars(model_config) | {"pretrained": False}
    summary = f"The network '{name}' cannot be created at {image_size} px"
    with explain_errors(summary, _get_remedy(name, model_config, image_size)):
        return create_model(name, CLASS_COUNT, image_size=image_size, **options)


def _get_remedy(name: str, model_config: Any, image_size: int) -> str:
    """Return what to do about a failure inside a timm model, or nothing for any other code."""
    timm_name = (model_config.backbone if name == "ea-hfa" else name).partition(".")[0]
    pretrained_config = timm.get_pretrained_cfg(timm_name)
    if pretrained_config is None or is_custom_network(name):
        return ""
    default_size = pretrained_config.input_size[-1]
    if default_size == image_size:
        return f"Choose a network other than {timm_name}."
    return f"Set train.image_size to {default_size}, the size that {timm_name} is made for."


def _create_images(size: int) -> Tensor:
    return torch.randn(BATCH_SIZE, size, size, 3).permute(0, 3, 1, 2)


def _run_training_step(name: str, network: Network, image_size: int) -> None:
    logits = network.train()(_create_images(image_size))
    expected_shape = (BATCH_SIZE, CLASS_COUNT)
    actual = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
    if actual != expected_shape:
        raise PlantlabError(
            f"The network '{name}' must return a tensor of logits (images, num_classes), which "
            f"is {expected_shape} here, but returns {actual}."
        )
    if logits.min() >= 0 and torch.allclose(logits.sum(dim=1), logits.new_ones(())):
        raise PlantlabError(
            f"The network '{name}' returns probabilities, and must return logits; "
            "remove its last softmax."
        )
    if not logits.requires_grad:
        raise PlantlabError(
            f"The logits of the network '{name}' depend on no trainable parameter; remove any "
            "`detach` or `no_grad` from its classifier."
        )
    loss = F.cross_entropy(logits, torch.arange(BATCH_SIZE))
    loss.backward()
    if not loss.isfinite():
        raise PlantlabError(
            f"The loss of the untrained network '{name}' is {loss.item()} at {image_size} px; "
            "check its initialization and its divisions."
        )
    network.zero_grad()


def _check_round_trip(
    name: str, network: Network, create_network: Callable[[], Network], images: Tensor
) -> None:
    loaded_network = create_network()
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, "weights.safetensors")
        save_tensors(network.state_dict(), path)
        load_weights(loaded_network, path)
    with torch.no_grad():
        expected_logits = network.eval()(images)
        actual_logits = loaded_network.eval().compute_outputs(images).logits
    difference = (actual_logits - expected_logits).abs().max()
    if not difference <= ROUND_TRIP_TOLERANCE * expected_logits.abs().max():
        raise PlantlabError(
            f"The logits of the network '{name}' change by {difference:.2g} once it is saved and "
            "loaded; keep every tensor as a parameter or a persistent buffer, and use no "
            "randomness in evaluation mode."
        )
