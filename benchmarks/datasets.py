"""Time `plantlab data add` and `dvc push` through the command line.

    python -m benchmarks.datasets DIRECTORY [--scale 10] [--rounds 2]

DIRECTORY has one subdirectory per class. The S3 comparison needs `make s3-server`.
"""

import argparse
import random
import statistics
import tempfile
from pathlib import Path

from PIL import Image

from benchmarks.harness import run_command
from benchmarks.images import copy_images, list_images
from plantmodels.common.parallel import map_in_threads
from tests.support.s3_server import BUCKET, run_s3_server

INCREMENT_IMAGE_COUNT = 100
COLLAGE_SIZE = 256
TILE_SIZE = 128


def write_collages(
    image_paths: list[Path], count: int, output_directory: Path, seed: int = 0
) -> Path:
    """Write `count` collages of four random crops: real texture, but no duplicate of an image."""

    def write_collage(index: int) -> None:
        rng = random.Random(f"{seed} {index}")
        collage = Image.new("RGB", (COLLAGE_SIZE, COLLAGE_SIZE))
        for position in ((0, 0), (TILE_SIZE, 0), (0, TILE_SIZE), (TILE_SIZE, TILE_SIZE)):
            source_path = rng.choice(image_paths)
            left = rng.randrange(COLLAGE_SIZE - TILE_SIZE)
            top = rng.randrange(COLLAGE_SIZE - TILE_SIZE)
            image = Image.open(source_path).resize((COLLAGE_SIZE, COLLAGE_SIZE))
            collage.paste(image.crop((left, top, left + TILE_SIZE, top + TILE_SIZE)), position)
        class_directory = output_directory / source_path.parent.name  # of the last tile
        class_directory.mkdir(parents=True, exist_ok=True)
        collage.save(class_directory / f"collage {seed} {index}.jpg", quality=85)

    list(map_in_threads(write_collage, range(count)))
    return output_directory


def measure_ingestion(image_directory: Path, increment_directory: Path, workspace: Path) -> float:
    """Time a first, an incremental and a repeated `data add`, and return the first's seconds."""
    run_command(workspace, "plantlab", "init")
    first_add = run_command(workspace, "plantlab", "data", "add", image_directory)
    file_count = sum(path.is_file() for path in image_directory.glob("*/*"))
    print(
        f"data add, {file_count} files: {first_add.seconds:.1f} s, "
        f"{first_add.peak_memory_gb:.2f} GB",
        flush=True,
    )
    later_sources = {
        f"{INCREMENT_IMAGE_COUNT} more": increment_directory,
        "the same again": image_directory,
    }
    for title, source in later_sources.items():
        seconds = run_command(workspace, "plantlab", "data", "add", source).seconds
        print(f"  {title}: {seconds:.1f} s", flush=True)
    return first_add.seconds


def compare_pushes(
    image_paths: list[Path], workspace: Path, baseline_workspace: Path, round_count: int
) -> None:
    """Time `dvc push` of the shards in `workspace` against that of one file per image."""
    run_command(baseline_workspace, "plantlab", "init")
    loose_directory = copy_images(image_paths, baseline_workspace / "loose")
    run_command(baseline_workspace, "dvc", "add", loose_directory)

    def time_push(directory: Path, target: str, round_index: int) -> float:
        remote = f"{directory.name}-{round_index}"
        run_command(directory, "dvc", "remote", "add", remote, f"s3://{BUCKET}/{remote}")
        return run_command(directory, "dvc", "push", "-r", remote, target).seconds

    baseline_times = []
    plantlab_times = []
    with run_s3_server():
        for round_index in range(round_count):
            baseline_times.append(time_push(baseline_workspace, "loose.dvc", round_index))
            plantlab_times.append(time_push(workspace, "ingest", round_index))
    baseline_seconds = statistics.median(baseline_times)
    plantlab_seconds = statistics.median(plantlab_times)
    print(
        f"dvc push to S3: loose files {baseline_seconds:.1f} s, plantlab {plantlab_seconds:.1f} s, "
        f"{baseline_seconds / plantlab_seconds:.1f}x"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--scale", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    image_directory = options.directory.resolve()
    image_paths = list_images(image_directory)
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        increment = write_collages(image_paths, INCREMENT_IMAGE_COUNT, root / "increment", seed=1)
        original_seconds = measure_ingestion(image_directory, increment, root / "original")
        if options.rounds:
            compare_pushes(image_paths, root / "original", root / "plain", options.rounds)
        if options.scale <= 1:
            return
        # Collages overlap far more than real images do, so the mix is timed at both sizes.
        seconds = {}
        for size, real_paths in (("small", image_paths[:: options.scale]), ("large", image_paths)):
            mix_directory = copy_images(real_paths, root / f"{size}-images")
            write_collages(real_paths, (options.scale - 1) * len(real_paths), mix_directory)
            seconds[size] = measure_ingestion(mix_directory, increment, root / size)
        print(
            f"{options.scale}x the images take {seconds['large'] / seconds['small']:.1f}x the time "
            f"of the small mix, and {seconds['large'] / original_seconds:.1f}x that of "
            f"{image_directory.name}"
        )


if __name__ == "__main__":
    main()
