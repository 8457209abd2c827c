"""A Prefect server that lives as long as one command. Run as a module, this is that server.

Prefect's own ephemeral mode imports the server's code into the client too, which takes seconds,
and it cannot start until the first client is created.
"""

import asyncio
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing, suppress
from pathlib import Path

from plantmodels.common.errors import PlantlabError
from plantmodels.common.files import write_atomically
from tasks.common.locks import create_file_lock
from tasks.common.workspace import Workspace
from tasks.services.endpoints import LOOPBACK_HOST
from tasks.services.health import PREFECT_HEALTH_PATH, STARTUP_TIMEOUT_SECONDS, is_server_healthy
from tasks.services.prefect_credentials import get_prefect_variables

SHUTDOWN_TIMEOUT_SECONDS = 10
SERVER_VARIABLES = {
    "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",  # see `migrate_database`
    "PREFECT_SERVER_UI_ENABLED": "false",
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",  # the flows use no blocks
}


class TemporaryServer:
    """A subprocess that serves the workspace's Prefect database until `stop` or the parent's exit.

    The constructor returns at once. The socket is bound here and inherited by the subprocess, so
    `api_url` is known before the server is ready, and no other process can take the port.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._is_ready = False
        environment = os.environ | get_prefect_variables(workspace) | SERVER_VARIABLES
        with socket.create_server((LOOPBACK_HOST, 0)) as listener:
            self._port = listener.getsockname()[1]
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(listener.fileno())],
                cwd=workspace.root,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                start_new_session=True,  # it must outlive Ctrl-C, to record the interrupted run
            )

    @property
    def api_url(self) -> str:
        return f"http://{LOOPBACK_HOST}:{self._port}/api"

    def wait_until_ready(self) -> None:
        """Block until the server answers. The request waits in the socket's backlog meanwhile."""
        if not is_server_healthy(self._port, PREFECT_HEALTH_PATH, STARTUP_TIMEOUT_SECONDS):
            raise PlantlabError(
                "The temporary Prefect server did not start; see its output above. If its database "
                "is damaged, delete .plantlab/prefect/prefect.db, which holds no photos or models."
            )
        self._is_ready = True

    def stop(self) -> None:
        """Stop the server. If it has been in use, wait until it has stored its pending events."""
        assert self._process.stdin is not None
        self._process.stdin.close()
        if self._is_ready:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(SHUTDOWN_TIMEOUT_SECONDS)
        self._process.kill()
        self._process.wait()


def migrate_database(workspace: Workspace) -> None:
    """Create or upgrade the workspace's Prefect database, in one process at a time."""
    database_path = workspace.get_state_directory("prefect") / "prefect.db"
    with create_file_lock(workspace, "prefect-database"):
        if not database_path.exists():
            _create_database(database_path)
        _run_migrations()


def _create_database(database_path: Path) -> None:
    """Run all migrations on a staging file, so that a kill leaves no partial schema."""
    from prefect.server.database.configurations import AioSqliteConfiguration
    from prefect.server.database.dependencies import temporary_database_config

    staging_directory = database_path.with_name("staging")
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir()
    staging_path = staging_directory / database_path.name
    with temporary_database_config(AioSqliteConfiguration(f"sqlite+aiosqlite:///{staging_path}")):
        _run_migrations()
    # A rename would leave the write-ahead log behind.
    with (
        write_atomically(database_path) as temporary_path,
        closing(sqlite3.connect(staging_path)) as source,
        closing(sqlite3.connect(temporary_path)) as destination,
    ):
        source.backup(destination)
    shutil.rmtree(staging_directory)


def _run_migrations() -> None:
    from prefect.server.database import provide_database_interface

    asyncio.run(provide_database_interface().create_db())


def serve_until_parent_exits(socket_descriptor: int) -> None:
    """Serve Prefect's API on the inherited socket until standard input is closed."""
    import uvicorn
    from prefect.server.api.server import create_app

    config = uvicorn.Config(
        create_app(ephemeral=True), log_level="error", lifespan="on", timeout_graceful_shutdown=3
    )
    server = uvicorn.Server(config)

    def stop_at_end_of_input() -> None:
        sys.stdin.read()  # also returns when the parent is killed
        server.should_exit = True

    threading.Thread(target=stop_at_end_of_input, daemon=True).start()
    server.run(sockets=[socket.socket(fileno=socket_descriptor)])


if __name__ == "__main__":
    migrate_database(Workspace(Path.cwd()))
    serve_until_parent_exits(int(sys.argv[1]))
    os._exit(0)  # the parent is waiting, so skip the interpreter's slow finalization
