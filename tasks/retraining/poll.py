"""The life cycle of one retraining poll: its lock, and the record of how it ended."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from plantmodels.common.errors import PlantlabError
from tasks.common.formatting import format_error
from tasks.common.locks import acquire_workspace_lock
from tasks.common.workspace import Workspace
from tasks.retraining.outcome import RetrainOutcome, create_idle_outcome, create_notes
from tasks.retraining.session import PollSession, RetrainOptions
from tasks.retraining.status import BUSY, FAILED, RUNNING, PollRecorder
from tasks.retraining.triggers import has_pending_work, summarize_changes

logger = logging.getLogger(__name__)

BUSY_MESSAGE = "Another retraining is under way; the next poll takes whatever it leaves."


@contextmanager
def open_poll(workspace: Workspace, options: RetrainOptions) -> Iterator[PollSession | None]:
    """Lock retraining, scan the inbox, and yield the session; None if another poll is running.

    An exception in the block is recorded as a failed poll. The operating system releases the lock
    of a poll that is killed.
    """
    lock = acquire_workspace_lock(workspace, "retrain", "another retraining", wait=False)
    with lock as is_locked, ExitStack() as exit_stack:
        if not is_locked:
            logger.info(BUSY_MESSAGE)
            yield None
            return
        recorder = PollRecorder(workspace)
        recorder.record_status(RUNNING)
        session = None
        try:
            session = PollSession(workspace, options, recorder, exit_stack)
            yield session
        except Exception as error:
            notes = None
            if session:
                with suppress(PlantlabError, OSError):  # an unreadable dataset may be the failure
                    notes = create_notes(session, FAILED, session.store.load_manifest())
            recorder.record_status(FAILED, format_error(error), notes)
            raise


def complete_poll(session: PollSession, outcome: RetrainOutcome) -> None:
    """Publish the review queue, then log and record `outcome` with its notes."""
    manifest = session.store.load_manifest()
    session.inbox.queue.publish(manifest)
    notes = create_notes(session, outcome.status, manifest)
    for line in (outcome.message, *notes):
        logger.info("%s", line)
    session.recorder.record_status(outcome.status, outcome.message, notes)


def finish_poll_if_idle(workspace: Workspace, options: RetrainOptions) -> RetrainOutcome | None:
    """Complete a poll that has nothing to do, and return its outcome; None if it needs the flow.

    Starting Prefect would take longer than an idle poll does.
    """
    with open_poll(workspace, options) as session:
        if session is None:
            return RetrainOutcome(BUSY, BUSY_MESSAGE)
        changes = summarize_changes(session, session.inbox.manifest)
        if has_pending_work(session, changes):
            return None
        outcome = create_idle_outcome(changes)
        complete_poll(session, outcome)
        return outcome
