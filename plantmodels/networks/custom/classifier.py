"""Give a plain module, which only maps images to logits, the interface of a `Network`."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from plantmodels.common.errors import PlantlabError
from plantmodels.networks.base import Network, NetworkOutputs, pool_feature_statistics
from plantmodels.networks.custom.factory import Factory
from plantmodels.networks.strided_convolutions import replace_unsafe_strides
from plantmodels.networks.timm_classifier import EMBEDDING_STAGE_COUNT
from plantmodels.networks.tracebacks import explain_errors

DECLARED_ATTRIBUTES = ("input_mean", "input_std", "min_image_size")
RESAMPLING_TYPES = (nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d)


def create_custom_network(
    factory: Factory, config: Any, num_classes: int, image_size: int
) -> Network:
    """Call `factory`, and wrap its module unless that is a `Network`."""
    name = factory.name
    if timm.is_model(name) and ":" not in name:
        raise PlantlabError(f"The entry point '{name}' has a timm model's name; rename it.")
    network = factory.create_module(config, num_classes, image_size)
    if not isinstance(network, nn.Module):
        raise PlantlabError(
            f"The network '{name}' must return a torch.nn.Module, not {type(network).__name__}."
        )
    # Not `isinstance`: an MLflow model has a copy of `Network`, which the user's code does not use.
    if not hasattr(network, "compute_output_losses"):
        has_fixed_size = "image_size" in factory.parameters
        network = ModuleClassifier(network, num_classes, image_size, has_fixed_size)
    network.pretrained = config.pretrained
    if any(map(is_lazy, [*network.parameters(), *network.buffers()])):
        with explain_errors(f"The network '{name}' fails at {image_size} px"), torch.no_grad():
            network.eval()(torch.zeros(2, 3, image_size, image_size))
    _unshare_activations(network)
    replace_unsafe_strides(network)
    return network.train()


class ModuleClassifier(Network):
    """Wraps `model`, whose feature maps and embedding are recorded from its forward pass."""

    def __init__(
        self, model: nn.Module, num_classes: int, image_size: int, has_fixed_size: bool
    ) -> None:
        super().__init__()
        self.input_layer = _DifferentiableInput()
        self.model = model
        self.num_classes = num_classes
        self.image_size = image_size
        if has_fixed_size:
            self.min_image_size = image_size
        for attribute in DECLARED_ATTRIBUTES:
            value = getattr(model, attribute, None)
            if isinstance(value, int | tuple | list):
                setattr(self, attribute, tuple(value) if isinstance(value, list) else value)

    def forward(self, images: Tensor) -> Tensor:
        images = self.input_layer(images)
        with _ViewAsReshape():
            return self.model(images)

    def compute_outputs(self, images: Tensor) -> NetworkOutputs:
        """Return the logits, and an embedding of the deepest maps and the last layer's input."""
        recorder = _FeatureRecorder(self.model)
        logits = recorder.record_call(self, images)
        feature_maps = list(recorder.maps_by_size.values())[-EMBEDDING_STAGE_COUNT:]
        parts = [pool_feature_statistics(feature_maps)] if feature_maps else []
        if recorder.head_input is not None:
            parts.append(F.normalize(recorder.head_input.float()))
        embedding = torch.cat(parts, dim=1) if parts else logits
        return NetworkOutputs(logits, embedding, patch_features=feature_maps)

    def get_saliency_layers(self) -> list[nn.Module]:
        """Return the input, and then the layers that return a feature map, in execution order."""
        recorder = _FeatureRecorder(self.model)
        images = next(self.parameters()).new_zeros(1, 3, self.image_size, self.image_size)
        with torch.no_grad():
            recorder.record_call(self, images)
        return [self.input_layer, *recorder.map_layers]

    def get_pretrained_parameters(self) -> Iterable[nn.Parameter]:
        """Return all but those of the last layer that has an output for each class."""
        if not self.pretrained:
            return ()
        heads = [
            layer
            for layer in self.modules()
            if isinstance(layer, nn.Linear | nn.Conv2d) and len(layer.weight) == self.num_classes
        ]
        head_parameters = set(nn.ModuleList(heads[-1:]).parameters())
        return [parameter for parameter in self.parameters() if parameter not in head_parameters]


class _FeatureRecorder:
    """Collects the last feature map of each resolution, and the input of the last linear layer.

    A feature map is a square (B, C, H, W) output at a resolution that a convolution or a pooling
    layer has produced, which rules out attention matrices.
    """

    def __init__(self, model: nn.Module) -> None:
        self.maps_by_size: dict[int, Tensor] = {}
        self.map_layers: dict[nn.Module, None] = {}  # an ordered set
        self.head_input: Tensor | None = None
        self._model = model

    def record_call(self, network: nn.Module, images: Tensor) -> Tensor:
        """Return `network(images)`, and record the outputs of the model's layers."""
        self._batch_size = images.shape[0]
        with ExitStack() as hooks:
            for layer in self._model.modules():
                hooks.enter_context(layer.register_forward_hook(self._record_output))
            return network(images)

    def _record_output(self, layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        self.map_layers.pop(layer, None)  # Grad-CAM reads the last call of a reused layer
        if not isinstance(output, Tensor) or output.shape[:1] != (self._batch_size,):
            return
        if isinstance(layer, nn.Linear) and output.ndim == 2 and inputs:
            self.head_input = inputs[0]
        elif output.ndim == 4 and output.shape[2] == output.shape[3] > 1:
            size = int(output.shape[2])
            if size in self.maps_by_size or isinstance(layer, RESAMPLING_TYPES):
                self.maps_by_size[size] = output
                self.map_layers[layer] = None


class _DifferentiableInput(nn.Module):
    """Gives Grad-CAM a gradient in a model whose convolutions are frozen, or that has none."""

    def forward(self, images: Tensor) -> Tensor:
        needs_gradient = torch.is_grad_enabled() and not (self.training or images.requires_grad)
        if needs_gradient and not torch.compiler.is_compiling():
            return images.detach().requires_grad_()
        return images


class _ViewAsReshape(TorchFunctionMode):
    """Lets `x.view(len(x), -1)` copy, since it cannot be a view of a channels-last map."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.view and not kwargs and not isinstance(args[-1], torch.dtype):
            func = Tensor.reshape
        return func(*args, **(kwargs or {}))


def _unshare_activations(model: nn.Module) -> None:
    """Give each use of a ReLU its own instance. A fused kernel disables the one that it absorbs."""
    for parent in list(model.modules()):
        for name, child in list(parent._modules.items()):  # `named_children` skips repeats
            if type(child) is nn.ReLU:
                setattr(parent, name, nn.ReLU(child.inplace))
