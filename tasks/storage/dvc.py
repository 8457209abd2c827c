"""The DVC client. It runs DVC's command line, since `dvc.api` cannot commit or push."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from plantmodels.common.errors import DISK_FULL_MESSAGE, InfrastructureError, PlantlabError
from plantmodels.data.history import read_index
from tasks.common.workspace import Workspace
from tasks.config.parsing import parse_yaml
from tasks.storage.dataset_identity import load_sync_state, write_dataset_id

DVC_COMMAND = (sys.executable, "-P", "-m", "dvc", "--wait-for-lock")
DATASET_STAGE = "ingest"
DEFAULT_CONFIG = """\
[core]
    analytics = false
    check_update = false
    remote = local
['remote "local"']
    url = ../.plantlab/remote
"""


class DvcError(PlantlabError):
    """A `dvc` command failed."""


class DatasetPushError(InfrastructureError):
    """The remote did not receive the dataset. Its versions are intact in the workspace."""


def create_push_error(cause: Exception) -> DatasetPushError:
    """Return the error for a push that failed with `cause`."""
    return DatasetPushError(
        f"{str(cause).rstrip('.')}. The dataset's versions are safe in this workspace; run the "
        "command again once the remote works."
    )


def initialize_repository(workspace: Workspace) -> None:
    """Initialize git and DVC where they are missing. Nothing is committed."""
    root = workspace.root
    if (root / ".dvc").is_dir():
        return
    if not shutil.which("git"):
        raise PlantlabError("git is not installed, and DVC needs it; install git.")
    # Status 1 means inside a repository, and not ignored by it.
    if _run_command(root, "git", "check-ignore", "--quiet", "dvc.yaml").returncode != 1:
        _run_command(root, "git", "init", "--quiet").check_returncode()
    init_options = [] if (root / ".git").exists() else ["--subdir"]
    _run_dvc(root, "init", *init_options)
    (root / ".dvc" / "config").write_text(DEFAULT_CONFIG)
    with (root / ".dvcignore").open("a") as ignore_file:
        ignore_file.write(".plantlab/\n*.partial\n")
    # `git clean` deletes `.dvc` from a workspace that was never committed.
    dataset_id = read_index(workspace.dataset_directory / "index.json").dataset_id
    write_dataset_id(workspace, dataset_id or load_sync_state(workspace).dataset_id)
    # `dvc init` has staged its empty versions, which `git checkout -- .` would restore.
    _run_command(root, "git", "add", ".dvc", ".dvcignore")


def is_inside_stage() -> bool:
    """Return whether `dvc repro` runs this command. It then records the outputs itself."""
    return "DVC_STAGE" in os.environ


def get_s3_remote_options(workspace: Workspace) -> dict[str, str] | None:
    """Return the options of the default remote, or None unless that is on S3."""
    from tasks.storage.dvc_config import load_dvc_config  # imports DVC, which `init` need not

    remote = load_dvc_config(workspace).default_remote
    if not remote or not remote.url.startswith("s3://"):
        return None
    return {name: str(value) for name, value in remote.options.items() if value is not None}


def read_lock_entry(workspace: Workspace) -> dict[str, Any]:
    """Return the dataset's entry in `dvc.lock`; empty if there is none."""
    lock_path = workspace.root / "dvc.lock"
    if not lock_path.exists():
        return {}
    if "\n<<<<<<< " in lock_path.read_text():
        raise PlantlabError(
            "dvc.lock has a merge conflict; run `git checkout --theirs dvc.lock`. The next "
            "plantlab command merges both sides' dataset versions."
        )
    stages = (parse_yaml(lock_path, lock_path.name) or {}).get("stages", {})
    outputs = stages.get(DATASET_STAGE, {}).get("outs", [])
    return outputs[0] if outputs else {}


def commit_dataset(workspace: Workspace, keep_lock_file: bool = False) -> None:
    """Copy the dataset into DVC's cache and, unless `keep_lock_file`, record it in `dvc.lock`."""
    lock_path = workspace.root / "dvc.lock"
    # DVC rewrites its lock file in place, which a full disk would leave truncated.
    backup_path = None
    if lock_path.exists():
        backup_path = shutil.copy(lock_path, workspace.get_state_directory("locks"))
    should_restore = True
    try:
        # Relinking would remove each file from the dataset for a moment.
        _run_dvc(workspace.root, "commit", "--force", "--no-relink", DATASET_STAGE)
        should_restore = keep_lock_file
    finally:
        if should_restore and backup_path:
            shutil.move(backup_path, lock_path)
        elif should_restore:
            lock_path.unlink(missing_ok=True)


def push_dataset(workspace: Workspace) -> None:
    """Upload the objects that `dvc.lock` records. Raises `DatasetPushError` if that fails."""
    try:
        _run_dvc(workspace.root, "push", DATASET_STAGE)
    except DvcError as error:
        raise create_push_error(error) from error


def fetch_dataset(workspace: Workspace) -> None:
    """Download the objects that `dvc.lock` records into DVC's cache."""
    _run_dvc(workspace.root, "fetch", DATASET_STAGE)


def _run_dvc(directory: Path, subcommand: str, *arguments: str) -> None:
    result = _run_command(directory, *DVC_COMMAND, subcommand, *arguments)
    error_output = " ".join(result.stderr.split())
    if "No space left" in error_output:
        raise PlantlabError(DISK_FULL_MESSAGE)
    # `dvc commit` reports a file that it could not store, and still exits with 0.
    if result.returncode != 0 or "ERROR:" in error_output:
        raise DvcError(f"`dvc {subcommand}` failed: {error_output}")


def _run_command(directory: Path, *command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
