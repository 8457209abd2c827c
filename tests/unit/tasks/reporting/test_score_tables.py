"""Tables of scores."""

import pytest

from tasks.reporting import score_tables


@pytest.mark.parametrize(
    ("error_counts", "expected_verdict"),
    [
        ([0, 1, 2], "higher"),
        ([60, 61, 62], "lower"),
        ([29, 31, 33], "within noise"),
        ([0], "unproven"),  # Welch's test needs two runs
    ],
)
def test_verdict_needs_both_the_test_and_the_interval(
    create_variant, error_counts, expected_verdict
):
    variants = [create_variant("reference", [30, 31, 32]), create_variant("other", error_counts)]

    (row,) = score_tables.create_differences_table(variants).rows

    assert row[-1] == expected_verdict


def test_single_variant_and_domain_have_only_the_results_table(create_variant):
    tables = score_tables.create_main_tables([create_variant("only", [10])])

    assert [table.name for table in tables if table] == ["results"]


def test_domain_table_has_each_domains_accuracy(create_variant):
    variant = create_variant("only", [10], domains=("field", "lab"))

    rows = score_tables.create_domains_table([variant]).rows

    assert {row[1]: row[3].value for row in rows} == {"field": 80, "lab": 100}


def test_published_accuracy_adds_a_column(create_variant):
    variants = [create_variant("published", [10]), create_variant("other", [10])]
    variants[0].published_accuracy = "99.29 ± 0.19"

    table = score_tables.create_results_table(variants)

    assert table.header[-1] == "Published top-1"
    assert [row[-1] for row in table.rows] == ["99.29 ± 0.19", ""]
