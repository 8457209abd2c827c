"""The names of objects in DVC's cache and remotes. Ray workers use this without importing DVC."""

import hashlib
from functools import partial
from pathlib import Path


def get_object_path(root: str | Path, md5: str) -> str:
    """Return the path of the object with hash `md5` in the cache or remote at `root`."""
    return f"{root}/files/md5/{md5[:2]}/{md5[2:]}"


def compute_md5(path: Path) -> str:
    """Return the hash by which DVC names the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, partial(hashlib.md5, usedforsecurity=False)).hexdigest()
