"""Reading the state that each version of Ray's autoscaler stores."""

from dataclasses import asdict

import pytest
from ray.autoscaler._private.autoscaler import AutoscalerSummary
from ray.autoscaler._private.node_provider_availability_tracker import (
    NodeAvailabilityRecord,
    NodeAvailabilitySummary,
    UnavailableNodeInformation,
)
from ray.autoscaler._private.util import format_readonly_node_type
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply

from tasks.execution import autoscaler

REQUEST_TIME = 1000.5


def set_v1_status(monkeypatch, active_node_type="head", pending_resources=(), failure_time=None):
    records = {}
    if failure_time:
        information = UnavailableNodeInformation("Capacity", "none left")
        records["gpu"] = NodeAvailabilityRecord("gpu", False, failure_time, information)
    summary = AutoscalerSummary(
        {active_node_type: 1},
        None,
        [("i-1", "192.0.2.11", "worker", "waiting-for-ssh")] if pending_resources else [],
        {},
        [],
        NodeAvailabilitySummary(records),
        pending_resources=dict(pending_resources),
    )
    status = {"time": 1, "autoscaler_report": asdict(summary)}
    monkeypatch.setattr(autoscaler, "is_autoscaler_v2", lambda **_: False)
    monkeypatch.setattr(autoscaler, "_load_v1_status", lambda: status)


def set_v2_status(monkeypatch, **fields):
    monkeypatch.setattr(autoscaler, "is_autoscaler_v2", lambda **_: True)
    monkeypatch.setattr(autoscaler, "_load_v2_status", lambda: GetClusterStatusReply(**fields))


@pytest.mark.parametrize(
    ("node_type", "expected"),
    [(format_readonly_node_type("f" * 56), None), ("node_gpu", autoscaler.read_v1_update)],
)
def test_v1_autoscaler_needs_a_managed_node(monkeypatch, node_type, expected):
    set_v1_status(monkeypatch, node_type)

    assert autoscaler.find_autoscaler() is expected


@pytest.mark.parametrize(
    ("instance_id", "expected"), [("", None), ("i-0a1b", autoscaler.read_v2_update)]
)
def test_v2_autoscaler_needs_a_managed_node(monkeypatch, instance_id, expected):
    state = {"node_states": [{"instance_id": instance_id}]}
    set_v2_status(monkeypatch, cluster_resource_state=state)

    assert autoscaler.find_autoscaler() is expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (True, "")),
        ({"pending_resources": {"CPU": 8, "GPU": 1}}, (False, "")),
        ({"pending_resources": {"CPU": 8}}, (True, "")),
        ({"failure_time": REQUEST_TIME + 1}, (False, "gpu: none left")),
        ({"failure_time": REQUEST_TIME - 1}, (True, "")),
    ],
)
def test_v1_refuses_if_it_launches_no_gpu(monkeypatch, options, expected):
    set_v1_status(monkeypatch, **options)

    update = autoscaler.read_v1_update("a1", REQUEST_TIME, needs_gpu=True)

    assert (update.is_refused, update.launch_error) == expected


def test_v2_update_concerns_only_this_request(monkeypatch):
    failure = {"ray_node_type_name": "gpu", "reason": "none left", "failed_ts": 1000}
    state = {
        "infeasible_gang_resource_requests": [{"details": "a1:PACK|PENDING"}],
        "failed_instance_requests": [failure],
    }
    set_v2_status(monkeypatch, autoscaling_state=state)

    earlier = autoscaler.read_v2_update("a1", REQUEST_TIME, needs_gpu=True)
    later = autoscaler.read_v2_update("b2", REQUEST_TIME + 1, needs_gpu=True)

    assert (earlier.is_refused, earlier.launch_error) == (True, "gpu: none left")
    assert (later.is_refused, later.launch_error) == (False, "")
