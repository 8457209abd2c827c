"""The store from which workers read the dataset, and in which they save checkpoints and models.

Ray workers import this module, so it must not import Prefect, MLflow or DVC.
"""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from plantmodels.common.errors import PlantlabError
from plantmodels.config import DecodeSpec
from plantmodels.data.cache import PixelCache


class ArtifactStore(Protocol):
    """Files and directories by key. A key has the form of a relative path."""

    @property
    def location(self) -> str:
        """The store's name in messages and in a flow's saved state."""

    def open_dataset(self, version: str) -> PixelCache:
        """Make the images of dataset `version` available on this node, and return their cache."""

    @contextmanager
    def open_local_path(self, key: str) -> Iterator[Path]:
        """Yield the path at which this node reads or writes `key` during the block."""

    def exists(self, key: str) -> bool:
        """Return whether anything is stored under `key`."""

    def download(self, key: str, local_path: Path) -> Path:
        """Copy whatever is stored under `key` to `local_path`, and return `local_path`."""

    def upload(self, key: str, local_path: Path, retry: bool = True) -> None:
        """Store `local_path` under `key`. With `retry`, wait for the end of an outage."""

    def delete(self, key: str) -> None:
        """Delete whatever is stored under `key`."""


@dataclass(frozen=True)
class LocalArtifactStore(ArtifactStore):
    """A directory in the workspace. Local paths are the stored files, so nothing is copied."""

    pixel_cache: PixelCache
    root: Path

    @property
    def location(self) -> str:
        return "the workspace"  # stored in the state of interrupted flows

    def open_dataset(self, version: str) -> PixelCache:
        dataset_store = self.pixel_cache.store
        if not dataset_store.read_commits():
            raise PlantlabError(
                f"A node of the Ray cluster cannot see {dataset_store.directory}; give the "
                "workspace an S3 remote with `dvc remote add -d NAME s3://BUCKET/PREFIX`, or share "
                "its disk."
            )
        return self.pixel_cache

    @contextmanager
    def open_local_path(self, key: str) -> Iterator[Path]:
        yield self.root / key

    def exists(self, key: str) -> bool:
        return (self.root / key).exists()

    def download(self, key: str, local_path: Path) -> Path:
        return local_path

    def upload(self, key: str, local_path: Path, retry: bool = True) -> None:
        pass

    def delete(self, key: str) -> None:
        path = self.root / key
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def prefetch_dataset(
    artifact_store: ArtifactStore, version: str, decode_specs: Iterable[DecodeSpec]
) -> None:
    """Download and decode dataset `version` on this node, so that no run's time includes that."""
    pixel_cache = artifact_store.open_dataset(version)
    records = pixel_cache.store.load_manifest(version).records
    for decode_spec in decode_specs:
        pixel_cache.load_pixels(records, decode_spec)
