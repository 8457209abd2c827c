"""CPU and wall time alone and beside two busy processes, with default and limited spin-waiting.

    python -m benchmarks.contention DIRECTORY

DIRECTORY has one subdirectory per class. Run it on an idle machine. It pins itself, and so the
workloads and the busy processes, to two cores.
"""

import argparse
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.request import ProxyHandler, build_opener

import psutil

from benchmarks.harness import REPOSITORY_ROOT, clear_service_variables, format_verdict
from benchmarks.images import copy_images, list_images
from plantmodels.common.memory import MALLOC_TUNING_VARIABLES
from plantmodels.common.threads import get_wait_variables

# What each library does when its variables are unset.
LIBRARY_DEFAULTS = {
    "OMP_NUM_THREADS": "2",  # one for each core
    "GOMP_SPINCOUNT": "300000",
    "OPENBLAS_THREAD_TIMEOUT": "28",
    "OPENCV_THREAD_POOL_ACTIVE_WAIT_WORKER": "2000",
    "OPENCV_THREAD_POOL_ACTIVE_WAIT_MAIN": "10000",
}
MAX_CPU_RATIO = 1.3
IMAGE_COUNT = 150
REQUEST_COUNT = 20
STEP_COUNT = 2
PLANTLAB_COMMAND = [sys.executable, "-c", "from plantlab.cli import main; main()"]
TRAINER_COMMAND = [sys.executable, "-m", "benchmarks.contention_models"]

Variables = dict[str, str]


class Timing(NamedTuple):
    """The cost of one measurement."""

    cpu_seconds: float
    wall_seconds: float


Measurement = Callable[[], Timing]
Workload = Callable[[Variables], AbstractContextManager[Measurement]]


