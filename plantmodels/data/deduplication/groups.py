"""Union-find clustering of images into groups, each of which must stay within one split.

Certain links (a duplicate, a leaf id, a crop's photo, an existing group) always merge. So does a
burst, which is limited to about one leaf's shots. Weaker candidate links merge only small groups,
since their transitive closure would otherwise cover a class.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from plantmodels.common.iterables import group_by
from plantmodels.data.deduplication.bursts import (
    IndexPair,
    get_stratum,
    has_disjoint_leaf_ids,
    merge_burst_candidates,
)
from plantmodels.data.deduplication.colors import (
    compute_color_descriptors,
    find_similar_color_pairs,
)
from plantmodels.data.deduplication.matches import ImageMatch, find_matches
from plantmodels.data.deduplication.result import GroupingResult, SequenceLink
from plantmodels.data.deduplication.sequences import (
    AdjacentPair,
    find_adjacent_pairs,
    find_unordered_indices,
)
from plantmodels.data.manifest import ID_LENGTH, ImageRecord

MAX_CANDIDATE_GROUP_SIZE = 40
MIN_GROUP_COUNT = 10  # per class; with fewer, no split could be a tenth of it
MAX_SHUFFLED_DISSIMILARITY = 0.7  # for adjacent images whose numbers are not in capture order


class CandidateLink(NamedTuple):
    """Uncertain evidence that the images at two indices show one leaf."""

    dissimilarity: float  # up to 1 if it is likely; infinite if only their colors suggest it
    first: int
    second: int


def find_groups(
    records: Sequence[ImageRecord],
    signatures: Sequence[np.ndarray],
    reservations: Mapping[str, str],
    matches: Sequence[ImageMatch] | None = None,
    are_unrelated: Callable[[ImageRecord, ImageRecord], bool] = lambda first, second: False,
) -> GroupingResult:
    """Group `records`, and set the `duplicate_cluster_id` of each.

    Only a certain link or a burst groups images that have different `reservations`. `matches`
    are those among `records`, if the caller has already searched for them. Capture order does
    not link two images that `are_unrelated`.
    """
    if matches is None:
        new_indices = np.flatnonzero([not record.duplicate_cluster_id for record in records])
        matches = find_matches(signatures, new_indices) if len(new_indices) else []
    duplicates = [(match.first, match.second) for match in matches if match.is_copy]
    near_duplicates = [(match.first, match.second) for match in matches if not match.is_copy]
    records = _assign_duplicate_clusters(records, duplicates)
    colors = compute_color_descriptors(signatures)
    adjacent_pairs = [
        pair
        for pair in find_adjacent_pairs(records, colors)
        if not are_unrelated(records[pair.first], records[pair.second])
    ]
    record_reservations = [reservations.get(record.sha256, "") for record in records]

    certain_pairs = [
        *_find_pairs_sharing_key([record.duplicate_cluster_id] for record in records),
        *_find_pairs_sharing_key(record.leaf_ids for record in records),
        *_find_pairs_sharing_key([record.photo_sha256 or record.sha256] for record in records),
    ]
    bursts = _build_disjoint_set(len(records), certain_pairs)
    pairs_by_risk = sorted(adjacent_pairs, key=lambda pair: -pair.risk)
    consecutive_shots = [(pair.first, pair.second) for pair in pairs_by_risk if pair.is_burst]
    burst_pairs = merge_burst_candidates(
        records,
        bursts,
        candidates=[*near_duplicates, *consecutive_shots],
        is_reserved=list(map(bool, record_reservations)),
    )

    existing_group_pairs = _find_pairs_sharing_key([record.group] for record in records)
    groups = _build_disjoint_set(len(records), [*certain_pairs, *existing_group_pairs])
    if not all(record.group for record in records):
        candidate_links = [CandidateLink(0.0, *pair) for pair in near_duplicates]
        candidate_links += _find_candidate_links(records, colors, adjacent_pairs)
        merger = _GroupMerger(records, groups, record_reservations)
        merger.merge_bursts(burst_pairs, bursts)
        merger.merge_candidate_links(candidate_links)

    return GroupingResult(
        groups=[
            sorted((records[index] for index in group), key=lambda record: record.sha256)
            for group in groups.subsets()
        ],
        burst_ids={record.sha256: bursts[index] for index, record in enumerate(records)},
        links=[
            SequenceLink(records[pair.first].sha256, records[pair.second].sha256, pair.risk)
            for pair in adjacent_pairs
            if pair.is_capture_order
            and not has_disjoint_leaf_ids([records[pair.first]], [records[pair.second]])
        ],
        reservations=reservations,
    )


def count_unordered_images(records: Sequence[ImageRecord], signatures: Sequence[np.ndarray]) -> int:
    """Count the images with no leaf id or capture order, whose bursts are mostly undetectable."""
    if not records:
        return 0
    adjacent_pairs = find_adjacent_pairs(records, compute_color_descriptors(signatures))
    return len(find_unordered_indices(records, adjacent_pairs))


def _assign_duplicate_clusters(
    records: Sequence[ImageRecord], duplicates: list[IndexPair]
) -> list[ImageRecord]:
    """Extend the clusters of `records` by `duplicates`. A cluster's id is its smallest hash."""
    existing_pairs = _find_pairs_sharing_key([record.duplicate_cluster_id] for record in records)
    clusters = _build_disjoint_set(len(records), [*existing_pairs, *duplicates])
    cluster_ids: dict[int, str] = {}
    for cluster in clusters.subsets():
        cluster_id = min(records[index].sha256 for index in cluster)[:ID_LENGTH]
        cluster_ids |= dict.fromkeys(cluster, cluster_id)
    return [
        record
        if record.duplicate_cluster_id == cluster_ids[index]
        else replace(record, duplicate_cluster_id=cluster_ids[index])
        for index, record in enumerate(records)
    ]


