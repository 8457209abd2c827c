"""Significance tests and confidence intervals for differences between groups of runs."""

import math
from collections.abc import Callable, Sequence
from operator import attrgetter

import numpy as np
from scipy import stats

from plantmodels.evaluation.results import EvaluationResult

SIGNIFICANCE_LEVEL = 0.05
PSEUDO_RESIDUAL = 0.5  # of one group


def compute_welch_p_value(first: Sequence[float], second: Sequence[float]) -> float:
    """Return the two-sided p-value of Welch's t-test.

    Returns NaN if either sample has fewer than two values, or if both have zero variance.
    """
    if min(len(first), len(second)) < 2 or (np.ptp(first) == 0 and np.ptp(second) == 0):
        return math.nan
    result = stats.ttest_ind_from_stats(
        mean1=np.mean(first),
        std1=np.std(first, ddof=1),
        nobs1=len(first),
        mean2=np.mean(second),
        std2=np.std(second, ddof=1),
        nobs2=len(second),
        equal_var=False,
    )
    return float(result.pvalue)


def apply_holm_correction(p_values: Sequence[float]) -> np.ndarray:
    """Return Holm-adjusted `p_values`. A NaN stays NaN, and still counts as a comparison."""
    order = np.argsort(p_values)
    scaled_p_values = np.array(p_values)[order] * np.arange(len(order), 0, -1)
    adjusted_p_values = np.empty(len(p_values))
    adjusted_p_values[order] = np.maximum.accumulate(scaled_p_values).clip(max=1)
    return adjusted_p_values


def compute_difference_interval(
    first: Sequence[EvaluationResult], second: Sequence[EvaluationResult]
) -> tuple[float, float]:
    """Return the 95% cluster-bootstrap interval of `first`'s mean accuracy minus `second`'s.

    The bootstrap is paired if both were evaluated on the same images.
    """
    differences = _bootstrap_differences(first, second, attrgetter("bootstrap_accuracies"))
    low, high = np.quantile(differences, [SIGNIFICANCE_LEVEL / 2, 1 - SIGNIFICANCE_LEVEL / 2])
    return float(low), float(high)


def compute_cluster_standard_error(values: np.ndarray, group_indices: np.ndarray) -> float:
    """Return the cluster-robust standard error of the mean of `values`, which are from -1 to 1.

    The variance includes a pseudo-observation, since a few groups can be equal by chance.
    """
    groups, indices = np.unique(group_indices, return_inverse=True)
    residual_sums = np.bincount(indices, values - values.mean())
    return math.hypot(np.linalg.norm(residual_sums) / len(values), PSEUDO_RESIDUAL / len(groups))


def is_significantly_better(
    candidate: Sequence[EvaluationResult],
    baseline: Sequence[EvaluationResult],
    comparison_count: int = 1,
) -> bool:
    """Return whether `candidate` has a significantly higher mean macro F1 than `baseline`.

    Each holds one result per seed. This is Welch's t-test over seeds, Bonferroni-corrected for
    `comparison_count`, with the sampling variance of the images added: three seeds can agree
    closely on a difference that another sample of leaves would not show.
    """
    if min(len(candidate), len(baseline)) < 2:
        return False
    candidate_scores = np.array([result.metrics["macro_f1"] for result in candidate])
    baseline_scores = np.array([result.metrics["macro_f1"] for result in baseline])
    difference = candidate_scores.mean() - baseline_scores.mean()
    variances = np.array(
        [
            candidate_scores.var(ddof=1) / len(candidate),
            baseline_scores.var(ddof=1) / len(baseline),
            np.var(
                _bootstrap_differences(candidate, baseline, attrgetter("bootstrap_macro_f1_scores"))
            ),
        ]
    )
    if not variances.any():
        return bool(difference > 0)

    # The Welch-Satterthwaite equation. The largest group index is the group count minus 1.
    term_degrees_of_freedom = np.array(
        [len(candidate) - 1, len(baseline) - 1, max(1, candidate[0].group_indices.max())]
    )
    degrees_of_freedom = variances.sum() ** 2 / (variances**2 / term_degrees_of_freedom).sum()
    critical_value = stats.t.isf(SIGNIFICANCE_LEVEL / 2 / comparison_count, degrees_of_freedom)
    return bool(difference > critical_value * np.sqrt(variances.sum()))


def _bootstrap_differences(
    first: Sequence[EvaluationResult],
    second: Sequence[EvaluationResult],
    get_resampled_metric: Callable[[EvaluationResult], np.ndarray],
) -> np.ndarray:
    """Return the mean metric of `first` minus that of `second`, for each bootstrap resample."""

    def compute_means(results: Sequence[EvaluationResult]) -> np.ndarray:
        values = [get_resampled_metric(result) for result in results]
        return np.mean(values, axis=0)

    return compute_means(first) - compute_means(second)
