import errno
import os
import tomllib
from pathlib import Path

import pytest

import plantlab
from plantlab.cli import run_cli
from plantmodels.common.errors import DISK_FULL_MESSAGE
from tasks.common.workspace import Workspace


@pytest.fixture
def fail_workspace_lookup(monkeypatch):
    """A function that makes every command raise the given error."""

    def set_error(error):
        def raise_error():
            raise error

        monkeypatch.setattr(Workspace, "find", raise_error)

    return set_error


def test_version_matches_the_project_metadata():
    pyproject = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())
    assert plantlab.__version__ == pyproject["project"]["version"]


def test_version_option_needs_no_workspace(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run_cli(["--version"]) == 0
    assert capsys.readouterr().out == f"plantlab {plantlab.__version__}\n"


def test_logs_before_the_first_start_names_the_remedy(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(Workspace.create(tmp_path).root)
    assert run_cli(["logs", "mlflow"]) == 1
    assert "`plantlab up`" in capsys.readouterr().err


def test_study_list_is_printed_to_stdout(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(Workspace.create(tmp_path).root)
    assert run_cli(["study"]) == 0
    study_names = {line.split()[0] for line in capsys.readouterr().out.splitlines()}
    assert {"leakage", "image-size"} <= study_names


def test_usage_error_returns_two():
    assert run_cli(["train", "--no-such-option"]) == 2


def test_expected_error_is_one_line_on_stderr(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run_cli(["study"]) == 1
    output = capsys.readouterr()
    (message,) = output.err.splitlines()
    assert str(tmp_path) in message
    assert output.out == ""


@pytest.mark.parametrize(
    ("error_number", "expected_text"),
    [(errno.EACCES, "/leaves/inbox"), (errno.ENOSPC, DISK_FULL_MESSAGE)],
)
def test_file_system_error_is_one_line(fail_workspace_lookup, capsys, error_number, expected_text):
    fail_workspace_lookup(OSError(error_number, os.strerror(error_number), "/leaves/inbox"))
    assert run_cli(["study"]) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert expected_text in message


def test_unexpected_error_propagates(fail_workspace_lookup):
    fail_workspace_lookup(KeyError("bug"))
    with pytest.raises(KeyError, match="bug"):
        run_cli(["study"])
