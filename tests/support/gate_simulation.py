"""Simulated predictions whose errors are correlated within a group, for tests and benchmarks."""

import numpy as np

from plantmodels.data.manifest import ImageRecord
from plantmodels.evaluation.config import GateConfig
from plantmodels.evaluation.gate import evaluate_challenger, evaluate_first_model
from plantmodels.evaluation.results import compute_group_indices
from plantmodels.inference.predictions import Predictions

CLASSES = list("abcd")


def create_record(image_hash, label, group, domain="lab"):
    return ImageRecord(image_hash, origin="", path="", label=label, domain=domain, group=group)


def create_records(domain, group_count, images_per_group=1, classes=CLASSES, prefix=""):
    """Return records whose groups, named `<prefix><domain><index>`, cycle through `classes`."""
    records = []
    for group_index in range(group_count):
        group = f"{prefix}{domain}{group_index}"
        label = classes[group_index % len(classes)]
        for image_index in range(images_per_group):
            records.append(create_record(f"{group}-{image_index}", label, group, domain))
    return records


def create_gate_records(group_counts, max_group_size):
    """Return `group_counts[i]` groups of class i, each with 1 to `max_group_size` images."""
    return [
        create_record(f"{label}{group_index}-{image_index}", label, f"{label}{group_index}")
        for label, group_count in zip(CLASSES, group_counts, strict=False)
        for group_index in range(group_count)
        for image_index in range(1 + group_index % max_group_size)
    ]


def create_predictions(labels, classes=CLASSES):
    """Return in-distribution predictions that give each of `labels` a probability of 1."""
    class_indices = [classes.index(label) for label in labels]
    return Predictions(classes, np.eye(len(classes))[class_indices], np.zeros(len(labels)))


def simulate_predictions(rng, records, accuracy_by_domain, shared_difficulties):
    """Return predictions that are wrong where an image's difficulty exceeds the domain's accuracy.

    Half of the groups take their difficulty from `shared_difficulties`, which correlates the errors
    of two models. A fifth of the images have a difficulty independent of their group's.
    """
    count = len(records)
    group_indices = compute_group_indices(records)
    group_difficulties = np.where(rng.random(count) < 0.5, shared_difficulties, rng.random(count))
    is_independent = rng.random(count) < 0.2
    difficulties = np.where(is_independent, rng.random(count), group_difficulties[group_indices])
    is_wrong = difficulties > [accuracy_by_domain[record.domain] for record in records]
    class_offsets = rng.integers(1, len(CLASSES), count)[group_indices] * is_wrong
    labels = [
        CLASSES[(CLASSES.index(record.label) + offset) % len(CLASSES)]
        for record, offset in zip(records, class_offsets, strict=True)
    ]
    return create_predictions(labels)


def measure_promotion_rate(records, challenger_accuracies, incumbent_accuracies, rounds):
    """Return the fraction of simulated challengers that the gate promotes."""
    rng = np.random.default_rng(0)
    promotion_count = 0
    for _ in range(rounds):
        difficulties = rng.random(len(records))
        challenger = simulate_predictions(rng, records, challenger_accuracies, difficulties)
        incumbent = simulate_predictions(rng, records, incumbent_accuracies, difficulties)
        decision = evaluate_challenger(records, challenger, incumbent, GateConfig(), {})
        promotion_count += decision.should_promote
    return promotion_count / rounds


def simulate_first_model(rng, records, kind):
    """Return the predictions of a model that gives one label to all the images of a group.

    `kind` is an accuracy, or the strategy of a model that ignores the image: "uniform", "prior" (by
    class frequency) or "majority" (the first class for 95% of groups).
    """
    _, first_indices, group_indices = np.unique(
        [record.group for record in records], return_index=True, return_inverse=True
    )
    group_labels = [records[index].label for index in first_indices]
    classes, targets = np.unique(group_labels, return_inverse=True)
    count = len(targets)
    if kind == "uniform":
        predictions = rng.integers(len(classes), size=count)
    elif kind == "prior":
        predictions = rng.choice(targets, count)
    elif kind == "majority":
        predictions = rng.integers(1, len(classes), count) * (rng.random(count) > 0.95)
    else:
        offsets = rng.integers(1, len(classes), count) * (rng.random(count) > kind)
        predictions = (targets + offsets) % len(classes)
    return create_predictions(classes[predictions[group_indices]].tolist())


def measure_first_promotion_rate(records, kind, rounds):
    """Return the fraction of simulated models that get an alias without an incumbent."""
    rng = np.random.default_rng(0)
    promotion_count = 0
    for _ in range(rounds):
        predictions = simulate_first_model(rng, records, kind)
        promotion_count += evaluate_first_model(records, predictions).should_promote
    return promotion_count / rounds


# The groups per class in the gate split, and the maximum group size.
FIRST_MODEL_CASES = {
    "3 classes, 6 leaves": ((2, 2, 2), 4),
    "4 classes, 36 leaves": ((9, 9, 9, 9), 1),
    "4 classes, 100 leaves": ((25, 25, 25, 25), 8),
    "60:20:15:5, 100 leaves": ((60, 20, 15, 5), 4),
    "90:10, 100 leaves": ((90, 10), 4),
    "90:10, 400 leaves": ((360, 40), 1),
}

# The gate split, and the accuracies by domain of the incumbent and of a clearly better model.
CHALLENGER_CASES = {
    "100 leaves": (create_records("lab", 100, 4), {"lab": 0.85}, {"lab": 0.96}),
    "12 leaves": (create_records("lab", 12, 8), {"lab": 0.3}, {"lab": 0.95}),
    "lab and field": (
        create_records("lab", 80, 4) + create_records("field", 90),
        {"lab": 0.96, "field": 0.35},
        {"lab": 0.96, "field": 0.6},
    ),
}
