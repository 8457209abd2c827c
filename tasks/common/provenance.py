"""Identify the version of the source code that produced a run."""

import hashlib
import json
import subprocess
from collections.abc import Iterable
from functools import cache
from importlib.metadata import Distribution, distribution
from pathlib import Path

SOURCE_ROOT = Path(__file__).parents[2]
PACKAGE_NAMES = ("plantmodels", "tasks", "flows", "plantlab")
# Relative to `plantmodels`.
TRAINING_CODE_PATTERNS = (
    "config.py",
    "common/gpu_memory.py",
    "common/hardware.py",
    "data/*.py",
    "data/splitting/overlays.py",
    "kernels/**/*.py",
    "networks/**/*.py",
    "training/**/*.py",
)


def get_source_directories() -> list[Path]:
    """Return the directory of each of the project's top-level packages."""
    return [SOURCE_ROOT / name for name in PACKAGE_NAMES]


@cache
def compute_training_code_hash() -> str:
    """Return a hash of the source files that determine what a run learns."""
    package_directory = SOURCE_ROOT / "plantmodels"
    return _hash_files(
        path for pattern in TRAINING_CODE_PATTERNS for path in package_directory.glob(pattern)
    )


@cache
def get_code_version_tags() -> dict[str, str]:
    """Return MLflow tags with the release, a hash of the source, and the git commit if known.

    The hash distinguishes uncommitted edits.
    """
    installed_package = distribution("plantlab")
    source_hash = _hash_files(
        path for directory in get_source_directories() for path in directory.rglob("*.py")
    )
    tags = {"code_version": f"{installed_package.version}+{source_hash}"}
    commit = _find_git_commit(installed_package)
    if commit:
        tags["mlflow.source.git.commit"] = commit
    return tags


def _find_git_commit(installed_package: Distribution) -> str | None:
    """Return the commit of the source checkout, or else the one that pip installed from."""
    if (SOURCE_ROOT / ".git").exists():
        command = ["git", "-C", str(SOURCE_ROOT), "rev-parse", "--verify", "--quiet", "HEAD"]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    origin = json.loads(installed_package.read_text("direct_url.json") or "{}")
    return origin.get("vcs_info", {}).get("commit_id")


def _hash_files(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in sorted(paths):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:10]
