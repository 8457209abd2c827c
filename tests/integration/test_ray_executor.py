"""The actor pool, on a real Ray cluster. Worker functions are local, so Ray pickles their code."""

import os
import threading
import time
from dataclasses import replace

import psutil
import pytest
import ray
import torch

from plantmodels.common.errors import PlantlabError
from tasks.execution import actor_pool, ray_worker
from tasks.execution.ray_executor import RayExecutor
from tasks.planning.allocation import ResourceAllocation
from tests.support.process_utils import kill_processes, wait_for_exit
from tests.support.waiting import wait_until


@pytest.fixture
def executor(ray_cluster):
    executor = RayExecutor(ResourceAllocation(1, 1, 0), artifact_store=None, monitor=None)
    yield executor
    executor.release_workers()
    wait_until(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"], 30)


def get_worker_pids(executor, call_count):
    return executor._map_calls(lambda device, store: os.getpid(), [()] * call_count)


def start_two_actors(executor, directory):
    """Return the processes of two actors, which have each served a call and are idle."""

    def wait_for_other_actor(device, store):
        (directory / str(os.getpid())).touch()
        while len(list(directory.iterdir())) < 2:
            time.sleep(0.05)
        return os.getpid()

    executor.set_allocation(replace(executor.allocation, concurrent_runs=2))
    return [psutil.Process(pid) for pid in executor._map_calls(wait_for_other_actor, [()] * 2)]


def test_one_actor_serves_consecutive_stages(executor):
    pids = get_worker_pids(executor, 2) + get_worker_pids(executor, 1)

    assert len(set(pids)) == 1
    assert os.getpid() not in pids


@pytest.mark.parametrize(
    ("shares_idle_cores", "fixed_concurrency", "expected_count"),
    [(True, None, 2), (True, 2, 1), (False, None, 1)],
)
def test_last_call_takes_the_idle_cores(
    executor, shares_idle_cores, fixed_concurrency, expected_count
):
    executor.set_allocation(ResourceAllocation(2, 1, 0))
    executor._shares_idle_cores = shares_idle_cores

    thread_counts = executor._map_calls(
        lambda device, store: torch.get_num_threads(), [()], fixed_concurrency
    )

    assert thread_counts == [expected_count]


def test_running_trainer_takes_the_thread_count_of_the_driver(monkeypatch):
    was_requested = threading.Event()

    def report_thread_counts(request, store, allocation, send_report):
        torch.set_num_threads(1)
        send_report(torch.get_num_threads())
        was_requested.wait()
        send_report(torch.get_num_threads())
        thread_count = torch.get_num_threads()
        torch.set_num_threads(1)
        return thread_count

    monkeypatch.setattr(ray_worker, "_train_on_ray", report_thread_counts)
    actor = ray_worker.WorkerActor(artifact_store=None)

    first_count = actor.start_training(None, ResourceAllocation(2, 1, 0))
    threading.Timer(0.1, was_requested.set).start()
    actor.get_next_report(thread_count=2)

    assert (first_count, actor.get_next_report(thread_count=2)) == (1, 2)


def test_call_is_repeated_on_a_new_actor_after_a_crash(executor, tmp_path):
    def crash_once(device, store, marker_path):
        if not marker_path.exists():
            marker_path.write_text(str(os.getpid()))
            os._exit(1)
        return os.getpid()

    (pid,) = executor._map_calls(crash_once, [(tmp_path / "crashed",)])

    assert pid != int((tmp_path / "crashed").read_text())


def test_user_error_in_a_worker_reaches_the_driver_unwrapped(executor):
    def reject_input(device, store):
        raise PlantlabError("batch_size is 1.")

    with pytest.raises(PlantlabError) as error_info:
        executor._map_calls(reject_input, [()])

    assert type(error_info.value) is PlantlabError
    assert str(error_info.value) == "batch_size is 1."


def test_dead_idle_actors_do_not_count_as_failed_starts(executor, tmp_path, monkeypatch):
    monkeypatch.setattr(actor_pool, "MAX_FAILED_STARTS_PER_WORKER", 0)
    dead_actors = start_two_actors(executor, tmp_path)
    kill_processes(dead_actors)

    (pid,) = get_worker_pids(executor, 1)

    assert pid not in [actor.pid for actor in dead_actors]


def test_failed_call_releases_the_actors_of_the_other_calls(executor, tmp_path):
    def fail_or_block(device, store, should_fail):
        if should_fail:
            raise ValueError("The evaluator failed.")
        time.sleep(600)

    actors = start_two_actors(executor, tmp_path)

    with pytest.raises(ValueError, match="The evaluator failed"):
        executor._map_calls(fail_or_block, [(False,), (True,)])

    assert wait_for_exit(actors, timeout_seconds=60) == []
