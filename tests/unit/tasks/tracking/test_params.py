"""Hyperparameters as MLflow parameters."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tasks.config.search_space import Range
from tasks.tracking.params import MAX_TEXT_VALUES, ChartAxis, format_params

MANY_NAMES = tuple(f"resnet{depth}" for depth in range(MAX_TEXT_VALUES + 1))


@given(st.lists(st.floats(1e-7, 9.9), min_size=2), st.lists(st.floats(0.1, 99), min_size=2))
def test_text_order_equals_numeric_order(learning_rates, temperatures):
    for name, values in (("lr", learning_rates), ("t_start", temperatures)):
        texts = sorted(format_params({name: value})[name] for value in values)
        assert list(map(float, texts)) == sorted(values)


def test_k_has_a_sortable_total():
    assert format_params({"k": (32, 16, 8, 4)}) == {"k": "32,16,8,4", "k_total": "0060"}


@pytest.mark.parametrize(
    ("options", "first_trial_value", "value", "expected_params"),
    [
        ((8, 16), 8, 16, {}),
        ((None, 8, 16), None, 16, {"name_axis": "=16"}),
        (Range(4, 16), None, None, {"name_axis": "0"}),
        (MANY_NAMES, MANY_NAMES[0], MANY_NAMES[2], {"name_axis": "3"}),
    ],
)
def test_only_an_unplottable_axis_gets_an_extra_parameter(
    options, first_trial_value, value, expected_params
):
    axis = ChartAxis("name", options, first_trial_value)

    assert axis.format_extra_params(value) == expected_params
