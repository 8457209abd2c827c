"""The smoothed estimate of a challenger's gain, and the losses that follow from it."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax

from plantmodels.evaluation.expected_loss import (
    GainPosterior,
    compute_expected_losses,
    estimate_gain,
)
from plantmodels.inference.predictions import Predictions
from tests.support.gate_simulation import CLASSES, create_predictions, create_records

RECORDS = create_records("field", 80)
LABELS = [record.label for record in RECORDS]


def sample_logits(rng):
    return rng.normal(size=(len(RECORDS), len(CLASSES))) + create_predictions(LABELS).probabilities


def create_soft_predictions(logits):
    return Predictions(CLASSES, softmax(logits, axis=1), np.zeros(len(logits)))


@pytest.mark.parametrize("mean", [-0.1, 0, 0.03])
def test_expected_drop_equals_the_numerical_integral(mean):
    expected_drop = stats.t.expect(lambda gain: -gain, (9,), loc=mean, scale=0.05, ub=0)
    assert GainPosterior(mean, 0.05, 9).compute_expected_drop() == pytest.approx(expected_drop)


@pytest.mark.parametrize(("tolerance", "is_promoting_cheaper"), [(0.01, False), (0.04, True)])
def test_drop_beyond_the_tolerance_counts_twice(tolerance, is_promoting_cheaper):
    posteriors = [GainPosterior(-0.04, 0.02, 50), GainPosterior(0.06, 0.05, 50)]
    losses = compute_expected_losses(posteriors, tolerance)
    assert (losses.promoting < losses.keeping) == is_promoting_cheaper


def test_gain_without_near_ties_is_the_accuracy_difference():
    incumbent = create_predictions(["a"] * 40 + LABELS[40:])
    posterior = estimate_gain(RECORDS, create_predictions(LABELS), incumbent, "field")
    assert posterior.mean == pytest.approx(30 / 80)


def test_temperature_gives_no_gain():
    logits = sample_logits(np.random.default_rng(0))
    challenger = create_soft_predictions(4 * logits)
    posterior = estimate_gain(RECORDS, challenger, create_soft_predictions(logits), "field")
    assert posterior.mean == pytest.approx(0, abs=1e-9)


def test_class_that_a_model_lacks_counts_as_wrong():
    incumbent = create_predictions([label.replace("d", "a") for label in LABELS], CLASSES[:3])
    posterior = estimate_gain(RECORDS, create_predictions(LABELS), incumbent, "field")
    assert posterior.mean == pytest.approx(0.25)


def test_smoothing_reduces_the_noise_between_equal_models():
    rng = np.random.default_rng(0)
    smoothed_gains = []
    measured_gains = []
    for _ in range(100):
        logits = sample_logits(rng)
        models = [
            create_soft_predictions(logits + 0.3 * rng.normal(size=logits.shape)) for _ in range(2)
        ]
        smoothed_gains.append(estimate_gain(RECORDS, *models, "field").mean)
        accuracies = [np.mean(np.array(model.labels) == LABELS) for model in models]
        measured_gains.append(accuracies[0] - accuracies[1])
    assert np.std(smoothed_gains) < 0.7 * np.std(measured_gains)
