"""Prepare the teacher and the unlabeled images of a distillation."""

import hashlib
import logging
from dataclasses import replace

import numpy as np

from plantmodels.common.errors import PlantlabError
from plantmodels.common.parallel import map_in_threads
from plantmodels.config import DecodeSpec
from plantmodels.data.decoding.decoder import decode_square
from plantmodels.data.manifest import Manifest
from plantmodels.data.store import DatasetStore
from plantmodels.data.unlabeled import select_unlabeled_images
from plantmodels.networks.ea_hfa.config import REFERENCE_IMAGE_SIZE
from tasks.common.workspace import Workspace
from tasks.config.schema import Settings
from tasks.datasets.queued_images import list_held_out_hashes
from tasks.datasets.review.entry import ReviewEntry
from tasks.datasets.review.queue import ReviewQueue
from tasks.pipeline.decorators import retried_task
from tasks.pipeline.evaluation import stage_registered_model
from tasks.pipeline.session import FlowSession
from tasks.registry.model_registry import open_registry
from tasks.runs.spec import Teacher
from tasks.storage.store_selection import open_pixel_cache
from tasks.tracking.unlabeled import log_unlabeled_hashes

logger = logging.getLogger(__name__)

MAX_UNLABELED_BYTES = 1_500_000_000  # when decoded; a worker also holds resized copies
MAX_IMAGE_COUNT_FOR_ZOOM = 3000


def select_student_overrides(train_image_count: int) -> list[str]:
    """Return the student's default overrides for a dataset of `train_image_count` images.

    A student memorizes the maps of a few whole images, but not those of random crops. With more
    images, crops only slow its training.
    """
    return ["train.zoom=2"] if train_image_count <= MAX_IMAGE_COUNT_FOR_ZOOM else []


def configure_student(settings: Settings) -> Settings:
    """Return `settings` without EA-HFA's frozen transformer, which an edge model cannot afford."""
    from plantmodels.networks.frozen_transformer import is_vision_transformer  # imports torch

    ((network, config),) = settings.run_configs.items()
    if settings.data.overlay != "none":
        raise PlantlabError(
            f"data.overlay is '{settings.data.overlay}', but the teacher was trained on images "
            "that it holds out; set it to none."
        )
    if network != "ea-hfa":
        return settings
    if is_vision_transformer(config.model.backbone):
        raise PlantlabError(
            f"A student's backbone must be trainable, and '{config.model.backbone}' would stay "
            "frozen; choose a CNN."
        )
    return replace(settings, run_configs={network: config.apply_overrides(transformer="none")})


@retried_task
def resolve_teacher_version(workspace: Workspace, reference: str) -> str:
    """Return the version that `reference` names, if it has seen none of the held-out images."""
    registry = open_registry(workspace)
    version = registry.resolve_version(reference)
    tags = registry.get_version(version).tags
    store = DatasetStore(workspace.dataset_directory)
    is_same_split = "split_overlay" not in tags and store.has_version(tags["dataset_version"])
    if not is_same_split or store.count_trained_hold_outs(tags["dataset_version"]):
        raise PlantlabError(
            f"Version {version} was trained on another dataset or split, and may have seen these "
            "held-out photos; pass another --teacher."
        )
    return version


@retried_task
def prepare_teacher(session: FlowSession, version: str) -> Teacher:
    """Copy the teacher, and the review queue's usable images, to where workers can read them."""
    teacher = Teacher(version, stage_registered_model(session, version))
    (config,) = session.settings.run_configs.values()
    size = max(config.training.augmentation_decode_spec.size, REFERENCE_IMAGE_SIZE)
    queue = ReviewQueue(session.workspace)
    pending_hashes = list_trainable_hashes(queue.get_pending(session.manifest), session.manifest)
    held_out_hashes = list_held_out_hashes(queue, session.manifest)
    pending_hashes = [sha256 for sha256 in pending_hashes if sha256 not in held_out_hashes]
    pending_hashes = pending_hashes[: MAX_UNLABELED_BYTES // (3 * size**2)]
    cache = open_pixel_cache(session.workspace)
    hashes = select_unlabeled_images(pending_hashes, queue.read_image, cache, session.manifest)
    if len(hashes) < len(pending_hashes):
        logger.info(
            "%d unlabelled photos are left out: they match held-out photos, or are unreadable.",
            len(pending_hashes) - len(hashes),
        )
    if not hashes:
        return teacher

    log_unlabeled_hashes(session.tracker.client, session.run_logger.parent_run_id, hashes)
    decode_spec = DecodeSpec(size, config.training.framing)
    images = map_in_threads(lambda key: decode_square(queue.read_image(key), decode_spec), hashes)
    images_hash = hashlib.sha256("".join(hashes).encode()).hexdigest()
    key = f"{session.state_store.flow_key}/unlabeled.npy"
    with session.artifact_store.open_local_path(key) as path:
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, np.fromiter(images, np.dtype((np.uint8, (size, size, 3))), len(hashes)))
        session.artifact_store.upload(key, path)
    return replace(teacher, unlabeled_key=key, unlabeled_hash=images_hash)


def list_trainable_hashes(entries: dict[str, ReviewEntry], manifest: Manifest) -> list[str]:
    """Return the sorted keys of those `entries` that are not held out, by split or by leaf id."""
    reserved_entries = [entry for entry in entries.values() if entry.split not in ("", "train")]
    held_out_records = [record for record in manifest.records if record.split != "train"]
    held_out_ids = {leaf_id for record in held_out_records for leaf_id in record.leaf_ids}
    held_out_ids.update(*(entry.leaf_ids for entry in reserved_entries))
    return sorted(
        sha256
        for sha256, entry in entries.items()
        if entry.split in ("", "train") and held_out_ids.isdisjoint(entry.leaf_ids)
    )
