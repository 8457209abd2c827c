"""The hyperparameters of a training run. Importing this module does not load torch.

The field names are the keys of `params.yaml`, and are stored in checkpoints and in MLflow. Declare
a new field with `add_field`, so that stored runs keep their identity.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from plantmodels.common.errors import PlantlabError
from plantmodels.common.identity import add_field, get_identity_values
from plantmodels.common.validation import validate_minimum, validate_positive, validate_range

MIN_EPOCHS = 3  # a shortened run keeps enough points for a learning curve and for early stopping
MIN_START_SIZE = 0.25
FULL_SIZE_PROGRESS = 0.8  # progressive resizing reaches `image_size` at this fraction of the run
IMAGE_SIZE_STEP = 32  # in pixels: the total stride of the networks
MAX_ZOOM_DECODE_SCALE = 3  # bounds the pixel cache; a larger `zoom` enlarges pixels
INITIAL_LR_SCALE = 0.1  # at the start of the warm-up

Framing = Literal["center", "whole"]
ClassWeighting = Literal["none", "sqrt", "balanced"]  # by inverse frequency, or its square root


@dataclass(frozen=True)
class DecodeSpec:
    """How an image file becomes a square of pixels."""

    size: int  # the side of the square, in pixels
    framing: Framing = "center"  # "center" crops the central square; "whole" resizes the frame

    def to_dict(self) -> dict[str, Any]:
        """Return this spec's keys in the `preprocessing` object of a saved or exported model."""
        return {"side": self.size, "framing": self.framing}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "DecodeSpec":
        """Parse a `preprocessing` object. One of an earlier format has no `framing`."""
        return cls(values["side"], values.get("framing", "center"))


