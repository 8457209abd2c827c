"""Create, update and query MLflow runs.

Every call names its client and run id, because MLflow's active-run state mixes up concurrent runs.
"""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from sqlalchemy import make_url

from tasks.common.workspace import Workspace
from tasks.services import mlflow_store
from tasks.services.endpoints import format_mlflow_link, get_mlflow_url
from tasks.services.mlflow_artifacts import resolve_shared_root, share_experiment_artifacts
from tasks.services.mlflow_schema import validate_current_schema
from tasks.tracking.params import format_params

FLOW_ID_TAG = "journal"  # on a parent run: the id of its `FlowStateStore`
RUN_NAME_TAG = "job"  # on a child run: its name, which users cannot edit by renaming the run
DATABASE_DIALECTS = ("sqlite", "postgresql", "mysql", "mssql")
STATUS_BY_OUTCOME = {"completed": "FINISHED", "failed": "FAILED"}  # any other outcome is KILLED
# Without this tag, the UI opens on its pages for language models.
EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}


def create_mlflow_client(workspace: Workspace) -> MlflowClient:
    """Return a client for `MLFLOW_TRACKING_URI`, or by default for the workspace's database.

    The workspace's database is created or migrated. An external database is only checked.
    """
    tracking_uri = os.environ.get("MLFLOW_TRACKING_URI")
    if not tracking_uri or _is_workspace_database(workspace, tracking_uri):
        tracking_uri = mlflow_store.prepare_database(workspace)
    registry_uri = os.environ.get("MLFLOW_REGISTRY_URI") or tracking_uri
    with mlflow_store.create_lock(workspace):  # the first client may create a schema
        for uri in {tracking_uri, registry_uri}:
            if _is_external_database(workspace, uri):
                validate_current_schema(uri)
        return MlflowClient(tracking_uri, registry_uri)


