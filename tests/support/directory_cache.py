"""Build costly directories once for all the xdist workers of a test run."""

import shutil

from filelock import FileLock


class DirectoryCache:
    """Named subdirectories of `root`, each built by the first process that requests it."""

    def __init__(self, root):
        self.root = root
        root.mkdir(parents=True, exist_ok=True)

    def get_or_build(self, name, build_directory):
        """Return the subdirectory `name`, calling `build_directory(path)` if it is incomplete."""
        directory = self.root / name
        completion_marker = self.root / f"{name}.complete"
        with FileLock(self.root / f"{name}.lock"):
            if not completion_marker.exists():
                shutil.rmtree(directory, ignore_errors=True)
                directory.mkdir()
                build_directory(directory)
                completion_marker.touch()
        return directory
