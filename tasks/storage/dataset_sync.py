"""Reconcile a workspace's `dataset-versions/` with the archive, which is the authority.

`dataset-versions/` and `dvc.lock` are a working copy that git and DVC may reset at any time.
Reconciling takes the union of every known history, so the order of such resets cannot matter.
"""

import logging
import shutil
from contextlib import suppress
from functools import cache

from plantmodels.common.errors import PlantlabError
from plantmodels.data.cache import PixelCache
from plantmodels.data.history import Commit, DatasetIndex, find_heads
from plantmodels.data.store import RejectedFile
from tasks.common.workspace import Workspace
from tasks.storage import dvc
from tasks.storage.dataset_archive import DatasetArchive
from tasks.storage.dataset_identity import (
    get_sync_state_path,
    load_sync_state,
    read_dataset_id,
    save_sync_state,
)
from tasks.storage.dvc_config import DvcRemote, RemoteError, load_dvc_config
from tasks.storage.dvc_lock import LockedDataset

logger = logging.getLogger(__name__)

MAX_DISPLAYED_CONFLICTS = 8


class DatasetSynchronizer:
    """Performs one reconciliation. Call its methods while holding the workspace's dataset lock."""

    def __init__(self, workspace: Workspace, pixel_cache: PixelCache) -> None:
        self.workspace = workspace
        self.pixel_cache = pixel_cache
        self.store = pixel_cache.store
        self.config = load_dvc_config(workspace)
        self.locked_dataset = LockedDataset(workspace, self.config.cache_directory)
        self.state = load_sync_state(workspace)
        self.remote_error: RemoteError | None = None

    def pull_versions(self) -> None:
        """Add the versions in `dvc.lock` and in the archives, and merge concurrent ones.

        If the default remote fails, sets `remote_error` and continues without it.
        """
        lock_error = None
        try:
            locked_index = self.locked_dataset.fetch_index(self.store)
        except dvc.DvcError as error:  # `dvc gc` may have deleted it; the archive has it too
            lock_error = error
            locked_index = DatasetIndex("", [])
        dataset_id = self._select_dataset(locked_index)
        local_index = self.store.read_index()
        local_files = self.store.list_data_files()
        commits = {commit.key: commit for commit in local_index.commits}
        if locked_index.dataset_id == dataset_id:
            self.locked_dataset.copy_files(self.store)
            commits = {commit.key: commit for commit in locked_index.commits} | commits
        if dataset_id:
            self._download_archives(dataset_id, commits)
        if lock_error and not commits:
            raise PlantlabError(
                f"dvc.lock records a dataset that is not here, and {lock_error} The default remote "
                "must be the one that it was pushed to; see `dvc remote list`. To start without "
                "that dataset, delete dvc.lock."
            )
        if lock_error and not self.remote_error:
            _log_unavailable_lock(self.locked_dataset.md5)
        has_new_commits = len(commits) > len(local_index.commits)
        if has_new_commits or (commits and not local_index.dataset_id):
            self._update_index(dataset_id, commits)
        if has_new_commits or self.store.list_data_files() != local_files:
            self._cache_dataset()

    def push_versions(self) -> None:
        """Archive the local versions in the default remote, or in the local one if that fails."""
        dataset_id, commits = self.store.read_index()
        if not commits:
            return
        remote = self.config.archive_remotes[0]
        if not self.remote_error:
            try:
                DatasetArchive(remote, dataset_id).upload_history(self.store, commits)
            except RemoteError as error:
                self.remote_error = error
        if self.remote_error:
            remote = self.config.local_remote
            DatasetArchive(remote, dataset_id).upload_history(self.store, commits)
        heads = self.state.archived_heads.setdefault(dataset_id, {})
        for commit in commits:
            heads.pop(commit.key, None)
        if remote != self.config.local_remote:
            heads[commits[-1].key] = remote.location_options
        self.state.dataset_id = dataset_id
        save_sync_state(self.workspace, self.state)

    def complete_push(self) -> None:
        """Make `dvc.lock` describe the dataset, and push DVC's objects, unless that is done.

        Raises `DatasetPushError` if the default remote has failed, here or while reconciling.
        """
        if self.remote_error:
            raise dvc.create_push_error(self.remote_error) from self.remote_error
        if dvc.is_inside_stage():
            return
        is_committed = self.locked_dataset.matches_store(self.store)
        if not is_committed:
            dvc.commit_dataset(self.workspace)
        remote = self.config.default_remote
        if not remote:
            return
        try:
            is_pushed = is_committed and remote.has_object(self.locked_dataset.md5)
        except RemoteError as error:
            raise dvc.create_push_error(error) from error
        if not is_pushed:
            dvc.push_dataset(self.workspace)

    def _select_dataset(self, locked_index: DatasetIndex) -> str:
        """Return the id of the dataset that git's files name; empty if there is none yet.

        A working copy of another dataset, as after a branch switch, is archived and deleted.
        """
        local_id, local_commits = self.store.read_index()
        dataset_id = (
            read_dataset_id(self.workspace)
            or locked_index.dataset_id
            or local_id
            or self.state.dataset_id
            or (local_commits[0].key if local_commits else "")
        )
        if local_id and local_id != dataset_id:
            self.push_versions()
            # The index goes first, so that an interruption leaves no version without its files.
            (self.store.directory / self.store.index_name).unlink()
            shutil.rmtree(self.store.directory)
            logger.info(
                "Switched to the dataset %s. To return to the previous one, write %s to "
                ".dvc/dataset-id.",
                dataset_id,
                local_id,
            )
        return dataset_id

    def _download_archives(self, dataset_id: str, commits: dict[str, Commit]) -> None:
        """Add the archived commits to `commits`, and their files to the store."""

        def download_archive(remote: DvcRemote) -> None:
            new_commits = DatasetArchive(remote, dataset_id).download_history(self.store, commits)
            commits.update({commit.key: commit for commit in new_commits})

        for remote in self.config.archive_remotes:
            try:
                download_archive(remote)
            except RemoteError as error:
                self.remote_error = error
        # git may have reverted `.dvc/config` since a version went to another remote.
        for key, options in self.state.archived_heads.get(dataset_id, {}).items():
            remote = DvcRemote(options["url"], options["url"], options)
            if key not in commits and remote not in self.config.archive_remotes:
                try:
                    download_archive(remote)
                except RemoteError as error:
                    logger.warning(
                        "%s, and has versions that are not here; make it the default remote "
                        "again, or delete %s to give them up.",
                        error,
                        get_sync_state_path(self.workspace),
                    )

    def _cache_dataset(self) -> None:
        """Copy the dataset into DVC's cache, since `dvc pull` refuses to replace uncached files.

        `dvc.lock` stays as it is, because a modified one would block `git pull`.
        """
        if not dvc.is_inside_stage() and not self.locked_dataset.matches_store(self.store):
            with suppress(dvc.DvcError):  # a running `dvc repro` has locked the directory
                dvc.commit_dataset(self.workspace, keep_lock_file=True)

    def _update_index(self, dataset_id: str, commits: dict[str, Commit]) -> None:
        heads = find_heads(commits.values())
        if len(heads) == 1:
            self.store.write_index(commits.values(), dataset_id)
            return
        from plantmodels.data.merge import create_merge_commit  # loads OpenCV and faiss

        merge_commit, conflicts = create_merge_commit(heads, commits, self.pixel_cache)
        self.store.write_index([*commits.values(), merge_commit], dataset_id)
        versions = " and ".join(head.version_id for head in heads)
        logger.info(
            "Merged the concurrent dataset versions %s into %s.", versions, merge_commit.version_id
        )
        _log_conflicts(conflicts)


@cache  # a command reconciles several times
def _log_unavailable_lock(md5: str) -> None:
    logger.warning(
        "DVC's remote lacks the files that dvc.lock records (%s); continuing with the archived "
        "versions. After `dvc gc` none is missing. If a clone with another remote wrote dvc.lock, "
        "give both clones one remote, and their versions merge.",
        md5,
    )


def _log_conflicts(conflicts: list[RejectedFile]) -> None:
    for conflict in conflicts[:MAX_DISPLAYED_CONFLICTS]:
        logger.warning("  %s: %s", conflict.path, conflict.reason)
    if len(conflicts) > MAX_DISPLAYED_CONFLICTS:
        logger.warning("`plantlab data list --set-aside` names all %d conflicts.", len(conflicts))
