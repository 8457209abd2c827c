"""Measure the accuracy that labels in the review queue's order give, against a random order.

    python -m benchmarks.review_order WORKSPACE [--initial 100 500] [--labels 200] [--seeds 10]

WORKSPACE has a field dataset and a champion with a frozen transformer, as `plantlab train --data
DIRECTORY` leaves it. Only that transformer's cached features are used, which no label affects. The
model here is the default model's linear probe on them.

Each seed splits the groups into test images, validation images, the initial labels and the queue.
The probe on the initial labels orders the queue once, and is fitted again with the first labels.
"""

import argparse
import statistics
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from plantmodels.common.iterables import group_by
from plantmodels.data.manifest import ImageRecord
from plantmodels.evaluation.labeling_order import compute_margins, order_by_coverage
from plantmodels.evaluation.temperature import fit_temperature
from plantmodels.inference.ood_detector import get_class_tokens
from plantmodels.networks.frozen_transformer import get_embedding
from plantmodels.networks.linear_probe import LinearProbe
from plantmodels.training.ensemble import LabeledEmbeddings, select_linear_probe
from tasks.common.workspace import Workspace
from tasks.datasets.review.entry import ReviewEntry, sort_by_priority
from tasks.registry.loading import load_registered_model
from tasks.storage.store_selection import open_pixel_cache

TEST_FRACTION = 0.25
VALIDATION_IMAGE_COUNT = 100
BASELINE_ORDER = "random"


@dataclass(frozen=True)
class EmbeddedDataset:
    """A dataset's records, with a row of `embeddings` and of `labels` for each."""

    records: list[ImageRecord]
    embeddings: Tensor
    labels: Tensor

    def select_rows(self, indices: list[int]) -> LabeledEmbeddings:
        """Return the embeddings and labels at `indices`."""
        return LabeledEmbeddings(self.embeddings[indices], self.labels[indices])


def load_dataset(workspace: Workspace) -> EmbeddedDataset:
    """Return the latest dataset version, embedded by the champion's frozen transformer."""
    cache = open_pixel_cache(workspace)
    manifest = cache.store.load_manifest()
    _, champion = load_registered_model(workspace, "champion")
    champion = champion.attach_feature_cache(cache.feature_directory)
    if champion.feature_cache is None:
        raise SystemExit(f"The champion of {workspace.root} has no frozen transformer.")
    (embeddings,) = champion.map_batches(
        lambda pixels: (get_embedding(champion.load_frozen_features(pixels)),),
        cache.load_pixels(manifest.records, champion.decode_spec),
    )
    labels = torch.tensor([manifest.classes.index(record.label) for record in manifest.records])
    return EmbeddedDataset(manifest.records, embeddings, labels)


def split_by_group(
    records: list[ImageRecord], sizes: list[int], rng: np.random.Generator
) -> list[list[int]]:
    """Return the indices of whole groups: at least each of `sizes` many, and then the rest."""
    groups = list(group_by(range(len(records)), lambda index: records[index].group).values())
    remaining_groups = [groups[index] for index in rng.permutation(len(groups))]
    parts = []
    for size in sizes:
        part: list[int] = []
        while len(part) < size:
            part += remaining_groups.pop()
        parts.append(part)
    return [*parts, [index for group in remaining_groups for index in group]]


def measure_orders(
    dataset: EmbeddedDataset, initial_count: int, label_count: int, seed: int
) -> dict[str, float]:
    """Return the test accuracy in percent after `label_count` labels, by the order's name."""
    rng = np.random.default_rng(seed)
    sizes = [round(TEST_FRACTION * len(dataset.records)), VALIDATION_IMAGE_COUNT, initial_count]
    test_indices, val_indices, initial_indices, queue_indices = split_by_group(
        dataset.records, sizes, rng
    )
    test = dataset.select_rows(test_indices)
    val = dataset.select_rows(val_indices)

    def fit_probe(added_indices: list[int]) -> LinearProbe:
        probe = LinearProbe(dataset.embeddings.shape[1], int(dataset.labels.max()) + 1)
        select_linear_probe(probe, dataset.select_rows(initial_indices + added_indices), val)
        return probe

    def compute_accuracy(probe: LinearProbe) -> float:
        return 100 * (probe(test.embeddings).argmax(dim=1) == test.labels).double().mean().item()

    champion = fit_probe([])
    queue_embeddings = dataset.embeddings[queue_indices]
    temperature = fit_temperature(champion(val.embeddings), val.labels)
    probabilities = (champion(queue_embeddings) / temperature).softmax(dim=1).numpy()
    margins = compute_margins(probabilities)
    unranked_entries = {
        str(row): ReviewEntry("", predicted_label=str(probabilities[row].argmax()), margin=margin)
        for row, margin in enumerate(margins.tolist())
    }
    orders = {
        BASELINE_ORDER: rng.permutation(len(queue_indices)).tolist(),
        "margin": list(map(int, sort_by_priority(unranked_entries))),
        "queue": order_by_coverage(get_class_tokens(queue_embeddings).numpy(), margins),
    }
    accuracies = {"no labels": compute_accuracy(champion)}
    for name, order in orders.items():
        added_indices = [queue_indices[row] for row in order[:label_count]]
        accuracies[name] = compute_accuracy(fit_probe(added_indices))
    return accuracies


def print_summary(results: list[dict[str, float]]) -> None:
    """Print each order's accuracy, and its paired difference from the random order."""
    for name in results[0]:
        accuracies = [result[name] for result in results]
        line = f"  {name:9} {statistics.mean(accuracies):.1f} ± {statistics.stdev(accuracies):.1f}"
        if name != BASELINE_ORDER:
            gains = [result[name] - result[BASELINE_ORDER] for result in results]
            half_width = stats.sem(gains) * stats.t.ppf(0.975, len(gains) - 1)
            line += (
                f"; against random {statistics.mean(gains):+.1f} (95% interval ± {half_width:.1f}),"
                f" ahead in {sum(gain > 0 for gain in gains)} of {len(gains)} seeds"
            )
        print(f"{line}; by seed {' '.join(f'{value:.1f}' for value in accuracies)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("--initial", type=int, nargs="+", default=[100, 500])
    parser.add_argument("--labels", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    if options.seeds < 2:
        parser.error(f"--seeds must be at least 2 to give a spread, not {options.seeds}")
    dataset = load_dataset(Workspace(options.workspace.resolve()))
    for initial_count in options.initial:
        print(f"{initial_count} initial labels and {options.labels} more: mean ± SD, in percent")
        print_summary(
            [
                measure_orders(dataset, initial_count, options.labels, seed)
                for seed in range(options.seeds)
            ]
        )


if __name__ == "__main__":
    main()
