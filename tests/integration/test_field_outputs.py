"""Several labels, severity and the user's columns, from a sheet to each interface."""

import json

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from plantmodels.data.synthetic import draw_leaf
from tests.support.exports import format_voc
from tests.support.field_sheet import COMBINED_CLASSES, FARMS
from tests.support.training import CLASSES


@pytest.fixture(scope="module")
def workspace(workspace_factory, fork_variables):
    return workspace_factory.create_with_field_champion(fork_variables)


@pytest.fixture(scope="module")
def combined_directory(sample_directory):
    return sample_directory / COMBINED_CLASSES[0]


def test_predict_gives_both_labels_a_grade_and_the_requested_numbers(
    workspace, combined_directory, tmp_path
):
    (tmp_path / "text.jpg").write_text("text")
    options = ("--probabilities", "--embeddings", tmp_path / "out" / "embeddings.npy")

    bad_row, *rows = workspace.read_table(
        "predict", tmp_path / "text.jpg", combined_directory, *options
    )

    table = pd.DataFrame(rows)
    has_both = [{row["label"], row["additional_labels"]} == set(COMBINED_CLASSES) for row in rows]
    assert np.mean(has_both) > 0.8
    assert (table["status"][has_both] != "unsure").mean() > 0.8
    assert table["severity"].mode().tolist() == ["severe"]
    probabilities = table[[f"probability_{name}" for name in CLASSES]].astype(float)
    assert np.allclose(probabilities.sum(axis=1), 1, atol=1e-4)
    assert bad_row["severity"] == bad_row[f"probability_{CLASSES[0]}"] == ""
    is_missing = np.isnan(np.load(options[-1])).all(axis=1)
    assert is_missing.tolist() == [True] + [False] * len(rows)


def test_mlflow_model_adds_columns_on_request(workspace, combined_directory):
    with workspace.activate(MLFLOW_TRACKING_URI=workspace.tracking_uri):
        model = mlflow.pyfunc.load_model(workspace.get_model_version("champion").source)
    images = pd.DataFrame({"image": [min(combined_directory.iterdir()).read_bytes(), b"text"]})

    plain = model.predict(images)
    detailed = model.predict(images, params={"probabilities": True, "embeddings": True})

    assert list(plain)[4:] == ["additional_labels", "severity"]
    assert list(detailed)[4:] == ["additional_labels", "severity", "probabilities", "embedding"]
    assert list(detailed["probabilities"][0]) == CLASSES
    assert detailed["embedding"].isna().tolist() == [False, True]


def test_evaluate_by_column_agrees_with_the_logged_test_scores(workspace, tmp_path):
    json_path = tmp_path / "scores.json"

    result = workspace.run("evaluate", "--by=FARM", "--json", json_path)

    (scores,) = json.loads(json_path.read_text())["models"]
    metrics = workspace.mlflow_client.get_run(workspace.get_model_version(1).run_id).data.metrics
    table = pd.DataFrame(result.parse_csv())
    assert list(scores["by_column"]["farm"]) == list(FARMS)
    for farm, subset in scores["by_column"]["farm"].items():
        assert subset["accuracy"] == pytest.approx(metrics[f"test_accuracy_by/farm/{farm}"])
        assert subset["accuracy"] == table[table["farm"] == farm]["correct"].astype(int).mean()
    severity = scores["overall"]["severity"]
    assert severity["grades"] == ["none", "mild", "moderate", "severe"]
    assert severity["kappa"] == pytest.approx(metrics["test_severity_kappa"])
    assert "By farm" in result.stderr
    assert metrics["val_accuracy/lab"] == metrics["val_accuracy"]  # the driver's and the trainer's


def test_evaluate_takes_columns_from_a_sources_sheet(workspace, sample_directory):
    result = workspace.run("evaluate", sample_directory, "--labels=all.csv", "--by=farm")

    rows = result.parse_csv()
    assert {row["farm"] for row in rows} == set(FARMS)
    assert "; ".join(COMBINED_CLASSES) in {row["true_label"] for row in rows}
    assert "weighted kappa" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["evaluate", "--by=frm"], "did you mean 'farm'?"),
        (["evaluate", "--labels=all.csv"], "give a SOURCE"),
        (["predict", "all.csv", "--embeddings=all.csv"], ".npy"),
        (["study", "leakage", "--by=farm"], "leave-one-out"),
    ],
)
def test_wrong_option_is_explained(workspace, arguments, expected_text):
    assert expected_text in workspace.run(*arguments, expect_failure=True).stderr


def test_model_card_has_the_extra_scores(workspace):
    card = workspace.run("models", "champion").stdout

    assert all(text in card for text in ("Of those with several", "weighted kappa", "| Hill |"))


def test_study_has_a_run_that_leaves_out_each_farm(workspace):
    from tasks.common.workspace import Workspace
    from tasks.config.studies import load_study
    from tasks.pipeline.study import create_study_splits, expand_left_out_values

    study = load_study(workspace.params_path, "leave-one-out", None, ())
    study = expand_left_out_values(Workspace(workspace.root), study, "")
    manifests = create_study_splits.fn(Workspace(workspace.root), study, "")

    left_out_runs, (seen_run,) = study.runs_by_variant.values()
    assert seen_run.overlay == ""
    for farm, run in zip(FARMS, left_out_runs, strict=True):
        for record in manifests[run.overlay].records:
            assert (record.split == "test") == (record.get_column("farm") == farm)


def test_boxes_are_diagnosed_and_scored_like_the_photos_that_they_cut_out(workspace, tmp_path):
    labels = [CLASSES[1], CLASSES[3]]
    leaves = [draw_leaf(label, np.random.default_rng(7)).resize((96, 96)) for label in labels]
    export_directory = tmp_path / "export"
    export_directory.mkdir()
    Image.fromarray(np.hstack(leaves)).save(export_directory / "a.png")
    boxes = [(label, 96 * index, 0, 96 * index + 96, 96) for index, label in enumerate(labels)]
    (export_directory / "a.xml").write_text(format_voc(boxes, size=(192, 96)))
    leaves[1].save(tmp_path / "leaf.png")

    first, second = workspace.read_table("predict", export_directory, "--boxes", export_directory)

    (whole,) = workspace.read_table("predict", tmp_path / "leaf.png")
    assert [first["box_label"], second["box_label"]] == labels
    assert [second[edge] for edge in ("left", "top", "right", "bottom")] == ["96", "0", "192", "96"]
    assert (second["label"], second["confidence"]) == (whole["label"], whole["confidence"])
    scored_rows = workspace.read_table("evaluate", export_directory)
    assert [row["confidence"] for row in scored_rows] == [first["confidence"], whole["confidence"]]
    assert len({row["group"] for row in scored_rows}) == 1


def test_model_that_has_seen_a_newly_held_out_farm_is_no_starting_point(
    workspace_factory, fork_variables
):
    workspace = workspace_factory.create_with_field_champion(fork_variables)

    workspace.run("data", "add", "--hold-out", "farm=hill")

    assert "now held out" in workspace.run("retrain", "--force", expect_failure=True).stderr
    assert "held-out" in workspace.run("distill", expect_failure=True).stderr
    rows = workspace.read_table("evaluate")
    assert {row["farm"] for row in rows if row["left_out"] == "overlap"} == {"Hill"}
