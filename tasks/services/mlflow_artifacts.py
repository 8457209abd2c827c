"""Resolve and relocate the artifact root of an MLflow database that is used without a server.

MLflow records each location as an absolute URI, and has no API to change one.
"""

import logging
import os
from pathlib import Path
from urllib.parse import urlsplit

import sqlalchemy
from mlflow import MlflowClient
from mlflow.entities import Experiment
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.utils.file_utils import local_file_uri_to_path

from plantmodels.common.errors import PlantlabError
from tasks.services.mlflow_schema import open_transaction, redact_uri

logger = logging.getLogger(__name__)

ROOT_VARIABLE = "MLFLOW_DEFAULT_ARTIFACT_ROOT"
WORKSPACE_SUFFIX = "/.plantlab/mlflow/artifacts"  # readable only by the workspace's owner
EXPERIMENT_COLUMN = ("experiments", "artifact_location")
RUN_COLUMNS = (
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def follow_workspace_move(database_uri: str, artifacts_directory: Path) -> None:
    """Point a workspace's embedded database at `artifacts_directory`.

    Otherwise a moved workspace would lose its models, and a copy would write into the original.
    """
    new_root = artifacts_directory.as_uri()
    query = sqlalchemy.text("SELECT DISTINCT artifact_location FROM experiments")
    with open_transaction(database_uri) as connection:
        for old_root in connection.scalars(query).all():
            if old_root != new_root and _is_in_workspace(old_root):
                for column in (EXPERIMENT_COLUMN, *RUN_COLUMNS):
                    _replace_prefix(connection, *column, old_root, new_root)


def resolve_shared_root(database_uri: str) -> str:
    """Return an artifact root for all the users of an external database.

    It is `MLFLOW_DEFAULT_ARTIFACT_ROOT`, or else a directory beside an SQLite file.
    """
    root = os.environ.get(ROOT_VARIABLE, "")
    url = sqlalchemy.make_url(database_uri)
    if not root and url.get_backend_name() == "sqlite":
        root = str(Path(url.database or "").resolve().with_name("artifacts"))
    if not root:
        raise PlantlabError(
            f"MLFLOW_TRACKING_URI is the database {redact_uri(database_uri)}, which cannot hold "
            f"models. Set {ROOT_VARIABLE} to an s3:// prefix or a directory that all its users can "
            "reach, or set MLFLOW_TRACKING_URI to an MLflow server."
        )
    if not urlsplit(root).scheme:
        root = Path(root).expanduser().resolve().as_uri()
    _validate_writable(root)
    return root.rstrip("/")


def share_experiment_artifacts(client: MlflowClient, experiment: Experiment) -> None:
    """Ensure that an experiment in an external database keeps no artifacts inside a workspace.

    Artifacts that this machine can read are copied to the shared root, and the originals stay.
    """
    database_uri = client.tracking_uri
    root = experiment.artifact_location
    if _is_in_workspace(root):
        root = resolve_shared_root(database_uri)
        with open_transaction(database_uri) as connection:
            connection.execute(
                sqlalchemy.text(
                    "UPDATE experiments SET artifact_location = :root WHERE experiment_id = :id"
                ),
                {"root": root, "id": int(experiment.experiment_id)},
            )
    _validate_writable(root)
    query = sqlalchemy.text(
        "SELECT run_uuid, artifact_uri FROM runs WHERE experiment_id = :id "
        "AND artifact_uri LIKE :pattern"
    )
    values = {"id": int(experiment.experiment_id), "pattern": f"file://%{WORKSPACE_SUFFIX}/%"}
    with open_transaction(database_uri) as connection:
        runs = connection.execute(query, values).all()
    new_uri_by_old_uri = {
        old_uri: f"{root}/{run_id}/artifacts"
        for run_id, old_uri in runs
        if not old_uri.startswith(f"{root}/") and is_readable_locally(old_uri)
    }
    if new_uri_by_old_uri:
        logger.info(
            "Copying the artifacts of %d runs from a workspace to %s.",
            len(new_uri_by_old_uri),
            root,
        )
    for old_uri, new_uri in new_uri_by_old_uri.items():
        get_artifact_repository(new_uri).log_artifacts(local_file_uri_to_path(old_uri))
        with open_transaction(database_uri) as connection:
            for column in RUN_COLUMNS:
                _replace_prefix(connection, *column, old_uri, new_uri)


def is_readable_locally(file_uri: str) -> bool:
    """Return whether `file_uri` exists on this machine, and this user may read it."""
    return os.access(local_file_uri_to_path(file_uri), os.R_OK)


def _is_in_workspace(root: str | None) -> bool:
    return bool(root and root.startswith("file://") and root.endswith(WORKSPACE_SUFFIX))


def _validate_writable(root: str) -> None:
    """Refuse a directory on a volume that is not mounted, which MLflow would create locally."""
    scheme = urlsplit(root).scheme
    if scheme == "mlflow-artifacts":
        raise PlantlabError(
            f"Artifacts go to {root}, which only an MLflow server resolves; set "
            "MLFLOW_TRACKING_URI to that server's address."
        )
    if scheme in ("", "file"):
        directory = Path(local_file_uri_to_path(root))
        nearest_directory = directory if os.access(directory, os.F_OK) else directory.parent
        if not os.access(nearest_directory, os.W_OK):
            raise PlantlabError(
                f"The artifact directory {directory} is missing or read-only on this machine; "
                "mount or create it, with write access for all the database's users."
            )


def _replace_prefix(
    connection: sqlalchemy.Connection,
    table_name: str,
    column_name: str,
    old_prefix: str,
    new_prefix: str,
) -> None:
    column = sqlalchemy.column(column_name, sqlalchemy.String)
    connection.execute(
        sqlalchemy.update(sqlalchemy.table(table_name, column))
        .where(column.startswith(old_prefix, autoescape=True))
        .values({column: sqlalchemy.func.replace(column, old_prefix, new_prefix)})
    )
