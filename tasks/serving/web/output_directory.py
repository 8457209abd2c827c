"""Write a web export in place of an earlier one, and leave every other file unchanged."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from plantmodels.common.errors import PlantlabError
from plantmodels.common.files import (
    validate_empty_directory,
    validate_format_version,
    write_atomically,
)

INVENTORY_FILENAME = "plantlab-files.json"
FORMAT_VERSION = 1

Inventory = set[tuple[str, str]]  # the relative path and the SHA-256 of each file that was exported


def validate_output_directory(directory: Path) -> None:
    """Raise `PlantlabError` unless `directory` is absent, empty or a web export."""
    _read_inventory(directory)


def write_files(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write `files` in order under `directory`, and delete the rest of its earlier export.

    Raises:
        PlantlabError: before any change, if a file to replace is not as an export wrote it.
    """
    old_inventory = _read_inventory(directory)
    new_inventory = {(name, hashlib.sha256(data).hexdigest()) for name, data in files.items()}
    known_files = old_inventory | new_inventory
    for name in files:
        path = directory / name
        if path.exists() and (name, _hash_file(path)) not in known_files:
            raise PlantlabError(
                f"{path} was edited or is not part of the earlier export, and this one would "
                "replace it; move it away, or name a new or empty directory."
            )
    _write_inventory(directory, known_files)  # so that an interrupted export can be replaced too
    for name, data in files.items():
        with write_atomically(directory / name) as temporary_path:
            temporary_path.write_bytes(data)
    for name, sha256 in old_inventory:
        path = directory / name
        is_inside = path.resolve().is_relative_to(directory.resolve())
        if name not in files and is_inside and _hash_file(path) == sha256:
            path.unlink()
    _write_inventory(directory, new_inventory)


def _hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else ""


def _read_inventory(directory: Path) -> Inventory:
    path = directory / INVENTORY_FILENAME
    if not path.is_file():
        validate_empty_directory(directory)
        return set()
    try:
        values = json.loads(path.read_bytes())
        validate_format_version(values["format"], FORMAT_VERSION, path)
        return {(str(entry["path"]), entry["sha256"]) for entry in values["files"]}
    except (ValueError, KeyError, TypeError) as error:
        raise PlantlabError(
            f"{path} is damaged ({error!r}); name a new or empty directory."
        ) from error


def _write_inventory(directory: Path, inventory: Iterable[tuple[str, str]]) -> None:
    entries = [{"path": name, "sha256": sha256} for name, sha256 in sorted(inventory)]
    with write_atomically(directory / INVENTORY_FILENAME) as temporary_path:
        temporary_path.write_text(json.dumps({"format": FORMAT_VERSION, "files": entries}) + "\n")
