"""Today's flows store every key, column and file that those of commit 7e87027 stored."""

import csv
import json
import re
import shutil

import numpy as np
import pytest

from plantmodels.data.synthetic import SYNTHETIC_CLASSES, draw_leaf
from tests.support.golden_workspace import GOLDEN_DIRECTORY, extract_golden_workspace
from tests.support.stored_keys import list_key_paths, read_flow_keys
from tests.support.waiting import wait_until
from tests.support.workspace_harness import WorkspaceHarness

BATCH_ID_PATTERN = re.compile(r"batch [0-9a-f]{12}")
RELEASED_KEYS = json.loads((GOLDEN_DIRECTORY / "stored-keys.json").read_text())
RELEASED_EVENTS = {
    event["event"]: event["payload"]
    for event in json.loads((GOLDEN_DIRECTORY / "events.json").read_text())
}


def find_missing_keys(expected_keys, actual_keys):
    """Return the expected keys that are absent, by location."""
    missing_keys = {
        location: set(keys) - actual_keys.get(location, set())
        for location, keys in expected_keys.items()
    }
    return {location: keys for location, keys in missing_keys.items() if keys}


@pytest.fixture(scope="module")
def retrained_workspace(tmp_path_factory, prefect_server):
    """The released workspace after the commands that produced the golden keys of `retrain`."""
    root = extract_golden_workspace(tmp_path_factory.mktemp("retrained"))
    generator = np.random.default_rng(1)
    for class_name in list(SYNTHETIC_CLASSES)[:3]:
        directory = root / "field" / class_name
        directory.mkdir(parents=True)
        for index in range(20):
            image = draw_leaf(class_name, generator).resize((64, 64))
            image.save(directory / f"field_{index:04}.jpg", quality=70)
    workspace = WorkspaceHarness(root, prefect_server)
    workspace.run("data", "add", "field", "--domain", "field")
    workspace.run("retrain", "--force")
    return workspace


def normalize_batch_ids(keys_by_location):
    return {
        location: {BATCH_ID_PATTERN.sub("batch <id>", key) for key in keys}
        for location, keys in keys_by_location.items()
    }


def test_sweep_stores_the_released_keys(completed_sweep):
    # The released sweep searched PLTransformer's `dilations` and a range of `lr`. The shared one
    # has no `dilations`, and a range of `lr` only for EA-HFA.
    expected_keys = {
        location: {
            key.replace("spaces > pltransformer > lr", "spaces > ea-hfa > lr")
            for key in keys
            if key != "spaces > pltransformer > dilations"
        }
        for location, keys in RELEASED_KEYS["sweep"].items()
    }
    expected_keys["file: sweep-results/report/tables/trials-1.csv"].remove("dilations")

    assert find_missing_keys(expected_keys, read_flow_keys(completed_sweep.root, "sweep")) == {}


def test_ea_hfa_run_stores_the_released_params_and_losses(completed_sweep):
    released_keys = RELEASED_KEYS["train"]
    loss_names = [name for name in released_keys["single run: metrics"] if name.endswith("_loss")]
    expected_keys = {
        "confirm run: params": released_keys["single run: params"],
        "confirm run: metrics": loss_names,
    }

    assert find_missing_keys(expected_keys, read_flow_keys(completed_sweep.root, "sweep")) == {}


def test_train_stores_the_released_keys(workspace_with_champion):
    # The other locations depend on the network and the domains, and `retrain` covers them.
    locations = ("parent run: params", "parent run: tags", "parent run: artifacts")
    expected_keys = {
        location: RELEASED_KEYS["train"][location] for location in (*locations, "single run: tags")
    }
    actual_keys = read_flow_keys(workspace_with_champion.root, "train")

    assert find_missing_keys(expected_keys, actual_keys) == {}


def test_study_stores_the_released_keys(tmp_path, prefect_server, ray_cluster):
    workspace = WorkspaceHarness(extract_golden_workspace(tmp_path), prefect_server)
    shutil.rmtree(workspace.root / "study-results")
    shutil.rmtree(workspace.root / ".plantlab" / "studies")

    workspace.run("study", "tiny")

    assert find_missing_keys(RELEASED_KEYS["study"], read_flow_keys(workspace.root, "study")) == {}


def test_retrain_stores_the_released_keys(retrained_workspace):
    expected_keys = normalize_batch_ids(RELEASED_KEYS["retrain"])
    actual_keys = normalize_batch_ids(read_flow_keys(retrained_workspace.root, "retrain"))

    assert find_missing_keys(expected_keys, actual_keys) == {}


def test_released_images_keep_their_splits_when_images_are_added(retrained_workspace):
    with (GOLDEN_DIRECTORY / "data-list.csv").open() as file:
        expected_splits = {row["sha256"]: row["split"] for row in csv.DictReader(file)}

    rows = retrained_workspace.read_table("data", "list")

    assert expected_splits.items() < {row["sha256"]: row["split"] for row in rows}.items()


@pytest.mark.parametrize("released_event", ["plantlab.gate.tied", "plantlab.retrain.kept"])
def test_event_payload_has_the_released_keys(retrained_workspace, prefect_server, released_event):
    (parent_run,) = retrained_workspace.search_runs("tags.stage = 'retrain'")
    flow_run_id = parent_run.data.tags["prefect_flow_run"]
    prefix = released_event.rpartition(".")[0]  # the outcome may differ

    (event,) = wait_until(lambda: prefect_server.list_events(prefix, flow_run_id), 60)

    assert event["resource"]["prefect.resource.id"] == "plantlab.model.golden"
    assert normalize_batch_ids({"payload": list_key_paths(event["payload"])}) == (
        normalize_batch_ids({"payload": list_key_paths(RELEASED_EVENTS[released_event])})
    )
