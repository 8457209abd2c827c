"""Detect a user's module that hides one of the top-level packages that plantlab installs."""

import sys
from importlib.util import find_spec
from pathlib import Path

PACKAGE_NAMES = ("flows", "plantmodels", "tasks")


def validate_package_names() -> None:
    """Raise `ImportError` if one of `PACKAGE_NAMES` would be imported from somewhere else."""
    installation_directory = Path(__file__).resolve().parents[1]
    for name in PACKAGE_NAMES:
        module = sys.modules.get(name)
        spec = module.__spec__ if module else find_spec(name)
        if spec is None:
            continue
        location = Path(spec.origin or next(iter(spec.submodule_search_locations or [name])))
        if location.name == "__init__.py":
            location = location.parent
        if location.resolve() != installation_directory / name:
            raise ImportError(
                f"{location} hides plantlab's own package '{name}', in "
                f"{installation_directory / name}. Rename yours, or move it into a package of "
                "your own. A directory with no __init__.py does not collide, and the `plantlab` "
                "command works in either case.",
                name=name,
                path=str(location),
            )
