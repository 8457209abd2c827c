"""Record how the last poll ended, and format that for `plantlab status`."""

from datetime import UTC, datetime

import psutil

from plantmodels.common.errors import PlantlabError
from tasks.common.events import emit_event
from tasks.common.workspace import Workspace
from tasks.config.loader import load_workspace_name
from tasks.datasets.state_files import LAST_POLL, read_state_file, write_state_file
from tasks.services.endpoints import ServiceRecord

# These values are stored, and are part of event names.
RUNNING = "running"
NOTHING_NEW = "nothing-new"
TOO_FEW = "too-few"
HELD = "held"
PROMOTED = "promoted"
KEPT = "kept"
FAILED = "failed"
BUSY = "busy"  # never stored: another poll is running


class PollRecorder:
    """Writes the status of one poll to `poll.json`, and emits its Prefect event."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._drift_message = ""

    def record_drift(self, message: str) -> None:
        """Report `message` with the poll's final status, even if the poll later fails."""
        self._drift_message = message

    def record_status(self, status: str, message: str = "", notes: list[str] | None = None) -> None:
        """Save `status`. The previous notes, drift and training result stay unless replaced."""
        timestamp = datetime.now(UTC).isoformat(timespec="seconds")
        process = psutil.Process()
        state = read_state_file(self._workspace, LAST_POLL) | {
            "time": timestamp,
            "outcome": status,
            "message": message,
            "process": [process.pid, process.create_time()],
        }
        if notes is not None:
            state["notes"] = notes
        if self._drift_message:
            state["drift"] = {"time": timestamp, "message": self._drift_message}
        if status in (PROMOTED, KEPT):
            state["training"] = {"time": timestamp, "message": message}
        write_state_file(self._workspace, LAST_POLL, state)
        if status != RUNNING:
            payload = {
                "message": message,
                "notes": state.get("notes", []),
                "drift": self._drift_message,
            }
            emit_event(f"retrain.{status}", self._get_workspace_name(), payload)

    def _get_workspace_name(self) -> str:
        try:
            return load_workspace_name(self._workspace.params_path)
        except PlantlabError:  # the poll may have failed on these settings
            return self._workspace.root.name


def format_last_poll(workspace: Workspace) -> list[tuple[str, str]]:
    """Return the lines that describe the last poll, as pairs of a title and a text."""
    state = read_state_file(workspace, LAST_POLL)
    if not state:
        return [("Last poll", "none yet")]
    summary = f"{state['outcome']}. {state['message']}".rstrip(". ")
    pid, create_time = state["process"]
    if state["outcome"] == RUNNING and not ServiceRecord(pid, create_time, None).get_process():
        summary = "interrupted; the next poll picks it up"
    lines = [("Last poll", f"{state['time']}: {summary}.")]
    lines += [("", note) for note in state.get("notes", [])]
    for key, title in (("training", "Training"), ("drift", "Drift")):
        if key in state and state[key]["message"] != state["message"]:
            lines.append((title, f"{state[key]['time']}: {state[key]['message']}"))
    return lines
