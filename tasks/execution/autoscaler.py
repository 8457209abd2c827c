"""Read what Ray's autoscaler does about a pending placement group.

Neither version of the autoscaler publishes its node types or limits, so the only way to learn what
it can supply is to request it. This reads the same state as `ray status`.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.core.generated import autoscaler_pb2
from ray.experimental.internal_kv import internal_kv_get_gcs_client

RPC_TIMEOUT_SECONDS = 30
STATIC_NODE_TYPE_PREFIX = "node_"  # followed by the node's id, if no provider manages it
NODE_ID_LENGTH = 56
# Version 1 reports no refusal, and a node is in none of its lists for an update after its launch.
V1_REFUSAL_UPDATE_COUNT = 3


@dataclass(frozen=True)
class AutoscalerUpdate:
    """The outcome of the autoscaler's latest update, for one placement group."""

    version: float  # changes with each update, by default every 5 seconds
    is_refused: bool  # it launches no node for the group
    launch_error: str = ""  # from the provider, such as a lack of capacity or quota
    refusal_update_count: int = 1  # how many consecutive refusals are conclusive


# Takes the placement group's id, the Unix time of its creation, and whether it needs a GPU.
UpdateReader = Callable[[str, float, bool], AutoscalerUpdate]


def find_autoscaler() -> UpdateReader | None:
    """Return the function that reads this cluster's autoscaler, or None if it has none."""
    if is_autoscaler_v2(fetch_from_server=True):
        nodes = _load_v2_status().cluster_resource_state.node_states
        return read_v2_update if any(node.instance_id for node in nodes) else None
    # A static cluster runs version 1 too, with a read-only provider.
    node_types = _load_v1_status().get("autoscaler_report", {}).get("active_nodes", ())
    return None if all(map(_is_static_node_type, node_types)) else read_v1_update


def read_v2_update(
    placement_group_id: str, request_time: float, needs_gpu: bool
) -> AutoscalerUpdate:
    """Read version 2, which is the default of `ray up` and KubeRay."""
    state = _load_v2_status().autoscaling_state
    errors = [
        # Ray 2.61 leaves `reason` empty.
        f"{failure.ray_node_type_name}: {failure.reason or 'see monitor.log on the head'}"
        for failure in state.failed_instance_requests
        if failure.failed_ts >= int(request_time)
    ]
    return AutoscalerUpdate(
        version=state.last_seen_cluster_resource_state_version,
        is_refused=any(
            placement_group_id in request.details
            for request in state.infeasible_gang_resource_requests
        ),
        launch_error=errors[-1] if errors else "",
    )


def read_v1_update(
    placement_group_id: str, request_time: float, needs_gpu: bool
) -> AutoscalerUpdate:
    """Read version 1, which does not say for which request it launches a node."""
    status = _load_v1_status()
    report = status.get("autoscaler_report", {})
    records = report.get("node_availability_summary", {}).get("node_availabilities", {})
    errors = [
        f"{node_type}: {record['unavailable_node_information']['description']}"
        for node_type, record in records.items()
        if not record["is_available"] and record["last_checked_timestamp"] >= request_time
    ]
    is_launching = report.get("pending_launches") or report.get("pending_nodes")
    if needs_gpu:  # a listed CPU machine that is down stays pending
        is_launching = report.get("pending_resources", {}).get("GPU")
    return AutoscalerUpdate(
        version=status["time"],
        is_refused=not (errors or is_launching),
        launch_error=errors[-1] if errors else "",
        refusal_update_count=V1_REFUSAL_UPDATE_COUNT,
    )


def _is_static_node_type(node_type: str) -> bool:
    return len(node_type.partition(STATIC_NODE_TYPE_PREFIX)[2]) == NODE_ID_LENGTH


def _load_v2_status() -> Any:
    reply = internal_kv_get_gcs_client().get_cluster_status(timeout_s=RPC_TIMEOUT_SECONDS)
    messages: Any = autoscaler_pb2  # protobuf creates its classes at import time
    return messages.GetClusterStatusReply.FromString(reply)


def _load_v1_status() -> dict[str, Any]:
    status = internal_kv_get_gcs_client().internal_kv_get(
        DEBUG_AUTOSCALING_STATUS.encode(), None, timeout=RPC_TIMEOUT_SECONDS
    )
    return json.loads(status or "{}")
