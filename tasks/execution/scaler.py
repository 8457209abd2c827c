"""Use the nodes that join an outside cluster during a flow, and request more for queued runs.

A request is a pending placement group. `ray.autoscaler.sdk.request_resources` is not used: it
replaces other jobs' requests, it keeps the nodes up forever if the driver is killed, and version 2
of the autoscaler ignores all of it if any part exceeds the cluster's limits.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import replace

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from plantmodels.common.errors import PlantlabError
from tasks.execution.cluster import list_cluster_nodes
from tasks.planning.allocation import NodeResources, ResourceAllocation

logger = logging.getLogger(__name__)

CHECK_INTERVAL_SECONDS = 2
REQUEST_DELAY_SECONDS = 5  # for new workers to claim the free resources before any request does
MAX_REQUESTED_RUNS = 64  # at a time; more are requested as those are supplied


class ClusterScaler:
    """Raises an allocation's `concurrent_runs` as nodes join and become ready."""

    def __init__(self, prepare_node: Callable[[], object], has_autoscaler: bool) -> None:
        """Create the scaler. `prepare_node` runs once on each node, before the node is counted."""
        # Ray rejects a `partial`.
        self._prepare_node = ray.remote(num_cpus=0)(lambda: prepare_node())
        self._has_autoscaler = has_autoscaler
        self._prepared_node_ids: set[str] = set()
        self._preparations: dict[str, ray.ObjectRef] = {}  # unfinished ones, by node id
        self._requests: list[PlacementGroup] = []
        self._next_check_time = 0.0
        self._next_request_time: float | None = None

    def prepare_nodes(self, allocation: ResourceAllocation) -> None:
        """Prepare each live node that can hold a worker of `allocation`, and wait for all."""
        self._start_preparations(allocation, list_cluster_nodes())
        self._collect_preparations(timeout_seconds=None)

    def update_allocation(
        self, allocation: ResourceAllocation, run_count: int
    ) -> ResourceAllocation:
        """Return `allocation`, with more concurrent runs if nodes have joined. Call this often.

        Args:
            run_count: The runs that are training or queued. Nodes are requested for all of them.
        """
        now = time.monotonic()
        if now < self._next_check_time:
            return allocation
        self._next_check_time = now + CHECK_INTERVAL_SECONDS
        nodes = list_cluster_nodes()
        self._start_preparations(allocation, nodes)
        self._collect_preparations(timeout_seconds=0)
        ready_nodes = [nodes[node_id] for node_id in self._prepared_node_ids & nodes.keys()]
        capacity = allocation.count_runs_within_memory(ready_nodes)
        if capacity > allocation.concurrent_runs:
            self.release_requests()  # some hold the new nodes
            allocation = replace(allocation, concurrent_runs=capacity)
            logger.info("Nodes have joined. Running %s.", allocation)
        elif self._has_autoscaler and not self._preparations:
            # If memory is the limit, a request would only be placed on the idle GPUs or cores.
            is_memory_limited = capacity < allocation.count_runs_on_nodes(ready_nodes)
            queued_count = 0 if is_memory_limited else run_count - allocation.concurrent_runs
            self._update_requests(allocation, max(0, min(queued_count, MAX_REQUESTED_RUNS)))
        return allocation

    def release_requests(self) -> None:
        """Withdraw every request. Ray also does so when the driver exits or is killed."""
        self._next_request_time = None
        while self._requests:
            ray.util.remove_placement_group(self._requests.pop())

    def _update_requests(self, allocation: ResourceAllocation, request_count: int) -> None:
        states = (ray.util.placement_group_table(group)["state"] for group in self._requests)
        if "CREATED" in states:  # it holds resources for which a worker may be waiting
            self.release_requests()
        now = time.monotonic()
        if self._next_request_time is None:
            self._next_request_time = now + REQUEST_DELAY_SECONDS
        if now < self._next_request_time:
            return
        while len(self._requests) > request_count:
            ray.util.remove_placement_group(self._requests.pop())
        while len(self._requests) < request_count:
            self._requests.append(
                ray.util.placement_group(allocation.bundles, allocation.placement_strategy)
            )

    def _start_preparations(
        self, allocation: ResourceAllocation, nodes: dict[str, NodeResources]
    ) -> None:
        for node_id in nodes.keys() - self._prepared_node_ids - self._preparations.keys():
            if allocation.count_workers_on_node(nodes[node_id]):
                strategy = NodeAffinitySchedulingStrategy(node_id, soft=True)  # it may be lost
                call = self._prepare_node.options(scheduling_strategy=strategy).remote()
                self._preparations[node_id] = call

    def _collect_preparations(self, timeout_seconds: float | None) -> None:
        for node_id, call in list(self._preparations.items()):
            if not ray.wait([call], timeout=timeout_seconds)[0]:
                continue
            del self._preparations[node_id]
            try:
                ray.get(call)
            except PlantlabError as error:  # Ray's wrapper has a traceback as its message
                raise getattr(error, "cause", error) from None
            except RayError:
                if timeout_seconds is None:
                    raise
                # A late node does not stop the flow: its first run repeats the preparation.
                logger.debug("Node %s could not be prepared.", node_id, exc_info=True)
            self._prepared_node_ids.add(node_id)
