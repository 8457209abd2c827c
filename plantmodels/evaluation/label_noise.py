"""Detecting systematic label errors: disagreement with a model that low accuracy cannot explain."""

from collections import Counter
from itertools import combinations

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.stats import mannwhitneyu

from plantmodels.inference.predictions import STATUS_OK, Predictions

SIGNIFICANCE_LEVEL = 0.01  # the false positive rate for a model with no information on the batch
MIN_IMAGES_PER_CLASS = 5
MAX_SWAPPED_AUC = 0.3  # two classes count as swapped only if their pairwise AUC is below this
MIN_CONTRADICTED_IMAGES = 10
MIN_CONTRADICTED_FRACTION = 0.7  # of a class's images
PERMUTATION_COUNT = 300
MAX_PERMUTED_SCORE_RATIO = 0.3  # the score of the given labels over that of the best assignment


def detect_label_permutations(labels: np.ndarray, predictions: Predictions) -> list[str]:
    """Test a batch's `labels` against a model's `predictions` for the same images.

    Returns one clause for users per finding of the first test that has any.
    """
    classes = sorted(
        label
        for label, count in Counter(labels.tolist()).items()
        if label in predictions.classes and count >= MIN_IMAGES_PER_CLASS
    )
    return (
        _detect_swapped_pairs(labels, predictions, classes)
        or _detect_contradicted_classes(labels, predictions, classes)
        or _detect_permuted_classes(labels, predictions, classes)
    )


def _compute_log_probabilities(predictions: Predictions, classes: list[str]) -> np.ndarray:
    """Return an array of shape (len(classes), images)."""
    class_indices = [predictions.classes.index(name) for name in classes]
    return np.log(predictions.probabilities.clip(1e-30)).T[class_indices]


def _detect_swapped_pairs(
    labels: np.ndarray, predictions: Predictions, classes: list[str]
) -> list[str]:
    """Find pairs of classes that the model ranks in reverse, the most significant first.

    This is a rank test, since a model outside its domain may predict one class for every image and
    still rank the images correctly.
    """
    log_probabilities = dict(
        zip(classes, _compute_log_probabilities(predictions, classes), strict=True)
    )
    class_pairs = list(combinations(classes, 2))
    findings = []
    for first, second in class_pairs:
        log_odds = log_probabilities[first] - log_probabilities[second]
        first_log_odds = log_odds[labels == first]
        second_log_odds = log_odds[labels == second]
        if _compute_auc(first_log_odds, second_log_odds) >= MAX_SWAPPED_AUC:
            continue
        test = mannwhitneyu(first_log_odds, second_log_odds, alternative="less")
        if test.pvalue < SIGNIFICANCE_LEVEL / len(class_pairs):
            findings.append((test.pvalue, f"the labels {first} and {second} seem to be swapped"))
    return [clause for _, clause in sorted(findings)]


def _compute_auc(first: np.ndarray, second: np.ndarray) -> float:
    """Return the fraction of pairs in which `first` exceeds `second`; a tie counts as half."""
    sorted_second = np.sort(second)
    ranks = sorted_second.searchsorted(first, "left") + sorted_second.searchsorted(first, "right")
    return float(ranks.mean() / (2 * len(second)))


def _detect_contradicted_classes(
    labels: np.ndarray, predictions: Predictions, classes: list[str]
) -> list[str]:
    """Find classes whose images are in distribution and confidently predicted as one other."""
    predicted_labels = np.array(predictions.labels)
    is_confident = predictions.statuses == STATUS_OK
    findings = []
    for label in classes:
        class_mask = labels == label
        label_counts = Counter(predicted_labels[class_mask & is_confident].tolist())
        if not label_counts:
            continue
        predicted_label, count = label_counts.most_common(1)[0]
        image_count = class_mask.sum()
        min_count = max(MIN_CONTRADICTED_IMAGES, MIN_CONTRADICTED_FRACTION * image_count)
        if predicted_label != label and count >= min_count:
            findings.append(
                f"{count} of the {image_count} photos labelled {label} look like {predicted_label}"
            )
    return findings


def _detect_permuted_classes(
    labels: np.ndarray, predictions: Predictions, classes: list[str]
) -> list[str]:
    """Detect a permutation of three or more classes, such as class indices that are off by one.

    The best one-to-one assignment of labels to classes must pass a permutation test, and must
    score far higher than the given labels.
    """
    if len(classes) < 3:
        return []
    is_included = np.isin(labels, classes)
    scores = _compute_log_probabilities(predictions.select_rows(is_included), classes)
    scores -= scores.mean(axis=0)  # per image
    class_stds = scores.std(axis=1, keepdims=True).clip(1e-6)
    scores = (scores - scores.mean(axis=1, keepdims=True)) / class_stds
    one_hot_labels = labels[is_included] == np.array(classes)[:, None]  # (classes, images)

    best_score = _score_best_assignment(one_hot_labels, scores)
    if scores[one_hot_labels].sum() >= MAX_PERMUTED_SCORE_RATIO * best_score:
        return []
    rng = np.random.default_rng(0)
    null_scores = [
        _score_best_assignment(rng.permutation(one_hot_labels, axis=1), scores)
        for _ in range(PERMUTATION_COUNT)
    ]
    if best_score > np.quantile(null_scores, 1 - SIGNIFICANCE_LEVEL):
        return ["the classes seem to be under each other's names"]
    return []


def _score_best_assignment(one_hot_labels: np.ndarray, scores: np.ndarray) -> float:
    assignment_scores = one_hot_labels @ scores.T
    return assignment_scores[linear_sum_assignment(assignment_scores, maximize=True)].sum()
