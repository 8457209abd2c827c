"""Fine-tune a trained model: adapt it to other classes, and limit forgetting."""

import torch
from torch import Tensor

from plantmodels.inference.trained_model import TrainedModel, create_untrained_network
from plantmodels.networks.base import Network
from plantmodels.networks.registry import is_custom_network


def resize_classifier_head(model: TrainedModel, classes: list[str]) -> Network:
    """Return a copy of `model.network`, on the CPU, that predicts `classes`.

    A class that `model` knows keeps its rows in every classifier, matched by name. A new class's
    rows are randomly initialized, as is a tensor that depends on the classes in any other way.
    """

    def create_network(class_count: int) -> Network:
        return create_untrained_network(
            model.network_name, model.network_settings, class_count, model.preprocessing.crop_size
        )

    network = create_network(len(classes))
    network.pretrained = model.network_settings.get("pretrained", False)
    # A factory may read a tensor's values, which the meta device does not have.
    with torch.device("cpu" if is_custom_network(model.network_name) else "meta"):
        extra_class_state = create_network(len(classes) + 1).state_dict()
    target_rows = [index for index, name in enumerate(classes) if name in model.classes]
    source_rows = [model.classes.index(classes[index]) for index in target_rows]
    trained_state = model.network.state_dict()
    for name, tensor in network.state_dict().items():
        extra_class_shape = extra_class_state.get(name, tensor).shape
        if name not in trained_state:  # a module of a new class
            continue
        if tensor.shape == extra_class_shape or classes == model.classes:
            tensor.copy_(trained_state[name])
            continue
        # A dimension has one row per class if an extra class lengthens it by one.
        for dim, size in enumerate(tensor.shape):
            expected_shape = (*tensor.shape[:dim], size + 1, *tensor.shape[dim + 1 :])
            if size == len(classes) and extra_class_shape == expected_shape:
                trained_rows = trained_state[name].cpu().movedim(dim, 0)[source_rows]
                tensor.movedim(dim, 0)[target_rows] = trained_rows
    return network


def interpolate_weights(network: Network, initial_model: TrainedModel, fraction: float) -> None:
    """Move `network`'s weights `fraction` of the way to `initial_model`'s, in place.

    This recovers accuracy on the images that fine-tuning has forgotten.
    """
    initial_state = initial_model.network.state_dict()
    tensors: dict[int, tuple[str, Tensor]] = {  # a tied tensor has several names, and moves once
        tensor.data_ptr(): (name, tensor) for name, tensor in network.get_trained_state().items()
    }
    for name, tensor in tensors.values():
        if tensor.is_floating_point():
            tensor.lerp_(initial_state[name].to(tensor.device), fraction)
