"""Measure how many trials and metrics a second one sweep can process, and its GPU utilization.

    python -m benchmarks.ceiling                                   # maximum throughput
    python -m benchmarks.ceiling --gpus 64 --epoch-seconds 20      # with trials of real length

The trials are simulated: they sleep, and report what real ones do. The searcher, the scheduler,
the state store and MLflow are real. MLflow is a new SQLite file, or MLFLOW_TRACKING_URI.
"""

import argparse
import json
import os
import random
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from plantmodels.data.manifest import ImageRecord, Manifest
from tasks.execution.messages import RunReport
from tasks.planning.allocation import ResourceAllocation
from tasks.runs.result import SELECTION_METRIC, RunResult
from tasks.runs.spec import RunSpec

# A trial of the default preset, on 18,000 images.
EPOCH_COUNT = 3
CLASS_COUNT = 10
VAL_IMAGE_COUNT = 1800
METRIC_NAMES = (
    *("train_loss", "train_classification_loss", "train_alignment_loss", "train_pixel_loss", "lr"),
    *("val_loss", "val_accuracy", "val_seconds", "photos_seen", "photos_per_second", "micro_batch"),
)


def simulate_trial(
    config: dict[str, Any],
    allocation: ResourceAllocation,
    mean_epoch_seconds: float,
    worker_directory: Path,
) -> None:
    """Sleep and report as a trial would. Each worker leaves a file in `worker_directory`."""
    from ray import tune

    # Workers start one by one on a machine with few cores, and at once on real nodes.
    (worker_directory / str(os.getpid())).touch()
    while len(list(worker_directory.iterdir())) < allocation.concurrent_runs:
        time.sleep(0.5)
    generator = random.Random(config["request"].spec.trial_number)
    final_score = generator.random()
    epoch_seconds = mean_epoch_seconds * generator.uniform(0.8, 1.2)
    predictions = [generator.randrange(CLASS_COUNT) for _ in range(VAL_IMAGE_COUNT)]
    report_interval_seconds = max(2, allocation.concurrent_runs)
    history = []
    for epoch in range(1, EPOCH_COUNT + 1):
        for _ in range(int(epoch_seconds // report_interval_seconds)):
            time.sleep(report_interval_seconds)
            tune.report(RunReport((epoch - 1) / EPOCH_COUNT).to_tune_result())
        time.sleep(epoch_seconds % report_interval_seconds)
        progress = epoch / EPOCH_COUNT
        metrics = {name: generator.random() for name in METRIC_NAMES}
        metrics |= {
            "epoch": epoch,
            SELECTION_METRIC: final_score * progress,
            "share_of_plan": progress,
            "busy_seconds": epoch_seconds,
        }
        history.append(metrics)
        tune.report(RunReport(progress, list(history), predictions).to_tune_result())


def run_sweep(
    directory: Path, trial_count: int, allocation: ResourceAllocation, epoch_seconds: float
) -> None:
    """Run one simulated search in a new workspace under `directory`, and print its rates."""
    from tasks.common.workspace import Workspace
    from tasks.config.loader import load_settings
    from tasks.execution.cluster import connect_to_ray
    from tasks.execution.monitor import RunMonitor
    from tasks.execution.ray_executor import RayExecutor
    from tasks.execution.searcher import NetworkSearcher
    from tasks.execution.tune_search import run_tune_search
    from tasks.runs.checkpoints import CheckpointCleaner
    from tasks.runs.state_store import FlowStateStore
    from tasks.storage.store_selection import open_artifact_store
    from tasks.tracking.run_logger import RunLogger
    from tasks.tracking.tracker import ExperimentTracker

    workspace = Workspace.create(directory / "ceiling")
    settings = load_settings(workspace.params_path)
    tracker = ExperimentTracker(workspace, "ceiling")
    artifact_store = open_artifact_store(workspace, "ceiling", has_remote_nodes=False)
    manifest = create_manifest()
    config = settings.run_configs["ea-hfa"].apply_overrides(epochs=EPOCH_COUNT)
    worker_directory = directory / "workers"
    worker_directory.mkdir()

    def train_trial(config: dict[str, Any], **_: Any) -> None:
        simulate_trial(config, allocation, epoch_seconds, worker_directory)

    with (
        FlowStateStore.acquire(workspace) as state_store,
        connect_to_ray(workspace.get_state_directory("ray")),
        closing(CheckpointCleaner(artifact_store)) as cleaner,
    ):
        parent_run_id = tracker.create_run("sweep", {})
        run_logger = RunLogger(tracker, parent_run_id, state_store, [manifest], {})
        executor = RayExecutor(allocation, artifact_store, RunMonitor(run_logger, cleaner))
        searcher = NetworkSearcher(
            RunSpec("search", config, manifest.id, state_store.flow_key),
            settings.search_spaces["ea-hfa"],
            settings.get_first_trial_hyperparameters("ea-hfa"),
            trial_count,
        )
        start_time = time.time()
        runs = run_tune_search([searcher], executor, state_store.directory, train_trial)
        search_end_time = time.time()
        run_logger.flush()
        logging_end_time = time.time()

    gpu_count = allocation.concurrent_runs
    metric_count = sum(map(partial(count_logged_metrics, tracker.client), runs))
    worker_count = len(list(worker_directory.iterdir()))
    first_trial_time = min(map(get_start_time, runs))
    print(f"{len(runs)} trials on {gpu_count} declared GPUs, and {metric_count} metrics in MLflow")
    print(f"{worker_count} workers started, in {first_trial_time - start_time:.0f} s. From then:")
    for name, end_time in (("driver", search_end_time), ("driver and MLflow", logging_end_time)):
        seconds = end_time - first_trial_time
        rates = f"{len(runs) / seconds:.1f} trials and {metric_count / seconds:.0f} metrics"
        print(f"{name}: {rates} a second")
    if epoch_seconds:
        busy_seconds = sum(epoch["busy_seconds"] for run in runs for epoch in run.history)
        utilization = busy_seconds / gpu_count / (search_end_time - first_trial_time)
        print(f"A trial lasts {busy_seconds / len(runs):.0f} s on average")
        print(f"Use while trials are queued: {compute_steady_utilization(runs, gpu_count):.1%}")
        print(f"Use until the last one ends: {utilization:.1%}")


def create_manifest() -> Manifest:
    """Return a validation split with four images in each group."""
    return Manifest(
        [
            ImageRecord(
                str(index),
                "",
                "",
                f"class {index % CLASS_COUNT}",
                "lab",
                group=str(index // 4),
                split="val",
            )
            for index in range(VAL_IMAGE_COUNT)
        ]
    )


def count_logged_metrics(client: Any, run: RunResult) -> int:
    """Count the metric values of `run` in MLflow, and exit if an epoch is missing."""
    names = client.get_run(run.mlflow_run_id).data.metrics
    epoch_count = len(client.get_metric_history(run.mlflow_run_id, SELECTION_METRIC))
    if epoch_count != len(run.history):
        raise SystemExit(f"{run.spec.name} has {epoch_count} of {len(run.history)} epochs logged.")
    return sum(epoch_count if name in run.history[-1] else 1 for name in names)


def get_start_time(run: RunResult) -> float:
    """Return when the first epoch of `run` began."""
    return run.history[0]["time"] - run.history[0]["busy_seconds"]


def compute_steady_utilization(runs: list[RunResult], gpu_count: int) -> float:
    """Return the utilization from when every GPU has had a trial until the last trial starts."""
    start_times = sorted(map(get_start_time, runs))
    window_start = start_times[gpu_count - 1]
    window_end = start_times[-1]
    busy_seconds = 0.0
    for epoch in (epoch for run in runs for epoch in run.history):
        start = max(epoch["time"] - epoch["busy_seconds"], window_start)
        busy_seconds += max(0.0, min(epoch["time"], window_end) - start)
    return busy_seconds / gpu_count / (window_end - window_start)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500)
    parser.add_argument("--gpus", type=int, default=4)
    parser.add_argument("--epoch-seconds", type=float, default=0.0)
    options = parser.parse_args()
    os.environ.pop("RAY_ADDRESS", None)
    os.environ["RAY_OVERRIDE_RESOURCES"] = json.dumps({"CPU": options.gpus, "GPU": options.gpus})
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_sweep(
            Path(temporary_directory),
            options.trials,
            ResourceAllocation(options.gpus, cpus_per_worker=1, gpus_per_worker=1),
            options.epoch_seconds,
        )
