"""Copy the unlabeled images of a source into the review queue, without a poll."""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path

from plantmodels.common.errors import PlantlabError
from plantmodels.data.labels.declarations import ClassPolicy
from plantmodels.data.labels.exports import expand_inbox_exports
from plantmodels.data.labels.inbox import collect_inbox_annotations
from plantmodels.data.manifest import Manifest
from tasks.common.console import stderr_console
from tasks.common.workspace import Workspace
from tasks.config.loader import load_settings_without_code
from tasks.datasets.ingester import MAX_DISPLAYED_REASONS
from tasks.datasets.locations import open_source
from tasks.datasets.queued_images import enqueue_images
from tasks.datasets.review.queue import ReviewQueue
from tasks.datasets.summaries import summarize_rejections

logger = logging.getLogger(__name__)


def enqueue_source(
    workspace: Workspace, location: str, manifest: Manifest, domain: str | None = None
) -> None:
    """Queue the images at `location` that have no declared class, reading it as an inbox.

    `domain` defaults to `retrain.domain`.
    """
    settings = load_settings_without_code(workspace.params_path)
    config = replace(settings.data, domain=(domain or settings.retrain.domain).strip())
    queue = ReviewQueue(workspace)
    known_hashes = set(queue.entries)
    with (
        tempfile.TemporaryDirectory(dir=workspace.get_state_directory("scratch")) as directory,
        open_source(location, Path(directory)) as source,
        stderr_console.status("Copying the photos to the review queue"),
    ):
        if Path(source.origin).is_relative_to(workspace.review_directory) or (
            workspace.review_directory.is_relative_to(source.origin)
        ):
            raise PlantlabError(
                f"{location} overlaps the review queue in {workspace.review_directory}; name the "
                "directory of your photos, or none to label the queue."
            )
        policy = ClassPolicy(manifest, config)
        source = expand_inbox_exports(source, policy)
        annotations = collect_inbox_annotations(source, policy)
        paths = [*annotations.unlabeled_files, *annotations.held_files]
        result = enqueue_images(queue, source, annotations, paths, manifest)
    errors = {
        path: reason
        for path, reason in annotations.rejected_files.items()
        if path not in annotations.held_files
    }
    for files, reason in summarize_rejections(errors | result.read_errors, MAX_DISPLAYED_REASONS):
        logger.warning("%s cannot be used: %s.", files, reason.rstrip("."))
    if annotations.labels:
        logger.info(
            "%d photos there have a class already, and were not queued; `plantlab data add` adds "
            "them.",
            len(annotations.labels),
        )
    elif not result.hashes:
        raise PlantlabError(
            f"{location} has no readable photo; name a directory, an archive or an s3:// prefix of "
            "photos."
        )
    logger.info("Queued %d new photos.", len(queue.entries.keys() - known_hashes))
