"""Check the MLflow server or database that a flow would use, without creating or migrating it."""

import os
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from plantmodels.common.errors import PlantlabError
from tasks.common.environment import override_variables
from tasks.common.workspace import Workspace
from tasks.diagnostics.results import NO_WORKSPACE_RESULT, CheckContext, CheckResult, Status
from tasks.services.endpoints import find_running_services
from tasks.services.health import MLFLOW_HEALTH_PATH, is_server_healthy
from tasks.services.mlflow_store import get_database_path

# By default, the client retries an unreachable server for about four minutes.
REQUEST_VARIABLES = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}


def check_mlflow(context: CheckContext) -> Iterator[CheckResult]:
    """Check the tracking store, and the registry if it has another URI."""
    tracking_uri = os.environ.get("MLFLOW_TRACKING_URI")
    registry_uri = os.environ.get("MLFLOW_REGISTRY_URI")
    if tracking_uri:
        yield _check_configured_store("MLFLOW_TRACKING_URI", tracking_uri)
    elif context.workspace:
        yield _check_workspace_store(context.workspace)
    else:
        yield NO_WORKSPACE_RESULT
    if registry_uri and registry_uri != tracking_uri:
        yield _check_configured_store("MLFLOW_REGISTRY_URI", registry_uri)


def _check_workspace_store(workspace: Workspace) -> CheckResult:
    service = find_running_services(workspace).get("mlflow")
    if service and service.port and not is_server_healthy(service.port, MLFLOW_HEALTH_PATH):
        raise PlantlabError(
            f"The server at {service.url} does not respond; see `plantlab logs mlflow`, then run "
            "`plantlab down` and `plantlab up`."
        )
    database_path = get_database_path(workspace)
    writable_path = database_path if database_path.exists() else database_path.parent
    if not os.access(writable_path, os.W_OK):
        raise PlantlabError(f"{writable_path} is not writable; correct its owner or its mode.")

    import mlflow

    from tasks.services.mlflow_schema import list_revisions, read_revision, validate_current_schema

    version = f"MLflow {mlflow.__version__}"
    if not database_path.exists():
        message = f"{version} will create the workspace's database at the first run."
        return CheckResult(Status.PASSED, message)
    uri = f"sqlite:///{database_path}"
    if read_revision(uri) in list_revisions()[1:]:
        message = f"{version} will back up and migrate the workspace's database at the next run."
        return CheckResult(Status.PASSED, message)
    validate_current_schema(uri)
    server = f", and the server at {service.url} responds" if service else ""
    return CheckResult(Status.PASSED, f"{version} reads the workspace's database{server}.")


def _check_configured_store(variable: str, uri: str) -> CheckResult:
    """Check the store at `uri`, which is the value of the environment variable `variable`."""
    from tasks.tracking.tracker import DATABASE_DIALECTS

    if urlsplit(uri).scheme.partition("+")[0] in DATABASE_DIALECTS:
        return _check_database(uri)

    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException

    try:
        with override_variables(REQUEST_VARIABLES):
            client = MlflowClient(uri, uri)
            if variable == "MLFLOW_TRACKING_URI":
                client.search_experiments(max_results=1)
            if uri == (os.environ.get("MLFLOW_REGISTRY_URI") or uri):
                client.search_registered_models(max_results=1)
    except MlflowException as error:
        cause = str(error).strip().partition("\n")[0]
        raise PlantlabError(
            f"{uri} cannot be used ({cause}); check {variable}, that the server runs, and "
            "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN."
        ) from None
    return CheckResult(Status.PASSED, f"{uri} answers queries.")


def _check_database(uri: str) -> CheckResult:
    """Check a database's schema. A client is not opened, since it would create a missing one."""
    from sqlalchemy import make_url

    from tasks.services.mlflow_schema import read_revision, redact_uri, validate_current_schema

    url = make_url(uri)
    is_missing = url.get_backend_name() == "sqlite" and not Path(url.database or "").exists()
    if is_missing or read_revision(uri) is None:
        message = (
            f"{redact_uri(uri)} has no MLflow schema, so the first run will create one; if it "
            "should have runs, correct the URI."
        )
        return CheckResult(Status.WARNING, message)
    validate_current_schema(uri)
    return CheckResult(Status.PASSED, f"{redact_uri(uri)} has the current schema.")
