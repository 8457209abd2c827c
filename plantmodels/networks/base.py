"""The interface that training, inference and evaluation expect of every network."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plantmodels.networks.criterion import CROSS_ENTROPY, Criterion


class NetworkOutputs(NamedTuple):
    """A network's logits, with the intermediate results that it has."""

    logits: Tensor  # (B, classes)
    embedding: Tensor  # (B, F), for out-of-distribution detection
    member_logits: Tensor | None = None  # (B, members, classes), of an ensemble
    frozen_embedding: Tensor | None = None  # (B, F), of a frozen transformer
    patch_features: Sequence[Tensor] = ()  # (B, C, H, W), shallow to deep
    score_maps: Sequence[Tensor] = ()  # (B, classes, H, W), of EA-HFA's pixel classifiers


class Network(nn.Module):
    """A classifier from normalized images (B, 3, H, W) to logits (B, classes)."""

    # The input statistics that the initial weights expect. The defaults are ImageNet's.
    input_mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    input_std: tuple[float, ...] = (0.229, 0.224, 0.225)
    pretrained = False
    min_image_size = 64  # the lower limit of progressive resizing
    member_names: tuple[str, ...] = ("network",)  # an ensemble has several

    def compute_outputs(self, images: Tensor) -> NetworkOutputs:
        """Return the logits of `images`, with the network's intermediate results."""
        logits = self(images)
        return NetworkOutputs(logits, embedding=logits)

    def compute_patch_features(self, images: Tensor) -> Sequence[Tensor]:
        """Return only the `patch_features` of `compute_outputs`."""
        return self.compute_outputs(images).patch_features

    def get_saliency_layers(self) -> list[nn.Module]:
        """Return the candidate layers for Grad-CAM, which uses the last that affects the logits."""
        return [layer for layer in self.modules() if isinstance(layer, nn.Conv2d)]

    def to_feature_map(self, output: Tensor) -> Tensor:
        """Convert the `output` of a saliency layer to (B, C, H, W)."""
        return output

    def compute_losses(
        self,
        images: Tensor,
        labels: Tensor,
        progress: Tensor | float,
        criterion: Criterion = CROSS_ENTROPY,
    ) -> dict[str, Tensor]:
        """Return the training objective under `loss`, and any other terms to log.

        `labels` are class indices or probabilities. `progress` runs from 0 to 1. The trainer passes
        a tensor, since a CUDA graph would capture a float as a constant.
        """
        return {"loss": criterion(self(images), labels)}

    def compute_output_losses(
        self,
        outputs: NetworkOutputs,
        targets: Tensor,
        progress: Tensor | float,
        criterion: Criterion,
    ) -> dict[str, Tensor]:
        """Return what `compute_losses` does, from `outputs`."""
        return {"loss": criterion(outputs.logits, targets)}

    def get_pretrained_parameters(self) -> Iterable[nn.Parameter]:
        """Return the parameters to which `backbone_lr_scale` and `frozen` apply."""
        return ()

    def get_lr_scales(self) -> dict[nn.Parameter, float]:
        """Return a fixed multiple of `lr` for each parameter that needs one."""
        return {}

    def get_trained_state(self) -> dict[str, Tensor]:
        """Return the entries of `state_dict` that an epoch of training can change."""
        return self.state_dict()


def pool_feature_statistics(feature_maps: Iterable[Tensor]) -> Tensor:
    """Concatenate the mean and standard deviation of every channel of `feature_maps`.

    Each map's statistics are L2-normalized, so that all depths have equal weight.
    """
    return torch.cat([_compute_statistics(features.float()) for features in feature_maps], dim=1)


def _compute_statistics(features: Tensor) -> Tensor:
    mean = features.mean(dim=(2, 3), keepdim=True)
    std = (features - mean).square().mean(dim=(2, 3)).sqrt()
    return F.normalize(torch.cat([mean.flatten(1), std], dim=1))
