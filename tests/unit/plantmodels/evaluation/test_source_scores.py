"""The scores and CSV rows of an evaluated source."""

import json
from itertools import count

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plantmodels.data.manifest import ImageRecord
from plantmodels.evaluation.image_results import (
    ImageResult,
    ModelIdentity,
    Overlap,
    tabulate_source,
)
from plantmodels.evaluation.source_scores import score_source
from plantmodels.inference.streaming import ClassificationResult
from tasks.evaluation.summary import print_summary

MODELS = [ModelIdentity("1", "1", frozenset("ab")), ModelIdentity("2", "2", frozenset("abc"))]
IMAGE_IDS = map(str, count())


def create_result(label, predicted_labels, status="ok", domain="lab", group="", seen_by=()):
    """Return a result for which each model predicts its letter of `predicted_labels`."""
    group = group or next(IMAGE_IDS)
    record = ImageRecord("", "", "", label, domain, group=group, duplicate_cluster_id=group)
    return ImageResult(
        record,
        predictions={
            index: ClassificationResult(predicted_label, 0.9, status)
            for index, predicted_label in enumerate(predicted_labels)
        },
        overlaps=dict.fromkeys(seen_by, Overlap("exact copy", record)),
    )


RESULTS = st.builds(
    create_result,
    label=st.sampled_from(["", *"abcd"]),
    predicted_labels=st.sampled_from(["aa", "ab", "bc"]),
    domain=st.sampled_from(["lab", "field"]),
    seen_by=st.sampled_from([(), (), (0,), (1,)]),
)


@settings(max_examples=12)
@given(st.lists(RESULTS, max_size=12))
def test_scores_account_for_every_row(results):
    scores = score_source(results, MODELS)
    table = tabulate_source(results, MODELS, has_masks=False)
    rows = [dict(zip(table.header, row, strict=True)) for row in table.rows]

    for model, suffix in zip(scores["models"], ("", "_2"), strict=True):
        assert model["scored"] + sum(model["left_out"].values()) == len(rows) == len(results)
        outcomes = [int(row[f"correct{suffix}"]) for row in rows if not row[f"left_out{suffix}"]]
        assert len(outcomes) == model["scored"]
        if outcomes:
            assert model["overall"]["accuracy"] == pytest.approx(np.mean(outcomes))
    json.dumps(scores, allow_nan=False)
    print_summary(scores)


def test_unknown_labels_are_scored_apart():
    results = [create_result("a", "a")] * 4 + [create_result("d", "b", "unfamiliar")] * 3
    [model] = score_source([*results, create_result("d", "a")], MODELS[:1])["models"]

    assert model["overall"]["accuracy"] == 1
    assert model["accuracy_with_unknown_labels"] == 0.5
    assert model["by_unknown_label"]["d"]["unfamiliar"] == 0.75
    assert model["by_unknown_label"]["d"]["predictions"] == {"b": 3, "a": 1}


def test_overlap_with_one_model_is_left_out_for_both():
    scores = score_source([create_result("a", "ba", seen_by=[1]), create_result("a", "aa")], MODELS)
    assert [model["scored"] for model in scores["models"]] == [1, 1]
    assert [model["overlap"]["photos"] for model in scores["models"]] == [0, 1]
    assert scores["comparisons"][0]["overall"]["difference"] == 0


def test_label_of_one_model_is_compared_separately():
    results = [create_result("a", "aa"), create_result("c", "ac"), create_result("d", "aa")]
    [comparison] = score_source(results, MODELS)["comparisons"]
    assert (comparison["overall"]["photos"], comparison["overall"]["difference"]) == (1, 0)
    assert comparison["either_knows"]["difference"] == 0.5


@pytest.mark.parametrize("predicted_labels", ["a" * 20, "aaab" * 5])
def test_copies_do_not_narrow_interval(predicted_labels):
    results = [create_result("a", predicted_label) for predicted_label in predicted_labels]
    [original] = score_source(results, MODELS[:1])["models"]
    [repeated] = score_source(results * 5, MODELS[:1])["models"]
    expected_interval = original["overall"]["accuracy_interval"]
    assert repeated["overall"]["accuracy_interval"] == pytest.approx(expected_interval)


def test_calibration_error_is_confidence_minus_accuracy():
    [model] = score_source([create_result("a", label) for label in "ab"], MODELS[:1])["models"]
    assert model["overall"]["calibration_error"] == pytest.approx(0.4)
    assert model["overall"]["by_status"]["ok"]["accuracy"] == 0.5
