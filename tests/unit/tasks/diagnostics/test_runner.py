from pathlib import Path

import psutil
import pytest

from plantlab.cli import run_cli
from tasks.common.workspace import Workspace
from tasks.diagnostics.redaction import redact_credentials
from tasks.diagnostics.results import CheckContext, Status
from tasks.diagnostics.runner import Check, run_checks


@pytest.fixture(autouse=True)
def expose_test_checks(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[4]))


def create_checks(*names):
    return [Check(name, f"tests.support.doctor_checks:{name}", "the remedy") for name in names]


def test_failures_hide_no_other_check_and_print_no_credential(tmp_path, monkeypatch, capfd):
    names = ("raise_unexpected_error", "kill_process", "raise_expected_error", "report_pid")
    monkeypatch.setattr("tasks.diagnostics.runner.CHECKS", create_checks(*names))
    monkeypatch.setenv("S3_TOKEN", "hunter2")
    monkeypatch.chdir(tmp_path)

    assert run_cli(["doctor"]) == 1

    output = capfd.readouterr()
    statuses, actual_names, messages = zip(
        *(line.split(maxsplit=2) for line in output.out.splitlines()), strict=True
    )
    assert actual_names == names
    assert statuses == ("FAIL", "FAIL", "FAIL", "ok")
    assert "(ConnectionError: https://host/x rejected ***); the remedy." in messages[0]
    assert "signal 9: driver fault); the remedy." in messages[1]
    assert messages[2] == "The cause; its remedy."
    assert output.err.startswith("3 of 4 checks failed.")


def test_timeout_ends_descendants_and_deletes_probe_files(tmp_path):
    checks = create_checks("hang_with_child_process", "report_pid")
    context = CheckContext(Workspace(tmp_path), timeout_seconds=5)

    child_result, timeout_result, next_result = (
        result for _, result in run_checks(checks, context)
    )

    assert "no result within 5 s" in timeout_result.message
    assert next_result.status is Status.PASSED
    child_pid = int(child_result.message)
    assert not psutil.pid_exists(child_pid) or psutil.Process(child_pid).status() == "zombie"
    assert not (tmp_path / "probe").exists()


def test_workspace_checks_are_skipped_outside_a_workspace(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run_cli(["doctor", "settings", "dvc-remote"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["skip", "skip"]
    assert list(tmp_path.iterdir()) == []


def test_unknown_check_is_rejected(capsys):
    assert run_cli(["doctor", "ncl"]) == 1
    assert "did you mean 'nccl'" in capsys.readouterr().err


def test_secret_options_of_a_remote_are_redacted():
    options = {"secret_access_key": "a/b+c", "region": "eu-west-1"}
    assert redact_credentials("key=a/b+c in eu-west-1", options) == "key=*** in eu-west-1"
