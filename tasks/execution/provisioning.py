"""Get the nodes of a flow's first run from the autoscaler, before the flow is planned."""

import logging
import time
from dataclasses import replace

import ray

from plantmodels.common.errors import OutageTimeoutError
from tasks.common.formatting import format_duration
from tasks.config.schema import SweepConfig
from tasks.execution.autoscaler import UpdateReader
from tasks.execution.cluster import list_cluster_nodes
from tasks.planning.allocation import ResourceAllocation, create_minimum_allocation

logger = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 0.5
RESPONSE_TIMEOUT_SECONDS = 60  # for the autoscaler's first update after a request
SCALE_UP_TIMEOUT_SECONDS = 1200  # a GPU machine boots, and pulls an image of several gigabytes
REMINDER_INTERVAL_SECONDS = 120


def provision_first_run(sweep: SweepConfig, read_update: UpdateReader) -> None:
    """Return once the live nodes can hold one run, or the autoscaler has refused to add any.

    Unless `sweep.gpus_per_trial` is set, a GPU node is preferred to the CPU nodes that are up.

    Raises:
        OutageTimeoutError: The autoscaler accepted the request, but its nodes did not join.
    """
    nodes = list(list_cluster_nodes().values())
    if sweep.gpus_per_trial is not None:
        gpu_counts = [sweep.gpus_per_trial]
    else:
        gpu_counts = [1] if any(node.get("GPU") for node in nodes) else [1, 0]
    for gpu_count in gpu_counts:
        single_node = create_minimum_allocation(gpu_count, sweep.cpus_per_trial)
        multi_node = replace(single_node, spans_nodes=True)
        if multi_node.count_runs_on_nodes(nodes) or _request_nodes(single_node, read_update):
            return
        if multi_node.world_size > 1 and _request_nodes(multi_node, read_update):
            return


def _request_nodes(allocation: ResourceAllocation, read_update: UpdateReader) -> bool:
    """Request one run of `allocation`, and return whether the nodes for it have joined."""
    resources = allocation.format_run_resources()
    if allocation.world_size > 1:
        resources += " on several machines" if allocation.spans_nodes else " on one machine"
    logger.info("Asking the autoscaler for %s.", resources)
    placement_group = ray.util.placement_group(allocation.bundles, allocation.placement_strategy)
    try:
        return _wait_for_nodes(allocation, resources, placement_group.id.hex(), read_update)
    finally:
        ray.util.remove_placement_group(placement_group)


def _wait_for_nodes(
    allocation: ResourceAllocation,
    resources: str,
    placement_group_id: str,
    read_update: UpdateReader,
) -> bool:
    request_time = time.time()
    start_time = last_warning_time = time.monotonic()
    request = (placement_group_id, request_time, allocation.gpus_per_worker > 0)
    initial_version = version = read_update(*request).version
    refusal_count = 0
    launch_error = ""
    while not allocation.count_runs_on_nodes(list(list_cluster_nodes().values())):
        update = read_update(*request)
        if update.version != version:
            version = update.version
            refusal_count = refusal_count + 1 if update.is_refused else 0
        if refusal_count >= update.refusal_update_count:
            logger.info("The autoscaler cannot supply %s.", resources)
            return False
        now = time.monotonic()
        if version == initial_version and now - start_time > RESPONSE_TIMEOUT_SECONDS:
            logger.warning("The autoscaler does not respond; see `ray status`.")
            return False

        is_first_error = bool(update.launch_error) and not launch_error
        launch_error = " ".join(update.launch_error.split()) or launch_error
        problem = (
            f"The autoscaler has not supplied {resources} after {format_duration(now - start_time)}"
            + (f" (it failed to launch node type {launch_error})" if launch_error else "")
        )
        if now - start_time > SCALE_UP_TIMEOUT_SECONDS:
            raise OutageTimeoutError(
                f"{problem}; see `ray status` and the provider's quota, or set "
                "sweep.gpus_per_trial to what the live nodes have."
            )
        if is_first_error or now - last_warning_time > REMINDER_INTERVAL_SECONDS:
            last_warning_time = now
            timeout = format_duration(SCALE_UP_TIMEOUT_SECONDS)
            logger.warning("%s; waiting up to %s in all.", problem, timeout)
        time.sleep(POLL_INTERVAL_SECONDS)
    return True
