"""One real Prefect server on loopback, shared by all the xdist workers of a test run.

Run as a program, this module is that server. It exits when the pytest controller does.
"""

import asyncio
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import psutil
from filelock import FileLock

# Importing `tasks` also disables telemetry before the server imports Prefect.
from tasks.services.health import PREFECT_HEALTH_PATH, is_server_healthy
from tests.support.waiting import wait_until

CONTROLLER_PID_VARIABLE = "PLANTLAB_TEST_CONTROLLER_PID"
SCHEMA_FILE_NAME = "schema.db"
SERVER_VARIABLES = {
    "PREFECT_API_BLOCKS_REGISTER_ON_START": "false",
    "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",  # see `migrate_database`
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL": "1",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
    "PREFECT_SERVER_UI_ENABLED": "false",
}


class PrefectServer:
    """A client of the shared server, which starts on the first use of `api_url`.

    The server runs no scheduler, so a test of deployments starts its own with `plantlab up`.
    """

    def __init__(self, directory):
        self.directory = directory
        self._api_url = None

    @property
    def api_url(self):
        if self._api_url is None:
            self._api_url = self._find_or_start()
        return self._api_url

    def get_client_variables(self):
        """Return the environment variables that point Prefect at this server."""
        return {
            "PREFECT_API_URL": self.api_url,
            "PREFECT_HOME": str(self.directory / "client"),
            "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
        }

    def install_schema(self, workspace_root):
        """Give the workspace at `workspace_root` an empty Prefect database."""
        assert self.api_url  # the server saves the schema when it starts
        prefect_directory = workspace_root / ".plantlab" / "prefect"
        prefect_directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(self.directory / "server" / SCHEMA_FILE_NAME, prefect_directory / "prefect.db")

    def post_json(self, path, body=None):
        """POST `body` to the API endpoint `path`, and return the decoded response."""
        import httpx

        response = httpx.post(f"{self.api_url}{path}", json=body, trust_env=False, timeout=60)
        return response.raise_for_status().json()

    def list_events(self, prefix, flow_run_id=None):
        """Return the events whose name starts with `prefix`, newest first.

        Events are stored about a second after they are emitted, so use `wait_until`.
        """
        event_filter = {"event": {"prefix": [prefix]}}
        if flow_run_id:
            event_filter["any_resource"] = {"id": [f"prefect.flow-run.{flow_run_id}"]}
        return self.post_json("/events/filter", {"filter": event_filter})["events"]

    def _find_or_start(self):
        self.directory.mkdir(parents=True, exist_ok=True)
        controller_pid = os.environ[CONTROLLER_PID_VARIABLE]
        url_path = self.directory / f"url-{controller_pid}"
        with FileLock(self.directory / "start.lock"):
            if not url_path.exists():
                url_path.write_text(self._start_process(controller_pid))
        return url_path.read_text()

    def _start_process(self, controller_pid):
        log_path = self.directory / "server.log"
        environment = {
            name: value for name, value in os.environ.items() if "PREFECT_API" not in name
        }
        environment |= SERVER_VARIABLES | {"PREFECT_HOME": str(self.directory / "server")}
        port = find_free_port()
        with log_path.open("w") as log_file:
            process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(port), controller_pid],
                cwd=Path(__file__).parents[2],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
            )
        api_url = f"http://127.0.0.1:{port}/api"
        wait_until(
            lambda: process.poll() is not None or is_server_healthy(port, PREFECT_HEALTH_PATH)
        )
        assert process.poll() is None, log_path.read_text()
        return api_url


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def exit_with_process(process):
    """End this process as soon as `process` has ended, even if that one was killed."""
    try:
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    finally:
        os._exit(0)


def migrate_database(home_directory):
    """Create the server's database, and copy it to SCHEMA_FILE_NAME while it is empty."""
    from prefect.server.database import provide_database_interface

    schema_path = home_directory / SCHEMA_FILE_NAME
    if not schema_path.exists():
        asyncio.run(provide_database_interface().create_db())
        with closing(sqlite3.connect(home_directory / "prefect.db")) as connection:
            connection.execute("VACUUM INTO ?", [str(schema_path)])


def run_server(port, controller_pid):
    controller = psutil.Process(controller_pid)
    threading.Thread(target=exit_with_process, args=(controller,), daemon=True).start()

    import uvicorn
    from prefect.server.api.server import create_app

    migrate_database(Path(os.environ["PREFECT_HOME"]))
    app = create_app(ephemeral=True)
    uvicorn.run(app, host="127.0.0.1", port=port, log_level="error")


if __name__ == "__main__":
    run_server(port=int(sys.argv[1]), controller_pid=int(sys.argv[2]))
