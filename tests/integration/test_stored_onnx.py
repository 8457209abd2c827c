"""The ONNX file that a flow stores with its winner, and `predict`'s choice between it and torch."""

import numpy as np
import pytest

from plantlab.cli import inference
from plantmodels.inference.onnx_predictor import FORMAT_VERSION
from plantmodels.inference.predictions import Predictions
from tasks.common.workspace import Workspace
from tasks.pipeline import onnx_storage
from tasks.registry import loading
from tasks.registry.model_registry import ModelRegistry
from tasks.registry.onnx_export_script import count_mismatches
from tasks.registry.onnx_location import find_embedded_onnx_file
from tests.support.workspace_factory import NO_LEARNING_OPTIONS

ONNX_PARAMS = {"presets.debug.registry.onnx": True}


@pytest.fixture
def workspace(workspace_factory, fork_variables):
    return workspace_factory.create_with_field_champion(fork_variables)


@pytest.fixture
def torch_loads(monkeypatch):
    """A list with an item for each model that `predict` has loaded with torch."""
    loads = []
    load_model = loading.load_registered_model

    def record_load(*arguments):
        loads.append(arguments)
        return load_model(*arguments)

    monkeypatch.setattr(loading, "load_registered_model", record_load)
    monkeypatch.setattr(loading, "has_accelerator", lambda: False)
    return loads


@pytest.fixture(scope="module")
def class_directory(sample_directory):
    return sample_directory / "synthetic_healthy"


def test_predict_imports_neither_torch_nor_mlflow(workspace, class_directory):
    image_path = next(class_directory.iterdir())

    result = workspace.run_subprocess("plantlab", "predict", image_path, PYTHONPROFILEIMPORTTIME=1)

    module_names = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "onnxruntime" in module_names
    assert not {"torch", "mlflow"} & module_names


def test_onnx_and_torch_print_the_same_rows(workspace, class_directory, torch_loads):
    onnx_rows = workspace.read_table("predict", class_directory)
    assert not torch_loads

    workspace.update_params({"presets.debug.registry.onnx": False})
    torch_rows = workspace.read_table("predict", class_directory)

    assert torch_loads
    for onnx_row, torch_row in zip(onnx_rows, torch_rows, strict=True):
        for column in ("label", "additional_labels", "severity"):
            assert onnx_row[column] == torch_row[column]
        assert float(onnx_row["confidence"]) == pytest.approx(
            float(torch_row["confidence"]), abs=1e-3
        )


def test_accelerator_is_used_for_many_images_only(
    workspace, class_directory, torch_loads, monkeypatch
):
    monkeypatch.setattr(loading, "has_accelerator", lambda: True)
    paths = sorted(class_directory.iterdir())[: inference.MAX_ONNX_FILE_COUNT_WITH_ACCELERATOR + 1]

    workspace.run("predict", *paths[1:])
    assert not torch_loads

    workspace.run("predict", *paths)
    assert torch_loads


def test_lookup_follows_the_alias(workspace):
    def find_file(reference):
        return find_embedded_onnx_file(Workspace(workspace.root), reference, FORMAT_VERSION)

    client = workspace.mlflow_client
    path = find_file("champion")
    assert path.is_relative_to(workspace.root)  # and not to the workspace that it is a copy of

    first = workspace.get_model_version(1)
    client.create_model_version(first.name, first.source, first.run_id)
    client.set_registered_model_alias(first.name, "champion", "2")
    assert [find_file(name) for name in ("1", "champion", "2", "01", "'")] == [path] + [None] * 4

    client.delete_model_version(first.name, "1")
    assert find_file("1") is None


def test_file_is_downloaded_from_a_configured_store(workspace, class_directory, torch_loads):
    assert workspace.read_table(
        "predict", class_directory, MLFLOW_TRACKING_URI=workspace.tracking_uri
    )
    assert not torch_loads


def test_explanations_use_torch(workspace, class_directory, tmp_path):
    image_path = next(class_directory.iterdir())

    (row,) = workspace.read_table("predict", image_path, "--explain", tmp_path)

    assert row["explanation"]


def test_file_of_another_format_is_ignored(workspace, class_directory, torch_loads):
    workspace.mlflow_client.set_model_version_tag("leaves", "1", "onnx_format", "99")

    assert workspace.read_table("predict", class_directory)
    assert torch_loads


def test_failed_export_leaves_a_version_that_predicts(
    workspace_with_dataset, class_directory, torch_loads, monkeypatch
):
    monkeypatch.setattr(onnx_storage, "SCRIPT_MODULE", "absent_module")
    workspace_with_dataset.update_params(ONNX_PARAMS)

    result = workspace_with_dataset.run("train", "--model=pltransformer", *NO_LEARNING_OPTIONS)

    assert "Version 1 has no ONNX file" in result.stderr
    assert workspace_with_dataset.read_table("predict", "--model=1", class_directory)
    assert torch_loads


def test_failed_upload_does_not_fail_the_flow(workspace_with_dataset, monkeypatch):
    def refuse_upload(*_arguments):
        raise PermissionError("denied")

    monkeypatch.setattr(onnx_storage, "SCRIPT_MODULE", "this")  # exits with 0 at once
    monkeypatch.setattr(ModelRegistry, "save_onnx_file", refuse_upload)
    workspace_with_dataset.update_params(ONNX_PARAMS)

    result = workspace_with_dataset.run("train", "--model=pltransformer", *NO_LEARNING_OPTIONS)

    assert "denied" in result.stderr
    assert "test_accuracy" in workspace_with_dataset.get_model_version(1).tags


def test_damaged_file_falls_back_to_torch(workspace, class_directory, torch_loads):
    (path,) = workspace.root.rglob("model.onnx")
    path.write_bytes(path.read_bytes()[:1000])

    assert workspace.read_table("predict", class_directory)
    assert torch_loads


def test_check_counts_each_kind_of_mismatch():
    expected = Predictions(["a", "b"], np.full((4, 2), 0.5), np.ones(4))
    probabilities = np.array([[0.5001, 0.4999], [0.51, 0.49], [0.5, 0.5], [np.nan, np.nan]])
    actual = Predictions(["a", "b"], probabilities, np.array([1.001, 1, 1.1, 1]))

    assert count_mismatches(actual, expected) == 3
