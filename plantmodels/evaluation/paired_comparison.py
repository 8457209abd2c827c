"""Metric differences between two models on the same images, with bootstrap standard errors."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from plantmodels.data.manifest import ImageRecord
from plantmodels.evaluation.results import compute_group_indices, sample_bootstrap_weights
from plantmodels.evaluation.severity_metrics import compare_severities
from plantmodels.inference.predictions import Diagnosis

MAX_SPARSE_DENSITY = 0.25  # above this, copying columns is slower than reading all of them


class _ModelLabels(NamedTuple):
    """One model's outcome on N images."""

    is_correct: np.ndarray  # (N,)
    is_predicted: dict[str, np.ndarray]  # a mask (N,) for each class that it predicts


# Maps image weights (resamples, N) and a model's labels to one value per resample.
WeightedMetric = Callable[[np.ndarray, _ModelLabels], np.ndarray]


@dataclass(frozen=True)
class MetricDelta:
    """One metric's value for the incumbent and for the challenger."""

    incumbent: float
    challenger: float
    standard_error: float  # of `gain`
    image_count: int
    discordant_group_count: int  # groups with an image that exactly one model classifies correctly
    format_spec: str = ".1%"

    @property
    def gain(self) -> float:
        """The challenger's value minus the incumbent's."""
        return self.challenger - self.incumbent

    def compute_margin(self, significance_level: float) -> float:
        """Return the one-sided margin of error of `gain` at `significance_level`.

        Only discordant groups carry information, so they determine the degrees of freedom.
        """
        degrees_of_freedom = max(1, self.discordant_group_count - 1)
        return float(-self.standard_error * stdtrit(degrees_of_freedom, significance_level))

    def to_dict(self) -> dict[str, float]:
        """Serialize with the keys of the gate's artifacts, tags and events."""
        return {
            "holder": self.incumbent,
            "challenger": self.challenger,
            "noise": self.standard_error,
            "photos": self.image_count,
            "differing": self.discordant_group_count,
        }

    def __str__(self) -> str:
        values = (format(value, self.format_spec) for value in (self.challenger, self.incumbent))
        return f"{' against '.join(values)} on {self.image_count} photos"


