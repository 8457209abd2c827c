import pytest

from tasks.common.workspace import Workspace
from tasks.pipeline.continuation import inherit_best_hyperparameters
from tasks.runs.state_store import FlowStateStore

BEST = {"ea-hfa": [{"alpha": 0.1}]}
INITIAL = {"ea-hfa": [{"alpha": 0.9}], "pltransformer": [{"lr": 0.004}]}


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


def save_sweep(workspace, finish_time, best_hyperparameters=BEST):
    with FlowStateStore.acquire(workspace) as store:
        store.update_metadata(
            request={"data": None},
            dataset_version="old",
            finish_time=finish_time,
            initial_hyperparameters=INITIAL,
            best_hyperparameters=best_hyperparameters,
        )


def get_inherited_hyperparameters(workspace, dataset_version):
    with FlowStateStore.acquire(workspace) as store:
        store.update_metadata(dataset_version=dataset_version)
        inherit_best_hyperparameters(workspace, store)
        return store.metadata.get("initial_hyperparameters")


def test_new_dataset_version_inherits_from_the_sweep_that_finished_last(workspace):
    save_sweep(workspace, finish_time=2)
    save_sweep(workspace, finish_time=1, best_hyperparameters={"ea-hfa": [{"alpha": 0.5}]})

    assert get_inherited_hyperparameters(workspace, "new") == INITIAL | BEST


def test_same_dataset_version_repeats_the_earlier_start(workspace):
    save_sweep(workspace, finish_time=1)

    assert get_inherited_hyperparameters(workspace, "old") == INITIAL


def test_interrupted_sweep_gives_nothing(workspace):
    save_sweep(workspace, finish_time=None)

    assert get_inherited_hyperparameters(workspace, "new") is None


def test_sweep_under_an_overlay_inherits_nothing(workspace):
    save_sweep(workspace, finish_time=1)

    assert get_inherited_hyperparameters(workspace, "old+random") is None
