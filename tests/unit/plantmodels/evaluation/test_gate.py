"""The promotion gate's decision between a challenger and an incumbent.

A classifier here is a function from an `ImageRecord` to a label.
"""

import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plantmodels.common.errors import PlantlabError
from plantmodels.evaluation.config import GateConfig
from plantmodels.evaluation.gate import evaluate_challenger
from tests.support.gate_simulation import (
    CHALLENGER_CASES,
    CLASSES,
    create_predictions,
    create_record,
    create_records,
    measure_promotion_rate,
)

CLASSES_WITH_NEW = [*CLASSES, "e"]


def run_gate(records, challenger, incumbent, batches=None, accepted=(), challenger_classes=CLASSES):
    """Compare two classifiers. `batches` has the records of each batch."""
    batch_hashes = {
        batch: {record.sha256 for record in batch_records}
        for batch, batch_records in (batches or {}).items()
    }
    return evaluate_challenger(
        records,
        create_predictions([challenger(record) for record in records], challenger_classes),
        create_predictions([incumbent(record) for record in records]),
        GateConfig(),
        batch_hashes,
        accepted,
    )


def predict_correctly(record):
    return record.label


def predict_first_class(record):
    return "a"


def predict_without_new_class(record):
    return "a" if record.label == "e" else record.label


def create_classifier(error_rate, **error_rate_by_group_prefix):
    """Return a classifier whose errors are spread evenly over the true and predicted classes."""

    def predict_label(record):
        group_prefix = record.group.rstrip(string.digits)
        index_in_class = int(record.group.removeprefix(group_prefix)) // len(CLASSES)
        if index_in_class % 10 >= 10 * error_rate_by_group_prefix.get(group_prefix, error_rate):
            return record.label
        class_offset = 1 + index_in_class % 3
        return CLASSES[(CLASSES.index(record.label) + class_offset) % len(CLASSES)]

    return predict_label


@pytest.mark.parametrize("case", CHALLENGER_CASES)
def test_equal_challenger_is_rarely_promoted(case):
    records, accuracies, _ = CHALLENGER_CASES[case]
    assert measure_promotion_rate(records, accuracies, accuracies, rounds=200) <= 0.05


@pytest.mark.parametrize("case", CHALLENGER_CASES)
def test_better_challenger_is_usually_promoted(case):
    records, accuracies, better_accuracies = CHALLENGER_CASES[case]
    assert measure_promotion_rate(records, better_accuracies, accuracies, rounds=60) >= 0.9


@given(st.lists(st.tuples(*[st.sampled_from(CLASSES)] * 3), min_size=1, max_size=40))
def test_promotion_is_irreflexive_and_asymmetric(label_triples):
    true_labels, first_labels, second_labels = zip(*label_triples, strict=True)
    records = [
        create_record(str(index), label, group=str(index))
        for index, label in enumerate(true_labels)
    ]
    first = create_predictions(first_labels)
    second = create_predictions(second_labels)

    def is_promoted(challenger, incumbent):
        return evaluate_challenger(records, challenger, incumbent, GateConfig(), {}).should_promote

    assert not is_promoted(first, first)
    assert not (is_promoted(first, second) and is_promoted(second, first))


@pytest.mark.parametrize(
    ("challenger", "incumbent", "expected_outcome"),
    [
        (create_classifier(0, field=0.1), create_classifier(0, field=0.6), "better"),
        (create_classifier(0, field=0.6), create_classifier(0.1), "worse"),
    ],
)
def test_small_domain_has_equal_weight(challenger, incumbent, expected_outcome):
    records = create_records("lab", 2000) + create_records("field", 80)
    assert run_gate(records, challenger, incumbent).outcome == expected_outcome


def test_domain_regression_blocks_higher_mean_accuracy():
    records = create_records("lab", 2000) + create_records("field", 80)
    decision = run_gate(records, create_classifier(0.1, field=0), create_classifier(0, field=0.7))
    assert decision.deltas["all domains"].gain > 0
    assert decision.outcome == "worse"
    assert "domain lab" in decision.reason


