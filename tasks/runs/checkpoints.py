"""Delete the checkpoints of ended runs, and migrate those stored under earlier keys."""

import shutil
import time
from collections import deque
from functools import partial

from plantmodels.common.files import write_atomically
from tasks.common.retry_queue import RetryQueue
from tasks.runs.migrations import get_format_1_checkpoint_key
from tasks.runs.spec import RunSpec
from tasks.storage.artifact_store import ArtifactStore

MAX_UPLOAD_SECONDS = 120


class CheckpointCleaner:
    """Deletes checkpoints on a background thread, so that a slow store delays no run."""

    def __init__(self, artifact_store: ArtifactStore) -> None:
        self._artifact_store = artifact_store
        self._queue = RetryQueue()
        self._recent_deletions: deque[tuple[float, str]] = deque()

    def delete_checkpoint(self, spec: RunSpec) -> None:
        """Delete the checkpoint of the ended run `spec`, unless it outlives the flow.

        Each key is deleted again later, since a worker's last upload may still be in flight.
        """
        if spec.has_shared_checkpoint:
            return
        now = time.monotonic()
        keys = [spec.checkpoint_key]
        self._recent_deletions.append((now, spec.checkpoint_key))
        while self._recent_deletions[0][0] < now - MAX_UPLOAD_SECONDS:
            keys.append(self._recent_deletions.popleft()[1])
        for key in keys:
            self._queue.put(key, partial(self._artifact_store.delete, key))

    def close(self) -> None:
        """Stop the thread. Pending deletions are left to the removal of the flow's directory."""
        self._queue.close()


def migrate_checkpoint(artifact_store: ArtifactStore, spec: RunSpec) -> None:
    """Move a checkpoint of `spec` from its format 1 key to `spec.checkpoint_key`, if one exists."""
    warm_start_version = spec.warm_start.model_version if spec.warm_start else None
    old_key = get_format_1_checkpoint_key(spec.config, spec.dataset_version, warm_start_version)
    if spec.teacher or not artifact_store.exists(old_key):  # format 1 had no distillation
        return
    with (
        artifact_store.open_local_path(old_key) as old_path,
        artifact_store.open_local_path(spec.checkpoint_key) as new_path,
    ):
        with write_atomically(new_path) as temporary_path:
            shutil.copyfile(artifact_store.download(old_key, old_path), temporary_path)
        artifact_store.upload(spec.checkpoint_key, new_path)
    artifact_store.delete(old_key)
