"""Select the column of an annotation table that names the images."""

import posixpath
import re
from dataclasses import dataclass
from functools import cached_property

from plantmodels.common.errors import PlantlabError
from plantmodels.data.labels.columns import (
    Column,
    format_column_names,
    is_majority,
    select_named_columns,
)
from plantmodels.data.labels.headers import is_derived_file_header, is_file_header, is_key_header
from plantmodels.data.labels.layout import TableLayout
from plantmodels.data.labels.paths import PathIndex, decode_url_path, has_image_suffix

SHA256_PATTERN = re.compile(r"[0-9a-f]{64}")


@dataclass(frozen=True, eq=False)
class FileColumn:
    """A column, with the files that each of its cells may name."""

    column: Column
    paths: list[list[str]]

    @cached_property
    def files(self) -> set[str]:
        """The files that any cell matches."""
        return {path for paths in self.paths for path in paths}

    @cached_property
    def is_declared(self) -> bool:
        """Whether the header or the suffixes say that the column names images."""
        return self.column.has_image_suffixes or is_file_header(self.column.header)

    @cached_property
    def is_incidental(self) -> bool:
        """Whether the cells may match by chance, as any number matches `7.jpg`."""
        return self.column.is_numeric and not self.is_declared

    @cached_property
    def is_derived(self) -> bool:
        """Whether the column names masks, thumbnails or sidecar files."""
        is_sidecar = is_majority("." in path and not has_image_suffix(path) for path in self.files)
        return is_sidecar or (is_derived_file_header(self.column.header) and not self.is_incidental)

    @cached_property
    def is_hash(self) -> bool:
        """Whether it is the `sha256` column of `data list`, which is never ambiguous."""
        return is_majority(map(SHA256_PATTERN.fullmatch, self.files))


def select_file_column(
    layout: TableLayout, path_index: PathIndex, requested: str | None, directory: str
) -> FileColumn:
    """Return the column named `requested`, or else the only one that can name the images.

    `directory` is the annotation file's, within the source.
    """
    if not requested:
        return _infer_file_column(layout, path_index, directory)
    columns = select_named_columns(layout.name, layout.columns, requested)
    if len(columns) != 1:
        raise PlantlabError(f"--file-column takes one header, and got '{requested}'.")
    selected = _resolve_column(columns[0], path_index, directory)
    if not selected.files:
        raise PlantlabError(_format_no_match_error(layout.name, selected, []))
    return _drop_derived_matches(selected, set())


def _infer_file_column(layout: TableLayout, path_index: PathIndex, directory: str) -> FileColumn:
    candidates = [_resolve_column(column, path_index, directory) for column in layout.columns]
    candidates = [
        candidate
        for candidate in candidates
        if candidate.column.values and (candidate.files or candidate.is_declared)
    ]
    matching = [candidate for candidate in candidates if candidate.files]
    if not matching:
        raise PlantlabError(
            f"No column of {layout.name} names the images; add a column of their file names."
        )

    def is_dominated(candidate: FileColumn) -> bool:
        others = (other for other in candidates if other is not candidate)
        return any(_is_stronger_candidate(other, candidate) for other in others)

    strongest = [candidate for candidate in candidates if not is_dominated(candidate)] or matching
    if not any(candidate.files for candidate in strongest):
        raise PlantlabError(_format_no_match_error(layout.name, strongest[0], matching))
    strongest = [candidate for candidate in strongest if candidate.files]
    selected = max(strongest, key=_count_unique_matches)
    if not all(other is selected or _has_same_matches(selected, other) for other in strongest):
        column_names = format_column_names([candidate.column for candidate in strongest])
        raise PlantlabError(
            f"In {layout.name}, each of {column_names} could name the images; choose one with "
            "--file-column, or delete the other columns."
        )
    if selected.is_derived:
        raise PlantlabError(
            f"In {layout.name}, only the column '{selected.column.name}' names files, and they "
            "seem to be masks or annotations; add a column of images, or confirm this one with "
            "--file-column or by renaming it to 'file'."
        )
    derived_files = {path for other in matching if other.is_derived for path in other.files}
    return _drop_derived_matches(selected, derived_files)


