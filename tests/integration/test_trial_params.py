"""The MLflow parameters that the run logger writes for a trial."""

from contextlib import closing, contextmanager

import pytest

from plantmodels.data.manifest import ImageRecord, Manifest
from tasks.config.loader import load_settings
from tasks.runs.result import SELECTION_METRIC, RunResult
from tasks.runs.spec import RunSpec
from tasks.runs.state_store import FlowStateStore
from tasks.tracking.params import ChartAxis
from tasks.tracking.run_logger import RunLogger
from tasks.tracking.tracker import ExperimentTracker
from tests.support.mlflow_workspace import create_mlflow_workspace

NETWORK = "pltransformer"
MANIFEST = Manifest(
    [ImageRecord(label, "", "", label, "lab", group=label, split="val") for label in "ab"]
)


@pytest.fixture
def workspace(workspace_factory, tmp_path):
    return create_mlflow_workspace(workspace_factory, tmp_path)


@pytest.fixture
def tracker(workspace):
    return ExperimentTracker(workspace, "leaves")


@pytest.fixture
def state_store(workspace):
    with FlowStateStore.acquire(workspace) as state_store:
        yield state_store


@pytest.fixture
def spec(workspace):
    config = load_settings(workspace.params_path).run_configs[NETWORK]
    hyperparameters = {"dilations": (1,), "micro_batch": 8}
    return RunSpec("search", config, MANIFEST.id).create_trial(2, hyperparameters)


@contextmanager
def open_run_logger(tracker, parent_run_id, state_store):
    with closing(RunLogger(tracker, parent_run_id, state_store, [MANIFEST], {})) as run_logger:
        yield run_logger
        run_logger.flush()


def complete_trial(run_logger, spec):
    run = run_logger.start_run(spec)
    history = [{"epoch": 1, SELECTION_METRIC: 0.5, "share_of_plan": 1}]
    run_logger.record_epochs(run, history, [[0], [1]], "completed")
    return run


def test_trial_has_the_extra_parameter_of_its_chart_axis(tracker, state_store, spec):
    with open_run_logger(tracker, tracker.create_run("sweep", {}), state_store) as run_logger:
        run_logger.chart_axes[NETWORK] = [ChartAxis("micro_batch", (None, 8), None)]
        run = complete_trial(run_logger, spec)

    params = tracker.client.get_run(run.mlflow_run_id).data.params
    assert params["micro_batch"] == "8"
    assert params["micro_batch_axis"] == "=8"


def test_resumed_trial_keeps_a_parameter_that_an_earlier_release_logged(tracker, state_store, spec):
    parent_run_id = tracker.create_run("sweep", {})
    run_id = tracker.create_run("trial", {"mlflow.parentRunId": parent_run_id, "job": spec.name})
    tracker.client.log_param(run_id, "dilations", "1")  # now formatted as `[1]`
    state_store.save_run(RunResult(spec))

    with open_run_logger(tracker, parent_run_id, state_store) as run_logger:
        complete_trial(run_logger, spec)

    mlflow_run = tracker.client.get_run(run_id)
    assert mlflow_run.info.status == "FINISHED"
    assert mlflow_run.data.params["dilations"] == "1"
    assert mlflow_run.data.metrics[SELECTION_METRIC] == 0.5
