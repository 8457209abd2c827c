"""Metrics and confidence intervals of one model on one split."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sklearn_metrics

from plantmodels.evaluation import results
from plantmodels.evaluation.figures import MAX_LABEL_LENGTH, plot_confusion_matrix, truncate_label
from plantmodels.evaluation.results import EvaluationResult, compute_proportion_interval
from tests.support.gate_simulation import create_record, create_records

LABELS = st.sampled_from("abcd")


def evaluate_labels(true_labels, predicted_labels, group_size=1):
    records = [
        create_record(str(index), label, group=str(index // group_size))
        for index, label in enumerate(true_labels)
    ]
    return EvaluationResult(records, predicted_labels)


@given(st.lists(st.tuples(LABELS, LABELS), min_size=1, max_size=60))
def test_metrics_match_scikit_learn(label_pairs):
    true_labels, predicted_labels = zip(*label_pairs, strict=True)
    expected = sklearn_metrics.precision_recall_fscore_support(
        true_labels, predicted_labels, labels=sorted(set(true_labels)), zero_division=0
    )
    expected_accuracy = sklearn_metrics.accuracy_score(true_labels, predicted_labels)

    result = evaluate_labels(true_labels, predicted_labels)

    actual = [list(metrics.values()) for metrics in result.compute_metrics_by_class().values()]
    np.testing.assert_allclose(np.transpose(actual), expected)
    assert result.metrics == pytest.approx(
        {"accuracy": expected_accuracy, "macro_f1": expected[2].mean()}
    )


def test_correlated_errors_widen_accuracy_interval():
    true_labels = "a" * 200
    predicted_labels = "b" * 40 + "a" * 160
    independent = evaluate_labels(true_labels, predicted_labels).compute_accuracy_interval()
    grouped = evaluate_labels(true_labels, predicted_labels, 10).compute_accuracy_interval()
    assert np.ptp(grouped) > 2 * np.ptp(independent)


def test_perfect_accuracy_has_nonzero_interval():
    low, high = evaluate_labels("a" * 20, "a" * 20).compute_accuracy_interval()
    assert low < 0.9
    assert high == 1


def test_domain_results_concatenate_to_overall_result():
    records = create_records("lab", 4) + create_records("field", 4)
    result = EvaluationResult(records, "abcdaaaa")

    accuracies = {domain: part.metrics["accuracy"] for domain, part in result.by_domain.items()}
    assert accuracies == {"field": 0.25, "lab": 1.0}
    assert EvaluationResult.concatenate(list(result.by_domain.values())).metrics == result.metrics


def test_confusion_matrix_does_not_parse_class_names_as_math(tmp_path):
    labels = [r"$\broken$", "b"]
    figure = plot_confusion_matrix(evaluate_labels(labels, labels), "title")
    figure.savefig(tmp_path / "figure.png")
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == labels


def test_long_label_keeps_both_ends():
    assert truncate_label("a" * 30 + "b" * 30) == "a" * 15 + "…" + "b" * 16
    assert truncate_label("a" * MAX_LABEL_LENGTH) == "a" * MAX_LABEL_LENGTH


def test_merging_groups_into_clusters_keeps_interval(monkeypatch):
    group_indices = np.arange(8000) // 4
    is_success = (np.random.default_rng(0).random(2000) < 0.7)[group_indices]
    expected = compute_proportion_interval(is_success, group_indices)
    monkeypatch.setattr(results, "MAX_BOOTSTRAP_CLUSTERS", 500)
    actual = compute_proportion_interval(is_success, group_indices)
    assert actual != expected
    assert actual == pytest.approx(expected, abs=0.003)
