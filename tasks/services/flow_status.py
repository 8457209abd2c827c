"""Record the progress and the outcome of flows, and format them for `plantlab status`.

`.plantlab/status` has a JSON file for each running flow, and for the one that ended last.
"""

import json
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from functools import wraps
from pathlib import Path
from typing import ParamSpec, TypeVar

import psutil

from plantmodels.common.files import validate_format_version, write_atomically
from tasks.common.formatting import format_duration, format_error
from tasks.common.progress import FlowProgress, ProgressTracker, is_progress_tracked
from tasks.common.workspace import Workspace
from tasks.services.endpoints import ServiceRecord

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

FORMAT_VERSION = 1
STATUS_DIRECTORY = "status"
# These values are stored.
RUNNING = "running"
FINISHED = "finished"
FAILED = "failed"
INTERRUPTED = "interrupted"


@dataclass(frozen=True)
class FlowStatus:
    """One run of a flow. The field names are stored keys."""

    name: str
    outcome: str
    error: str
    update_time: float  # Unix time
    progress: FlowProgress


def track_progress(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Display and record the progress of the flow `function`. A subflow reports as its parent."""

    # A context manager as the decorator could not be pickled for a deployment's process.
    @wraps(function)
    def run_flow(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with _track_flow(function.__name__):
            return function(*args, **kwargs)

    return run_flow


@contextmanager
def _track_flow(name: str) -> Iterator[None]:
    if is_progress_tracked():
        yield
        return
    workspace = Workspace.find()
    path = workspace.get_state_directory(STATUS_DIRECTORY) / f"{uuid.uuid4().hex}.json"
    process = psutil.Process()

    def save_status(progress: FlowProgress, outcome: str = RUNNING, error: str = "") -> None:
        contents = asdict(FlowStatus(name, outcome, error, time.time(), progress))
        contents |= {"format": FORMAT_VERSION, "process": [process.pid, process.create_time()]}
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(contents))

    tracker = ProgressTracker(save_status)
    outcome, message = INTERRUPTED, ""
    try:
        with tracker.activate():
            yield
        outcome = FINISHED
    except Exception as error:
        outcome, message = FAILED, format_error(error)
        raise
    finally:
        with suppress(OSError):  # the disk may be full
            # A poll that trained nothing has no parent run, and would hide the last flow.
            if outcome == FINISHED and not tracker.progress.parent_run_id:
                path.unlink()
            else:
                save_status(tracker.progress, outcome, message)
                for other_path, status in _load_statuses(workspace).items():
                    if other_path != path and status.outcome != RUNNING:
                        other_path.unlink(missing_ok=True)


def list_current_flows(workspace: Workspace) -> list[FlowStatus]:
    """Return the running flows, or else the one that ended last."""
    statuses = sorted(_load_statuses(workspace).values(), key=lambda status: status.update_time)
    return [status for status in statuses if status.outcome == RUNNING] or statuses[-1:]


def _load_statuses(workspace: Workspace) -> dict[Path, FlowStatus]:
    statuses = {}
    for path in workspace.get_state_directory(STATUS_DIRECTORY).glob("*.json"):
        with suppress(FileNotFoundError):  # its flow has just deleted it
            statuses[path] = _load_status(path)
    return statuses


def _load_status(path: Path) -> FlowStatus:
    contents = json.loads(path.read_text())
    validate_format_version(contents.pop("format"), FORMAT_VERSION, path)
    pid, create_time = contents.pop("process")
    if contents["outcome"] == RUNNING and not ServiceRecord(pid, create_time, None).get_process():
        contents["outcome"] = INTERRUPTED
    return FlowStatus(**contents | {"progress": FlowProgress(**contents["progress"])})


def describe_flow_status(status: FlowStatus) -> str:
    """Return a sentence on the progress of `status`, or on how it ended."""
    progress = status.progress
    if status.outcome == RUNNING:
        now = time.time()
        fraction = progress.get_fraction(now)
        state = RUNNING if fraction is None else f"{fraction:.0%} done"
        return (
            f"{status.name} is {state}: {progress.describe_step()}; {progress.describe_time(now)}."
        )
    end_time = datetime.fromtimestamp(status.update_time, UTC).isoformat(timespec="seconds")
    duration = format_duration(status.update_time - progress.start_time)
    text = f"{end_time}: {status.name} {status.outcome} after {duration}"
    if status.outcome == FINISHED:
        return f"{text}."
    return f"{text}, in the step '{progress.step}'. {status.error}".rstrip()
