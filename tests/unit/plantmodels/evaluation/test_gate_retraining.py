"""The gate's decision on a challenger whose dataset differs from the incumbent's."""

from dataclasses import replace

import numpy as np
import pytest

from plantmodels.evaluation.batch_audit import BatchSample
from plantmodels.evaluation.config import GateConfig
from plantmodels.evaluation.gate import evaluate_challenger
from tests.support.gate_simulation import CLASSES, create_predictions, create_records
from tests.support.retraining_simulation import REGRESSIONS, SCENARIOS, simulate_retraining

GROSS_LABEL_ERRORS = ("off by one", "random")
SAMPLE_RECORDS = create_records("field", 48, prefix="train_")


def run_gate(counts_by_domain, config=None, accepted_batches=(), **options):
    """Run the gate after a batch that holds the first three gate images of the domain "field".

    `counts_by_domain` has the counts of images that both models, only the challenger, only the
    incumbent and neither model classify correctly.
    """
    records = []
    correctness = []
    for domain, counts in counts_by_domain.items():
        records += create_records(domain, sum(counts))
        correctness.append(np.repeat([[1, 1], [1, 0], [0, 1], [0, 0]], counts, axis=0))
    targets = np.array([CLASSES.index(record.label) for record in records])
    wrong_indices = (targets + 1 + np.arange(len(records)) % 3) % len(CLASSES)
    challenger, incumbent = (
        create_predictions([CLASSES[index] for index in np.where(column, targets, wrong_indices)])
        for column in np.concatenate(correctness).T
    )
    batch_records = create_records("field", 3) + SAMPLE_RECORDS
    batches = {"new": {record.sha256 for record in batch_records}}
    return evaluate_challenger(
        records, challenger, incumbent, config or GateConfig(), batches, accepted_batches, **options
    )


def create_sample(class_offsets):
    """Return a sample whose predictions differ from the labels by each of `class_offsets`."""
    offsets = np.resize(np.repeat(class_offsets, len(CLASSES)), len(SAMPLE_RECORDS))
    labels = [CLASSES[(index + offset) % len(CLASSES)] for index, offset in enumerate(offsets)]
    return BatchSample(SAMPLE_RECORDS, create_predictions(labels))


UNCHANGED_LAB = (194, 0, 0, 6)
SEVEN_POINT_GAIN = {"lab": UNCHANGED_LAB, "field": (32, 15, 9, 29)}  # 55% against 48% of 85
THREE_POINT_GAIN = {"lab": UNCHANGED_LAB, "field": (66, 7, 4, 8)}


@pytest.mark.parametrize(
    ("require_significance", "expected_outcome"), [(False, "better"), (True, "too-little-evidence")]
)
def test_gain_within_noise_promotes_only_with_more_data(require_significance, expected_outcome):
    decision = run_gate(SEVEN_POINT_GAIN, require_significance=require_significance)
    assert decision.outcome == expected_outcome


def test_reason_has_the_gain_of_each_domain():
    assert "+7.1 in field, +0.0 in lab" in run_gate(SEVEN_POINT_GAIN).reason


def test_equal_accuracy_keeps_the_incumbent():
    assert run_gate({"lab": UNCHANGED_LAB, "field": (50, 5, 5, 25)}).outcome == "tied"


def test_small_split_cannot_rule_out_a_severe_drop():
    decision = run_gate({"lab": UNCHANGED_LAB, "field": (5, 3, 2, 4)})
    assert decision.outcome == "too-little-evidence"


def test_small_unchanged_domain_does_not_block_promotion():
    assert run_gate(SEVEN_POINT_GAIN | {"drone": (3, 0, 0, 2)}).should_promote


@pytest.mark.parametrize(("tolerance", "should_promote"), [(0.01, False), (0.05, True)])
def test_domain_tolerance_limits_a_trade_between_domains(tolerance, should_promote):
    counts = {"lab": (183, 4, 10, 3), "field": (50, 8, 4, 23)}  # -3 and +4.7 points
    decision = run_gate(counts, GateConfig(domain_tolerance=tolerance))
    assert decision.should_promote == should_promote


@pytest.mark.parametrize(
    ("class_offsets", "accepted_batches", "expected_outcome"),
    [
        ([0], (), "better"),
        ([1], (), "suspect-batch"),
        ([0, 1, 2, 3], (), "suspect-batch"),
        ([0, 1, 0, 2, 3], (), "too-little-evidence"),
        ([0, 1, 2, 3], ("new",), "better"),
    ],
)
def test_sample_tests_labels_outside_the_gate_split(
    class_offsets, accepted_batches, expected_outcome
):
    sample = create_sample(class_offsets)
    decision = run_gate(THREE_POINT_GAIN, accepted_batches=accepted_batches, batch_sample=sample)
    assert decision.outcome == expected_outcome


def test_learnable_batch_is_not_suspect_although_the_incumbent_fails_on_it():
    batch = create_records("field", 48, prefix="new_")
    records = create_records("field", 80) + batch
    labels = [record.label for record in records]
    incumbent_labels = labels[:80] + [CLASSES[index // 12] for index in range(48)]
    incumbent = replace(create_predictions(incumbent_labels), ood_scores=np.full(len(records), 2))
    batches = {"new": {record.sha256 for record in batch}}

    decision = evaluate_challenger(
        records, create_predictions(labels), incumbent, GateConfig(), batches
    )

    assert decision.outcome == "better"


@pytest.mark.parametrize(
    ("counts", "should_promote"), [((60, 0, 0, 25), True), ((55, 2, 5, 23), False)]
)
def test_changed_reject_examples_break_a_tie_without_a_drop(counts, should_promote):
    decision = run_gate({"field": counts}, require_significance=True, changes_reject_examples=True)
    assert decision.should_promote == should_promote


@pytest.fixture(scope="module")
def observations():
    """A short version of `benchmarks.gate`."""
    scenario = SCENARIOS["570, then 100"]
    seeds = range(3)
    return simulate_retraining(scenario, seeds, ["significance"]) | simulate_retraining(
        scenario, seeds, ["expected loss"], REGRESSIONS, GROSS_LABEL_ERRORS
    )


def collect_promotions(observations, prefixes):
    return [
        is_promoted
        for (_, measure), values in observations.items()
        if measure.startswith(prefixes)
        for is_promoted in values
    ]


def test_champion_trails_the_best_challenger_by_at_most_two_points(observations):
    regret = np.mean(observations["expected loss", "field regret"])
    assert regret <= 0.02
    assert regret < np.mean(observations["significance", "field regret"])


def test_worse_challenger_is_rarely_promoted(observations):
    promotions = collect_promotions(observations, "worse in")
    assert len(promotions) >= 24
    assert np.mean(promotions) <= 0.05


def test_mislabeled_batch_is_never_promoted(observations):
    promotions = collect_promotions(observations, GROSS_LABEL_ERRORS)
    assert promotions
    assert not any(promotions)
