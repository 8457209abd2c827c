"""False positive rate and power of the comparison between two sets of seeds."""

import numpy as np

from plantmodels.evaluation.results import EvaluationResult
from plantmodels.evaluation.significance import is_significantly_better
from tests.support.gate_simulation import create_records

GROUP_SIZE = 4
RECORDS = create_records("lab", 120, GROUP_SIZE, classes=["a", "b"])


def simulate_seeds(rng, error_rate):
    """Return three results that share most of their errors, as seeds of one configuration do."""
    shared_errors = np.repeat(rng.random(len(RECORDS) // GROUP_SIZE) < error_rate, GROUP_SIZE)
    true_labels = [record.label for record in RECORDS]
    results = []
    for _ in range(3):
        is_wrong = shared_errors ^ (rng.random(len(RECORDS)) < 0.005)
        results.append(EvaluationResult(RECORDS, np.where(is_wrong, "?", true_labels).tolist()))
    return results


def measure_significance_rate(candidate_error_rate, baseline_error_rate):
    rng = np.random.default_rng(0)
    outcomes = []
    for _ in range(80):
        candidate = simulate_seeds(rng, candidate_error_rate)
        baseline = simulate_seeds(rng, baseline_error_rate)
        outcomes.append(is_significantly_better(candidate, baseline))
    return np.mean(outcomes)


def test_equal_configurations_rarely_differ():
    assert measure_significance_rate(0.08, 0.08) <= 0.05


def test_clearly_better_configuration_is_detected():
    assert measure_significance_rate(0.03, 0.25) >= 0.95


def test_single_seed_is_never_significant():
    rng = np.random.default_rng(0)
    assert not is_significantly_better(simulate_seeds(rng, 0)[:1], simulate_seeds(rng, 0.5))
