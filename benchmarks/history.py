"""Read the training runs of a workspace from its MLflow store."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from tasks.common.workspace import Workspace
from tasks.config.loader import load_workspace_name
from tasks.tracking.tracker import ExperimentTracker

EPOCH_METRICS = ("val_accuracy", "val_macro_f1", "val_seconds", "photos_seen", "photos_per_second")


class RunHistory(NamedTuple):
    """One training run, as MLflow recorded it."""

    attributes: dict[str, str]  # tags and parameters
    epochs: list[dict[str, float]]  # `EPOCH_METRICS`, and the Unix `time` at the epoch's end
    start_time: float  # Unix
    end_time: float
    test_accuracy: float | None


def load_run_histories(workspace: Path) -> list[RunHistory]:
    """Return the history of every training run in `workspace`."""
    experiment_name = load_workspace_name(Workspace(workspace).params_path)
    tracker = ExperimentTracker(Workspace(workspace), experiment_name)
    histories = []
    for run in tracker.client.search_runs([tracker.experiment_id], "tags.job LIKE '%'"):
        metrics_by_step: dict[int, dict[str, float]] = defaultdict(dict)
        for name in EPOCH_METRICS:
            for metric in tracker.client.get_metric_history(run.info.run_id, name):
                metrics_by_step[metric.step][name] = metric.value
                metrics_by_step[metric.step]["time"] = metric.timestamp / 1000
        epochs = [metrics_by_step[step] for step in sorted(metrics_by_step)]
        times = (run.info.start_time / 1000, run.info.end_time / 1000)
        test_accuracy = run.data.metrics.get("test_accuracy")
        histories.append(RunHistory(run.data.tags | run.data.params, epochs, *times, test_accuracy))
    return histories
