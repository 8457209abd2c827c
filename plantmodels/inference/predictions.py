"""A model's class probabilities and out-of-distribution (OOD) scores for a batch of images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from plantmodels.inference.label_rule import LabelRule

STATUS_OK = "ok"
STATUS_UNSURE = "unsure"  # in distribution, with a confidence below CONFIDENCE_THRESHOLD
STATUS_UNFAMILIAR = "unfamiliar"  # out of distribution
STATUS_UNREADABLE = "unreadable"

CONFIDENCE_THRESHOLD = 0.6
OOD_THRESHOLD = 1  # `Calibration` scales each domain's scores so that this is its threshold
LABEL_SEPARATOR = "; "  # between the labels in one cell of a table

_ARRAY_FIELDS = ("probabilities", "ood_scores", "severity_probabilities", "embeddings")


class Diagnosis(NamedTuple):
    """What a model says of one image, as far as it is scored."""

    labels: tuple[str, ...]  # the most probable first
    severity: str = ""

    @classmethod
    def parse(cls, value: "str | Diagnosis") -> "Diagnosis":
        """Return `value`, of which a string is the only label."""
        return cls((value,)) if isinstance(value, str) else value

    def has_labels(self, labels: Sequence[str]) -> bool:
        """Return whether it has exactly `labels`, in any order."""
        return set(self.labels) == set(labels)


@dataclass(frozen=True)
class Predictions:
    """The outputs of one model for N images."""

    classes: list[str]
    probabilities: np.ndarray  # (N, classes)
    ood_scores: np.ndarray  # (N,); above OOD_THRESHOLD, an image is out of distribution
    label_rule: LabelRule | None = None  # of a multi-label model
    severity_grades: tuple[str, ...] = ()  # ascending; empty without a severity output
    severity_probabilities: np.ndarray | None = None  # (N, grades)
    embeddings: np.ndarray | None = None  # (N, F), if they were requested

    @classmethod
    def concatenate(cls, batches: Sequence["Predictions"]) -> "Predictions":
        """Join `batches`, which must be of one model, along the image axis."""
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(batch, name) for batch in batches])
            for name in batches[0]._get_arrays()
        }
        return replace(batches[0], **arrays)

    @property
    def labels(self) -> list[str]:
        """The most probable class of each image."""
        return [self.classes[index] for index in self.probabilities.argmax(axis=1)]

    @property
    def severities(self) -> list[str]:
        """The median grade of each image, or empty strings without a severity output."""
        if self.severity_probabilities is None:
            return [""] * len(self.probabilities)
        indices = (self.severity_probabilities.cumsum(axis=1) >= 0.5).argmax(axis=1)
        return [self.severity_grades[index] for index in indices]

    @cached_property
    def diagnoses(self) -> list[Diagnosis]:
        """The labels and the severity of each image."""
        if self.label_rule is None:
            label_sets = [(label,) for label in self.labels]
        else:
            masks = self.label_rule.select_labels(self.probabilities)
            rankings = np.argsort(-self.probabilities, axis=1, kind="stable")
            # After a merge of classes, several columns have one name.
            label_sets = [
                tuple(dict.fromkeys(self.classes[index] for index in ranking[mask[ranking]]))
                for ranking, mask in zip(rankings, masks, strict=True)
            ]
        return list(map(Diagnosis, label_sets, self.severities))

    @property
    def confidences(self) -> np.ndarray:
        """The probability of each image's label, or of exactly its set of labels."""
        if self.label_rule is None:
            return self.probabilities.max(axis=1)
        return self.label_rule.compute_confidences(self.probabilities)

    @property
    def statuses(self) -> np.ndarray:
        """The status of each image. `unfamiliar` takes precedence over `unsure`."""
        conditions = [self.ood_scores > OOD_THRESHOLD, self.confidences < CONFIDENCE_THRESHOLD]
        return np.select(conditions, [STATUS_UNFAMILIAR, STATUS_UNSURE], STATUS_OK)

    def select_rows(self, selector: np.ndarray) -> "Predictions":
        """Return the predictions at `selector`, which is a boolean mask or an index array."""
        arrays = {name: array[selector] for name, array in self._get_arrays().items()}
        return replace(self, **arrays)

    def rename_classes(self, renames: Mapping[str, str]) -> "Predictions":
        """Return a copy in which each class that is a key of `renames` has its new name."""
        return replace(self, classes=[renames.get(name, name) for name in self.classes])

    def _get_arrays(self) -> dict[str, Any]:
        arrays = {name: getattr(self, name) for name in _ARRAY_FIELDS}
        return {name: array for name, array in arrays.items() if array is not None}
