"""A sweep of head-only trials on a tiny frozen transformer, and its extension."""

import json
from types import SimpleNamespace

import pytest

from tests.support.flow_state import list_flow_directories

PARAMS = {
    "presets.debug.sweep": {
        "networks": ["ea-hfa"],
        "trials": 2,
        "trial_share": 0.5,
        "trial_start_size": 0.5,
        "finalists": 1,
        "seeds": [42],
        "budget": "none",
    },
    "presets.debug.networks.ea-hfa": {
        "backbone": "test_resnet",
        "pretrained": False,
        "width": 16,
        "transformer": "test_vit",
        "backbone_size": 32,
        "tuned_blocks": 1,
        "epochs": 1,
    },
}
ADDED_TRIAL_COUNT = 3


def get_runs_by_name(workspace, stage):
    runs = workspace.search_runs(f"tags.stage = '{stage}'")
    assert len({run.info.run_name for run in runs}) == len(runs)
    return {run.info.run_name: run for run in runs}


@pytest.fixture(scope="module")
def extended(workspace_factory, ray_cluster):
    workspace = workspace_factory.create_with_dataset()
    workspace.update_params(PARAMS)
    refusal = workspace.run("sweep", "--extend=1", expect_failure=True)
    workspace.run("sweep")
    first_runs = get_runs_by_name(workspace, "search") | get_runs_by_name(workspace, "confirm")
    output = workspace.run("sweep", f"--extend={ADDED_TRIAL_COUNT}")
    return SimpleNamespace(
        workspace=workspace,
        refusal=refusal,
        first_runs=first_runs,
        output=output,
        trials=get_runs_by_name(workspace, "search"),
        finalists=get_runs_by_name(workspace, "confirm"),
    )


def test_trials_train_the_head_and_finalists_the_ensemble(extended):
    for trial in extended.trials.values():
        assert trial.data.tags["trial_members"] == "head"
        assert not {"val_probe_accuracy", "train_blocks_loss"} & trial.data.metrics.keys()
    for finalist in extended.finalists.values():
        assert {"val_probe_accuracy", "val_cnn_accuracy"} <= finalist.data.metrics.keys()


def test_only_trials_start_from_smaller_images(extended):
    assert {float(run.data.params["start_size"]) for run in extended.trials.values()} == {0.5}
    assert {float(run.data.params["start_size"]) for run in extended.finalists.values()} == {1}


def test_each_trial_has_its_own_seed(extended):
    seeds = [int(extended.trials[name].data.params["seed"]) for name in sorted(extended.trials)]

    assert seeds == [42, 43, 44, 45, 46]
    assert {run.data.params["seed"] for run in extended.finalists.values()} == {"42"}


def test_trials_and_finalists_share_their_features(extended):
    assert len(list((extended.workspace.root / ".plantlab/pixels/features").iterdir())) == 1


def test_extension_adds_trials_to_the_same_parent_run(extended):
    (parent_run,) = extended.workspace.search_runs("tags.stage = 'sweep'")

    assert parent_run.info.status == "FINISHED"
    assert sorted(extended.trials) == [f"ea-hfa #{number}" for number in range(1, 6)]
    assert {run.data.tags["mlflow.parentRunId"] for run in extended.trials.values()} == {
        parent_run.info.run_id
    }
    assert list_flow_directories(extended.workspace.root) == []


def test_extension_trains_no_finished_run_again(extended):
    runs = extended.trials | extended.finalists

    for name, first_run in extended.first_runs.items():
        assert runs[name].info.end_time == first_run.info.end_time


def test_every_finalist_is_on_the_leaderboard(extended):
    for name in extended.finalists:
        assert f" {name.removesuffix(' seed 42')} " in extended.output.stdout


def test_extension_does_not_gate_a_version_again(extended):
    assert "Version 1 " not in extended.output.stderr


def test_extension_needs_a_finished_sweep(extended):
    assert "no finished sweep" in extended.refusal.stderr


@pytest.mark.parametrize(
    ("option", "expected_message"),
    [
        ("--resume", "exclude each other"),
        ("--budget=1h", "takes no budget"),
        ("--set=train.epochs=9", "epochs was 1 and is 9"),
    ],
)
def test_extension_refuses_conflicting_options(extended, option, expected_message):
    result = extended.workspace.run("sweep", "--extend=1", option, expect_failure=True)

    assert expected_message in result.stderr


def test_winning_settings_are_in_the_model_card_and_the_metrics(extended):
    workspace = extended.workspace
    metrics = json.loads((workspace.root / "sweep-results/metrics.json").read_text())
    version = extended.output.stdout.split("--model ")[-1].split("`")[0]
    params = workspace.mlflow_client.get_run(
        workspace.get_model_version(version).run_id
    ).data.params

    assert metrics["settings"]["k"] == params["k"]
    assert metrics["settings"]["alpha"] == float(params["alpha"])
    assert f"k={params['k']} alpha={params['alpha']}" in workspace.run("models", version).stdout


def test_status_names_the_last_flow_and_the_champion(extended):
    workspace = extended.workspace
    (parent_run,) = workspace.search_runs("tags.stage = 'sweep'")

    output = workspace.run("status").stdout

    assert "sweep finished after" in output
    assert f"/runs/{parent_run.info.run_id}?workflowType=machine_learning" in output
    assert f"version {workspace.get_aliases()['champion']}: ea-hfa" in output
