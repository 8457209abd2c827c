"""The order of severity grades, the ordinal output, weighted kappa, and their part in the gate."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import cohen_kappa_score

from plantmodels.common.errors import PlantlabError
from plantmodels.data.manifest import ImageRecord, Manifest
from plantmodels.evaluation.config import GateConfig
from plantmodels.evaluation.gate import evaluate_challenger
from plantmodels.evaluation.results import EvaluationResult
from plantmodels.evaluation.severity import (
    UNGRADED,
    find_grade_indices,
    list_severity_grades,
    select_trainable_grades,
)
from plantmodels.evaluation.severity_fitting import GradedFeatures, fit_severity_head
from plantmodels.inference.predictions import Diagnosis, Predictions
from plantmodels.networks.base import NetworkOutputs

GRADES = ("0", "1", "2", "3")


def create_records(values, split="train"):
    return [
        ImageRecord(
            f"{split}{index}",
            *("", "", "a", "lab"),
            group=str(index),
            split=split,
            columns=(("severity", value),) if value else (),
        )
        for index, value in enumerate(values)
    ]


@pytest.mark.parametrize(
    "grades",
    [
        ["0", "1", "2", "10"],
        ["0.5", "1,5", "12%"],
        ["none", "Mild", "moderate", "SEVERE", "very high"],
        ["healthy", "<5%", "5-10%", "10 to 15 %", "> 15%"],
        ["0", "low", "high"],
        ["1e-05", "0.25", ".5", "1"],
        ["under 10%", "10%", "over 10%", "25", "25+"],
        ["Level-1", "no.2", "level 3"],
        ["grade 1", "grade 2 - spreading", "S3"],
    ],
)
def test_grades_are_ordered_as_people_mean_them(grades):
    values = [*reversed(grades), "", "n/a", "?", "-", "#N/A", "-1"]

    assert list_severity_grades(create_records(values)) == grades


@pytest.mark.parametrize(
    ("values", "expected_text"),
    [(["1", "patchy"], "'patchy'"), (["2", "mild"], "one kind"), (map(str, range(200)), "limit")],
)
def test_values_with_no_evident_order_are_refused(values, expected_text):
    with pytest.raises(PlantlabError, match=expected_text):
        list_severity_grades(create_records(values))


def test_other_spellings_match_a_grade_and_other_scales_do_not():
    assert find_grade_indices(["2.0", "7", "mild", ""], GRADES).tolist() == [2, 3, *[UNGRADED] * 2]
    assert find_grade_indices(["Slight", "3"], ["none", "mild", "severe"]).tolist() == [1, UNGRADED]


def test_few_graded_images_train_no_output():
    records = create_records(["1", "2"] * 10) + create_records(["1", "2", "2", "1", ""], "val")
    graded_record = replace(records[-1], columns=(("severity", "1"),))

    assert select_trainable_grades(Manifest(records)) == []
    assert select_trainable_grades(Manifest([*records, graded_record])) == ["1", "2"]


@given(st.lists(st.tuples(st.sampled_from(GRADES), st.sampled_from(GRADES)), max_size=15))
def test_kappa_matches_scikit_learn(samples):
    true_values, predicted_values = zip(*samples, ("0", "1"), strict=True)
    diagnoses = [Diagnosis(("a",), value) for value in (*predicted_values, "3")]

    result = EvaluationResult(create_records([*true_values, ""]), diagnoses, GRADES)

    expected = cohen_kappa_score(true_values, predicted_values, labels=GRADES, weights="quadratic")
    assert result.metrics["severity_kappa"] == pytest.approx(expected)


def test_head_recovers_grades_from_a_noisy_score():
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(500, 20, generator=generator)
    scores = features[:, :3].sum(dim=1) + 0.2 * torch.randn(500, generator=generator)
    targets = torch.bucketize(scores, torch.tensor([-1.5, 1.0, 2.0]))
    train, val, test = map(GradedFeatures, features.split(200), targets.split(200))

    head = fit_severity_head(list(GRADES), train, val)

    probabilities = head(NetworkOutputs(test.features, test.features))
    assert probabilities.min() >= 0
    assert torch.allclose(probabilities.sum(dim=1), torch.ones(100))
    assert (probabilities.argmax(dim=1) == test.grade_indices).float().mean() > 0.8


@pytest.mark.parametrize(
    ("challenger_kind", "incumbent_kind", "outcome"),
    [
        ("exact", "absent", "better-severity"),
        ("exact", "exact", "tied"),
        ("random", "exact", "worse"),
        ("absent", "exact", "worse"),
    ],
)
def test_gate_weighs_severity_when_labels_are_tied(challenger_kind, incumbent_kind, outcome):
    targets = np.arange(80) % 4
    plain = Predictions(["a", "b"], np.tile([1.0, 0.0], (80, 1)), np.zeros(80))
    indices_by_kind = {"exact": targets, "random": np.random.default_rng(0).permutation(targets)}
    models = {"absent": plain} | {
        kind: replace(plain, severity_grades=GRADES, severity_probabilities=np.eye(4)[indices])
        for kind, indices in indices_by_kind.items()
    }

    decision = evaluate_challenger(
        create_records(map(str, targets)),
        models[challenger_kind],
        models[incumbent_kind],
        GateConfig(),
        {},
    )

    assert decision.outcome == outcome
