"""Open a workspace, and convert the API's arguments."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from plantmodels.common.errors import PlantlabError
from tasks.common.workspace import REQUIRED_FILE_NAMES, Workspace

Location = str | os.PathLike[str]
WorkspaceLike = Workspace | Location | None
Overrides = Mapping[str, Any] | Sequence[str]


def open_workspace(directory: WorkspaceLike = None, *, create: bool = False) -> Workspace:
    """Return the workspace in `directory`.

    Args:
        directory: By default, `PLANTLAB_WORKSPACE` or the nearest workspace that encloses the
            current directory.
        create: Create the files that it lacks, as `plantlab init` does. Nothing is overwritten.

    Raises:
        PlantlabError: `directory` is not a workspace, and `create` is false.
    """
    if isinstance(directory, Workspace):
        return directory
    if create:
        from tasks.storage import dvc

        workspace = Workspace.create(Path(directory or ".").expanduser())
        dvc.initialize_repository(workspace)
        return workspace
    if not directory:
        return Workspace.find()
    root = Path(directory).expanduser().resolve()
    if not all((root / name).is_file() for name in REQUIRED_FILE_NAMES):
        raise PlantlabError(
            f"{root} is not a workspace; create one with `open_workspace(..., create=True)`."
        )
    workspace = Workspace(root)
    workspace.protect_from_git_clean()
    return workspace


def resolve_location(location: Location | None) -> str | None:
    """Resolve a path against the current directory. An S3 URI is unchanged."""
    if not location:
        return None
    from tasks.datasets import locations

    return locations.resolve_location(os.fspath(location), Path.cwd())


def format_overrides(overrides: Overrides) -> list[str]:
    """Return `overrides` as the `key=value` strings of `--set`."""
    if isinstance(overrides, Mapping):
        return [f"{key}={json.dumps(value, default=_to_json)}" for key, value in overrides.items()]
    return [overrides] if isinstance(overrides, str) else list(overrides)


def _to_json(value: Any) -> Any:
    """Convert a NumPy number or array, or a path."""
    return value.tolist() if hasattr(value, "tolist") else os.fspath(value)
