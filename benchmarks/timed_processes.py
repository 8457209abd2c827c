"""Subprocesses that prepare concurrently, and are timed only when their parent says so."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from benchmarks.harness import create_environment

RESULT_PREFIX = "benchmark result: "


def run_when_started(measure: Callable[[], float]) -> None:
    """In a subprocess: report readiness, wait, send the result of `measure`, and wait again."""
    print(RESULT_PREFIX, 0, flush=True)
    input()
    print(RESULT_PREFIX, measure(), flush=True)
    input()


class TimedProcess:
    """The parent's end of `run_when_started`."""

    def __init__(self, process: subprocess.Popen[str], stderr: IO[str]) -> None:
        self._process = process
        self._stderr = stderr

    def read_result(self) -> float:
        """Wait for the next value that the process sends; exit if it has failed."""
        for line in self._process.stdout:
            if line.startswith(RESULT_PREFIX):
                return float(line.removeprefix(RESULT_PREFIX))
        self._stderr.seek(0)
        raise SystemExit(self._stderr.read())

    def resume(self) -> None:
        """End the process's current wait."""
        print(file=self._process.stdin, flush=True)


def measure_groups(groups: Sequence[Sequence[TimedProcess]]) -> list[float]:
    """Once all processes are ready, run one group at a time, and return each one's maximum."""
    processes = [process for group in groups for process in group]
    for process in processes:
        process.read_result()
    results = []
    for group in groups:
        for process in group:
            process.resume()
        results.append(max(process.read_result() for process in group))
    for process in processes:
        process.resume()
    return results


@contextmanager
def start_timed_process(
    working_directory: Path, module_name: str, *arguments: object, **variables: str
) -> Iterator[TimedProcess]:
    """Run a module of `benchmarks` that calls `run_when_started`, and stop it on exit."""
    working_directory.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryFile("w+") as stderr,
        subprocess.Popen(
            [sys.executable, "-m", module_name, *map(str, arguments)],
            cwd=working_directory,
            env=create_environment(variables),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        ) as process,
    ):
        try:
            yield TimedProcess(process, stderr)
        finally:
            process.terminate()
