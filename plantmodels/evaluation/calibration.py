"""Fitting a `Calibration`: densities on `train`, thresholds and temperatures on `val`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from plantmodels.common.iterables import group_by, interleave_by_key
from plantmodels.data.cache import PixelCache
from plantmodels.data.image_dataset import encode_label_sets
from plantmodels.data.manifest import ImageRecord, Manifest
from plantmodels.evaluation.label_rule_fitting import fit_label_rule
from plantmodels.evaluation.ood_fitting import fit_detector_tensors, fit_ood_threshold
from plantmodels.evaluation.temperature import fit_temperature
from plantmodels.inference.calibration import DETECTOR_PREFIX, Calibration
from plantmodels.inference.trained_model import TrainedModel
from plantmodels.networks.base import NetworkOutputs
from plantmodels.networks.criterion import to_probabilities

MAX_TRAIN_IMAGES_PER_DOMAIN = 600
MAX_REJECT_EXAMPLES = 300
MIN_IMAGES_PER_DOMAIN = 5  # in `train` and in `val`; a smaller domain is not calibrated
MAX_PRINCIPAL_COMPONENTS = 64
CONFIDENCE_BIN_COUNT = 10


class LabeledOutputs(NamedTuple):
    """A network's outputs for some images, and their class indices."""

    outputs: NetworkOutputs
    targets: Tensor
    label_probabilities: Tensor | None = None  # (N, classes), for a multi-label model


def select_calibration_records(manifest: Manifest) -> dict[str, list[ImageRecord]]:
    """Return a class-balanced sample of the training records of each domain."""
    records = interleave_by_key(
        manifest.get_split("train"), lambda record: (record.domain, record.label)
    )
    return {
        domain: domain_records[:MAX_TRAIN_IMAGES_PER_DOMAIN]
        for domain, domain_records in group_by(records, lambda record: record.domain).items()
    }


def select_reject_examples(manifest: Manifest) -> list[ImageRecord]:
    """Return a sample of the reject examples that is balanced over their directories."""
    records = interleave_by_key(
        manifest.reject_examples, lambda record: (record.origin, record.path.rpartition("/")[0])
    )
    return records[:MAX_REJECT_EXAMPLES]


def fit_calibration(model: TrainedModel, cache: PixelCache, manifest: Manifest) -> TrainedModel:
    """Return a copy of `model` with a calibration for each domain that has enough images."""
    reject_examples = None
    if manifest.reject_examples:
        reject_pixels = cache.load_pixels(select_reject_examples(manifest), model.decode_spec)
        reject_examples = compute_network_outputs(model, reject_pixels)
    outputs_by_domain = compute_domain_outputs(model, cache, manifest)
    tensors_by_domain = {
        domain: fit_domain_tensors(train, val, reject_examples)
        for domain, (train, val) in outputs_by_domain.items()
    }
    calibration = create_calibration(tensors_by_domain)
    label_rule = model.label_rule
    if label_rule:  # its threshold was fitted before temperature scaling
        val_splits = [val for _, val in outputs_by_domain.values()]
        label_rule = fit_label_rule(
            label_rule.class_indices,
            np.concatenate([calibration(val.outputs)[0] for val in val_splits]),
            np.concatenate([np.asarray(val.label_probabilities) for val in val_splits]),
        )
    return replace(model, calibration=calibration.to(model.device), label_rule=label_rule)


def compute_domain_outputs(
    model: TrainedModel, cache: PixelCache, manifest: Manifest
) -> dict[str, tuple[LabeledOutputs, LabeledOutputs]]:
    """Return the outputs for the training sample and the validation split of each domain."""

    def compute_labeled_outputs(records: list[ImageRecord]) -> LabeledOutputs:
        outputs = compute_network_outputs(model, cache.load_pixels(records, model.decode_spec))
        targets = torch.tensor([model.classes.index(record.label) for record in records])
        if not model.label_rule:
            return LabeledOutputs(outputs, targets)
        probabilities = encode_label_sets([record.labels for record in records], model.classes)
        return LabeledOutputs(outputs, targets, torch.from_numpy(probabilities))

    return {
        domain: (compute_labeled_outputs(train_records), compute_labeled_outputs(val_records))
        for domain, (train_records, val_records) in _select_domain_splits(manifest).items()
    }


def _select_domain_splits(
    manifest: Manifest,
) -> dict[str, tuple[list[ImageRecord], list[ImageRecord]]]:
    """Return training and validation records by domain, or all under "" if none is large enough."""
    train_by_domain = select_calibration_records(manifest)
    all_val_records = manifest.get_split("val")
    domain_splits = {}
    for domain in sorted(train_by_domain):
        train_records = train_by_domain[domain]
        val_records = [record for record in all_val_records if record.domain == domain]
        if min(len(train_records), len(val_records)) >= MIN_IMAGES_PER_DOMAIN:
            domain_splits[domain] = (train_records, val_records)
    if domain_splits:
        return domain_splits
    all_train_records = [record for records in train_by_domain.values() for record in records]
    return {"": (all_train_records, all_val_records)}


