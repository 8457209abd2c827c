"""A workspace: a directory with `params.yaml` and `dvc.yaml`, and the paths inside it."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from plantmodels.common.errors import PlantlabError

WORKSPACE_VARIABLE = "PLANTLAB_WORKSPACE"
REQUIRED_FILE_NAMES = ("params.yaml", "dvc.yaml")
STATE_DIRECTORY_NAME = ".plantlab"
STATE_DIRECTORY_MODE = 0o700  # it holds passwords
GITIGNORE_PATTERNS = (
    "/.plantlab/",
    "/dataset-versions",
    "/photos/",
    "/inbox/",
    "/review/",
    "/exports/",
    "/prefect.toml",
    "/dvc_plots/",
    "/data-report.html",
)
PROTECTED_DIRECTORY_NAMES = (STATE_DIRECTORY_NAME, "inbox", "review")


@dataclass(frozen=True)
class Workspace:
    """The paths of one workspace."""

    root: Path

    @classmethod
    def find(cls) -> "Workspace":
        """Return the workspace in `PLANTLAB_WORKSPACE`, or the nearest enclosing one."""
        configured_root = os.environ.get(WORKSPACE_VARIABLE)
        if configured_root:
            candidates = [Path(configured_root).resolve()]
        else:
            candidates = [Path.cwd(), *Path.cwd().parents]
        for directory in candidates:
            if all((directory / name).is_file() for name in REQUIRED_FILE_NAMES):
                workspace = cls(directory)
                workspace.protect_from_git_clean()
                return workspace
        location = f"{configured_root} ({WORKSPACE_VARIABLE})" if configured_root else Path.cwd()
        raise PlantlabError(f"{location} is not a workspace; create one with `plantlab init`.")

    @classmethod
    def create(cls, directory: Path) -> "Workspace":
        """Create the missing files of a workspace in `directory`, overwriting nothing."""
        if directory.exists() and not directory.is_dir():
            raise PlantlabError(f"{directory} is a file; name a directory.")
        workspace = cls(directory.resolve())
        existing_names = [name for name in REQUIRED_FILE_NAMES if (workspace.root / name).exists()]
        if len(existing_names) == 1:
            raise PlantlabError(
                f"{directory} already has a {existing_names[0]} of another project; "
                "name another directory."
            )
        workspace.inbox_directory.mkdir(parents=True, exist_ok=True)
        if not existing_names:
            workspace._copy_templates()
        workspace._extend_gitignore()
        workspace.protect_from_git_clean()
        return workspace

    @property
    def params_path(self) -> Path:
        return self.root / "params.yaml"

    @property
    def dataset_directory(self) -> Path:
        # Not `dataset` or `results`, since users have their own directories with those names.
        return self.root / "dataset-versions"

    @property
    def sweep_results_directory(self) -> Path:
        return self.root / "sweep-results"

    @property
    def study_results_directory(self) -> Path:
        return self.root / "study-results"

    @property
    def review_directory(self) -> Path:
        return self.root / "review"

    @property
    def review_images_directory(self) -> Path:
        return self.review_directory / "photos"

    @property
    def inbox_directory(self) -> Path:
        return self.root / "inbox"

    def get_state_directory(self, name: str) -> Path:
        """Return `.plantlab/<name>`, creating it if necessary."""
        state_root = self.root / STATE_DIRECTORY_NAME
        state_root.mkdir(mode=STATE_DIRECTORY_MODE, exist_ok=True)
        directory = state_root / name
        directory.mkdir(exist_ok=True)
        return directory

    def protect_from_git_clean(self) -> None:
        """Make each irreplaceable directory an empty git repository, which `git clean -x` skips."""
        with suppress(OSError):  # a read-only workspace, or one without `.gitignore`
            ignored_patterns = (self.root / ".gitignore").read_text().splitlines()
            for name in PROTECTED_DIRECTORY_NAMES:
                # `git add` would fail on a nested repository that is not ignored.
                if f"/{name}/" in ignored_patterns:
                    mode = STATE_DIRECTORY_MODE if name == STATE_DIRECTORY_NAME else 0o777
                    _create_empty_repository(self.root / name, mode)

    def _copy_templates(self) -> None:
        # A name of its own separates the workspace from others on a shared MLflow server.
        name = re.sub(r"[^\w-]+", "-", self.root.name, flags=re.ASCII).strip("-") or "plantlab"
        for file_name in REQUIRED_FILE_NAMES:
            template = (files("tasks.common") / "template" / file_name).read_text("utf-8")
            text = re.sub(r"(?m)^name: \S+", f'name: "{name}"', template)
            (self.root / file_name).write_text(text, "utf-8")

    def _extend_gitignore(self) -> None:
        with (self.root / ".gitignore").open("a+") as file:
            file.seek(0)
            existing_lines = file.read().splitlines()
            missing_patterns = [line for line in GITIGNORE_PATTERNS if line not in existing_lines]
            if missing_patterns and existing_lines:
                file.write("\n")
            file.writelines(f"{pattern}\n" for pattern in missing_patterns)


def _create_empty_repository(directory: Path, mode: int) -> None:
    """Create the minimal `.git` that git recognizes as a repository, unless one exists."""
    git_directory = directory / ".git"
    if (git_directory / "HEAD").exists():
        return
    directory.mkdir(mode, exist_ok=True)
    for name in ("objects", "refs"):
        (git_directory / name).mkdir(parents=True, exist_ok=True)
    (git_directory / "HEAD").write_text("ref: refs/heads/main\n")
