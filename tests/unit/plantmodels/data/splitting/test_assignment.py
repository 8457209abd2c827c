"""Splitting of simulated capture sequences, in which the shots of one leaf have similar colors."""

import random
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from plantmodels.common.errors import PlantlabError
from plantmodels.data.config import SplitConfig
from plantmodels.data.deduplication.signatures import SIGNATURE_DTYPE
from plantmodels.data.labels.leaf_ids import create_scoped_id
from plantmodels.data.manifest import EXCLUDED, HELD_OUT_SPLITS, SPLITS, ImageRecord, Manifest
from plantmodels.data.splitting.assignment import split_records
from plantmodels.data.splitting.overlays import apply_overlay


class SimulatedDataset:
    """Records with simulated signatures, and the true leaf of each."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.records = []
        self.signatures = {}
        self.true_leaf_ids = {}

    def create_leaves(self, shot_counts, label="a", origin="first"):
        """Return the records of each leaf, numbered from IMG_0001.jpg without gaps."""
        leaves = []
        file_number = 0
        for shot_count in shot_counts:
            color = self.rng.uniform(60, 200, 3)
            leaf = []
            for _ in range(shot_count):
                file_number += 1
                sha256 = self.rng.bytes(32).hex()
                path = f"{label}/IMG_{file_number:04}.jpg"
                leaf.append(
                    ImageRecord(
                        sha256, origin, path, label, "lab", duplicate_cluster_id=sha256[:12]
                    )
                )
                self.signatures[sha256] = np.zeros((), SIGNATURE_DTYPE)
                self.signatures[sha256]["thumbnail"] = color + self.rng.normal(0, 1.5, 3)
                self.true_leaf_ids[sha256] = leaf[0].sha256
            leaves.append(leaf)
        return leaves

    def create_records(self, shot_counts, label="a", origin="first"):
        return flatten_leaves(self.create_leaves(shot_counts, label, origin))

    def add_records(self, records, **split_options):
        """Add `records`, or update those that are present, and return all records by SHA-256."""
        records_by_hash = {record.sha256: record for record in (*self.records, *records)}
        hashes = sorted(records_by_hash)
        self.records = split_records(
            [records_by_hash[sha256] for sha256 in hashes],
            [self.signatures[sha256] for sha256 in hashes],
            self.records,
            SplitConfig(**split_options),
        )
        return {record.sha256: record for record in self.records}

    def get_records(self, *splits):
        return [record for record in self.records if record.split in splits]

    def count_by_split(self):
        return Counter(record.split for record in self.records)

    def compute_leak_fraction(self):
        train_leaves = {self.true_leaf_ids[record.sha256] for record in self.get_records("train")}
        held_out_hashes = collect_hashes(self.get_records(*HELD_OUT_SPLITS))
        return np.mean([self.true_leaf_ids[sha256] in train_leaves for sha256 in held_out_hashes])


def flatten_leaves(leaves):
    return [record for leaf in leaves for record in leaf]


def set_supplied_split(records, split):
    return [replace(record, supplied_splits=(split,)) for record in records]


def collect_hashes(records):
    return {record.sha256 for record in records}


@pytest.mark.parametrize("leaf_count", [5, 9, 15, 30])
@pytest.mark.parametrize("shot_range", [(4, 4), (2, 8)])
def test_small_classes_fill_every_split_without_leaking(leaf_count, shot_range):
    dataset = SimulatedDataset(leaf_count)
    rng = random.Random(leaf_count)
    records = []
    for label in "abcd":
        shot_counts = [rng.randint(*shot_range) for _ in range(leaf_count)]
        records += dataset.create_records(shot_counts, label)

    dataset.add_records(records)

    assert dataset.compute_leak_fraction() < 0.05
    assert len({(record.label, record.split) for record in dataset.records}) == 4 * len(SPLITS)
    assert not dataset.get_records(EXCLUDED)


@pytest.mark.parametrize(("leaf_count", "min_fraction"), [(5, 0.4), (20, 0.55), (60, 0.6)])
def test_distinct_leaves_keep_their_training_fraction(leaf_count, min_fraction):
    dataset = SimulatedDataset()
    dataset.add_records(
        [record for label in "abcd" for record in dataset.create_records([1] * leaf_count, label)]
    )
    counts = dataset.count_by_split()
    assert counts.keys() == set(SPLITS)
    assert min_fraction <= counts["train"] / counts.total() <= 0.7


def test_seed_changes_split_of_small_class():
    assignments = set()
    for seed in range(6):
        dataset = SimulatedDataset()
        dataset.add_records(dataset.create_records([4] * 9), seed=seed)
        assignments.add(frozenset((record.sha256, record.split) for record in dataset.records))
    assert len(assignments) > 1


def test_batches_that_end_inside_a_burst_do_not_leak():
    dataset = SimulatedDataset()
    records = dataset.create_records([4] * 30)
    for start, end in pairwise([0, *range(34, 120, 7), 120]):
        dataset.add_records(records[start:end])
    assert dataset.compute_leak_fraction() == 0
    assert dataset.count_by_split()["train"] >= 0.5 * len(records)


def test_burst_continues_across_annotation_files_with_the_same_id_value():
    dataset = SimulatedDataset()
    leaves = dataset.create_leaves([4] * 12)
    for scope, shots in (("first.csv", slice(3)), ("second.csv", slice(3, 4))):
        dataset.add_records(
            replace(record, leaf_ids=(create_scoped_id(str(index), scope),))
            for index, leaf in enumerate(leaves)
            for record in leaf[shots]
        )
    assert dataset.compute_leak_fraction() == 0


def test_sources_that_reuse_file_numbers_are_not_interleaved():
    dataset = SimulatedDataset()
    for origin in ("first", "second", "third"):
        dataset.add_records(dataset.create_records([4] * 9, origin=origin))
    assert dataset.compute_leak_fraction() == 0


@pytest.mark.parametrize(
    ("reservation", "expected_splits"), [("test", ["test"]), ("val", HELD_OUT_SPLITS)]
)
def test_reserved_image_is_held_out_and_only_its_burst_is_excluded(reservation, expected_splits):
    dataset = SimulatedDataset()
    leaves = dataset.create_leaves([4] * 12)
    reserved_record, *other_shots = leaves[5]
    records = set_supplied_split(flatten_leaves(leaves), "train")
    records += set_supplied_split([reserved_record], reservation)

    records_by_hash = dataset.add_records(records)

    assert records_by_hash[reserved_record.sha256].split in expected_splits
    assert collect_hashes(dataset.get_records(EXCLUDED)) == collect_hashes(other_shots)


def test_later_test_image_is_excluded_with_its_training_burst():
    dataset = SimulatedDataset()
    leaves = dataset.create_leaves([4] * 60)
    dataset.add_records([record for leaf in leaves for record in leaf[:3]])
    train_hashes = collect_hashes(dataset.get_records("train"))
    leaf = next(leaf for leaf in leaves if collect_hashes(leaf[:3]) <= train_hashes)

    records_by_hash = dataset.add_records(set_supplied_split(leaf[3:], "test"))

    assert collect_hashes(dataset.get_records(EXCLUDED)) == collect_hashes(leaf)
    assert dataset.add_records([]) == records_by_hash


def test_trained_leaf_stays_unscored_after_its_group_is_excluded():
    dataset = SimulatedDataset()
    records = dataset.create_records([1] * 20)
    dataset.add_records([replace(record, leaf_ids=(record.path,)) for record in records])
    train_record = dataset.get_records("train")[0]
    test_record = dataset.get_records("test")[0]

    records_by_hash = dataset.add_records(set_supplied_split([train_record], "test"))
    assert records_by_hash[train_record.sha256].split == EXCLUDED

    records_by_hash = dataset.add_records([replace(test_record, leaf_ids=train_record.leaf_ids)])
    assert records_by_hash[test_record.sha256].split == EXCLUDED


def test_ignored_reservations_have_no_effect_on_later_versions():
    dataset = SimulatedDataset()
    records = set_supplied_split(dataset.create_records([4] * 12), "test")
    expected = dataset.add_records(records, supplied="ignore")
    assert dataset.count_by_split().keys() == set(SPLITS)
    assert dataset.add_records([]) == expected


def test_reservations_that_would_empty_training_are_refused():
    dataset = SimulatedDataset()
    dataset.add_records(dataset.create_records([4] * 12))
    with pytest.raises(PlantlabError, match=r"data\.split\.supplied"):
        dataset.add_records(set_supplied_split(dataset.records, "test"))


def test_test_image_in_every_burst_leaves_dataset_trainable():
    dataset = SimulatedDataset()
    leaves = dataset.create_leaves([4] * 9)
    records = set_supplied_split(flatten_leaves(leaves), "train")
    records += set_supplied_split([leaf[1] for leaf in leaves], "test")
    dataset.add_records(records)
    assert dataset.count_by_split().keys() == {*SPLITS, EXCLUDED}


def assert_no_leakage(dataset, trained_hashes):
    """Check the groups, leaf ids and reservations. Any version has trained on `trained_hashes`."""
    scored_records = dataset.get_records(*HELD_OUT_SPLITS)
    reserved_records = [
        record for record in dataset.records if {"val", "test"} & set(record.supplied_splits)
    ]
    trained_groups = {record.group for record in dataset.records if record.sha256 in trained_hashes}
    train_leaf_ids = {
        leaf_id for record in dataset.get_records("train") for leaf_id in record.leaf_ids
    }
    assert trained_groups.isdisjoint(record.group for record in scored_records)
    for record in (*reserved_records, *scored_records):
        assert record.split != "train"
        assert train_leaf_ids.isdisjoint(record.leaf_ids)
        if "test" in record.supplied_splits:
            assert record.split in ("test", EXCLUDED)
    if reserved_records:
        for record in apply_overlay(Manifest(dataset.records), "supplied").records:
            assert record.split == "test" or "test" not in record.supplied_splits


SUPPLIED_SPLITS = st.sampled_from(
    [(), (), ("train",), ("train",), ("val",), ("test",), ("test", "train")]
)


@given(
    st.integers(0, 999), st.lists(st.lists(SUPPLIED_SPLITS, min_size=1, max_size=20), max_size=4)
)
def test_reservations_and_ids_hold_through_any_sequence_of_additions(seed, batches):
    dataset = SimulatedDataset(seed)
    rng = random.Random(seed)
    pending_records = dataset.create_records([4] * 30)
    rng.shuffle(pending_records)
    dataset.add_records(set_supplied_split(dataset.create_records([4] * 20, "b"), "train"))
    dataset.add_records([pending_records.pop() for _ in range(40)])
    trained_hashes = collect_hashes(dataset.get_records("train"))
    for batch in batches:
        previous_records = dataset.records
        records = [replace(pending_records.pop(), supplied_splits=splits) for splits in batch]
        records += rng.sample(dataset.records, 8)
        for index in rng.sample(range(len(records)), len(records) // 2):
            leaf_id = dataset.true_leaf_ids[records[index].sha256]
            records[index] = replace(records[index], leaf_ids=(leaf_id,))

        records_by_hash = dataset.add_records(records)

        trained_hashes |= collect_hashes(dataset.get_records("train"))
        assert_no_leakage(dataset, trained_hashes)
        for record in previous_records:
            assert records_by_hash[record.sha256].split in (record.split, EXCLUDED)
