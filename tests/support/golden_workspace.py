"""The workspaces that commit 7e87027 wrote. The README in GOLDEN_DIRECTORY describes them."""

import tarfile
from pathlib import Path

GOLDEN_DIRECTORY = Path(__file__).parents[1] / "compatibility" / "release-7e87027"
SNAPSHOTS = ("sweep-killed-in-finalists", "sweep-killed-in-search", "train-killed")


def extract_golden_workspace(output_directory, snapshot="sweep-killed-in-finalists"):
    """Extract one of SNAPSHOTS below `output_directory`, and return the workspace's root."""
    with tarfile.open(GOLDEN_DIRECTORY / "workspaces.tar.xz") as archive:
        members = (member for member in archive if member.name.startswith(f"{snapshot}/"))
        archive.extractall(output_directory, members, filter="data")
    return (output_directory / snapshot).rename(output_directory / "golden")