def _build_disjoint_set(element_count: int, pairs: Iterable[IndexPair]) -> DisjointSet:
    disjoint_set = DisjointSet(range(element_count))
    for first, second in pairs:
        disjoint_set.merge(first, second)
    return disjoint_set


def _find_pairs_sharing_key(keys_by_index: Iterable[Iterable[str]]) -> Iterator[IndexPair]:
    """Pair each index with the first index that has the same non-empty key."""
    first_index_by_key: dict[str, int] = {}
    for index, keys in enumerate(keys_by_index):
        for key in keys:
            if key:
                yield first_index_by_key.setdefault(key, index), index


def _find_candidate_links(
    records: Sequence[ImageRecord], colors: np.ndarray, adjacent_pairs: list[AdjacentPair]
) -> list[CandidateLink]:
    """Return the links by capture order, and then those by color alone, strongest first.

    Color is too weak to overrule the user's split, so it links only equal `supplied_splits`.
    """
    order_links = []
    color_pairs = []
    for pair in sorted(adjacent_pairs):
        if pair.is_capture_order:
            order_links.append(CandidateLink(pair.dissimilarity, pair.first, pair.second))
        elif pair.dissimilarity < MAX_SHUFFLED_DISSIMILARITY:
            color_pairs.append((pair.first, pair.second))

    unordered_indices = find_unordered_indices(records, adjacent_pairs)
    for indices in group_by(unordered_indices, lambda index: get_stratum(records[index])).values():
        for first, second in find_similar_color_pairs(colors[indices]):
            color_pairs.append((indices[first], indices[second]))
    color_links = [
        CandidateLink(math.inf, first, second)
        for first, second in color_pairs
        if records[first].supplied_splits == records[second].supplied_splits
    ]
    return [*order_links, *color_links]


class _GroupMerger:
    """Merges uncertain links into `groups`, but never two existing groups or two leaf ids."""

    def __init__(
        self, records: Sequence[ImageRecord], groups: DisjointSet, reservations: Sequence[str]
    ) -> None:
        self.records = records
        self.groups = groups
        self.reservations = reservations  # by record index
        self.stratum_sizes = Counter(map(get_stratum, records))
        self.existing_roots = {
            groups[index] for index, record in enumerate(records) if record.group
        }
        unreserved_groups = {
            (get_stratum(record), groups[index])
            for index, record in enumerate(records)
            if not reservations[index]
        }
        self.group_counts = Counter(stratum for stratum, _ in unreserved_groups)

    def merge_bursts(self, pairs: list[IndexPair], bursts: DisjointSet) -> None:
        """Merge `pairs`, beginning with those whose burst has a reserved image."""
        reserved_bursts = {
            bursts[index] for index, reservation in enumerate(self.reservations) if reservation
        }
        for first, second in pairs:
            if bursts[first] in reserved_bursts:
                self._merge_groups(first, second)
        for first, second in pairs:
            self._merge_if_equally_reserved(first, second)

    def merge_candidate_links(self, links: list[CandidateLink]) -> None:
        """Merge `links` in the order given, where the merged group stays within its size limit."""
        for dissimilarity, first, second in links:
            if self.records[first].group and self.records[second].group:
                continue  # two existing groups are never merged
            roots = {self.groups[first], self.groups[second]}
            max_size = _get_max_group_size(self.stratum_sizes[get_stratum(self.records[first])])
            if roots & self.existing_roots and dissimilarity < math.inf:
                # A full group still takes the later shots of its leaves.
                max_size *= 4 if dissimilarity <= 1 else 2
            if sum(map(self.groups.subset_size, roots)) <= max_size:
                self._merge_if_equally_reserved(first, second)

    def _merge_if_equally_reserved(self, first: int, second: int) -> None:
        """Merge groups with one reservation or none, while their class keeps `MIN_GROUP_COUNT`."""
        roots = {self.groups[first], self.groups[second]}
        if len(roots) == 1:
            return
        indices = (index for root in roots for index in self.groups.subset(root))
        if len({self.reservations[index] for index in indices}) > 1:
            return
        has_spare_groups = self.group_counts[get_stratum(self.records[first])] > MIN_GROUP_COUNT
        if self.reservations[first] or roots & self.existing_roots or has_spare_groups:
            self._merge_groups(first, second)

    def _merge_groups(self, first: int, second: int) -> None:
        roots = {self.groups[first], self.groups[second]}
        if len(roots) == 1 or roots <= self.existing_roots:
            return
        if has_disjoint_leaf_ids(self._list_group_records(first), self._list_group_records(second)):
            return
        self.groups.merge(first, second)
        if not (self.reservations[first] and self.reservations[second]):
            self.group_counts[get_stratum(self.records[first])] -= 1
        if roots & self.existing_roots:
            self.existing_roots.add(self.groups[first])

    def _list_group_records(self, member: int) -> list[ImageRecord]:
        return [self.records[index] for index in self.groups.subset(member)]


def _get_max_group_size(stratum_size: int) -> int:
    """Return the size limit for candidate links, at which the splits can meet their fractions.

    It is 4% of the stratum. A small one allows up to 10%, so that a group can hold a whole leaf.
    """
    small_stratum_limit = min(stratum_size // 10, 8)
    return min(MAX_CANDIDATE_GROUP_SIZE, max(stratum_size // 25, small_stratum_limit, 1))
