"""The log files of the services that `plantlab up` starts."""

import time
from collections.abc import Iterator
from pathlib import Path

from tasks.common.formatting import ANSI_STYLE_PATTERN, remove_control_characters
from tasks.common.workspace import Workspace

POLL_INTERVAL_SECONDS = 0.3


def get_log_path(workspace: Workspace, service_name: str) -> Path:
    """Return the file that receives a service's output. Each start truncates it."""
    return workspace.get_state_directory("logs") / f"{service_name}.log"


def read_log_lines(path: Path, follow: bool) -> Iterator[str]:
    """Yield the lines of `path` without escape codes. With `follow`, wait for more forever."""
    with path.open("rb") as file:
        while True:
            position = file.tell()
            line = file.readline()
            if line.endswith(b"\n") or (line and not follow):
                text = line.decode(errors="replace").rstrip()
                yield remove_control_characters(ANSI_STYLE_PATTERN.sub("", text))
            elif not follow:
                return
            else:
                time.sleep(POLL_INTERVAL_SECONDS)
                is_truncated = path.stat().st_size < position
                file.seek(0 if is_truncated else position)
