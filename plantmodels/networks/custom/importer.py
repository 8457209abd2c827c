"""Import a factory's modules apart from the process's own, so that several versions can coexist.

The gate runs the champion's version of the code beside the challenger's.
"""

import importlib
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from plantmodels.networks.custom.source import Source

_LOCK = threading.RLock()  # `sys.path` and `sys.modules` are shared by all threads


class IsolatedImporter:
    """Holds the modules that were imported from one `source`."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._modules: dict[str, ModuleType] = {}

    @contextmanager
    def activate_modules(self) -> Iterator[None]:
        """Resolve the source's module names to its own files, for the duration of the block."""
        if self._source.is_installed:
            yield
            return
        root = str(self._source.root)
        with _LOCK:
            outer_modules = self._remove_modules()
            sys.modules.update(self._modules)
            sys.path.insert(0, root)
            importlib.invalidate_caches()
            # Cached bytecode is reused after an edit within a second that keeps the file's size.
            outer_flag = sys.dont_write_bytecode
            sys.dont_write_bytecode = True
            try:
                yield
            finally:
                sys.dont_write_bytecode = outer_flag
                sys.path.remove(root)
                self._modules = self._remove_modules()
                sys.modules.update(outer_modules)

    def _remove_modules(self) -> dict[str, ModuleType]:
        package_names = self._source.module_names
        names = [name for name in list(sys.modules) if name.partition(".")[0] in package_names]
        return {name: sys.modules.pop(name) for name in names}
