"""Several labels for one image: the model's rule, the metrics and the gate."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import precision_recall_fscore_support

from plantmodels.data.image_dataset import encode_label_sets
from plantmodels.data.manifest import ImageRecord
from plantmodels.evaluation.config import GateConfig
from plantmodels.evaluation.gate import evaluate_challenger, evaluate_first_model
from plantmodels.evaluation.label_rule_fitting import find_combinable_classes, fit_label_rule
from plantmodels.evaluation.metrics import compute_label_set_metrics
from plantmodels.evaluation.results import EvaluationResult
from plantmodels.inference.label_rule import LabelRule
from plantmodels.inference.predictions import Diagnosis, Predictions

CLASSES = list("abch")  # `h` is healthy
RULE = LabelRule(class_indices=(0, 1, 2), threshold=0.2)
LABEL_SETS = st.lists(st.sampled_from(CLASSES), min_size=1, max_size=3, unique=True)
TRUE_SETS = ["a", "b", "c", "h", "ab"] * 30


def create_records(label_sets):
    return [
        ImageRecord(
            str(index), "", "", first, "lab", group=str(index), additional_labels=tuple(others)
        )
        for index, (first, *others) in enumerate(label_sets)
    ]


def create_predictions(label_sets):
    probabilities = encode_label_sets(label_sets, CLASSES)
    return Predictions(CLASSES, probabilities, np.zeros(len(label_sets)), RULE)


@pytest.mark.parametrize(
    ("probabilities", "labels", "status"),
    [
        ([0.45, 0.5, 0.05, 0], ("b", "a"), "ok"),
        ([0.95, 0.05, 0, 0], ("a",), "ok"),
        ([0.81, 0.19, 0, 0], ("a",), "unsure"),
        ([0.79, 0.21, 0, 0], ("a", "b"), "unsure"),
        ([0.55, 0, 0, 0.45], ("a",), "unsure"),
        ([0.45, 0, 0, 0.55], ("h",), "unsure"),
    ],
)
def test_only_classes_that_shared_a_training_image_are_reported_together(
    probabilities, labels, status
):
    predictions = Predictions(CLASSES, np.array([probabilities]), np.zeros(1), RULE)

    assert predictions.diagnoses == [Diagnosis(labels)]
    assert predictions.statuses.tolist() == [status]


def test_threshold_separates_second_labels_from_doubt():
    targets = encode_label_sets(["ab", "a", "c", "h"], CLASSES)
    probabilities = np.array([[0.7, 0.3, 0, 0], [0.8, 0.2, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])

    rule = fit_label_rule(find_combinable_classes(targets), probabilities, targets)

    assert rule.class_indices == (0, 1)
    assert np.array_equal(rule.select_labels(probabilities), targets > 0)


@given(st.lists(st.tuples(LABEL_SETS, LABEL_SETS), min_size=1, max_size=12))
def test_metrics_match_scikit_learn(samples):
    true_sets, predicted_sets = zip(*samples, strict=True)
    is_target = encode_label_sets(true_sets, CLASSES) > 0
    is_predicted = encode_label_sets(predicted_sets, CLASSES) > 0
    expected = np.array(precision_recall_fscore_support(is_target, is_predicted, zero_division=0))

    diagnoses = [Diagnosis(tuple(labels)) for labels in predicted_sets]
    result = EvaluationResult(create_records(true_sets), diagnoses)

    for name, metrics in result.compute_metrics_by_class().items():
        assert list(metrics.values()) == pytest.approx(expected[:, CLASSES.index(name)])
    assert result.is_correct.tolist() == (is_target == is_predicted).all(axis=1).tolist()
    assert result.metrics["macro_f1"] == pytest.approx(expected[2, expected[3] > 0].mean())
    assert compute_label_set_metrics(is_target, is_predicted) == pytest.approx(result.metrics)


@pytest.mark.parametrize(("is_reversed", "outcome"), [(False, "better"), (True, "worse")])
def test_gate_counts_the_second_label(is_reversed, outcome):
    models = [create_predictions(TRUE_SETS), create_predictions([name[0] for name in TRUE_SETS])]
    challenger, incumbent = reversed(models) if is_reversed else models

    decision = evaluate_challenger(
        create_records(TRUE_SETS), challenger, incumbent, GateConfig(), {}
    )

    assert decision.outcome == outcome


def test_first_model_must_beat_the_commonest_label_set():
    label_sets = ["ab", "ba"] * 30 + ["a", "b", "c", "h"] * 10

    decision = evaluate_first_model(create_records(label_sets), create_predictions(["ab"] * 100))

    assert decision.outcome == "chance-level"
    assert "'a; b'" in decision.reason
