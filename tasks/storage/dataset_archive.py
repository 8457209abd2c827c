"""A dataset's append-only archive in a DVC remote, outside the objects that `dvc gc` deletes.

    plantlab/.datasets/<dataset id>/commits/<key>.json
    plantlab/.datasets/<dataset id>/files/<path within the dataset>

Every object is named by its content and never changed, so concurrent writers cannot overwrite each
other's work. A commit is written after its files and its parents.
"""

import json
import re
import tempfile
from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dvc_objects.fs import generic
from dvc_objects.fs.base import ObjectFileSystem

from plantmodels.common.files import validate_format_version, write_atomically
from plantmodels.common.parallel import map_in_threads
from plantmodels.data.history import FORMAT_VERSION, Commit
from plantmodels.data.store import DATA_FILE_PATTERN, DatasetStore
from tasks.storage.dvc_config import DvcRemote
from tasks.storage.dvc_objects import compute_md5, get_object_path

TRANSFER_THREAD_COUNT = 8
COMMIT_FILE_PATTERN = re.compile(r"[0-9a-f]+\.json")


@dataclass(frozen=True)
class DatasetArchive:
    """The archive of the dataset `dataset_id` in `remote`."""

    remote: DvcRemote
    dataset_id: str

    def download_history(self, store: DatasetStore, known_keys: Container[str]) -> list[Commit]:
        """Copy the files that `store` lacks, and return the commits not in `known_keys`."""

        def download_file(path: str) -> None:
            with write_atomically(store.directory / path) as temporary_path:
                self.remote.filesystem.get_file(self._get_path("files", path), str(temporary_path))

        commits: dict[str, Commit] = {}
        with self.remote.translate_errors():
            new_keys = [key for key in self._list_commit_keys() if key not in known_keys]
            while new_keys:
                new_commits = list(
                    map_in_threads(self._read_commit, new_keys, TRANSFER_THREAD_COUNT)
                )
                commits |= zip(new_keys, new_commits, strict=True)
                # A listing is not a snapshot: it may show a new commit without its parent.
                parent_keys = {key for commit in new_commits for key in commit.parents}
                new_keys = [key for key in parent_keys - commits.keys() if key not in known_keys]
            missing_paths = self._list_files("files", DATA_FILE_PATTERN) - store.list_data_files()
            list(map_in_threads(download_file, missing_paths, TRANSFER_THREAD_COUNT))
        return list(commits.values())

    def upload_history(self, store: DatasetStore, commits: Iterable[Commit]) -> None:
        """Add the files of `store` and the `commits`, oldest first, that the archive lacks."""
        with self.remote.translate_errors():
            missing_paths = store.list_data_files() - self._list_files("files", DATA_FILE_PATTERN)
            list(
                map_in_threads(
                    partial(self._upload_file, store), missing_paths, TRANSFER_THREAD_COUNT
                )
            )
            archived_keys = self._list_commit_keys()
            for commit in commits:
                if commit.key not in archived_keys:
                    self._write_commit(commit)

    def _upload_file(self, store: DatasetStore, path: str) -> None:
        """Share one transfer with `dvc push`, where the remote can link or copy by itself."""
        filesystem = self.remote.filesystem
        local_path = store.directory / path
        archive_path = self._get_path("files", path)
        filesystem.makedirs(filesystem.parent(archive_path))
        if filesystem.protocol != "local" and not isinstance(filesystem, ObjectFileSystem):
            filesystem.put_file(str(local_path), archive_path)
            return
        object_path = get_object_path(self.remote.root, compute_md5(local_path))
        if not filesystem.exists(object_path):
            filesystem.put_file(str(local_path), object_path)
        if filesystem.protocol == "local":
            generic.transfer(
                filesystem, object_path, filesystem, archive_path, links=["hardlink", "copy"]
            )
        else:
            filesystem.cp_file(object_path, archive_path)

    def _read_commit(self, key: str) -> Commit:
        path = self._get_path("commits", f"{key}.json")
        record = json.loads(self.remote.filesystem.cat_file(path))
        validate_format_version(record["format"], FORMAT_VERSION, Path(path))
        commit = Commit.from_dict(record)
        if commit.key != key:
            raise ValueError(f"{path} does not match its name")
        return commit

    def _write_commit(self, commit: Commit) -> None:
        filesystem = self.remote.filesystem
        path = self._get_path("commits", f"{commit.key}.json")
        filesystem.makedirs(filesystem.parent(path))
        with tempfile.TemporaryDirectory() as temporary_directory:
            local_path = Path(temporary_directory, "commit.json")
            local_path.write_text(json.dumps({"format": commit.format_version, **commit.to_dict()}))
            filesystem.put_file(str(local_path), path)  # atomic, unlike `pipe_file`

    def _list_commit_keys(self) -> set[str]:
        names = self._list_files("commits", COMMIT_FILE_PATTERN)
        return {name.removesuffix(".json") for name in names}

    def _list_files(self, directory: str, pattern: re.Pattern[str]) -> set[str]:
        """Return the relative paths under `directory` that match `pattern`."""
        paths = self.remote.filesystem.find(self._get_path(directory))
        relative_paths = (path.rpartition(f"/{directory}/")[2] for path in paths)
        return set(filter(pattern.fullmatch, relative_paths))

    def _get_path(self, *parts: str) -> str:
        # No workspace's `name`, which is the prefix of its checkpoints, starts with a dot.
        return "/".join([self.remote.root, "plantlab", ".datasets", self.dataset_id, *parts])
