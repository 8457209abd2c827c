"""The parity check between an ONNX model and the PyTorch model."""

from dataclasses import replace

import numpy as np
import pytest

from tasks.registry.export import MIN_INT8_AGREEMENT, check_parity
from tests.support.gate_simulation import create_predictions, create_records

RECORDS = create_records("lab", 980) + create_records("field", 20)
TRUE_LABELS = [record.label for record in RECORDS]
EXPECTED = create_predictions(TRUE_LABELS)


@pytest.mark.parametrize(
    ("error_index", "is_acceptable"), [(0, True), (980, False)], ids=["lab", "field"]
)
def test_accuracy_drop_weights_domains_equally(error_index, is_acceptable):
    labels = list(TRUE_LABELS)
    labels[error_index] = "d"
    parity = check_parity(RECORDS, create_predictions(labels), EXPECTED)
    assert parity.label_agreement == 0.999
    assert parity.is_acceptable(MIN_INT8_AGREEMENT) == is_acceptable


def test_changed_ood_flags_fail_despite_equal_labels():
    actual = replace(EXPECTED, ood_scores=np.repeat([2.0, 0.0], [100, 900]))
    parity = check_parity(RECORDS, actual, EXPECTED)
    assert parity.accuracy_drop == 0
    assert parity.ood_agreement == 0.9
    assert not parity.is_acceptable(MIN_INT8_AGREEMENT)


def test_rounding_at_the_threshold_counts_as_agreement():
    expected = replace(EXPECTED, ood_scores=np.ones(1000))
    actual = replace(EXPECTED, ood_scores=np.full(1000, 1.0001))
    assert check_parity(RECORDS, actual, expected).ood_agreement == 1
