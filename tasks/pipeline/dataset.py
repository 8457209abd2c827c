"""The first task of a training flow: validate the input, then add and version the images."""

import logging

from plantmodels.audit.leakage import format_overlay_notice
from plantmodels.data.manifest import SPLITS, Manifest
from plantmodels.data.splitting.overlays import apply_overlay
from plantmodels.data.store import DatasetStore
from plantmodels.evaluation.severity import select_trainable_grades
from tasks.common.workspace import Workspace
from tasks.config.schema import Settings
from tasks.datasets.additions import add_images, add_released_images
from tasks.datasets.summaries import format_version_summary, log_new_classes
from tasks.pipeline.decorators import retried_task
from tasks.pipeline.preflight import resolve_data_source, validate_networks
from tasks.storage.dataset_identity import read_dataset_id

logger = logging.getLogger(__name__)


@retried_task
def prepare_dataset_version(workspace: Workspace, settings: Settings, data: str | None) -> str:
    """Add the images at `data`, push the dataset, and return the id of the version to train on.

    Idempotent: images are identified by their hash, so a retry adds none twice.
    """
    request = None
    # With no `data`, a source is needed only for a first version. Skipping the check saves a
    # reconciliation with the remote, which the transaction below performs anyway.
    if data or not _has_local_versions(workspace):
        request = resolve_data_source(workspace, settings, data)
    validate_networks(settings)
    if request:
        manifest = add_images(workspace, request, settings.data, require_trainable=True)
    else:
        # Also with no held images: an earlier command may have stopped before its push.
        manifest = add_released_images(workspace, settings.data)
        log_new_classes(Manifest([]), manifest)
    if settings.data.overlay != "none":
        manifest = apply_overlay(manifest, settings.data.overlay)
    manifest.validate_trainable()
    logger.info("%s", format_version_summary(manifest))
    if manifest.overlay_id:
        logger.warning("%s", format_overlay_notice(manifest))
    _log_missing_classes(manifest)
    select_trainable_grades(manifest, should_log=True)
    return manifest.id


def _has_local_versions(workspace: Workspace) -> bool:
    """Return whether the working copy has versions of the dataset that `.dvc/dataset-id` names."""
    index = DatasetStore(workspace.dataset_directory).read_index()
    has_images = any(commit.image_count for commit in index.commits)
    return has_images and index.dataset_id == read_dataset_id(workspace)


def _log_missing_classes(manifest: Manifest) -> None:
    """Warn of each non-empty split that lacks a class."""
    for split in SPLITS:
        split_classes = {label for record in manifest.get_split(split) for label in record.labels}
        missing_classes = sorted(set(manifest.classes) - split_classes)
        if split_classes and missing_classes:
            logger.warning(
                "Too few different leaves to have any in the %s split: %s.",
                split,
                ", ".join(missing_classes),
            )
