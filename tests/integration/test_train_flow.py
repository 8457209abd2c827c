"""`plantlab train`: registration, the promotion gate, and moving the champion by hand."""

from types import SimpleNamespace

import pytest

from tests.support.workspace_factory import NO_LEARNING_OPTIONS

CHAMPION_ALIASES = {"champion": 1, "best-pltransformer": 1}


def test_first_model_that_has_not_learned_gets_no_alias(workspace_with_rejected_model):
    assert workspace_with_rejected_model.get_model_version(1).tags["network"] == "pltransformer"
    assert workspace_with_rejected_model.get_aliases() == {}


def test_data_option_records_and_pushes_the_dataset(workspace_with_rejected_model):
    root = workspace_with_rejected_model.root

    assert "path: dataset-versions" in (root / "dvc.lock").read_text()
    assert list((root / ".plantlab/remote").rglob("*.dir"))


def test_promote_overrides_the_rejection_of_a_first_model(workspace_with_rejected_model):
    workspace_with_rejected_model.run("promote", 1)

    assert workspace_with_rejected_model.get_aliases() == {"champion": 1}


def test_untrained_model_predicts_without_confidence(
    workspace_with_rejected_model, sample_directory
):
    image_path = min(sample_directory.glob("*/*"))

    (row,) = workspace_with_rejected_model.read_table("predict", image_path, "--model", 1)

    assert row["status"] in ("unsure", "unfamiliar")


def test_first_model_that_has_learned_becomes_the_champion(workspace_with_champion):
    assert workspace_with_champion.get_aliases() == CHAMPION_ALIASES
    assert {run.info.status for run in workspace_with_champion.search_runs()} == {"FINISHED"}


def test_flow_whose_every_run_fails_reports_the_first_cause(workspace_with_dataset):
    result = workspace_with_dataset.run(
        "train", "--model=pltransformer", "--set=train.lr=1e30", expect_failure=True
    )

    (failed_run,) = workspace_with_dataset.search_runs("tags.stage = 'single'")
    cause = failed_run.data.tags["error"].strip().splitlines()[-1].rpartition("Error: ")[2]
    assert "Non-finite loss" in cause
    assert cause in result.stderr.splitlines()[-1]
    assert {run.info.status for run in workspace_with_dataset.search_runs()} == {"FAILED"}


@pytest.fixture(scope="module")
def worse_challenger(workspace_factory):
    """A champion, and an untrained timm baseline as version 2."""
    workspace = workspace_factory.create_with_champion()
    baseline_options = ("--model=resnet10t", "--set=networks.resnet10t.pretrained=false")
    result = workspace.run("train", *baseline_options, *NO_LEARNING_OPTIONS)
    return SimpleNamespace(workspace=workspace, result=result)


def test_gate_rejects_a_worse_challenger(worse_challenger):
    workspace = worse_challenger.workspace

    assert workspace.get_model_version(2).tags["verdict_champion_outcome"] == "worse"
    assert workspace.get_aliases() == CHAMPION_ALIASES


def test_train_prints_the_reason_for_a_rejection(worse_challenger):
    reason = worse_challenger.workspace.get_model_version(2).tags["verdict_champion"]

    assert reason in worse_challenger.result.stdout


def test_models_lists_a_rejected_challenger(worse_challenger):
    rows = worse_challenger.workspace.read_table("models")

    assert [(row["version"], row["network"], row["verdict"]) for row in rows] == [
        ("1", "pltransformer", "first"),
        ("2", "resnet10t", "worse"),
    ]


def test_promote_overrides_the_gate_and_repeats_its_reason(worse_challenger, workspace_factory):
    workspace = workspace_factory.copy_workspace(worse_challenger.workspace)

    result = workspace.run("promote", 2)

    assert workspace.get_aliases() == CHAMPION_ALIASES | {"champion": 2, "previous": 1}
    assert workspace.get_model_version(2).tags["verdict_champion"] in result.stderr


def test_history_lists_each_change_of_the_champion(worse_challenger, workspace_factory):
    workspace = workspace_factory.copy_workspace(worse_challenger.workspace)
    workspace.run("promote", 2, "--reason", "=trial")
    workspace.run("rollback")

    rows = [
        row for row in workspace.read_table("models", "--history") if row["alias"] == "champion"
    ]

    assert [(row["version"], row["replaced"], row["by"]) for row in rows] == [
        ("1", "", "gate"),
        ("2", "1", "promote"),
        ("1", "2", "rollback"),
    ]
    assert rows[1]["reason"] == "'=trial"  # escaped, or a spreadsheet would run it as a formula


@pytest.fixture(scope="module")
def overlay_model(workspace_factory):
    """A champion, and version 2 trained under an overlay after one class moved to a new domain."""
    workspace = workspace_factory.create_with_champion()
    workspace.run("data", "relabel", "--class", "synthetic_healthy", "--domain", "field")
    overrides = ("--set=data.overlay=random-7-1-2", "--set=train.epochs=1")
    result = workspace.run("train", "--model=pltransformer", *overrides)
    return SimpleNamespace(workspace=workspace, result=result)


def test_overlay_model_is_marked_and_gets_no_alias(overlay_model):
    assert overlay_model.workspace.get_model_version(2).tags["split_overlay"] == "random-7-1-2"
    assert "random-7-1-2" in overlay_model.result.stdout
    assert overlay_model.workspace.get_aliases() == CHAMPION_ALIASES


def test_overlay_model_cannot_be_promoted(overlay_model):
    result = overlay_model.workspace.run("promote", 2, expect_failure=True)

    assert "overlay" in result.stderr
    assert overlay_model.workspace.get_aliases() == CHAMPION_ALIASES


def test_model_is_scored_on_each_domain(overlay_model):
    tags = overlay_model.workspace.get_model_version(2).tags
    field_accuracy = float(tags["test_accuracy/field"])
    lab_accuracy = float(tags["test_accuracy/lab"])

    expected_accuracy = 0.25 * field_accuracy + 0.75 * lab_accuracy
    assert float(tags["test_accuracy"]) == pytest.approx(expected_accuracy, abs=1e-3)
    assert f"field: {field_accuracy:.1%}" in overlay_model.result.stdout


def test_model_version_selects_the_splits_that_it_was_trained_with(overlay_model):
    rows = overlay_model.workspace.read_table("data", "list", "--version", "model:2")

    splits = [row["split"] for row in rows]
    assert splits.count("test") == 48
    assert splits.count("gate") == 0


def test_champion_alias_selects_the_dataset_version_that_it_was_trained_on(overlay_model):
    rows = overlay_model.workspace.read_table("data", "list", "--version", "champion")

    assert {row["domain"] for row in rows} == {"lab"}
