"""A sweep of 24 configurations against the one in Ray Tune's guide, and its overhead."""

import json
import os
import shutil

import torch

from benchmarks.harness import (
    BenchmarkHarness,
    format_set_options,
    format_verdict,
    print_comparison,
    run_command,
)
from benchmarks.history import RunHistory, load_run_histories

PRESET = "quick"
TARGET_SPEEDUP = 5
MAX_OVERHEAD_FRACTION = 0.1
CPU_WORKER_COUNT = 2  # they divide the cores
SHARED_OVERRIDES = (
    "sweep.trials=12",
    # Over half of this range of learning rates is known to train badly.
    "search.all.lr={low: 0.00001, high: 0.1, log: true}",
    # The plain loop has only AdamW, so both implementations get its hyperparameters.
    "train.optimizer=adamw",
    "train.batch_size=32",
    "train.weight_decay=0.02",
)
SINGLE_FINALIST_OVERRIDES = (
    "sweep.budget=none",
    "sweep.finalists=1",
    "sweep.seeds=[42]",
)


def compute_busy_seconds(epochs: list[dict[str, float]]) -> float:
    """Return the seconds that a run with these `epochs` spent training and validating."""
    seconds = 0.0
    previous_image_count = 0.0
    for epoch in epochs:
        image_count = epoch["photos_seen"] - previous_image_count
        seconds += image_count / epoch["photos_per_second"] + epoch["val_seconds"]
        previous_image_count = epoch["photos_seen"]
    return seconds


def print_overhead(histories: list[RunHistory], sweep_seconds: float) -> None:
    """Print the fraction of the workers' time in which no run was training or validating.

    A worker counts as idle also while the last run uses its cores.
    """
    worker_count = torch.cuda.device_count() or min(CPU_WORKER_COUNT, len(os.sched_getaffinity(0)))
    busy_seconds = sum(compute_busy_seconds(history.epochs) for history in histories)
    overhead_fraction = 1 - busy_seconds / worker_count / sweep_seconds
    verdict = format_verdict(overhead_fraction <= MAX_OVERHEAD_FRACTION)
    print(
        f"Of a {sweep_seconds:.0f} s sweep, {overhead_fraction:.0%} is not training; "
        f"target {MAX_OVERHEAD_FRACTION:.0%} {verdict}.",
        flush=True,
    )


def run_benchmark(harness: BenchmarkHarness) -> None:
    """Run both sweeps, and print their times and their winners' validation macro F1."""
    workspace = harness.work_directory / "sweep"
    harness.create_workspace(workspace)
    gpu_override = f"sweep.gpus_per_trial={int(torch.cuda.is_available())}"
    options = format_set_options(*SHARED_OVERRIDES, *SINGLE_FINALIST_OVERRIDES, gpu_override)
    sweep = run_command(workspace, "plantlab", "sweep", f"--preset={PRESET}", *options)
    histories = load_run_histories(workspace)
    print_overhead(histories, sweep.seconds)

    baseline_directory = harness.work_directory / "sweep-baseline"
    shutil.rmtree(baseline_directory, ignore_errors=True)
    arguments = (harness.get_split_directory(), workspace, PRESET)
    baseline = run_command(
        baseline_directory, "benchmarks.plain.tune", *arguments, *SHARED_OVERRIDES
    )
    baseline_results = json.loads(baseline.stdout.splitlines()[-1])
    winners = []
    for history in histories:
        if history.attributes["stage"] == "confirm":
            network = history.attributes["network"]
            baseline_f1 = baseline_results[network]["f1"]
            plantlab_f1 = history.epochs[-1]["val_macro_f1"]
            winners.append(f"{network} {baseline_f1:.1%} and {plantlab_f1:.1%}")
    full_seconds = sum(result["full_seconds"] for result in baseline_results.values())
    note = (
        f"Winners' validation macro F1: {', '.join(winners)}. At the baseline's time per epoch, "
        f"training all in full would take {full_seconds:.0f} s, or "
        f"{full_seconds / sweep.seconds:.1f}x."
    )
    print_comparison("Sweep of 24", baseline.seconds, sweep.seconds, "s", TARGET_SPEEDUP, note)
