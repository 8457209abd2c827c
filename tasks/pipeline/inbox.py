"""The tasks of a retraining poll: screen the inbox, version its images, rank the review queue."""

import logging

from tasks.datasets.summaries import format_version_summary
from tasks.pipeline.decorators import pipeline_task, retried_task
from tasks.registry.model_registry import CHAMPION
from tasks.retraining.inbox_ingestion import enqueue_unlabeled_images, ingest_labeled_images
from tasks.retraining.screening import ScreeningResult, rank_with_version, screen_images
from tasks.retraining.session import PollSession
from tasks.retraining.triggers import (
    ChangeSummary,
    has_unranked_images,
    should_version_inbox,
    summarize_changes,
)

logger = logging.getLogger(__name__)


@pipeline_task
def screen_inbox(session: PollSession, changes: ChangeSummary) -> ScreeningResult:
    """Queue and rank the unlabeled images, measure drift, and hold a batch with swapped labels."""
    inbox = session.inbox
    queued_hashes = enqueue_unlabeled_images(inbox)
    labeled_images = inbox.list_labeled_images() if should_version_inbox(inbox, changes) else []
    needs_predictions = labeled_images or queued_hashes or has_unranked_images(session)
    if not session.champion_version or not needs_predictions:
        inbox.queue.publish(inbox.manifest)
        return ScreeningResult()

    model = rank_with_version(
        inbox.queue, session.registry, session.champion_version, inbox.manifest
    )
    inbox.queue.publish(inbox.manifest)
    result = screen_images(session, model, labeled_images, queued_hashes)
    if result.drift_message:
        logger.info("%s", result.drift_message)
    return result


@retried_task
def version_inbox_images(session: PollSession) -> ChangeSummary:
    """Add the inbox's labeled images to the dataset, push it, and summarize what has changed.

    Idempotent: images are identified by their hash, so a retry adds none twice.
    """
    ingest_labeled_images(session.inbox)
    if session.options.accept:
        session.inbox.state.accepted_versions = list(session.store.list_added_hashes())
        session.inbox.state.save(session.workspace)
    manifest = session.store.load_manifest()
    logger.info("%s", format_version_summary(manifest))
    return summarize_changes(session, manifest)


@retried_task
def rank_review_queue(session: PollSession) -> None:
    """Rank the review queue with the new champion, if this poll promoted one."""
    champion_version = session.registry.get_aliases().get(CHAMPION)
    if not champion_version or champion_version == session.champion_version:
        return
    queue = session.inbox.queue
    manifest = session.store.load_manifest()
    if queue.get_pending(manifest):
        rank_with_version(queue, session.registry, champion_version, manifest)
