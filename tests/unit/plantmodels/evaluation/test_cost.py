from unittest.mock import Mock

import pytest

from plantmodels.evaluation.cost import measure_latency


@pytest.mark.parametrize(("device_type", "expected_count"), [("cuda", 50 + 300), ("cpu", 11)])
def test_latency_uses_the_published_pass_count_only_on_a_gpu(device_type, expected_count):
    run_pass = Mock()

    assert measure_latency(run_pass, device_type) > 0
    assert run_pass.call_count == expected_count
