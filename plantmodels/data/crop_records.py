"""The records that an export implies besides those of its crops."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace

from plantmodels.common.iterables import group_by
from plantmodels.data.crops import ExportContents, get_photo_path
from plantmodels.data.manifest import CROPPED, ROLLED_BACK, SUPERSEDED, ImageRecord
from plantmodels.data.scanning import ScanResult


def supersede_stale_crops(
    records: Mapping[str, ImageRecord], origin: str, export: ExportContents, scan: ScanResult
) -> dict[str, ImageRecord]:
    """Return, as removed, the crops from `origin` whose box the export has moved or deleted.

    A photo whose current boxes a checkout has rolled back keeps those of that checkout.
    """
    region_keys = defaultdict(set)
    for photo_path, region in export.crops.values():
        photo_sha256 = scan.photo_hashes.get(photo_path, "")
        region_keys[photo_sha256].add(region.get_key(photo_sha256))
    scanned_records = [records[sha256] for sha256 in scan.paths_by_hash if sha256 in records]
    photo_hashes = set(scan.photo_hashes.values()) - {
        record.photo_sha256 for record in scanned_records if record.removal_reason == ROLLED_BACK
    }
    unscanned_paths = export.photos.keys() - scan.photo_hashes.keys()
    return {
        sha256: replace(record, removal_reason=SUPERSEDED)
        for sha256, record in records.items()
        if record.region_key
        and record.origin == origin
        and not record.removal_reason
        and record.photo_sha256 in photo_hashes
        and record.region_key not in region_keys[record.photo_sha256]
        and sha256 not in scan.paths_by_hash
        and get_photo_path(record.path) not in unscanned_paths
    }


def build_photo_records(
    records: Mapping[str, ImageRecord],
    origin: str,
    scan: ScanResult,
    shards_by_hash: Mapping[str, str],
) -> dict[str, ImageRecord]:
    """Return a record for each scanned photo that is in the dataset only through its crops.

    It is never trained on. It links the crops to the photo's copies, bursts and other shots.
    """
    crops_by_photo = group_by(
        (record for record in records.values() if not record.removal_reason),
        lambda record: record.photo_sha256,
    )
    photo_records: dict[str, ImageRecord] = {}
    for path, sha256 in sorted(scan.photo_hashes.items(), reverse=True):
        crops = crops_by_photo.get(sha256)
        record = records.get(sha256)
        if not crops or (record and record.removal_reason != CROPPED):
            continue
        if not record:
            label_counts = Counter(crop.label for crop in crops)
            record = ImageRecord(
                sha256=sha256,
                origin=origin,
                path=path,
                label=max(sorted(label_counts), key=label_counts.__getitem__),
                domain=min(crop.domain for crop in crops),
                capture_time=scan.capture_times[sha256],
                shard=shards_by_hash[sha256],
                removal_reason=CROPPED,
            )
        supplied_splits = {split for crop in crops for split in crop.supplied_splits}
        photo_records[sha256] = replace(
            record,
            supplied_splits=tuple(sorted(supplied_splits)),
            leaf_ids=tuple(sorted(set(record.leaf_ids).union(*(crop.leaf_ids for crop in crops)))),
            columns=tuple(sorted(set.intersection(*(set(crop.columns) for crop in crops)))),
        )
    return photo_records
