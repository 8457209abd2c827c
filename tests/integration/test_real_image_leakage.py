"""Leakage of the splits on subsets of public datasets. `benchmarks/leakage.py` uses all images."""

import csv
import random
import re
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.small_datasets import Scenario, list_leaves, sample_dataset
from plantmodels.audit.leakage import measure_supplied_split_leakage
from plantmodels.data.config import SplitConfig
from plantmodels.data.deduplication.signatures import SIGNATURE_SPEC
from plantmodels.data.edits import add_leaf_ids
from plantmodels.data.ingestion import regroup_records
from plantmodels.data.manifest import HELD_OUT_SPLITS, Manifest
from plantmodels.data.sources import Source, create_directory_source
from plantmodels.data.splitting.assignment import split_records
from tests.support.dataset_builder import (
    DatasetBuilder,
    compute_max_fraction_error,
    create_annotation_file,
)

pytestmark = pytest.mark.accuracy

# 995 images, each with a known leaf id. One class has too few test images for a stable fraction.
TOMATO_CLASSES = ("Tomato_Early_blight", "Tomato_Leaf_Mold")
OMITTED_CORN_CLASS = "Cercospora"  # the largest of four
AUGMENTATION_SUFFIX_PATTERN = re.compile(r"(_(flip..|\d+deg|new30degFlipLR))?\.\w+$")


def compute_leak_fraction(manifest, leaf_ids, splits=HELD_OUT_SPLITS):
    """Return the fraction of the images in `splits` whose true leaf is also in training."""
    train_leaf_ids = {leaf_ids.get(record.path) for record in manifest.get_split("train")}
    return np.mean(
        [
            leaf_ids[record.path] in train_leaf_ids
            for record in manifest.records
            if record.split in splits and record.path in leaf_ids
        ]
    )


@pytest.fixture(scope="module")
def leaf_id_text(real_images_directory):
    return (real_images_directory / "tomato-lab-leaves.csv").read_text()


@pytest.fixture(scope="module")
def leaf_ids(leaf_id_text):
    return {row["path"]: row["leaf"] for row in csv.DictReader(leaf_id_text.splitlines())}


@pytest.fixture(scope="module")
def tomato_source(real_images_directory):
    return create_directory_source(real_images_directory / "tomato-lab")


@pytest.fixture(scope="module")
def tomato_dataset(tomato_source, tmp_path_factory):
    """The images of `TOMATO_CLASSES`, ingested without their leaf ids. Tests only read it."""
    files = {
        path: read_file
        for path, read_file in tomato_source.files.items()
        if path.startswith(TOMATO_CLASSES)
    }
    dataset = DatasetBuilder(tmp_path_factory.mktemp("tomato"))
    dataset.add_source(Source("tomato", files))
    return dataset


@pytest.fixture(scope="module")
def records_with_ids(tomato_dataset, leaf_id_text):
    manifest = tomato_dataset.store.load_manifest()
    records, _ = add_leaf_ids(manifest, create_annotation_file(leaf_id_text))
    return records


def test_leaves_without_ids_rarely_leak(tomato_dataset, leaf_ids):
    manifest = tomato_dataset.store.load_manifest()
    assert compute_leak_fraction(manifest, leaf_ids, ["test"]) < 0.05
    assert compute_max_fraction_error(manifest.records) <= 0.05


def test_late_leaf_ids_remove_all_leakage(tomato_dataset, records_with_ids, leaf_ids):
    previous_manifest = tomato_dataset.store.load_manifest()
    assert compute_leak_fraction(previous_manifest, leaf_ids) > 0

    manifest = regroup_records(
        records_with_ids, previous_manifest, tomato_dataset.cache, SplitConfig()
    )

    assert compute_leak_fraction(manifest, leaf_ids) == 0


def test_initial_leaf_ids_prevent_all_leakage(tomato_dataset, records_with_ids, leaf_ids):
    signatures = tomato_dataset.cache.load_features(records_with_ids, SIGNATURE_SPEC)
    new_records = [replace(record, group="", split="") for record in records_with_ids]

    manifest = Manifest.from_records(split_records(new_records, signatures, [], SplitConfig()))

    assert compute_leak_fraction(manifest, leaf_ids) == 0
    assert compute_max_fraction_error(manifest.records) <= 0.05


@pytest.mark.parametrize("scenario", [Scenario(), Scenario(is_renumbered=False, has_times=True)])
def test_nine_leaves_per_class_rarely_leak(tomato_source, leaf_ids, scenario, tmp_path):
    leaves_by_class = dict(list(list_leaves(leaf_ids).items())[1::2])
    source, sampled_leaf_ids = sample_dataset(tomato_source, leaves_by_class, scenario, seed=200)

    manifest = DatasetBuilder(tmp_path).add_source(source, require_trainable=True).manifest

    assert compute_leak_fraction(manifest, sampled_leaf_ids) < 0.15
    assert manifest.count_by_split()["train"] > len(manifest.records) / 2


def test_augmented_copies_with_random_names_do_not_leak(real_images_directory, tmp_path):
    rng = random.Random(0)
    files = {}
    original_names = {}
    source = create_directory_source(real_images_directory / "corn-augmented")
    for path, read_file in source.files.items():
        directory, _, name = path.rpartition("/")
        if OMITTED_CORN_CLASS in directory:
            continue
        random_path = f"{directory}/{rng.randrange(10**9)}.jpg"
        files[random_path] = read_file
        original_names[random_path] = AUGMENTATION_SUFFIX_PATTERN.sub("", name)

    manifest = DatasetBuilder(tmp_path).add_source(Source("corn", files)).manifest

    assert compute_leak_fraction(manifest, original_names) <= 0.01
    val_records = [record for record in manifest.records if "val" in record.supplied_splits]
    assert {record.split for record in val_records} == set(HELD_OUT_SPLITS)
    counts = manifest.count_by_split()
    assert counts["train"] > 1.5 * sum(counts[split] for split in HELD_OUT_SPLITS)
    [leakage] = measure_supplied_split_leakage(manifest.records)
    assert leakage.proven_count >= 50  # of 76
