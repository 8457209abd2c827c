"""Find the photo that an annotation refers to, also among many photos with one file name."""

import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from plantmodels.common.iterables import group_by, group_by_keys
from plantmodels.data.exports.formats import ParsedFile
from plantmodels.data.exports.shapes import PhotoAnnotation
from plantmodels.data.exports.split_names import get_directory_split, parse_split_directory
from plantmodels.data.labels.paths import PathIndex, decode_url_path
from plantmodels.data.sources import format_path

MASK_DIRECTORY_PATTERN = re.compile(r"(?i)(^|/)(segmentation\w*|masks?)/")


class LookupResult(NamedTuple):
    """The photos that an annotation may describe; one if the evidence decides."""

    paths: list[str]
    is_prefix_stripped: bool = False  # whether they match only without an upload prefix


class PhotoLookup:
    """Resolves annotations to `photo_paths`. With `is_same_source`, the files are among them."""

    def __init__(self, photo_paths: Sequence[str], is_same_source: bool) -> None:
        self._paths = set(photo_paths)
        self._index = PathIndex(photo_paths)
        self._is_same_source = is_same_source
        self._find_by_reference = cache(self._index.find_paths)
        self._find_by_upload_name = cache(self._index.find_paths_by_upload_name)
        self._candidates: dict[tuple[object, ...], _Candidates] = {}

    def find_photos(self, file: ParsedFile, annotation: PhotoAnnotation) -> LookupResult:
        """Return the photos that `annotation`, which is in `file`, may describe."""
        directory, file_name = posixpath.split(file.path)
        reference = get_reference(annotation)
        photo_name = posixpath.basename(decode_url_path(reference))
        stem = posixpath.splitext(file_name if file.format.is_per_photo else photo_name)[0]
        queries: list[tuple[Callable[[str], list[str]], str]]
        if file.format.is_per_photo:
            # A photo is often renamed with its file, whose contents keep the former name.
            queries = [(self._index.find_paths_by_name, stem)]
        else:
            relative_path = f"{directory}/{reference}"
            is_relative = directory and relative_path in self._paths
            queries = [(self._find_by_reference, relative_path if is_relative else reference)]
        queries += [
            (self._index.find_paths_by_name, photo_name),
            (self._find_by_upload_name, stem if file.format.is_per_photo else photo_name),
        ]
        file_split = get_directory_split(file.path) if self._is_same_source else ""
        for find_paths, text in queries:
            paths = find_paths(text)
            if not paths:
                continue
            is_prefix_stripped = find_paths is self._find_by_upload_name
            if len(paths) == 1:
                return LookupResult(_filter_by_split(paths, file_split), is_prefix_stripped)
            key = (find_paths, text, file_split, annotation.split)
            if key not in self._candidates:
                paths = _filter_by_split(paths, file_split)
                self._candidates[key] = _Candidates(paths, annotation.split)
            words = split_path_words(f"{file.path}/{posixpath.dirname(reference)}")
            paths = self._candidates[key].select_nearest(directory, words, stem, photo_name)
            return LookupResult(paths, is_prefix_stripped)
        return LookupResult([])


class _Candidates:
    """Photos with one name, indexed by directory so that a selection need not rank them all."""

    def __init__(self, paths: list[str], subset: str) -> None:
        paths = [path for path in paths if not MASK_DIRECTORY_PATTERN.search(path)] or paths
        self._paths = [path for path in paths if is_in_subset(path, subset)] or paths
        self._words = {path: split_path_words(posixpath.dirname(path)) for path in self._paths}
        self._paths_by_word = group_by_keys(self._paths, self._words.__getitem__)
        self._paths_by_directory = group_by(self._paths, posixpath.dirname)
        self._select_cached = cache(self._select_by_words)

    def select_nearest(
        self, directory: str, words: Iterable[str], stem: str, photo_name: str
    ) -> list[str]:
        """Return the photos in `directory`, or else those whose directories have most `words`."""
        if directory in self._paths_by_directory:
            return _select_by_name(self._paths_by_directory[directory], stem, photo_name)
        known_words = frozenset(word for word in words if word in self._paths_by_word)
        return self._select_cached(known_words, stem, photo_name)

    def _select_by_words(self, words: frozenset[str], stem: str, photo_name: str) -> list[str]:
        counts: dict[str, int] = {}
        max_count = 0
        rarest_first = sorted(words, key=lambda word: len(self._paths_by_word[word]))
        for index, word in enumerate(rarest_first):
            if max_count > len(words) - index:  # no unvisited photo can have as many words
                break
            counts |= {path: len(words & self._words[path]) for path in self._paths_by_word[word]}
            max_count = max(counts.values())
        paths = sorted(path for path, count in counts.items() if count == max_count)
        return _select_by_name(paths or self._paths, stem, photo_name)


def get_reference(annotation: PhotoAnnotation) -> str:
    """Return the path or URL by which `annotation` refers to its photo, with forward slashes."""
    return format_path(str(annotation.reference)).replace("\\", "/")


def is_in_subset(photo_path: str, subset: str) -> bool:
    """Return whether a directory of `photo_path` has the name or the split of `subset`."""
    if not subset:
        return False
    split = parse_split_directory(subset)
    if split:
        return split == get_directory_split(photo_path)
    return subset.casefold() in photo_path.casefold().split("/")[:-1]


def split_path_words(path: str) -> set[str]:
    """Return the case-folded words of `path`."""
    return set(re.findall(r"[^\W_]+", path.casefold()))


def _filter_by_split(paths: list[str], file_split: str) -> list[str]:
    """Omit the `paths` of other splits: `train/1.txt` never describes `valid/1.jpg`."""
    if not file_split:
        return paths
    return [path for path in paths if get_directory_split(path) in ("", file_split)]


def _select_by_name(paths: list[str], stem: str, photo_name: str) -> list[str]:
    def rank_name(path: str) -> tuple[bool, bool]:
        name = posixpath.basename(path)
        return posixpath.splitext(name)[0] == stem, name == photo_name

    paths_by_rank = group_by(paths, rank_name)
    return paths_by_rank[max(paths_by_rank)] if paths else []
