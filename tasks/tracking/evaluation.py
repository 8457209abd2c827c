"""Log one model's scores and predictions on one split to MLflow."""

import io

from plantmodels.data.manifest import Manifest
from plantmodels.evaluation.figures import plot_confusion_matrix
from plantmodels.evaluation.image_results import tabulate_split
from plantmodels.evaluation.results import EvaluationResult
from plantmodels.inference.predictions import Predictions
from tasks.common.console import write_csv
from tasks.tracking.metrics import get_class_metrics, get_column_metrics, get_summary_metrics
from tasks.tracking.tracker import ExperimentTracker


def log_scores(
    tracker: ExperimentTracker, run_id: str, split: str, result: EvaluationResult
) -> None:
    """Log `result` as metrics, and as the artifact `<split>/scores.json`."""
    class_f1_scores, scores = get_class_metrics(split, result)
    metrics = get_summary_metrics(split, result) | get_column_metrics(split, result)
    tracker.log_metrics(run_id, metrics | class_f1_scores)
    tracker.client.log_dict(run_id, scores, f"{split}/scores.json")


def log_test_predictions(
    tracker: ExperimentTracker, run_id: str, manifest: Manifest, predictions: Predictions
) -> None:
    """Log `test/predictions.csv`, which has a row for each test image of `manifest`."""
    buffer = io.StringIO()
    write_csv(buffer, *tabulate_split(manifest.get_split("test"), predictions))
    tracker.client.log_text(run_id, buffer.getvalue(), "test/predictions.csv")


def log_evaluation(
    tracker: ExperimentTracker,
    run_id: str,
    split: str,
    result: EvaluationResult,
    overlay_name: str = "",
) -> None:
    """Log the scores of `result`, and a figure of its confusion matrix."""
    log_scores(tracker, run_id, split, result)
    subject = f"{split} split of the {overlay_name} overlay" if overlay_name else f"{split} split"
    figure = plot_confusion_matrix(result, f"{subject}, {result.image_count} photos")
    tracker.client.log_figure(run_id, figure, f"{split}/confusion_matrix.png")
