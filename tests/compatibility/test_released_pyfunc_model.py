"""Models that commit 7e87027 and today's code registered load through MLflow in one process."""

import csv
import sys
from pathlib import Path

import mlflow.pyfunc
import pandas as pd
import pytest

import plantmodels
from plantmodels.inference.trained_model import TrainedModel
from tasks.common.workspace import Workspace
from tasks.registry.model_registry import open_registry
from tasks.registry.packaging import register_model
from tasks.tracking.tracker import ExperimentTracker
from tests.support.golden_workspace import GOLDEN_DIRECTORY, extract_golden_workspace

RELEASED_VERSION = "1"


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return Workspace(extract_golden_workspace(tmp_path_factory.mktemp("released")))


@pytest.fixture(scope="module")
def registry(workspace):
    return open_registry(workspace)


@pytest.fixture(scope="module")
def new_version(workspace, registry):
    """The released version's weights, registered again by today's code."""
    model_directory = registry.download_model(RELEASED_VERSION, workspace.root / "download")
    run_id = ExperimentTracker(workspace, registry.name).create_run("new", {})
    return register_model(registry, model_directory, run_id, {})


@pytest.fixture
def load_version(registry, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", registry.client.tracking_uri)
    monkeypatch.setattr(sys, "path", list(sys.path))  # MLflow prepends each model's code
    return lambda version: mlflow.pyfunc.load_model(
        f"models:/{registry.name}/{version}", suppress_warnings=True
    )


def assert_released_predictions(model, workspace):
    with (GOLDEN_DIRECTORY / "predict.csv").open() as file:
        expected_rows = list(csv.DictReader(file))[::10]
    images = [(workspace.root / row["path"]).read_bytes() for row in expected_rows]

    predictions = model.predict(pd.DataFrame({"image": [*images, b"not an image"]}))

    assert list(predictions.columns) == ["label", "confidence", "status", "error"]
    assert list(predictions["label"]) == [*(row["label"] for row in expected_rows), ""]
    assert list(predictions["status"]) == [*(row["status"] for row in expected_rows), "unreadable"]


def test_released_version_loads_after_plantmodels_is_imported(load_version, workspace):
    assert_released_predictions(load_version(RELEASED_VERSION), workspace)


def test_new_version_runs_its_bundled_code_after_a_released_one(
    load_version, new_version, workspace
):
    released_model = load_version(RELEASED_VERSION)
    new_model = load_version(new_version)

    model_class = type(new_model.unwrap_python_model().model)
    assert model_class is not TrainedModel
    assert Path(sys.modules[model_class.__module__].__file__).match(
        "model/code/plantmodels_*/inference/trained_model.py"
    )
    assert_released_predictions(new_model, workspace)
    assert_released_predictions(released_model, workspace)


def test_loaded_versions_do_not_shadow_the_installed_package(load_version, new_version):
    load_version(RELEASED_VERSION)
    load_version(new_version)

    assert sys.modules["plantmodels"] is plantmodels
    # A spawned process searches `sys.path` again.
    packages = {path.resolve() for entry in sys.path for path in Path(entry).glob("plantmodels")}
    assert not any(path.parent.name == "code" for path in packages)
