"""Resolve a file name, path or URL from an annotation file to the files of a source."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from urllib.parse import unquote

from plantmodels.data.sources import IMAGE_SUFFIXES

# Label Studio stores an uploaded file under a random prefix.
UPLOAD_PATH_PATTERN = re.compile(r"(?:^|/)upload/(?:\d+/)?[0-9a-f]{8}-([^/]+)$")
UPLOAD_PREFIX_PATTERN = re.compile(r"^[0-9a-f]{8}-")
LOCAL_FILES_PREFIX = "/local-files/?d="


class PathIndex:
    """A set of POSIX paths, searchable by their trailing components."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = set(paths)
        self._paths_by_tail: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for path in sorted(self._paths):
            parts = split_normalized_path(path)
            for start in range(len(parts)):
                self._paths_by_tail[parts[start:]].append(path)

    def find_paths(self, reference: str, directory: str = "") -> list[str]:
        """Return the paths that end like `reference`, in any case, with or without a suffix.

        An exact match relative to `directory`, the annotation file's, takes precedence.
        """
        if directory and f"{directory}/{reference}" in self._paths:
            return [f"{directory}/{reference}"]
        paths = self._match_tail(reference)
        if paths:
            return paths
        # pandas turns 7 into 7.0
        if reference.endswith(".0") and reference[:-2].rpartition("/")[2].isdigit():
            return self._match_tail(reference[:-2])
        url_path = decode_url_path(reference)
        if url_path != reference:
            paths = self._match_tail(url_path)
            if paths:
                return paths
        upload_match = UPLOAD_PATH_PATTERN.search(url_path)
        if upload_match:
            return self._paths_by_upload_name.get(_get_upload_name(upload_match[1]), [])
        return []

    def find_paths_by_name(self, file_name: str) -> list[str]:
        """Return the paths that have `file_name` in any directory, case and image suffix."""
        return self._paths_by_tail.get(split_normalized_path(file_name), []) if file_name else []

    def find_paths_by_upload_name(self, file_name: str) -> list[str]:
        """Return the paths that Label Studio may store as `file_name`, with or without a suffix."""
        name = UPLOAD_PREFIX_PATTERN.sub("", file_name)
        if name == file_name:
            return []
        return self.find_paths_by_name(name) or [
            path
            for suffix in ("", *IMAGE_SUFFIXES)
            for path in self._paths_by_upload_name.get(_get_upload_name(name + suffix), ())
        ]

    def _match_tail(self, reference: str) -> list[str]:
        """Return the paths that end in `reference`, or else the longest that it ends in."""
        if reference in self._paths:
            return [reference]
        parts = split_normalized_path(reference)
        for start in range(len(parts)):
            # A reference may begin above the source's root, but must then match a whole path.
            matches = [
                path
                for path in self._paths_by_tail.get(parts[start:], ())
                if start == 0 or len(split_normalized_path(path)) == len(parts) - start
            ]
            if len(matches) == 1:
                return matches
            if matches:
                return _select_closest_names(matches, reference)
        return []

    @cached_property
    def _paths_by_upload_name(self) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for path in sorted(self._paths):
            paths[_get_upload_name(path.rpartition("/")[2])].append(path)
        return paths


def decode_url_path(text: str) -> str:
    """Return `text` without percent-encoding, and without a query string if it is a URL."""
    text = text.rpartition(LOCAL_FILES_PREFIX)[2]
    return unquote(text.partition("?")[0] if "://" in text else text)


def has_image_suffix(text: str) -> bool:
    """Return whether the path or URL `text` ends in an image suffix."""
    return "." in text and decode_url_path(text).lower().endswith(IMAGE_SUFFIXES)


def _select_closest_names(paths: list[str], reference: str) -> list[str]:
    """Prefer the `paths` with the exact file name of `reference`, then those in another case."""
    file_name = reference.replace("\\", "/").rpartition("/")[2]
    for normalize in (str, str.casefold):
        matches = [
            path for path in paths if normalize(path.rpartition("/")[2]) == normalize(file_name)
        ]
        if matches:
            return matches
    return paths


def _get_upload_name(file_name: str) -> str:
    """Return `file_name` as Label Studio sanitizes it, case-folded."""
    return re.sub(r"[^-\w.]", "", file_name.strip().replace(" ", "_")).casefold()


def split_normalized_path(path: str) -> tuple[str, ...]:
    """Return the case-folded components of `path`, without its image suffix."""
    *directories, name = path.replace("\\", "/").casefold().split("/")
    stem = name.rpartition(".")[0] if name.endswith(IMAGE_SUFFIXES) else name
    if stem.isdigit():  # a spreadsheet turns 007 into 7
        stem = stem.lstrip("0") or "0"
    return *(directory for directory in directories if directory not in ("", ".")), stem
