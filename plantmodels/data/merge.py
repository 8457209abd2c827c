"""Three-way merge of dataset versions that separate clones made concurrently.

The result depends only on the commits, so every clone that merges them creates the same commit.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from scipy.cluster.hierarchy import DisjointSet

from plantmodels.data.cache import PixelCache
from plantmodels.data.config import SplitConfig
from plantmodels.data.edits import rename_label
from plantmodels.data.history import Commit, find_ancestors, find_heads
from plantmodels.data.ingestion import regroup_records
from plantmodels.data.labels.multi_label import join_labels
from plantmodels.data.labels.names import get_canonical_name
from plantmodels.data.manifest import (
    CONFLICTING,
    CROPPED,
    EXCLUDED,
    REMOVED,
    SPLITS,
    HoldOut,
    ImageRecord,
    Manifest,
)
from plantmodels.data.record_builder import describe_label_conflict
from plantmodels.data.splitting.hold_outs import is_held_out, list_held_out_groups
from plantmodels.data.store import RejectedFile
from plantmodels.data.user_columns import ColumnUpdater, ColumnValues

LABEL_FIELDS = ("label", "additional_labels", "is_corrected", "former_labels", "additional_renames")
# Each tuple of `ImageRecord` fields is taken whole from one side.
FIELD_GROUPS = (
    LABEL_FIELDS,
    ("origin", "path", "duplicate_paths", "source_label"),
    ("domain",),
    ("photo_sha256", "box", "region_key"),
    ("removal_reason",),
)
SPLIT_PRECEDENCE = (*SPLITS, EXCLUDED)
SPLIT_CONFLICT_REASON = "excluded, since two clones put its group in different splits"
REJECT_CONFLICT_REASON = "keeps its label, though another clone added it as a reject example"


class MergeResult(NamedTuple):
    """A merged version, and the images that the merge removed or excluded."""

    manifest: Manifest
    conflicts: list[RejectedFile]


def create_merge_commit(
    heads: Sequence[Commit], commits_by_key: Mapping[str, Commit], cache: PixelCache
) -> tuple[Commit, list[RejectedFile]]:
    """Return a commit that has `heads` as its parents, and the images that it had to exclude."""
    manifest, conflicts = _merge_heads(heads, commits_by_key, cache)
    rejected_files = {file for head in heads for file in cache.store.read_rejected_files(head)}
    commit = cache.store.create_commit(
        manifest,
        description=f"merge {' and '.join(head.version_id for head in heads)}",
        rejected_files=sorted({*rejected_files, *conflicts}),
        parents=heads,
        created=max(head.created for head in heads),
    )
    return commit, conflicts


def _merge_heads(
    heads: Sequence[Commit], commits_by_key: Mapping[str, Commit], cache: PixelCache
) -> MergeResult:
    """Merge `heads` pairwise, from the first to the last."""
    if not heads:
        return MergeResult(Manifest([]), [])
    *earlier_heads, last_head = heads
    last_manifest = cache.store.read_manifest(last_head)
    if not earlier_heads:
        return MergeResult(last_manifest, [])
    earlier_result = _merge_heads(earlier_heads, commits_by_key, cache)
    common_ancestors = find_ancestors(earlier_heads, commits_by_key)
    common_ancestors &= find_ancestors([last_head], commits_by_key)
    # Several latest common ancestors are themselves merged into the base.
    base = _merge_heads(find_heads(common_ancestors), commits_by_key, cache).manifest
    manifest, conflicts = merge_manifests(base, earlier_result.manifest, last_manifest, cache)
    return MergeResult(manifest, [*earlier_result.conflicts, *conflicts])


def merge_manifests(
    base: Manifest, first: Manifest, second: Manifest, cache: PixelCache
) -> MergeResult:
    """Combine the changes that `first` and `second` made to `base`.

    An image with two new labels leaves the dataset until it is relabeled. An image in two splits
    is excluded, and so is one whose group now spans splits. A label replaces a reject example.
    The hold-out rules of either side apply to the images of both.
    """
    base_records, first_records, second_records = _align_names(base, first, second)
    # A record with no `duplicate_cluster_id` is compared with all others when it is regrouped,
    # which finds near-duplicates across the sides.
    records = first_records | {
        sha256: replace(record, duplicate_cluster_id="")
        for sha256, record in second_records.items()
    }
    groups = DisjointSet(
        record.group for record in (*first_records.values(), *second_records.values())
    )
    conflict_reasons: dict[str, str] = {}
    hashes_in_two_splits = set()
    hold_outs = {*first.hold_outs, *second.hold_outs}
    first_held_groups = list_held_out_groups(first)
    second_held_groups = list_held_out_groups(second)
    for sha256 in first_records.keys() & second_records.keys():
        first_record = first_records[sha256]
        second_record = second_records[sha256]
        base_record = base_records.get(sha256) or _infer_base_record(first_record, second_record)
        record = _merge_records(base_record, first_record, second_record)
        is_held_in_first = first_record.group in first_held_groups
        if is_held_in_first != (second_record.group in second_held_groups):
            held_record = first_record if is_held_in_first else second_record
            record = replace(record, group=held_record.group, split=held_record.split)
        else:
            groups.merge(first_record.group, second_record.group)
            if first_record.split != second_record.split and not is_held_out(record, hold_outs):
                hashes_in_two_splits.add(sha256)
        changed_labels = {first_record.labels, second_record.labels} - {base_record.labels}
        if len(set(map(frozenset, changed_labels))) > 1 and not record.removal_reason:
            new_labels = sorted(map(join_labels, changed_labels))
            record = replace(record, removal_reason=CONFLICTING)
            conflict_reasons[sha256] = describe_label_conflict(record, " and ".join(new_labels))
        records[sha256] = record

    manifest = Manifest.from_records(
        replace(record, split=EXCLUDED) if record.sha256 in hashes_in_two_splits else record
        for record in _regroup_merged_records(records, groups, hold_outs, cache)
    )
    previously_excluded_hashes = {
        record.sha256 for side in (first, second) for record in side.get_split(EXCLUDED)
    }
    for record in manifest.get_split(EXCLUDED):
        if record.sha256 not in previously_excluded_hashes:
            conflict_reasons[record.sha256] = SPLIT_CONFLICT_REASON
    reject_records = _merge_reject_records(base, first, second)
    for record in manifest.records:
        reject_record = reject_records.get(record.sha256)
        if reject_record and not reject_record.removal_reason:
            reject_records[record.sha256] = replace(reject_record, removal_reason=REMOVED)
            conflict_reasons.setdefault(record.sha256, REJECT_CONFLICT_REASON)
    manifest = Manifest.from_records([*manifest.all_records, *reject_records.values()], hold_outs)
    conflicts = [
        RejectedFile(records[sha256].path, reason, records[sha256].origin)
        for sha256, reason in conflict_reasons.items()
    ]
    return MergeResult(manifest, sorted(conflicts))


def _merge_reject_records(
    base: Manifest, first: Manifest, second: Manifest
) -> dict[str, ImageRecord]:
    """Return the records by hash, each from the side that changed it, or `second` if both did."""
    records = {record.sha256: record for record in first.reject_records}
    base_records = set(base.reject_records)
    for record in second.reject_records:
        if record not in base_records or record.sha256 not in records:
            records[record.sha256] = record
    return records


def _regroup_merged_records(
    records: Mapping[str, ImageRecord],
    groups: DisjointSet,
    hold_outs: Iterable[HoldOut],
    cache: PixelCache,
) -> list[ImageRecord]:
    """Give each set of merged `groups` one id, and then group `records` across the sides."""
    merged_ids = {group_id: min(subset) for subset in groups.subsets() for group_id in subset}
    merged_records = [
        replace(record, group=merged_ids[record.group]) for record in records.values()
    ]
    manifest = Manifest.from_records(merged_records, hold_outs)
    # Every record has a split, so the split fractions have no effect.
    return regroup_records(merged_records, manifest, cache, SplitConfig()).all_records


def _infer_base_record(first: ImageRecord, second: ImageRecord) -> ImageRecord:
    """Return an image that both sides added as it was before either corrected or removed it."""
    if (first.removal_reason == CROPPED) != (second.removal_reason == CROPPED):
        return first if first.removal_reason == CROPPED else second  # the other has it whole
    if first.is_corrected != second.is_corrected and first.source_label == second.source_label:
        uncorrected_record = second if first.is_corrected else first
        return replace(uncorrected_record, removal_reason="", columns=())
    return replace(first, label="", removal_reason="", columns=())


def _merge_records(base: ImageRecord, first: ImageRecord, second: ImageRecord) -> ImageRecord:
    """Take each group of fields from the side that changed it, or from `second` if both did."""
    first_values: dict[str, Any] = {}
    for field_names in FIELD_GROUPS:
        if all(getattr(second, name) == getattr(base, name) for name in field_names):
            first_values |= {name: getattr(first, name) for name in field_names}
    if first.labels != base.labels and second.labels == base.labels:
        first_values |= {name: getattr(first, name) for name in LABEL_FIELDS}
    is_same_cluster = first.duplicate_cluster_id == second.duplicate_cluster_id
    return replace(
        second,
        **first_values,
        # The split that models have seen most of decides which other images of the group leak.
        split=min(first.split, second.split, key=SPLIT_PRECEDENCE.index),
        columns=_merge_columns(base, first, second),
        leaf_ids=tuple(sorted({*first.leaf_ids, *second.leaf_ids})),
        supplied_splits=tuple(sorted({*first.supplied_splits, *second.supplied_splits})),
        duplicate_cluster_id=first.duplicate_cluster_id if is_same_cluster else "",
    )


def _merge_columns(base: ImageRecord, first: ImageRecord, second: ImageRecord) -> ColumnValues:
    """Take each column from the side that changed it, or from `second` if both did."""
    columns = []
    for name in sorted({name for name, _ in (*first.columns, *second.columns)}):
        side = first if second.get_column(name) == base.get_column(name) else second
        if side.get_column(name):
            columns.append((name, side.get_column(name)))
    return tuple(columns)


def _align_names(base: Manifest, first: Manifest, second: Manifest) -> list[dict[str, ImageRecord]]:
    """Return each manifest's records by hash, with the same class and domain names in all three.

    A class that one side renamed is renamed everywhere. A name that both sides introduced takes
    the spelling in `first`.
    """
    renames = {
        former_label: label
        for side, other_side in ((first, second), (second, first))
        for former_label, label in side.class_renames.items()
        if former_label in base.classes
        and other_side.class_renames.get(former_label, label) == label
    }
    new_classes = set(first.classes) - {*base.classes, *second.classes}
    class_spellings = {name: get_canonical_name(name, new_classes) for name in second.classes}
    new_domains = first.domains - base.domains - second.domains
    domain_spellings = {name: get_canonical_name(name, new_domains) for name in second.domains}

    column_updater = ColumnUpdater([*base.all_records, *first.all_records])

    def rename_record(record: ImageRecord) -> ImageRecord:
        for label in record.labels:
            if label in renames and label in record.labels:
                record = rename_label(record, label, renames[label])
        return replace(
            record.with_labels([class_spellings.get(label, label) for label in record.labels]),
            domain=domain_spellings.get(record.domain, record.domain),
            columns=column_updater.update_columns(record.columns, {}),
        )

    return [
        {record.sha256: rename_record(record) for record in manifest.all_records}
        for manifest in (base, first, second)
    ]
