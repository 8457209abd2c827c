"""Kill a sweep's processes at random times, resume it, and validate the state that it leaves.

    python -m benchmarks.faults [--rounds 30] [--seed 0] [--only ROUND ...] [--at-once 2]

Each round is the first sweep of a new workspace. The seed determines which processes are killed,
and when, as a fraction of an uninterrupted sweep's duration. A failed round keeps its directory.
"""

import argparse
import csv
import os
import random
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from benchmarks.harness import clear_service_variables
from plantmodels.data.synthetic import write_synthetic_dataset
from tasks.common.workspace import Workspace
from tasks.registry.model_registry import open_registry
from tests.support.flow_state import list_flow_directories
from tests.support.process_utils import (
    filter_busy_ray_workers,
    filter_by_command_line,
    get_process_tree,
    is_alive,
    kill_processes,
    wait_for_exit,
)

PLANTLAB_EXECUTABLE = Path(sysconfig.get_path("scripts"), "plantlab")
SWEEP_OVERRIDES = (
    "sweep.networks=pltransformer",
    "sweep.trials=3",
    "sweep.finalists=1",
    "sweep.seeds=[1,2]",
    "sweep.cpus_per_trial=1",
    "train.epochs=10",
)
SWEEP_VARIABLES = {"RAY_OVERRIDE_RESOURCES": '{"CPU": 1}', "OMP_NUM_THREADS": "1"}
# Sampled uniformly, so the driver is killed twice as often as each other kind.
TARGET_KINDS = ("driver", "driver", "all", "worker", "any")
TIMEOUT_FACTOR = 4  # a sweep hangs if it takes this many times the uninterrupted duration
PROCESS_EXIT_TIMEOUT_SECONDS = 15


class RecoveryError(Exception):
    """A sweep did not recover from a kill."""


@dataclass(frozen=True)
class SweepWorkspace:
    """A workspace at `root` that sweeps the images in `image_directory`."""

    root: Path
    image_directory: Path

    def initialize(self) -> None:
        """Create the workspace, replacing any earlier one."""
        shutil.rmtree(self.root, ignore_errors=True)
        subprocess.run([PLANTLAB_EXECUTABLE, "init", self.root], check=True, capture_output=True)

    def start_sweep(self, *extra_options: str) -> subprocess.Popen[bytes]:
        """Start `plantlab sweep`, appending its output to the workspace's log."""
        options = [f"--data={self.image_directory}", "--preset=debug", "--budget=none"]
        options += [f"--set={override}" for override in SWEEP_OVERRIDES]
        with (self.root / "log").open("a") as log_file:
            return subprocess.Popen(
                [PLANTLAB_EXECUTABLE, "sweep", *options, *extra_options],
                cwd=self.root,
                env=os.environ | SWEEP_VARIABLES,
                stdout=log_file,
                stderr=log_file,
            )

    def append_to_log(self, line: str) -> None:
        """Add `line` to the sweep's output."""
        with (self.root / "log").open("a") as log_file:
            print(line, file=log_file)

    def validate_state(self) -> None:
        """Raise RecoveryError unless the workspace is as a completed sweep leaves it."""
        registry = open_registry(Workspace(self.root))
        experiment = registry.client.get_experiment_by_name(registry.name)
        assert experiment
        runs = registry.client.search_runs([experiment.experiment_id])
        child_runs = [run for run in runs if "job" in run.data.tags]
        name_counts = Counter(
            (run.data.tags.get("mlflow.parentRunId"), run.info.run_name) for run in runs
        )
        checks = {
            "the champion's accuracy is 50% or less": self._measure_champion_accuracy() <= 0.5,
            "a run is left RUNNING": any(run.info.status == "RUNNING" for run in runs),
            "a run failed": any(run.info.status == "FAILED" for run in child_runs),
            "a trial has two runs": max(name_counts.values()) > 1,
            "flow state is left": bool(list_flow_directories(self.root)),
        }
        violations = [description for description, is_violated in checks.items() if is_violated]
        if violations:
            raise RecoveryError(", and ".join(violations))

    def _measure_champion_accuracy(self) -> float:
        command = [PLANTLAB_EXECUTABLE, "predict", self.image_directory]
        result = subprocess.run(command, cwd=self.root, capture_output=True, text=True)
        rows = list(csv.DictReader(result.stdout.splitlines()))
        correct_count = sum(row["label"] == Path(row["path"]).parent.name for row in rows)
        return correct_count / max(len(rows), 1)


def select_targets(
    process_tree: list[psutil.Process], target_kind: str, generator: random.Random
) -> list[psutil.Process]:
    """Return the processes to kill, or the driver if none of `target_kind` is alive."""
    driver, *descendants = process_tree
    targets = []
    if target_kind == "all":
        targets = process_tree
    elif target_kind == "worker":
        idle_workers = filter_by_command_line(descendants, "ray::IDLE")
        targets = filter_busy_ray_workers(descendants) or idle_workers[:1]
    elif target_kind == "any" and descendants:
        targets = [generator.choice(descendants)]
    return list(filter(is_alive, targets)) or [driver]


