"""Builders for report contents, from predictions instead of trained models."""

from types import SimpleNamespace

import numpy as np
import pytest

from plantmodels.data.manifest import ImageRecord, Manifest
from plantmodels.inference.predictions import Predictions
from tasks.reporting.contents import RunEvaluation, VariantSummary

CLASSES = ["healthy", "rust"]
TEST_IMAGE_COUNT = 100


@pytest.fixture
def create_variant():
    """Return a function that builds a variant with one run for each of `error_counts`."""

    def create_variant(name, error_counts, domains=("lab",)):
        records = [
            ImageRecord(
                f"{index:064}",
                "",
                f"{index}.jpg",
                CLASSES[index % 2],
                domains[index * len(domains) // TEST_IMAGE_COUNT],
                group=str(index),
                split="test",
            )
            for index in range(TEST_IMAGE_COUNT)
        ]
        results = [
            RunEvaluation(
                create_run(f"{name}, seed {seed}"),
                Manifest(records),
                create_predictions(error_count),
            )
            for seed, error_count in enumerate(error_counts)
        ]
        return VariantSummary(name, results)

    return create_variant


def create_run(name):
    config = SimpleNamespace(to_flat_dict=lambda: {"lr": 0.001})
    return SimpleNamespace(
        spec=SimpleNamespace(name=name, config=config),
        history=[{"epoch": 1, "train_loss": 1.0, "val_loss": 1.0, "val_macro_f1": 0.5}],
        ranking_key=(0.5, -1.0),
    )


def create_predictions(error_count):
    """Return predictions that are wrong for the first `error_count` images."""
    class_indices = np.arange(TEST_IMAGE_COUNT) % 2
    class_indices[:error_count] = 1 - class_indices[:error_count]
    return Predictions(CLASSES, np.eye(2)[class_indices], np.zeros(TEST_IMAGE_COUNT))
