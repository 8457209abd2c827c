"""Decoded images with their labels, and the batch sampler for training."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

STATISTICS_SAMPLE_SIZE = 2000
MIN_CHANNEL_STD = 1e-3


@dataclass(frozen=True)
class ImageDataset:
    """Decoded square images and their class indices."""

    pixels: Sequence[np.ndarray]  # each (H, W, 3) uint8, usually a view of a memory map
    labels: np.ndarray  # indices into the class list
    # (N, classes), in a multi-label dataset: each image's probability, divided among its labels
    label_probabilities: np.ndarray | None = None
    # What a `BatchLoader` has preloaded, by name: the key that it is valid for, and all its rows
    device_tensors: dict[str, tuple[Hashable, Tensor]] = field(
        default_factory=dict, init=False, compare=False
    )

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def targets(self) -> np.ndarray:
        """What a loss is given: `label_probabilities` if there are any, and else `labels`."""
        return self.labels if self.label_probabilities is None else self.label_probabilities

    def compute_channel_statistics(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Return each channel's mean and standard deviation, from 0 to 1, over a strided sample."""
        stride = max(1, len(self) // STATISTICS_SAMPLE_SIZE)
        values = np.stack([image[::4, ::4] for image in self.pixels[::stride]]).reshape(-1, 3) / 255
        mean = values.mean(axis=0)
        std = values.std(axis=0).clip(MIN_CHANNEL_STD)
        return tuple(mean.tolist()), tuple(std.tolist())


def encode_label_sets(label_sets: Sequence[Sequence[str]], classes: Sequence[str]) -> np.ndarray:
    """Return probabilities (N, classes) that are equal among each of the N `label_sets`."""
    class_indices = {name: index for index, name in enumerate(classes)}
    probabilities = np.zeros((len(label_sets), len(classes)), np.float32)
    for row, labels in zip(probabilities, label_sets, strict=True):
        row[[class_indices[label] for label in labels]] = 1 / len(labels)
    return probabilities


def generate_shuffled_batches(
    image_count: int, batch_size: int, seed: int, start_step: int
) -> Iterator[np.ndarray]:
    """Yield full batches of indices without end, beginning with batch number `start_step`.

    Each epoch is a permutation of all indices. A batch may span two epochs.
    """
    epoch, offset = divmod(start_step * batch_size, image_count)
    pending_indices = np.empty(0, dtype=np.int64)
    while True:
        while len(pending_indices) < batch_size:
            permutation = np.random.default_rng([seed, epoch]).permutation(image_count)
            pending_indices = np.concatenate([pending_indices, permutation[offset:]])
            epoch += 1
            offset = 0
        yield pending_indices[:batch_size]
        pending_indices = pending_indices[batch_size:]
