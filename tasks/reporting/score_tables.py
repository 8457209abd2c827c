"""A report's tables of validation and test scores."""

from collections.abc import Callable, Sequence
from operator import methodcaller

import numpy as np

from plantmodels.evaluation.results import EvaluationResult
from plantmodels.evaluation.significance import (
    SIGNIFICANCE_LEVEL,
    apply_holm_correction,
    compute_difference_interval,
    compute_welch_p_value,
)
from tasks.reporting.contents import RunEvaluation, VariantSummary
from tasks.reporting.table import Cell, NumericCell, Table
from tasks.runs.result import SELECTION_METRIC


def create_main_tables(variants: list[VariantSummary]) -> list[Table | None]:
    """Return the tables that a study also prints. One that does not apply is None."""
    return [
        create_results_table(variants),
        create_domains_table(variants),
        *create_column_tables(variants),
        create_differences_table(variants),
    ]


def create_results_table(variants: list[VariantSummary]) -> Table:
    """Tabulate each variant's validation macro F1 and test accuracy, beside any published one."""
    header = ["Variant", "Runs", "Validation macro F1", "Test top-1", "95% interval"]
    rows: list[list[Cell]] = [
        [
            variant.name,
            NumericCell.from_count(len(variant.results)),
            NumericCell.from_fractions(map(_get_validation_score, variant.results)),
            NumericCell.from_fractions(_list_test_accuracies(variant)),
            _format_accuracy_interval(variant.pooled_tests),
        ]
        for variant in variants
    ]
    if any(variant.published_accuracy for variant in variants):
        header.append("Published top-1")
        for row, variant in zip(rows, variants, strict=True):
            row.append(variant.published_accuracy)
    if any(result.test.severity for variant in variants for result in variant.results):
        header.append("Severity kappa")
        for row, variant in zip(rows, variants, strict=True):
            severity = variant.best_result.test.severity
            row.append(NumericCell(severity.kappa) if severity else "")
    note = (
        "Percent; ± is the standard deviation over runs. The interval is for other leaves like "
        "these. A variant that is picked for its test score will do worse than that score."
    )
    return Table("results", "Results", header, rows, note)


def create_averages_table(variants: list[VariantSummary]) -> Table:
    """Tabulate macro and weighted precision, recall and F1 on the test split."""
    rows: list[list[Cell]] = []
    for variant in variants:
        run_metrics = [result.test.compute_averaged_metrics() for result in variant.results]
        metric_names = list(run_metrics[0])
        cells = [
            NumericCell.from_fractions(metrics[name] for metrics in run_metrics)
            for name in metric_names
        ]
        rows.append([variant.name, *cells])
    header = ["Variant", *(name.capitalize().replace("f1", "F1") for name in metric_names)]
    return Table("averages", "Precision, recall and F1 on test", header, rows)


def create_differences_table(variants: list[VariantSummary]) -> Table | None:
    """Compare each variant's test accuracy with the first's, or return None if there is one."""
    reference, *other_variants = variants
    if not other_variants:
        return None
    reference_accuracies = _list_test_accuracies(reference)
    p_values = [
        compute_welch_p_value(_list_test_accuracies(variant), reference_accuracies)
        for variant in other_variants
    ]
    corrected_p_values = apply_holm_correction(p_values)
    rows: list[list[Cell]] = []
    for variant, p_value, corrected_p_value in zip(
        other_variants, p_values, corrected_p_values, strict=True
    ):
        difference = float(np.mean(_list_test_accuracies(variant)) - np.mean(reference_accuracies))
        low, high = compute_difference_interval(variant.pooled_tests, reference.pooled_tests)
        rows.append(
            [
                variant.name,
                NumericCell(100 * difference, format_spec="+.2f"),
                f"({100 * low:+.2f} to {100 * high:+.2f})",
                NumericCell(p_value, format_spec=".2g"),
                NumericCell(corrected_p_value, format_spec=".2g"),
                _classify_difference(difference, low, high, corrected_p_value),
            ]
        )
    header = ["Variant", "Difference", "95% interval", "Welch's p", "Holm's p", "Verdict"]
    note = (
        "Points of test top-1. Welch's test is over the runs, and Holm's p corrects it for the "
        "number of rows; the interval is over the choice of leaves. A verdict needs both, and is "
        "unproven where the interval excludes zero but the runs are too few or too scattered."
    )
    return Table("differences", f"Against {reference.name}", header, rows, note)


