"""The gate's decision for an alias that has no incumbent."""

import pytest
from scipy.stats import binomtest

from plantmodels.evaluation.gate import evaluate_first_model
from plantmodels.evaluation.majority_baseline import compare_with_majority_class
from tests.support.gate_simulation import (
    FIRST_MODEL_CASES,
    create_gate_records,
    create_predictions,
    measure_first_promotion_rate,
)


def evaluate_perfect_model(records):
    return evaluate_first_model(records, create_predictions([record.label for record in records]))


def test_p_value_equals_exact_binomial_test_for_independent_images():
    records = create_gate_records((20, 10, 10), max_group_size=1)
    labels = [record.label for record in records[:27]] + ["d"] * 13
    expected = binomtest(27, 40, 0.5, alternative="greater").pvalue
    assert compare_with_majority_class(records, labels).compute_p_value() == pytest.approx(expected)


def test_repeated_images_add_no_evidence():
    decision = evaluate_perfect_model(create_gate_records((2, 2), max_group_size=1) * 50)
    assert decision.outcome == "too-little-evidence"
    assert not decision.should_promote


@pytest.mark.parametrize("label", ["a", "b", "d"])
def test_constant_prediction_is_rejected_despite_high_accuracy(label):
    records = create_gate_records((190, 10), max_group_size=3)
    decision = evaluate_first_model(records, create_predictions([label] * len(records)))
    assert decision.outcome == "chance-level"
    assert not decision.should_promote


def test_gate_split_with_one_class_is_insufficient_evidence():
    decision = evaluate_perfect_model(create_gate_records((30,), max_group_size=7))
    assert decision.outcome == "too-little-evidence"


@pytest.mark.parametrize("case", FIRST_MODEL_CASES)
def test_false_promotion_rate_is_low(case):
    group_counts, max_group_size = FIRST_MODEL_CASES[case]
    records = create_gate_records(group_counts, max_group_size)
    majority_accuracy = max(group_counts) / sum(group_counts)
    for kind in ("prior", majority_accuracy):
        assert measure_first_promotion_rate(records, kind, rounds=200) <= 0.06


@pytest.mark.parametrize("case", FIRST_MODEL_CASES)
def test_perfect_model_is_promoted(case):
    assert evaluate_perfect_model(create_gate_records(*FIRST_MODEL_CASES[case])).outcome == "first"