class ExperimentTracker:
    """The runs of the MLflow experiment `name`, which is created or restored if necessary."""

    def __init__(self, workspace: Workspace, name: str) -> None:
        self.client = create_mlflow_client(workspace)
        self.is_local = _is_workspace_database(workspace, self.client.tracking_uri)
        self.ui_url = resolve_ui_url(workspace, self.client.tracking_uri)
        with mlflow_store.create_lock(workspace):
            self.experiment_id = self._get_or_create_experiment(workspace, name)

    def create_run(self, name: str, tags: dict[str, str]) -> str:
        """Create a run, and return its id."""
        return self.client.create_run(self.experiment_id, tags=tags, run_name=name).info.run_id

    def log_batch(
        self,
        run_id: str,
        params: dict[str, Any],
        epochs: Sequence[dict[str, float]] = (),
        tags: dict[str, str] | None = None,
    ) -> None:
        """Log parameters, per-epoch metrics and tags in one request.

        An epoch's `time` is the timestamp of its metrics, so a repeated call adds no duplicates.
        """
        metrics = [
            Metric(name, float(value), int(epoch["time"] * 1000), int(epoch["epoch"]))
            for epoch in epochs
            for name, value in epoch.items()
            if name != "time"
        ]
        run_params = [Param(name, value) for name, value in format_params(params).items()]
        run_tags = [RunTag(name, value) for name, value in (tags or {}).items()]
        self.client.log_batch(run_id, metrics, run_params, run_tags)

    def log_metrics(self, run_id: str, metrics: dict[str, float]) -> None:
        """Log metrics that belong to no epoch, at step 0."""
        timestamp = int(time.time() * 1000)
        batch = [Metric(name, float(value), timestamp, 0) for name, value in metrics.items()]
        self.client.log_batch(run_id, batch)

    def terminate_run(self, run_id: str, outcome: str) -> None:
        """End a run, and record `outcome`, which is more specific than MLflow's status."""
        self.client.set_tag(run_id, "outcome", outcome)
        self.client.set_terminated(run_id, STATUS_BY_OUTCOME.get(outcome, "KILLED"))

    def terminate_run_tree(self, parent_run_id: str, outcome: str) -> None:
        """Cancel the children that are still running, then end the parent with `outcome`."""
        # Terminating a run changes the pages of this query, so all of them are read first.
        running_children = list(
            self._search_runs(f"tags.mlflow.parentRunId = '{parent_run_id}' and status = 'RUNNING'")
        )
        for child in running_children:
            self.terminate_run(child.info.run_id, "cancelled")
        self.terminate_run(parent_run_id, outcome)

    @contextmanager
    def open_run(self, name: str, params: dict[str, Any], tags: dict[str, str]) -> Iterator[str]:
        """Yield the id of a new run without children, and terminate it when the block exits."""
        run_id = self.create_run(name, tags)
        outcome = "failed"
        try:
            self.log_batch(run_id, params)
            yield run_id
            outcome = "completed"
        finally:
            self.terminate_run(run_id, outcome)

    def reopen_run(self, run_id: str) -> None:
        """Mark a run as running again, for a resumed flow."""
        self.client.update_run(run_id, "RUNNING")
        self.client.set_tag(run_id, "outcome", "resumed")

    def find_parent_run(self, state_store_id: str) -> Run | None:
        """Return the parent run of the flow whose state store has this id."""
        return next(self._search_runs(f"tags.{FLOW_ID_TAG} = '{state_store_id}'"), None)

    def find_finished_run_id(self, run_key: str) -> str:
        """Return the id of the latest finished run with `run_key`, or "" if there is none."""
        runs = self._search_runs(f"tags.run_key = '{run_key}' and status = 'FINISHED'")
        return next((run.info.run_id for run in runs), "")

    def list_child_runs(self, parent_run_id: str) -> dict[str, tuple[str, str]]:
        """Return each child's `(run_id, outcome)`, with an empty outcome while it is running.

        The keys are the `job` tags, since users can change a run's name in the UI.
        """
        children = {}
        for run in self._search_runs(f"tags.mlflow.parentRunId = '{parent_run_id}'"):
            tags = run.data.tags
            if RUN_NAME_TAG in tags:
                outcome = "" if run.info.status == "RUNNING" else tags.get("outcome", "")
                children[tags[RUN_NAME_TAG]] = (run.info.run_id, outcome)
        return children

    def get_run_url(self, run_id: str = "", **query: str) -> str:
        """Return the URL of a run in MLflow's UI, or of the table of runs if `run_id` is empty."""
        page_path = f"experiments/{self.experiment_id}/runs/{run_id}".rstrip("/")
        return format_mlflow_link(self.ui_url, page_path, **query)

    def _get_or_create_experiment(self, workspace: Workspace, name: str) -> str:
        is_external_database = _is_external_database(workspace, self.client.tracking_uri)
        experiment = self.client.get_experiment_by_name(name)
        if experiment:
            if experiment.lifecycle_stage == "deleted":
                self.client.restore_experiment(experiment.experiment_id)
            if is_external_database:
                share_experiment_artifacts(self.client, experiment)
            return experiment.experiment_id

        artifact_location = None  # a tracking server chooses it
        if self.is_local:
            artifact_location = mlflow_store.get_artifacts_directory(workspace).as_uri()
        elif is_external_database:
            artifact_location = resolve_shared_root(self.client.tracking_uri)
        return self.client.create_experiment(name, artifact_location, EXPERIMENT_TAGS)

    def _search_runs(self, filter_string: str) -> Iterator[Run]:
        page_token = None
        while True:
            page = self.client.search_runs(
                [self.experiment_id], filter_string, page_token=page_token
            )
            yield from page
            page_token = page.token
            if not page_token:
                return


def _is_workspace_database(workspace: Workspace, uri: str) -> bool:
    if not uri.startswith("sqlite:"):
        return False
    database_path = Path(make_url(uri).database or "")
    return database_path.resolve() == mlflow_store.get_database_path(workspace).resolve()


def _is_external_database(workspace: Workspace, uri: str) -> bool:
    dialect = urlsplit(uri).scheme.partition("+")[0]
    return dialect in DATABASE_DIALECTS and not _is_workspace_database(workspace, uri)


def resolve_ui_url(workspace: Workspace, tracking_uri: str) -> str:
    """Return the address at which a browser reaches the MLflow server of `tracking_uri`."""
    configured_url = os.environ.get("PLANTLAB_MLFLOW_URL", "").rstrip("/")
    if configured_url:
        return configured_url
    parts = urlsplit(tracking_uri)
    if parts.scheme not in ("http", "https"):
        return get_mlflow_url(workspace)
    host = parts.netloc.rpartition("@")[2]  # links must not contain the URI's credentials
    return parts._replace(netloc=host).geturl().rstrip("/")