class PairedComparison:
    """Two models' labels for `records`. Each method's `mask` selects a subset of `records`."""

    def __init__(
        self,
        records: Sequence[ImageRecord],
        challenger: Sequence[Diagnosis],
        incumbent: Sequence[Diagnosis],
    ) -> None:
        self.is_target = _create_label_masks([record.labels for record in records])
        self.domains = np.array([record.domain for record in records])
        self._records = records
        self._diagnoses = (incumbent, challenger)
        self._group_indices = compute_group_indices(records)
        self._challenger_labels = _compare_labels(records, challenger)
        self._incumbent_labels = _compare_labels(records, incumbent)
        self.is_challenger_correct = self._challenger_labels.is_correct
        self.is_incumbent_correct = self._incumbent_labels.is_correct
        # A few groups can agree by chance, so the standard error of the cluster bootstrap is
        # bounded below by that of a bootstrap over single images.
        self._bootstrap_weights = (
            sample_bootstrap_weights(self._group_indices)[:, self._group_indices],
            sample_bootstrap_weights(np.arange(len(records))),
        )

    def compare_accuracy(self, mask: np.ndarray) -> MetricDelta:
        """Compare the accuracy, averaged over the domains in `mask` with equal weights."""
        domain_masks = [mask & (self.domains == domain) for domain in np.unique(self.domains[mask])]

        def compute_accuracy(weights: np.ndarray, labels: _ModelLabels) -> np.ndarray:
            domain_accuracies = [
                _compute_weighted_ratio(weights, domain_mask & labels.is_correct, domain_mask)
                for domain_mask in domain_masks
            ]
            return np.mean(domain_accuracies, axis=0)

        return self._compute_delta(compute_accuracy, mask)

    def compare_f1(self, mask: np.ndarray, label: str) -> MetricDelta:
        """Compare the F1 of class `label`. Recall would favor a model that always predicts it."""
        is_target = mask & self.is_target[label]

        def compute_f1(weights: np.ndarray, labels: _ModelLabels) -> np.ndarray:
            is_predicted = mask & labels.is_predicted.get(label, False)
            numerators = 2.0 * (is_target & is_predicted)
            denominators = is_target.astype(float) + is_predicted
            return _compute_weighted_ratio(weights, numerators, denominators)

        return self._compute_delta(compute_f1, is_target)

    def compare_severity(self, grades: Sequence[str]) -> MetricDelta | None:
        """Compare the weighted kappa on the scale `grades`, or return None if neither has one.

        A model with no severity output has the kappa of guessing, which is 0.
        """
        weights = sample_bootstrap_weights(self._group_indices)
        kappas = np.zeros(2)
        resampled_kappas = np.zeros((2, len(weights)))
        is_graded = np.zeros(len(self._records), bool)
        for index, diagnoses in enumerate(self._diagnoses):
            if comparison := compare_severities(self._records, diagnoses, grades):
                kappas[index] = comparison.kappa
                resampled_kappas[index] = comparison.compute_kappas(weights, self._group_indices)
                is_graded[comparison.image_indices] = True
        if not is_graded.any():
            return None
        is_discordant = np.array(
            [old.severity != new.severity for old, new in zip(*self._diagnoses, strict=True)]
        )
        return MetricDelta(
            incumbent=float(kappas[0]),
            challenger=float(kappas[1]),
            standard_error=float(np.std(np.diff(resampled_kappas, axis=0))),
            image_count=int(is_graded.sum()),
            discordant_group_count=self.count_groups(is_graded & is_discordant),
            format_spec=".2f",
        )

    def count_net_wins(self, mask: np.ndarray) -> int:
        """Return the challenger's count of correct labels minus the incumbent's."""
        return int(self.is_challenger_correct[mask].sum() - self.is_incumbent_correct[mask].sum())

    def count_groups(self, mask: np.ndarray) -> int:
        """Return the number of distinct groups."""
        return len(np.unique(self._group_indices[mask]))

    def _compute_delta(self, metric: WeightedMetric, mask: np.ndarray) -> MetricDelta:
        standard_errors = []
        for weights in self._bootstrap_weights:
            challenger_values = metric(weights, self._challenger_labels)
            incumbent_values = metric(weights, self._incumbent_labels)
            standard_errors.append(np.std(challenger_values - incumbent_values))
        unit_weights = np.ones((1, len(mask)), np.float32)
        is_discordant = self.is_challenger_correct != self.is_incumbent_correct
        return MetricDelta(
            incumbent=float(metric(unit_weights, self._incumbent_labels)[0]),
            challenger=float(metric(unit_weights, self._challenger_labels)[0]),
            standard_error=float(max(standard_errors)),
            image_count=int(mask.sum()),
            discordant_group_count=self.count_groups(mask & is_discordant),
        )


def _compare_labels(records: Sequence[ImageRecord], diagnoses: Sequence[Diagnosis]) -> _ModelLabels:
    samples = zip(records, diagnoses, strict=True)
    is_correct = np.array([diagnosis.has_labels(record.labels) for record, diagnosis in samples])
    return _ModelLabels(is_correct, _create_label_masks([labels for labels, _ in diagnoses]))


def _create_label_masks(label_sets: Sequence[Sequence[str]]) -> dict[str, np.ndarray]:
    """Return, for each label in sorted order, the mask of the `label_sets` that have it."""
    masks: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(label_sets), bool))
    for index, labels in enumerate(label_sets):
        for label in labels:
            masks[label][index] = True
    return dict(sorted(masks.items()))


def _compute_weighted_ratio(
    weights: np.ndarray, numerators: np.ndarray, denominators: np.ndarray
) -> np.ndarray:
    """Divide the weighted sums. A resample with a zero denominator gives 0, and so no gain."""
    numerator_sums = _compute_weighted_sums(weights, numerators)
    denominator_sums = _compute_weighted_sums(weights, denominators)
    return numerator_sums / denominator_sums.clip(1)


def _compute_weighted_sums(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return `weights @ values`, reading only the necessary columns if `values` is sparse."""
    indices = np.flatnonzero(values)
    if len(indices) < MAX_SPARSE_DENSITY * len(values):
        return weights[:, indices] @ values[indices].astype(np.float32)
    return weights @ values.astype(np.float32)