@contextmanager
def start_process(
    command: list[str], directory: Path, variables: Variables
) -> Iterator[subprocess.Popen[str]]:
    """Run `command` in the background until the block ends."""
    with subprocess.Popen(
        command,
        cwd=directory,
        env=os.environ | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def start_server(workspace: Path, variables: Variables) -> Iterator[tuple[int, str]]:
    """Run `plantlab serve` on a free port until the block ends, and yield its pid and URL."""
    with start_process([*PLANTLAB_COMMAND, "serve", "--port=0"], workspace, variables) as server:
        first_line = server.stdout.readline()
        url_match = re.search(r"http://\S+", first_line)
        if not url_match:
            raise SystemExit(f"plantlab serve printed no URL: {first_line!r}")
        yield server.pid, url_match[0]


def time_command(command: list[str], directory: Path, variables: Variables) -> Timing:
    """Run `command`, and return its cost with start-up and child processes included."""
    start_cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    start_time = time.perf_counter()
    result = subprocess.run(
        command, cwd=directory, env=os.environ | variables, capture_output=True, text=True
    )
    if result.returncode:
        raise SystemExit(result.stderr)
    cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_cpu
    return Timing(cpu_seconds, time.perf_counter() - start_time)


def time_operation(pid: int, operation: Callable[[], object]) -> Timing:
    """Call `operation`, and return what it cost the running process `pid`."""
    process = psutil.Process(pid)
    start_cpu = sum(process.cpu_times()[:2])
    start_time = time.perf_counter()
    operation()
    return Timing(sum(process.cpu_times()[:2]) - start_cpu, time.perf_counter() - start_time)


@contextmanager
def open_server(workspace: Path, variables: Variables) -> Iterator[Measurement]:
    """Yield a measurement of `REQUEST_COUNT` requests to a warmed-up `plantlab serve`."""
    images = [path.read_bytes() for path in list_images(workspace / "images")[:REQUEST_COUNT]]
    with start_server(workspace, variables) as (pid, url):
        opener = build_opener(ProxyHandler({}))

        def post_images(count: int) -> None:
            for image in images[:count]:
                opener.open(f"{url}/predict", image).read()

        post_images(2)
        yield partial(time_operation, pid, partial(post_images, REQUEST_COUNT))


@contextmanager
def open_prediction(
    workspace: Path, options: list[str], variables: Variables
) -> Iterator[Measurement]:
    """Yield a measurement of `plantlab predict` with `options`."""
    yield partial(
        time_command, [*PLANTLAB_COMMAND, "predict", "images", *options], workspace, variables
    )


@contextmanager
def open_ingestion(workspace: Path, variables: Variables) -> Iterator[Measurement]:
    """Yield a measurement of `plantlab data add` into a new workspace."""

    def add_images() -> Timing:
        directory = Path(tempfile.mkdtemp(dir=workspace.parent))
        time_command([*PLANTLAB_COMMAND, "init"], directory, variables)
        command = [*PLANTLAB_COMMAND, "data", "add", str(workspace / "images")]
        return time_command(command, directory, variables)

    yield add_images


@contextmanager
def open_trainer(workspace: Path, network: str, variables: Variables) -> Iterator[Measurement]:
    """Yield a measurement of `STEP_COUNT` training steps of `network`, after a warm-up step."""
    command = [*TRAINER_COMMAND, "train", network]
    with start_process(command, workspace, variables | MALLOC_TUNING_VARIABLES) as trainer:

        def run_steps(count: int) -> None:
            print(count, file=trainer.stdin, flush=True)
            line = trainer.stdout.readline()
            if line != "done\n":
                raise SystemExit(line + trainer.stdout.read())

        run_steps(1)
        yield partial(time_operation, trainer.pid, partial(run_steps, STEP_COUNT))


def print_row(name: str, measure: Measurement) -> None:
    """Measure alone and then beside two busy processes, and print a Markdown row."""
    alone = measure()
    with ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(start_process([sys.executable, "-c", "while 1: 0"], Path(), {}))
        contended = measure()
    ratio = contended.cpu_seconds / alone.cpu_seconds
    cells = " | ".join(f"{seconds:.2f}" for seconds in (*alone, *contended))
    verdict = format_verdict(ratio <= MAX_CPU_RATIO)
    print(f"| {name} | {cells} | {ratio:.2f} {verdict} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--only", default="", help="run the workloads whose name has this text")
    options = parser.parse_args()
    clear_service_variables()
    limited_wait_variables = {name: os.environ.pop(name) for name in get_wait_variables()}
    wait_policies = {"library defaults": LIBRARY_DEFAULTS, "plantlab": limited_wait_variables}
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    os.environ["PYTHONPATH"] = str(REPOSITORY_ROOT)
    with tempfile.TemporaryDirectory() as temporary_directory:
        workspace = Path(temporary_directory, "workspace")
        image_paths = list_images(options.directory)
        stride = max(1, len(image_paths) // IMAGE_COUNT)
        copy_images(image_paths[::stride][:IMAGE_COUNT], workspace / "images")
        time_command([*TRAINER_COMMAND, "register", "ea-hfa"], workspace, {})
        workloads: dict[str, Workload] = {
            f"serve, {REQUEST_COUNT} requests": partial(open_server, workspace),
            "predict": partial(open_prediction, workspace, []),
            "predict --onnx": partial(open_prediction, workspace, ["--onnx=model.onnx"]),
            "data add": partial(open_ingestion, workspace),
        }
        for network in ("ea-hfa", "pltransformer"):
            workloads[f"{network}, {STEP_COUNT} steps"] = partial(open_trainer, workspace, network)
        print(
            "| Workload | Waits | Alone: CPU s | Wall s | Contended: CPU s | Wall s | CPU ratio |"
        )
        print("|---" * 7 + "|")
        for name, open_workload in workloads.items():
            if options.only not in name:
                continue
            for policy_name, variables in wait_policies.items():
                with open_workload(variables) as measure:
                    print_row(f"{name} | {policy_name}", measure)


if __name__ == "__main__":
    main()
