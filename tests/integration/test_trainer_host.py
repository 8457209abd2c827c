"""Runs that share a process, through real Ray workers, against the same runs alone."""

import os
from unittest.mock import Mock

import psutil
import pytest
import ray

from tasks.common.workspace import Workspace
from tasks.execution import trainer_host
from tasks.execution.local_executor import LocalExecutor
from tasks.execution.messages import TrainingRequest
from tasks.execution.ray_executor import RayExecutor
from tasks.execution.trainer_host import open_host_registry, train_on_host
from tasks.planning.allocation import ResourceAllocation
from tasks.runs.spec import RunSpec
from tasks.storage.store_selection import open_artifact_store, open_pixel_cache
from tests.support.process_utils import wait_for_exit
from tests.support.training import create_run_config
from tests.support.waiting import wait_until

SHARED_ALLOCATION = ResourceAllocation(2, 1, 0, shares_process=True)


@pytest.fixture(scope="module")
def workspace(workspace_factory):
    return Workspace(workspace_factory.create_with_dataset().root)


@pytest.fixture(scope="module")
def artifact_store(workspace, ray_cluster):
    store = open_artifact_store(workspace, "plantlab", False)
    with open_host_registry(store):
        yield store
        host_process = get_host_process()
    assert wait_for_exit([host_process], timeout_seconds=60) == []


def call_host(function):
    node_id = ray.get_runtime_context().get_node_id()
    registry = ray.get_actor(trainer_host.REGISTRY_NAME)
    host = ray.get(registry.get_host.remote(node_id, os.environ.get("CUDA_VISIBLE_DEVICES", "")))
    return ray.get(host.__ray_call__.options(max_task_retries=-1).remote(function), timeout=120)


def get_host_process():
    return psutil.Process(call_host(lambda host: os.getpid()))


def create_spec(workspace, seed):
    version = open_pixel_cache(workspace).store.load_manifest().id
    config = create_run_config(seed=seed, passes=0.1, head_dropout=0.3)
    return RunSpec("search", config, version, trial_number=seed)


def train_and_get_losses(executor, specs, on_report=lambda: None):
    losses = {}

    def record_report(spec, report, **_):
        assert not report.error
        losses[spec.trial_number] = [epoch["val_loss"] for epoch in report.history]
        on_report()

    executor.monitor = Mock(**{"handle_report.side_effect": record_report})
    try:
        executor._run_training_requests(list(map(TrainingRequest, specs)))
    finally:
        executor.release_workers()
    return losses


def test_runs_have_the_results_that_they_have_alone_although_their_host_is_killed(
    workspace, artifact_store
):
    specs = [create_spec(workspace, seed) for seed in (1, 2)]
    local_executor = LocalExecutor(ResourceAllocation(1, 1, 0), artifact_store, None)
    expected = train_and_get_losses(local_executor, specs)
    for spec in specs:
        artifact_store.delete(spec.checkpoint_key)
    live_hosts = [get_host_process()]

    def kill_first_host():
        while live_hosts:
            live_hosts.pop().kill()

    executor = RayExecutor(SHARED_ALLOCATION, artifact_store, None)
    actual = train_and_get_losses(executor, specs, kill_first_host)

    assert executor.monitor.handle_restart.called
    assert actual == expected
    assert [len(losses) for losses in actual.values()] == [3, 3]


def test_pruned_run_stops_in_the_host(workspace, artifact_store):
    spec = create_spec(workspace, 3)

    with pytest.raises(SystemExit):  # as `tune.report` raises
        train_on_host(TrainingRequest(spec), SHARED_ALLOCATION, Mock(side_effect=SystemExit), 0)

    wait_until(lambda: not call_host(lambda host: list(host._channels)), 60)
    assert not artifact_store.exists(spec.checkpoint_key)
