"""A warm-started retraining that adds a class: killed while it trains, then run again."""

from types import SimpleNamespace

import pytest
from PIL import ImageOps

from tests.support.flow_state import count_epochs, load_last_poll
from tests.support.process_utils import find_script_process, list_native_packages, wait_for_exit
from tests.support.synthetic_uploads import HEALTHY, YELLOW_PATCHES, upload_images


def list_dataset_versions(workspace):
    return [row["version"] for row in workspace.read_table("data", "versions")]


def swap_directories(first_directory, second_directory):
    temporary_directory = first_directory.rename(first_directory.with_name("temporary"))
    second_directory.rename(first_directory)
    temporary_directory.rename(second_directory)


@pytest.fixture(scope="module")
def killed(workspace_factory, fork_variables):
    """The inbox has a held batch with its labels corrected, and 60 images of a new class."""
    workspace = workspace_factory.create_with_champion()
    workspace.update_params({"data.classes": ["inverted"], "retrain.share": 0.6})
    upload_images(workspace, f"batch/{HEALTHY}", YELLOW_PATCHES, 30)
    upload_images(workspace, f"batch/{YELLOW_PATCHES}", HEALTHY, 30)
    workspace.run("retrain")
    assert load_last_poll(workspace.root)["outcome"] == "held"
    batch_directory = workspace.root / "inbox/batch"
    swap_directories(batch_directory / HEALTHY, batch_directory / YELLOW_PATCHES)
    upload_images(workspace, "inverted", HEALTHY, 60, ImageOps.invert)

    with workspace.start_process("plantlab", "retrain", **fork_variables) as process:
        process.wait_until(lambda: count_epochs(workspace.root, "pltransformer"))
        driver = find_script_process(process.pid)
        driver.suspend()  # so that it holds its lock until it is killed
        imported_packages = list_native_packages(driver)
        concurrent_result = workspace.run("retrain")
    assert wait_for_exit([driver], timeout_seconds=15) == []
    return SimpleNamespace(
        workspace=workspace,
        imported_packages=imported_packages,
        concurrent_result=concurrent_result,
        status_output=workspace.run("status").stdout,
        dataset_versions=list_dataset_versions(workspace),
        running_runs=workspace.search_runs("status = 'RUNNING'"),
    )


@pytest.fixture(scope="module")
def resumed(killed):
    """The next two polls, in place: in a copy, the inbox's files would count as new."""
    workspace = killed.workspace
    outcomes = []
    for _ in range(2):
        workspace.run("retrain")
        outcomes.append(load_last_poll(workspace.root)["outcome"])
    return SimpleNamespace(workspace=workspace, outcomes=outcomes)


def test_concurrent_poll_does_nothing(killed):
    assert "Another retraining" in killed.concurrent_result.stderr


def test_retrain_does_not_import_ray(killed):
    assert "torch" in killed.imported_packages
    assert "ray" not in killed.imported_packages  # importing any part of it loads its extension


def test_status_reports_the_killed_poll(killed):
    assert "interrupted" in killed.status_output


def test_next_poll_trains_on_the_same_dataset_version(killed, resumed):
    expected_versions = killed.dataset_versions

    assert len(expected_versions) == 2
    assert list_dataset_versions(resumed.workspace) == expected_versions
    assert resumed.workspace.get_model_version(2).tags["dataset_version"] == expected_versions[-1]


def test_next_poll_ends_the_runs_of_the_killed_one(killed, resumed):
    assert killed.running_runs
    assert resumed.workspace.search_runs("status = 'RUNNING'") == []


def test_warm_started_challenger_replaces_the_champion(resumed):
    tags = resumed.workspace.get_model_version(2).tags

    assert resumed.outcomes[0] == "promoted"
    assert resumed.workspace.get_aliases()["champion"] == 2
    assert tags["warm_from"] == "1"
    assert tags["verdict_champion_holder"] == "1"


def test_new_champion_predicts_the_new_class(resumed):
    labels = [row["label"] for row in resumed.workspace.read_table("predict", "inbox/inverted")]

    assert labels.count("inverted") > 50


def test_poll_after_the_promotion_has_nothing_new(resumed):
    assert resumed.outcomes[1] == "nothing-new"


def test_ingested_batch_can_be_removed(resumed, workspace_factory):
    workspace = workspace_factory.copy_workspace(resumed.workspace)
    assert len(workspace.read_table("data", "list")) == 360

    workspace.run("data", "remove", "--batch", list_dataset_versions(workspace)[-1])

    assert len(workspace.read_table("data", "list")) == 240
