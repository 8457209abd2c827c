"""Registering a model, and verifying in a separate process that it loads."""

import csv
from pathlib import Path

import psutil
import pytest
from mlflow.utils.file_utils import local_file_uri_to_path

from plantmodels.common.errors import PlantlabError
from tasks.common.workspace import Workspace
from tasks.registry import load_check
from tasks.registry.load_check import LoadCheckProcess, verify_model_loading
from tasks.registry.model_registry import open_registry
from tasks.registry.packaging import register_model
from tasks.tracking.tracker import ExperimentTracker
from tests.support.golden_workspace import GOLDEN_DIRECTORY, extract_golden_workspace

# These scripts stand in for the real one, whose imports take seconds.
PRINT_LABELS = "import sys; sys.stdin.read(); print('[[\"rust\"]]')"
RAISE_ERROR = "raise ImportError('no module named timm')"
KILL_PROCESS = "import os; os.kill(os.getpid(), 9)"


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return Workspace(extract_golden_workspace(tmp_path_factory.mktemp("load-check")))


@pytest.fixture(scope="module")
def registry(workspace):
    return open_registry(workspace)


@pytest.fixture
def register_champion_copy(workspace, registry, tmp_path):
    model_directory = registry.download_model("1", tmp_path / "model")
    run_id = ExperimentTracker(workspace, registry.name).create_run("copy", {})
    return lambda: register_model(registry, model_directory, run_id, {})


@pytest.fixture
def replace_script(tmp_path, monkeypatch):
    monkeypatch.setattr(load_check, "SCRIPT_PATH", tmp_path / "script.py")
    return load_check.SCRIPT_PATH.write_text


def test_registration_is_idempotent_by_run(register_champion_copy):
    assert register_champion_copy() == register_champion_copy()


def test_registered_version_has_no_pickle(registry, register_champion_copy):
    source = registry.get_version(register_champion_copy()).source
    paths = Path(local_file_uri_to_path(source)).rglob("*.*")

    assert {path.suffix for path in paths} == {".json", ".py", ".safetensors", ".txt", ".yaml"}


def test_registered_version_loads_without_plantlab(workspace, registry, register_champion_copy):
    with (GOLDEN_DIRECTORY / "predict.csv").open() as file:
        rows = sorted(csv.DictReader(file), key=lambda row: row["confidence"])[-4:]
    samples = [((workspace.root / row["path"]).read_bytes(), row["label"]) for row in rows]
    # The second version's labels are wrong, so the error proves that the first one's matched.
    wrong_samples = [(image, "rust") for image, _ in samples]
    version = register_champion_copy()
    second_version = registry.client.copy_model_version(
        f"models:/{registry.name}/{version}", registry.name
    ).version

    with (
        LoadCheckProcess() as process,
        pytest.raises(PlantlabError, match=f"Version {second_version} of golden predicts.*rust"),
    ):
        verify_model_loading(
            registry, {version: samples, str(second_version): wrong_samples}, process
        )


@pytest.mark.parametrize(
    ("script", "expected_cause"),
    [(RAISE_ERROR, "ImportError: no module named timm"), (KILL_PROCESS, "status -9")],
)
def test_failed_load_reports_its_cause(registry, replace_script, script, expected_cause):
    replace_script(script)

    with pytest.raises(PlantlabError, match=f"Version 1 of golden does not load.*{expected_cause}"):
        verify_model_loading(registry, {"1": [(b"image", "rust")]})


def test_process_is_restarted_for_a_second_request(replace_script):
    replace_script(PRINT_LABELS)

    with LoadCheckProcess() as process:
        assert [process.send_request({}), process.send_request({})] == [[["rust"]]] * 2


def test_unused_process_is_killed_on_exit(replace_script):
    replace_script("import time; time.sleep(600)")
    existing_children = set(psutil.Process().children())

    with LoadCheckProcess():
        (child,) = set(psutil.Process().children()) - existing_children

    assert not child.is_running()
