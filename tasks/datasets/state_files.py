"""The JSON files in `.plantlab/retraining`, each of which is replaced atomically."""

import json
from pathlib import Path
from typing import Any

from plantmodels.common.files import validate_format_version, write_atomically
from tasks.common.workspace import Workspace

INGESTION_STATE = "inbox"
REVIEW_QUEUE = "review"
LAST_POLL = "poll"
QUEUED_IMAGES = "queued-images"
FORMAT_VERSIONS = {INGESTION_STATE: 2, REVIEW_QUEUE: 3, LAST_POLL: 1, QUEUED_IMAGES: 1}


def read_state_file(workspace: Workspace, name: str) -> dict[str, Any]:
    """Return the contents of the file `name` without its format number; empty if it is missing."""
    path = _get_path(workspace, name)
    if not path.exists():
        return {}
    contents = json.loads(path.read_text())
    validate_format_version(contents.pop("format"), FORMAT_VERSIONS[name], path)
    return contents


def write_state_file(workspace: Workspace, name: str, contents: dict[str, Any]) -> None:
    """Replace the file `name` with `contents` and the current format number."""
    with write_atomically(_get_path(workspace, name)) as temporary_path:
        temporary_path.write_text(json.dumps({"format": FORMAT_VERSIONS[name], **contents}))


def _get_path(workspace: Workspace, name: str) -> Path:
    return workspace.get_state_directory("retraining") / f"{name}.json"
