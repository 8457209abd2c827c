"""Match the annotations of an export to its photos, and find the split that it gives each."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from plantmodels.common.iterables import group_by
from plantmodels.data.decoding.decoder import UnreadableImageError
from plantmodels.data.exports.formats import FORMATS, ParsedFile
from plantmodels.data.exports.photo_lookup import (
    PhotoLookup,
    get_reference,
    is_in_subset,
    split_path_words,
)
from plantmodels.data.exports.shapes import PhotoAnnotation
from plantmodels.data.exports.split_names import get_directory_split, parse_file_name_split
from plantmodels.data.labels.directories import SPLIT_PRECEDENCE, parse_split_name
from plantmodels.data.labels.paths import (
    PathIndex,
    decode_url_path,
    has_image_suffix,
    split_normalized_path,
)
from plantmodels.data.sources import Source


@dataclass
class MatchedExport:
    """An export's annotations. Each mapping is keyed by a path in the source."""

    annotations: dict[str, PhotoAnnotation] = field(default_factory=dict)
    files: dict[str, ParsedFile] = field(default_factory=dict)  # that each annotation is from
    splits: dict[str, str] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)  # of files, and of absent photos
    repeated_paths: set[str] = field(default_factory=set)  # of photos that several files describe
    # False if a photo may lack its annotations through an error in a file of several photos
    is_complete: bool = True


class _Match(NamedTuple):
    """An annotation that resolves to the photo at `photo_path`."""

    photo_path: str
    file: ParsedFile
    annotation: PhotoAnnotation
    is_prefix_stripped: bool

    @property
    def reference(self) -> str:
        """The path by which a file of several photos refers to the photo; otherwise empty."""
        is_per_photo = self.file.format.is_per_photo
        return "" if is_per_photo else decode_url_path(get_reference(self.annotation))


def match_annotations(
    files: Iterable[ParsedFile], photo_paths: Sequence[str], is_same_source: bool
) -> MatchedExport:
    """Give each photo the annotations of one of `files`: the nearest, then by format."""
    export = MatchedExport()
    lookup = PhotoLookup(photo_paths, is_same_source)
    matches_by_photo = defaultdict(list)
    for file in files:
        if file.error:
            export.errors[file.path] = file.error
            export.is_complete &= file.format.is_per_photo
        for annotation in file.annotations:
            paths, is_prefix_stripped = lookup.find_photos(file, annotation)
            if len(paths) == 1:
                match = _Match(paths[0], file, annotation, is_prefix_stripped)
                matches_by_photo[paths[0]].append(match)
            else:
                _record_mismatch(export, file, annotation, paths)
    for matches in matches_by_photo.values():
        matches = _discard_other_photos(export, matches)
        if matches:
            _record_matches(export, matches)
    return export


def apply_split_lists(export: MatchedExport, source: Source) -> None:
    """Apply the lists of photos named after a split, as in VOC's `ImageSets/Main/val.txt`."""
    index = PathIndex(export.annotations)
    for list_path, read_file in source.files.items():
        stem, suffix = posixpath.splitext(posixpath.basename(list_path))
        split = parse_split_name(stem)
        if not split or suffix.lower() != ".txt":
            continue
        try:
            lines = read_file().decode("utf-8-sig", errors="replace").splitlines()
        except UnreadableImageError as error:
            export.errors[list_path] = str(error)
            continue
        for line in filter(None, map(str.strip, lines)):
            paths = index.find_paths(line, posixpath.dirname(list_path))
            if len(paths) == 1:
                splits = (split, export.splits[paths[0]])
                export.splits[paths[0]] = max(splits, key=SPLIT_PRECEDENCE.index)


