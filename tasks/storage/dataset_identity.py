"""Which dataset a workspace uses, and where it has archived its versions."""

import json
import re
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from plantmodels.common.errors import PlantlabError
from plantmodels.common.files import validate_format_version, write_atomically
from tasks.common.workspace import Workspace

FORMAT_VERSION = 1


@dataclass
class SyncState:
    """The last reconciliation's result. It is in `.plantlab`, which git never resets."""

    dataset_id: str = ""
    # By dataset id, then by the key of a head: the options that locate the remote that has it.
    archived_heads: dict[str, dict[str, dict[str, str]]] = field(default_factory=dict)


def get_sync_state_path(workspace: Workspace) -> Path:
    """Return the path of the file that stores `SyncState`."""
    return workspace.get_state_directory("dataset") / "sync.json"


def load_sync_state(workspace: Workspace) -> SyncState:
    """Return the saved state; an empty one before the first reconciliation."""
    path = get_sync_state_path(workspace)
    if not path.exists():
        return SyncState()
    record = json.loads(path.read_text())
    validate_format_version(record["format"], FORMAT_VERSION, path)
    return SyncState(record["dataset_id"], record["archived_heads"])


def save_sync_state(workspace: Workspace, state: SyncState) -> None:
    """Save `state`, unless it is unchanged."""
    if state != load_sync_state(workspace):
        record = {"dataset_id": state.dataset_id, "archived_heads": state.archived_heads}
        with write_atomically(get_sync_state_path(workspace)) as temporary_path:
            temporary_path.write_text(json.dumps({"format": FORMAT_VERSION, **record}))


def read_dataset_id(workspace: Workspace) -> str:
    """Return the id in `.dvc/dataset-id`, which clones share through git; empty without it."""
    path = _get_id_path(workspace)
    dataset_id = path.read_text().strip() if path.exists() else ""
    if not re.fullmatch(r"[\w-]*", dataset_id):
        raise PlantlabError(
            f"{path} holds {dataset_id[:60]!r}, not one word; restore it with `git checkout`."
        )
    return dataset_id


def write_dataset_id(workspace: Workspace, dataset_id: str = "") -> None:
    """Write `dataset_id`, by default a new one, to `.dvc/dataset-id`."""
    _get_id_path(workspace).write_text(f"{dataset_id or uuid.uuid4().hex}\n")


def _get_id_path(workspace: Workspace) -> Path:
    return workspace.root / ".dvc" / "dataset-id"
