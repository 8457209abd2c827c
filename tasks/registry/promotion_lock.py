"""A distributed lock that serializes promotions among all machines that share a registry.

MLflow has no lock and no conditional write. A process therefore writes a claim tag on the
registered model, and then reads the tags: of two that do so, at least one sees the other's claim
and deletes its own. The lock's owner rewrites its claim periodically, as a heartbeat.
"""

import hashlib
import logging
import random
import socket
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock
from mlflow.exceptions import MlflowException

from tasks.common.workspace import Workspace
from tasks.registry.model_registry import ModelRegistry

logger = logging.getLogger(__name__)

CLAIM_TAG_PREFIX = "promoting."
HEARTBEAT_INTERVAL_SECONDS = 2.0
# A claim whose value is unchanged for more polls than this is stale. The limit counts polls, not
# seconds, so that neither an outage nor clock skew expires a live claim.
MAX_UNCHANGED_POLLS = 90


@contextmanager
def acquire_promotion_lock(workspace: Workspace, registry: ModelRegistry) -> Iterator[None]:
    """Hold the lock during the block.

    The block must span reading the aliases and moving them. Otherwise two challengers could both
    beat the same incumbent, and the worse one could move the alias last.
    """
    owner = f"{socket.gethostname()}:{workspace.root}"
    claim_key = CLAIM_TAG_PREFIX + hashlib.sha256(owner.encode()).hexdigest()[:16]
    released = threading.Event()

    def send_heartbeats() -> None:
        while not released.wait(HEARTBEAT_INTERVAL_SECONDS):
            with suppress(MlflowException):
                _write_claim(registry, claim_key)

    # Under the file lock, an existing tag named `claim_key` can only be from a killed flow.
    with FileLock(workspace.get_state_directory("locks") / "promotion"):
        _acquire_claim(registry, claim_key)
        heartbeat_thread = threading.Thread(target=send_heartbeats, daemon=True)
        heartbeat_thread.start()
        try:
            yield
        finally:
            released.set()
            heartbeat_thread.join(HEARTBEAT_INTERVAL_SECONDS)
            registry.delete_model_tag(claim_key)


def _acquire_claim(registry: ModelRegistry, claim_key: str) -> None:
    """Block until `claim_key` is the only claim."""
    poll_counts: Counter[tuple[str, str]] = Counter()
    while True:
        _write_claim(registry, claim_key)
        if not _list_competing_claims(registry, claim_key):
            return
        registry.delete_model_tag(claim_key)
        if not poll_counts:
            logger.info("Waiting for a promotion from another machine or workspace.")
        _wait_for_release(registry, claim_key, poll_counts)
        # The jitter keeps waiting processes from colliding again.
        time.sleep(random.uniform(0, HEARTBEAT_INTERVAL_SECONDS / 2))


def _wait_for_release(
    registry: ModelRegistry, claim_key: str, poll_counts: Counter[tuple[str, str]]
) -> None:
    """Poll until no competing claim remains, and delete those that have become stale."""
    while competing_claims := _list_competing_claims(registry, claim_key):
        poll_counts.update(competing_claims)
        for key, heartbeat in competing_claims:
            if poll_counts[key, heartbeat] > MAX_UNCHANGED_POLLS:
                registry.delete_model_tag(key)
        time.sleep(HEARTBEAT_INTERVAL_SECONDS)


def _write_claim(registry: ModelRegistry, claim_key: str) -> None:
    registry.set_model_tag(claim_key, uuid.uuid4().hex)


def _list_competing_claims(registry: ModelRegistry, claim_key: str) -> list[tuple[str, str]]:
    return [
        (key, heartbeat)
        for key, heartbeat in registry.get_model_tags().items()
        if key.startswith(CLAIM_TAG_PREFIX) and key != claim_key
    ]