def compute_network_outputs(model: TrainedModel, pixels: Sequence[np.ndarray]) -> NetworkOutputs:
    """Return the outputs that a `Calibration` reads, on the CPU."""
    field_names: list[str] = []

    def run_batch(batch: Tensor) -> tuple[Tensor, ...]:
        outputs = model.run_network(batch)._asdict()
        field_names[:] = [name for name, value in outputs.items() if isinstance(value, Tensor)]
        return tuple(outputs[name].to("cpu", torch.float32) for name in field_names)

    tensors = model.map_batches(run_batch, pixels)
    fields: dict[str, Any] = dict(zip(field_names, tensors, strict=True))
    return NetworkOutputs(**fields)


def fit_domain_tensors(
    train: LabeledOutputs, val: LabeledOutputs, reject_examples: NetworkOutputs | None = None
) -> dict[str, Tensor]:
    """Return one domain's `Calibration` buffers, each with a leading dimension of 1."""
    val_logits = val.outputs.logits
    gaussians = fit_class_gaussians(train.outputs.embedding, train.targets, val_logits.shape[1])
    tensors = {name: tensor[None] for name, tensor in gaussians.items()}
    val_distances = Calibration([], tensors).compute_distances(val.outputs.embedding)
    tensors["limits"] = fit_ood_threshold(val_distances[:, 0].clamp(min=1e-6).log()).exp()[None]
    val_targets = val.targets if val.label_probabilities is None else val.label_probabilities
    tensors["temperatures"] = fit_temperature(val_logits, val_targets)[None]
    is_label = to_probabilities(val_targets, val_logits.shape[1]) > 0
    val_accuracy = is_label.gather(1, val_logits.argmax(dim=1, keepdim=True)).float().mean().item()
    detector_tensors = fit_detector_tensors(
        train.outputs, val.outputs, val_distances, val_accuracy, reject_examples
    )
    return tensors | {DETECTOR_PREFIX + name: tensor for name, tensor in detector_tensors.items()}


def create_calibration(tensors_by_domain: Mapping[str, dict[str, Tensor]]) -> Calibration:
    """Combine the results of `fit_domain_tensors`. Zeros pad the prototypes to one count."""
    domain_tensors = list(tensors_by_domain.values())
    combined_tensors = {}
    for name in domain_tensors[0]:
        parts = [tensors[name] for tensors in domain_tensors]
        length = max(part.shape[-1] for part in parts)
        padded_parts = [F.pad(part, (0, length - part.shape[-1])) for part in parts]
        combined_tensors[name] = torch.cat(padded_parts)
    return Calibration(list(tensors_by_domain), combined_tensors)


def fit_class_gaussians(embeddings: Tensor, targets: Tensor, class_count: int) -> dict[str, Tensor]:
    """Fit class means and one shared within-class covariance, by probabilistic PCA.

    The keys of the result are buffer names of `Calibration`.
    """
    mean_embedding = embeddings.mean(dim=0)
    centered = embeddings - mean_embedding
    means_by_class = {
        class_index: centered[targets == class_index].mean(dim=0)
        for class_index in targets.unique().tolist()
    }
    # A class without images repeats another's mean, which leaves the minimum distance unchanged.
    fallback_mean = next(iter(means_by_class.values()))
    class_means = torch.stack(
        [means_by_class.get(class_index, fallback_mean) for class_index in range(class_count)]
    )

    residuals = (centered - class_means[targets]) / math.sqrt(len(targets))
    _, singular_values, components = torch.linalg.svd(residuals, full_matrices=False)
    variances = singular_values.square()
    component_count = min(MAX_PRINCIPAL_COMPONENTS, len(variances) // 4)
    residual_dimensions = len(mean_embedding) - component_count
    residual_variance = (variances[component_count:].sum() / residual_dimensions).clamp(min=1e-9)
    # Zero padding gives every domain the same shapes.
    padding = (0, MAX_PRINCIPAL_COMPONENTS - component_count)
    return {
        "origins": mean_embedding,
        "axes": F.pad(components[:component_count].T, padding),
        "scales": 1 / F.pad(variances[:component_count], padding).clamp(min=residual_variance),
        "rest": 1 / residual_variance,
        "centres": class_means,
    }


def compute_calibration_error(confidences: np.ndarray, is_correct: np.ndarray) -> float:
    """Return the expected calibration error (ECE), over confidence bins of equal width."""
    bin_indices = (confidences * CONFIDENCE_BIN_COUNT).astype(int)
    bin_indices = np.minimum(bin_indices, CONFIDENCE_BIN_COUNT - 1)
    bin_gaps = np.bincount(bin_indices, weights=confidences - is_correct)
    return float(np.abs(bin_gaps).sum() / len(confidences))
