"""Ingestion of a source of images as the next dataset version. The source is only read."""

import tempfile
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from plantmodels.common.errors import PlantlabError
from plantmodels.data.cache import PixelCache
from plantmodels.data.config import SplitConfig
from plantmodels.data.crop_records import build_photo_records, supersede_stale_crops
from plantmodels.data.crop_scanning import CropScanner
from plantmodels.data.deduplication.signatures import SIGNATURE_SPEC
from plantmodels.data.labels.leaf_ids import is_copy_id, is_oversized_group, strip_scope
from plantmodels.data.labels.source_annotations import SourceAnnotations
from plantmodels.data.manifest import UNREADABLE, HoldOut, ImageRecord, Manifest
from plantmodels.data.record_builder import QueuedImage, RecordBuilder
from plantmodels.data.scanning import ProgressCallback, scan_files
from plantmodels.data.shards import ShardWriter
from plantmodels.data.sources import Source
from plantmodels.data.splitting.assignment import split_records
from plantmodels.data.splitting.hold_outs import validate_new_hold_outs
from plantmodels.data.store import DatasetStore, RejectedFile
from plantmodels.data.user_columns import ColumnUpdater

REJECT_EXAMPLE_REASON = (
    "it is a reject example; to label it, first take it out with `plantlab data remove --reject`"
)


