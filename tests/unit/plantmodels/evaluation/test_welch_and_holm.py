import math

import pytest

from plantmodels.evaluation.significance import apply_holm_correction, compute_welch_p_value


def test_welch_p_value_matches_the_reference():
    # t = -2.324, with 2.94 degrees of freedom.
    assert compute_welch_p_value([1, 2, 3], [3, 5, 7]) == pytest.approx(0.1045, abs=1e-4)


@pytest.mark.parametrize(("first", "second"), [([1], [2, 3]), ([1, 1], [2, 2])])
def test_welch_p_value_is_nan_without_a_variance(first, second):
    assert math.isnan(compute_welch_p_value(first, second))


def test_holm_correction_is_monotonic_and_keeps_nan():
    corrected = apply_holm_correction([0.04, math.nan, 0.01, 0.03])
    assert corrected.tolist() == pytest.approx([0.09, math.nan, 0.04, 0.09], nan_ok=True)
