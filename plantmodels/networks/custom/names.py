"""The names that refer to code, and which of them this process may import.

The allowed names are environment variables, so that subprocesses and the copy of this package in
an MLflow model share them.
"""

import os
import re
import sys
from functools import cache

from plantmodels.common.errors import PlantlabError

ENTRY_POINT_GROUP = "plantlab.networks"
ALLOWED_NAMES_VARIABLE = "PLANTLAB_NETWORKS"  # comma-separated
WORKSPACE_NAMES_VARIABLE = "PLANTLAB_WORKSPACE_NETWORKS"  # likewise, for the workspace in use
_IDENTIFIER = r"[A-Za-z_][A-Za-z0-9_]*"
IMPORT_PATH_PATTERN = re.compile(rf"{_IDENTIFIER}(\.{_IDENTIFIER})*:{_IDENTIFIER}")
ENTRY_POINT_NAME_PATTERN = re.compile(r"[\w-]+")


def allow_network(name: str, *, variable: str = ALLOWED_NAMES_VARIABLE) -> None:
    """Let this process and its subprocesses import the network `name`, a `module:factory`.

    Call it only with a name that the user has given, never with one from a stored file. Any other
    kind of name needs no permission, and is ignored.
    """
    allowed_names = _read_names(variable)
    if IMPORT_PATH_PATTERN.fullmatch(name) and name not in allowed_names:
        os.environ[variable] = ",".join([*allowed_names, name])


def allow_in_workspace(name: str) -> None:
    """Like `allow_network`, but only until this process turns to another workspace."""
    allow_network(name, variable=WORKSPACE_NAMES_VARIABLE)


def refers_to_code(name: str) -> bool:
    """Return whether `name` is written as an import path, or is an installed entry point."""
    if ":" in name:
        return True
    return bool(ENTRY_POINT_NAME_PATTERN.fullmatch(name)) and name in list_entry_points()


def list_entry_points() -> dict[str, set[str]]:
    """Return the import paths of the installed networks, by name. This imports none of them."""
    return _scan_entry_points(tuple(sys.path))


def resolve_import_path(name: str) -> str:
    """Return the `module:factory` of the network `name`, if this process may import it."""
    if ":" not in name:
        import_path, *other_paths = sorted(list_entry_points()[name])
        if other_paths:
            raise PlantlabError(
                f"The entry point '{name}' is both {import_path} and {other_paths[0]}; "
                "uninstall one of them, or use its import path as the name."
            )
        return import_path
    if not IMPORT_PATH_PATTERN.fullmatch(name):
        raise PlantlabError(
            f"There is no network called {name!r}; write your own as module:factory, such as "
            "my_package.models:create_network, without a directory or '.py'."
        )
    allowed_names = [*_read_names(ALLOWED_NAMES_VARIABLE), *_read_names(WORKSPACE_NAMES_VARIABLE)]
    if name not in allowed_names and not any(
        name in paths for paths in list_entry_points().values()
    ):
        raise PlantlabError(
            f"The network '{name}' is Python code that your settings do not name, so it was not "
            f"imported. If you trust it, add `{name}: {{}}` under `networks` in params.yaml, or "
            f"set {ALLOWED_NAMES_VARIABLE}={name}."
        )
    return name


def _read_names(variable: str) -> list[str]:
    return os.environ.get(variable, "").replace(",", " ").split()


@cache
def _scan_entry_points(_import_paths: tuple[str, ...]) -> dict[str, set[str]]:
    from importlib.metadata import entry_points

    import_paths: dict[str, set[str]] = {}
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        import_path = f"{entry_point.module}:{entry_point.attr or ''}"
        import_paths.setdefault(entry_point.name, set()).add(import_path)
    return import_paths
