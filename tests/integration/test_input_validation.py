"""Invalid input ends a command with one line on standard error, before anything is stored."""

import shutil

import pytest


@pytest.fixture
def workspace(empty_workspace, sample_directory):
    root = empty_workspace.root
    (root / "empty").mkdir()
    shutil.copytree(sample_directory / "synthetic_healthy", root / "single" / "healthy")
    (root / "sample").symlink_to(sample_directory)
    return empty_workspace


@pytest.mark.parametrize(
    ("command_line", "expected_text"),
    [
        ("sweep", "--data"),
        ("sweep --data empty", "/empty"),
        ("sweep --data nowhere", "/nowhere"),
        ("sweep --data single", "only one class (healthy)"),
        ("sweep --data single/healthy", "have no class"),
        ("sweep --data sample --set train.epoch=3", "did you mean 'epochs'?"),
        ("sweep --data sample --set networks.ea-hfa.k=[9000,1,1,1]", "9000"),
        ("sweep --data sample --budget soon", "'soon'"),
        ("predict sample", "No model is registered"),
    ],
)
def test_invalid_input_is_rejected(workspace, workspace_factory, command_line, expected_text):
    workspace_factory.install_mlflow_schema(workspace.root)
    result = workspace.run(*command_line.split(), expect_failure=True)
    (message,) = result.stderr.splitlines()
    assert expected_text in message
    assert result.stdout == ""
    assert not (workspace.root / "dataset-versions").exists()
