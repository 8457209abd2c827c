import json
import socket
from contextlib import suppress

import pytest

from plantmodels.common.errors import PlantlabError
from tasks.common import progress
from tasks.common.progress import FlowProgress, set_remaining_seconds, update_progress
from tasks.common.workspace import WORKSPACE_VARIABLE, Workspace
from tasks.services import endpoints
from tasks.services.flow_status import describe_flow_status, list_current_flows, track_progress
from tests.support.waiting import wait_until


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "UPDATE_INTERVAL_SECONDS", 0.01)
    workspace = Workspace.create(tmp_path / "leaves")
    monkeypatch.setenv(WORKSPACE_VARIABLE, str(workspace.root))
    return workspace


def describe_flows(workspace):
    return "\n".join(map(describe_flow_status, list_current_flows(workspace)))


@track_progress
def sweep(action=lambda: None):
    update_progress(step="search", parent_run_id="abc")
    action()


def test_running_flow_shows_its_step_and_time_left(workspace):
    def wait_for_status():
        update_progress(detail="ea-hfa #2 at 50%")
        set_remaining_seconds(600)
        wait_until(lambda: "10 min left" in describe_flows(workspace))
        assert "search (ea-hfa #2 at 50%)" in describe_flows(workspace)

    sweep(wait_for_status)

    assert "sweep finished after" in describe_flows(workspace)


@pytest.mark.parametrize(
    ("error", "expected_text"),
    [
        (PlantlabError("lr is too high."), "in the step 'search'. lr is too high."),
        (OSError("https://user:secret@host"), "OSError: https://host"),
        (KeyboardInterrupt(), "sweep interrupted"),
    ],
)
def test_failed_flow_shows_its_cause(workspace, error, expected_text):
    def raise_error():
        raise error

    with suppress(type(error)):
        sweep(raise_error)

    assert expected_text in describe_flows(workspace)


def test_killed_flow_is_interrupted(workspace):
    sweep()
    (path,) = workspace.root.glob(".plantlab/status/*")
    contents = json.loads(path.read_text())
    path.write_text(json.dumps(contents | {"outcome": "running", "process": [1, 0]}))

    assert "sweep interrupted" in describe_flows(workspace)


def test_idle_poll_does_not_hide_the_last_flow(workspace):
    @track_progress
    def retrain(parent_run_id):
        update_progress(parent_run_id=parent_run_id)

    sweep()
    retrain("abc")
    retrain("")

    (flow,) = list_current_flows(workspace)
    assert (flow.name, flow.progress.parent_run_id) == ("retrain", "abc")
    assert len(list(workspace.root.glob(".plantlab/status/*"))) == 1


def test_subflow_reports_as_its_parent(workspace):
    @track_progress
    def retrain():
        sweep()

    retrain()

    assert [flow.name for flow in list_current_flows(workspace)] == ["retrain"]


def test_silent_step_is_reported(workspace, monkeypatch, capsys):
    monkeypatch.setattr(progress, "MAX_SILENCE_SECONDS", 0.05)

    sweep(lambda: wait_until(lambda: "Working: search" in capsys.readouterr().err))


@pytest.mark.parametrize(("now", "expected"), [(125, 0.25), (200, None), (300, None)])
def test_fraction_is_unknown_once_the_estimate_has_passed(now, expected):
    assert FlowProgress(start_time=100, expected_end_time=200).get_fraction(now) == expected


def test_mlflow_link_skips_a_port_that_another_program_uses(workspace, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        used_port = listener.getsockname()[1]
        monkeypatch.setitem(endpoints.DEFAULT_PORTS, "mlflow", used_port)

        port = int(endpoints.get_mlflow_url(workspace).rpartition(":")[2])

    assert used_port < port < used_port + endpoints.FALLBACK_PORT_COUNT
