"""Classification metrics from confusion matrices.

The functions that return arrays accept leading batch dimensions, so a bootstrap is one call.
"""

import statistics
from collections.abc import Sequence
from itertools import zip_longest

import numpy as np


def compute_confusion_matrix(
    targets: np.ndarray, predictions: np.ndarray, class_count: int
) -> np.ndarray:
    """Count pairs of class indices. Rows are `targets`, and columns are `predictions`."""
    counts = np.bincount(targets * class_count + predictions, minlength=class_count**2)
    return counts.reshape(class_count, class_count)


def pair_label_sets(
    targets: Sequence[Sequence[int]], predictions: Sequence[Sequence[int]], class_count: int
) -> np.ndarray:
    """Return the cells of a confusion matrix, as rows of image index, target and prediction.

    An image has one row for each correct label, and its missed labels are paired with its wrong
    ones. A label that is left over is paired with `class_count`, which stands for no class. The
    precision and recall of each class are thus those of multi-label classification.
    """
    rows = []
    for index, (true_labels, predicted_labels) in enumerate(zip(targets, predictions, strict=True)):
        if len(true_labels) == len(predicted_labels) == 1:
            rows.append((index, true_labels[0], predicted_labels[0]))
            continue
        rows += [(index, label, label) for label in true_labels if label in predicted_labels]
        missed_labels = [label for label in true_labels if label not in predicted_labels]
        wrong_labels = [label for label in predicted_labels if label not in true_labels]
        pairs = zip_longest(missed_labels, wrong_labels, fillvalue=class_count)
        rows += [(index, *pair) for pair in pairs]
    return np.array(rows, dtype=np.int64).reshape(-1, 3)


def compute_label_set_metrics(is_target: np.ndarray, is_predicted: np.ndarray) -> dict[str, float]:
    """Return the exact-match `accuracy` and `macro_f1`, from two masks (N, classes)."""
    class_count = is_target.shape[1]
    target_sets = [np.flatnonzero(row).tolist() for row in is_target]
    predicted_sets = [np.flatnonzero(row).tolist() for row in is_predicted]
    _, targets, predictions = pair_label_sets(target_sets, predicted_sets, class_count).T
    confusion_matrix = compute_confusion_matrix(targets, predictions, class_count + 1)
    return {
        "accuracy": float((is_target == is_predicted).all(axis=1).mean()),
        "macro_f1": float(compute_macro_f1(confusion_matrix, class_count)),
    }


def compute_accuracy(confusion_matrix: np.ndarray) -> np.ndarray:
    """Return the fraction of correct predictions."""
    return np.trace(confusion_matrix, axis1=-2, axis2=-1) / confusion_matrix.sum(axis=(-2, -1))


def compute_class_metrics(
    confusion_matrix: np.ndarray, class_count: int | None = None
) -> dict[str, np.ndarray]:
    """Return the precision, recall, F1 and support of each class. An undefined ratio is 0.

    `class_count` leaves out the last row and column of a matrix from `pair_label_sets`.
    """
    true_positives = np.diagonal(confusion_matrix, axis1=-2, axis2=-1)[..., :class_count]
    support = confusion_matrix.sum(axis=-1)[..., :class_count]
    predicted_counts = confusion_matrix.sum(axis=-2)[..., :class_count]
    return {
        "precision": true_positives / np.maximum(predicted_counts, 1),
        "recall": true_positives / np.maximum(support, 1),
        "f1": 2 * true_positives / np.maximum(support + predicted_counts, 1),
        "support": support,
    }


def compute_macro_f1(confusion_matrix: np.ndarray, class_count: int | None = None) -> np.ndarray:
    """Return the mean F1 of the classes with non-zero support."""
    class_metrics = compute_class_metrics(confusion_matrix, class_count)
    return np.mean(class_metrics["f1"], axis=-1, where=class_metrics["support"] > 0)


def compute_averaged_metrics(
    confusion_matrix: np.ndarray, class_count: int | None = None
) -> dict[str, float]:
    """Return macro and weighted precision, recall and F1 of the classes with non-zero support."""
    class_metrics = compute_class_metrics(confusion_matrix, class_count)
    support = class_metrics["support"]
    weights_by_average = {"macro": support > 0, "weighted": support}
    return {
        f"{average} {metric}": float(np.average(class_metrics[metric], weights=weights))
        for average, weights in weights_by_average.items()
        for metric in ("precision", "recall", "f1")
    }


def compute_summary_metrics(confusion_matrix: np.ndarray) -> dict[str, float]:
    """Return `accuracy` and `macro_f1`."""
    return {
        "accuracy": float(compute_accuracy(confusion_matrix)),
        "macro_f1": float(compute_macro_f1(confusion_matrix)),
    }


def compute_mean_and_std(values: list[float]) -> tuple[float, float | None]:
    """Return the mean and the sample standard deviation, which is None for a single value."""
    std = statistics.stdev(values) if len(values) > 1 else None
    return statistics.mean(values), std
