"""The password of the workspace's own Prefect server, and the settings that carry it."""

import json
import secrets
from pathlib import Path

from plantmodels.common.files import write_atomically
from tasks.common.locks import create_file_lock
from tasks.common.workspace import Workspace
from tasks.services.endpoints import LOOPBACK_HOST, find_prefect_api_url

USER_NAME = "plantlab"
PASSWORD_FILE_NAME = "password"
# Prefect reads `prefect.toml` in the current directory, so its own commands need no variables.
CLIENT_FILE_NAME = "prefect.toml"
CLIENT_FILE_HEADER = "# Written by `plantlab up`; `down` removes it.\n"


def get_or_create_token(workspace: Workspace, file_name: str, initial_value: str) -> str:
    """Return the text of `.plantlab/prefect/<file_name>`, writing `initial_value` if absent."""
    path = workspace.get_state_directory("prefect") / file_name
    with create_file_lock(workspace, file_name):
        if not path.exists():
            with write_atomically(path) as temporary_path:
                temporary_path.write_text(initial_value)
    return path.read_text()


def read_auth_string(workspace: Workspace) -> str:
    """Return `user:password`, without which any web page could start a run on loopback."""
    initial_value = f"{USER_NAME}:{secrets.token_urlsafe(18)}"
    return get_or_create_token(workspace, PASSWORD_FILE_NAME, initial_value)


def get_prefect_variables(workspace: Workspace) -> dict[str, str]:
    """Return the variables for the workspace's own server and its clients.

    They include `PREFECT_API_URL` only while the server that `up` starts is running.
    """
    auth_string = read_auth_string(workspace)
    variables = {
        "PREFECT_HOME": str(workspace.get_state_directory("prefect")),
        "PREFECT_API_AUTH_STRING": auth_string,
        "PREFECT_SERVER_API_AUTH_STRING": auth_string,
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": f"http://{LOOPBACK_HOST}",
    }
    api_url = find_prefect_api_url(workspace)
    if api_url:
        variables["PREFECT_API_URL"] = api_url
    return variables


def write_client_file(workspace: Workspace) -> None:
    """Write a `prefect.toml` that points Prefect's CLI at the workspace's running server."""
    values = {
        "api.url": find_prefect_api_url(workspace),
        "api.auth_string": read_auth_string(workspace),
        "server.analytics_enabled": False,
    }
    lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in values.items()]
    path = workspace.root / CLIENT_FILE_NAME
    path.touch(mode=0o600)
    path.write_text(CLIENT_FILE_HEADER + "".join(lines), "utf-8")


def has_generated_client_file(directory: Path) -> bool:
    """Return whether `directory` has a `prefect.toml` that `write_client_file` wrote."""
    path = directory / CLIENT_FILE_NAME
    return path.is_file() and path.read_bytes().startswith(CLIENT_FILE_HEADER.encode())


def remove_stale_client_file(workspace: Workspace) -> None:
    """Remove the generated `prefect.toml`, unless its server is running."""
    if has_generated_client_file(workspace.root) and not find_prefect_api_url(workspace):
        (workspace.root / CLIENT_FILE_NAME).unlink(missing_ok=True)
