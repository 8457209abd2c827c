"""Explain a wait for Ray resources, which is otherwise silent and has no timeout."""

import logging
import time

from plantmodels.common.errors import OutageTimeoutError
from tasks.common.retry import OUTAGE_TIMEOUT_SECONDS
from tasks.execution.cluster import list_cluster_nodes
from tasks.planning.allocation import ResourceAllocation

logger = logging.getLogger(__name__)

CHECK_INTERVAL_SECONDS = 5
SILENT_WAIT_SECONDS = 60


class ResourceMonitor:
    """Warns when no run can start, and stops the flow if the cluster stays too small for one."""

    def __init__(self, allocation: ResourceAllocation) -> None:
        now = time.monotonic()
        self._allocation = allocation
        self._last_check_time = now
        self._last_active_time = now
        self._last_feasible_time = now
        self._last_warning = ""

    def check_resources(self, is_stalled: bool) -> None:
        """Call this often, with `is_stalled` true while work is queued and none is running."""
        now = time.monotonic()
        if not is_stalled:
            self._last_active_time = self._last_feasible_time = now
            self._last_warning = ""
            return
        if now - self._last_check_time < CHECK_INTERVAL_SECONDS:
            return
        self._last_check_time = now
        resources = self._allocation.format_run_resources()
        if self._allocation.count_runs_on_nodes(list(list_cluster_nodes().values())):
            self._last_feasible_time = now
            if now - self._last_active_time > SILENT_WAIT_SECONDS:
                self._warn_once(
                    f"Waiting for {resources}, which other jobs on the cluster may hold."
                )
            return
        problem = f"The cluster's remaining nodes cannot give a run its {resources}"
        if now - self._last_feasible_time > OUTAGE_TIMEOUT_SECONDS:
            raise OutageTimeoutError(f"{problem}; bring them back, or lower sweep.gpus_per_trial.")
        self._warn_once(f"{problem}; waiting {OUTAGE_TIMEOUT_SECONDS // 60} minutes for another.")

    def _warn_once(self, message: str) -> None:
        if message != self._last_warning:
            logger.warning("%s", message)
        self._last_warning = message