def create_domains_table(variants: list[VariantSummary]) -> Table | None:
    """Tabulate test accuracy by domain, or return None if each variant has a single domain."""
    return _create_subsets_table(variants, "domains", "domain", lambda test: test.by_domain)


def create_column_tables(variants: list[VariantSummary]) -> list[Table | None]:
    """Tabulate test accuracy by each of the user's columns that has few values."""
    columns = sorted({name for variant in variants for name in variant.pooled_tests[0].by_column})
    return [
        _create_subsets_table(
            variants, f"column-{number}", name, methodcaller("group_by_column", name)
        )
        for number, name in enumerate(columns, start=1)
    ]


def _create_subsets_table(
    variants: list[VariantSummary],
    table_name: str,
    title: str,
    get_subsets: Callable[[EvaluationResult], dict[str, EvaluationResult]],
) -> Table | None:
    """Tabulate test accuracy by subset, or return None if each variant has a single one."""
    rows: list[list[Cell]] = []
    for variant in variants:
        run_subsets = [get_subsets(result.test) for result in variant.results]
        pooled_subsets = list(map(get_subsets, variant.pooled_tests))
        for value, subset in pooled_subsets[0].items():
            accuracies = [
                subsets[value].metrics["accuracy"] for subsets in run_subsets if value in subsets
            ]
            rows.append(
                [
                    variant.name,
                    value,
                    NumericCell.from_count(subset.image_count),
                    NumericCell.from_fractions(accuracies),
                    _format_accuracy_interval([subsets[value] for subsets in pooled_subsets]),
                ]
            )
    if len(rows) <= len(variants):
        return None
    header = ["Variant", title.capitalize(), "Photos", "Test top-1", "95% interval"]
    return Table(table_name, f"By {title}", header, rows)


def create_runs_table(variants: list[VariantSummary]) -> Table:
    """Tabulate the scores of each run."""
    rows: list[list[Cell]] = [
        [
            result.run.spec.name,
            NumericCell.from_fractions([_get_validation_score(result)]),
            NumericCell.from_fractions([result.test.metrics["accuracy"]]),
            NumericCell.from_fractions([result.test.metrics["macro_f1"]]),
        ]
        for variant in variants
        for result in variant.results
    ]
    header = ["Run", "Validation macro F1", "Test top-1", "Test macro F1"]
    return Table("runs", "Each run", header, rows)


def create_classes_table(variant: VariantSummary, table_name: str) -> Table:
    """Tabulate test precision, recall and F1 by class, over the runs that tested the class."""
    metrics_by_run = [result.test.compute_metrics_by_class() for result in variant.results]
    rows: list[list[Cell]] = []
    for class_name, pooled_metrics in variant.pooled_tests[0].compute_metrics_by_class().items():
        run_metrics = [metrics[class_name] for metrics in metrics_by_run if class_name in metrics]
        cells = [
            NumericCell.from_fractions(metrics[name] for metrics in run_metrics)
            for name in ("precision", "recall", "f1")
        ]
        rows.append([class_name, NumericCell.from_count(pooled_metrics["support"]), *cells])
    header = ["Class", "Photos", "Precision", "Recall", "F1"]
    return Table(table_name, f"{variant.name}, by class", header, rows)


def _classify_difference(difference: float, low: float, high: float, p_value: float) -> str:
    """Return the verdict on a difference whose 95% interval is from `low` to `high`."""
    interval_excludes_zero = low * high > 0
    if not interval_excludes_zero:
        return "within noise"
    if p_value < SIGNIFICANCE_LEVEL:
        return "higher" if difference > 0 else "lower"
    return "unproven"


def _get_validation_score(result: RunEvaluation) -> float:
    return result.run.history[-1][SELECTION_METRIC]


def _list_test_accuracies(variant: VariantSummary) -> list[float]:
    """Return each run's accuracy, or one over all images if their test splits differ in size."""
    if variant.has_left_out_values:
        return [test.metrics["accuracy"] for test in variant.pooled_tests]
    return [result.test.metrics["accuracy"] for result in variant.results]


def _format_accuracy_interval(tests: Sequence[EvaluationResult]) -> str:
    low, high = 100 * np.mean([test.compute_accuracy_interval() for test in tests], axis=0)
    return f"{low:.1f} to {high:.1f}"
