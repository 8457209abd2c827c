"""Screen the inbox's new images with the champion, for swapped labels and for drift."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from plantmodels.data.manifest import Manifest
from plantmodels.inference.predictions import Predictions
from tasks.datasets.review.queue import ReviewQueue
from tasks.registry.model_registry import ModelRegistry
from tasks.retraining.inbox import InboxImage
from tasks.retraining.session import PollSession
from tasks.storage.store_selection import open_pixel_cache

if TYPE_CHECKING:
    from plantmodels.inference.trained_model import TrainedModel

MAX_SCREENED_IMAGES = 3000  # more would change neither the drift nor the detection of a swap
MAX_DISPLAYED_SWAPS = 3


@dataclass(frozen=True)
class ScreeningResult:
    """The findings of the champion about a poll's new images."""

    held_image_count: int = 0  # labeled images that are held, because their labels look swapped
    drift_message: str = ""


def rank_with_version(
    queue: ReviewQueue, registry: ModelRegistry, version: str, manifest: Manifest
) -> "TrainedModel":
    """Rank `queue` with the registered model `version`, and return that model.

    It has the feature cache, so that training reuses what ranking and screening extract.
    """
    from tasks.datasets.review.ranking import rank_queue

    feature_directory = open_pixel_cache(queue.workspace).feature_directory
    model = registry.load_model(version).attach_feature_cache(feature_directory)
    rank_queue(queue, model, version, manifest)
    return model


def screen_images(
    session: PollSession,
    champion: "TrainedModel",
    labeled_images: list[InboxImage],
    queued_hashes: set[str],
) -> ScreeningResult:
    """Hold `labeled_images` if their labels look swapped, and measure drift.

    Drift also covers the review queue's entries with `queued_hashes`, which `champion` has ranked.
    """
    from plantmodels.evaluation.drift import describe_drift
    from plantmodels.evaluation.label_noise import detect_label_permutations

    inbox = session.inbox
    queued_entries = [
        entry
        for sha256, entry in inbox.queue.get_pending(inbox.manifest).items()
        if sha256 in queued_hashes and entry.predicted_label
    ]
    statuses = [entry.status for entry in queued_entries]
    confidences = [entry.confidence for entry in queued_entries]

    held_image_count = 0
    labels, predictions = _predict_sample(champion, labeled_images)
    if predictions is not None:
        predictions = predictions.rename_classes(inbox.manifest.class_renames)
        statuses += predictions.statuses.tolist()
        confidences += predictions.confidences.tolist()
        swaps = [] if session.options.accept else detect_label_permutations(labels, predictions)
        if swaps:
            inbox.hold_images(labeled_images, reason="; ".join(swaps[:MAX_DISPLAYED_SWAPS]))
            held_image_count = len(labeled_images)

    if not statuses:
        drift_message = ""
    elif champion.calibration:
        drift_message = describe_drift(statuses, confidences)
    else:
        drift_message = (
            f"Drift cannot be measured, since version {session.champion_version} is not calibrated."
        )
    return ScreeningResult(held_image_count, drift_message)


def _predict_sample(
    model: "TrainedModel", images: list[InboxImage]
) -> tuple[np.ndarray, Predictions | None]:
    """Return the labels and predictions of an even sample; None if no image is readable."""
    from plantmodels.inference.streaming import predict_images
    from plantmodels.inference.torch_predictor import TorchPredictor

    stride = 1 + len(images) // MAX_SCREENED_IMAGES
    results = predict_images(TorchPredictor(model), images[::stride], InboxImage.read_bytes)
    labels = []
    predictions = []
    for image, prediction in results:
        if isinstance(prediction, Predictions):
            # The tests assume that a label should be the most probable class, so they skip these.
            has_several_labels = image.batch.annotations.additional_labels.get(image.path)
            labels.append("" if has_several_labels else image.label)
            predictions.append(prediction)
    return np.array(labels), Predictions.concatenate(predictions) if predictions else None
