"""Predict the classes of the review queue's images, and order them for labeling."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from safetensors.numpy import load_file, save_file

from plantmodels.common.files import write_atomically
from plantmodels.data.decoding.decoder import DECODER_VERSION
from plantmodels.data.manifest import Manifest
from plantmodels.evaluation.embeddings import embed_images
from plantmodels.evaluation.labeling_order import compute_margins, order_by_coverage
from plantmodels.inference.streaming import predict_images
from plantmodels.inference.torch_predictor import TorchPredictor
from plantmodels.inference.trained_model import TrainedModel
from tasks.datasets.review.entry import ReviewEntry
from tasks.datasets.review.queue import ReviewQueue


def rank_queue(
    queue: ReviewQueue, model: TrainedModel, model_version: str, manifest: Manifest
) -> None:
    """Record the prediction of `model` and a rank for each pending entry.

    The model runs only on the images that it has not ranked, and the queue is not locked meanwhile.
    """
    unranked_hashes = set(queue.list_unranked_hashes(model_version, manifest))
    if not unranked_hashes:
        return
    entries = queue.get_pending(manifest)
    model_key = json.dumps([DECODER_VERSION, model_version, model.network_settings, model.classes])
    cache_name = f"{hashlib.sha256(model_key.encode()).hexdigest()[:16]}.embeddings"
    cache_path = queue.cache_directory / cache_name
    embeddings = {}
    with suppress(FileNotFoundError):
        embeddings = load_file(cache_path)
    reusable_hashes = (entries.keys() & embeddings.keys()) - unranked_hashes
    embeddings = {sha256: embeddings[sha256] for sha256 in reusable_hashes}

    new_hashes = sorted(entries.keys() - embeddings.keys())
    predicted_entries = _predict_entries(queue, model, new_hashes)
    entries |= predicted_entries
    files = map(queue.read_image, predicted_entries)
    embeddings |= zip(predicted_entries, embed_images(model, files), strict=True)
    for stale_path in queue.cache_directory.glob("*.embeddings"):
        stale_path.unlink(missing_ok=True)
    with write_atomically(cache_path) as temporary_path:
        save_file(embeddings, temporary_path)

    hashes = sorted(embeddings)  # a random order
    order = order_by_coverage(
        np.array([embeddings[sha256] for sha256 in hashes]),
        np.array([entries[sha256].margin for sha256 in hashes]),
    )
    unreadable_hashes = sorted(entries.keys() - embeddings.keys())
    ordered_hashes = [*(hashes[index] for index in order), *unreadable_hashes]
    queue.record_ranking(
        {
            sha256: replace(entries[sha256], model_version=model_version, rank=rank)
            for rank, sha256 in enumerate(ordered_hashes, 1)
        }
    )


def _predict_entries(
    queue: ReviewQueue, model: TrainedModel, hashes: Sequence[str]
) -> dict[str, ReviewEntry]:
    """Return the entries of `hashes` with their predictions, omitting unreadable copies."""
    return {
        sha256: replace(
            queue.entries[sha256],
            predicted_label=str(prediction.labels[0]),
            confidence=float(prediction.confidences[0]),
            margin=float(compute_margins(prediction.probabilities)[0]),
            status=str(prediction.statuses[0]),
        )
        for sha256, prediction in predict_images(TorchPredictor(model), hashes, queue.read_image)
        if not isinstance(prediction, str)
    }
