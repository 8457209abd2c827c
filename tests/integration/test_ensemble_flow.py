"""The default model's path, with a tiny untrained transformer: train, retrain and repeat."""

from types import SimpleNamespace

import pytest

from tests.support.flow_state import get_metric_curve
from tests.support.synthetic_uploads import HEALTHY, upload_images

NEW_IMAGE_COUNT = 6


def list_feature_files(workspace):
    """Return each cached feature file's inode, which changes if it is written again."""
    paths = (workspace.root / ".plantlab/pixels/features").rglob("*.npy")
    return {path.name: path.stat().st_ino for path in paths}


@pytest.fixture(scope="module")
def trained_workspace(workspace_factory):
    workspace = workspace_factory.create_with_dataset()
    settings = ["transformer=test_vit", "backbone=test_resnet", "backbone_size=48", "epochs=2"]
    settings.append("tuned_blocks=1")
    workspace.run("train", *(f"--set=networks.ea-hfa.{setting}" for setting in settings))
    return workspace


def test_run_logs_each_member(trained_workspace):
    run_id = trained_workspace.get_model_version("champion").run_id
    metrics = trained_workspace.mlflow_client.get_run(run_id).data.metrics
    members = ("head", "probe", "cnn", "blocks")
    assert all(metrics[f"val_{member}_weight"] > 0 for member in members)
    assert metrics["test_accuracy"] > 0.5


@pytest.fixture(scope="module")
def retrained(trained_workspace, workspace_factory):
    workspace = workspace_factory.copy_workspace(trained_workspace)
    previous_files = list_feature_files(workspace)
    upload_images(workspace, HEALTHY, HEALTHY, NEW_IMAGE_COUNT)
    workspace.run("retrain", "--force")
    return SimpleNamespace(
        workspace=workspace, previous_files=previous_files, files=list_feature_files(workspace)
    )


def test_retraining_extracts_features_of_new_images_only(retrained):
    assert retrained.workspace.get_model_version("2").tags["warm_from"] == "1"
    assert retrained.previous_files.items() <= retrained.files.items()
    assert len(retrained.files) == len(retrained.previous_files) + NEW_IMAGE_COUNT


@pytest.mark.parametrize(("version", "is_gated"), [("1", False), ("2", True)])
def test_repetition_reproduces_a_version_despite_other_settings(retrained, version, is_gated):
    workspace = retrained.workspace
    workspace.update_params({"presets.debug.train.lr": 0.5, "retrain.keep": 0.9})
    aliases = workspace.get_aliases()

    workspace.run("train", "--from", version)

    client = workspace.mlflow_client
    original = workspace.get_model_version(version)
    (repeated,) = client.search_model_versions(f"tags.repeated_from = '{version}'")
    assert get_metric_curve(client, repeated.run_id) == get_metric_curve(client, original.run_id)
    assert repeated.tags["dataset_version"] == original.tags["dataset_version"]
    assert ("verdict_champion" in repeated.tags) == is_gated
    assert workspace.get_aliases() == aliases


@pytest.mark.parametrize(
    ("option", "expected_message"),
    [("--preset=quick", "leave out --model"), ("--set=networks.ea-hfa.width=8", "must keep")],
)
def test_repetition_refuses_conflicting_options(retrained, option, expected_message):
    result = retrained.workspace.run("train", "--from=2", option, expect_failure=True)

    assert expected_message in result.stderr
