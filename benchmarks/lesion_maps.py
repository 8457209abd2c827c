"""Measure lesion maps against the masks of `coffee-lesions`, which no probe is fitted to.

    python -m benchmarks.lesion_maps DATA_DIRECTORY

`DATA_DIRECTORY` holds `coffee-lesions`, `coffee-leaves` and `tomato-lab`. A probe reads only the
backbone's features, so no classifier is trained. The method's constants were chosen on the
selection half; the report half is the default.
"""

import argparse
import csv
import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from plantmodels.config import DecodeSpec
from plantmodels.data.decoding.decoder import decode_square
from plantmodels.data.manifest import ImageRecord
from plantmodels.data.preprocessing import Preprocessing
from plantmodels.data.sources import is_image_path
from plantmodels.evaluation.lesion_fitting import fit_probe_to_images, select_probe_records
from plantmodels.evaluation.lesion_maps import (
    compute_lesion_map,
    compute_patch_scores,
    convert_to_map,
    decode_working_image,
)
from plantmodels.evaluation.lesion_metrics import PixelAveragePrecision, compute_color_index_map
from plantmodels.inference.trained_model import TrainedModel
from plantmodels.networks.registry import create_model

IMAGE_SIZE = 224
LESION_MASK_VALUE = 255
BRIGHT_VALUE = 64
HALVES = {"selection": slice(0, None, 2), "report": slice(1, None, 2)}


def create_backbone_model(backbone: str) -> TrainedModel:
    """Return EA-HFA with a pretrained `backbone` and an untrained head."""
    network = create_model("ea-hfa", 2, True, IMAGE_SIZE, backbone=backbone, width=8)
    decode_spec = DecodeSpec(IMAGE_SIZE, "whole")
    preprocessing = Preprocessing(decode_spec, IMAGE_SIZE, network.input_mean, network.input_std)
    return TrainedModel("ea-hfa", {}, ["0", "1"], preprocessing, network)


def list_every_third_image(directory: Path) -> list[Path]:
    """Return every third image under `directory`, in a seeded random order."""
    paths = sorted(path for path in directory.rglob("*.*") if is_image_path(path.name))[::3]
    random.Random(0).shuffle(paths)
    return paths


def load_coffee_labels(data_directory: Path) -> dict[Path, str]:
    """Return the class of the `coffee-leaves` images whose leaf is not in `coffee-lesions`."""
    with (data_directory / "coffee-leaves" / "dataset.csv").open() as file:
        labels = {row["id"]: row["predominant_stress"] for row in csv.DictReader(file)}
    masked_ids = {path.stem for path in (data_directory / "coffee-lesions" / "masks").iterdir()}
    paths = list_every_third_image(data_directory / "coffee-leaves")
    return {path: labels[path.stem] for path in paths if path.stem not in masked_ids}


def fit_probe(
    model: TrainedModel, labels: dict[Path, str], healthy_classes: list[str]
) -> TrainedModel:
    """Return `model` with a probe that is fitted to a sample of `labels`, as in a flow."""
    paths = {str(path): path for path in labels}
    records = [ImageRecord(name, "", "", labels[path], "lab") for name, path in paths.items()]
    records = select_probe_records(records, healthy_classes)
    pixels = [
        decode_square(paths[record.sha256].read_bytes(), model.decode_spec) for record in records
    ]
    is_healthy = [record.label in healthy_classes for record in records]
    return replace(model, lesion_probe=fit_probe_to_images(model, pixels, is_healthy))


def compute_probe_map(model: TrainedModel, data: bytes) -> np.ndarray:
    """Return the probe's lesion scores alone, upsampled bilinearly."""
    image, full_size = decode_working_image(data)
    return convert_to_map(compute_patch_scores(model, image)[..., 1], full_size)


def print_scores(
    name: str, compute_map: Callable[[bytes], np.ndarray], mask_paths: list[Path]
) -> None:
    """Print a table row: both average precisions, and the bright part of lesion-free images."""
    precision = PixelAveragePrecision()
    bright_fractions = []
    for mask_path in mask_paths:
        image_path = mask_path.parents[1] / "images" / f"{mask_path.stem}.jpg"
        lesion_map = compute_map(image_path.read_bytes())
        is_lesion = np.asarray(Image.open(mask_path)) == LESION_MASK_VALUE
        precision.add_image(lesion_map, is_lesion)
        if not is_lesion.any():
            bright_fractions.append((lesion_map >= BRIGHT_VALUE).mean())
    print(
        f"| {name} | {precision.pooled:.3f} | {precision.image_mean:.3f} "
        f"| {np.mean(bright_fractions):.2%} |",
        flush=True,
    )


def main() -> None:
    """Print one row for each method."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--backbone", default="vit_small_patch14_dinov2.lvd142m")
    parser.add_argument("--half", choices=HALVES, default="report")
    parser.add_argument("--feature-cache", type=Path, help="a directory to reuse between runs")
    options = parser.parse_args()

    model = create_backbone_model(options.backbone)
    if options.feature_cache:
        model = model.attach_feature_cache(options.feature_cache)
    coffee_labels = load_coffee_labels(options.data_directory)
    tomato_paths = list_every_third_image(options.data_directory / "tomato-lab")
    tomato_labels = {path: path.parent.name for path in tomato_paths}
    coffee_model = fit_probe(model, coffee_labels, ["0"])
    methods: dict[str, Callable[[bytes], np.ndarray]] = {
        "The color index 2R-G-B": compute_color_index_map,
        "Color alone": partial(compute_lesion_map, None),
        "The probe alone": partial(compute_probe_map, coffee_model),
        "Color and probe": partial(compute_lesion_map, coffee_model),
        "With no healthy class": partial(compute_lesion_map, fit_probe(model, coffee_labels, [])),
        "With a probe fitted to tomato": partial(
            compute_lesion_map, fit_probe(model, tomato_labels, ["Tomato_healthy"])
        ),
    }
    mask_directory = options.data_directory / "coffee-lesions" / "masks"
    mask_paths = sorted(mask_directory.iterdir(), key=lambda path: int(path.stem))
    print(f"| Map | Pooled AP | Mean AP | Lesion-free pixels of {BRIGHT_VALUE} or more |")
    for name, compute_map in methods.items():
        print_scores(name, compute_map, mask_paths[HALVES[options.half]])


if __name__ == "__main__":
    main()
