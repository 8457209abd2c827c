"""Records of the services that `plantlab up` started: their processes and URLs."""

import json
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import psutil

from plantmodels.common.files import write_atomically
from tasks.common.workspace import Workspace

LOOPBACK_HOST = "127.0.0.1"
DEFAULT_PORTS = {"prefect": 4200, "mlflow": 5000}
FALLBACK_PORT_COUNT = 20  # consecutive, so that a link can be printed before `up` has run
CREATE_TIME_TOLERANCE_SECONDS = 2


@dataclass(frozen=True)
class ServiceRecord:
    """One background process: the Prefect server, the MLflow server or the deployment runner.

    Attributes:
        create_time: Distinguishes the process from a later one with the same `pid`.
        api_url: For a runner, the external Prefect server that it polls, if any.
        deployment_scope: For such a runner, the scope of its `DeploymentNames`.
    """

    pid: int
    create_time: float
    port: int | None
    api_url: str = ""
    deployment_scope: str = ""

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "ServiceRecord":
        """Parse an entry of `processes.json`."""
        return cls(
            pid=values["pid"],
            create_time=values["started"],
            port=values["port"],
            api_url=values.get("api_url", ""),
            deployment_scope=values.get("deployment_scope", ""),
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the entry that `processes.json` stores."""
        return {
            "pid": self.pid,
            "started": self.create_time,
            "port": self.port,
            "api_url": self.api_url,
            "deployment_scope": self.deployment_scope,
        }

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK_HOST}:{self.port}"

    def get_process(self) -> psutil.Process | None:
        """Return the recorded process, or None if it has exited."""
        try:
            process = psutil.Process(self.pid)
            time_difference = abs(process.create_time() - self.create_time)
            is_zombie = process.status() == psutil.STATUS_ZOMBIE
        except psutil.Error:
            return None
        if is_zombie or time_difference >= CREATE_TIME_TOLERANCE_SECONDS:
            return None
        return process

    def is_running_in(self, directory: Path) -> bool:
        """Return whether the process is alive with `directory` as its working directory."""
        process = self.get_process()
        try:
            return process is not None and directory.samefile(process.cwd())
        except (psutil.Error, OSError):
            return False


def load_service_records(workspace: Workspace) -> dict[str, ServiceRecord]:
    """Return the recorded services by name, whether or not they are running."""
    path = _get_records_path(workspace)
    entries = json.loads(path.read_text()) if path.exists() else {}
    return {name: ServiceRecord.from_dict(entry) for name, entry in entries.items()}


def save_service_records(workspace: Workspace, services: dict[str, ServiceRecord]) -> None:
    """Replace the recorded services with `services`."""
    entries = {name: service.to_dict() for name, service in services.items()}
    with write_atomically(_get_records_path(workspace)) as temporary_path:
        temporary_path.write_text(json.dumps(entries))


def find_running_services(workspace: Workspace) -> dict[str, ServiceRecord]:
    """Return the workspace's running services by name.

    A copied workspace has the original's records, but does not adopt its processes.
    """
    return {
        name: service
        for name, service in load_service_records(workspace).items()
        if service.is_running_in(workspace.root)
    }


def get_mlflow_url(workspace: Workspace) -> str:
    """Return the URL of the running MLflow server, or else the one that `up` would give it."""
    service = find_running_services(workspace).get("mlflow")
    if service:
        return service.url
    port = find_free_port(list_default_ports("mlflow")) or DEFAULT_PORTS["mlflow"]
    return f"http://{LOOPBACK_HOST}:{port}"


def format_mlflow_link(server_url: str, page_path: str, **query: str) -> str:
    """Return the URL of a page in MLflow's training view. Its default view is for tracing."""
    return f"{server_url}/#/{page_path}?{urlencode(query | {'workflowType': 'machine_learning'})}"


def list_default_ports(service_name: str) -> list[int]:
    """Return the ports that `up` tries for a server, in order."""
    first_port = DEFAULT_PORTS[service_name]
    return list(range(first_port, first_port + FALLBACK_PORT_COUNT))


def find_free_port(candidates: list[int]) -> int | None:
    """Return the first of `candidates` that can be bound on loopback. 0 stands for any port."""
    for port in candidates:
        with suppress(OSError), socket.create_server((LOOPBACK_HOST, port)) as listener:
            return listener.getsockname()[1]
    return None


def find_prefect_api_url(workspace: Workspace) -> str | None:
    """Return the API URL of the Prefect server that `up` started, if it is running."""
    service = find_running_services(workspace).get("prefect")
    return f"{service.url}/api" if service else None


def _get_records_path(workspace: Workspace) -> Path:
    return workspace.get_state_directory("services") / "processes.json"
