"""A shallow, sparse git checkout, which downloads selected directories in one checked transfer."""

import os
import re
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from plantmodels.common.errors import PlantlabError


@dataclass(frozen=True)
class SparseCheckout:
    """The latest commit of the repository at `url`, in `directory`."""

    url: str
    directory: Path

    @property
    def display_url(self) -> str:
        """The URL without any password."""
        return re.sub(r"//[^/]*@", "//", self.url)

    def clone_repository(self) -> None:
        """Download the directory tree, without the contents of any file."""
        self.directory.mkdir()
        self._run_git(
            "clone",
            "--depth=1",
            "--filter=blob:none",
            "--no-checkout",
            "--config=core.symlinks=false",  # a link could point to any file of this machine
            "--config=core.autocrlf=false",
            "--",
            self.url,
            ".",
        )

    def list_subdirectories(self, parents: Iterable[str]) -> list[str]:
        """Return the paths of the directories directly below `parents`."""
        prefixes = [f"{parent}/" for parent in parents]
        output = self._run_git("ls-tree", "-dz", "--name-only", "HEAD", *prefixes)
        return [path for path in output.split("\0") if path]

    def download_files(self, directories: Iterable[str], file_names: Iterable[str]) -> None:
        """Check out `directories`, and the files at any depth that have one of `file_names`."""
        patterns = [f"/{_escape_pattern(directory)}/" for directory in directories]
        self._run_git("sparse-checkout", "set", "--no-cone", *patterns, *file_names)
        self._run_git("checkout")

    def get_commit_hash(self) -> str:
        """Return the hash of the commit that was cloned."""
        return self._run_git("rev-parse", "HEAD").strip()

    def _run_git(self, *arguments: str) -> str:
        result = subprocess.run(
            ["git", *arguments],
            cwd=self.directory,
            env=os.environ | {"GIT_TERMINAL_PROMPT": "0"},
            capture_output=True,
            text=True,
            check=False,
        )
        if result.returncode != 0:
            last_line = result.stderr.strip().rpartition("\n")[2]
            cause = last_line.replace(self.url, self.display_url)
            raise PlantlabError(
                f"{self.display_url} could not be fetched ({cause}); check the connection, or "
                "use --from."
            )
        return result.stdout


def _escape_pattern(path: str) -> str:
    """Escape the characters that are special in a gitignore pattern."""
    return re.sub(r"([\\*?\[\]!# ])", r"\\\1", path)
