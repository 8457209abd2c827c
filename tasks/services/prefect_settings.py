"""Read Prefect's own settings to find an external server, and override them for one command."""

import os
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from plantmodels.common.errors import PlantlabError
from tasks.common.environment import override_variables, remove_url_credentials
from tasks.common.workspace import Workspace
from tasks.services.endpoints import LOOPBACK_HOST, find_prefect_api_url
from tasks.services.prefect_credentials import has_generated_client_file, read_auth_string

SETTINGS_FILE_NAMES = (".env", "prefect.toml", "pyproject.toml")


@dataclass(frozen=True)
class ExternalServer:
    """A Prefect server other than the workspace's own.

    Attributes:
        variables: Prefect's `api` settings, with credentials. Variables override every file.
    """

    variables: dict[str, str] = field(repr=False)

    @property
    def api_url(self) -> str:
        """The URL without credentials, for messages and records."""
        return remove_url_credentials(self.variables["PREFECT_API_URL"]).rstrip("/")


def find_external_server(workspace: Workspace) -> ExternalServer | None:
    """Return the configured server, or None if the workspace's own is to be used.

    Prefect reads variables, `.env`, `prefect.toml`, `pyproject.toml` and the active profile. The
    files are looked up in the current directory, and then in the workspace's root.
    """
    directory = Path.cwd() if _has_settings_file(Path.cwd()) else workspace.root
    variables = _read_api_settings(workspace, directory)
    if not variables.get("PREFECT_API_URL") and directory != workspace.root:
        variables = _read_api_settings(workspace, workspace.root)
    api_url = variables.get("PREFECT_API_URL")
    if not api_url or _is_workspace_server(workspace, api_url):
        return None
    # An empty value masks the password in the `prefect.toml` that `up` writes.
    if variables.get("PREFECT_API_AUTH_STRING") in (None, read_auth_string(workspace)):
        variables["PREFECT_API_AUTH_STRING"] = ""
    return ExternalServer(variables)


@contextmanager
def override_prefect_settings(
    variables: Mapping[str, str], settings_directory: Path | None = None
) -> Iterator[None]:
    """Make `variables` the Prefect settings of this process and its children during the block.

    Prefect's settings files are read from `settings_directory`, by default the current directory.
    """
    with override_variables(variables):
        from prefect import context

        original_context = context.GLOBAL_SETTINGS_CONTEXT
        with chdir(settings_directory or Path.cwd()):
            context.refresh_global_settings_context()
        try:
            yield
        finally:
            context.GLOBAL_SETTINGS_CONTEXT = original_context


@contextmanager
def connect_to_server(server: ExternalServer) -> Iterator[None]:
    """Use `server` during the block, after verifying that it accepts an authenticated request."""
    with override_prefect_settings(server.variables):
        _verify_connection(server)
        yield


def _verify_connection(server: ExternalServer) -> None:
    import httpx
    from prefect import get_client

    try:
        with get_client(sync_client=True) as client:
            client.read_flows(limit=1)
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        # The library's message is omitted, since it has the URL, which may hold a password.
        cause = type(error).__name__
        if isinstance(error, httpx.HTTPStatusError):
            cause = f"HTTP {error.response.status_code}"
        raise PlantlabError(
            f"The Prefect server at {server.api_url} cannot be used ({cause}); check that it runs, "
            "and PREFECT_API_KEY or PREFECT_API_AUTH_STRING. To use the workspace's own server, "
            "unset PREFECT_API_URL; `prefect config view` shows where it is set."
        ) from None


def _has_settings_file(directory: Path) -> bool:
    return any((directory / name).exists() for name in SETTINGS_FILE_NAMES)


def _read_api_settings(workspace: Workspace, directory: Path) -> dict[str, str]:
    """Return the `api` settings that apply in `directory`, ignoring a file that `up` wrote."""
    # Prefect's first import would create `~/.prefect` and read the user's files.
    prefect_home = workspace.get_state_directory("prefect")
    isolation_variables = {"PREFECT_HOME": os.fspath(prefect_home), "PREFECT_PROFILE": None}
    with override_variables(isolation_variables), chdir(prefect_home):
        from prefect.settings.models.api import APISettings
    from pydantic_settings import SettingsError

    class UserSettings(APISettings):
        model_config = APISettings.model_config.copy()

    if has_generated_client_file(directory):
        UserSettings.model_config["toml_file"] = None
    try:
        with chdir(directory):
            return UserSettings().to_environment_variables(exclude_unset=True)
    except (SettingsError, ValueError) as error:
        raise PlantlabError(
            f"Prefect's settings in {directory} are invalid ({str(error).splitlines()[0]}); "
            "correct prefect.toml, pyproject.toml or .env there."
        ) from None


def _is_workspace_server(workspace: Workspace, api_url: str) -> bool:
    normalized_url = api_url.rstrip("/").replace("//localhost:", f"//{LOOPBACK_HOST}:")
    return normalized_url == find_prefect_api_url(workspace)
