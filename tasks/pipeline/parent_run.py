"""Open and terminate a flow's MLflow parent run, and clean up after flows that were killed."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

from mlflow.entities import Run
from prefect.runtime import flow_run

from plantmodels.common.errors import (
    DISK_FULL_MESSAGE,
    InfrastructureError,
    PlantlabError,
    is_disk_full,
)
from plantmodels.data.manifest import Manifest
from tasks.common.formatting import format_error
from tasks.common.progress import update_progress
from tasks.common.retry_queue import RetryQueue
from tasks.common.workspace import Workspace
from tasks.runs.state_store import FlowStateStore, find_latest_finished_sweep
from tasks.services.prefect_server import mark_flow_run_crashed
from tasks.storage.artifact_store import ArtifactStore
from tasks.tracking.run_logger import RunLogger
from tasks.tracking.tracker import FLOW_ID_TAG, ExperimentTracker

logger = logging.getLogger(__name__)

FLOW_RUN_TAG = "prefect_flow_run"
MAX_INTERRUPTED_SWEEPS = 3  # each may hold gigabytes of checkpoints
SHUTDOWN_TIMEOUT_SECONDS = 4  # Ctrl-C must not wait for an unreachable server


@contextmanager
def open_parent_run(
    state_store: FlowStateStore,
    tracker: ExperimentTracker,
    artifact_store: ArtifactStore,
    manifests: Sequence[Manifest],
    params: dict[str, Any],
    tags: dict[str, str],
    child_tags: dict[str, str] | None = None,
) -> Iterator[RunLogger]:
    """Create or reopen the flow's parent run, and yield the logger of its children.

    On exit the parent and all its children are terminated, and the flow's files are deleted unless
    it can be resumed or extended. `tags` go to every run, and `child_tags` only to the children.
    """
    state_store.update_metadata(closed=False)
    existing_run = tracker.find_parent_run(state_store.flow_id)
    if existing_run:
        parent_run_id = existing_run.info.run_id
        _mark_previous_flow_run_crashed(existing_run)
        tracker.reopen_run(parent_run_id)
        tracker.client.set_tag(parent_run_id, FLOW_RUN_TAG, str(flow_run.id))
    else:
        kind = state_store.metadata["kind"]
        flow_tags = {
            "stage": kind,
            FLOW_ID_TAG: state_store.flow_id,
            FLOW_RUN_TAG: str(flow_run.id),
        }
        parent_run_id = tracker.create_run(f"{kind} {flow_run.name}", tags | flow_tags)

    update_progress(parent_run_id=parent_run_id)
    run_logger = RunLogger(
        tracker, parent_run_id, state_store, manifests, tags | (child_tags or {})
    )
    with closing(run_logger):
        try:
            if not (existing_run and existing_run.data.params):
                tracker.log_batch(parent_run_id, params)
            yield run_logger
            run_logger.flush()
        except BaseException as error:
            is_closed = _terminate_failed_runs(tracker, run_logger, error)
            _save_failed_flow(state_store, artifact_store, error, is_closed)
            if isinstance(error, Exception) and is_disk_full(error):
                raise InfrastructureError(DISK_FULL_MESSAGE) from error
            raise
    tracker.terminate_run_tree(parent_run_id, "completed")
    if state_store.metadata.get("request"):
        _save_finished_sweep(state_store, artifact_store)
    else:
        _delete_flow_files(state_store, artifact_store)


def clean_up_abandoned_flows(
    workspace: Workspace, tracker: ExperimentTracker, artifact_store: ArtifactStore
) -> None:
    """Terminate the runs of flows that were killed, and delete files that nothing can continue."""
    with FlowStateStore.acquire_abandoned(workspace) as state_stores:
        resumable_stores = [store for store in state_stores if store.is_resumable]
        finished_store = find_latest_finished_sweep(state_stores)
        for state_store in state_stores:
            if not state_store.metadata.get("closed"):
                parent_run = tracker.find_parent_run(state_store.flow_id)
                if parent_run and parent_run.info.status == "RUNNING":
                    tracker.terminate_run_tree(parent_run.info.run_id, "interrupted")
                    _mark_previous_flow_run_crashed(parent_run)
            if state_store in (finished_store, *resumable_stores[:MAX_INTERRUPTED_SWEEPS]):
                state_store.update_metadata(closed=True)
            else:
                _delete_flow_files(state_store, artifact_store)


def _mark_previous_flow_run_crashed(parent_run: Run) -> None:
    flow_run_id = parent_run.data.tags.get(FLOW_RUN_TAG)
    if flow_run_id and flow_run_id != str(flow_run.id):  # a retry in Prefect keeps its id
        mark_flow_run_crashed(flow_run_id)


def _terminate_failed_runs(
    tracker: ExperimentTracker, run_logger: RunLogger, error: BaseException
) -> bool:
    """Terminate the flow's MLflow runs. Return False if MLflow did not answer in time."""
    parent_run_id = run_logger.parent_run_id

    def terminate_runs() -> None:
        if isinstance(error, Exception):
            tracker.client.set_tag(parent_run_id, "error", format_error(error))
            tracker.terminate_run_tree(parent_run_id, "failed")
        else:
            tracker.terminate_run_tree(parent_run_id, "cancelled")

    is_flushed = run_logger.queue.wait_until_empty(SHUTDOWN_TIMEOUT_SECONDS)
    run_logger.close()
    with closing(RetryQueue()) as queue:
        queue.put(parent_run_id, terminate_runs)
        return queue.wait_until_empty(SHUTDOWN_TIMEOUT_SECONDS) and is_flushed


def _save_failed_flow(
    state_store: FlowStateStore,
    artifact_store: ArtifactStore,
    error: BaseException,
    is_closed: bool,
) -> None:
    """Keep the flow's files if resuming can succeed, or if its runs remain to be terminated."""
    runs = state_store.list_runs()
    last_stage_runs = [run for run in runs if run.stage == "confirm"] or runs
    # Rejected input, or a stage in which every run failed, would fail the same way again.
    is_permanent = type(error) is PlantlabError and all(
        run.status == "failed" for run in last_stage_runs
    )
    request = None if is_permanent else state_store.metadata.get("request")
    with suppress(OSError):  # the disk may be full
        state_store.update_metadata(closed=is_closed, request=request)
    if state_store.is_resumable:
        logger.info("`plantlab sweep --resume` continues from here.")
    elif is_closed:
        _delete_flow_files(state_store, artifact_store)


def _save_finished_sweep(state_store: FlowStateStore, artifact_store: ArtifactStore) -> None:
    """Keep what `--extend` reuses: the runs' results, and the finalists' models."""
    state_store.update_metadata(finish_time=time.time(), closed=True)
    with suppress(InfrastructureError, OSError):  # leftovers are deleted with the flow's files
        for directory_name in ("checkpoints", "registered"):
            artifact_store.delete(f"{state_store.flow_key}/{directory_name}")


def _delete_flow_files(state_store: FlowStateStore, artifact_store: ArtifactStore) -> None:
    """Delete a flow's state, checkpoints and models. The registry has its own copies."""
    with suppress(InfrastructureError, OSError):  # the next flow tries again
        if state_store.metadata.get("request"):
            state_store.update_metadata(request=None)
        location = state_store.metadata.get("artifact_location", "")
        if location.startswith("s3://") and location != artifact_store.location:
            return  # kept, so that a later flow with that store can delete the objects
        artifact_store.delete(state_store.flow_key)
        state_store.delete()
