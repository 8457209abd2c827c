"""A cache of the hashes of a source's files, so that a later `add` reads only changed ones."""

import hashlib
import json
import time
from collections.abc import Mapping

from plantmodels.common.files import write_atomically
from plantmodels.data.sources import Source
from tasks.common.workspace import Workspace

LAYOUT_VERSION = 1  # part of the file's name, so that another layout is a cache miss
# A newer file could be written again within its file system's timestamp resolution.
MIN_FILE_AGE_SECONDS = 3


class SourceHashCache:
    """Maps a file to its SHA-256 while its path, fingerprint and arrival time are unchanged.

    Create it before any file of `source` is read.
    """

    def __init__(self, workspace: Workspace, source: Source) -> None:
        origin_hash = hashlib.sha256(source.origin.encode()).hexdigest()[:16]
        directory = workspace.get_state_directory("hashes")
        self._path = directory / f"{origin_hash}-{LAYOUT_VERSION}.json"
        max_arrival_time = time.time() - MIN_FILE_AGE_SECONDS
        self._keys_by_path = {
            path: f"{metadata.fingerprint} {metadata.arrival_time} {path}"
            for path, metadata in source.file_metadata.items()
            if 0 < metadata.arrival_time <= max_arrival_time  # it is 0 if `stat` failed
        }

    def load_hashes(self) -> dict[str, str]:
        """Return the hash of each unchanged file, by path."""
        hashes_by_key = json.loads(self._path.read_text()) if self._path.exists() else {}
        return {
            path: hashes_by_key[key]
            for path, key in self._keys_by_path.items()
            if key in hashes_by_key
        }

    def save_hashes(self, hashes_by_path: Mapping[str, str]) -> None:
        """Replace the source's entries with `hashes_by_path`."""
        hashes_by_key = {
            key: hashes_by_path[path]
            for path, key in self._keys_by_path.items()
            if path in hashes_by_path
        }
        with write_atomically(self._path) as temporary_path:
            temporary_path.write_text(json.dumps(hashes_by_key))
