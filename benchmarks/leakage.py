"""Measure the fraction of held-out images whose leaf, or a near-duplicate, is in training.

    python -m benchmarks.leakage leaves DIRECTORY LEAVES.csv
    python -m benchmarks.leakage small DIRECTORY LEAVES.csv [--classes NAME...] [--seeds N...]
    python -m benchmarks.leakage augmented DIRECTORY
    python -m benchmarks.leakage copies DIRECTORY

LEAVES.csv has the columns `path`, relative to DIRECTORY, and `leaf`. `small` samples datasets of a
few leaves per class, and splits them without ids. `augmented` takes Kaggle's augmented
PlantVillage, whose file names identify each original. `copies` transforms images itself, and
measures the recall of near-duplicate detection.
"""

import argparse
import csv
import io
import random
import re
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from benchmarks.small_datasets import Scenario, list_leaves, sample_dataset
from plantmodels.common.parallel import map_in_threads
from plantmodels.data.cache import PixelCache
from plantmodels.data.config import DataConfig
from plantmodels.data.deduplication.matches import find_matches
from plantmodels.data.deduplication.signatures import compute_signature
from plantmodels.data.ingestion import ingest_images
from plantmodels.data.labels.annotation_files import AnnotationFile
from plantmodels.data.labels.collection import collect_annotations
from plantmodels.data.manifest import EXCLUDED, SPLITS, Manifest
from plantmodels.data.sources import Source, create_directory_source, is_image_path
from plantmodels.data.splitting.overlays import apply_overlay
from plantmodels.data.store import DatasetStore

RNG = random.Random(0)
HELD_OUT_SPLITS = SPLITS[1:]
AUGMENTATION_SUFFIX_PATTERN = re.compile(r"_(flip..|\d+deg|new30degFlipLR)$")
COPIES_PER_TRANSFORM = 100
SCENARIOS = {
    "original names, scattered leaves": Scenario(is_renumbered=False, is_one_session=False),
    "original names": Scenario(is_renumbered=False),
    "original names, times": Scenario(is_renumbered=False, has_times=True),
    "renumbered, scattered leaves": Scenario(is_one_session=False),
    "renumbered": Scenario(),
    "renumbered, times": Scenario(has_times=True),
    "renumbered, 2 to 8 shots": Scenario(shot_range=(2, 8)),
    "renumbered, 5 leaves": Scenario(leaf_count=5),
    "renumbered, 15 leaves": Scenario(leaf_count=15),
    "renumbered, 30 leaves": Scenario(leaf_count=30),
    "renumbered, 20 leaves shot once": Scenario(leaf_count=20, shot_range=(1, 1)),
    "renumbered, test directory drawn by leaf": Scenario(test_unit="leaf"),
    "renumbered, test directory drawn by photo": Scenario(test_unit="photo"),
}


def rotate_randomly(image: Image.Image, expand: bool = False) -> Image.Image:
    """Rotate `image` by a uniform angle. With `expand`, the canvas grows to fit the corners."""
    return image.rotate(RNG.uniform(0, 360), expand=expand)


TRANSFORMS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "shrunk to 80 px": lambda image: image.resize((80, 80)),
    "stretched and flipped": lambda image: ImageOps.flip(image.resize((400, 225))),
    "rotated": rotate_randomly,
    "rotated whole, mirrored": lambda image: ImageOps.mirror(rotate_randomly(image, expand=True)),
    "rotated, brightened": lambda image: ImageEnhance.Brightness(rotate_randomly(image)).enhance(
        1.3
    ),
    "cropped to 75%": lambda image: image.crop(
        (0, image.height // 4, 3 * image.width // 4, image.height)
    ),
}


def split_source(source: Source, group_file: AnnotationFile | None = None) -> Manifest:
    """Ingest `source` into a temporary dataset with the default configuration."""
    config = DataConfig()
    annotations = collect_annotations(source, Manifest([]), config, groups=group_file)
    with tempfile.TemporaryDirectory() as temporary_directory:
        store = DatasetStore(Path(temporary_directory, "dataset"))
        cache = PixelCache(store, Path(temporary_directory))
        return ingest_images(source, annotations, cache, config.split).manifest


def randomize_file_names(source: Source, leaf_ids: dict[str, str]) -> tuple[Source, dict[str, str]]:
    """Return `source` with random file names, and `leaf_ids` keyed by the new paths."""
    new_paths = {
        path: f"{path.rpartition('/')[0]}/{RNG.randrange(10**9)}.jpg" for path in source.files
    }
    files = {new_paths[path]: reader for path, reader in source.files.items()}
    new_leaf_ids = {new_paths[path]: leaf_id for path, leaf_id in leaf_ids.items()}
    return replace(source, files=files), new_leaf_ids


def compute_max_stratification_error(manifest: Manifest) -> float:
    """Return the largest deviation of a class's fraction in a split from the configured one."""
    class_sizes = Counter(record.label for record in manifest.records if record.split != EXCLUDED)
    errors = []
    for split in SPLITS:
        target_fraction = getattr(DataConfig().split, split)
        if not target_fraction:
            continue
        counts = Counter(record.label for record in manifest.get_split(split))
        for label, class_size in class_sizes.items():
            errors.append(abs(counts[label] / class_size - target_fraction))
    return max(errors)