def _count_unique_matches(candidate: FileColumn) -> int:
    return sum(len(paths) == 1 for paths in candidate.paths)


def _resolve_column(column: Column, path_index: PathIndex, directory: str) -> FileColumn:
    matches = {
        cell: path_index.find_paths(cell, directory) if cell else [] for cell in set(column.cells)
    }
    return FileColumn(column, [matches[cell] for cell in column.cells])


def _is_stronger_candidate(first: FileColumn, second: FileColumn) -> bool:
    """Return whether the evidence for `first` rules `second` out."""
    if first.is_hash or second.is_hash:
        return not second.is_hash
    if first.is_derived != second.is_derived:
        return second.is_derived
    # A column of classes, of grades or of occasional remarks has few distinct values.
    if first.files and 2 * second.column.distinct_count < first.column.distinct_count:
        is_named = second.is_declared or is_key_header(second.column.header)
        return not (is_named and first.is_incidental)
    if not first.files:
        return second.is_incidental
    if not second.is_incidental:
        return not second.files and not first.is_incidental
    if not first.is_incidental:
        is_named = is_file_header(first.column.header) or is_key_header(first.column.header)
        return is_named or not first.column.has_image_suffixes or second.files <= first.files
    if second.column.is_row_index and first.column.header:
        return first.column.is_unique and not (first.column.is_row_index or first.column.role)
    is_primary_key = first.column.header.casefold() == "id" and first.column.is_unique
    return is_primary_key and not second.column.is_unique


def _has_same_matches(first: FileColumn, second: FileColumn) -> bool:
    """Return whether both columns match a common file in every row where both match any."""
    overlaps = [
        not set(first_paths).isdisjoint(second_paths)
        for first_paths, second_paths in zip(first.paths, second.paths, strict=True)
        if first_paths and second_paths
    ]
    return bool(overlaps) and all(overlaps)


def _drop_derived_matches(selected: FileColumn, derived_files: set[str]) -> FileColumn:
    """Unmatch masks that share an image's name, such as `masks/a.png` for `a` or `a.jpg`.

    `derived_files` are the files that a column of masks or thumbnails names.
    """
    rows = list(zip(selected.column.cells, selected.paths, strict=True))
    exact_files = {path for cell, paths in rows for path in paths if _has_same_suffix(cell, path)}
    if exact_files == selected.files and max(map(len, selected.paths)) == 1:
        return selected

    # A directory such as `masks` loses every row if it competes with another for any row.
    derived_directories: set[str] = set()
    for paths in selected.paths:
        directories = set(map(posixpath.dirname, paths)) if len(paths) > 1 else set()
        derived = {name for name in directories if is_derived_file_header(name.replace("/", " "))}
        if derived != directories:
            derived_directories |= derived

    exact_directories = set(map(posixpath.dirname, exact_files))

    def is_image_match(path: str) -> bool:
        directory = posixpath.dirname(path)
        if directory in derived_directories:
            return False
        # Another suffix means a converted image: beside the others, or if all were converted.
        is_converted = directory in exact_directories or not exact_directories
        return path in exact_files or (is_converted and path not in derived_files)

    return FileColumn(selected.column, [list(filter(is_image_match, paths)) for _, paths in rows])


def _has_same_suffix(cell: str, path: str) -> bool:
    """Return whether `cell` has the image suffix of `path`, or has none."""
    if cell.endswith(path[-4:]) or not has_image_suffix(cell):
        return True
    names = (decode_url_path(cell), path)
    return len({posixpath.splitext(name)[1].lower().replace("jpeg", "jpg") for name in names}) == 1


def _format_no_match_error(table_name: str, expected: FileColumn, others: list[FileColumn]) -> str:
    column = expected.column
    first_cell = next(iter(column.values), "")
    message = (
        f"In {table_name}, the column '{column.name}' names no image of the source (its first "
        f"cell is '{first_cell}'); correct the file names or the source."
    )
    if not others:
        return message
    alternatives = format_column_names([other.column for other in others], " or ")
    return (
        f"{message} If {alternatives} names the images, pass --file-column, or delete "
        f"'{column.name}'."
    )
