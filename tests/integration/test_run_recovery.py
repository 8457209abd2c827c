"""How a flow's stored state and its MLflow runs are reconciled after an interruption."""

from contextlib import closing
from dataclasses import replace

import pytest

from plantmodels.common.errors import PlantlabError
from plantmodels.config import RunConfig, TrainingConfig
from plantmodels.data.manifest import ImageRecord, Manifest
from plantmodels.networks.registry import get_config_class
from tasks.common.workspace import Workspace
from tasks.pipeline.parent_run import (
    MAX_INTERRUPTED_SWEEPS,
    clean_up_abandoned_flows,
    open_parent_run,
)
from tasks.runs.result import SELECTION_METRIC, RunResult
from tasks.runs.spec import RunSpec
from tasks.runs.state_store import FlowStateStore
from tasks.storage.artifact_store import LocalArtifactStore
from tasks.storage.store_selection import open_pixel_cache
from tasks.tracking.run_logger import RunLogger
from tasks.tracking.tracker import ExperimentTracker
from tests.support.flow_state import get_metric_curve

# The first class name has characters that MLflow does not allow in a metric key.
CLASS_NAMES = ("番茄 (a), ../x", "b")
MANIFEST = Manifest([ImageRecord(name, "", "", name, "lab", split="val") for name in CLASS_NAMES])
CONFIG = RunConfig("pltransformer", get_config_class("pltransformer")(), TrainingConfig())
TEMPLATE_SPEC = RunSpec("search", CONFIG, MANIFEST.id)
TRIAL_SPEC = TEMPLATE_SPEC.create_trial(2, {"dilations": (1, 2)})
SWEEP_REQUEST = {"preset": "quick"}


def create_epoch(epoch, score):
    return {"epoch": epoch, SELECTION_METRIC: score, "val_loss": 1 - score, "share_of_plan": 1}


@pytest.fixture
def workspace(tmp_path, workspace_factory):
    workspace = Workspace.create(tmp_path)
    workspace_factory.install_mlflow_schema(workspace.root)
    return workspace


@pytest.fixture
def tracker(workspace):
    return ExperimentTracker(workspace, "test")


@pytest.fixture
def artifact_store(workspace):
    return LocalArtifactStore(open_pixel_cache(workspace), workspace.root / ".plantlab")


@pytest.fixture
def state_store(workspace):
    with FlowStateStore.acquire(workspace) as store:
        yield store


@pytest.fixture
def start_flow(tracker):
    """A function that stores a flow's metadata, creates its parent run, and returns that id."""

    def create_parent_run(state_store, request=None):
        state_store.update_metadata(closed=False, request=request)
        return tracker.create_run("flow", {"journal": state_store.flow_id})

    return create_parent_run


def test_stored_trial_recreates_its_spec(state_store):
    state_store.save_run(RunResult(TRIAL_SPEC))

    (summary,) = state_store.list_runs()

    assert TEMPLATE_SPEC.create_trial(summary.trial_number, summary.hyperparameters) == TRIAL_SPEC


def test_epochs_that_a_killed_flow_had_not_logged_reach_mlflow_once(state_store, tracker):
    parent_run_id = tracker.create_run("sweep", {})
    history = [create_epoch(1, 0.5), create_epoch(2, 0.75)]

    def create_run_logger():
        return closing(RunLogger(tracker, parent_run_id, state_store, [MANIFEST], {}))

    with create_run_logger() as killed_logger:
        run = killed_logger.start_run(TRIAL_SPEC)
        killed_logger.record_epochs(run, history[:1], [[0], [1]])
        killed_logger.flush()
    killed_logger.record_epochs(run, history, [[0], [1]], "pruned")  # reaches only the state store
    assert tracker.list_child_runs(parent_run_id) == {TRIAL_SPEC.name: (run.mlflow_run_id, "")}

    for _ in range(2):
        with create_run_logger() as resumed_logger:
            assert resumed_logger.restore_run(TRIAL_SPEC) == run
            resumed_logger.flush()

    child_runs = tracker.list_child_runs(parent_run_id)
    assert child_runs == {TRIAL_SPEC.name: (run.mlflow_run_id, "pruned")}
    assert get_metric_curve(tracker.client, run.mlflow_run_id) == [(1, 0.5), (2, 0.25)]


def test_keyboard_interrupt_terminates_every_run(state_store, tracker, artifact_store):
    state_store.update_metadata(kind="train")

    with (
        pytest.raises(KeyboardInterrupt),
        open_parent_run(state_store, tracker, artifact_store, [MANIFEST], {}, {}) as run_logger,
    ):
        run_logger.start_run(TRIAL_SPEC)
        raise KeyboardInterrupt

    child_runs = tracker.list_child_runs(run_logger.parent_run_id)
    assert [outcome for _, outcome in child_runs.values()] == ["cancelled"]
    assert tracker.client.get_run(run_logger.parent_run_id).info.status == "KILLED"
    assert not state_store.directory.exists()


@pytest.mark.parametrize(("finalist_status", "is_kept"), [("failed", False), ("completed", True)])
def test_failed_sweep_is_resumable_unless_every_finalist_failed(
    state_store, tracker, artifact_store, finalist_status, is_kept
):
    state_store.update_metadata(kind="sweep", request=SWEEP_REQUEST)
    state_store.save_run(RunResult(TRIAL_SPEC, "completed"))
    state_store.save_run(RunResult(replace(TRIAL_SPEC, stage="confirm"), finalist_status))

    with (
        pytest.raises(PlantlabError, match="injected"),
        open_parent_run(state_store, tracker, artifact_store, [MANIFEST], {}, {}),
    ):
        raise PlantlabError("An injected failure.")

    assert state_store.directory.exists() == is_kept


def test_clean_up_ends_abandoned_runs_and_keeps_the_latest_sweeps(
    workspace, tracker, artifact_store, start_flow
):
    directories = []
    parent_run_ids = []
    for request in [None, *[SWEEP_REQUEST] * (MAX_INTERRUPTED_SWEEPS + 1)]:
        with FlowStateStore.acquire(workspace) as abandoned_store:
            directories.append(abandoned_store.directory)
            parent_run_ids.append(start_flow(abandoned_store, request))

    clean_up_abandoned_flows(workspace, tracker, artifact_store)

    assert [path for path in directories if path.exists()] == directories[-MAX_INTERRUPTED_SWEEPS:]
    outcomes = {tracker.client.get_run(run_id).data.tags["outcome"] for run_id in parent_run_ids}
    assert outcomes == {"interrupted"}


def test_clean_up_ignores_a_running_flow(
    workspace, tracker, artifact_store, state_store, start_flow
):
    parent_run_id = start_flow(state_store)

    clean_up_abandoned_flows(workspace, tracker, artifact_store)

    assert state_store.directory.exists()
    assert tracker.client.get_run(parent_run_id).info.status == "RUNNING"
