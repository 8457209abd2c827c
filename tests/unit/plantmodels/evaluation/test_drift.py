"""The drift test on the out-of-distribution rate."""

import pytest

from plantmodels.evaluation.drift import describe_drift


@pytest.mark.parametrize(("ood_count", "expect_drift"), [(10, False), (30, True)])
def test_drift_needs_significantly_high_ood_rate(ood_count, expect_drift):
    statuses = ["unfamiliar"] * ood_count + ["ok"] * (100 - ood_count)
    summary = describe_drift(statuses, [0.9] * 100)
    assert ("have drifted" in summary) == expect_drift
    assert f"{ood_count}% of 100" in summary
