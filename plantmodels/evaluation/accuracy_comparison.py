"""A two-sided paired comparison of two models' accuracy on the same images."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import signal, stats

from plantmodels.evaluation.results import EvaluationResult
from plantmodels.evaluation.significance import SIGNIFICANCE_LEVEL, compute_difference_interval


@dataclass(frozen=True)
class AccuracyComparison:
    """How the accuracy of a second model differs from that of a first."""

    difference: float  # the second's minus the first's
    interval: tuple[float, float]  # 95%, of `difference`
    p_value: float
    first_only_count: int  # images that only the first classifies correctly
    second_only_count: int


def compare_accuracy(first: EvaluationResult, second: EvaluationResult) -> AccuracyComparison:
    """Compare two results of the same records, with the group as the independent unit.

    The bootstrap interval is too narrow when the models disagree on few images, so it is widened
    to contain the interval for independent images.
    """
    gains = second.is_correct.astype(int) - first.is_correct
    first_only_count = int((gains < 0).sum())
    second_only_count = int((gains > 0).sum())
    bounds = (
        *compute_difference_interval([second], [first]),
        *_compute_adjusted_wald_interval(first_only_count, second_only_count, len(gains)),
    )
    group_gains = np.bincount(first.group_indices, weights=gains).astype(int)
    return AccuracyComparison(
        difference=float(gains.mean()),
        interval=(min(bounds), max(bounds)),
        p_value=compute_sign_flip_p_value(group_gains),
        first_only_count=first_only_count,
        second_only_count=second_only_count,
    )


def compute_sign_flip_p_value(group_gains: np.ndarray) -> float:
    """Return the two-sided p-value of the sum of the integers `group_gains`, by a permutation test.

    If the models are equally good, each gain is as likely to have the other sign. All assignments
    of signs are counted, so with one image in each group this is McNemar's exact test.
    """
    magnitudes, counts = np.unique(np.abs(group_gains[group_gains != 0]), return_counts=True)
    probabilities = np.ones(1)  # of each sum of the positive gains
    for magnitude, count in zip(magnitudes, counts, strict=True):
        term_probabilities = np.zeros(magnitude * count + 1)
        term_probabilities[::magnitude] = stats.binom.pmf(np.arange(count + 1), count, 0.5)
        probabilities = signal.convolve(probabilities, term_probabilities)
    smaller_sum = min(group_gains.clip(min=0).sum(), -group_gains.clip(max=0).sum())
    return float(np.clip(2 * probabilities[: smaller_sum + 1].sum(), 0, 1))


def _compute_adjusted_wald_interval(
    first_only_count: int, second_only_count: int, image_count: int
) -> tuple[float, float]:
    """Return the Wald interval of a paired difference, after adding one win for each model."""
    first_fraction = (first_only_count + 1) / (image_count + 2)
    second_fraction = (second_only_count + 1) / (image_count + 2)
    difference = second_fraction - first_fraction
    variance = (first_fraction + second_fraction - difference**2) / (image_count + 2)
    margin = float(stats.norm.isf(SIGNIFICANCE_LEVEL / 2)) * math.sqrt(variance)
    return max(difference - margin, -1), min(difference + margin, 1)
