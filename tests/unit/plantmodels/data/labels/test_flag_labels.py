import pytest

from plantmodels.data.labels.columns import Column
from plantmodels.data.labels.flag_labels import read_flag_labels


@pytest.mark.parametrize(("header", "expected"), [("mildew", ""), ("blurry", "healthy")])
def test_row_that_sets_only_another_class_flag_is_not_healthy(header, expected):
    flags = [Column(0, "rust", list("1000")), Column(1, "scab", list("0100"))]
    labels, _ = read_flag_labels(flags, [Column(2, header, list("0010"))], is_requested=True)
    assert labels == ["rust", "scab", expected, "healthy"]
