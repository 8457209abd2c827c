"""Group evaluated images, and find those that overlap with a model's training data.

Both use the near-duplicate detection of ingestion, on one block of images at a time.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from plantmodels.common.iterables import group_by
from plantmodels.data.deduplication.bursts import get_stratum, has_disjoint_leaf_ids
from plantmodels.data.deduplication.groups import find_groups
from plantmodels.data.deduplication.matches import ImageMatch, find_matches
from plantmodels.data.manifest import ID_LENGTH, ImageRecord, Manifest
from plantmodels.evaluation.image_results import ImageResult, Overlap

EXACT_COPY = "exact copy"
NEAR_DUPLICATE = "near-duplicate"  # the same shot: re-encoded, resized, flipped, rotated or cropped
LEAF_ID = "leaf id"
SIMILAR_SHOT = "similar shot"  # probably another shot of the same leaf
OVERLAP_KINDS = (EXACT_COPY, NEAR_DUPLICATE, LEAF_ID, SIMILAR_SHOT)  # strongest evidence first

FITTED_SPLITS = ("train", "val")  # `val` selects hyperparameters and calibrates
UNFITTED_SPLITS = ("gate", "test")
BLOCK_SIZE = 10_000  # images; matching takes about 40 KB of memory for each
MIN_DISPLACING_COPIES = 3

SignatureLoader = Callable[[Sequence[ImageRecord]], Sequence[np.ndarray]]


@dataclass(frozen=True)
class TrainingData:
    """The images that one model has seen."""

    records_by_hash: dict[str, ImageRecord] = field(default_factory=dict)
    records_by_leaf_id: dict[str, ImageRecord] = field(default_factory=dict)
    held_out_hashes: frozenset[str] = frozenset()
    crops_by_photo_hash: dict[str, ImageRecord] = field(default_factory=dict)

    @classmethod
    def from_manifests(cls, manifests: Sequence[Manifest]) -> "TrainingData":
        """Combine the dataset version of a model with those of the models that it started from."""
        records = [record for manifest in manifests for record in manifest.records]
        fitted_records = [record for record in records if record.split in FITTED_SPLITS]
        fitted_records += [record for manifest in manifests for record in manifest.reject_examples]
        return cls(
            {record.sha256: record for record in fitted_records},
            {leaf_id: record for record in fitted_records for leaf_id in record.leaf_ids},
            frozenset(record.sha256 for record in records if record.split in UNFITTED_SPLITS),
            {record.photo_sha256: record for record in fitted_records if record.photo_sha256},
        )

    def find_overlap(
        self, record: ImageRecord, copy_hashes: Iterable[str], similar_hashes: Iterable[str]
    ) -> Overlap | None:
        """Return the strongest overlap of `record`, given the images whose pixels match it."""
        for kind, hashes in ((EXACT_COPY, [record.sha256]), (NEAR_DUPLICATE, copy_hashes)):
            for sha256 in hashes:
                if sha256 in self.records_by_hash:
                    return Overlap(kind, self.records_by_hash[sha256])
        photo_hash = record.photo_sha256 or record.sha256
        for records in (self.records_by_hash, self.crops_by_photo_hash):
            if photo_hash in records:
                return Overlap(NEAR_DUPLICATE, records[photo_hash])
        for leaf_id in record.leaf_ids:
            if leaf_id in self.records_by_leaf_id:
                return Overlap(LEAF_ID, self.records_by_leaf_id[leaf_id])
        if record.sha256 in self.held_out_hashes:  # splitting has weighed this evidence already
            return None
        for sha256 in similar_hashes:
            training_record = self.records_by_hash.get(sha256)
            if training_record and not has_disjoint_leaf_ids([record], [training_record]):
                return Overlap(SIMILAR_SHOT, training_record)
        return None


def assign_groups_and_overlaps(
    results: Sequence[ImageResult],
    load_signatures: SignatureLoader,
    training_data: Sequence[TrainingData],
    training_signatures: Mapping[str, np.ndarray],
) -> None:
    """Set the `overlaps` of each of `results`, and its record's group and duplicate cluster.

    Args:
        results: Readable images.
        training_data: One for each model.
        training_signatures: By SHA-256, for all the records of `training_data`.
    """
    results_by_hash = group_by(results, lambda result: result.record.sha256)

    def update_results(record: ImageRecord, overlaps: Sequence[Overlap | None]) -> None:
        for result in results_by_hash[record.sha256]:
            result.overlaps = {index: overlap for index, overlap in enumerate(overlaps) if overlap}
            result.record = replace(
                result.record, group=record.group, duplicate_cluster_id=record.duplicate_cluster_id
            )

    unseen_records = []
    for identical_results in results_by_hash.values():
        leaf_ids = {leaf_id for result in identical_results for leaf_id in result.record.leaf_ids}
        record = replace(identical_results[0].record, leaf_ids=tuple(sorted(leaf_ids)))
        if all(record.sha256 in data.records_by_hash for data in training_data):
            update_results(record, [data.find_overlap(record, (), ()) for data in training_data])
        else:
            unseen_records.append(record)

    for block in _split_into_blocks(unseen_records):
        for record, copy_hashes, similar_hashes in _match_block(
            block, load_signatures(block), training_signatures
        ):
            overlaps = [
                data.find_overlap(record, copy_hashes, similar_hashes) for data in training_data
            ]
            update_results(record, overlaps)
    _extend_overlaps_by_leaf_id(results)
    _merge_groups_by_leaf_id([result for result in results if result.record.group])


def _split_into_blocks(records: Sequence[ImageRecord]) -> Iterator[list[ImageRecord]]:
    """Yield up to `BLOCK_SIZE` records at a time, dividing a class only if it is larger.

    The shots of one leaf share a class and a domain, so they are compared with each other.
    """
    block: list[ImageRecord] = []
    for _, stratum_records in sorted(group_by(records, get_stratum).items()):
        stratum_records.sort(key=lambda record: record.path)
        for start in range(0, len(stratum_records), BLOCK_SIZE):
            segment = stratum_records[start : start + BLOCK_SIZE]
            if len(block) + len(segment) > BLOCK_SIZE:
                yield block
                block = []
            block += segment
    if block:
        yield block


def _match_block(
    records: Sequence[ImageRecord],
    signatures: Sequence[np.ndarray],
    training_signatures: Mapping[str, np.ndarray],
) -> Iterator[tuple[ImageRecord, list[str], list[str]]]:
    """Yield each of `records` with its group, and its copies and similar shots in training."""
    training_hashes = list(training_signatures)

    def search_matches(indices: Sequence[int]) -> tuple[list[ImageMatch], list[ImageMatch]]:
        """Return the matches among `indices`, and those from `records` to `training_hashes`."""
        query_count = len(indices)
        candidates = [*(signatures[index] for index in indices), *training_signatures.values()]
        matches = find_matches(candidates, np.arange(query_count))
        internal_matches = [match for match in matches if match.second < query_count]
        return internal_matches, [
            replace(match, first=indices[match.first], second=match.second - query_count)
            for match in matches
            if match.second >= query_count
        ]

    internal_matches, training_matches = search_matches(range(len(records)))
    grouped_records = {
        record.sha256: replace(record, group=group[0].sha256[:ID_LENGTH])
        for group in find_groups(records, signatures, {}, internal_matches).groups
        for record in group
    }
    cluster_ids = [grouped_records[record.sha256].duplicate_cluster_id for record in records]

    # An image has few candidates, and its copies in the source can displace those in training. One
    # copy of each such image is searched again, and every image takes the matches of its copies.
    clusters = group_by(range(len(records)), cluster_ids.__getitem__).values()
    representatives = [cluster[0] for cluster in clusters if len(cluster) >= MIN_DISPLACING_COPIES]
    if representatives:
        training_matches += search_matches(representatives)[1]
    matches_by_cluster = group_by(training_matches, lambda match: cluster_ids[match.first])
    for record in grouped_records.values():
        matches = matches_by_cluster.get(record.duplicate_cluster_id, [])
        copy_hashes = [training_hashes[match.second] for match in matches if match.is_copy]
        similar_hashes = [training_hashes[match.second] for match in matches if not match.is_copy]
        yield record, copy_hashes, similar_hashes


def _extend_overlaps_by_leaf_id(results: Sequence[ImageResult]) -> None:
    """Mark the other shots of each leaf that has a copy in training, which may lack its id."""
    overlaps_by_leaf_id: dict[str, dict[int, Overlap]] = defaultdict(dict)
    for result in results:
        for model_index, (kind, training_record) in result.overlaps.items():
            if kind in (EXACT_COPY, NEAR_DUPLICATE):
                for leaf_id in result.record.leaf_ids:
                    overlaps_by_leaf_id[leaf_id][model_index] = Overlap(LEAF_ID, training_record)
    for result in results:
        for leaf_id in result.record.leaf_ids:
            result.overlaps = overlaps_by_leaf_id.get(leaf_id, {}) | result.overlaps


def _merge_groups_by_leaf_id(results: Sequence[ImageResult]) -> None:
    """Merge the groups that share a leaf id across blocks."""
    groups = DisjointSet(result.record.group for result in results)
    groups_by_leaf_id: dict[str, str] = {}
    for result in results:
        group = result.record.group
        for leaf_id in result.record.leaf_ids:
            groups.merge(groups_by_leaf_id.setdefault(leaf_id, group), group)
    for result in results:
        result.record = replace(result.record, group=groups[result.record.group])
