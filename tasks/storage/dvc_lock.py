"""The copy of the dataset that `dvc.lock` records, read from DVC's cache."""

import json
import shutil
from pathlib import Path

from plantmodels.common.files import write_atomically
from plantmodels.data.history import DatasetIndex, read_index
from plantmodels.data.store import DATA_FILE_PATTERN, DatasetStore
from tasks.common.workspace import Workspace
from tasks.storage import dvc
from tasks.storage.dvc_objects import get_object_path


class LockedDataset:
    """The dataset that `dvc.lock` recorded when this object was created."""

    def __init__(self, workspace: Workspace, cache_directory: Path) -> None:
        self.workspace = workspace
        self.cache_directory = cache_directory
        # The hash of its file listing; empty if `dvc.lock` records no dataset.
        self.md5: str = dvc.read_lock_entry(workspace).get("md5", "")

    def fetch_index(self, store: DatasetStore) -> DatasetIndex:
        """Return its index, after fetching into DVC's cache what neither that nor `store` has."""
        if not self.md5:
            return DatasetIndex("", [])
        cached_paths = self._list_cached_paths()
        required_paths = cached_paths.keys() - store.list_data_files()
        if not cached_paths or not all(cached_paths[path].exists() for path in required_paths):
            dvc.fetch_dataset(self.workspace)
            cached_paths = self._list_cached_paths()
        if store.index_name not in cached_paths:
            raise dvc.DvcError("`dvc fetch` did not find it.")
        return read_index(cached_paths[store.index_name])

    def copy_files(self, store: DatasetStore) -> None:
        """Copy the cached shards and tables that `store` lacks."""
        cached_paths = self._list_cached_paths()
        for path in cached_paths.keys() - store.list_data_files():
            if DATA_FILE_PATTERN.fullmatch(path) and cached_paths[path].exists():
                with write_atomically(store.directory / path) as temporary_path:
                    shutil.copyfile(cached_paths[path], temporary_path)

    def matches_store(self, store: DatasetStore) -> bool:
        """Return whether `dvc.lock` describes `store`, and DVC's cache has all of it."""
        cached_paths = self._list_cached_paths()
        if cached_paths.keys() != {*store.list_data_files(), store.index_name}:
            return False
        if not all(path.exists() for path in cached_paths.values()):
            return False
        index_path = store.directory / store.index_name
        return cached_paths[store.index_name].read_bytes() == index_path.read_bytes()

    def _list_cached_paths(self) -> dict[str, Path]:
        """Return each file's path in DVC's cache; empty if the listing itself is not cached."""
        listing_path = Path(get_object_path(self.cache_directory, self.md5))
        listing = json.loads(listing_path.read_text()) if listing_path.is_file() else []
        return {
            entry["relpath"]: Path(get_object_path(self.cache_directory, entry["md5"]))
            for entry in listing
        }
