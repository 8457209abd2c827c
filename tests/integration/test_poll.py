"""When a poll starts a first sweep, and what it records."""

import pytest

from plantmodels.common.errors import PlantlabError
from tasks.datasets.state_files import LAST_POLL, read_state_file
from tasks.registry.model_registry import CHAMPION, get_verdict_tag, open_registry
from tasks.retraining.poll import finish_poll_if_idle, open_poll
from tasks.retraining.session import RetrainOptions
from tests.support.workspace_driver import WorkspaceDriver, write_images

OPTIONS = RetrainOptions(overrides=["retrain.min_photos=2"])


@pytest.fixture
def driver(tmp_path, monkeypatch, workspace_factory):
    driver = WorkspaceDriver(tmp_path / "workspace", monkeypatch)
    driver.set_data_config("{classes: [rust, healthy]}")
    workspace_factory.install_mlflow_schema(driver.root)
    return driver


def ingest_images(driver, *paths):
    write_images(driver.inbox_directory, *paths)
    driver.poll_inbox()


def get_idle_status(driver):
    """Return the status of a poll that has nothing to do; None if it would train."""
    outcome = finish_poll_if_idle(driver.workspace, OPTIONS)
    return outcome and outcome.status


def register_rejected_model(driver):
    """Store a verdict and no champion, as the gate does when it rejects the first model."""
    registry = open_registry(driver.workspace)
    tags = {
        "dataset_version": driver.get_manifest().id,
        get_verdict_tag(CHAMPION): "at chance level",
    }
    registry.client.create_registered_model(registry.name)
    registry.client.create_model_version(registry.name, "unused", tags=tags)


def test_first_sweep_waits_for_two_classes(driver):
    ingest_images(driver, "rust/1.jpg", "rust/2.jpg", "Nakuru/3.jpg")
    assert get_idle_status(driver) == "too-few"

    ingest_images(driver, "healthy/4.jpg")
    assert get_idle_status(driver) is None


def test_images_from_data_add_start_no_first_sweep(driver):
    driver.add_first_version()
    assert get_idle_status(driver) == "nothing-new"


def test_rejected_first_sweep_is_repeated_only_after_enough_changes(driver):
    ingest_images(driver, "rust/1.jpg", "healthy/2.jpg")
    register_rejected_model(driver)

    ingest_images(driver, "healthy/3.jpg")
    assert get_idle_status(driver) == "too-few"
    assert "at chance level" in read_state_file(driver.workspace, LAST_POLL)["notes"][0]

    ingest_images(driver, "healthy/4.jpg")
    assert get_idle_status(driver) is None


def test_second_poll_is_busy_and_records_nothing(driver):
    with open_poll(driver.workspace, OPTIONS):
        assert get_idle_status(driver) == "busy"
        assert read_state_file(driver.workspace, LAST_POLL)["outcome"] == "running"


def test_failed_poll_records_its_error_notes_and_drift(driver):
    ingest_images(driver, "unlabeled.jpg")

    with pytest.raises(PlantlabError), open_poll(driver.workspace, OPTIONS) as session:
        session.recorder.record_drift("drift message")
        raise PlantlabError("error message")

    state = read_state_file(driver.workspace, LAST_POLL)
    assert state.keys() == {"time", "outcome", "message", "process", "notes", "drift"}
    assert (state["outcome"], state["message"]) == ("failed", "error message")
    assert state["drift"]["message"] == "drift message"
    assert "review-queue.html" in state["notes"][0]
