"""Server selection while `plantlab up` is active. An idle process stands in for its server."""

import os
import shutil
import subprocess

import psutil
import pytest
from prefect.settings import get_current_settings

from plantmodels.common.errors import PlantlabError
from tasks.common.workspace import Workspace
from tasks.services.deployment_names import create_scope
from tasks.services.endpoints import ServiceRecord, save_service_records
from tasks.services.launcher import start_services, stop_services
from tasks.services.prefect_credentials import read_auth_string, write_client_file
from tasks.services.prefect_server import prepare_prefect_server
from tasks.services.prefect_settings import find_external_server, override_prefect_settings

API_URL = "http://127.0.0.1:9/api"  # never contacted


@pytest.fixture
def workspace(tmp_path, prefect_profile):
    return Workspace.create(tmp_path / "leaves")


@pytest.fixture
def service(workspace):
    """A process that is recorded as the workspace's server, with the file that `up` writes."""
    with subprocess.Popen(["cat"], cwd=workspace.root, stdin=subprocess.PIPE) as process:
        record = ServiceRecord(process.pid, psutil.Process(process.pid).create_time(), port=4999)
        save_service_records(workspace, {"prefect": record})
        write_client_file(workspace)
        yield record


@pytest.mark.parametrize("is_password_exported", [False, True])
def test_workspace_password_is_not_sent_to_an_external_server(
    workspace, service, prefect_profile, is_password_exported
):
    os.chdir(workspace.root)
    prefect_profile(PREFECT_API_URL=API_URL, PREFECT_API_KEY="team-key")
    if is_password_exported:
        os.environ["PREFECT_API_AUTH_STRING"] = read_auth_string(workspace)

    with override_prefect_settings(find_external_server(workspace).variables):
        settings = get_current_settings().api

    assert (settings.url, settings.key.get_secret_value()) == (API_URL, "team-key")
    assert settings.auth_string.get_secret_value() == ""


def test_workspace_server_is_not_external(workspace, service, prefect_profile):
    assert find_external_server(workspace) is None
    prefect_profile(PREFECT_API_URL=f"http://localhost:{service.port}/api/")
    assert find_external_server(workspace) is None


def test_running_server_is_used_instead_of_a_temporary_one(workspace, service):
    with prepare_prefect_server(workspace) as server:
        assert get_current_settings().api.url == f"{service.url}/api"
        assert server.temporary_server is None


def test_client_file_of_another_workspace_is_ignored(workspace, service, tmp_path):
    os.chdir(workspace.root)
    other_workspace = Workspace.create(tmp_path / "other")
    with prepare_prefect_server(other_workspace) as server:
        settings = get_current_settings().api
        assert settings.url == server.temporary_server.api_url
        assert settings.auth_string.get_secret_value() == read_auth_string(other_workspace)


def test_up_rejects_a_server_change_while_running(workspace, service, prefect_profile):
    prefect_profile(PREFECT_API_URL=API_URL.replace("//", "//user:secret@"))
    with pytest.raises(PlantlabError, match=f"select {API_URL};"):
        start_services(workspace, "flows.deployments", {"prefect": None, "mlflow": None})
    assert service.get_process()


def test_copied_workspace_does_not_stop_the_original_services(workspace, service, tmp_path):
    copied_workspace = Workspace(shutil.copytree(workspace.root, tmp_path / "copy"))
    assert stop_services(copied_workspace) == 0
    assert service.get_process()


def test_copied_workspace_has_another_deployment_scope(workspace, tmp_path):
    scope = create_scope(workspace, "leaves")
    copied_workspace = Workspace(shutil.copytree(workspace.root, tmp_path / "copy"))
    assert create_scope(copied_workspace, "leaves") != scope
    assert create_scope(workspace, "leaves") == scope
