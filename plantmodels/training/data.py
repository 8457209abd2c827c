"""Load a dataset version for the trainer."""

from collections.abc import Hashable
from weakref import WeakValueDictionary

import numpy as np

from plantmodels.config import DecodeSpec, TrainingConfig
from plantmodels.data.cache import PixelCache
from plantmodels.data.image_dataset import ImageDataset, encode_label_sets
from plantmodels.data.manifest import ImageRecord
from plantmodels.training.inputs import TrainingData

MAX_OVERSAMPLING_COUNT = 20  # so that a handful of images cannot fill half of every batch

_loaded_data: WeakValueDictionary[Hashable, TrainingData] = WeakValueDictionary()


def load_training_data(
    cache: PixelCache,
    dataset_version: str,
    config: TrainingConfig,
    previous_dataset_version: str | None = None,
) -> TrainingData:
    """Load the `train` and `val` splits of `dataset_version`. A run cannot reach the others.

    For a warm start, `previous_dataset_version` is the one that the initial weights were trained
    on. Images that have been added or changed since then are oversampled.

    While a result is referenced, an equal request gets the same one, with its copies on the GPU.
    """
    decode_specs = (config.decode_spec, config.augmentation_decode_spec)
    key = (cache.feature_directory, dataset_version, decode_specs, previous_dataset_version)
    data = _loaded_data.get(key) or _read_training_data(
        cache, dataset_version, config, previous_dataset_version
    )
    _loaded_data[key] = data
    return data


def _read_training_data(
    cache: PixelCache,
    dataset_version: str,
    config: TrainingConfig,
    previous_dataset_version: str | None,
) -> TrainingData:
    manifest = cache.store.load_manifest(dataset_version)
    class_indices = {name: index for index, name in enumerate(manifest.classes)}
    is_multi_label = any(record.additional_labels for record in manifest.records)

    def load_images(records: list[ImageRecord], decode_spec: DecodeSpec) -> ImageDataset:
        labels = np.array([class_indices[record.label] for record in records])
        probabilities = None
        if is_multi_label:
            label_sets = [record.labels for record in records]
            probabilities = encode_label_sets(label_sets, manifest.classes)
        pixels = cache.load_pixels(records, decode_spec)
        return ImageDataset(pixels, labels, label_probabilities=probabilities)

    new_hashes: set[str] = set()
    if previous_dataset_version:
        previous_manifest = cache.store.load_manifest(previous_dataset_version)
        new_hashes = manifest.find_changed_hashes(previous_manifest)
    train_records = manifest.get_split("train")
    high_resolution_train = None
    if config.augmentation_decode_spec != config.decode_spec:
        high_resolution_train = load_images(train_records, config.augmentation_decode_spec)
    return TrainingData(
        dataset_id=dataset_version,
        classes=manifest.classes,
        train=load_images(train_records, config.decode_spec),
        val=load_images(manifest.get_split("val"), config.decode_spec),
        oversampling_counts=compute_oversampling_counts(
            domains=[record.domain for record in train_records],
            is_new=[record.sha256 in new_hashes for record in train_records],
        ),
        feature_directory=cache.feature_directory,
        high_resolution_train=high_resolution_train,
    )


def compute_oversampling_counts(domains: list[str], is_new: list[bool]) -> np.ndarray:
    """Return how many times each image appears in the sampling pool.

    Every domain gets an equal fraction of the pool, and new images get at least half of their
    domain's, as far as `MAX_OVERSAMPLING_COUNT` allows.
    """
    domain_array = np.array(domains)
    new_mask = np.array(is_new)
    weights = np.ones(len(domains))
    for domain in set(domains):
        domain_mask = domain_array == domain
        new_count = (domain_mask & new_mask).sum()
        old_count = domain_mask.sum() - new_count
        if new_count > 0:
            new_weight = np.clip(old_count / new_count, 1, MAX_OVERSAMPLING_COUNT)
            weights[domain_mask & new_mask] = new_weight
        weights[domain_mask] /= weights[domain_mask].sum()
    return (weights / weights.min()).round().clip(1, MAX_OVERSAMPLING_COUNT).astype(int)
