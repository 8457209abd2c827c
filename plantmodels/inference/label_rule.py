"""The rule by which a model reports several labels for one image.

A multi-label image is trained with its probability divided among its labels. The network's softmax
thus gives each of two diseases about half, where it gives a class that is absent almost nothing.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

MIN_PROBABILITY = 1e-12


@dataclass(frozen=True)
class LabelRule:
    """Which classes can share an image, and the probability from which one is reported."""

    class_indices: tuple[int, ...]  # those that shared a training image with another class
    threshold: float
    # Of the log-odds that a second class is present, against the logarithm of its probability
    slope: float = 4.0

    def select_labels(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the mask (N, classes) of the reported classes, given `probabilities`."""
        is_top, is_candidate = self._find_candidates(probabilities)
        return is_top | (is_candidate & (probabilities > self.threshold))

    def compute_confidences(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the probability (N,) that exactly the reported classes are present.

        It is their summed probability, times that of the right decision on each second class. A
        class near the threshold thus halves it, whether or not it is reported.
        """
        _, is_candidate = self._find_candidates(probabilities)
        margins = abs(np.log(probabilities.clip(MIN_PROBABILITY) / self.threshold))
        certainties = 1 / (1 + np.exp(-self.slope * margins))
        reported_sums = probabilities.sum(axis=1, where=self.select_labels(probabilities))
        return reported_sums * certainties.prod(axis=1, where=is_candidate)

    def to_dict(self) -> dict[str, Any]:
        """Serialize with the keys of a saved or exported model's metadata."""
        return {
            "class_indices": list(self.class_indices),
            "above_probability": self.threshold,
            "slope": self.slope,
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any] | None) -> "LabelRule | None":
        """Parse the result of `to_dict`. A single-label model stores None."""
        if not values:
            return None
        return cls(tuple(values["class_indices"]), values["above_probability"], values["slope"])

    def _find_candidates(self, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the masks of the most probable class, and of those that may join it."""
        class_indices = np.arange(probabilities.shape[1])
        is_top = probabilities.argmax(axis=1)[:, None] == class_indices
        is_combinable = np.isin(class_indices, self.class_indices)
        has_combinable_top = (is_top & is_combinable).any(axis=1, keepdims=True)
        return is_top, has_combinable_top & is_combinable & ~is_top
