"""Where a version's ONNX file is stored, and a lookup that does not import MLflow.

That import takes twice as long as the rest of a `predict` on one image.
"""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

from tasks.common.workspace import Workspace
from tasks.config.loader import load_workspace_name
from tasks.services.mlflow_store import get_artifacts_directory, get_database_path

ONNX_ARTIFACT_PATH = "onnx/model.onnx"  # relative to the run's artifacts
ONNX_FORMAT_TAG = "onnx_format"  # a version tag, which is set once the file is complete

# As in `ModelRegistry.resolve_version`, an alias takes priority over a version number.
RUN_ID_QUERY = """
    SELECT run_id FROM model_versions JOIN model_version_tags USING (name, version)
    WHERE name = :name AND key = :tag AND value = :format AND CAST(version AS TEXT) = COALESCE(
        (SELECT CAST(version AS TEXT) FROM registered_model_aliases
         WHERE name = :name AND alias = :reference),
        :reference
    )
"""


def uses_embedded_registry() -> bool:
    """Return whether no variable points MLflow at another store than the workspace's."""
    return not (os.environ.get("MLFLOW_TRACKING_URI") or os.environ.get("MLFLOW_REGISTRY_URI"))


def find_embedded_onnx_file(
    workspace: Workspace, alias_or_version: str, format_version: int
) -> Path | None:
    """Return the ONNX file of `alias_or_version` in the embedded store, or else None."""
    parameters = {
        "name": load_workspace_name(workspace.params_path),
        "reference": alias_or_version,
        "tag": ONNX_FORMAT_TAG,
        "format": str(format_version),
    }
    database_uri = f"{get_database_path(workspace).as_uri()}?mode=ro"
    try:
        with closing(sqlite3.connect(database_uri, uri=True)) as connection:
            row = connection.execute(RUN_ID_QUERY, parameters).fetchone()
    except sqlite3.Error:  # MLflow creates or migrates the database, or reports the fault
        return None
    if row is None:
        return None
    # The run's own artifact URI is outdated in a workspace that was just moved or copied.
    path = get_artifacts_directory(workspace) / row[0] / "artifacts" / ONNX_ARTIFACT_PATH
    return path if path.is_file() else None
