"""Check the files that a command is asked to write."""

import os
from pathlib import Path

from plantmodels.common.errors import PlantlabError


def validate_output_paths(
    output_paths: dict[str, Path | None], input_locations: dict[str, str | None]
) -> None:
    """Refuse, before any work, a path that cannot be written or that another option names."""
    options_by_path = {
        Path(location).resolve(): option for option, location in input_locations.items() if location
    }
    for option, path in output_paths.items():
        if path is None:
            continue
        if path.is_dir():
            raise PlantlabError(f"{option} is the directory {path}; name a file.")
        other_option = options_by_path.setdefault(path.resolve(), option)
        if other_option != option:
            raise PlantlabError(
                f"{option} would overwrite {path}, which is also {other_option}; name another file."
            )
        existing_path = next(entry for entry in (path, *path.resolve().parents) if entry.exists())
        is_below_file = existing_path != path and not existing_path.is_dir()
        if is_below_file or not os.access(existing_path, os.W_OK):
            raise PlantlabError(f"{option} {path} cannot be written; name another file.")