def describe_process(process: psutil.Process) -> str:
    """Return a short name for `process`, from its command line."""
    with suppress(psutil.NoSuchProcess):
        words = [Path(word).name for word in process.cmdline() if word and word[0] != "-"]
        return " ".join(word for word in words[:2] if not word.startswith("python"))[:30]
    return "a process that had exited"


def wait_for_success(sweep: subprocess.Popen[bytes], timeout_seconds: float) -> bool:
    """Wait for `sweep`, and return whether its exit code is 0."""
    try:
        return sweep.wait(timeout_seconds) == 0
    except subprocess.TimeoutExpired:
        kill_processes(get_process_tree(sweep.pid))
        raise RecoveryError(f"the sweep did not end within {timeout_seconds:.0f} s") from None


def inject_fault(
    workspace: SweepWorkspace,
    sweep: subprocess.Popen[bytes],
    target_kind: str,
    generator: random.Random,
    timeout_seconds: float,
) -> str:
    """Kill processes of `sweep`, resume it if it fails, and describe how it recovered."""
    process_tree = get_process_tree(sweep.pid)
    targets = select_targets(process_tree, target_kind, generator)
    target_name = "all" if len(targets) > 1 else describe_process(targets[0])
    kill_processes(targets)
    workspace.append_to_log(f"--- killed {target_name}")

    has_continued = wait_for_success(sweep, timeout_seconds)
    leaked_processes = wait_for_exit(process_tree, PROCESS_EXIT_TIMEOUT_SECONDS)
    if leaked_processes:
        leaked_names = [describe_process(process) for process in leaked_processes]
        kill_processes(leaked_processes)
        raise RecoveryError(f"{leaked_names} outlived the sweep")
    if not has_continued:
        resumed_sweep = workspace.start_sweep("--resume")
        if not wait_for_success(resumed_sweep, timeout_seconds):
            raise RecoveryError(f"the sweep did not resume after {target_name} was killed")
    workspace.validate_state()
    return f"killed {target_name}; {'continued' if has_continued else 'resumed'}"


def start_sweep_until(
    workspace: SweepWorkspace, delay_seconds: float
) -> tuple[subprocess.Popen[bytes], float]:
    """Return a sweep that has run for `delay_seconds`, and that delay.

    If the sweep ends sooner, it is repeated with a shorter delay.
    """
    while True:
        workspace.initialize()
        sweep = workspace.start_sweep()
        try:
            sweep.wait(delay_seconds)
        except subprocess.TimeoutExpired:
            return sweep, delay_seconds
        delay_seconds *= 0.9


def run_round(
    round_number: int, root: Path, options: argparse.Namespace, sweep_seconds: float
) -> bool:
    """Run one round, print its outcome, and return whether the sweep recovered."""
    generator = random.Random(f"{options.seed} {round_number}")
    # Stratified: each round takes one equal interval of the sweep, so that no stage is missed.
    time_fraction = (round_number - 1 + generator.random()) / options.rounds
    target_kind = generator.choice(TARGET_KINDS)
    workspace = SweepWorkspace(root / f"round-{round_number}", root / "images")
    sweep, delay_seconds = start_sweep_until(workspace, time_fraction * sweep_seconds)
    prefix = f"{round_number}: at {delay_seconds:.0f} s"
    timeout_seconds = TIMEOUT_FACTOR * sweep_seconds
    try:
        outcome = inject_fault(workspace, sweep, target_kind, generator, timeout_seconds)
    except RecoveryError as error:
        print(f"{prefix}, FAILED: {error}; see {workspace.root}", flush=True)
        return False
    print(f"{prefix}, {outcome}", flush=True)
    shutil.rmtree(workspace.root)
    return True


def time_uninterrupted_sweep(index: int, root: Path) -> float:
    """Return the duration in seconds of a sweep with no fault."""
    workspace = SweepWorkspace(root / f"uninterrupted-{index}", root / "images")
    workspace.initialize()
    start_time = time.monotonic()
    if workspace.start_sweep().wait() != 0:
        raise SystemExit(f"An uninterrupted sweep failed; see {workspace.root}.")
    return time.monotonic() - start_time


def main() -> None:
    """Run the rounds, and exit with 1 if any sweep did not recover."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", type=int, nargs="+")
    parser.add_argument("--at-once", type=int, default=2, dest="concurrency")
    options = parser.parse_args()
    clear_service_variables()
    root = Path(tempfile.mkdtemp(prefix="faults-"))
    write_synthetic_dataset(root / "images", images_per_class=60)

    with ThreadPoolExecutor(options.concurrency) as pool:
        time_sweep = partial(time_uninterrupted_sweep, root=root)
        sweep_seconds = min(pool.map(time_sweep, range(options.concurrency)))
        print(f"An uninterrupted sweep takes {sweep_seconds:.0f} s.", flush=True)
        round_numbers = options.only or range(1, options.rounds + 1)
        run_one_round = partial(run_round, root=root, options=options, sweep_seconds=sweep_seconds)
        results = list(pool.map(run_one_round, round_numbers))
    print(f"{sum(results)} of {len(results)} ended with a valid champion.")
    if not all(results):
        sys.exit(1)
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
