"""The latency of the interactive commands, and that of the data commands at two dataset sizes."""

import shutil
from functools import partial
from pathlib import Path

from benchmarks.harness import BenchmarkHarness, format_verdict, run_command
from benchmarks.images import copy_images, list_images
from benchmarks.trained_models import get_trained_workspace

TARGET_SECONDS = {"--help": 0.5, "status": 3, "data list": 3, "models": 3}


def time_command(workspace: Path, command: str, *arguments: object) -> float:
    """Return the seconds that `plantlab <command> <arguments>` takes in `workspace`."""
    return run_command(workspace, "plantlab", *command.split(), *arguments).seconds


def time_data_commands(image_paths: list[Path], directory: Path) -> dict[str, float]:
    """Return the seconds of each data command, on a new dataset of `image_paths` in `directory`."""
    shutil.rmtree(directory, ignore_errors=True)
    source = copy_images(image_paths, directory / "source")
    workspace = directory / "workspace"
    first_image = source / image_paths[0].parent.name / image_paths[0].name
    last_image = source / image_paths[-1].parent.name / image_paths[-1].name
    seconds = {
        "init": time_command(workspace, "init"),
        "data add": time_command(workspace, "data add", source),
    }
    version_table = run_command(workspace, "plantlab", "data", "versions").stdout
    version = version_table.split()[1].partition(",")[0]
    arguments_by_command: dict[str, list[object]] = {
        "data list": [],
        "data versions": [],
        "data report": [],
        "data checkout": [version, directory / "copy"],
        "data relabel": [first_image, f"--to={last_image.parent.name}"],
        "data remove": [last_image],
    }
    for command, arguments in arguments_by_command.items():
        seconds[command] = time_command(workspace, command, *arguments)
    return seconds


def run_benchmark(harness: BenchmarkHarness) -> None:
    """Print the interactive commands' times, then the data commands' on a tenth and on all."""
    workspace = get_trained_workspace(harness, "default")
    measurements = [partial(time_command, workspace, command) for command in TARGET_SECONDS]
    medians = harness.measure_interleaved(*measurements)
    for (command, target), seconds in zip(TARGET_SECONDS.items(), medians, strict=True):
        verdict = format_verdict(seconds <= target)
        print(f"plantlab {command}: {seconds:.2f} s, target {target} s {verdict}.", flush=True)

    all_paths = list_images(harness.image_directory)
    subset_paths = all_paths[::10]
    directory = harness.work_directory / "commands"
    subset_seconds = time_data_commands(subset_paths, directory)
    full_seconds = time_data_commands(all_paths, directory)
    for command in subset_seconds:
        print(
            f"plantlab {command}: {subset_seconds[command]:.1f} s on {len(subset_paths)} images, "
            f"{full_seconds[command]:.1f} s on {len(all_paths)}."
        )
