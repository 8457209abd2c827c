"""Nodes that join the shared Ray cluster during a flow.

The nodes and the placement groups are real. Each test plays the autoscaler, by starting a node.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from unittest.mock import Mock

import pytest
import ray
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from plantmodels.common.errors import OutageTimeoutError, PlantlabError
from plantmodels.config import RunConfig, TrainingConfig
from plantmodels.networks.registry import get_config_class
from tasks.config.schema import SweepConfig
from tasks.config.search_space import Range
from tasks.execution import provisioning, scaler
from tasks.execution.autoscaler import AutoscalerUpdate, find_autoscaler
from tasks.execution.cluster import list_cluster_nodes
from tasks.execution.messages import RunReport
from tasks.execution.peer_gpus import expose_peer_gpus
from tasks.execution.provisioning import provision_first_run
from tasks.execution.ray_executor import RayExecutor
from tasks.execution.scaler import ClusterScaler
from tasks.execution.searcher import NetworkSearcher
from tasks.execution.tune_search import run_tune_search
from tasks.planning.allocation import ResourceAllocation, allocate_resources
from tasks.runs.result import RunResult
from tasks.runs.spec import RunSpec
from tests.support.waiting import wait_until

TIMEOUT_SECONDS = 120
WHOLE_NODE_ALLOCATION = ResourceAllocation(1, 2, 0)


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch, ray_cluster):
    monkeypatch.setattr(provisioning, "POLL_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(scaler, "CHECK_INTERVAL_SECONDS", 0.2)
    monkeypatch.setattr(scaler, "REQUEST_DELAY_SECONDS", 0.5)


@pytest.fixture
def add_requested_node(ray_cluster, fork_variables):
    """A function that starts a node of two cores and GPUs, once a placement group is pending."""
    nodes = []

    def add_node():
        gcs_address = ray.get_runtime_context().gcs_address
        parameters = RayParams(
            gcs_address=gcs_address,
            num_cpus=2,
            num_gpus=2,
            object_store_memory=100 * 2**20,
            include_log_monitor=False,
            node_manager_port=0,
            min_worker_port=0,
            max_worker_port=0,
            dashboard_agent_listen_port=None,
        )
        with pytest.MonkeyPatch.context() as monkeypatch:
            for name, value in (fork_variables | {"CUDA_VISIBLE_DEVICES": "4,6"}).items():
                monkeypatch.setenv(name, value)
            nodes.append(Node(parameters, shutdown_at_exit=False, spawn_reaper=False))

    def add_node_when(is_requested):
        wait_until(is_requested, TIMEOUT_SECONDS)
        add_node()

    # Ray's processes end with the thread that started them, so the pool outlives the node.
    with ThreadPoolExecutor(1) as pool:
        yield partial(pool.submit, add_node_when)
        pool.submit(lambda: None).result()
        for node in nodes:
            node.kill_all_processes(check_alive=False, allow_graceful=True)
    wait_until(lambda: len(list_cluster_nodes()) == 1, TIMEOUT_SECONDS)


def list_placement_groups(state):
    groups = ray.util.placement_group_table().values()
    return [group for group in groups if group["state"] == state]


def create_update_reader(**fields):
    versions = count()
    return lambda *_: AutoscalerUpdate(next(versions), **fields)


def test_static_cluster_has_no_autoscaler():
    assert find_autoscaler() is None


def test_gpus_scale_from_zero_and_ranks_see_each_other(add_requested_node):
    sweep = SweepConfig(gpus_per_trial=2)
    add_requested_node(lambda: list_placement_groups("PENDING"))

    provision_first_run(sweep, create_update_reader(is_refused=False))

    assert list_placement_groups("PENDING") == list_placement_groups("CREATED") == []
    allocation = allocate_resources(list(list_cluster_nodes().values()), sweep, 1, 64)
    group = ray.util.placement_group(allocation.bundles, allocation.placement_strategy)

    @ray.remote(num_cpus=1, num_gpus=1)
    class Rank:
        def get_devices(self):
            with ThreadPoolExecutor(1) as pool:  # a rank trains on a thread
                index = pool.submit(expose_peer_gpus).result()
            return os.environ["CUDA_VISIBLE_DEVICES"], index

    try:
        ranks = [
            Rank.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank)).remote()
            for rank in range(2)
        ]
        devices = ray.get([rank.get_devices.remote() for rank in ranks], timeout=TIMEOUT_SECONDS)
        assert sorted(devices) == [("4,6", 0), ("4,6", 1)]
        assert ray.get(ranks[1].get_devices.remote()) == devices[1]
    finally:
        ray.util.remove_placement_group(group)


def test_request_that_the_autoscaler_refuses_is_rejected():
    sweep = SweepConfig(gpus_per_trial=2)
    strategies = set()
    read_refusal = create_update_reader(is_refused=True)

    def read_update(*arguments):
        strategies.update(group["strategy"] for group in list_placement_groups("PENDING"))
        return read_refusal(*arguments)

    provision_first_run(sweep, read_update)

    assert strategies == {"STRICT_PACK", "PACK"}
    assert list_placement_groups("PENDING") == []
    with pytest.raises(PlantlabError, match="can never give"):
        allocate_resources(list(list_cluster_nodes().values()), sweep, 1, 64)


def test_scale_up_that_never_arrives_times_out_with_its_cause(monkeypatch):
    monkeypatch.setattr(provisioning, "SCALE_UP_TIMEOUT_SECONDS", 0.5)
    read_update = create_update_reader(is_refused=False, launch_error="gpu: quota exceeded")

    with pytest.raises(OutageTimeoutError, match=r"not supplied 1 GPU.*quota exceeded"):
        provision_first_run(SweepConfig(), read_update)

    assert list_placement_groups("PENDING") == []


def test_unresponsive_autoscaler_leaves_the_live_nodes(monkeypatch):
    monkeypatch.setattr(provisioning, "RESPONSE_TIMEOUT_SECONDS", 0.1)

    provision_first_run(SweepConfig(), lambda *_: AutoscalerUpdate(0, is_refused=False))

    assert list_placement_groups("PENDING") == []


def test_search_requests_a_node_and_trains_on_it(add_requested_node, tmp_path):
    prepared_directory = tmp_path / "prepared"
    trial_directory = tmp_path / "trials"
    prepared_directory.mkdir()
    trial_directory.mkdir()

    def prepare_node():
        (prepared_directory / ray.get_runtime_context().get_node_id()).touch()

    def wait_for_other_node(config, **_):
        (trial_directory / ray.get_runtime_context().get_node_id()).touch()
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while len(list(trial_directory.iterdir())) < 2 and time.monotonic() < deadline:
            time.sleep(0.1)
        ray.tune.report(RunReport(progress=1.0).to_tune_result())

    monitor = Mock()
    monitor.start_run.side_effect = partial(RunResult, status="failed")  # it needs no history
    cluster_scaler = ClusterScaler(prepare_node, has_autoscaler=True)
    cluster_scaler.prepare_nodes(WHOLE_NODE_ALLOCATION)
    executor = RayExecutor(WHOLE_NODE_ALLOCATION, None, monitor, scaler=cluster_scaler)
    config = RunConfig("ea-hfa", get_config_class("ea-hfa")(), TrainingConfig())
    searcher = NetworkSearcher(RunSpec("search", config, "v"), {"lr": Range(0.1, 0.9)}, {}, 4)
    add_requested_node(
        lambda: any(trial_directory.iterdir()) and len(list_placement_groups("PENDING")) == 3
    )

    runs = run_tune_search([searcher], executor, tmp_path, wait_for_other_node)

    assert len(runs) == 4
    for directory in (prepared_directory, trial_directory):
        assert {path.name for path in directory.iterdir()} == list_cluster_nodes().keys()
    assert executor.allocation.concurrent_runs == 2
    assert list_placement_groups("PENDING") == []


def test_request_gives_way_to_a_worker():
    cluster_scaler = ClusterScaler(lambda: None, has_autoscaler=True)
    cluster_scaler.prepare_nodes(WHOLE_NODE_ALLOCATION)

    def update_and_list(state):
        cluster_scaler.update_allocation(WHOLE_NODE_ALLOCATION, run_count=3)
        return list_placement_groups(state)

    wait_until(lambda: update_and_list("CREATED"), TIMEOUT_SECONDS, interval_seconds=0.02)
    worker_group = ray.util.placement_group(WHOLE_NODE_ALLOCATION.bundles, name="worker")
    try:
        wait_until(
            lambda: [group["name"] for group in update_and_list("CREATED")] == ["worker"],
            TIMEOUT_SECONDS,
        )
    finally:
        cluster_scaler.release_requests()
        ray.util.remove_placement_group(worker_group)
