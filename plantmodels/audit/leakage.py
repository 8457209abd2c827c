"""Measurement of train-test leakage in a supplied split or an overlay."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from plantmodels.data.manifest import ImageRecord, Manifest


@dataclass(frozen=True)
class SplitLeakage:
    """How many images of one held-out split are related to training images."""

    split: str
    image_count: int
    proven_count: int  # have a duplicate or their leaf id in training
    grouped_count: int  # share a group with a training image; includes `proven_count`

    def __str__(self) -> str:
        description = (
            f"{self.proven_count} of the {self.image_count} {self.split} photos have a copy or "
            "their leaf id in training"
        )
        likely_count = self.grouped_count - self.proven_count
        if likely_count:
            description += f", and {likely_count} more are grouped with a training photo"
        return description


def measure_supplied_split_leakage(records: list[ImageRecord]) -> list[SplitLeakage]:
    """Return the leakage of the `val` and `test` splits that the user supplied, where present."""

    def get_supplied_splits(record: ImageRecord) -> Collection[str]:
        if not record.supplied_splits and record.split == "train":
            return ("train",)
        return record.supplied_splits

    return _measure_leakage(records, get_supplied_splits)


def measure_test_leakage(manifest: Manifest) -> SplitLeakage:
    """Return the leakage of the test split of `manifest`, which must be trainable."""
    return _measure_leakage(manifest.records, lambda record: (record.split,))[-1]


def format_overlay_notice(manifest: Manifest) -> str:
    """Return the notice that accompanies every result under the overlay of `manifest`."""
    return (
        f"Scores are under the {manifest.overlay_name} overlay, not plantlab's splits: "
        f"{measure_test_leakage(manifest)}. "
        "They are for comparing with published figures, and no model is promoted."
    )


def _measure_leakage(
    records: list[ImageRecord], get_splits: Callable[[ImageRecord], Collection[str]]
) -> list[SplitLeakage]:
    train_records = [record for record in records if "train" in get_splits(record)]
    train_groups = {record.group for record in train_records}
    train_clusters = {record.duplicate_cluster_id for record in train_records} - {""}
    train_leaf_ids = {leaf_id for record in train_records for leaf_id in record.leaf_ids}

    def is_proven_leak(record: ImageRecord) -> bool:
        has_duplicate = record.duplicate_cluster_id in train_clusters
        return has_duplicate or not train_leaf_ids.isdisjoint(record.leaf_ids)

    results = []
    for split in ("val", "test"):
        split_records = [record for record in records if split in get_splits(record)]
        if split_records:
            leakage = SplitLeakage(
                split=split,
                image_count=len(split_records),
                proven_count=sum(map(is_proven_leak, split_records)),
                grouped_count=sum(record.group in train_groups for record in split_records),
            )
            results.append(leakage)
    return results