@dataclass(frozen=True)
class TrainingConfig:
    """The optimization, resolution and augmentation settings, which apply to any network."""

    epochs: int = 12
    passes: float = 1.0  # passes over the training images per epoch
    min_steps: int = 0  # on a small dataset, `passes` rises until a full run has this many steps
    batch_size: int = 32
    micro_batch: int | None = None  # images per forward pass; gradients accumulate to `batch_size`
    optimizer: Literal["adamw", "adam", "muon"] = "adamw"
    lr: float = 1e-3
    backbone_lr_scale: float = 0.3  # multiplies `lr` for pretrained parameters
    frozen: float = 0.0  # fraction of the pretrained parameters, from the input on, left untrained
    final_lr_scale: float = 0.01  # where the cosine decay ends; 1 keeps the rate constant
    warmup: float = 0.08  # fraction of the run
    weight_decay: float = 0.02
    label_smoothing: float = 0.05
    precision: Literal["auto", "bf16", "float32"] = "auto"
    image_size: int = 224
    start_size: float = 1.0  # progressive resizing starts at this fraction of `image_size`
    crop: float = 1.0  # fraction of the image's short side that the network sees
    zoom: float = 1.3  # maximum random magnification
    flips: Literal["none", "horizontal", "all"] = "all"
    rotation: float = 0.0  # maximum random angle, in degrees
    jitter: float = 0.15  # of brightness, contrast and saturation
    normalize: Literal["network", "dataset"] = "network"
    seed: int = 42
    framing: Framing = add_field("center")
    class_weights: ClassWeighting = add_field("none")
    focal_gamma: float = add_field(0.0)  # the focal loss's exponent; 0 is plain cross-entropy
    mixup: float = add_field(0.0)  # the parameter of mixup's Beta distribution; 0 turns it off
    compile: bool = add_field(False)  # on a GPU, run the network's blocks through torch.compile
    # On a GPU, preload frozen features, capture the augmentation, and batch Muon's matrices.
    gpu_fast_paths: bool = add_field(False)

    def __post_init__(self) -> None:
        validate_minimum("epochs", self.epochs, 1)
        validate_minimum("batch_size", self.batch_size, 2)
        validate_minimum("zoom", self.zoom, 1)
        for name in ("weight_decay", "backbone_lr_scale", "rotation", "seed"):
            validate_minimum(name, getattr(self, name), 0)
        for name in ("passes", "lr"):
            validate_positive(name, getattr(self, name))
        for name in ("frozen", "final_lr_scale", "warmup", "label_smoothing", "jitter"):
            validate_range(name, getattr(self, name), 0, 1)
        for name in ("focal_gamma", "mixup"):
            validate_range(name, getattr(self, name), 0, 10)
        if self.micro_batch is not None:
            validate_minimum("micro_batch", self.micro_batch, 2)
        validate_range("image_size", self.image_size, 32, 1024)
        validate_range("start_size", self.start_size, MIN_START_SIZE, 1)
        validate_range("crop", self.crop, 0.5, 1)

    @property
    def decode_spec(self) -> DecodeSpec:
        """How images are decoded before they are cropped to `image_size`."""
        return DecodeSpec(round(self.image_size / self.crop), self.framing)

    @property
    def augmentation_decode_spec(self) -> DecodeSpec:
        """How training images are decoded for `augment_batch`.

        With `whole` framing they are large enough that `zoom` enlarges no pixel. The size is
        rounded up, so that the trials of a search over `zoom` share few cache files.
        """
        spec = self.decode_spec
        if self.framing != "whole" or self.zoom == 1:
            return spec
        size = IMAGE_SIZE_STEP * math.ceil(
            spec.size * min(self.zoom, MAX_ZOOM_DECODE_SCALE) / IMAGE_SIZE_STEP
        )
        return replace(spec, size=size)

    def validate_world_size(self, world_size: int) -> None:
        """Check that a batch gives each of `world_size` ranks the 2 images of a batch norm."""
        if self.batch_size < 2 * world_size:
            raise PlantlabError(
                f"batch_size={self.batch_size} gives {world_size} GPUs fewer than 2 images each; "
                f"raise batch_size to {2 * world_size} or lower sweep.gpus_per_trial."
            )

    def count_steps_per_epoch(self, image_count: int) -> int:
        """Return the number of optimizer steps in one epoch over `image_count` images."""
        return math.ceil(image_count * self.passes / self.batch_size)

    def get_lr_scale(self, progress: float) -> float:
        """Return the multiplier of `lr` at `progress` (0 to 1): linear warm-up, cosine decay."""
        if progress < self.warmup:
            return INITIAL_LR_SCALE + (1 - INITIAL_LR_SCALE) * progress / self.warmup
        decay_progress = (progress - self.warmup) / max(1 - self.warmup, 1e-9)
        final_scale = self.final_lr_scale
        return final_scale + (1 - final_scale) * (1 + math.cos(math.pi * decay_progress)) / 2

    def get_image_size(self, progress: float) -> int:
        """Return the side of the training images at `progress` (0 to 1)."""
        remaining_fraction = max(0, 1 - progress / FULL_SIZE_PROGRESS)
        remaining_pixels = self.image_size * (1 - self.start_size) * remaining_fraction
        return self.image_size - IMAGE_SIZE_STEP * math.ceil(remaining_pixels / IMAGE_SIZE_STEP)

    def enforce_min_steps(self, image_count: int) -> "TrainingConfig":
        """Return a config with enough whole `passes` for `min_steps` on `image_count` images."""
        if self.epochs * self.count_steps_per_epoch(image_count) >= self.min_steps:
            return self
        passes = math.ceil(self.min_steps * self.batch_size / (self.epochs * image_count))
        return replace(self, passes=float(passes))

    def spread_passes(self, previous_fraction: float) -> "TrainingConfig":
        """Return a config for more images, of which `enforce_min_steps` saw `previous_fraction`.

        It has as many steps as this one had, but at least one pass in each epoch.
        """
        if not self.min_steps or self.passes <= 1:
            return self
        return replace(self, passes=max(1.0, self.passes * previous_fraction))

    def scale_duration(self, fraction: float, min_epochs: int = MIN_EPOCHS) -> "TrainingConfig":
        """Return a config that runs the same schedule over `fraction` of the images seen.

        Below `min_epochs`, it reduces `passes` instead of `epochs`. It never lengthens a run.
        """
        if fraction >= 1:
            return self
        epochs = max(math.ceil(self.epochs * fraction), min(self.epochs, min_epochs))
        exact_passes = self.epochs * self.passes * fraction / epochs
        return replace(self, epochs=epochs, passes=float(f"{exact_passes:.3g}"))


@dataclass(frozen=True)
class RunConfig:
    """Everything that determines a run, apart from its data."""

    network: str
    model: Any  # an instance of `get_config_class(network)`
    training: TrainingConfig

    def to_flat_dict(self) -> dict[str, Any]:
        """Return every setting by its `params.yaml` key."""
        return {"network": self.network, **vars(self.model), **vars(self.training)}

    def to_identity_dict(self) -> dict[str, Any]:
        """Return the settings that identify the run. A checkpoint stores them in this order."""
        model_values = get_identity_values(self.model)
        return {"network": self.network, **model_values, **get_identity_values(self.training)}

    def apply_overrides(self, **overrides: Any) -> "RunConfig":
        """Return a copy with `overrides` applied to the model's or the training's settings."""
        training_keys = vars(self.training).keys()
        training_values = {key: value for key, value in overrides.items() if key in training_keys}
        model_values = {key: value for key, value in overrides.items() if key not in training_keys}
        return replace(
            self,
            model=replace(self.model, **model_values),
            training=replace(self.training, **training_values),
        )
