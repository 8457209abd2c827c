"""The workspace's embedded MLflow store: a SQLite database and a directory of artifacts."""

from pathlib import Path

from filelock import BaseFileLock, FileLock

from plantmodels.common.files import write_atomically
from tasks.common.workspace import Workspace


def get_artifacts_directory(workspace: Workspace) -> Path:
    """Return the artifact root of the workspace's experiments."""
    return workspace.get_state_directory("mlflow") / "artifacts"


def get_database_path(workspace: Workspace) -> Path:
    """Return the path of the SQLite database, which may not exist yet."""
    return workspace.get_state_directory("mlflow") / "mlflow.db"


def create_lock(workspace: Workspace) -> BaseFileLock:
    """Return the lock that serializes the creation of schemas and experiments, and migrations."""
    return FileLock(workspace.get_state_directory("locks") / "mlflow")


def prepare_database(workspace: Workspace) -> str:
    """Create or migrate the database, and return its URI."""
    from tasks.services.mlflow_artifacts import follow_workspace_move
    from tasks.services.mlflow_schema import create_schema, migrate_database

    path = get_database_path(workspace)
    uri = f"sqlite:///{path}"
    with create_lock(workspace):
        if path.exists():
            migrate_database(path)
            follow_workspace_move(uri, get_artifacts_directory(workspace))
        else:
            # Creation is atomic, since MLflow cannot complete a partly created schema.
            with write_atomically(path) as temporary_path:
                create_schema(temporary_path)
    return uri
