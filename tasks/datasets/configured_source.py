"""Distinguish a `data.source` that has moved from one that this checkout never had."""

import hashlib
import os
from pathlib import Path

from plantmodels.common.errors import PlantlabError
from plantmodels.data.config import DEFAULT_SOURCE, DataConfig
from plantmodels.data.manifest import Manifest
from plantmodels.data.sources import format_path
from tasks.common.workspace import Workspace
from tasks.datasets.locations import is_s3_url, resolve_location


def is_configured_source(workspace: Workspace, config: DataConfig, location: str) -> bool:
    """Return whether the absolute `location` is `data.source`, however either is spelled."""
    if not config.source:
        return False
    configured_location = resolve_location(config.source, workspace.root)
    return _normalize_location(location) == _normalize_location(configured_location)


def record_source_read(workspace: Workspace, location: str) -> None:
    """Record that this checkout has read the source at `location`."""
    if not is_s3_url(location):
        marker_path = _get_marker_path(workspace, location)
        marker_path.parent.mkdir(parents=True, exist_ok=True)
        marker_path.touch()


def should_read_source(workspace: Workspace, config: DataConfig, manifest: Manifest) -> bool:
    """Return whether `data add` without arguments has a source to read.

    An absent source is skipped only if this checkout never read it, and it is the default or an
    origin of `manifest`: in a fresh clone, after `git clean`, or where images came through --data.
    Raises `PlantlabError` for any other absent source.
    """
    if not manifest.all_records:
        return True
    if not config.source:
        return False
    location = resolve_location(config.source, workspace.root)
    if is_s3_url(location) or Path(location).exists():
        return True
    is_default = Path(config.source) == Path(DEFAULT_SOURCE)
    is_known = is_default or _is_origin(config.source, location, manifest)
    if not is_known or _get_marker_path(workspace, location).exists():
        raise PlantlabError(
            f"data.source is {location}, which does not exist; in params.yaml, set it to where the "
            "photos are now, or to null if there are no more to add. The dataset is unchanged."
        )
    return False


def _is_origin(source: str, location: str, manifest: Manifest) -> bool:
    """Compare by suffix too: another clone resolved a relative `source` against its own root."""
    parts = [part for part in Path(source).parts if part not in ("..", "~")]
    suffix = format_path(Path("/", *parts))
    origins = {record.origin for record in manifest.all_records}
    if _normalize_location(location) in origins:
        return True
    return any(origin.endswith(suffix) for origin in origins)


def _get_marker_path(workspace: Workspace, location: str) -> Path:
    """Return a path that `git clean -x` deletes if, and only if, it deletes the source."""
    path = Path(os.path.normpath(location))
    name = hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
    if path.is_relative_to(workspace.root):
        return workspace.root / ".dvc" / "tmp" / "plantlab-sources" / name
    return workspace.get_state_directory("sources") / name


def _normalize_location(location: str) -> str:
    return location.rstrip("/") if is_s3_url(location) else format_path(Path(location).resolve())
