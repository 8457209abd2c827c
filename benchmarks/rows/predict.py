"""End-to-end time of `plantlab predict` against a plain script, on small and on large images."""

import csv
import random
from functools import partial
from pathlib import Path

from PIL import Image

from benchmarks.harness import BenchmarkHarness, print_comparison, run_command
from benchmarks.images import copy_images, list_images
from benchmarks.trained_models import MODEL_OPTIONS, get_fastest_export, get_trained_workspace

SMALL_IMAGE_COUNT = 1000
LARGE_IMAGE_COUNT = 100
TARGET_SPEEDUP = 3
MOSAIC_WIDTH = 4000
MOSAIC_HEIGHT = 3000
TILE_SIZE = 250
MAX_TILE_COUNT = 300


def write_mosaics(image_paths: list[Path], output_directory: Path) -> None:
    """Write 12-megapixel mosaics, which decode as slowly as camera JPEGs. Upscales would not."""
    tiles = [
        Image.open(path).convert("RGB").resize((TILE_SIZE, TILE_SIZE))
        for path in image_paths[:MAX_TILE_COUNT]
    ]
    rng = random.Random(0)
    mosaic = Image.new("RGB", (MOSAIC_WIDTH, MOSAIC_HEIGHT))
    class_directory = output_directory / "mosaics"
    class_directory.mkdir()
    for index in range(LARGE_IMAGE_COUNT):
        for left in range(0, MOSAIC_WIDTH, TILE_SIZE):
            for top in range(0, MOSAIC_HEIGHT, TILE_SIZE):
                mosaic.paste(rng.choice(tiles), (left, top))
        mosaic.save(class_directory / f"{index}.jpg", quality=90)


def compare_commands(
    harness: BenchmarkHarness, model_name: str, input_title: str, image_directory: Path
) -> None:
    """Print the time of both `predict` backends against the script, and their label agreement."""
    workspace = get_trained_workspace(harness, model_name)
    commands = {
        "script": ["benchmarks.plain.predict", "saved"],
        "predict": ["plantlab", "predict"],
        "predict --onnx": ["plantlab", "predict", f"--onnx={get_fastest_export(workspace)}"],
    }
    predictions: dict[str, set[tuple[str, str]]] = {}

    def time_prediction(name: str) -> float:
        program, *arguments = commands[name]
        result = run_command(workspace, program, *arguments, image_directory)
        rows = csv.DictReader(result.stdout.splitlines())
        predictions[name] = {(row["path"], row["label"]) for row in rows}
        return result.seconds

    medians = harness.measure_interleaved(*(partial(time_prediction, name) for name in commands))
    seconds_by_name = dict(zip(commands, medians, strict=True))
    baseline_seconds = seconds_by_name.pop("script")
    for name, seconds in seconds_by_name.items():
        agreement = len(predictions[name] & predictions["script"]) / len(predictions["script"])
        title = f"{name}, {model_name}, {input_title}"
        note = f"{agreement:.1%} of labels agree."
        print_comparison(title, baseline_seconds, seconds, "s", TARGET_SPEEDUP, note)


def run_benchmark(harness: BenchmarkHarness) -> None:
    """Compare the commands for every model, on a sample of the images and on mosaics of it."""
    all_paths = list_images(harness.image_directory)
    image_paths = random.Random(0).sample(all_paths, min(SMALL_IMAGE_COUNT, len(all_paths)))
    input_directories = {
        f"{len(image_paths)} images": harness.get_cached_directory(
            "small-photos", partial(copy_images, image_paths)
        ),
        f"{LARGE_IMAGE_COUNT} of 12 megapixels": harness.get_cached_directory(
            "large-photos", partial(write_mosaics, image_paths)
        ),
    }
    for model_name in MODEL_OPTIONS:
        for input_title, directory in input_directories.items():
            compare_commands(harness, model_name, input_title, directory)
