"""The Prefect tasks that version the dataset: their retries, and their calls to DVC."""

import subprocess

import pytest
from prefect import flow

from flows.retrain import retrain
from plantmodels.common.errors import PlantlabError
from tasks.common.workspace import Workspace
from tasks.config.loader import load_settings
from tasks.datasets.ingestion_state import IngestionState
from tasks.pipeline import dataset as dataset_tasks
from tasks.pipeline.decorators import RETRY_DELAYS_SECONDS
from tasks.pipeline.inbox import version_inbox_images
from tasks.storage import dvc
from tasks.storage.dataset_identity import write_dataset_id
from tasks.storage.dataset_sync import DatasetSynchronizer
from tests.support.dataset_harness import DatasetHarness, write_images
from tests.support.in_process_dvc import run_command


class DvcRecorder:
    """Runs the product's DVC commands in-process, and fails the first `failure_count` pushes."""

    def __init__(self):
        self.subcommands = []
        self.failure_count = 0

    def run_command(self, directory, *command):
        subcommand = command[len(dvc.DVC_COMMAND)]
        self.subcommands.append(subcommand)
        if subcommand == "push" and self.subcommands.count("push") <= self.failure_count:
            return subprocess.CompletedProcess(command, 1, "", "ERROR: connection reset")
        return run_command(directory, *command)


@pytest.fixture
def dvc_recorder(empty_workspace, monkeypatch):
    recorder = DvcRecorder()
    monkeypatch.setattr(dvc, "_run_command", recorder.run_command)
    for task in (dataset_tasks.prepare_dataset_version, version_inbox_images):
        monkeypatch.setattr(task, "retry_delay_seconds", 0)
    monkeypatch.setattr(dataset_tasks, "validate_networks", lambda settings: None)  # loads torch
    return recorder


@pytest.fixture
def source(tmp_path):
    """The smallest source that fills every split."""
    return write_images(tmp_path / "images", seed=0, count_per_class=16, classes=("a", "b"))


def prepare_version(workspace, source=None):
    @flow
    def prepare_flow():
        settings = load_settings(workspace.params_path)
        data = str(source) if source else None
        return dataset_tasks.prepare_dataset_version(Workspace(workspace.root), settings, data)

    with workspace.activate(use_prefect=True):
        return prepare_flow()


def test_failed_push_is_retried_without_a_second_version(empty_workspace, dvc_recorder, source):
    dvc_recorder.failure_count = 1

    version = prepare_version(empty_workspace, source)

    assert dvc_recorder.subcommands == ["commit", "push", "push"]
    harness = DatasetHarness(empty_workspace.root)
    assert [commit.version_id for commit in harness.store.read_commits()] == [version]
    assert len(harness.store.load_manifest().records) == 32
    assert harness.is_pushed()


def test_push_that_keeps_failing_fails_the_flow(empty_workspace, dvc_recorder, source):
    dvc_recorder.failure_count = 100

    with pytest.raises(dvc.DatasetPushError, match="connection reset"):
        prepare_version(empty_workspace, source)

    assert dvc_recorder.subcommands.count("push") == 1 + len(RETRY_DELAYS_SECONDS)
    assert not DatasetHarness(empty_workspace.root).is_pushed()


def test_refused_input_is_not_retried(empty_workspace, dvc_recorder, tmp_path, monkeypatch):
    attempts = []
    monkeypatch.setattr(dataset_tasks, "validate_networks", attempts.append)
    source = write_images(tmp_path / "images", seed=0, classes=("rust",))

    with pytest.raises(PlantlabError, match="rust"):
        prepare_version(empty_workspace, source)

    assert len(attempts) == 1


def test_unchanged_dataset_is_reconciled_once_and_starts_no_dvc_process(
    empty_workspace, dvc_recorder, source, monkeypatch
):
    empty_workspace.run("data", "add", source)
    dvc_recorder.subcommands.clear()
    pulls = []
    pull_versions = DatasetSynchronizer.pull_versions
    monkeypatch.setattr(
        DatasetSynchronizer, "pull_versions", lambda self: pulls.append(pull_versions(self))
    )

    prepare_version(empty_workspace)

    assert dvc_recorder.subcommands == []
    assert len(pulls) == 1


@pytest.mark.usefixtures("dvc_recorder")
def test_configured_source_is_added_after_a_switch_to_an_empty_dataset(
    empty_workspace, source, tmp_path
):
    empty_workspace.run("data", "add", write_images(tmp_path / "other", seed=1))
    empty_workspace.update_params({"data.source": str(source)})
    write_dataset_id(Workspace(empty_workspace.root))  # as a branch switch does

    prepare_version(empty_workspace)

    assert DatasetHarness(empty_workspace.root).store.load_manifest().classes == ["a", "b"]


def test_poll_retries_a_failed_push_and_ingests_each_image_once(
    empty_workspace, workspace_factory, dvc_recorder
):
    workspace_factory.install_mlflow_schema(empty_workspace.root)
    write_images(empty_workspace.root / "inbox", seed=0, classes=("rust",))
    with empty_workspace.activate(use_prefect=True):
        retrain()  # queues the images, since their class is not declared
        empty_workspace.update_params({"data.classes": ["rust"]})
        dvc_recorder.failure_count = 1
        status = retrain()

    assert status == "too-few"
    assert dvc_recorder.subcommands == ["commit", "push", "push"]
    harness = DatasetHarness(empty_workspace.root)
    assert [entry["photos"] for entry in harness.store.read_history()] == [2]
    assert len(IngestionState.load(harness.workspace).dataset_hashes) == 2
    assert harness.is_pushed()
