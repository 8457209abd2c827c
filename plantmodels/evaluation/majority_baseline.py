"""Test whether a model is more accurate than always predicting the majority class."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from scipy.special import betainc

from plantmodels.data.manifest import ImageRecord
from plantmodels.inference.predictions import LABEL_SEPARATOR, Diagnosis


@dataclass(frozen=True)
class BaselineComparison:
    """Accuracies in which each group has the same weight, since its errors are correlated."""

    accuracy: float
    baseline_accuracy: float
    majority_class: str
    group_count: int

    def compute_p_value(self, accuracy: float | None = None) -> float:
        """Return the probability that the baseline's true accuracy gives `accuracy` or more.

        This is the exact one-sided binomial test with one trial per group, continued to
        fractional counts. `accuracy` defaults to the model's.
        """
        correct_count = self.group_count * (self.accuracy if accuracy is None else accuracy)
        if not correct_count:
            return 1.0
        error_count = self.group_count - correct_count
        return float(betainc(correct_count, error_count + 1, self.baseline_accuracy))


def compare_with_majority_class(
    records: Sequence[ImageRecord], diagnoses: Sequence[str | Diagnosis]
) -> BaselineComparison:
    """Score `diagnoses`, and the best constant prediction, on `records`."""
    group_sizes = Counter(record.group for record in records)
    # The labels of a multi-label image are one class here, since a prediction needs all of them.
    class_names = [LABEL_SEPARATOR.join(sorted(record.labels)) for record in records]
    class_weights: dict[str, float] = dict.fromkeys(sorted(class_names), 0.0)
    correct_weight = 0.0
    for record, class_name, diagnosis in zip(records, class_names, diagnoses, strict=True):
        weight = 1 / group_sizes[record.group]
        class_weights[class_name] += weight
        correct_weight += weight * Diagnosis.parse(diagnosis).has_labels(record.labels)
    majority_class = max(class_weights, key=class_weights.__getitem__)
    # Dividing by the summed weights prevents a rounded accuracy above 1.
    total_weight = max(sum(class_weights.values()), correct_weight)
    return BaselineComparison(
        accuracy=correct_weight / total_weight,
        baseline_accuracy=class_weights[majority_class] / total_weight,
        majority_class=majority_class,
        group_count=len(group_sizes),
    )
