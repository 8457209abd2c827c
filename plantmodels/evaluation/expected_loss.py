"""The expected loss of accuracy from promoting a challenger, and from keeping the incumbent.

On a small split, most of the noise in an accuracy difference comes from near-ties that two models
break differently. The gain is therefore estimated from a kernel-smoothed accuracy, which gives
near-ties partial credit. Its posterior is Student's t, from a flat prior.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from scipy import stats

from plantmodels.data.manifest import ImageRecord
from plantmodels.evaluation.results import compute_group_indices
from plantmodels.evaluation.significance import compute_cluster_standard_error
from plantmodels.inference.predictions import Predictions

MIN_DEGREES_OF_FREEDOM = 2  # Student's t has no mean with fewer
MAX_SMOOTHED_FRACTION = 0.75  # of a domain's images
FULL_SMOOTHING_GROUP_COUNT = 50  # above this, smoothing decays, since its bias does not


@dataclass(frozen=True)
class GainPosterior:
    """The distribution of the challenger's true accuracy minus the incumbent's, in one domain."""

    mean: float
    scale: float
    degrees_of_freedom: int

    def compute_drop_probability(self, drop: float) -> float:
        """Return the probability that accuracy is lower by `drop` or more."""
        return float(stats.t.cdf((-drop - self.mean) / self.scale, self.degrees_of_freedom))

    def compute_expected_drop(self) -> float:
        """Return the expectation of `max(0, -gain)`."""
        degrees = self.degrees_of_freedom
        z = -self.mean / self.scale
        tail_term = (degrees + z**2) / (degrees - 1) * stats.t.pdf(z, degrees)
        return float(self.scale * (z * stats.t.cdf(z, degrees) + tail_term))


@dataclass(frozen=True)
class ExpectedLosses:
    """The accuracy that each action is expected to lose against the better of the two models."""

    promoting: float
    keeping: float

    def __str__(self) -> str:
        return (
            f"the expected loss of accuracy is {100 * self.promoting:.2f} points for promoting it "
            f"and {100 * self.keeping:.2f} for keeping the current model"
        )


def estimate_gain(
    records: Sequence[ImageRecord], challenger: Predictions, incumbent: Predictions, domain: str
) -> GainPosterior:
    """Return the posterior of the gain in `domain`, from both models' predictions on `records`."""
    mask = np.array([record.domain == domain for record in records])
    domain_records = list(compress(records, mask))
    label_count = max(len(record.labels) for record in domain_records)
    # An image with fewer labels repeats them.
    labels = np.array([(record.labels * label_count)[:label_count] for record in domain_records])
    group_indices = compute_group_indices(domain_records)
    group_count = int(group_indices.max()) + 1
    margins = np.array(
        [_compute_margins(labels, model.select_rows(mask)) for model in (challenger, incumbent)]
    )
    # Accurate models have few near-ties; smoothing more images would compare their confidence.
    smoothed_fraction = min(MAX_SMOOTHED_FRACTION, 2 * float(np.mean(margins <= 0)))
    smoothed_fraction *= min(1, FULL_SMOOTHING_GROUP_COUNT / group_count) ** (1 / 3)
    challenger_scores, incumbent_scores = (
        _score_margins(row, smoothed_fraction) for row in margins
    )
    differences = challenger_scores - incumbent_scores
    return GainPosterior(
        mean=float(differences.mean()),
        scale=compute_cluster_standard_error(differences, group_indices),
        degrees_of_freedom=max(MIN_DEGREES_OF_FREEDOM, group_count - 1),
    )


def compute_expected_losses(
    posteriors: Sequence[GainPosterior], tolerance: float
) -> ExpectedLosses:
    """Average the losses over domains, with equal weights.

    Keeping loses each domain's gain, and promoting its drop. The part of an estimated drop that
    exceeds `tolerance` counts twice.
    """
    promoting = 0.0
    keeping = 0.0
    for posterior in posteriors:
        expected_drop = posterior.compute_expected_drop()
        promoting += expected_drop + max(0, -posterior.mean - tolerance)
        keeping += expected_drop + posterior.mean
    return ExpectedLosses(promoting / len(posteriors), keeping / len(posteriors))


def _compute_margins(labels: np.ndarray, predictions: Predictions) -> np.ndarray:
    """Return the log-odds of each row of `labels`, by its weakest, against the best other class.

    It is -inf if the model lacks one of them.
    """
    is_label = labels.T[:, :, None] == np.array(predictions.classes)  # (labels, N, classes)
    log_probabilities = np.log(predictions.probabilities.astype(float).clip(1e-30))
    label_scores = np.where(is_label, log_probabilities, -np.inf).max(axis=2).min(axis=0)
    other_scores = np.where(is_label.any(axis=0), np.log(1e-30), log_probabilities).max(axis=1)
    return label_scores - other_scores


def _score_margins(margins: np.ndarray, smoothed_fraction: float) -> np.ndarray:
    """Return 1 for a correct image and 0 for a wrong one, with a linear ramp across the near-ties.

    The near-ties are the `smoothed_fraction` of `margins` closest to 0, so a model's temperature
    does not change its scores.
    """
    magnitudes = np.abs(margins[np.isfinite(margins)])
    bandwidth = np.quantile(magnitudes, smoothed_fraction) if magnitudes.size else 0
    return (0.5 + margins / (2 * max(bandwidth, 1e-12))).clip(0, 1)
