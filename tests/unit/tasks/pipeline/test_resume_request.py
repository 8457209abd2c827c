from dataclasses import replace

import pytest

from plantmodels.common.errors import PlantlabError
from plantmodels.data.store import DatasetStore
from tasks.common.workspace import Workspace
from tasks.pipeline.resume import (
    SweepRequest,
    is_sweep_interrupted,
    resolve_resume_request,
    save_request,
)
from tasks.runs.state_store import FlowStateStore

ORIGINAL_REQUEST = SweepRequest(preset="debug", budget="5m", overrides=("train.epochs=1",))


@pytest.fixture
def workspace(tmp_path):
    return Workspace.create(tmp_path)


def create_interrupted_sweep(workspace, request):
    """Store the state of a sweep that is not running, and return its flow id."""
    with FlowStateStore.acquire(workspace) as state_store:
        save_request(state_store, request, request.load_settings(workspace))
        manifest = DatasetStore(workspace.dataset_directory).load_manifest()
        state_store.update_metadata(dataset_version=manifest.id)
    return state_store.flow_id


def test_resume_inherits_the_original_options(workspace):
    flow_id = create_interrupted_sweep(workspace, ORIGINAL_REQUEST)

    request = resolve_resume_request(workspace, SweepRequest())

    assert request == replace(ORIGINAL_REQUEST, resumed_flow_id=flow_id)


def test_resume_may_override_the_budget(workspace):
    create_interrupted_sweep(workspace, ORIGINAL_REQUEST)

    request = resolve_resume_request(workspace, SweepRequest(overrides=("sweep.budget=2h",)))

    assert request.load_settings(workspace).sweep.budget == "2h"


def test_resume_rejects_another_gate_setting(workspace):
    create_interrupted_sweep(workspace, ORIGINAL_REQUEST)

    with pytest.raises(PlantlabError, match=r"gate\.class_tolerance.*0\.9"):
        resolve_resume_request(workspace, SweepRequest(overrides=("gate.class_tolerance=0.9",)))


def test_options_start_a_new_sweep_if_none_is_interrupted(workspace):
    assert resolve_resume_request(workspace, ORIGINAL_REQUEST) == ORIGINAL_REQUEST


def test_retraining_resumes_only_a_sweep_with_exactly_its_options(workspace):
    create_interrupted_sweep(workspace, replace(ORIGINAL_REQUEST, budget=None))

    assert is_sweep_interrupted(workspace, "debug", ["train.epochs=1"])
    assert not is_sweep_interrupted(workspace, None, ["data.overlay=none"])