def test_class_regression_blocks_higher_mean_accuracy():
    records = create_records("lab", 400, classes=["a", "b", "c"])
    records += create_records("lab", 16, classes=["d"], prefix="x")

    def predict_without_rare_class(record):
        return record.label.replace("d", "a")

    def predict_with_rare_class(record):
        return "d" if record.label == "d" else create_classifier(0.2)(record).replace("d", "a")

    decision = run_gate(records, predict_without_rare_class, predict_with_rare_class)
    assert decision.deltas["all domains"].gain > 0
    assert decision.outcome == "worse"
    assert "F1 of d in lab" in decision.reason


def test_constant_incumbent_causes_no_class_regression():
    decision = run_gate(create_records("field", 400), create_classifier(0.3), predict_first_class)
    assert decision.outcome == "better"


def test_identical_predictions_tie():
    decision = run_gate(create_records("lab", 400), predict_correctly, predict_correctly)
    assert decision.outcome == "tied"
    assert not decision.should_promote


def test_three_groups_are_insufficient_evidence():
    records = create_records("lab", 3, images_per_group=50)
    decision = run_gate(records, predict_correctly, predict_first_class)
    assert decision.outcome == "too-little-evidence"


def test_gain_on_one_image_is_insufficient_evidence():
    def predict_with_one_error(record):
        return "b" if record.group == "lab0" else record.label

    decision = run_gate(create_records("lab", 40), predict_correctly, predict_with_one_error)
    assert decision.outcome == "too-little-evidence"
    assert not decision.should_promote


@pytest.mark.parametrize(
    ("challenger", "expected_outcome"),
    [(predict_correctly, "adds-classes"), (predict_without_new_class, "tied")],
)
def test_new_class_counts_only_if_recognized(challenger, expected_outcome):
    records = create_records("lab", 400) + create_records("lab", 1, classes=["e"], prefix="x")
    decision = run_gate(
        records, challenger, predict_without_new_class, challenger_classes=CLASSES_WITH_NEW
    )
    assert decision.outcome == expected_outcome


def test_new_class_does_not_mask_regression_in_existing_classes():
    records = create_records("lab", 400) + create_records("lab", 300, classes=["e"], prefix="x")
    challenger = create_classifier(0.2, xlab=0)
    decision = run_gate(
        records, challenger, predict_without_new_class, challenger_classes=CLASSES_WITH_NEW
    )
    assert decision.deltas["all domains"].gain > 0
    assert decision.outcome == "worse"


def test_mislabeled_batch_is_suspect_even_if_it_dominates_the_gate_split():
    batches = {
        "clean": create_records("lab", 40, prefix="clean_"),
        "noisy": create_records("lab", 1200, prefix="noisy_"),
    }
    records = create_records("lab", 120) + batches["clean"] + batches["noisy"]
    challenger = create_classifier(0.2, noisy_lab=0)
    incumbent = create_classifier(0, noisy_lab=0.6)

    decision = run_gate(records, challenger, incumbent, batches)

    assert decision.deltas["all domains"].gain > 0.4
    assert decision.outcome == "suspect-batch"
    assert decision.suspect_batch == "noisy"


def test_inaccurate_challenger_makes_no_batch_suspect():
    batch = create_records("lab", 80, prefix="new_")
    records = create_records("lab", 200) + batch
    decision = run_gate(records, create_classifier(0.4), predict_correctly, {"new": batch})
    assert decision.outcome == "worse"
    assert decision.suspect_batch == ""


@pytest.mark.parametrize(
    ("accepted", "expected_outcome"), [((), "suspect-batch"), ({"new"}, "better")]
)
def test_contradicted_batch_is_suspect_until_accepted(accepted, expected_outcome):
    batch = create_records("lab", 80, prefix="new_")
    records = create_records("lab", 200) + batch

    def contradict_batch(record):
        return "b" if record in batch and record.label == "a" else record.label

    decision = run_gate(records, predict_correctly, contradict_batch, {"new": batch}, accepted)
    assert decision.outcome == expected_outcome


@pytest.mark.parametrize("value", [-0.1, 1, 5])
def test_tolerance_must_be_a_fraction(value):
    with pytest.raises(PlantlabError, match=f"class_tolerance .* got {value};"):
        GateConfig(class_tolerance=value)
