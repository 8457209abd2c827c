"""The paired comparison of two models' accuracy."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from plantmodels.data.manifest import ImageRecord
from plantmodels.evaluation.accuracy_comparison import compare_accuracy, compute_sign_flip_p_value
from plantmodels.evaluation.results import EvaluationResult


def compare_labels(first_labels, second_labels, group_size=1):
    """Compare two predictions for images whose true label is `a`."""
    records = [
        ImageRecord(str(index), "", "", "a", "lab", group=str(index // group_size))
        for index in range(len(first_labels))
    ]
    return compare_accuracy(
        EvaluationResult(records, first_labels), EvaluationResult(records, second_labels)
    )


@given(st.lists(st.integers(-5, 5), min_size=1, max_size=8))
def test_p_value_equals_enumeration_of_signs(gains):
    sums = np.array(list(product((-1, 1), repeat=len(gains)))) @ gains
    expected = np.mean(np.abs(sums) >= abs(sum(gains)))
    assert compute_sign_flip_p_value(np.array(gains)) == pytest.approx(expected)


def test_independent_images_give_mcnemar_p_value():
    comparison = compare_labels("a" * 3 + "b" * 12 + "a" * 85, "b" * 3 + "a" * 97)
    assert (comparison.first_only_count, comparison.second_only_count) == (3, 12)
    assert comparison.difference == pytest.approx(0.09)
    assert comparison.p_value == pytest.approx(binomtest(3, 15).pvalue)
    assert 0 < comparison.interval[0] < 0.09 < comparison.interval[1]


def test_wins_within_one_group_are_not_significant():
    first_labels = "b" * 10 + "a" * 90
    assert compare_labels(first_labels, "a" * 100).p_value < 0.01
    grouped = compare_labels(first_labels, "a" * 100, group_size=10)
    assert grouped.p_value == 1
    assert grouped.interval[0] <= 0


def test_equal_predictions_have_nonzero_interval():
    comparison = compare_labels("aab" * 10, "aab" * 10)
    assert comparison.p_value == 1
    assert comparison.interval[0] < comparison.difference == 0 < comparison.interval[1]
