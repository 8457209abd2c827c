"""Saliency maps: EA-HFA's entropy maps with their selected points, and Grad-CAM."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from plantmodels.inference.trained_model import TrainedModel
from plantmodels.networks.base import Network
from plantmodels.networks.ea_hfa.entropy_attention import compute_entropy_map, select_points
from plantmodels.networks.ea_hfa.head import EAHFABase


@dataclass(frozen=True)
class SaliencyMap:
    """The importance of each feature map cell for one image."""

    title: str
    heatmap: np.ndarray  # (H, W), from 0 to 1
    point_indices: np.ndarray  # EA-HFA's selected points, as indices into the flattened heatmap


def has_point_selection(model: TrainedModel) -> bool:
    """Return whether `model` is an EA-HFA network whose point selection is enabled."""
    return isinstance(model.network, EAHFABase) and model.network.config.selection != "none"


def compute_saliency_maps(
    model: TrainedModel, pixels: np.ndarray, always_include_grad_cam: bool = False
) -> list[SaliencyMap]:
    """Return the maps of one image, decoded to `model.decode_spec`.

    A model with point selection gives one entropy map per level, after Grad-CAM if
    `always_include_grad_cam` is set. Any other model gives Grad-CAM.
    """
    network = model.network.eval()
    image = model.preprocessing(torch.tensor(pixels[None], device=model.device))
    if not has_point_selection(model):
        return [compute_grad_cam(network, image)]
    entropy_maps = _compute_entropy_maps(cast(EAHFABase, network), image)
    if always_include_grad_cam:
        return [compute_grad_cam(network, image), *entropy_maps]
    return entropy_maps


@torch.no_grad()
def _compute_entropy_maps(network: EAHFABase, image: Tensor) -> list[SaliencyMap]:
    saliency_maps = []
    score_maps = network.compute_outputs(image).score_maps
    for level_index, score_map in enumerate(score_maps):
        entropy = compute_entropy_map(score_map)
        point_count = network.k[level_index]
        point_indices = select_points(entropy, point_count, network.config.selection)[0]
        saliency_map = SaliencyMap(
            title=f"Level {level_index + 1}: low entropy is bright; {point_count} points",
            heatmap=_normalize_min_max(-entropy.view(score_map.shape[2:])),
            point_indices=point_indices.cpu().numpy(),
        )
        saliency_maps.append(saliency_map)
    return saliency_maps


def compute_grad_cam(network: Network, image: Tensor) -> SaliencyMap:
    """Compute Grad-CAM (Selvaraju et al., 2017) for the predicted class of a square `image`.

    Uses the last of the network's saliency layers that has a square map and a non-zero gradient.
    """
    activations: dict[nn.Module, Tensor] = {}

    def record_activation(layer: nn.Module, _inputs: object, output: object) -> Tensor | None:
        if not isinstance(output, Tensor) or not output.requires_grad:
            return None
        activations[layer] = output
        return output.clone()  # the next layer may modify its input in place

    layers = network.get_saliency_layers()
    with ExitStack() as hooks, torch.enable_grad():
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(record_activation))
        top_logit = network(image).max()

    candidates = [activations[layer] for layer in reversed(layers) if layer in activations]
    for activation in candidates:
        (gradient,) = torch.autograd.grad(
            top_logit, activation, retain_graph=True, materialize_grads=True
        )
        gradient_map = network.to_feature_map(gradient)
        channel_weights = gradient_map.mean(dim=(2, 3), keepdim=True)
        # In a transformer's last block, only the class token may have a gradient.
        if channel_weights.any() and gradient_map.shape[2] == gradient_map.shape[3]:
            break
    feature_map = network.to_feature_map(activation.detach())
    heatmap = (channel_weights * feature_map).sum(dim=1)[0].relu()
    return SaliencyMap(
        title="Grad-CAM: evidence for the label is bright",
        heatmap=_normalize_min_max(heatmap),
        point_indices=np.empty(0, int),
    )


def _normalize_min_max(values: Tensor) -> np.ndarray:
    shifted = values - values.min()
    return (shifted / shifted.max().clamp(min=1e-12)).cpu().numpy()