def print_leakage(title: str, manifest: Manifest, leaf_ids: dict[str, str]) -> None:
    """Print each held-out split's fraction of images whose true leaf id is also in training."""
    training_ids = {leaf_ids.get(record.path) for record in manifest.get_split("train")}
    cells = []
    for split in HELD_OUT_SPLITS:
        paths = [record.path for record in manifest.get_split(split)]
        if paths:
            is_leaked = [leaf_ids[path] in training_ids for path in paths if path in leaf_ids]
            cells.append(f"{split} {np.mean(is_leaked):.1%}")
    if not manifest.overlay_name:
        error = compute_max_stratification_error(manifest)
        cells.append(f"worst class {100 * error:.1f} points from its target fraction")
        cells.append(f"{len(manifest.get_split(EXCLUDED))} excluded")
    print(f"{title}: {', '.join(cells)}", flush=True)


def measure_leakage_without_ids(source: Source, leaf_ids: dict[str, str]) -> None:
    """Print the leakage with the original file names, with random ones, and of a random split."""
    manifest = split_source(source)
    print_leakage("as named", manifest, leaf_ids)
    renamed_source, renamed_leaf_ids = randomize_file_names(source, leaf_ids)
    print_leakage("renamed at random", split_source(renamed_source), renamed_leaf_ids)
    print_leakage("a random split", apply_overlay(manifest, "random-7-1-2"), leaf_ids)


def measure_small_datasets(
    source: Source, leaves_by_class: dict[str, list[list[str]]], seeds: list[int]
) -> None:
    """Print each scenario's held-out images that show a training leaf, and its split sizes."""
    for title, scenario in SCENARIOS.items():
        leak_fractions = []
        split_counts: Counter[str] = Counter()
        moved_count = 0
        for seed in seeds:
            dataset, leaf_ids = sample_dataset(source, leaves_by_class, scenario, seed)
            manifest = split_source(dataset)
            manifest.validate_trainable()
            training_records = manifest.get_split("train")
            training_ids = {leaf_ids[record.path] for record in training_records}
            is_leaked = [
                leaf_ids[record.path] in training_ids
                for record in manifest.records
                if record.split in HELD_OUT_SPLITS
            ]
            leak_fractions.append(np.mean(is_leaked))
            split_counts += manifest.count_by_split()
            moved_count += sum("test" in record.supplied_splits for record in training_records)
        sizes = ", ".join(
            f"{split_counts[split] / split_counts.total():.0%} {split}"
            for split in (*SPLITS, EXCLUDED)
        )
        print(
            f"{title}: {np.mean(leak_fractions):.1%} leak, at worst {max(leak_fractions):.1%}; "
            f"{sizes}; {moved_count} test images in training",
            flush=True,
        )


def measure_duplicate_recall(source: Source) -> None:
    """Add transformed copies of random images, and print how many are matched to the original."""
    images = [read_file() for path, read_file in source.files.items() if is_image_path(path)]
    transform_names = list(TRANSFORMS) * COPIES_PER_TRANSFORM
    original_indices = RNG.sample(range(len(images)), len(transform_names))
    names_by_pair = {}
    for original_index, name in zip(original_indices, transform_names, strict=True):
        original = Image.open(io.BytesIO(images[original_index])).convert("RGB")
        buffer = io.BytesIO()
        TRANSFORMS[name](original).save(buffer, "JPEG")
        names_by_pair[frozenset((original_index, len(images)))] = name
        images.append(buffer.getvalue())
    signatures = list(map_in_threads(compute_signature, images))
    matches = find_matches(signatures, np.arange(len(images)))
    detected_pairs = {frozenset((match.first, match.second)) for match in matches if match.is_copy}
    detected_counts = Counter(
        name for pair, name in names_by_pair.items() if pair in detected_pairs
    )
    for name in TRANSFORMS:
        print(f"{name}: {detected_counts[name]} of {COPIES_PER_TRANSFORM}")


def read_leaf_ids(path: Path) -> dict[str, str]:
    """Return the `leaf` column of the CSV file at `path`, keyed by its `path` column."""
    with path.open() as file:
        return {row["path"]: row["leaf"] for row in csv.DictReader(file)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["leaves", "small", "augmented", "copies"])
    parser.add_argument("directory", type=Path)
    parser.add_argument("leaves", type=Path, nargs="?")
    parser.add_argument("--classes", nargs="+", help="for `small`; by default, all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[100, 101, 102], help="for `small`")
    options = parser.parse_args()
    if options.mode in ("leaves", "small") and not options.leaves:
        parser.error(f"the mode '{options.mode}' needs LEAVES.csv")
    source = create_directory_source(options.directory)
    if options.mode == "copies":
        measure_duplicate_recall(source)
    elif options.mode == "small":
        leaves_by_class = list_leaves(read_leaf_ids(options.leaves))
        selected = {name: leaves_by_class[name] for name in options.classes or leaves_by_class}
        measure_small_datasets(source, selected, options.seeds)
    elif options.mode == "leaves":
        leaf_ids = read_leaf_ids(options.leaves)
        group_file = AnnotationFile("ids.csv", options.leaves.read_bytes())
        print_leakage("with ids", split_source(source, group_file), leaf_ids)
        measure_leakage_without_ids(source, leaf_ids)
    else:
        original_names = {
            path: AUGMENTATION_SUFFIX_PATTERN.sub("", Path(path).stem) for path in source.files
        }
        measure_leakage_without_ids(source, original_names)


if __name__ == "__main__":
    main()
