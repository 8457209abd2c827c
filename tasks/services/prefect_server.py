"""Select or start the Prefect server for a command, and report killed flow runs to it."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from uuid import UUID

from tasks.common.environment import override_variables
from tasks.common.workspace import Workspace
from tasks.services.prefect_credentials import get_prefect_variables, remove_stale_client_file
from tasks.services.prefect_settings import (
    connect_to_server,
    find_external_server,
    override_prefect_settings,
)
from tasks.services.temporary_server import TemporaryServer

logger = logging.getLogger(__name__)

CONSOLE_LEVEL_VARIABLE = "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"
FLUSH_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class PrefectConnection:
    """The server that the flow runs of one command use."""

    api_url: str
    temporary_server: TemporaryServer | None = None

    def wait_until_ready(self) -> None:
        """Block until the server accepts flow runs, and log which server it is."""
        if self.temporary_server:
            self.temporary_server.wait_until_ready()
            logger.info("Using a temporary Prefect server.")
        else:
            logger.info("Using the Prefect server at %s.", self.api_url)


@contextmanager
def prepare_prefect_server(workspace: Workspace) -> Iterator[PrefectConnection]:
    """Point Prefect at a server during the block, and restore its settings afterwards.

    Uses the configured external server, or else the one that `up` started, or else a temporary
    one. The last starts in the background, so call `wait_until_ready` after any slow imports.
    """
    with ExitStack() as stack:
        # Prefect's own records still reach its UI; the terminal shows only plantlab's.
        console_level = os.environ.get(CONSOLE_LEVEL_VARIABLE, "CRITICAL")
        stack.enter_context(override_variables({CONSOLE_LEVEL_VARIABLE: console_level}))
        remove_stale_client_file(workspace)
        external_server = find_external_server(workspace)
        if external_server:
            stack.enter_context(connect_to_server(external_server))
            stack.callback(stop_client_workers)
            yield PrefectConnection(external_server.api_url)
            return

        variables = get_prefect_variables(workspace)
        temporary_server = None
        if "PREFECT_API_URL" not in variables:
            temporary_server = TemporaryServer(workspace)
            stack.callback(temporary_server.stop)
            variables["PREFECT_API_URL"] = temporary_server.api_url
        # The current directory may have another workspace's `prefect.toml`.
        stack.enter_context(override_prefect_settings(variables, workspace.root))
        stack.callback(stop_client_workers)
        yield PrefectConnection(variables["PREFECT_API_URL"], temporary_server)


def mark_flow_run_crashed(flow_run_id: str) -> None:
    """Set a killed flow run's state to Crashed, unless it is final or on another server.

    Only a runner reports a killed flow run to the server, and a command has no runner.
    """
    from prefect import get_client
    from prefect.exceptions import ObjectNotFound
    from prefect.states import Crashed

    with get_client(sync_client=True) as client, suppress(ObjectNotFound):
        state = client.read_flow_run(UUID(flow_run_id)).state
        if state and not state.is_final():
            message = "The process was killed."
            client.set_flow_run_state(UUID(flow_run_id), Crashed(message=message), force=True)


def stop_client_workers() -> None:
    """Send the logs and events that Prefect's background workers have queued, and stop them.

    The events worker stays connected to the first server that a process used, so the next command
    in this process needs a new one.
    """
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    for worker_class in (EventsWorker, APILogWorker):
        worker_class.drain_all(timeout=FLUSH_TIMEOUT_SECONDS)
