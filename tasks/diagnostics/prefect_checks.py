"""Check the Prefect server that a flow would use, without creating a flow run."""

import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from plantmodels.common.errors import PlantlabError
from tasks.common.environment import override_variables
from tasks.common.workspace import Workspace
from tasks.diagnostics.results import CheckContext, CheckResult, Status
from tasks.services.endpoints import find_running_services, load_service_records
from tasks.services.prefect_credentials import get_prefect_variables
from tasks.services.prefect_settings import ExternalServer, connect_to_server, find_external_server
from tasks.services.temporary_server import TemporaryServer

DATABASE_VARIABLES = (
    "PREFECT_API_DATABASE_CONNECTION_URL",
    "PREFECT_SERVER_DATABASE_CONNECTION_URL",
)


def check_prefect(context: CheckContext) -> Iterator[CheckResult]:
    """Query the external server or the one that `up` started, or else start a temporary one."""
    with tempfile.TemporaryDirectory() as directory:
        temporary_workspace = Workspace(Path(directory))
        workspace = context.workspace or temporary_workspace
        external_server = find_external_server(workspace)
        running_services = find_running_services(workspace)
        if external_server:
            with connect_to_server(external_server):
                message = f"{external_server.api_url} answers queries."
        elif "prefect" in running_services:
            _query_workspace_server(workspace)
            message = f"{running_services['prefect'].url} answers queries."
        else:
            _validate_database(workspace.get_state_directory("prefect") / "prefect.db")
            _start_temporary_server(temporary_workspace)
            message = "A temporary server starts."
        exited_names = sorted(load_service_records(workspace).keys() - running_services.keys())
    if exited_names:
        message += (
            f" Of the services that `plantlab up` started, these have exited: "
            f"{', '.join(exited_names)}; see `plantlab logs`, then run `plantlab up`."
        )
    yield CheckResult(Status.WARNING if exited_names else Status.PASSED, message)


def _query_workspace_server(workspace: Workspace) -> None:
    server = ExternalServer(get_prefect_variables(workspace))
    try:
        with connect_to_server(server):
            pass
    except PlantlabError:
        raise PlantlabError(
            f"The server at {server.api_url} does not answer queries; see `plantlab logs prefect`, "
            "then run `plantlab down` and `plantlab up`."
        ) from None


def _validate_database(path: Path) -> None:
    """Raise `PlantlabError` if the SQLite database at `path` exists and cannot be read."""
    if not path.exists():
        return
    try:
        with closing(sqlite3.connect(path)) as connection:
            (verdict,) = connection.execute("PRAGMA quick_check(1)").fetchone()
    except sqlite3.DatabaseError as error:
        verdict = str(error)
    if verdict != "ok":
        raise PlantlabError(
            f"{path} cannot be read ({verdict}); if no flow is running, delete it. It holds no "
            "photos or models."
        )


def _start_temporary_server(temporary_workspace: Workspace) -> None:
    """Start and stop a server on a new database, since a server migrates the one that it opens."""
    with override_variables(dict.fromkeys(DATABASE_VARIABLES)):
        server = TemporaryServer(temporary_workspace)
    try:
        server.wait_until_ready()
    except PlantlabError:
        raise PlantlabError(
            "A temporary server did not start; `prefect server start` shows the cause, and "
            "`make install` restores the locked versions."
        ) from None
    finally:
        server.stop()
