"""Write the files under `sweep-results/` that `dvc metrics show` and `dvc plots show` read."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from plantmodels.common.files import write_atomically
from plantmodels.evaluation.metrics import compute_mean_and_std
from plantmodels.evaluation.results import EvaluationResult
from tasks.common.console import write_csv
from tasks.common.formatting import format_value
from tasks.runs.ranking import Finalist
from tasks.tracking.metrics import get_summary_metrics

CURVE_COLUMNS = ("epoch", "train_loss", "val_loss", "val_accuracy", "val_macro_f1")
CONFUSION_COLUMNS = ("actual", "predicted")


def summarize_finalist(
    finalist: Finalist, test_results: Mapping[str, EvaluationResult]
) -> dict[str, float]:
    """Return the mean of each validation and test metric over seeds, and its standard deviation.

    `test_results` is keyed by MLflow run id.
    """
    results_by_split = {
        "val": finalist.validation,
        "test": [test_results[run.mlflow_run_id] for run in finalist.runs],
    }
    summary = {}
    for split, results in results_by_split.items():
        seed_metrics = [get_summary_metrics(split, result) for result in results]
        for name in seed_metrics[0]:
            mean, std = compute_mean_and_std([metrics[name] for metrics in seed_metrics])
            summary[name] = mean
            if std is not None:
                # With domains named `lab` and `lab_std`, the usual key is another domain's mean.
                separator = "." if f"{name}_std" in seed_metrics[0] else "_"
                summary[f"{name}{separator}std"] = std
    return summary


def write_dvc_outputs(
    output_directory: Path,
    winner: Finalist,
    test_results: Mapping[str, EvaluationResult],
    overlay: str = "",
) -> None:
    """Write the winner's `metrics.json`, and its best run's `curves.csv` and `confusion.csv`."""
    summary = summarize_finalist(winner, test_results)
    metrics: dict[str, Any] = {name: round(value, 5) for name, value in summary.items()}
    if overlay:
        metrics["split_overlay"] = overlay
    best_run = winner.best_run
    # DVC shows numbers and text, and drops lists.
    metrics["network"] = winner.network
    metrics["settings"] = {
        name: value if type(value) in (int, float) else format_value(value)
        for name, value in best_run.spec.hyperparameters.items()
    }
    with write_atomically(output_directory / "metrics.json") as temporary_path:
        temporary_path.write_text(json.dumps(metrics, indent=2) + "\n")

    curve_rows = [[epoch[column] for column in CURVE_COLUMNS] for epoch in best_run.history]
    _write_csv_file(output_directory / "curves.csv", CURVE_COLUMNS, curve_rows)

    result = test_results[best_run.mlflow_run_id]
    confusion_rows = [
        [result.classes[target], result.classes[prediction]]
        for target, prediction in zip(result.targets, result.predictions, strict=True)
    ]
    _write_csv_file(output_directory / "confusion.csv", CONFUSION_COLUMNS, confusion_rows)


def _write_csv_file(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8") as file,
    ):
        write_csv(file, header, rows)
