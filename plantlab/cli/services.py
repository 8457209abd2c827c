"""Commands that start, inspect and stop the workspace's Prefect and MLflow servers."""

import logging
import os
import shlex
import shutil
import sysconfig
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option, Typer

from plantmodels.common.errors import PlantlabError
from tasks.common.console import stderr_console
from tasks.common.formatting import remove_control_characters
from tasks.common.workspace import Workspace

if TYPE_CHECKING:
    from tasks.services.endpoints import ServiceRecord
    from tasks.services.flow_status import FlowStatus

logger = logging.getLogger(__name__)
app = Typer()

NOT_RUNNING = "not running"
RUNNER_MODULE = "flows.deployments"

PortOption = Annotated[int | None, Option(min=1, max=65535, help="By default the usual, if free.")]


@app.command("up")
def start_services(prefect_port: PortOption = None, mlflow_port: PortOption = None) -> None:
    """Start Prefect, MLflow and the sweep and retrain deployments, in the background."""
    from tasks.config.loader import load_settings_without_code
    from tasks.services import launcher
    from tasks.services.deployment_names import DeploymentNames

    workspace = Workspace.find()
    retrain_config = load_settings_without_code(workspace.params_path).retrain
    workspace.inbox_directory.mkdir(exist_ok=True)
    requested_ports = {"prefect": prefect_port, "mlflow": mlflow_port}
    with stderr_console.status("Starting Prefect and MLflow"):
        services = launcher.start_services(workspace, RUNNER_MODULE, requested_ports)
    _print_rows(_describe_services(workspace))

    deployment = DeploymentNames(services["runner"].deployment_scope).get_qualified_name("sweep")
    root = shlex.quote(str(workspace.root))
    print("\nStart a sweep with:\n")
    print(f"  cd {root} && {_get_prefect_command()} deployment run {deployment} --watch")
    print("\nIt takes parameters: -p data=FOLDER -p preset=quick -p budget=30m")
    if retrain_config.schedule:
        print(
            f"\nPhotos dropped into {retrain_config.inbox} are taken in on the schedule "
            f"'{retrain_config.schedule}' ({retrain_config.timezone})."
        )


@app.command("status")
def print_status() -> None:
    """Show the services, the running or last flow, the last poll of the inbox, and the champion."""
    from tasks.retraining.status import format_last_poll
    from tasks.services.flow_status import describe_flow_status, list_current_flows

    workspace = Workspace.find()
    flows = list_current_flows(workspace)
    flow_rows = [("Flow", describe_flow_status(flow)) for flow in flows] or [("Flow", "none yet")]
    _print_rows([*_describe_services(workspace), *format_last_poll(workspace), *flow_rows])
    # Last, since importing MLflow takes seconds, and an external server may not answer.
    _print_rows(_describe_mlflow_records(workspace, flows))


@app.command("logs")
def print_logs(
    service: Annotated[Literal["runner", "prefect", "mlflow"], Argument()] = "runner",
    follow: Annotated[bool, Option("--follow", "-f", help="Print new lines until Ctrl-C.")] = False,
) -> None:
    """Print the log of a service that `up` started. The runner's has the output of its flows."""
    from tasks.services.log_files import get_log_path, read_log_lines

    log_path = get_log_path(Workspace.find(), service)
    if not log_path.exists():
        raise PlantlabError(f"The {service} service has no log here; `plantlab up` starts it.")
    for line in read_log_lines(log_path, follow):
        print(line, flush=True)


@app.command("down")
def stop_services() -> None:
    """Stop what `up` started, and any flow that it is running."""
    from tasks.services import launcher

    process_count = launcher.stop_services(Workspace.find())
    if process_count:
        logger.info("Stopped %d processes.", process_count)
    else:
        logger.info("Nothing was running.")


def _print_rows(rows: list[tuple[str, str]]) -> None:
    for title, description in rows:
        print(f"{title:<12}{remove_control_characters(description)}", flush=True)


def _describe_services(workspace: Workspace) -> list[tuple[str, str]]:
    from tasks.services.deployment_names import FLOW_NAMES, DeploymentNames
    from tasks.services.endpoints import find_running_services

    services = find_running_services(workspace)
    rows = [
        ("MLflow", _describe_mlflow_server(services)),
        ("Prefect", _describe_prefect_server(workspace, services)),
    ]
    if "runner" not in services:
        return [*rows, ("Deployment", NOT_RUNNING)]
    names = DeploymentNames(services["runner"].deployment_scope)
    deployments = ", ".join(map(names.get_qualified_name, FLOW_NAMES))
    return [*rows, ("Deployment", deployments), ("Trigger", names.trigger_event)]


def _describe_mlflow_records(
    workspace: Workspace, flows: list["FlowStatus"]
) -> list[tuple[str, str]]:
    """Link to the parent runs of `flows`, and describe the champion."""
    from tasks.services.mlflow_store import get_database_path

    if not (os.environ.get("MLFLOW_TRACKING_URI") or get_database_path(workspace).exists()):
        return [("Champion", "none yet")]
    from tasks.registry.summary import describe_registry

    run_ids = [flow.progress.parent_run_id for flow in flows if flow.progress.parent_run_id]
    return describe_registry(workspace, run_ids)


def _get_prefect_command() -> str:
    """Return the shell word that runs this environment's `prefect`, which may not be on PATH."""
    executable = str(Path(sysconfig.get_path("scripts"), "prefect"))
    return "prefect" if shutil.which("prefect") == executable else shlex.quote(executable)


def _describe_mlflow_server(services: dict[str, "ServiceRecord"]) -> str:
    from tasks.services.endpoints import format_mlflow_link

    if "mlflow" in services:
        return format_mlflow_link(services["mlflow"].url, "experiments")
    if os.environ.get("MLFLOW_TRACKING_URI"):
        return "the server in MLFLOW_TRACKING_URI"
    return NOT_RUNNING


def _describe_prefect_server(workspace: Workspace, services: dict[str, "ServiceRecord"]) -> str:
    """Name the server that the running services use, or else the one that is configured."""
    from tasks.services.prefect_credentials import PASSWORD_FILE_NAME
    from tasks.services.prefect_settings import find_external_server

    if "prefect" in services:
        password_path = workspace.get_state_directory("prefect") / PASSWORD_FILE_NAME
        return f"{services['prefect'].url} (the password is in {password_path})"
    if "runner" in services:
        api_url = services["runner"].api_url
    else:
        external_server = find_external_server(workspace)
        api_url = external_server.api_url if external_server else ""
    return f"{api_url} (external, from Prefect's settings)" if api_url else NOT_RUNNING
