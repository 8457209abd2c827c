"""Score predicted severity grades by quadratic weighted kappa."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from plantmodels.data.manifest import ImageRecord
from plantmodels.evaluation.metrics import compute_confusion_matrix
from plantmodels.evaluation.severity import SEVERITY_COLUMN, UNGRADED, find_grade_indices
from plantmodels.inference.predictions import Diagnosis


@dataclass(frozen=True)
class SeverityComparison:
    """The true and the predicted grade indices of the images at `image_indices`."""

    image_indices: np.ndarray
    targets: np.ndarray
    predictions: np.ndarray
    grade_count: int

    @property
    def confusion_matrix(self) -> np.ndarray:
        """The image counts, with a row for each true grade."""
        return compute_confusion_matrix(self.targets, self.predictions, self.grade_count)

    @property
    def kappa(self) -> float:
        """The quadratic weighted kappa."""
        return float(compute_weighted_kappa(self.confusion_matrix))

    def compute_kappas(self, weights: np.ndarray, cluster_indices: np.ndarray) -> np.ndarray:
        """Return the kappa of each row of `weights` (resamples, clusters).

        `cluster_indices` has an entry for every image, with a grade or without.
        """
        cells = self.targets * self.grade_count + self.predictions
        cluster_counts = csr_array(
            (np.ones(len(cells), np.float32), (cluster_indices[self.image_indices], cells)),
            shape=(weights.shape[1], self.grade_count**2),
        )
        counts = weights @ cluster_counts
        return compute_weighted_kappa(counts.reshape(-1, self.grade_count, self.grade_count))


def compare_severities(
    records: Sequence[ImageRecord], diagnoses: Sequence[Diagnosis], grades: Sequence[str]
) -> SeverityComparison | None:
    """Compare on the scale `grades`. Returns None if no image has a true and a predicted grade."""
    if not grades:
        return None
    targets = find_grade_indices((record.get_column(SEVERITY_COLUMN) for record in records), grades)
    predictions = find_grade_indices((diagnosis.severity for diagnosis in diagnoses), grades)
    indices = np.flatnonzero((targets != UNGRADED) & (predictions != UNGRADED))
    if not indices.size:
        return None
    return SeverityComparison(indices, targets[indices], predictions[indices], len(grades))


def compute_weighted_kappa(confusion_matrix: np.ndarray) -> np.ndarray:
    """Return Cohen's kappa with quadratic weights, over any leading dimensions.

    It is 0 if chance gives no disagreement either, as when every image has one grade.
    """
    indices = np.arange(confusion_matrix.shape[-1])
    weights = (indices[:, None] - indices) ** 2
    observed = (confusion_matrix * weights).sum(axis=(-2, -1))
    target_counts = confusion_matrix.sum(axis=-1)
    expected = ((target_counts @ weights) * confusion_matrix.sum(axis=-2)).sum(axis=-1)
    expected = expected / np.maximum(target_counts.sum(axis=-1), 1)
    return np.where(expected > 0, 1 - observed / np.maximum(expected, 1e-12), 0.0)
