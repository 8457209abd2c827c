"""Time each command that trains or predicts, with networks so small that plantlab's own work shows.

    python -m benchmarks.scaling WORKSPACE DIRECTORY

WORKSPACE has the images of DIRECTORY as its dataset. The commands add models and dataset versions
to it. Every run has the same number of steps, whatever the size of the dataset.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.datasets import write_collages
from benchmarks.harness import clear_service_variables, format_set_options, run_command
from benchmarks.images import copy_images, list_images

TRAINED_IMAGE_COUNT = 4000
NEW_IMAGE_COUNT = 100
SAMPLE_STRIDE = 10  # `predict` and `evaluate` read every tenth image
TINY_NETWORK_OVERRIDES = (
    "networks.ea-hfa.backbone=test_resnet",
    "train.image_size=32",
    "train.epochs=1",
    "retrain.settle=0s",
)
SWEEP_OVERRIDES = ("sweep.trials=2", "sweep.finalists=1", "sweep.seeds=[42]", "sweep.budget=none")


def list_commands(image_count: int, sample_directory: Path) -> list[list[object]]:
    """Return the arguments of each command, in an order in which each has its inputs."""
    passes = f"train.passes={TRAINED_IMAGE_COUNT / image_count:.4f}"
    options = ["--preset=debug", *format_set_options(*TINY_NETWORK_OVERRIDES, passes)]
    return [
        ["train", *options],
        ["status"],
        ["predict", sample_directory],
        ["evaluate", sample_directory],
        ["export", sample_directory.with_name("export")],
        ["retrain", "--accept", *options],
        ["distill", *options],
        ["sweep", *options, *format_set_options(*SWEEP_OVERRIDES)],
        ["study", "networks", *options, *format_set_options(*SWEEP_OVERRIDES)],
    ]


def ensure_champion(workspace: Path) -> None:
    """Promote version 1, if the gate has rejected so small a network."""
    if "champion" not in run_command(workspace, "plantlab", "models").stdout:
        run_command(workspace, "plantlab", "promote", 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--commands", nargs="+", help="by default, all")
    options = parser.parse_args()
    clear_service_variables()
    image_paths = list_images(options.directory)
    with tempfile.TemporaryDirectory() as temporary_directory:
        sample_directory = Path(temporary_directory, "sample")
        copy_images(image_paths[::SAMPLE_STRIDE], sample_directory)
        for arguments in list_commands(len(image_paths), sample_directory):
            name = arguments[0]
            if options.commands and name not in options.commands:
                continue
            if name == "retrain":
                write_collages(image_paths, NEW_IMAGE_COUNT, options.workspace / "inbox", seed=5)
            result = run_command(options.workspace, "plantlab", *arguments)
            print(f"{name}: {result.seconds:.1f} s, {result.peak_memory_gb:.1f} GB", flush=True)
            if name == "train":
                ensure_champion(options.workspace)


if __name__ == "__main__":
    main()
