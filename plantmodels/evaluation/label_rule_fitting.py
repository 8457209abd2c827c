"""Fit a `LabelRule`: its classes on `train`, and its threshold and slope on `val`."""

from dataclasses import replace

import numpy as np

from plantmodels.inference.label_rule import LabelRule

# A second class has at most half of the probability, so the last one never reports any.
THRESHOLD_GRID = np.arange(1, 21) / 40
SLOPE_GRID = np.geomspace(1, 16, 17)
MIN_LIKELIHOOD = 1e-3  # so that one wrong label cannot decide the slope


def find_combinable_classes(targets: np.ndarray) -> tuple[int, ...]:
    """Return the classes of the rows of `targets` (N, classes) that have several."""
    is_label = targets > 0
    return tuple(np.flatnonzero(is_label[is_label.sum(axis=1) > 1].any(axis=0)).tolist())


def fit_label_rule(
    class_indices: tuple[int, ...], probabilities: np.ndarray, targets: np.ndarray
) -> LabelRule:
    """Return the rule with the fewest wrong or missed labels of `targets` (N, classes).

    Of several such thresholds, it has the middle one. Its slope then calibrates the confidence.
    """
    rules = [LabelRule(class_indices, threshold) for threshold in THRESHOLD_GRID.tolist()]
    error_counts = np.array(
        [(rule.select_labels(probabilities) != (targets > 0)).sum() for rule in rules]
    )
    best_indices = np.flatnonzero(error_counts == error_counts.min())
    rule = rules[best_indices[len(best_indices) // 2]]
    is_correct = (rule.select_labels(probabilities) == (targets > 0)).all(axis=1)

    def compute_log_likelihood(candidate: LabelRule) -> float:
        confidences = candidate.compute_confidences(probabilities)
        likelihoods = np.where(is_correct, confidences, 1 - confidences)
        return float(np.log(likelihoods.clip(MIN_LIKELIHOOD)).sum())

    candidates = [replace(rule, slope=slope) for slope in SLOPE_GRID.tolist()]
    return max(candidates, key=compute_log_likelihood)
