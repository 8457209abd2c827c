"""Load batches of pixels and frozen features, from a copy on the GPU if it has room for one."""

from collections.abc import Callable, Hashable

import numpy as np
import torch
from torch import Tensor

from plantmodels.common.hardware import get_dataset_memory_limit
from plantmodels.data.image_dataset import ImageDataset
from plantmodels.inference.trained_model import TrainedModel

PRELOAD_CHUNK_SIZE = 128  # images per transfer
MAX_FEATURE_MEMORY_SCALE = 2.5  # relative to the limit for pixels


class BatchLoader:
    """Loads rows of `images` onto the device of `model`.

    Preloaded tensors belong to `images`, so all the runs that have that object share them.
    """

    def __init__(self, images: ImageDataset, model: TrainedModel) -> None:
        self._images = images
        self._model = model
        self._device = model.device
        self._pixels: Tensor | None = None
        self._features: Tensor | None = None

    def load_targets(self, indices: np.ndarray) -> Tensor:
        """Return the class indices (B,) or probabilities (B, classes) at `indices`."""
        return self._move_to_device(self._images.targets[indices])

    def load_pixels(self, indices: np.ndarray) -> Tensor:
        """Return the uint8 images (B, H, W, 3) at `indices`."""
        if self._pixels is None:
            return self._move_to_device(self._stack_pixels(indices))
        return self._pixels[self._move_to_device(indices)]

    def load_features(self, indices: np.ndarray) -> Tensor:
        """Return the frozen transformer's features (B, T, C) at `indices`."""
        if self._features is not None:
            return self._features[self._move_to_device(indices)]
        if self._model.feature_cache is None:
            return self._model.load_frozen_features(self.load_pixels(indices))
        # The cache hashes the pixels on the host, and a copy from the GPU would synchronize.
        return self._model.load_frozen_features(torch.from_numpy(self._stack_pixels(indices)))

    def preload_pixels(self) -> None:
        """Copy all the pixels to the device, if they fit."""
        self._pixels = self._preload_rows("pixels", self._device, self.load_pixels, 1)

    def preload_features(self) -> None:
        """Copy all the features to the device, if the model caches any and they fit."""
        if self._model.feature_cache and get_dataset_memory_limit(self._device):
            key = (self._device, self._model.feature_cache.entry_directory)
            self._features = self._preload_rows(
                "features", key, self.load_features, MAX_FEATURE_MEMORY_SCALE
            )

    def _preload_rows(
        self,
        name: str,
        key: Hashable,
        load_rows: Callable[[np.ndarray], Tensor],
        memory_scale: float,
    ) -> Tensor | None:
        device_tensors = self._images.device_tensors
        if name in device_tensors and device_tensors[name][0] == key:
            return device_tensors[name][1]
        device_tensors.pop(name, None)
        indices = np.arange(len(self._images))
        first_row = load_rows(indices[:1])[0]
        if len(indices) * first_row.nbytes > memory_scale * get_dataset_memory_limit(self._device):
            return None
        rows = first_row.new_empty(len(indices), *first_row.shape)
        for start in range(0, len(indices), PRELOAD_CHUNK_SIZE):
            chunk = slice(start, start + PRELOAD_CHUNK_SIZE)
            rows[chunk] = load_rows(indices[chunk])
        if rows.is_cuda:  # a run on another stream may read them next
            torch.cuda.current_stream().synchronize()
        device_tensors[name] = (key, rows)
        return rows

    def _stack_pixels(self, indices: np.ndarray) -> np.ndarray:
        return np.stack([self._images.pixels[index] for index in indices])

    def _move_to_device(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        if self._device.type == "cuda":
            return tensor.pin_memory().to(self._device, non_blocking=True)
        return tensor
