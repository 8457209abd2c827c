"""`plantlab retrain` in a workspace that has no champion to warm-start from."""

import shutil

import pytest

from tests.support.flow_state import load_last_poll


@pytest.fixture
def workspace(empty_workspace, workspace_factory):
    workspace_factory.install_mlflow_schema(empty_workspace.root)
    return empty_workspace


def test_new_workspace_has_nothing_new(workspace):
    workspace.run("retrain")

    assert load_last_poll(workspace.root)["outcome"] == "nothing-new"


def test_first_champion_comes_from_a_sweep_of_the_inbox(workspace, sample_directory, ray_cluster):
    shutil.copytree(sample_directory, workspace.root / "inbox/first")
    workspace.update_params(
        {
            "data.classes": sorted(path.name for path in sample_directory.iterdir()),
            "presets.debug.sweep": {
                "networks": ["pltransformer"],
                "trials": 1,
                "trial_share": 0.1,
                "seeds": [42],
                "budget": "none",
            },
        }
    )

    workspace.run("retrain")

    assert load_last_poll(workspace.root)["outcome"] == "promoted"
    assert workspace.get_aliases()["champion"] == 1
    stages = sorted(run.data.tags["stage"] for run in workspace.search_runs())
    assert stages == ["confirm", "search", "sweep"]