def _discard_other_photos(export: MatchedExport, matches: list[_Match]) -> list[_Match]:
    """Return the closest of one photo's `matches`, and report those of an absent photo."""
    if len(matches) == 1:
        return matches
    has_full_name = not all(match.is_prefix_stripped for match in matches)
    formats_with_directory = {
        match.file.format for match in matches if _count_shared_directories(match)
    }

    def is_contradicted(match: _Match) -> bool:
        if match.is_prefix_stripped and has_full_name:
            return True
        return (
            match.file.format in formats_with_directory
            and len(split_normalized_path(match.reference)) > 1
            and not _count_shared_directories(match)
        )

    other_matches = list(filter(is_contradicted, matches))
    plausible_matches = [match for match in matches if not is_contradicted(match)]
    selected = []
    for file_matches in group_by(plausible_matches, lambda match: match.file.path).values():
        matches_by_rank = group_by(file_matches, _rank_reference)
        closest = matches_by_rank.pop(max(matches_by_rank))
        other_matches += [match for others in matches_by_rank.values() for match in others]
        references = {split_normalized_path(match.reference): match.reference for match in closest}
        if len(references) == 1:
            selected += closest
            continue
        export.is_complete = False
        export.errors[closest[0].photo_path] = (
            f"in {closest[0].file.path}, it could be {' or '.join(list(references.values())[:2])}; "
            "put it in the directory that the file names"
        )
    for match in other_matches:
        _record_mismatch(export, match.file, match.annotation, [])
    return selected


def _rank_reference(match: _Match) -> tuple[int, ...]:
    """Return a key that is greater for a reference that agrees more with the photo's path."""
    suffixes = {posixpath.splitext(path)[1].lower() for path in (match.reference, match.photo_path)}
    directory_count = _count_shared_directories(match)
    return (
        directory_count,
        directory_count > 0 or is_in_subset(match.photo_path, match.annotation.split),
        len(suffixes) == 1 or not has_image_suffix(match.reference),
    )


def _count_shared_directories(match: _Match) -> int:
    """Count the innermost directories that the reference and the photo's path have in common."""
    paths = (match.reference, match.photo_path)
    return len(posixpath.commonprefix([split_normalized_path(path)[-2::-1] for path in paths]))


def _record_matches(export: MatchedExport, matches: list[_Match]) -> None:
    """Give the photo of `matches` the annotations of the best of their files."""
    path = matches[0].photo_path
    splits = (_get_split(match.file, match.annotation, path) for match in matches)
    export.splits[path] = max(splits, key=SPLIT_PRECEDENCE.index)
    matches_by_file = group_by(matches, lambda match: match.file.path)
    if len(matches_by_file) > 1:
        export.repeated_paths.add(path)
    directory_words = split_path_words(posixpath.dirname(path))

    def rank_file(file_matches: list[_Match]) -> tuple[int, ...]:
        file = file_matches[0].file
        return (
            any(match.annotation.shapes for match in file_matches),
            len(split_path_words(file.path) & directory_words),
            -FORMATS.index(file.format),
        )

    first, *others = max(matches_by_file.values(), key=rank_file)
    for match in others:
        first.annotation.shapes += match.annotation.shapes
        first.annotation.tags += match.annotation.tags
    export.annotations[path] = first.annotation
    export.files[path] = first.file


def _record_mismatch(
    export: MatchedExport, file: ParsedFile, annotation: PhotoAnnotation, paths: list[str]
) -> None:
    key = file.path if file.format.is_per_photo else decode_url_path(str(annotation.reference))
    if paths:
        export.is_complete &= file.format.is_per_photo
        export.errors[key] = f"in {file.path}, it could be {' or '.join(paths[:2])}; rename one"
    elif file.format.is_per_photo and annotation.shapes:
        export.errors[key] = "no photo has the name of this annotation file"
    elif annotation.shapes or annotation.tags:
        export.errors[key] = f"no such photo, though {file.path} names it"


def _get_split(file: ParsedFile, annotation: PhotoAnnotation, photo_path: str) -> str:
    split = parse_split_name(annotation.split) or get_directory_split(photo_path)
    if split or file.format.is_per_photo:
        return split
    return parse_file_name_split(posixpath.basename(file.path))
