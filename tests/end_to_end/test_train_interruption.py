"""`plantlab train`: stopped with Ctrl-C, then run again from an installed wheel."""

import signal
import site
import subprocess
import sys
import venv
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.flow_state import count_epochs, list_logged_steps
from tests.support.fork_server import STARTUP_DIRECTORY
from tests.support.process_utils import (
    IMPORT_LOG_VARIABLES,
    get_process_tree,
    parse_imported_packages,
    wait_for_exit,
)
from tests.support.workspace_harness import WorkspaceHarness

TRAIN_COMMAND = ("plantlab", "train", "--model=pltransformer")


@pytest.fixture(scope="module")
def wheel_environment(params_path, tmp_path_factory):
    """The directory of a virtual environment in which the project's wheel is installed."""
    directory = tmp_path_factory.mktemp("wheel")
    build_command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", directory]
    subprocess.run(build_command, cwd=params_path.parent, check=True, capture_output=True)
    environment_directory = directory / "venv"
    venv.create(environment_directory, symlinks=True)
    (wheel_path,) = directory.glob("*.whl")
    pip_command = [sys.executable, "-m", "pip", "--python", environment_directory / "bin/python"]
    subprocess.run([*pip_command, "install", "--no-deps", "--no-index", wheel_path], check=True)
    # This adds the dependencies but not the checkout: Python does not process the .pth files of a
    # directory that a .pth file adds.
    (site_packages,) = environment_directory.glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    return environment_directory


def use_environment(workspace, environment_directory):
    workspace.scripts_directory = environment_directory / "bin"
    workspace.variables["PYTHONPATH"] = None


@pytest.fixture(scope="module")
def interrupted(workspace_factory, fork_variables):
    """An untrained champion, and a second training that received SIGINT after two epochs."""
    workspace = workspace_factory.create_with_rejected_model()
    workspace.run("promote", 1)
    with workspace.start_process(*TRAIN_COMMAND, **fork_variables) as process:
        process.wait_until(lambda: count_epochs(workspace.root, "pltransformer") >= 2)
        process_tree = get_process_tree(process.pid)
        process.send_signal(signal.SIGINT)
        leaked_processes = wait_for_exit(process_tree, timeout_seconds=15)
    return SimpleNamespace(workspace=workspace, process=process, leaked_processes=leaked_processes)


@pytest.fixture(scope="module")
def resumed(interrupted, workspace_factory, wheel_environment, fork_variables):
    """With IMPORT_LOG_VARIABLES, the command starts from scratch and only its load check forks."""
    workspace = workspace_factory.copy_workspace(interrupted.workspace)
    use_environment(workspace, wheel_environment)
    variables = fork_variables | IMPORT_LOG_VARIABLES | {"PYTHONPATH": STARTUP_DIRECTORY}
    result = workspace.run_subprocess(*TRAIN_COMMAND, **variables)
    return SimpleNamespace(workspace=workspace, result=result)


def test_command_runs_from_the_wheel(empty_workspace, wheel_environment):
    use_environment(empty_workspace, wheel_environment)

    result = empty_workspace.run_subprocess("python", "-c", "import tasks; print(tasks.__file__)")

    assert Path(result.stdout).is_relative_to(wheel_environment)


def test_wheel_includes_the_workspace_template(tmp_path, wheel_environment):
    workspace = WorkspaceHarness(tmp_path)
    use_environment(workspace, wheel_environment)

    workspace.run_subprocess("plantlab", "init")

    assert "leakage" in workspace.run_subprocess("plantlab", "study", use_prefect=False).stdout


def test_ctrl_c_ends_every_process(interrupted):
    assert interrupted.leaked_processes == []


def test_ctrl_c_exits_with_an_error_code_and_no_traceback(interrupted):
    assert interrupted.process.returncode != 0
    assert "Traceback" not in interrupted.process.read_log()


def test_ctrl_c_cancels_the_run_and_its_parent(interrupted):
    runs = interrupted.workspace.search_runs("tags.outcome = 'cancelled'")

    assert sorted(run.data.tags["stage"] for run in runs) == ["single", "train"]


def test_same_command_continues_from_the_checkpoint(resumed):
    assert "epoch 5/6" in resumed.result.stderr  # the last epoch has no such line
    assert "epoch 1/6" not in resumed.result.stderr


def test_resumed_run_logs_every_epoch(resumed):
    run_id = resumed.workspace.get_model_version(2).run_id

    assert list_logged_steps(resumed.workspace.mlflow_client, run_id) == [1, 2, 3, 4, 5, 6]


def test_resumed_run_removes_its_checkpoint(interrupted, resumed):
    assert list(interrupted.workspace.root.glob(".plantlab/checkpoints/*"))
    assert not list(resumed.workspace.root.glob(".plantlab/checkpoints/*"))


def test_train_does_not_import_ray(resumed):
    imported_packages = parse_imported_packages(resumed.result.stderr)

    assert "torch" in imported_packages
    assert "ray" not in imported_packages


def test_better_challenger_replaces_the_champion(resumed):
    workspace = resumed.workspace

    assert workspace.get_model_version(2).tags["verdict_champion_outcome"] == "better"
    assert workspace.get_aliases() == {"champion": 2, "previous": 1, "best-pltransformer": 2}


def test_model_card_has_the_limits_the_gate_decision_and_the_domains(resumed):
    card = resumed.workspace.run("models", "champion").stdout

    assert "## Limits" in card
    assert "better on the gate" in card
    assert "| lab | " in card


def test_rollback_restores_both_aliases(resumed, workspace_factory):
    workspace = workspace_factory.copy_workspace(resumed.workspace)
    expected_aliases = workspace.get_aliases()
    workspace.run("promote", "previous")

    workspace.run("rollback")

    assert workspace.get_aliases() == expected_aliases
