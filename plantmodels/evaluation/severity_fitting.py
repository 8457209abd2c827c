"""Fit a `SeverityHead`: its score by ridge regression on `train`, and its cut points on `val`."""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from plantmodels.common.iterables import interleave_by_key
from plantmodels.data.cache import PixelCache
from plantmodels.data.manifest import Manifest
from plantmodels.evaluation.calibration import compute_network_outputs
from plantmodels.evaluation.optimization import minimize_loss
from plantmodels.evaluation.severity import (
    SEVERITY_COLUMN,
    UNGRADED,
    find_grade_indices,
    select_trainable_grades,
)
from plantmodels.inference.severity_head import (
    SeverityHead,
    compute_grade_probabilities,
    get_severity_features,
)
from plantmodels.inference.trained_model import TrainedModel

MAX_IMAGES_PER_SPLIT = 3000
RIDGE_PENALTIES = torch.logspace(-3, 1, 9)  # for features of unit expected norm
MIN_FEATURE_STD = 1e-6
CUT_POINT_PENALTY = 2.0  # holds each cut point near the midpoint of its grades, on few images
SLOPE_PENALTY = 0.5  # keeps a validation split without errors from giving a probability of 1
MIN_PROBABILITY = 1e-6


class GradedFeatures(NamedTuple):
    """The features (N, F) of some images, and their grade indices (N,)."""

    features: Tensor
    grade_indices: Tensor


def add_severity_head(model: TrainedModel, cache: PixelCache, manifest: Manifest) -> TrainedModel:
    """Return `model` with a severity output, if `manifest` has enough images with a grade."""
    grades = select_trainable_grades(manifest)
    if not grades:
        return model

    def load_split(split: str) -> GradedFeatures:
        records = manifest.get_split(split)
        values = [record.get_column(SEVERITY_COLUMN) for record in records]
        samples = zip(records, find_grade_indices(values, grades).tolist(), strict=True)
        graded_samples = [sample for sample in samples if sample[1] != UNGRADED]
        # The sample keeps every rare grade.
        graded_samples = interleave_by_key(graded_samples, lambda sample: sample[1])
        graded_records, indices = zip(*graded_samples[:MAX_IMAGES_PER_SPLIT], strict=True)
        pixels = cache.load_pixels(graded_records, model.decode_spec)
        features = get_severity_features(compute_network_outputs(model, pixels))
        return GradedFeatures(features, torch.tensor(indices))

    head = fit_severity_head(grades, load_split("train"), load_split("val"))
    return replace(model, severity_head=head.to(model.device))


def fit_severity_head(
    grades: list[str], train: GradedFeatures, val: GradedFeatures
) -> SeverityHead:
    """Regress the grade index on the features, and calibrate that score on `val`."""
    mean = train.features.mean(dim=0)
    scales = 1 / (train.features.std(dim=0).clamp(min=MIN_FEATURE_STD) * len(mean) ** 0.5)
    inputs = (train.features - mean) * scales
    mean_grade = train.grade_indices.float().mean()
    # The dual form has one unknown per image, and its eigenvectors serve every penalty.
    eigenvalues, eigenvectors = torch.linalg.eigh(inputs @ inputs.T)
    projections = eigenvectors.T @ (train.grade_indices - mean_grade)
    coefficients = eigenvectors @ (
        projections[:, None] / (eigenvalues.clamp(min=0)[:, None] + RIDGE_PENALTIES)
    )
    weights = scales[:, None] * (inputs.T @ coefficients)  # (F, penalties)
    val_scores = (val.features - mean) @ weights + mean_grade
    best_index = (val_scores - val.grade_indices[:, None]).square().mean(dim=0).argmin()
    slope, cut_points = _fit_cut_points(val_scores[:, best_index], val.grade_indices, len(grades))
    tensors = {
        "mean": mean,
        "weights": (slope * weights[:, best_index]).view(1, -1, 1),
        "cut_points": slope * (cut_points - mean_grade),
    }
    return SeverityHead(grades, tensors)


def _fit_cut_points(scores: Tensor, targets: Tensor, grade_count: int) -> tuple[Tensor, Tensor]:
    """Return the slope, and the ascending cut points in the units of `scores`, which are grades."""
    midpoints = torch.arange(grade_count - 1) + 0.5
    offsets = torch.zeros(grade_count - 1, requires_grad=True)
    log_slope = torch.zeros((), requires_grad=True)

    def get_cut_points() -> Tensor:
        return (midpoints + offsets).sort().values

    def compute_loss() -> Tensor:
        slope = log_slope.exp()
        probabilities = compute_grade_probabilities(
            slope * scores[:, None], slope * get_cut_points()
        )
        loss = F.nll_loss((probabilities + MIN_PROBABILITY).log(), targets, reduction="sum")
        return loss + CUT_POINT_PENALTY * offsets.square().sum() + SLOPE_PENALTY * log_slope**2

    minimize_loss(compute_loss, [offsets, log_slope])
    return log_slope.detach().exp(), get_cut_points().detach()
