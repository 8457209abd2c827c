"""Shared benchmark code: timed subprocesses, cached directories and result formatting."""

import csv
import os
import platform
import re
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

REPOSITORY_ROOT = Path(__file__).parents[1]
SERVICE_VARIABLE_PREFIXES = (
    "PREFECT_",
    "MLFLOW_TRACKING",
    "MLFLOW_REGISTRY",
    "RAY_ADDRESS",
    "PLANTLAB_",
)


def clear_service_variables() -> None:
    """Unset the service variables, so that no benchmark run reaches a developer's servers."""
    for name in list(os.environ):
        if name.startswith(SERVICE_VARIABLE_PREFIXES):
            del os.environ[name]
    os.environ["PREFECT_PROFILES_PATH"] = os.devnull


def describe_hardware() -> str:
    """Return one line with the CPU, core count, GPU, precision and torch version."""
    import torch

    from plantmodels.common.hardware import has_native_bf16, select_device

    cpu_match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    parts = [
        cpu_match[1] if cpu_match else platform.machine(),
        f"{len(os.sched_getaffinity(0))} cores",
        torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU",
        "native bf16" if has_native_bf16(select_device()) else "float32 only",
        f"torch {torch.__version__}",
    ]
    return ", ".join(parts)


def create_environment(variables: dict[str, str]) -> dict[str, str]:
    """Return this process's variables and `variables`, with `benchmarks` importable."""
    import_paths = filter(None, [str(REPOSITORY_ROOT), os.environ.get("PYTHONPATH")])
    return os.environ | variables | {"PYTHONPATH": os.pathsep.join(import_paths)}


class CommandResult(NamedTuple):
    """The cost and the output of one subprocess."""

    seconds: float  # wall time
    peak_memory_gb: float  # the resident set of the largest process
    stdout: str


def run_command(
    working_directory: Path, program: str, *arguments: object, **variables: str
) -> CommandResult:
    """Run `program` with `arguments` and the extra environment `variables`; exit if it fails.

    `program` is a console script of this Python environment, or a module of `benchmarks`.
    """
    if program.startswith("benchmarks"):
        command = [sys.executable, "-m", program]
    else:
        command = [str(Path(sysconfig.get_path("scripts"), program))]
    working_directory.mkdir(parents=True, exist_ok=True)
    start_time = time.perf_counter()
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = subprocess.Popen(
            [*command, *map(str, arguments)],
            cwd=working_directory,
            env=create_environment(variables),
            stdout=stdout,
            stderr=stderr,
        )
        _, exit_status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        stdout.seek(0)
        stderr.seek(0)
        if exit_status:
            raise SystemExit(stderr.read())
        return CommandResult(seconds, usage.ru_maxrss / 2**20, stdout.read())


def format_set_options(*overrides: str) -> list[str]:
    """Return a `--set` option for each `key=value` in `overrides`."""
    return [f"--set={override}" for override in overrides]


def format_verdict(is_target_met: bool) -> str:
    """Return the word that follows a target in the output."""
    return "met" if is_target_met else "MISSED"


def print_comparison(
    title: str,
    baseline_cost: float,
    plantlab_cost: float,
    unit: str,
    target_speedup: float,
    note: str = "",
) -> None:
    """Print both costs in `unit`, and whether their ratio reaches `target_speedup`."""
    speedup = baseline_cost / plantlab_cost
    print(
        f"{title}: baseline {baseline_cost:.4g} {unit}, plantlab {plantlab_cost:.4g} {unit}; "
        f"{speedup:.2f}x, target {target_speedup:g}x {format_verdict(speedup >= target_speedup)}. "
        f"{note}",
        flush=True,
    )


@dataclass(frozen=True)
class BenchmarkHarness:
    """The options of `python -m benchmarks`, and the fixtures that its rows share."""

    image_directory: Path
    leaf_id_path: Path | None
    work_directory: Path
    round_count: int

    def measure_interleaved(self, *measurements: Callable[[], float]) -> list[float]:
        """Call every measurement once per round, and return the median of each."""
        rounds = [[measure() for measure in measurements] for _ in range(self.round_count)]
        return list(map(statistics.median, zip(*rounds, strict=True)))

    def get_cached_directory(self, name: str, populate: Callable[[Path], object]) -> Path:
        """Return `name` in `work_directory`, calling `populate` on it unless a run already has."""
        directory = self.work_directory / name
        completion_marker = self.work_directory / f"{name}.done"
        if not completion_marker.exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir(parents=True)
            populate(directory)
            completion_marker.touch()
        return directory

    def create_workspace(self, workspace: Path) -> float:
        """Replace `workspace` by a new one that has the images, and return the seconds taken."""
        shutil.rmtree(workspace, ignore_errors=True)
        options = [f"--groups={self.leaf_id_path}"] if self.leaf_id_path else []
        init = run_command(workspace, "plantlab", "init")
        add = run_command(workspace, "plantlab", "data", "add", self.image_directory, *options)
        return init.seconds + add.seconds

    def copy_workspace(self, workspace: Path) -> None:
        """Replace `workspace` by a copy of one that has only the images."""
        shutil.rmtree(workspace, ignore_errors=True)
        template = self.get_cached_directory("template", self.create_workspace)
        shutil.copytree(template, workspace, symlinks=True)

    def get_split_directory(self) -> Path:
        """Return plantlab's splits as `<split>/<class>/` directories, for `ImageFolder`."""

        def link_images(directory: Path) -> None:
            workspace = self.get_cached_directory("dataset", self.copy_workspace)
            table = run_command(workspace, "plantlab", "data", "list").stdout
            for index, row in enumerate(csv.DictReader(table.splitlines())):
                image_path = self.image_directory / row["path"]
                class_directory = directory / row["split"] / row["label"]
                class_directory.mkdir(parents=True, exist_ok=True)
                (class_directory / f"{index}{image_path.suffix}").symlink_to(image_path)

        return self.get_cached_directory("splits", link_images)
