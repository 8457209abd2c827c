"""Find and hash the source files of a factory, and keep snapshots of them. Nothing is imported.

A model records its code's hash. After the user has edited that code, the model still loads from
`network-code/<hash>`, in the workspace's state or in a directory of `sys.path`. Ray's workers and
an MLflow model have the latter.
"""

import ast
import hashlib
import os
import sys
from dataclasses import dataclass
from functools import cached_property, lru_cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from plantmodels.common.files import write_atomically

ROOT_VARIABLE = "PLANTLAB_NETWORK_ROOT"  # a directory that is searched before `sys.path`
SNAPSHOT_PARENT_VARIABLE = "PLANTLAB_NETWORK_SNAPSHOTS"  # the parent of SNAPSHOT_DIRECTORY_NAME
SNAPSHOT_DIRECTORY_NAME = "network-code"
INSTALLATION_DIRECTORY_NAMES = {"site-packages", "dist-packages"}
MAX_INSTALLED_SNAPSHOT_BYTES = 1_000_000  # a larger package is a library, such as torchvision
# A workspace may be a clone of plantlab. In an MLflow model, this package's name has a suffix.
EXCLUDED_MODULE_NAMES = sys.stdlib_module_names | {
    *(__name__.partition(".")[0].partition("_")[0], "tasks", "flows", "plantlab", "__main__")
}


@dataclass(frozen=True)
class Source:
    """The Python files of a top-level module, and of those beside it that it imports."""

    root: Path
    files: dict[str, bytes]  # by path, relative to `root`

    @cached_property
    def code_hash(self) -> str:
        """A hash of `files`, which is independent of `root`."""
        digest = hashlib.sha256()
        for path, content in sorted(self.files.items()):
            digest.update(f"{path}\0{len(content)}\0".encode() + content)
        return digest.hexdigest()[:20]

    @property
    def module_names(self) -> set[str]:
        """The top-level modules and packages in `files`."""
        return {path.partition("/")[0].removesuffix(".py") for path in self.files}

    @property
    def is_installed(self) -> bool:
        """Whether this is an installed package, other than an editable one."""
        return self.root.name in INSTALLATION_DIRECTORY_NAMES

    def save_snapshot(self, parent_directory: Path) -> None:
        """Write `files` under `parent_directory`, unless they are an installed library."""
        if self.is_installed and sum(map(len, self.files.values())) > MAX_INSTALLED_SNAPSHOT_BYTES:
            return
        for relative_path, content in self.files.items():
            path = parent_directory / SNAPSHOT_DIRECTORY_NAME / self.code_hash / relative_path
            if not path.is_file() or path.read_bytes() != content:
                with write_atomically(path) as temporary_path:
                    temporary_path.write_bytes(content)


def find_source(module_name: str, code_hash: str | None = None) -> Source | None:
    """Return the source of `module_name` that has `code_hash`, or else its current one, if any."""
    package_name = module_name.partition(".")[0]
    current_source = _find_current_source(package_name)
    if code_hash is None or (current_source and current_source.code_hash == code_hash):
        return current_source
    for directory in filter(None, [os.environ.get(SNAPSHOT_PARENT_VARIABLE), *sys.path]):
        # `code_hash` comes from a stored model, and could be a path.
        for snapshot_directory in Path(directory).glob(f"{SNAPSHOT_DIRECTORY_NAME}/*"):
            if snapshot_directory.name == code_hash:
                snapshot = _read_source(snapshot_directory, package_name)
                if snapshot and snapshot.code_hash == code_hash:
                    return snapshot
    return current_source


def _find_current_source(package_name: str) -> Source | None:
    if package_name in EXCLUDED_MODULE_NAMES:
        return None
    root = os.environ.get(ROOT_VARIABLE)
    source = _read_source(Path(root), package_name) if root else None
    if source:
        return source
    spec = find_spec(package_name)
    if spec is None:
        return None
    location = next(iter(spec.submodule_search_locations or ()), spec.origin)
    return _read_source(Path(location).parent, package_name) if location else None


def _read_source(root: Path, package_name: str) -> Source | None:
    files: dict[str, bytes] = {}
    pending_names = [package_name]
    visited_names = set(EXCLUDED_MODULE_NAMES)
    while pending_names:
        name = pending_names.pop()
        if name in visited_names:
            continue
        visited_names.add(name)
        for path in _list_module_files(root, name):
            content = path.read_bytes()
            files[path.relative_to(root).as_posix()] = content
            if root.name not in INSTALLATION_DIRECTORY_NAMES:
                pending_names += _list_imported_names(content)
    return Source(root, files) if files else None


def _list_module_files(root: Path, name: str) -> list[Path]:
    """Return the Python files that `import name` may run, with `root` first in `sys.path`."""
    directory = root / name
    if not (directory / "__init__.py").is_file():
        if (root / f"{name}.py").is_file():
            return [root / f"{name}.py"]
        other_spec = PathFinder.find_spec(name) if directory.is_dir() else None
        if other_spec and other_spec.origin:  # a regular module precedes a namespace package
            return []
    return [
        path
        for path in directory.rglob("*.py")
        # This leaves out hidden directories, such as Jupyter's checkpoints.
        if all(map(str.isidentifier, path.relative_to(root).with_suffix("").parts))
    ]


@lru_cache(maxsize=1024)
def _list_imported_names(content: bytes) -> list[str]:
    """Return the top-level names of the absolute imports in a source file."""
    try:
        tree = ast.parse(content)
    except (SyntaxError, ValueError):  # the import reports it, if the file is used
        return []
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    return [name.partition(".")[0] for name in names]
