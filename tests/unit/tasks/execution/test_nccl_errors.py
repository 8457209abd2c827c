"""How an error in a collective reaches the user."""

import traceback
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from ray.exceptions import RayTaskError, WorkerCrashedError

from plantmodels.common.errors import InfrastructureError
from plantmodels.training.distributed import DistributedContext, NcclError, RankLostError
from tasks.execution import distributed
from tasks.execution.monitor import RunMonitor

NCCL_FAILURE = dist.DistBackendError(
    "NCCL error in: NCCLUtils.cpp:94, unhandled system error, NCCL version 2.32.3\n"
    "ncclSystemError: System call (e.g. socket, malloc) or external library call failed.\n"
    "Last error:\nError while creating shared memory segment /dev/shm/nccl-a1b2c3"
)
GLOO_FAILURE = RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer")
SPEC = SimpleNamespace(name="ea-hfa-1")


def create_task_error(cause):
    return RayTaskError("run_rank", "".join(traceback.format_exception(cause)), cause)


def capture_collective_error(monkeypatch, failure):
    monkeypatch.setattr(dist, "all_reduce", Mock(side_effect=failure))
    with pytest.raises(RankLostError) as error_info:
        DistributedContext(1, 2).all_reduce_sum([torch.zeros(1)])
    return str(create_task_error(error_info.value))


def test_repeated_nccl_error_stops_the_flow_with_its_cause(monkeypatch):
    error = capture_collective_error(monkeypatch, NCCL_FAILURE)

    with pytest.raises(InfrastructureError, match=r"rank 1 on .*/dev/shm/nccl-a1b2c3") as info:
        RunMonitor(None, None).handle_restart_limit(SPEC, error, world_size=2)

    assert "out of memory" not in str(info.value)


@pytest.mark.parametrize("world_size", [1, 2])
def test_repeated_loss_of_a_worker_fails_only_the_run(monkeypatch, world_size):
    monitor = RunMonitor(None, None)
    monitor.handle_report = Mock()

    error = capture_collective_error(monkeypatch, GLOO_FAILURE)
    monitor.handle_restart_limit(SPEC, error, world_size)

    _, report = monitor.handle_report.call_args.args
    assert "perhaps out of memory" in report.error
    assert ("NCCL's watchdog" in report.error) == (world_size > 1)


@pytest.mark.parametrize(
    ("causes", "expected_type"),
    [([RankLostError(), NcclError()], NcclError), ([NcclError(), ValueError()], ValueError)],
)
def test_rank_zero_raises_the_root_cause_from_another_rank(monkeypatch, causes, expected_type):
    errors = [WorkerCrashedError(), *map(create_task_error, causes)]
    monkeypatch.setattr(distributed.ray, "wait", Mock(return_value=(errors, [])))
    monkeypatch.setattr(distributed.ray, "get", Mock(side_effect=errors))

    with pytest.raises(expected_type):
        distributed._raise_rank_error(errors)
