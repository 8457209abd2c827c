"""Whole commands on a GPU: the default sweep, its rate of trials, and the papers' networks."""

import json
import shutil
from collections import defaultdict
from pathlib import Path

from benchmarks.harness import BenchmarkHarness, format_verdict, print_comparison, run_command
from benchmarks.history import RunHistory, load_run_histories

TARGET_SWEEP_SECONDS = 300
TARGET_TRIAL_SPEEDUP = 5
TARGET_ACCURACIES = {"ea-hfa": 0.993, "pltransformer": 0.99}
BASELINE_TRIAL_COUNT = 8  # per network: two for each of the four workers
FAST_PATHS_OPTION = "--set=train.gpu_fast_paths=true"
OPTIONS_BY_SWEEP = {
    "default": [],
    "fast": [FAST_PATHS_OPTION],
    "shared": [FAST_PATHS_OPTION, "--set=sweep.share_process=true"],
}


def measure_sweep(sweep_name: str, harness: BenchmarkHarness) -> None:
    """Print the time of `plantlab sweep` from empty caches, its stages and its test scores."""
    workspace = _get_swept_workspace(sweep_name, harness)
    seconds = float((workspace / "seconds.txt").read_text())
    verdict = format_verdict(seconds <= TARGET_SWEEP_SECONDS)
    command = " ".join(["plantlab sweep", *OPTIONS_BY_SWEEP[sweep_name]])
    print(f"{command}: {seconds:.0f} s, target {TARGET_SWEEP_SECONDS} s {verdict}.")
    runs_by_stage = defaultdict(list)
    for run in load_run_histories(workspace):
        runs_by_stage[run.attributes["stage"], run.attributes["network"]].append(run)
    for (stage, network), runs in sorted(runs_by_stage.items()):
        scores = [f"{run.test_accuracy:.1%}" for run in runs if run.test_accuracy]
        note = f"; test top-1 {', '.join(scores)}" if scores else ""
        print(f"{len(runs)} {stage} runs of {network}: {_compute_span_seconds(runs):.0f} s{note}.")


def compare_trial_rates(harness: BenchmarkHarness) -> None:
    """Print the seconds per trial with the fast paths, and of Tune's guide on quarter GPUs."""
    workspace = _get_swept_workspace("fast", harness)
    trials = [run for run in load_run_histories(workspace) if run.attributes["stage"] == "search"]
    baseline_directory = harness.work_directory / "sweep-baseline"
    shutil.rmtree(baseline_directory, ignore_errors=True)
    arguments = (harness.get_split_directory(), workspace, "default")
    overrides = (f"sweep.trials={BASELINE_TRIAL_COUNT}", "sweep.gpus_per_trial=0.25")
    baseline = run_command(baseline_directory, "benchmarks.plain.tune", *arguments, *overrides)
    for network, result in json.loads(baseline.stdout.splitlines()[-1]).items():
        runs = [run for run in trials if run.attributes["network"] == network]
        costs = (result["seconds"] / BASELINE_TRIAL_COUNT, _compute_span_seconds(runs) / len(runs))
        note = f"{3600 / costs[0]:.0f} and {3600 / costs[1]:.0f} trials an hour."
        print_comparison(f"Trials of {network}", *costs, "s each", TARGET_TRIAL_SPEEDUP, note)


def measure_large_networks(harness: BenchmarkHarness) -> None:
    """Print the test accuracy of each paper's network under the `large` preset."""
    for network, target_accuracy in TARGET_ACCURACIES.items():
        workspace = harness.work_directory / f"large-{network}"
        harness.copy_workspace(workspace)
        options = ("--preset=large", "--set=train.compile=true", FAST_PATHS_OPTION)
        command = run_command(workspace, "plantlab", "train", f"--model={network}", *options)
        (run,) = load_run_histories(workspace)
        print(
            f"{network}, large: test top-1 {run.test_accuracy:.1%} in {command.seconds:.0f} s, "
            f"target {target_accuracy:.1%} {format_verdict(run.test_accuracy >= target_accuracy)}."
        )


def _get_swept_workspace(sweep_name: str, harness: BenchmarkHarness) -> Path:
    def run_sweep(workspace: Path) -> None:
        harness.copy_workspace(workspace)
        sweep = run_command(workspace, "plantlab", "sweep", *OPTIONS_BY_SWEEP[sweep_name])
        (workspace / "seconds.txt").write_text(str(sweep.seconds))

    return harness.get_cached_directory(f"{sweep_name}-sweep", run_sweep)


def _compute_span_seconds(runs: list[RunHistory]) -> float:
    return max(run.end_time for run in runs) - min(run.start_time for run in runs)
