"""Assignment of splits by group. An image that has a split keeps it, unless it is found to leak."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from plantmodels.common.errors import PlantlabError
from plantmodels.data.config import SplitConfig
from plantmodels.data.deduplication.bursts import Stratum
from plantmodels.data.deduplication.groups import find_groups
from plantmodels.data.deduplication.result import GroupingResult, SequenceLink
from plantmodels.data.manifest import EXCLUDED, SPLITS, HoldOut, ImageRecord
from plantmodels.data.splitting.allocator import (
    StratifiedSplitAllocator,
    count_strata,
    get_main_stratum,
)
from plantmodels.data.splitting.hold_outs import (
    are_separated,
    detach_held_out_records,
    is_held_out,
    separate_held_out_records,
)
from plantmodels.data.splitting.reservations import (
    find_exposed_images,
    find_reservations,
    partition_by_reservation,
    resolve_split_conflict,
)
from plantmodels.data.splitting.segments import GroupChain

# A larger class has groups of several leaves, and its splits sample the whole capture order.
MAX_SEGMENTED_CLASS_SIZE = 160


def split_records(
    records: Sequence[ImageRecord],
    signatures: Sequence[np.ndarray],
    previous_records: Iterable[ImageRecord],
    config: SplitConfig,
    hold_outs: Collection[HoldOut] = (),
) -> list[ImageRecord]:
    """Group and split `records`. `previous_records` is the version that they follow.

    With `hold_outs`, the images that match them are the only new ones that `test` is filled with.
    """
    reservations = {}
    if config.supplied == "keep":
        reservations = find_reservations(records, previous_records)
    held_out_hashes = {record.sha256 for record in records if is_held_out(record, hold_outs)}
    grouping = find_groups(
        detach_held_out_records(records, held_out_hashes),
        signatures,
        reservations | dict.fromkeys(held_out_hashes, "test"),
        are_unrelated=partial(are_separated, rules=hold_outs),
    )
    assigned_records: list[ImageRecord] = []
    if held_out_hashes:
        assigned_records, grouping = separate_held_out_records(grouping, held_out_hashes)
    assigned_records += assign_splits(grouping, config, fill_test=not hold_outs)

    candidate_count = sum(
        record.split == "train" or (not record.split and "train" in record.supplied_splits)
        for record in records
    )
    has_training_images = any(record.split == "train" for record in assigned_records)
    had_training_images = any(record.split == "train" for record in records)
    if held_out_hashes and had_training_images and not has_training_images:
        raise PlantlabError(
            f"Nothing was changed: the hold-out {', '.join(map(str, hold_outs))} would leave no "
            "photo to train on; correct the column, or add the other photos first."
        )
    if candidate_count and reservations and not has_training_images:
        raise PlantlabError(
            f"Nothing was changed: all {candidate_count} training photos match photos marked val "
            "or test, so none could be trained on; correct those marks, or set "
            "data.split.supplied to ignore."
        )
    return assigned_records


def assign_splits(
    grouping: GroupingResult, config: SplitConfig, fill_test: bool = True
) -> list[ImageRecord]:
    """Give each group an id, and a split to each record that has none.

    Without `fill_test`, a new group goes to `test` only if it is reserved for it.
    """
    open_splits = SPLITS if fill_test else SPLITS[:-1]
    reservations = grouping.reservations
    records: list[ImageRecord] = []
    new_groups = []
    exposed_images = find_exposed_images(grouping)
    for group in grouping.groups:
        if any(record.split for record in group):
            records += resolve_split_conflict(group, reservations, exposed_images)
        else:
            retained_records, excluded_records = partition_by_reservation(group, reservations)
            records += excluded_records
            if not fill_test and reservations.get(retained_records[0].sha256) == "test":
                records += [replace(record, split="test") for record in retained_records]
            else:
                new_groups.append(retained_records)

    def get_sort_key(group: list[ImageRecord]) -> tuple[bool, int, bytes]:
        """Put reserved groups first, and small ones last, to even out the fractions."""
        shuffle_key = hashlib.sha256(f"{config.seed}{group[0].sha256}".encode()).digest()
        return group[0].sha256 not in reservations, -len(group), shuffle_key

    allocator = StratifiedSplitAllocator(records, new_groups, config, open_splits)
    chained_groups = _find_chained_groups(new_groups, grouping, allocator.stratum_sizes)
    chained_hashes = {group[0].sha256 for groups in chained_groups.values() for group in groups}
    has_supplied_test = any(reservations.get(group[0].sha256) == "test" for group in new_groups)
    splits_by_reservation = {
        "": open_splits,
        "val": ("val", "gate") if has_supplied_test else open_splits[1:],
        "test": ("test",),
    }
    for group in sorted(new_groups, key=get_sort_key):
        if group[0].sha256 not in chained_hashes:
            reservation = reservations.get(group[0].sha256, "")
            split = allocator.allocate_group(group, splits_by_reservation[reservation])
            records += [replace(record, split=split) for record in group]

    # The bursts of reserved images are already excluded, so their other neighbors add no risk.
    assigned_splits = {
        record.sha256: record.split
        for record in records
        if record.split != EXCLUDED and record.sha256 not in reservations
    }
    for stratum, groups in chained_groups.items():
        chain = _build_chain(groups, grouping.links, assigned_splits)
        splits = allocator.allocate_chain(groups, chain, stratum)
        for group, split in zip(groups, splits, strict=True):
            records += [replace(record, split=split) for record in group]
    return records


def _find_chained_groups(
    groups: list[list[ImageRecord]],
    grouping: GroupingResult,
    stratum_sizes: Mapping[Stratum, int],
) -> dict[Stratum, list[list[ImageRecord]]]:
    """Return the unreserved groups of each small class that have a capture order, in that order."""
    positions: dict[str, int] = {}
    for link in grouping.links:
        positions.setdefault(link.first_hash, len(positions))
        positions.setdefault(link.second_hash, len(positions))
    entries_by_stratum = defaultdict(list)
    for group in groups:
        stratum = get_main_stratum(group)
        group_positions = [
            positions[record.sha256] for record in group if record.sha256 in positions
        ]
        is_small = stratum_sizes[stratum] <= MAX_SEGMENTED_CLASS_SIZE
        if is_small and group_positions and group[0].sha256 not in grouping.reservations:
            entries_by_stratum[stratum].append((min(group_positions), group))
    return {
        stratum: [group for _, group in sorted(entries, key=lambda entry: entry[0])]
        for stratum, entries in sorted(entries_by_stratum.items())
    }


def _build_chain(
    groups: list[list[ImageRecord]],
    links: Iterable[SequenceLink],
    assigned_splits: Mapping[str, str],
) -> GroupChain:
    """Sum the risks of `links`, both between `groups` and from them to `assigned_splits`."""
    group_indices = {record.sha256: index for index, group in enumerate(groups) for record in group}
    cut_risks = np.zeros(len(groups))
    split_risks: list[dict[str, float]] = [defaultdict(float) for _ in groups]
    for first_hash, second_hash, risk in links:
        if first_hash in group_indices and second_hash in group_indices:
            start, end = sorted((group_indices[first_hash], group_indices[second_hash]))
            cut_risks[start + 1 : end + 1] += risk
        elif first_hash in group_indices and second_hash in assigned_splits:
            split_risks[group_indices[first_hash]][assigned_splits[second_hash]] += risk
        elif second_hash in group_indices and first_hash in assigned_splits:
            split_risks[group_indices[second_hash]][assigned_splits[first_hash]] += risk
    sizes = [count_strata(group).total() for group in groups]
    return GroupChain(sizes, cut_risks.tolist(), split_risks)
