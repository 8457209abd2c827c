"""Open a workspace's dataset, and change it with one writer at a time."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from plantmodels.common.errors import DISK_FULL_MESSAGE, PlantlabError, is_disk_full
from plantmodels.data.cache import PixelCache
from plantmodels.data.manifest import Manifest
from plantmodels.data.store import DatasetStore
from tasks.common.locks import acquire_workspace_lock
from tasks.common.workspace import Workspace
from tasks.storage import dvc
from tasks.storage.dataset_identity import write_dataset_id
from tasks.storage.store_selection import open_pixel_cache

if TYPE_CHECKING:
    from tasks.storage.dataset_sync import DatasetSynchronizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DatasetTransaction:
    """Write access to a dataset that is locked, and reconciled with the remote."""

    workspace: Workspace
    pixel_cache: PixelCache
    temporary_directory: Path  # emptied when the transaction ends

    @property
    def store(self) -> DatasetStore:
        return self.pixel_cache.store


def open_store(workspace: Workspace) -> DatasetStore:
    """Return the dataset, reconciled with the remote unless it is read-only or being changed.

    Each call lists the remote, so a command calls this once.
    """
    store = DatasetStore(workspace.dataset_directory)
    has_versions = bool(store.read_commits())
    if has_versions and not os.access(store.directory, os.W_OK):
        return store
    with _acquire_dataset_lock(workspace, wait=not has_versions) as is_locked:
        if is_locked:
            remote_error = _synchronize_dataset(workspace).remote_error
            if remote_error:
                logger.warning("%s; continuing with the versions in this workspace.", remote_error)
    return store


@contextmanager
def open_dataset_transaction(workspace: Workspace) -> Iterator[DatasetTransaction]:
    """Lock and reconcile the dataset for the block, and then push it.

    Afterwards the store's versions are in the archive, in `dvc.lock` and in DVC's remote. Raises
    `DatasetPushError` if the remote fails; the next transaction then completes the push.
    """
    try:
        with _acquire_dataset_lock(workspace):
            synchronizer = _synchronize_dataset(workspace)
            initial_index = synchronizer.store.read_index()
            temporary_directory = workspace.get_state_directory("incoming")
            try:
                yield DatasetTransaction(workspace, synchronizer.pixel_cache, temporary_directory)
            finally:
                _delete_temporary_files(workspace)
            if synchronizer.remote_error or synchronizer.store.read_index() != initial_index:
                synchronizer = _synchronize_dataset(workspace)
            synchronizer.complete_push()
    except OSError as error:
        if not is_disk_full(error):
            raise
        raise PlantlabError(DISK_FULL_MESSAGE) from error


def start_new_dataset(workspace: Workspace) -> None:
    """Give the workspace an empty dataset. The current one stays in its archive."""
    with _acquire_dataset_lock(workspace):
        write_dataset_id(workspace)
        _synchronize_dataset(workspace)


def load_existing_version(store: DatasetStore, version: str | None = None) -> Manifest:
    """Return the manifest of `version`, by default the latest. Refuses an empty dataset."""
    manifest = store.load_manifest(version)
    if not (manifest.all_records or manifest.reject_records):
        raise PlantlabError("There are no photos yet; add some with `plantlab data add`.")
    return manifest


def _synchronize_dataset(workspace: Workspace) -> "DatasetSynchronizer":
    from tasks.storage.dataset_sync import DatasetSynchronizer  # imports DVC

    _delete_temporary_files(workspace)
    dvc.initialize_repository(workspace)
    synchronizer = DatasetSynchronizer(workspace, open_pixel_cache(workspace))
    synchronizer.pull_versions()
    synchronizer.push_versions()
    return synchronizer


def _acquire_dataset_lock(workspace: Workspace, wait: bool = True) -> AbstractContextManager[bool]:
    holder_description = "another command that is changing the dataset"
    return acquire_workspace_lock(workspace, "dataset", holder_description, wait)


def _delete_temporary_files(workspace: Workspace) -> None:
    shutil.rmtree(workspace.get_state_directory("incoming"))
    for partial_path in workspace.dataset_directory.rglob(".*.partial"):
        partial_path.unlink()
