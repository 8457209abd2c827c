"""Allocation of given groups to splits."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plantmodels.common.iterables import group_by
from plantmodels.data.config import SplitConfig
from plantmodels.data.deduplication.result import GroupingResult
from plantmodels.data.manifest import EXCLUDED, SPLITS, ImageRecord
from plantmodels.data.splitting.assignment import assign_splits
from tests.support.dataset_builder import compute_max_fraction_error


def create_groups(sizes, rng, label="a"):
    return [
        [ImageRecord(rng.randbytes(32).hex(), "", "", label, "lab") for _ in range(size)]
        for size in sizes
    ]


def assert_valid_group_splits(group, records_by_hash):
    """Check the splits in `records_by_hash` against the previous ones in `group`."""
    splits = [records_by_hash[record.sha256].split for record in group]
    assert len(set(splits) - {EXCLUDED}) <= 1
    was_held_out = any(record.split not in ("", "train") for record in group)
    for record, split in zip(group, splits, strict=True):
        if record.split == "train":
            assert split == "train"
        elif record.split:
            assert split in (record.split, EXCLUDED)
        elif was_held_out:
            assert split != "train"


@given(st.integers(0, 999), st.lists(st.integers(1, 60), min_size=2, max_size=5))
def test_splits_are_stable_and_leak_free_as_groups_are_added_and_merged(seed, new_group_counts):
    rng = random.Random(seed)
    records = []
    for group_count in new_group_counts:
        groups = list(group_by(records, lambda record: record.group).values())
        groups += create_groups(rng.choices(range(1, 6), k=group_count), rng)
        rng.shuffle(groups)
        for _ in range(len(groups) // 5):
            groups[-2:] = [groups[-2] + groups[-1]]
            rng.shuffle(groups)

        records = assign_splits(GroupingResult(groups), SplitConfig())

        records_by_hash = {record.sha256: record for record in records}
        for group in groups:
            assert_valid_group_splits(group, records_by_hash)


@given(st.integers(0, 999))
def test_every_class_meets_split_fractions(seed):
    rng = random.Random(seed)
    groups = create_groups(rng.choices(range(1, 9), k=30), rng)
    groups += create_groups([400, *[10] * 30], rng, label="b")
    records = assign_splits(GroupingResult(groups), SplitConfig(seed=seed))
    assert compute_max_fraction_error(records) <= 0.05


@pytest.mark.parametrize("group_count", [1, 2, 4])
def test_tiny_class_fills_splits_in_order(group_count):
    grouping = GroupingResult(create_groups([3] * group_count, random.Random(0)))
    records = assign_splits(grouping, SplitConfig())
    assert {record.split for record in records} == set(SPLITS[:group_count])
