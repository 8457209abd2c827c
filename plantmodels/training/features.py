"""Run a frozen transformer over many images, with progress messages."""

import logging
import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from plantmodels.inference.trained_model import TrainedModel
from plantmodels.networks.frozen_transformer import get_embedding
from plantmodels.training.ensemble import LabeledEmbeddings
from plantmodels.training.inputs import TrainingData

logger = logging.getLogger(__name__)

PROGRESS_INTERVAL_SECONDS = 20
MAX_PROBE_IMAGE_COUNT = 20_000  # bounds the memory of their embeddings


def compute_frozen_embeddings(model: TrainedModel, pixels: Sequence[np.ndarray]) -> Tensor:
    """Return the embeddings (N, F) of `pixels`. This fills the feature cache of `model`."""
    last_log_time = time.monotonic()
    image_count = 0

    def embed_batch(batch: Tensor) -> tuple[Tensor]:
        nonlocal last_log_time, image_count
        if time.monotonic() - last_log_time > PROGRESS_INTERVAL_SECONDS:
            logger.info("Extracting features: %d of %d photos.", image_count, len(pixels))
            last_log_time = time.monotonic()
        image_count += len(batch)
        return (get_embedding(model.load_frozen_features(batch)).cpu(),)

    (embeddings,) = model.map_batches(embed_batch, pixels)
    return embeddings


def load_probe_inputs(
    model: TrainedModel, data: TrainingData, seed: int
) -> tuple[LabeledEmbeddings, LabeledEmbeddings]:
    """Return the training embeddings, sampled if there are many, and the validation ones."""
    train = data.train
    indices = np.arange(len(train))
    if len(train) > MAX_PROBE_IMAGE_COUNT:
        weights = np.broadcast_to(data.oversampling_counts, len(train))
        rng = np.random.default_rng(seed)
        indices = rng.choice(
            indices, MAX_PROBE_IMAGE_COUNT, replace=False, p=weights / weights.sum()
        )
    pixels = [*(train.pixels[index] for index in indices.tolist()), *data.val.pixels]
    embeddings = compute_frozen_embeddings(model, pixels).to(model.device)
    targets = np.concatenate([train.targets[indices], data.val.targets])
    labels = torch.from_numpy(targets).to(model.device)
    train_count = len(indices)
    return (
        LabeledEmbeddings(embeddings[:train_count], labels[:train_count]),
        LabeledEmbeddings(embeddings[train_count:], labels[train_count:]),
    )
