"""A model's metrics on one split, with cluster-bootstrap confidence intervals."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from scipy.stats import binomtest

from plantmodels.common.iterables import group_by, group_by_keys
from plantmodels.data.manifest import ImageRecord
from plantmodels.evaluation.metrics import (
    compute_averaged_metrics,
    compute_class_metrics,
    compute_confusion_matrix,
    compute_macro_f1,
    pair_label_sets,
)
from plantmodels.evaluation.severity_metrics import compare_severities
from plantmodels.inference.predictions import Diagnosis, Predictions

BOOTSTRAP_RESAMPLE_COUNT = 1000
MAX_BOOTSTRAP_CLUSTERS = 10_000
MAX_COLUMN_VALUES = 30  # a column with more, such as a date, is scored only on request
NO_CLASS = "(no class)"
NO_VALUE = "(no value)"


def compute_group_indices(records: Sequence[ImageRecord]) -> np.ndarray:
    """Return the index of each record's group, among the sorted groups of `records`."""
    return np.unique([record.group for record in records], return_inverse=True)[1]


def sample_bootstrap_weights(group_indices: np.ndarray) -> np.ndarray:
    """Return how often each group is drawn in each resample, with shape (resamples, groups).

    The seed is fixed, so the resamples of two models on one split are paired. The result is
    read-only.
    """
    return _sample_multinomial_counts(int(group_indices.max()) + 1)


# Sampling dominates the time of a comparison. One split needs two sizes: groups and images.
@lru_cache(maxsize=2)
def _sample_multinomial_counts(group_count: int) -> np.ndarray:
    probabilities = np.full(group_count, 1 / group_count)
    rng = np.random.default_rng(0)
    counts = rng.multinomial(group_count, probabilities, BOOTSTRAP_RESAMPLE_COUNT)
    weights = counts.astype(np.float32, order="F")  # callers select columns
    weights.setflags(write=False)
    return weights


def compute_proportion_interval(
    is_success: np.ndarray, group_indices: np.ndarray, distinct_count: int | None = None
) -> tuple[float, float]:
    """Return the 95% cluster-bootstrap interval of the mean of `is_success`.

    That is too narrow when there are few failures, so it is widened to contain the exact binomial
    interval for `distinct_count` independent images, which by default is all of them.
    """
    trial_count = distinct_count or len(is_success)
    exact_interval = binomtest(round(is_success.mean() * trial_count), trial_count).proportion_ci()
    counts = _bootstrap_category_counts(is_success.astype(int), 2, group_indices)
    low, high = np.quantile(counts[:, 1] / counts.sum(axis=1), [0.025, 0.975])
    return float(min(low, exact_interval.low)), float(max(high, exact_interval.high))


def format_severity_summary(summary: dict[str, Any]) -> str:
    """Return a sentence on `summary`, a result of `EvaluationResult.summarize_severity`."""
    low, high = summary["kappa_interval"]
    return (
        f"Severity: quadratic weighted kappa {summary['kappa']:.2f} (95% interval {low:.2f} to "
        f"{high:.2f}); the grade is exact on {summary['accuracy']:.1%} of "
        f"{summary['photos']} photos."
    )


def _bootstrap_category_counts(
    categories: np.ndarray, category_count: int, group_indices: np.ndarray
) -> np.ndarray:
    """Count the images of each category in each resample, with shape (resamples, categories).

    Above `MAX_BOOTSTRAP_CLUSTERS`, several groups form one cluster, which bounds the memory. Groups
    are independent, so their unions estimate the same variance.
    """
    cluster_indices = group_indices % MAX_BOOTSTRAP_CLUSTERS
    weights = sample_bootstrap_weights(cluster_indices)
    cluster_counts = csr_array(
        (np.ones(len(categories), np.float32), (cluster_indices, categories)),
        shape=(weights.shape[1], category_count),
    )
    return weights @ cluster_counts


