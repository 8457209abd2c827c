"""Measure training and sweeps on this machine's GPU.

DIRECTORY has one subdirectory of images per class. Each row's output is saved in `--work` as it
comes. No row starts after `--minutes`, and a second command runs those that are left.
"""

import argparse
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import TextIO

import torch

from benchmarks.gpu import sharing, sweeps
from benchmarks.harness import BenchmarkHarness, clear_service_variables, describe_hardware
from benchmarks.rows import training
from plantmodels.common.gpus import diagnose_gpu

ROWS: dict[str, Callable[[BenchmarkHarness], None]] = {
    "training": training.run_benchmark,
    "fast_sweep": partial(sweeps.measure_sweep, "fast"),
    "trials": sweeps.compare_trial_rates,
    "accuracy": sweeps.measure_large_networks,
    "sharing": sharing.run_benchmark,
    "shared_sweep": partial(sweeps.measure_sweep, "shared"),
    "default_sweep": partial(sweeps.measure_sweep, "default"),
}


class _Tee:
    """Writes to the standard output and to `file`, unbuffered."""

    def __init__(self, file: TextIO) -> None:
        self._streams = (sys.stdout, file)

    def write(self, text: str) -> int:
        for stream in self._streams:
            stream.write(text)
            stream.flush()
        return len(text)

    def flush(self) -> None:
        pass


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks gpu", description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--leaves", type=Path, help="an annotation file of leaf ids")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--work", type=Path, default=Path("workspaces/gpu-benchmark"))
    options = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        parser.error(f"no GPU is usable: {diagnose_gpu()}")
    deadline = time.monotonic() + 60 * options.minutes
    clear_service_variables()
    harness = BenchmarkHarness(
        image_directory=options.directory.resolve(),
        leaf_id_path=options.leaves and options.leaves.resolve(),
        work_directory=options.work.resolve(),
        round_count=1,
    )
    result_directory = harness.work_directory / "results"
    result_directory.mkdir(parents=True, exist_ok=True)
    for row_name in options.rows:
        result_path = result_directory / f"{row_name}.txt"
        if result_path.exists():
            print(f"From {result_path}:\n{result_path.read_text()}", end="")
        elif time.monotonic() > deadline:
            print(f"No time is left for the row {row_name}; run the command again.")
        else:
            partial_path = result_path.with_suffix(".partial")
            with partial_path.open("w") as file, redirect_stdout(_Tee(file)):
                print(f"{row_name}: {describe_hardware()}")
                ROWS[row_name](harness)
            partial_path.rename(result_path)
