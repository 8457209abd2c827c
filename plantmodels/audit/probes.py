"""Probe classifiers for background bias and label errors, cross-validated by group."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from scipy.special import softmax
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from plantmodels.common.hardware import select_device
from plantmodels.common.parallel import map_in_threads
from plantmodels.config import DecodeSpec
from plantmodels.data.cache import CachedFeatureSpec, PixelCache
from plantmodels.data.decoding.decoder import decode_square
from plantmodels.data.deduplication.signatures import SIGNATURE_SPEC
from plantmodels.data.manifest import ImageRecord
from plantmodels.data.preprocessing import Preprocessing
from plantmodels.networks.timm_classifier import create_timm_model

FOLD_COUNT = 5
MAX_TRAINING_IMAGES = 20_000  # per fold; more would take minutes, and change little

BACKBONE = "mobilenetv3_large_100.ra_in1k"
BACKBONE_INPUT_SIZE = 160
BACKBONE_BATCH_SIZE = 32
EMBEDDING_DIMENSIONS = 1280
PCA_DIMENSIONS = 256

# A label is suspect if the probe gives another class at least the first probability, and the label
# at most the second.
MIN_PREDICTION_PROBABILITY = 0.8
MAX_LABEL_PROBABILITY = 0.05


@dataclass(frozen=True)
class BackgroundProbeResult:
    """How well the border pixels alone predict the class."""

    accuracy: float
    majority_accuracy: float  # of always predicting the largest class


@dataclass(frozen=True)
class SuspectLabel:
    """An image that the probe confidently assigns to another class."""

    record: ImageRecord
    predicted_label: str
    confidence: float


@dataclass(frozen=True)
class LabelProbeResult:
    """The likely label errors of one domain."""

    accuracy: float  # of the probe; a weak one is seldom confident enough to dispute a label
    suspects: list[SuspectLabel]


@dataclass(frozen=True)
class _OutOfFoldPredictions:
    classes: list[str]
    targets: np.ndarray  # each image's class index
    probabilities: np.ndarray
    is_class_seen: np.ndarray  # whether the image's class was in its fold's training data

    @property
    def accuracy(self) -> float:
        return float(np.mean(self.probabilities.argmax(axis=1) == self.targets))


def can_fit_probes(records: list[ImageRecord]) -> bool:
    """Return whether `records` have enough classes and groups for cross-validation."""
    class_count = len({record.label for record in records})
    group_count = len({record.group for record in records})
    return class_count > 1 and group_count >= 2 * FOLD_COUNT


def measure_background_bias(records: list[ImageRecord], cache: PixelCache) -> BackgroundProbeResult:
    """Score a random forest that predicts the class from eight border pixels."""
    signatures = cache.load_features(records, SIGNATURE_SPEC)
    features = np.stack([signature["border"].ravel() for signature in signatures])
    forest = RandomForestClassifier(n_estimators=60, min_samples_leaf=2, n_jobs=-1, random_state=0)
    predictions = _predict_out_of_fold(forest, features, records)
    majority_accuracy = float(np.bincount(predictions.targets).max() / len(records))
    return BackgroundProbeResult(predictions.accuracy, majority_accuracy)


def find_suspect_labels(records: list[ImageRecord], cache: PixelCache) -> LabelProbeResult:
    """Find likely label errors with a linear probe on pretrained embeddings.

    `records` must be of one domain: a probe fitted on lab images would dispute most field labels.
    """
    spec = CachedFeatureSpec(
        name=f"{BACKBONE}-{BACKBONE_INPUT_SIZE}.features",
        dtype=np.dtype((np.float16, EMBEDDING_DIMENSIONS)),
        compute=_compute_embeddings,
    )
    embeddings = np.stack(cache.load_features(records, spec), dtype=np.float32)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True).clip(1e-6)
    features = PCA(min(PCA_DIMENSIONS, len(records)), random_state=0).fit_transform(embeddings)
    probe = LogisticRegression(C=30, max_iter=300, class_weight="balanced")
    with threadpool_limits(1):  # the matrix products are too small to gain from threads
        predictions = _predict_out_of_fold(probe, features, records)

    probabilities = _calibrate_probabilities(predictions.probabilities, predictions.accuracy)
    confidences = probabilities.max(axis=1)
    label_probabilities = probabilities[np.arange(len(records)), predictions.targets]
    is_suspect = (
        predictions.is_class_seen
        & (label_probabilities <= MAX_LABEL_PROBABILITY)
        & (confidences >= MIN_PREDICTION_PROBABILITY)
    )
    suspects = [
        SuspectLabel(
            record=records[index],
            predicted_label=predictions.classes[probabilities[index].argmax()],
            confidence=float(confidences[index]),
        )
        for index in np.flatnonzero(is_suspect)
        if predictions.classes[probabilities[index].argmax()] not in records[index].labels
    ]
    return LabelProbeResult(predictions.accuracy, suspects)


def _calibrate_probabilities(probabilities: np.ndarray, accuracy: float) -> np.ndarray:
    """Apply the temperature that brings the mean confidence closest to `accuracy`."""
    logits = np.log(probabilities.clip(1e-12))
    candidates = (softmax(logits / temperature, axis=1) for temperature in np.geomspace(0.5, 8, 25))
    return min(candidates, key=lambda candidate: abs(candidate.max(axis=1).mean() - accuracy))


def _predict_out_of_fold(
    classifier: Any, features: np.ndarray, records: list[ImageRecord]
) -> _OutOfFoldPredictions:
    """Predict each image with `classifier` fitted on the folds that do not hold its group."""
    classes, targets = np.unique([record.label for record in records], return_inverse=True)
    _, group_indices = np.unique([record.group for record in records], return_inverse=True)
    folds = group_indices % FOLD_COUNT
    probabilities = np.zeros((len(records), len(classes)))
    is_class_seen = np.zeros(len(records), bool)
    for fold in range(FOLD_COUNT):
        # Records are sorted by hash, so the first ones are a random sample.
        train_indices = np.flatnonzero(folds != fold)[:MAX_TRAINING_IMAGES]
        test_indices = np.flatnonzero(folds == fold)
        train_classes = np.unique(targets[train_indices])
        if len(train_classes) > 1:
            classifier.fit(features[train_indices], targets[train_indices])
            fold_probabilities = classifier.predict_proba(features[test_indices])
            probabilities[np.ix_(test_indices, train_classes)] = fold_probabilities
            is_class_seen[test_indices] = np.isin(targets[test_indices], train_classes)
    return _OutOfFoldPredictions(classes.tolist(), targets, probabilities, is_class_seen)


@torch.inference_mode()
def _compute_embeddings(files: Iterable[bytes]) -> Iterator[np.ndarray]:
    device = select_device()
    network = create_timm_model(BACKBONE, BACKBONE_INPUT_SIZE, pretrained=True, num_classes=0)
    network.eval().to(device, memory_format=torch.channels_last)
    preprocessing = Preprocessing(
        decode_spec=DecodeSpec(BACKBONE_INPUT_SIZE),
        crop_size=BACKBONE_INPUT_SIZE,
        mean=network.pretrained_cfg["mean"],
        std=network.pretrained_cfg["std"],
    )
    images = map_in_threads(lambda data: decode_square(data, preprocessing.decode_spec), files)
    while batch := list(islice(images, BACKBONE_BATCH_SIZE)):
        inputs = preprocessing(torch.from_numpy(np.stack(batch)).to(device))
        yield from network(inputs).half().cpu().numpy()