class NoUsableFileError(PlantlabError):
    """Every file of a source was rejected. `rejected_files` has the reasons, by path."""

    def __init__(self, message: str, rejected_files: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.rejected_files = rejected_files or {}


class UnusableIdsError(PlantlabError):
    """One leaf id covers so many images that the dataset could not be split."""

    @property
    def reason(self) -> str:
        """The message without its remedy, which is an option of `data add`."""
        return str(self).rpartition(";")[0]


@dataclass(frozen=True)
class IngestionResult:
    """The versions before and after an ingestion, and the outcome for each source file."""

    previous_manifest: Manifest
    manifest: Manifest
    rejected_files: dict[str, str]  # the reason, by path
    hashes_by_path: dict[str, str]


def ingest_images(
    source: Source,
    annotations: SourceAnnotations,
    cache: PixelCache,
    split_config: SplitConfig,
    *,
    require_trainable: bool = False,
    restorable_reasons: Container[str] = (),
    hold_outs: Collection[HoldOut] = (),
    dropped_columns: Iterable[str] = (),
    queued_images: Mapping[str, QueuedImage] | None = None,
    temporary_directory: Path | None = None,
    on_progress: ProgressCallback = lambda completed_count, total_count: None,
) -> IngestionResult:
    """Add the labeled files of `source` to `cache.store`, and commit the new version.

    Args:
        require_trainable: Raise, with nothing stored, unless the result can be trained on.
        restorable_reasons: A removed image returns only if its `removal_reason` is one of these.
        hold_outs: The rules to store with the dataset, in addition to those that it has.
        dropped_columns: The names of the columns that are not stored.
        queued_images: What is known of the review queue's images, by SHA-256.
        temporary_directory: Where new shards are staged. By default, the system's.
    """
    previous_manifest = cache.store.load_manifest()
    records = {record.sha256: record for record in previous_manifest.all_records}
    undecodable_hashes = _find_undecodable_hashes(previous_manifest, cache)
    for sha256 in undecodable_hashes:
        records[sha256] = replace(records[sha256], removal_reason=UNREADABLE)

    with tempfile.TemporaryDirectory(dir=temporary_directory) as staging_directory:
        shard_writer = ShardWriter(Path(staging_directory))
        stored_hashes = records.keys() - undecodable_hashes
        export = source.export
        crop_paths = annotations.labels.keys() & export.crops.keys() if export else set()
        file_paths = [path for path in annotations.labels if path not in crop_paths]
        scan = scan_files(source, file_paths, stored_hashes, shard_writer, on_progress)
        if export:
            crop_scanner = CropScanner(source, export, records, stored_hashes)
            paths = [path for path in annotations.labels if path in crop_paths]
            crop_scanner.scan_crops(paths, shard_writer, scan, on_progress)
        rejected_files = _list_unlabeled_files(annotations, source.origin, previous_manifest)
        rejected_files |= annotations.rejected_files | scan.read_errors

        builder = RecordBuilder(
            source.origin,
            annotations,
            scan,
            shard_writer.get_shards_by_hash(),
            ColumnUpdater(previous_manifest.all_records, dropped_columns),
            queued_images or {},
            (*previous_manifest.hold_outs, *hold_outs),
        )
        for sha256, paths in scan.paths_by_hash.items():
            stored_record = records.get(sha256)
            reason = builder.find_rejection_reason(stored_record, paths, restorable_reasons)
            if sha256 in previous_manifest.reject_hashes:
                reason = REJECT_EXAMPLE_REASON
            if reason:
                rejected_files |= dict.fromkeys(paths, reason)
            else:
                records[sha256] = builder.build_record(sha256, stored_record)

        if export:
            records |= supersede_stale_crops(records, source.origin, export, scan)
            records |= build_photo_records(records, source.origin, scan, builder.shards_by_hash)

        is_all_rejected = annotations.labels.keys() <= rejected_files.keys()
        # A dataset that exists still records why the source's readable images were rejected.
        if is_all_rejected and not (records and scan.paths_by_hash):
            # The example is a labeled file, if there is one.
            path = min(annotations.labels or rejected_files)
            message = f"No file in {source.origin} can be used; {path}: {rejected_files[path]}."
            raise NoUsableFileError(message, rejected_files)

        manifest = regroup_records(
            list(records.values()),
            previous_manifest,
            cache,
            split_config,
            scan.signatures,
            hold_outs,
        )
        if require_trainable:
            manifest.validate_trainable()
        _publish_used_shards(shard_writer, manifest, scan.signatures, cache)

    commit_version(cache.store, manifest, source.origin, rejected_files)
    return IngestionResult(
        previous_manifest=previous_manifest,
        manifest=manifest,
        rejected_files=dict(sorted(rejected_files.items())),
        hashes_by_path=scan.hashes_by_path,
    )


def regroup_records(
    records: list[ImageRecord],
    previous_manifest: Manifest,
    cache: PixelCache,
    split_config: SplitConfig,
    new_signatures: Mapping[str, np.ndarray] | None = None,
    new_hold_outs: Collection[HoldOut] = (),
) -> Manifest:
    """Group and split those of `records` that are new, have new leaf ids, or are now held out.

    `new_signatures` has, by SHA-256, the signature of each image that is not stored yet. The
    result has the reject examples and the hold-out rules of `previous_manifest`.
    """
    records = sorted(records, key=lambda record: record.sha256)
    _validate_leaf_ids(records, previous_manifest)
    stored_records = [record for record in records if record.group]
    stored_signatures = cache.load_features(stored_records, SIGNATURE_SPEC)
    signatures_by_hash = {
        record.sha256: signature
        for record, signature in zip(stored_records, stored_signatures, strict=True)
    }
    signatures_by_hash |= new_signatures or {}
    signatures = [signatures_by_hash[record.sha256] for record in records]
    hold_outs = sorted({*previous_manifest.hold_outs, *new_hold_outs})
    records = split_records(
        records, signatures, previous_manifest.all_records, split_config, hold_outs
    )
    manifest = Manifest.from_records([*records, *previous_manifest.reject_records], hold_outs)
    validate_new_hold_outs(manifest, sorted(set(new_hold_outs) - set(previous_manifest.hold_outs)))
    return manifest


def _find_undecodable_hashes(manifest: Manifest, cache: PixelCache) -> set[str]:
    """Return the stored images that the current decoder rejects."""
    cache.load_features(manifest.all_records, SIGNATURE_SPEC)  # decodes any shard not yet cached
    return set(cache.get_decode_errors(manifest.all_records))


def _list_unlabeled_files(
    annotations: SourceAnnotations, origin: str, manifest: Manifest
) -> dict[str, str]:
    """Return, by path, the reason for each file that has no label and is not in `manifest`.

    One directory may be added several times, each time with another annotation file.
    """
    stored_paths = {
        path
        for record in manifest.records
        if record.origin == origin
        for path in (record.path, *record.duplicate_paths)
    }
    return {
        path: reason
        for path, reason in annotations.unlabeled_files.items()
        if path not in stored_paths
    }


def _publish_used_shards(
    shard_writer: ShardWriter,
    manifest: Manifest,
    signatures: Mapping[str, np.ndarray],
    cache: PixelCache,
) -> None:
    """Move the staged shards that `manifest` refers to into the store, and cache `signatures`."""
    shards = {record.shard for record in manifest.all_records} & shard_writer.hashes_by_shard.keys()
    if any(record.region_key and record.shard in shards for record in manifest.records):
        # The descriptor of a rejected crop may be in a used shard, and needs its photo too.
        shards = set(shard_writer.hashes_by_shard)
    for shard in shards:
        hashes = shard_writer.hashes_by_shard[shard]
        cache.save_features(shard, SIGNATURE_SPEC, (signatures[sha256] for sha256 in hashes))
    shard_writer.publish_shards(cache.store, shards)


def commit_version(
    store: DatasetStore,
    manifest: Manifest,
    origin: str,
    reasons_by_path: Mapping[str, str],
    command: str = "add",
) -> None:
    """Commit `manifest`, with `reasons_by_path` replacing the rejected files of `origin`."""
    rejected_files = [file for file in store.list_rejected_files() if file.origin != origin]
    rejected_files += [
        RejectedFile(path, reason, origin) for path, reason in reasons_by_path.items()
    ]
    store.commit_manifest(manifest, f"{command} {origin}", sorted(rejected_files))


def _validate_leaf_ids(records: list[ImageRecord], previous_manifest: Manifest) -> None:
    """Raise `UnusableIdsError` if a new leaf id covers too many of `records`.

    Merging groups is irreversible, so a column of crop names or leaf numbers must not pass as ids.
    """
    previous_ids_by_hash = {
        record.sha256: record.leaf_ids for record in previous_manifest.all_records
    }
    accepted_ids = {leaf_id for leaf_ids in previous_ids_by_hash.values() for leaf_id in leaf_ids}
    labels_by_id = defaultdict(list)
    records = [record for record in records if not record.photo_sha256]  # a photo counts once
    for record in records:
        previous_values = set(map(strip_scope, previous_ids_by_hash.get(record.sha256, ())))
        for leaf_id in record.leaf_ids:
            labels_by_id[leaf_id].append(record.label)
            # An id that a stored image already has under another scope merges nothing new.
            if strip_scope(leaf_id) in previous_values or is_copy_id(leaf_id):
                accepted_ids.add(leaf_id)
    for leaf_id, labels in labels_by_id.items():
        if leaf_id not in accepted_ids and is_oversized_group(labels, len(records)):
            raise UnusableIdsError(
                f"The id '{strip_scope(leaf_id)}' is on {len(labels)} of the {len(records)} "
                "photos, which could then not be split; name a column of leaf or plant ids, or "
                "none, with --group-column."
            )
