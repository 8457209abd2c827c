"""Start and stop the workspace's background services, which listen only on loopback."""

import os
import subprocess
import sys
import time
from collections.abc import Callable

import psutil

from plantmodels.common.errors import PlantlabError
from tasks.common.locks import create_file_lock
from tasks.common.workspace import WORKSPACE_VARIABLE, Workspace
from tasks.config.loader import load_workspace_name
from tasks.services import mlflow_store
from tasks.services.deployment_names import create_scope
from tasks.services.endpoints import (
    LOOPBACK_HOST,
    ServiceRecord,
    find_free_port,
    find_running_services,
    list_default_ports,
    save_service_records,
)
from tasks.services.health import (
    MLFLOW_HEALTH_PATH,
    PREFECT_HEALTH_PATH,
    STARTUP_TIMEOUT_SECONDS,
    is_server_healthy,
)
from tasks.services.log_files import get_log_path
from tasks.services.prefect_credentials import (
    CLIENT_FILE_NAME,
    get_prefect_variables,
    remove_stale_client_file,
    write_client_file,
)
from tasks.services.prefect_settings import ExternalServer, connect_to_server, find_external_server
from tasks.services.processes import find_processes_by_environment, terminate_process_trees

POLL_INTERVAL_SECONDS = 0.25
RUNNER_READY_MESSAGE = "Serving deployments"
# Every descendant of a service inherits it, so `stop_services` also finds orphaned processes.
WORKSPACE_MARKER_VARIABLE = "PLANTLAB_SERVICE_OF"


def start_services(
    workspace: Workspace, runner_module: str, requested_ports: dict[str, int | None]
) -> dict[str, ServiceRecord]:
    """Start the services that are not running, and return all running services by name.

    A server is not started if an external one is configured. If any service fails to start, all
    are stopped.

    Args:
        runner_module: The module that serves the deployments.
        requested_ports: The ports of `prefect` and `mlflow`. None selects a free port.
    """
    with create_file_lock(workspace, "services"):
        services = find_running_services(workspace)
        remove_stale_client_file(workspace)
        external_server = find_external_server(workspace)
        _validate_server_unchanged(services, external_server)
        ports = {}
        if external_server:
            with connect_to_server(external_server):
                pass  # fail before anything starts if the server is unusable
        elif "prefect" not in services:
            ports["prefect"] = _select_port("prefect", requested_ports["prefect"])
            _validate_no_client_file(workspace)
        if not os.environ.get("MLFLOW_TRACKING_URI") and "mlflow" not in services:
            ports["mlflow"] = _select_port("mlflow", requested_ports["mlflow"])
        if "prefect" in ports and "runner" in services:
            # The runner is still polling the server that died.
            terminate_process_trees([services.pop("runner").get_process()])
        try:
            _ServiceStarter(workspace, services, ports).start_all(runner_module, external_server)
        except BaseException:
            _stop_all_services(workspace)
            raise
    return services


def stop_services(workspace: Workspace) -> int:
    """Stop the services and their descendants, and return the number of processes."""
    with create_file_lock(workspace, "services"):
        return _stop_all_services(workspace)


