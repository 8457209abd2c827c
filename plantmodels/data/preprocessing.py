"""The one preprocessing, from decoded square images to a network's input."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from plantmodels.config import DecodeSpec


@dataclass(frozen=True)
class Preprocessing:
    """A center crop, followed by per-channel normalization."""

    decode_spec: DecodeSpec
    crop_size: int  # the size of the network's input
    mean: tuple[float, ...]  # per channel, from 0 to 1
    std: tuple[float, ...]

    def to_dict(self) -> dict[str, Any]:
        """Return the `preprocessing` object of `model.json`."""
        return {
            **self.decode_spec.to_dict(),
            "size": self.crop_size,
            "mean": self.mean,
            "std": self.std,
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Preprocessing":
        """Parse the `preprocessing` object of `model.json`."""
        decode_spec = DecodeSpec.from_dict(values)
        return cls(decode_spec, values["size"], tuple(values["mean"]), tuple(values["std"]))

    def __call__(self, pixels: Tensor) -> Tensor:
        """Convert decoded uint8 images (B, H, W, 3) to (B, 3, crop_size, crop_size)."""
        start = (self.decode_spec.size - self.crop_size) // 2
        end = start + self.crop_size
        return self.normalize(pixels[:, start:end, start:end].float())

    def normalize(self, pixels: Tensor) -> Tensor:
        """Normalize floats (B, H, W, 3) from 0 to 255 in place, as channels-last (B, 3, H, W)."""
        mean, std = 255 * torch.tensor([self.mean, self.std]).to(pixels.device, non_blocking=True)
        return pixels.sub_(mean).div_(std).permute(0, 3, 1, 2)
