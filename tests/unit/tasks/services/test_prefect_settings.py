import os

import pytest
from prefect.settings import get_current_settings

from plantmodels.common.errors import PlantlabError
from tasks.common.workspace import Workspace
from tasks.services.endpoints import ServiceRecord
from tasks.services.prefect_settings import find_external_server, override_prefect_settings

API_URL = "http://127.0.0.1:9/api"  # never contacted


@pytest.fixture
def workspace(tmp_path, prefect_profile):
    return Workspace.create(tmp_path / "leaves")


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        (".env", f"PREFECT_API_URL={API_URL}"),
        ("prefect.toml", f'api.url = "{API_URL}"'),
        ("pyproject.toml", f'[tool.prefect]\napi.url = "{API_URL}"'),
    ],
)
@pytest.mark.parametrize("directory", [".", "leaves"])
def test_file_overrides_profile(workspace, prefect_profile, tmp_path, directory, file_name, text):
    prefect_profile(PREFECT_API_URL="http://127.0.0.1:8/api")
    (tmp_path / directory / file_name).write_text(text)
    assert find_external_server(workspace).api_url == API_URL


def test_profile_variable_selects_server(workspace, prefect_profile):
    prefect_profile(active="ephemeral", PREFECT_API_URL=API_URL)
    assert find_external_server(workspace) is None
    os.environ["PREFECT_PROFILE"] = "team"
    assert find_external_server(workspace).api_url == API_URL


def test_invalid_settings_file_is_reported(workspace):
    (workspace.root / "prefect.toml").write_text("api.url = ")
    with pytest.raises(PlantlabError, match="invalid TOML"):
        find_external_server(workspace)


def test_overridden_settings_are_restored(workspace, prefect_profile):
    prefect_profile()
    expected_environment = dict(os.environ)
    expected_settings = get_current_settings()
    with override_prefect_settings({"PREFECT_API_URL": API_URL}):
        assert get_current_settings().api.url == API_URL
    assert os.environ == expected_environment
    assert get_current_settings() is expected_settings


def test_service_record_keeps_its_stored_keys():
    stored = {"pid": 7, "started": 1.5, "port": None, "api_url": API_URL, "deployment_scope": "a"}
    assert ServiceRecord.from_dict(stored).to_dict() == stored
