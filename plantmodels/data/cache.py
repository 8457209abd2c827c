"""A cache of decoded pixels and derived features: memory-mapped files that all runs share."""

import json
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from filelock import FileLock

from plantmodels.common.files import write_atomically
from plantmodels.common.parallel import map_in_threads
from plantmodels.config import DecodeSpec
from plantmodels.data.decoding.decoder import (
    DECODER_VERSION,
    UnreadableImageError,
    create_placeholder,
    decode_square,
    find_decode_error,
)
from plantmodels.data.manifest import ImageRecord
from plantmodels.data.store import DatasetStore

logger = logging.getLogger(__name__)

DECODE_ERRORS_FILE = "errors.json"


@dataclass(frozen=True)
class CachedFeatureSpec:
    """A fixed-size array that is computed from each image file."""

    name: str  # the suffix of its cache files
    dtype: np.dtype  # of one image's array
    compute: Callable[[Iterable[bytes]], Iterable[np.ndarray]]


@dataclass(frozen=True)
class PixelCache:
    """Keeps one file in `directory` for each shard of `store` and each `CachedFeatureSpec`."""

    store: DatasetStore
    directory: Path

    @property
    def feature_directory(self) -> Path:
        """The directory of the `FeatureCache` for these images."""
        return self.directory / "features"

    def load_pixels(
        self, records: Sequence[ImageRecord], decode_spec: DecodeSpec
    ) -> list[np.ndarray]:
        """Return each image as a square uint8 view (H, W, 3), decoded with `decode_spec`."""

        def decode_images(files: Iterable[bytes]) -> Iterable[np.ndarray]:
            return map_in_threads(lambda data: decode_square(data, decode_spec), files)

        size = decode_spec.size
        name = f"{size}.rgb" if decode_spec.framing == "center" else f"{size}-whole.rgb"
        dtype = np.dtype((np.uint8, (size, size, 3)))
        spec = CachedFeatureSpec(name, dtype, decode_images)
        pixels = self.load_features(records, spec)
        errors = self.get_decode_errors(records)
        for record in records:
            if record.sha256 in errors:
                _warn_undecodable_once(record.path, record.sha256, errors[record.sha256])
        return pixels

    def load_features(
        self, records: Sequence[ImageRecord], spec: CachedFeatureSpec
    ) -> list[np.ndarray]:
        """Return each image's array for `spec`. A shard's arrays are computed on first use.

        Shards are immutable, and may hold an image that only an earlier decoder accepted. Its
        array is computed from a placeholder; see `get_decode_errors`.
        """
        features_by_hash: dict[str, np.ndarray] = {}
        for shard in sorted({record.shard for record in records}):
            path = self._get_path(shard, spec.name)
            with self.store.open_shard(shard) as archive, FileLock(path.with_suffix(".lock")):
                hashes = archive.namelist()
                if not path.exists():
                    self._delete_stale_files(shard)
                    self._compute_features(shard, hashes, spec)
            features = np.asarray(np.memmap(path, spec.dtype, "r"))
            features_by_hash.update(zip(hashes, features, strict=True))
        return [features_by_hash[record.sha256] for record in records]

    def save_features(
        self, shard: str, spec: CachedFeatureSpec, features: Iterable[np.ndarray]
    ) -> None:
        """Write the cache file of `shard`. `features` are in the order of the shard's images."""
        path = self._get_path(shard, spec.name)
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            file.writelines(array.tobytes() for array in features)

    def get_decode_errors(self, records: Sequence[ImageRecord]) -> dict[str, str]:
        """Return, by SHA-256, why the cache has used a placeholder for any of `records`."""
        errors: dict[str, str] = {}
        for shard in {record.shard for record in records}:
            path = self._get_path(shard, DECODE_ERRORS_FILE)
            if path.exists():
                errors |= json.loads(path.read_text())
        return {
            record.sha256: errors[record.sha256] for record in records if record.sha256 in errors
        }

    def _get_path(self, shard: str, suffix: str) -> Path:
        return self.directory / f"{shard}-decoder{DECODER_VERSION}-{suffix}"

    def _delete_stale_files(self, shard: str) -> None:
        """Delete the cache files of `shard` that another decoder version wrote."""
        current_prefix = self._get_path(shard, "").name
        for path in self.directory.glob(f"{shard}-*"):
            if not path.name.startswith(current_prefix):
                path.unlink(missing_ok=True)

    def _compute_features(self, shard: str, hashes: list[str], spec: CachedFeatureSpec) -> None:
        try:
            self.save_features(shard, spec, spec.compute(self.store.read_files(shard, hashes)))
        except UnreadableImageError:
            errors = self._save_decode_errors(shard, hashes)
            decodable_files = (
                create_placeholder(data) if sha256 in errors else data
                for sha256, data in zip(hashes, self.store.read_files(shard, hashes), strict=True)
            )
            self.save_features(shard, spec, spec.compute(decodable_files))

    def _save_decode_errors(self, shard: str, hashes: list[str]) -> dict[str, str]:
        """Decode the images `hashes` of `shard`, and save and return the errors by SHA-256."""
        reasons = map_in_threads(find_decode_error, self.store.read_files(shard, hashes))
        errors = {sha256: reason for sha256, reason in zip(hashes, reasons, strict=True) if reason}
        with write_atomically(self._get_path(shard, DECODE_ERRORS_FILE)) as temporary_path:
            temporary_path.write_text(json.dumps(errors))
        return errors


@cache
def _warn_undecodable_once(path: str, sha256: str, reason: str) -> None:
    logger.warning(
        "%r in this dataset version cannot be decoded: %s. Noise is used in its place; "
        "`plantlab data remove %s` makes a version without it.",
        path,
        reason,
        sha256[:12],
    )
