"""Default runs that share a GPU: one at a time, as processes, and on the streams of one process."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

from benchmarks.harness import BenchmarkHarness
from benchmarks.settings import load_adapted_settings
from benchmarks.timed_processes import measure_groups, run_when_started, start_timed_process
from plantmodels.common.hardware import select_device
from plantmodels.common.memory import release_freed_memory
from plantmodels.training.data import load_training_data
from plantmodels.training.inputs import TrainingData
from plantmodels.training.interleaving import InterleavedRun, InterleavingCallback
from plantmodels.training.trainer import Trainer, TrainingCallback
from tasks.common.workspace import Workspace
from tasks.storage.store_selection import open_pixel_cache

RUN_COUNT = 4
# The network, whether only its head trains, and the fraction of a full run
CASES = {
    "EA-HFA's trials": ("ea-hfa", True, 0.25),
    "EA-HFA's finalists": ("ea-hfa", False, 0.5),
    "PLTransformer's trials": ("pltransformer", False, 0.25),
}


def time_cases(workspace: Path, thread_count: int) -> None:
    """For each case, warm up, wait for the parent, and print the seconds of `thread_count` runs."""
    cache = open_pixel_cache(Workspace(workspace))
    settings = load_adapted_settings(workspace, "default", ["train.gpu_fast_paths=true"])
    device = select_device()
    torch.set_num_threads(max(1, torch.get_num_threads() // RUN_COUNT))

    def train_run(case_name: str, duration_scale: float = 1) -> TrainingData:
        network, is_head_only, fraction = CASES[case_name]
        config = settings.run_configs[network]
        training = config.training.scale_duration(fraction * duration_scale)
        with InterleavedRun(device) as run:
            data = load_training_data(cache, cache.store.load_manifest().id, training)
            config = config.apply_overrides(epochs=training.epochs, passes=training.passes)
            callback = InterleavingCallback(run, TrainingCallback())
            Trainer(config, data, device, is_head_only=is_head_only).fit(callback)
        return data

    def time_runs(case_name: str) -> float:
        start_time = time.perf_counter()
        with ThreadPoolExecutor(thread_count) as pool:
            list(pool.map(train_run, [case_name] * thread_count))
        return time.perf_counter() - start_time

    release_freed_memory()  # as a Ray worker does, so that later collections are short
    for case_name in CASES:
        preloaded_data = train_run(case_name, 0.1)  # noqa: F841 (the next runs share it)
        run_when_started(partial(time_runs, case_name))


def run_benchmark(harness: BenchmarkHarness) -> None:
    """Print the seconds that `RUN_COUNT` runs take in each way."""
    workspace = harness.get_cached_directory("dataset", harness.copy_workspace)
    with ExitStack() as stack:
        *separate, interleaved = (
            stack.enter_context(start_timed_process(workspace, __name__, workspace, thread_count))
            for thread_count in [1] * (1 + RUN_COUNT) + [RUN_COUNT]
        )
        for case_name in CASES:
            seconds = measure_groups([separate[:1], separate[1:], [interleaved]])
            print(
                f"{RUN_COUNT} of {case_name}: {RUN_COUNT * seconds[0]:.1f} s one at a time, "
                f"{seconds[1]:.1f} s as processes, {seconds[2]:.1f} s on streams."
            )


if __name__ == "__main__":
    time_cases(Path(sys.argv[1]), int(sys.argv[2]))
