"""File locks that serialize the commands of one workspace."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from filelock import FileLock, Timeout

from tasks.common.workspace import Workspace

logger = logging.getLogger(__name__)


def create_file_lock(workspace: Workspace, name: str) -> FileLock:
    """Return the workspace's lock `name`, not yet acquired."""
    return FileLock(workspace.get_state_directory("locks") / name)


@contextmanager
def acquire_workspace_lock(
    workspace: Workspace, name: str, holder_description: str, wait: bool = True
) -> Iterator[bool]:
    """Hold the lock `name` during the block, and yield whether it was acquired.

    If another process holds it, log `holder_description` and block, or yield False if `wait` is
    False.
    """
    lock = create_file_lock(workspace, name)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        if wait:
            logger.info("Waiting for %s.", holder_description)
            lock.acquire()
    try:
        yield lock.is_locked
    finally:
        lock.release()
