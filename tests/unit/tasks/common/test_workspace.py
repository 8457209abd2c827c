import stat

import pytest

from plantmodels.common.errors import PlantlabError
from tasks.common.workspace import GITIGNORE_PATTERNS, WORKSPACE_VARIABLE, Workspace


def test_name_is_derived_from_the_directory(tmp_path):
    assert 'name: "my-leaves"' in Workspace.create(tmp_path / "my leaves").params_path.read_text()


def test_create_overwrites_nothing(tmp_path):
    workspace = Workspace.create(tmp_path)
    workspace.params_path.write_text("preset: quick\n")
    expected_gitignore = (tmp_path / ".gitignore").read_text()
    Workspace.create(tmp_path)
    assert workspace.params_path.read_text() == "preset: quick\n"
    assert (tmp_path / ".gitignore").read_text() == expected_gitignore


def test_create_extends_a_gitignore_without_a_final_newline(tmp_path):
    (tmp_path / ".gitignore").write_text("*.log")
    Workspace.create(tmp_path)
    assert (tmp_path / ".gitignore").read_text().splitlines() == ["*.log", *GITIGNORE_PATTERNS]


@pytest.mark.parametrize("file_name", ["params.yaml", "dvc.yaml"])
def test_create_rejects_another_dvc_project(tmp_path, file_name):
    (tmp_path / file_name).touch()
    with pytest.raises(PlantlabError, match=file_name):
        Workspace.create(tmp_path)


def test_find_searches_parent_directories(tmp_path, monkeypatch):
    workspace = Workspace.create(tmp_path)
    monkeypatch.chdir(workspace.inbox_directory)
    assert Workspace.find() == workspace


def test_find_uses_only_the_variable_if_set(tmp_path, monkeypatch):
    monkeypatch.chdir(Workspace.create(tmp_path).root)
    monkeypatch.setenv(WORKSPACE_VARIABLE, str(tmp_path / "missing"))
    with pytest.raises(PlantlabError, match=f"missing .*{WORKSPACE_VARIABLE}"):
        Workspace.find()


def test_state_directory_is_private(tmp_path):
    state_root = Workspace.create(tmp_path).get_state_directory("prefect").parent
    assert stat.S_IMODE(state_root.stat().st_mode) == 0o700
