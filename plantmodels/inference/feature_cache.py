"""A bounded disk cache of a frozen transformer's features, which all runs and versions share.

An entry is named by the hash of the decoded pixels, in a directory that is named by the hash of
everything else that determines it. No entry can thus be stale.
"""

import hashlib
import logging
import os
import shutil
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from plantmodels.common.errors import PlantlabError
from plantmodels.common.files import write_atomically
from plantmodels.common.hardware import uses_bf16
from plantmodels.data.preprocessing import Preprocessing
from plantmodels.inference.extraction import extract_features
from plantmodels.networks.frozen_transformer import FrozenTransformer

logger = logging.getLogger(__name__)

LAYOUT_VERSION = 1  # increment it when `FrozenTransformer` packs its features differently
SIZE_VARIABLE = "PLANTLAB_FEATURE_CACHE_GB"
DEFAULT_SIZE_GB = 20
EVICTION_FRACTION = 0.05  # of the limit: what one scan of the directory makes room for
MIN_FREE_DISK_BYTES = 2e9  # left for checkpoints and models


class FeatureCache:
    """Returns the features of decoded images, and computes only those that are not on disk.

    It evicts the least recently used entries, but none that was used since its own creation: a
    dataset that is larger than the cache would otherwise evict each entry before its next use.
    """

    def __init__(
        self,
        directory: Path,
        transformer: FrozenTransformer,
        preprocessing: Preprocessing,
        precision: str = "auto",
    ) -> None:
        self._directory = directory
        self._transformer = transformer
        self._preprocessing = preprocessing
        self._precision = precision
        self._device = next(transformer.parameters()).device
        self._max_bytes = get_size_limit()
        self._creation_time = time.time()
        self._reserved_bytes = 0.0  # what may be written before the next scan
        self._is_full = False

    def load_features(self, pixels: Tensor) -> Tensor:
        """Return float16 features (B, T, C) for uint8 `pixels` (B, H, W, 3)."""
        paths = [self._get_path(image) for image in pixels.cpu().numpy()]
        entries = {path: entry for path in paths if (entry := _read_entry(path)) is not None}
        missing_indices = [index for index, path in enumerate(paths) if path not in entries]
        if missing_indices:
            new_entries = self._compute_entries(pixels[missing_indices])
            for index, entry in zip(missing_indices, new_entries, strict=True):
                entries[paths[index]] = entry
                self._write_entry(paths[index], entry)
        features = torch.from_numpy(np.stack([entries[path] for path in paths]))
        return features.to(self._device)

    @cached_property
    def entry_directory(self) -> Path:
        """The directory of this cache's entries. Caches that share it give the same features."""
        preprocessing = self._preprocessing
        is_bf16 = uses_bf16(self._device, self._precision)
        settings = (preprocessing.crop_size, preprocessing.mean, preprocessing.std, is_bf16)
        digest = hashlib.sha256(repr((LAYOUT_VERSION, self._transformer.name, settings)).encode())
        digest.update(bytes(self._transformer.tuned_block_count))  # selects the trunk tokens
        for tensor in self._transformer.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy().data)
        return self._directory / digest.hexdigest()[:20]

    def _get_path(self, image: np.ndarray) -> Path:
        digest = hashlib.sha256(np.ascontiguousarray(image).data)
        return self.entry_directory / f"{digest.hexdigest()}.npy"

    @torch.no_grad()
    def _compute_entries(self, pixels: Tensor) -> np.ndarray:
        images = self._preprocessing(pixels.to(self._device))
        return extract_features(self._transformer, images, self._precision).half().cpu().numpy()

    def _write_entry(self, path: Path, entry: np.ndarray) -> None:
        if self._reserved_bytes < entry.nbytes and not self._is_full:
            self._reserve_space(entry.nbytes)
        if self._is_full:
            return
        self._reserved_bytes -= entry.nbytes
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.save(file, entry)

    def _reserve_space(self, min_bytes: int) -> None:
        """Evict entries until a fraction of the limit is free, or only those in use remain."""
        entries = []
        for path in self._directory.glob("*/*.npy"):
            with suppress(FileNotFoundError):  # evicted by another process
                status = path.stat()
                entries.append((status.st_mtime, status.st_size, path))
        self._directory.mkdir(parents=True, exist_ok=True)
        free_bytes = min(
            self._max_bytes - sum(size for _, size, _ in entries),
            shutil.disk_usage(self._directory).free - MIN_FREE_DISK_BYTES,
        )
        requested_bytes = max(min_bytes, EVICTION_FRACTION * self._max_bytes)
        for last_use_time, size, path in sorted(entries):
            if free_bytes >= requested_bytes or last_use_time >= self._creation_time:
                break
            path.unlink(missing_ok=True)
            free_bytes += size
        self._reserved_bytes = min(free_bytes, requested_bytes)
        self._is_full = free_bytes < min_bytes
        if self._is_full:
            logger.warning(
                "The feature cache has reached %g GB or nearly filled its disk, so further "
                "features are computed each time they are needed; free some space, or raise %s.",
                self._max_bytes / 1e9,
                SIZE_VARIABLE,
            )


def get_size_limit() -> float:
    """Return the cache's maximum size in bytes, from the environment."""
    text = os.environ.get(SIZE_VARIABLE) or str(DEFAULT_SIZE_GB)
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise PlantlabError(f"{SIZE_VARIABLE} must be a number of gigabytes, not '{text}'.")


def _read_entry(path: Path) -> np.ndarray | None:
    """Return the entry at `path` and mark it as used, or None if it is missing or damaged."""
    try:
        entry = np.load(path)
        now = time.time()
        os.utime(path, (now, now))
    except (OSError, ValueError, EOFError):
        return None
    return entry
