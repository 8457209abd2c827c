"""The pass over an export's photos: each is stored once, with a descriptor for each new crop."""

import hashlib
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from plantmodels.common.iterables import group_by
from plantmodels.common.parallel import map_in_threads
from plantmodels.data.crop_descriptors import CropDescriptor
from plantmodels.data.crops import ExportContents, PhotoCropper, get_photo_path
from plantmodels.data.decoding.decoder import UnreadableImageError, get_capture_time
from plantmodels.data.deduplication.signatures import compute_signature
from plantmodels.data.manifest import ImageRecord
from plantmodels.data.scanning import ProgressCallback, ScannedCrop, ScanResult, read_files
from plantmodels.data.shards import ShardWriter
from plantmodels.data.sources import Source

MAX_DESCRIPTORS_PER_SHARD = 2000  # bounds the size of a shard's file in the pixel cache


@dataclass
class _ScannedPhoto:
    """One photo and its crops, which are keyed by path."""

    path: str
    sha256: str
    data: bytes = b""
    capture_time: float | None = None
    crops: dict[str, tuple[str, ScannedCrop]] = field(default_factory=dict)  # with each one's hash
    signatures: dict[str, np.ndarray] = field(default_factory=dict)  # of new images, by hash
    errors: dict[str, str] = field(default_factory=dict)


class CropScanner:
    """Scans the crops of `source` for a dataset that has `records`, which are keyed by hash."""

    def __init__(
        self,
        source: Source,
        export: ExportContents,
        records: Mapping[str, ImageRecord],
        stored_hashes: Container[str],
    ) -> None:
        self.source = source
        self.export = export
        self.records = records
        self.stored_hashes = stored_hashes
        self.records_by_region = {
            record.region_key: record
            for record in records.values()
            if record.region_key and record.sha256 in stored_hashes
        }
        self.paths_by_photo: dict[str, list[str]] = {}

    def scan_crops(
        self,
        paths: Iterable[str],
        shard_writer: ShardWriter,
        result: ScanResult,
        on_progress: ProgressCallback,
    ) -> None:
        """Record the crops at `paths` in `result`, and add what is new to `shard_writer`.

        A photo is not read if `source.hashes` identifies it, and all its regions are stored.
        """
        self.paths_by_photo = group_by(paths, lambda path: self.export.crops[path].photo_path)
        for record in self.records.values():
            # A photo that has lost all its boxes is scanned, so that its crops are superseded.
            if record.region_key and not record.removal_reason:
                self.paths_by_photo.setdefault(get_photo_path(record.path), [])
        photo_paths = [path for path in self.export.photos if path in self.paths_by_photo]
        known_photos = {path: self._find_stored_photo(path) for path in photo_paths}
        for photo in filter(None, known_photos.values()):
            _record_photo(result, photo)

        paths_to_read = [path for path, photo in known_photos.items() if not photo]
        read_errors: dict[str, str] = {}
        concurrency = self.source.max_concurrent_reads
        files = read_files(self.export.photos, paths_to_read, concurrency, read_errors)
        new_crops: dict[str, ScannedCrop] = {}
        for completed_count, photo in enumerate(map_in_threads(self._scan_photo, files), 1):
            on_progress(completed_count, len(paths_to_read))
            if photo.path in read_errors:
                crop_paths = self.paths_by_photo[photo.path]
                result.read_errors |= dict.fromkeys(crop_paths, read_errors[photo.path])
                continue
            if photo.sha256 in photo.signatures and photo.sha256 not in result.signatures:
                shard_writer.add_image(photo.sha256, photo.data)
                result.capture_times[photo.sha256] = photo.capture_time
            for sha256, crop in photo.crops.values():
                if sha256 in photo.signatures and sha256 not in result.capture_times:
                    new_crops[sha256] = crop
                    result.capture_times[sha256] = None
            _record_photo(result, photo)
        shard_writer.flush()
        self._write_descriptors(new_crops, shard_writer)

    def _find_stored_photo(self, photo_path: str) -> _ScannedPhoto | None:
        photo = _ScannedPhoto(photo_path, self.source.hashes.get(photo_path, ""))
        is_stored = photo.sha256 in self.stored_hashes and not self._match_stored_crops(photo)
        return photo if is_stored else None

    def _match_stored_crops(self, photo: _ScannedPhoto) -> list[str]:
        """Fill in the crops of `photo` that the dataset has, and return the others' paths."""
        new_paths = []
        for path in self.paths_by_photo[photo.path]:
            key = self.export.crops[path].region.get_key(photo.sha256)
            record = self.records_by_region.get(key)
            if record:
                photo.crops[path] = record.sha256, ScannedCrop(photo.sha256, record.box, key)
            else:
                new_paths.append(path)
        return new_paths

    def _scan_photo(self, file: tuple[str, bytes]) -> _ScannedPhoto:
        photo_path, data = file
        photo = _ScannedPhoto(photo_path, hashlib.sha256(data).hexdigest(), data)
        cropper = PhotoCropper(lambda: data)
        for path in self._match_stored_crops(photo):
            region = self.export.crops[path].region
            try:
                box = cropper.locate_region(region)
                crop_data = cropper.encode_crop(box)
            except UnreadableImageError as error:
                photo.errors[path] = str(error)
                continue
            sha256 = hashlib.sha256(crop_data).hexdigest()
            photo.crops[path] = sha256, ScannedCrop(photo.sha256, box, region.get_key(photo.sha256))
            if sha256 not in self.stored_hashes:
                photo.signatures[sha256] = compute_signature(crop_data)
        if photo.crops and photo.sha256 not in self.stored_hashes:
            photo.signatures[photo.sha256] = compute_signature(data)
            photo.capture_time = get_capture_time(data)
        return photo

    def _write_descriptors(self, crops: Mapping[str, ScannedCrop], writer: ShardWriter) -> None:
        new_shards = writer.get_shards_by_hash()
        for count, (sha256, (photo_sha256, box, _)) in enumerate(crops.items(), 1):
            shard = new_shards.get(photo_sha256) or self.records[photo_sha256].shard
            left, top, right, bottom = box
            descriptor = CropDescriptor(photo_sha256, shard, (left, top, right, bottom))
            writer.add_image(sha256, descriptor.to_bytes())
            if count % MAX_DESCRIPTORS_PER_SHARD == 0:
                writer.flush()
        writer.flush()


def _record_photo(result: ScanResult, photo: _ScannedPhoto) -> None:
    result.photo_hashes[photo.path] = photo.sha256
    result.signatures |= photo.signatures
    result.read_errors |= photo.errors
    for path, (sha256, crop) in photo.crops.items():
        result.paths_by_hash[sha256].append(path)
        result.crops[path] = crop