class EvaluationResult:
    """The comparison of a model's `diagnoses` with the labels and the severity of `records`.

    Labels are matched by name, so the model's classes may differ from the dataset's. An image is
    correct if it has all of its labels and no other.

    Attributes:
        classes: The sorted union of the true and the predicted labels. `NO_CLASS` follows if some
            image has more or fewer labels than are predicted.
        targets: The true class in each cell of `pair_label_sets`, as an index into `classes`.
        predictions: The predicted class in each.
        is_correct: For each image.
        metrics: `accuracy`, `macro_f1` and, if any image has both grades, `severity_kappa`.
    """

    def __init__(
        self,
        records: Sequence[ImageRecord],
        diagnoses: Sequence[str | Diagnosis],
        severity_grades: Sequence[str] = (),
    ) -> None:
        self.records = records
        self.diagnoses = list(map(Diagnosis.parse, diagnoses))
        self.severity_grades = severity_grades
        self.image_count = len(records)
        self.group_indices = compute_group_indices(records)
        true_sets = [record.labels for record in records]
        predicted_sets = [diagnosis.labels for diagnosis in self.diagnoses]
        self.classes = sorted({*chain(*true_sets), *chain(*predicted_sets)})
        self._class_count = len(self.classes)
        class_indices = {name: index for index, name in enumerate(self.classes)}
        cells = pair_label_sets(
            [[class_indices[label] for label in labels] for labels in true_sets],
            [[class_indices[label] for label in labels] for labels in predicted_sets],
            self._class_count,
        )
        self._image_indices, self.targets, self.predictions = cells.T
        if (cells[:, 1:] == self._class_count).any():
            self.classes.append(NO_CLASS)
        self.is_correct = np.ones(len(records), bool)
        self.is_correct[self._image_indices[self.targets != self.predictions]] = False
        self.confusion_matrix = compute_confusion_matrix(
            self.targets, self.predictions, len(self.classes)
        )
        self.metrics = {
            "accuracy": float(self.is_correct.mean()),
            "macro_f1": float(compute_macro_f1(self.confusion_matrix, self._class_count)),
        }
        self.severity = compare_severities(records, self.diagnoses, severity_grades)
        if self.severity:
            self.metrics["severity_kappa"] = self.severity.kappa

    @classmethod
    def from_predictions(
        cls, records: Sequence[ImageRecord], predictions: Predictions
    ) -> "EvaluationResult":
        """Score `predictions`, which have a row for each of `records`."""
        return cls(records, predictions.diagnoses, predictions.severity_grades)

    @classmethod
    def concatenate(cls, results: Sequence["EvaluationResult"]) -> "EvaluationResult":
        """Pool the images of `results`, such as the folds of a cross-validation."""
        return cls(
            [record for result in results for record in result.records],
            [diagnosis for result in results for diagnosis in result.diagnoses],
            results[0].severity_grades,
        )

    @cached_property
    def by_domain(self) -> dict[str, "EvaluationResult"]:
        """The result for each domain."""
        return self.group_by_values(lambda record: [record.domain])

    @cached_property
    def by_column(self) -> dict[str, dict[str, "EvaluationResult"]]:
        """The result for each value of each of the user's columns that has few, by column name."""
        values_by_column = group_by(
            {pair for record in self.records for pair in record.columns}, lambda pair: pair[0]
        )
        return {
            name: self.group_by_column(name)
            for name in sorted(values_by_column)
            if len(values_by_column[name]) <= MAX_COLUMN_VALUES
        }

    def group_by_column(self, name: str) -> dict[str, "EvaluationResult"]:
        """Return the result for each value of the user's column `name`, with `NO_VALUE`."""
        return self.group_by_values(lambda record: [record.get_column(name) or NO_VALUE])

    def group_by_values(
        self, get_values: Callable[[ImageRecord], Iterable[str]]
    ) -> dict[str, "EvaluationResult"]:
        """Return, by sorted value, the result for the images whose `get_values` includes it."""
        groups = group_by_keys(
            range(self.image_count), lambda index: get_values(self.records[index])
        )
        return {value: self._select_images(indices) for value, indices in groups.items()}

    def select_multi_label_images(self) -> "EvaluationResult | None":
        """Return the result for the images that have several labels, if there are any."""
        indices = [index for index, record in enumerate(self.records) if record.additional_labels]
        return self._select_images(indices) if indices else None

    def compute_metrics_by_class(self) -> dict[str, dict[str, float]]:
        """Return the precision, recall, F1 and support of each class with non-zero support."""
        class_metrics = compute_class_metrics(self.confusion_matrix)
        return {
            name: {metric: values[index].item() for metric, values in class_metrics.items()}
            for index, name in enumerate(self.classes[: self._class_count])
            if class_metrics["support"][index] > 0
        }

    def compute_averaged_metrics(self) -> dict[str, float]:
        """Return the macro and the weighted precision, recall and F1."""
        return compute_averaged_metrics(self.confusion_matrix, self._class_count)

    @cached_property
    def bootstrap_accuracies(self) -> np.ndarray:
        """One value per resample. Groups are resampled, since their errors are correlated."""
        counts = _bootstrap_category_counts(self.is_correct.astype(int), 2, self.group_indices)
        return counts[:, 1] / counts.sum(axis=1)

    @cached_property
    def bootstrap_macro_f1_scores(self) -> np.ndarray:
        """One value for each of the resamples of `bootstrap_accuracies`."""
        size = len(self.classes)
        counts = _bootstrap_category_counts(
            self.targets * size + self.predictions, size**2, self.group_indices[self._image_indices]
        )
        return compute_macro_f1(counts.reshape(-1, size, size), self._class_count)

    def compute_accuracy_interval(self) -> tuple[float, float]:
        """Return the 95% confidence interval of the accuracy."""
        return compute_proportion_interval(self.is_correct, self.group_indices)

    def compute_recall(self, label: str) -> tuple[float, tuple[float, float]]:
        """Return the fraction of the images that are given `label`, and its 95% interval."""
        is_found = np.array([label in diagnosis.labels for diagnosis in self.diagnoses])
        return float(is_found.mean()), compute_proportion_interval(is_found, self.group_indices)

    def summarize_severity(self) -> dict[str, Any] | None:
        """Return the severity's scores by their JSON keys, or None if it cannot be scored."""
        if not self.severity:
            return None
        cluster_indices = self.group_indices % MAX_BOOTSTRAP_CLUSTERS
        weights = sample_bootstrap_weights(cluster_indices)
        kappas = self.severity.compute_kappas(weights, cluster_indices)
        return {
            "photos": len(self.severity.targets),
            "kappa": self.severity.kappa,
            "kappa_interval": np.quantile(kappas, [0.025, 0.975]).tolist(),
            "accuracy": float(np.mean(self.severity.targets == self.severity.predictions)),
            "grades": list(self.severity_grades),
            "confusion": self.severity.confusion_matrix.tolist(),
        }

    def _select_images(self, indices: list[int]) -> "EvaluationResult":
        if len(indices) == self.image_count:
            return self
        return EvaluationResult(
            [self.records[index] for index in indices],
            [self.diagnoses[index] for index in indices],
            self.severity_grades,
        )