class _ServiceStarter:
    """Starts the servers in `ports` and the runner, and adds each to `services`."""

    def __init__(
        self, workspace: Workspace, services: dict[str, ServiceRecord], ports: dict[str, int]
    ) -> None:
        self.workspace = workspace
        self.services = services
        self.ports = ports

    def start_all(self, runner_module: str, external_server: ExternalServer | None) -> None:
        """Start the servers concurrently, and the runner once Prefect is healthy."""
        if "prefect" in self.ports:
            self._start_prefect_server()
        if "mlflow" in self.ports:
            self._start_mlflow_server()
        if "prefect" in self.ports:
            self._wait_until_healthy("prefect", PREFECT_HEALTH_PATH)
            write_client_file(self.workspace)
        if "runner" not in self.services:
            self._start_runner(runner_module, external_server)
            log_path = get_log_path(self.workspace, "runner")
            self._wait_until_ready("runner", lambda: RUNNER_READY_MESSAGE in log_path.read_text())
        if "mlflow" in self.ports:
            self._wait_until_healthy("mlflow", MLFLOW_HEALTH_PATH)

    def _start_prefect_server(self) -> None:
        ui_directory = self.workspace.get_state_directory("prefect") / "ui"
        variables = get_prefect_variables(self.workspace) | {
            "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(ui_directory),
            "PREFECT_SERVER_UI_API_URL": "/api",
            "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
            # Without these, `prefect deployment run --watch` shows no log entry.
            "PREFECT_SERVER_LOGS_STREAM_OUT_ENABLED": "true",
            "PREFECT_SERVER_LOGS_STREAM_PUBLISHING_ENABLED": "true",
        }
        arguments = ["prefect", "server", "start", *self._get_bind_options("prefect")]
        self._start_process("prefect", arguments, variables)

    def _start_mlflow_server(self) -> None:
        arguments = [
            *("mlflow", "server", *self._get_bind_options("mlflow")),
            *("--backend-store-uri", mlflow_store.prepare_database(self.workspace)),
            *("--artifacts-destination", str(mlflow_store.get_artifacts_directory(self.workspace))),
            *("--workers", "1"),
        ]
        # With one worker and without these features, the server uses 450 MB instead of 2.5 GB.
        variables = {
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
            "MLFLOW_ENABLE_AI_GATEWAY": "false",
            # By default, MLflow's assistant runs shell commands on the host for any local client.
            "MLFLOW_ENABLE_ASSISTANT_SANDBOX": "true",
        }
        self._start_process("mlflow", arguments, variables)

    def _start_runner(self, runner_module: str, external_server: ExternalServer | None) -> None:
        if not external_server:
            self._start_process("runner", [runner_module], get_prefect_variables(self.workspace))
            return
        scope = create_scope(self.workspace, load_workspace_name(self.workspace.params_path))
        self._start_process(
            "runner",
            [runner_module, scope],
            external_server.variables,
            api_url=external_server.api_url,
            deployment_scope=scope,
        )

    def _start_process(
        self,
        name: str,
        module_arguments: list[str],
        variables: dict[str, str],
        api_url: str = "",
        deployment_scope: str = "",
    ) -> None:
        """Run `python -m <module_arguments>` as a daemon, and record it as the service `name`."""
        root = str(self.workspace.root)
        workspace_variables = {WORKSPACE_VARIABLE: root, WORKSPACE_MARKER_VARIABLE: root}
        with get_log_path(self.workspace, name).open("w") as log_file:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", *module_arguments],
                cwd=root,
                env=os.environ | variables | workspace_variables,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        create_time = psutil.Process(process.pid).create_time()
        self.services[name] = ServiceRecord(
            process.pid, create_time, self.ports.get(name), api_url, deployment_scope
        )
        save_service_records(self.workspace, self.services)

    def _wait_until_healthy(self, name: str, health_path: str) -> None:
        self._wait_until_ready(name, lambda: is_server_healthy(self.ports[name], health_path))

    def _wait_until_ready(self, name: str, is_ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while not is_ready():
            if not self.services[name].get_process() or time.monotonic() >= deadline:
                raise PlantlabError(
                    f"The {name} service did not start; see {get_log_path(self.workspace, name)}."
                )
            time.sleep(POLL_INTERVAL_SECONDS)

    def _get_bind_options(self, name: str) -> list[str]:
        return ["--host", LOOPBACK_HOST, "--port", str(self.ports[name])]


def _validate_server_unchanged(
    services: dict[str, ServiceRecord], external_server: ExternalServer | None
) -> None:
    """Raise if the running services use a Prefect server other than the configured one."""
    if "runner" not in services and "prefect" not in services:
        return
    actual_url = services["runner"].api_url if "runner" in services else ""
    expected_url = external_server.api_url if external_server else ""
    if actual_url != expected_url:
        default_server = "the workspace's own server"
        raise PlantlabError(
            f"The running services use {actual_url or default_server}, but Prefect's settings now "
            f"select {expected_url or default_server}; run `plantlab down`, then `plantlab up`."
        )


def _validate_no_client_file(workspace: Workspace) -> None:
    path = workspace.root / CLIENT_FILE_NAME
    if path.exists():
        raise PlantlabError(
            f"{path} exists, and `plantlab up` would overwrite it; "
            "move it, or set api.url in it to use your own server."
        )


def _select_port(service_name: str, requested_port: int | None) -> int:
    """Return `requested_port` if given, or else the first free default port, or else any."""
    candidates = [requested_port] if requested_port else [*list_default_ports(service_name), 0]
    port = find_free_port(candidates)
    if port is None:
        raise PlantlabError(
            f"Port {candidates[0]} is in use; give another with --{service_name}-port."
        )
    return port


def _stop_all_services(workspace: Workspace) -> int:
    services = find_running_services(workspace)
    process_count = 0
    if "runner" in services:
        # Stop the runner first, while the server can still record that its runs have ended.
        process_count += terminate_process_trees([services["runner"].get_process()])
    service_processes = [service.get_process() for service in services.values()]
    descendants = find_processes_by_environment(WORKSPACE_MARKER_VARIABLE, str(workspace.root))
    process_count += terminate_process_trees([*service_processes, *descendants])
    save_service_records(workspace, {})
    remove_stale_client_file(workspace)
    return process_count
