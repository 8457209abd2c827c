"""Detection of swapped and permuted labels."""

from dataclasses import replace

import numpy as np
import pytest

from plantmodels.evaluation.label_noise import detect_label_permutations
from plantmodels.inference.predictions import Predictions
from tests.support.gate_simulation import CLASSES, create_predictions


@pytest.mark.parametrize(
    ("label_order", "expect_finding"),
    [("abcd", False), ("bacd", True), ("bcda", True), ("cdab", True)],
)
def test_biased_out_of_distribution_model_detects_permutations(label_order, expect_finding):
    rng = np.random.default_rng(0)
    targets = rng.integers(0, 4, 240)
    first_class_bias = [6, 0, 0, 0]
    odds = np.exp(rng.normal(size=(240, 4)) + np.eye(4)[targets] + first_class_bias)
    predictions = Predictions(CLASSES, odds / odds.sum(axis=1, keepdims=True), np.full(240, 2.0))
    labels = np.array(list(label_order))[targets]

    assert bool(detect_label_permutations(labels, predictions)) == expect_finding


def test_confidently_contradicted_class_is_reported():
    findings = detect_label_permutations(np.array(["a"] * 30), create_predictions(["b"] * 30))
    assert findings == ["30 of the 30 photos labelled a look like b"]


def test_out_of_distribution_predictions_contradict_no_class():
    predictions = replace(create_predictions(["b"] * 30), ood_scores=np.full(30, 2.0))
    assert detect_label_permutations(np.array(["a"] * 30), predictions) == []
