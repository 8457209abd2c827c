"""The tests of a new batch's labels, against the incumbent's predictions."""

from dataclasses import replace

import pytest

from plantmodels.evaluation.batch_audit import (
    MAX_SAMPLE_SIZE_PER_BATCH,
    BatchAudit,
    BatchSample,
    select_batch_sample,
)
from tests.support.gate_simulation import CLASSES, create_predictions, create_records

EARLIER_RECORDS = create_records("field", 80)


def collect_hashes(records):
    return {record.sha256 for record in records}


def predict_with_accuracy(records, accuracy):
    """Return predictions whose errors are spread evenly over the classes."""
    labels = []
    for index, record in enumerate(records):
        class_offset = 0 if index < accuracy * len(records) else 1 + index % 3
        labels.append(CLASSES[(CLASSES.index(record.label) + class_offset) % len(CLASSES)])
    return labels


def create_audit(batch_accuracies, batch_size=60, domain="field"):
    """Audit one sampled batch for each of the incumbent's `batch_accuracies`, named by index."""
    batches = {}
    records = []
    labels = []
    for index, accuracy in enumerate(batch_accuracies):
        batch_records = create_records(domain, batch_size, prefix=f"batch{index}_")
        batches[str(index)] = collect_hashes(batch_records)
        records += batch_records
        labels += predict_with_accuracy(batch_records, accuracy)
    incumbent = create_predictions(predict_with_accuracy(EARLIER_RECORDS, 0.9))
    sample = BatchSample(records, create_predictions(labels))
    return BatchAudit(EARLIER_RECORDS, incumbent, batches, sample)


def test_sample_has_one_train_or_validation_image_of_each_group():
    splits = ["train", "val", "gate", "test", "train"]
    records = [
        replace(record, split=splits[index // 3])
        for index, record in enumerate(create_records("field", 5, images_per_group=3))
    ]
    sample = select_batch_sample(records, {"new": collect_hashes(records[:12])})
    assert [record.group for record in sample] == ["field0", "field1"]


def test_sample_size_is_bounded():
    records = [replace(record, split="train") for record in create_records("field", 500)]
    sample = select_batch_sample(records, {"new": collect_hashes(records)})
    assert len(sample) == MAX_SAMPLE_SIZE_PER_BATCH


@pytest.mark.parametrize(("accuracy", "expected_batches"), [(0.85, []), (0.6, []), (0.25, ["0"])])
def test_only_chance_agreement_is_a_contradiction(accuracy, expected_batches):
    challenger = create_predictions([record.label for record in EARLIER_RECORDS])
    assert list(create_audit([accuracy]).find_contradicted_batches(challenger)) == expected_batches


@pytest.mark.parametrize(
    ("batch_accuracies", "expected_batches"),
    [([0.85], []), ([0.6], ["0"]), ([0.6, 0.9, 0.9], []), ([0.25, 0.9, 0.9], ["0"])],
)
def test_later_batches_outweigh_only_reduced_agreement(batch_accuracies, expected_batches):
    assert create_audit(batch_accuracies).list_unconfirmed_batches() == expected_batches


@pytest.mark.parametrize(("accuracy", "expected_batches"), [(0.5, []), (0.25, ["0"])])
def test_new_domain_needs_agreement_above_chance(accuracy, expected_batches):
    assert create_audit([accuracy], domain="drone").list_unconfirmed_batches() == expected_batches


def test_batch_of_three_groups_is_not_tested():
    assert create_audit([0], batch_size=3).list_unconfirmed_batches() == []
