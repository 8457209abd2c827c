"""Measure the time that `train` and `retrain` spend outside training, against another checkout.

    git archive 7e87027 | tar -x -C BASELINE
    python -m benchmarks.overhead BASELINE [--rounds 3]

Each round makes a workspace of synthetic images for each checkout, and runs a first `train`, a
second one that challenges it, and a `retrain`. The overhead is the command's wall time minus the
training and validation time that its epochs logged. Both checkouts use this Python environment.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from collections import defaultdict
from pathlib import Path

from benchmarks.harness import REPOSITORY_ROOT, clear_service_variables
from plantmodels.data.synthetic import write_synthetic_dataset

COMMANDS = {
    "first train": ("train", "--preset=debug"),
    "second train": ("train", "--preset=debug", "--set=train.seed=1"),
    "retrain": ("retrain", "--preset=debug", "--set=retrain.settle=0s"),
}
INBOX_IMAGES_PER_CLASS = 20


def time_command(checkout: Path, workspace: Path, *arguments: str) -> float:
    """Run the `plantlab` command of `checkout` in `workspace`, and return its wall time."""
    project = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]
    module, function = project["scripts"]["plantlab"].split(":")
    start_time = time.perf_counter()
    process = subprocess.run(
        [sys.executable, "-P", "-c", f"import {module}; {module}.{function}()", *arguments],
        cwd=workspace,
        env=os.environ | {"PYTHONPATH": str(checkout)},
        capture_output=True,
        text=True,
        check=False,
    )
    if process.returncode:
        raise SystemExit(process.stderr)
    return time.perf_counter() - start_time


def read_training_seconds(workspace: Path) -> list[float]:
    """Return the training and validation time of each run in `workspace`, oldest first."""
    import tasks  # noqa: F401, I001 (disables MLflow's telemetry)
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{workspace}/.plantlab/mlflow/mlflow.db")
    experiment_ids = [experiment.experiment_id for experiment in client.search_experiments()]
    runs = client.search_runs(experiment_ids, "tags.stage = 'single'", order_by=["start_time"])
    durations = []
    for run in runs:
        histories = [
            sorted(client.get_metric_history(run.info.run_id, name), key=lambda entry: entry.step)
            for name in ("photos_seen", "photos_per_second", "val_seconds")
        ]
        seconds = previous_image_count = 0.0
        for image_count, throughput, validation in zip(*histories, strict=True):
            seconds += (image_count.value - previous_image_count) / throughput.value
            seconds += validation.value
            previous_image_count = image_count.value
        durations.append(seconds)
    return durations


def run_round(checkout: Path) -> dict[str, tuple[float, float]]:
    """Return each command's wall time and overhead, in a new workspace."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        workspace = Path(temporary_directory)
        time_command(checkout, workspace, "init")
        write_synthetic_dataset(workspace / "photos")
        time_command(checkout, workspace, "data", "add", "photos")
        write_synthetic_dataset(workspace / "inbox" / "batch", INBOX_IMAGES_PER_CLASS, seed=1)
        wall_seconds = [time_command(checkout, workspace, *args) for args in COMMANDS.values()]
        training_seconds = read_training_seconds(workspace)
    return {
        name: (wall, wall - training)
        for name, wall, training in zip(COMMANDS, wall_seconds, training_seconds, strict=True)
    }


def main() -> None:
    """Interleave the two checkouts, and print the medians."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    clear_service_variables()
    checkouts = {"baseline": options.baseline.resolve(), "current": REPOSITORY_ROOT}
    samples = defaultdict(list)
    for _ in range(options.rounds):
        for label, checkout in checkouts.items():
            for name, (wall, overhead) in run_round(checkout).items():
                samples[name, label].append((wall, overhead))
                print(f"{label}, {name}: {wall:.1f} s, overhead {overhead:.1f} s", flush=True)
    for name in COMMANDS:
        old_wall, old_overhead = map(
            statistics.median, zip(*samples[name, "baseline"], strict=True)
        )
        wall, overhead = map(statistics.median, zip(*samples[name, "current"], strict=True))
        print(
            f"{name}: overhead {old_overhead:.1f} s -> {overhead:.1f} s "
            f"({old_overhead / overhead:.2f}x); whole command {old_wall:.1f} s -> {wall:.1f} s"
        )


if __name__ == "__main__":
    main()
