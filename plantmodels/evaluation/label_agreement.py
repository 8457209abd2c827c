"""How well a batch's labels agree with a model that was not trained on them.

An image's agreement is the rank of its label among the model's probabilities, scaled to 1 for the
most probable class and -1 for the least. Random labels average 0, and wrong ones slightly less.
Ranks need no calibration, and stay informative in a domain where the top class is often wrong.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from scipy import stats

from plantmodels.data.manifest import ImageRecord
from plantmodels.evaluation.results import compute_group_indices
from plantmodels.evaluation.significance import compute_cluster_standard_error
from plantmodels.inference.predictions import Predictions

CHANCE_SIGNIFICANCE_LEVEL = 0.01
DROP_SIGNIFICANCE_LEVEL = 0.08  # lenient, since a false positive only delays a promotion
MIN_GROUP_COUNT = 4  # of a batch in one domain; fewer are not tested
MAX_CHANCE_AGREEMENT = 0.1
MIN_REFERENCE_AGREEMENT = 0.5  # a model with less knows the domain too poorly to contradict labels
MIN_AGREEMENT_RATIO = 0.9  # to the domain's other images; correct batches also vary in difficulty


class LabelSupport(IntEnum):
    """The evidence on a batch's labels, from the most adverse."""

    CONTRADICTED = 0  # at chance level, for a model that agrees with the domain's other images
    UNCONFIRMED = 1  # not shown to be above chance level
    REDUCED = 2  # above chance level, but below the other images: partly wrong, or harder
    CONFIRMED = 3


@dataclass(frozen=True)
class _MeanAgreement:
    mean: float
    standard_error: float
    group_count: int

    @property
    def is_above_chance(self) -> bool:
        critical_value = stats.t.isf(CHANCE_SIGNIFICANCE_LEVEL, max(1, self.group_count - 1))
        return bool(self.mean > critical_value * self.standard_error)

    def is_below(self, reference: "_MeanAgreement") -> bool:
        """Return whether `mean` is significantly below MIN_AGREEMENT_RATIO of `reference`'s."""
        difference = MIN_AGREEMENT_RATIO * reference.mean - self.mean
        reference_error = MIN_AGREEMENT_RATIO * reference.standard_error
        degrees_of_freedom = max(1, self.group_count + reference.group_count - 2)
        critical_value = stats.t.isf(DROP_SIGNIFICANCE_LEVEL, degrees_of_freedom)
        return bool(difference > critical_value * math.hypot(reference_error, self.standard_error))


class LabelAgreement:
    """The agreement of `predictions` with `records`. Each `mask` selects a subset of `records`."""

    def __init__(self, records: Sequence[ImageRecord], predictions: Predictions) -> None:
        self._labels = np.array([record.label for record in records])
        self._domains = np.array([record.domain for record in records])
        self._group_indices = compute_group_indices(records)
        is_label = self._labels[:, None] == np.array(predictions.classes)
        self._is_known_class = is_label.any(axis=1)
        probabilities = predictions.probabilities
        label_probabilities = (probabilities * is_label).sum(axis=1, keepdims=True)
        rank_sums = np.sign(label_probabilities - probabilities).sum(axis=1)
        self._agreements = rank_sums / max(1, len(predictions.classes) - 1)

    def is_above_chance(self, mask: np.ndarray) -> bool:
        """Return whether the mean agreement is significantly above that of random labels."""
        return self._compute_mean(mask & self._is_known_class).is_above_chance

    def assess_batch(self, mask: np.ndarray) -> LabelSupport:
        """Return the most adverse result among the domains of the batch `mask`.

        Images of classes that the model lacks are not tested.
        """
        mask = mask & self._is_known_class
        results = [
            self._assess_domain(mask, self._domains == domain)
            for domain in np.unique(self._domains[mask])
        ]
        return min(results, default=LabelSupport.CONFIRMED)

    def _assess_domain(self, batch_mask: np.ndarray, domain_mask: np.ndarray) -> LabelSupport:
        mask = batch_mask & domain_mask
        batch = self._compute_mean(mask)
        if batch.group_count < MIN_GROUP_COUNT:
            return LabelSupport.CONFIRMED
        # The same classes only, since a batch may consist of the model's weakest ones.
        is_batch_class = np.isin(self._labels, np.unique(self._labels[mask]))
        reference = self._compute_mean(domain_mask & ~batch_mask & is_batch_class)
        knows_domain = reference.is_above_chance and reference.mean > MIN_REFERENCE_AGREEMENT
        if knows_domain and batch.mean < MAX_CHANCE_AGREEMENT:
            return LabelSupport.CONTRADICTED
        if batch.is_below(reference):
            return LabelSupport.REDUCED if batch.is_above_chance else LabelSupport.UNCONFIRMED
        # A small batch cannot be significant by itself.
        resembles_reference = reference.is_above_chance and batch.mean > reference.mean / 2
        if batch.is_above_chance or resembles_reference:
            return LabelSupport.CONFIRMED
        return LabelSupport.UNCONFIRMED

    def _compute_mean(self, mask: np.ndarray) -> _MeanAgreement:
        """Return the mean with its cluster-robust standard error, which is infinite if empty."""
        agreements = self._agreements[mask]
        if not agreements.size:
            return _MeanAgreement(0, math.inf, 0)
        group_indices = self._group_indices[mask]
        return _MeanAgreement(
            mean=float(agreements.mean()),
            standard_error=compute_cluster_standard_error(agreements, group_indices),
            group_count=len(np.unique(group_indices)),
        )
