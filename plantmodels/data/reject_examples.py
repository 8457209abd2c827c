"""Ingestion of reject examples: unlabeled images that a model should call out of distribution."""

import tempfile
from collections.abc import Container
from dataclasses import replace
from pathlib import Path

from plantmodels.common.errors import PlantlabError
from plantmodels.data.cache import PixelCache
from plantmodels.data.edits import get_labelable_records
from plantmodels.data.ingestion import (
    IngestionResult,
    NoUsableFileError,
    commit_version,
)
from plantmodels.data.labels.masks import MASK_REASON, find_masks
from plantmodels.data.manifest import REJECT_SPLIT, ImageRecord, Manifest
from plantmodels.data.record_builder import describe_removal
from plantmodels.data.scanning import ProgressCallback, scan_files
from plantmodels.data.shards import ShardWriter
from plantmodels.data.sources import Source, is_image_path


def ingest_reject_examples(
    source: Source,
    cache: PixelCache,
    domain: str,
    *,
    restorable_reasons: Container[str] = (),
    temporary_directory: Path | None = None,
    on_progress: ProgressCallback = lambda completed_count, total_count: None,
) -> IngestionResult:
    """Add every image of `source`, in any subdirectory, to `cache.store` as a reject example.

    An image that has a label in the dataset keeps it, and is reported as a rejected file. The
    options are those of `ingest_images`.
    """
    if not any(map(is_image_path, source.files)):
        raise PlantlabError(
            f"{source.origin} contains no images; pass --reject a directory or archive of photos."
        )
    previous_manifest = cache.store.load_manifest()
    labels = {record.sha256: record.label for record in get_labelable_records(previous_manifest)}
    records = {record.sha256: record for record in previous_manifest.reject_records}
    rejected_files = dict.fromkeys(find_masks(source), MASK_REASON)

    with tempfile.TemporaryDirectory(dir=temporary_directory) as staging_directory:
        shard_writer = ShardWriter(Path(staging_directory))
        source_paths = [path for path in source.files if path not in rejected_files]
        stored_hashes = labels.keys() | records.keys()
        scan = scan_files(source, source_paths, stored_hashes, shard_writer, on_progress)
        rejected_files |= scan.read_errors

        for shard, hashes in shard_writer.hashes_by_shard.items():
            for sha256 in hashes:
                path, *duplicate_paths = sorted(scan.paths_by_hash[sha256])
                records[sha256] = ImageRecord(
                    sha256=sha256,
                    origin=source.origin,
                    path=path,
                    label="",
                    domain=domain,
                    capture_time=scan.capture_times[sha256],
                    shard=shard,
                    split=REJECT_SPLIT,
                    duplicate_paths=tuple(duplicate_paths),
                )
        for sha256, paths in scan.paths_by_hash.items():
            if sha256 in labels:
                reason = (
                    f"the dataset has it as {labels[sha256]}; to make it a reject example, first "
                    "take it out with `plantlab data remove`"
                )
                rejected_files |= dict.fromkeys(paths, reason)
            elif records[sha256].removal_reason in restorable_reasons:
                records[sha256] = replace(records[sha256], removal_reason="")
            elif records[sha256].removal_reason:
                rejected_files |= dict.fromkeys(paths, describe_removal(records[sha256]))

        if source.files.keys() <= rejected_files.keys():
            path = min(filter(is_image_path, rejected_files))
            message = f"No file in {source.origin} can be used; {path}: {rejected_files[path]}."
            raise NoUsableFileError(message, rejected_files)
        shard_writer.publish_shards(cache.store, shard_writer.hashes_by_shard)

    manifest = Manifest.from_records(
        [*previous_manifest.all_records, *records.values()], previous_manifest.hold_outs
    )
    commit_version(cache.store, manifest, source.origin, rejected_files, "add --reject")
    return IngestionResult(
        previous_manifest=previous_manifest,
        manifest=manifest,
        rejected_files=dict(sorted(rejected_files.items())),
        hashes_by_path=scan.hashes_by_path,
    )
