"""Measure, crop by crop, how often a model gives the status `ok` to a crop that it does not know.

    python -m benchmarks.out_of_distribution WORKSPACE OTHER_CROPS [--model DIRECTORY]

The workspace's champion, or the saved model in DIRECTORY, is calibrated anew on the workspace's
latest dataset version, and its gate and test splits are the familiar images. The first word of each
directory name in OTHER_CROPS is its crop; those that the model knows are skipped. A crop is never
scored by a calibration that had it as a reject example. Each image is scored whole, without tiles.
"""

import argparse
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.images import list_images
from plantmodels.common.iterables import group_by
from plantmodels.data.decoding.decoder import decode_square
from plantmodels.evaluation.calibration import (
    MAX_REJECT_EXAMPLES,
    compute_domain_outputs,
    compute_network_outputs,
    create_calibration,
    fit_domain_tensors,
)
from plantmodels.inference.calibration import Calibration
from plantmodels.inference.predictions import STATUS_OK, STATUS_UNFAMILIAR, Predictions
from plantmodels.inference.trained_model import TrainedModel
from plantmodels.networks.base import NetworkOutputs
from tasks.common.workspace import Workspace
from tasks.storage.store_selection import open_pixel_cache

COLUMNS = ("Distance alone", "Default", "3 examples of one crop", "Examples of all other crops")
FEW_EXAMPLE_COUNT = 3


def get_crop_name(class_name: str) -> str:
    """Return the first word of `class_name`, in lower case."""
    return re.split(r"\s|__", class_name)[0].lower()


def concatenate_outputs(outputs: Iterable[NetworkOutputs], max_count: int) -> NetworkOutputs:
    """Join the first `max_count` rows of each of `outputs`."""
    fields = zip(*(item[:4] for item in outputs), strict=True)
    tensors: list[Any] = [
        None if parts[0] is None else torch.cat([part[:max_count] for part in parts])
        for parts in fields
    ]
    return NetworkOutputs(*tensors)


def compute_status_fractions(calibration: Calibration, outputs: NetworkOutputs) -> list[float]:
    """Return the fractions of `outputs` that are `ok` and `unfamiliar`."""
    probabilities, scores = calibration(outputs)
    statuses = Predictions([], probabilities.numpy(), scores.numpy()).statuses
    return [float(np.mean(statuses == status)) for status in (STATUS_OK, STATUS_UNFAMILIAR)]


def print_row(name: str, outputs: NetworkOutputs, fractions: Iterable[list[float]]) -> None:
    """Print a row of the Markdown table."""
    cells = [f"{ok:.0%} ({unfamiliar:.0%})" for ok, unfamiliar in fractions]
    print("|", " | ".join([name, str(len(outputs.logits)), *cells]), "|", flush=True)


def print_table(
    domain_outputs: dict, familiar: NetworkOutputs, outputs_by_crop: dict[str, NetworkOutputs]
) -> None:
    """Print the fraction that is `ok`, and in parentheses `unfamiliar`, for each of `COLUMNS`."""

    def calibrate(reject_examples: NetworkOutputs | None = None) -> Calibration:
        return create_calibration(
            {
                domain: fit_domain_tensors(train, val, reject_examples)
                for domain, (train, val) in domain_outputs.items()
            }
        )

    default = calibrate()
    distance_only = Calibration(default.domains, dict(default.named_buffers(recurse=False)))
    crops = list(outputs_by_crop)
    print("|", " | ".join(["Crop", "Images", *COLUMNS]), "|")
    print("|---" * (2 + len(COLUMNS)) + "|")
    familiar_fractions = []
    for index, crop in enumerate(crops):
        others = [outputs_by_crop[name] for name in crops[index + 1 :] + crops[:index]]
        calibrations = [
            distance_only,
            default,
            calibrate(concatenate_outputs(others[:1], FEW_EXAMPLE_COUNT)),
            calibrate(concatenate_outputs(others, MAX_REJECT_EXAMPLES // len(others))),
        ]
        outputs = outputs_by_crop[crop]
        print_row(crop, outputs, [compute_status_fractions(item, outputs) for item in calibrations])
        familiar_fractions.append(
            [compute_status_fractions(item, familiar) for item in calibrations]
        )
    print_row("Familiar", familiar, np.mean(familiar_fractions, axis=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("other_crops", type=Path)
    parser.add_argument("--model", type=Path, help="a saved model, instead of the champion")
    parser.add_argument("--max-images", type=int, default=100, help="for each crop")
    options = parser.parse_args()

    workspace = Workspace(options.workspace)
    cache = open_pixel_cache(workspace)
    manifest = cache.store.load_manifest()
    if options.model:
        model = TrainedModel.load(options.model)
    else:
        from tasks.registry.model_registry import CHAMPION, open_registry

        registry = open_registry(workspace)
        model = registry.load_model(registry.resolve_version(CHAMPION), "cpu")
    model = model.attach_feature_cache(cache.feature_directory)

    familiar_records = manifest.get_split("gate") + manifest.get_split("test")
    familiar = compute_network_outputs(
        model, cache.load_pixels(familiar_records, model.decode_spec)
    )
    known_crops = set(map(get_crop_name, model.classes))
    paths_by_crop = group_by(
        list_images(options.other_crops), lambda path: get_crop_name(path.parent.name)
    )
    outputs_by_crop = {}
    for crop in sorted(paths_by_crop.keys() - known_crops):
        paths = sorted(paths_by_crop[crop])
        indices = np.random.default_rng(0).permutation(len(paths))[: options.max_images]
        pixels = [decode_square(paths[index].read_bytes(), model.decode_spec) for index in indices]
        outputs_by_crop[crop] = compute_network_outputs(model, pixels)
    print_table(compute_domain_outputs(model, cache, manifest), familiar, outputs_by_crop)


if __name__ == "__main__":
    main()
