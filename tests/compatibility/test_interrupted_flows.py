"""Flows that commit 7e87027 left interrupted continue without repeating finished work."""

import re
from types import SimpleNamespace

import pytest

from tests.support.flow_state import (
    get_metric_curve,
    list_flow_directories,
    list_logged_steps,
    load_run_states,
)
from tests.support.golden_workspace import extract_golden_workspace
from tests.support.workspace_harness import WorkspaceHarness


def get_file_stem(run_name):
    return re.sub(r"\W+", "-", run_name)


def parse_trained_epochs(log):
    """Return the epoch numbers that `log` reports, by the stem of each run's state file."""
    epochs = {}
    for run_name, epoch in re.findall(r"^(.+): epoch (\d+)/", log, flags=re.MULTILINE):
        epochs.setdefault(get_file_stem(run_name), []).append(int(epoch))
    return epochs


def parse_ended_runs(log):
    """Return the state file stem of each run whose end `log` reports."""
    run_names = re.findall(r"^([^(:]+?)(?: \(.*\))?: validation macro F1", log, flags=re.MULTILINE)
    return {get_file_stem(run_name) for run_name in run_names}


@pytest.fixture(scope="module", params=["sweep-killed-in-search", "sweep-killed-in-finalists"])
def resumed_sweep(request, tmp_path_factory, prefect_server, ray_cluster):
    root = extract_golden_workspace(tmp_path_factory.mktemp("golden"), request.param)
    workspace = WorkspaceHarness(root, prefect_server)
    original_states = load_run_states(root)
    (flow_directory,) = list_flow_directories(root)

    result = workspace.run("sweep", "--resume")

    (parent_run,) = workspace.search_runs(f"tags.journal = '{flow_directory.name}'")
    return SimpleNamespace(
        workspace=workspace,
        original_states=original_states,
        trained_epochs=parse_trained_epochs(result.stderr),
        ended_runs=parse_ended_runs(result.stderr),
        parent_run=parent_run,
        child_runs=workspace.search_runs(f"tags.mlflow.parentRunId = '{parent_run.info.run_id}'"),
    )


def test_finished_runs_are_not_trained_again(resumed_sweep):
    states = resumed_sweep.original_states
    finished_names = {name for name, state in states.items() if state["outcome"] != "running"}

    assert finished_names
    assert finished_names.isdisjoint(resumed_sweep.ended_runs)
    assert len(finished_names | resumed_sweep.ended_runs) == 5


def test_finalists_continue_after_their_last_stored_epoch(resumed_sweep):
    assert len(resumed_sweep.trained_epochs) == 2  # trials do not log their epochs
    for name, epochs in resumed_sweep.trained_epochs.items():
        original_state = resumed_sweep.original_states.get(name, {"history": []})
        assert epochs[0] == len(original_state["history"]) + 1


def test_each_run_keeps_its_mlflow_run_and_its_metrics(resumed_sweep):
    run_ids = {
        get_file_stem(run.info.run_name): run.info.run_id for run in resumed_sweep.child_runs
    }

    assert len(run_ids) == len(resumed_sweep.child_runs) == 5  # three trials and two seeds
    for name, state in resumed_sweep.original_states.items():
        expected_curve = [(epoch["epoch"], epoch["val_loss"]) for epoch in state["history"]]
        curve = get_metric_curve(resumed_sweep.workspace.mlflow_client, run_ids[name])
        assert curve[: len(expected_curve)] == expected_curve


def test_resumed_sweep_finishes_and_registers_its_winner(resumed_sweep):
    workspace = resumed_sweep.workspace

    assert resumed_sweep.parent_run.info.status == "FINISHED"
    assert workspace.get_model_version(2).tags["verdict_champion_holder"] == "1"
    assert workspace.search_runs("status = 'RUNNING'") == []
    assert list_flow_directories(workspace.root) == []


def test_killed_train_continues_from_its_checkpoint(tmp_path, prefect_server):
    workspace = WorkspaceHarness(extract_golden_workspace(tmp_path, "train-killed"), prefect_server)

    result = workspace.run("train", "--model", "pltransformer", "--set", "train.epochs=12")

    assert parse_trained_epochs(result.stderr)["pltransformer"][0] == 3
    run_id = workspace.get_model_version(2).run_id
    assert list_logged_steps(workspace.mlflow_client, run_id) == list(range(1, 13))
