"""Read ids, domains and splits from an export's attributes, by the rules for a table's columns."""

from collections.abc import Callable, Set
from dataclasses import dataclass

from plantmodels.common.iterables import group_by
from plantmodels.data.crops import ExportContents
from plantmodels.data.labels.columns import Column, format_column_names
from plantmodels.data.labels.directories import SPLIT_PRECEDENCE, parse_split_name
from plantmodels.data.labels.headers import Role, get_role, get_subject
from plantmodels.data.labels.id_columns import (
    format_ignored_id_note,
    infer_id_columns,
    read_ids,
    select_id_columns,
)
from plantmodels.data.labels.leaf_ids import create_scoped_id
from plantmodels.data.user_columns import normalize_column_name


@dataclass(frozen=True)
class IdOptions:
    """How the ids of an export are read. See `AnnotationFile` and `read_annotation_file`."""

    get_scope: Callable[[str], str]  # of a photo's ids, by its path
    requested: str | None  # the value of `--group-column`
    dataset_size: int
    paths_without_ids: Set[str]
    is_replaceable: bool = False


def assign_attribute_roles(export: ExportContents, options: IdOptions) -> None:
    """Move, in place, each attribute that has a role from `export.columns` to that role's field."""
    paths_by_scope = group_by(
        export.labels, lambda path: options.get_scope(export.get_photo_path(path))
    )
    tables = [list(export.labels)] if options.requested else list(paths_by_scope.values())
    notes = []
    for paths in filter(None, tables):
        columns = _create_columns(export, paths)
        used_columns = _read_domains(export, paths, columns) + _read_splits(export, paths, columns)
        if options.requested != "none":
            id_columns, ignored_columns = _select_id_columns(export, paths, columns, options)
            _record_ids(export, paths, id_columns, options)
            if id_columns:
                notes.append(f"Ids: {format_column_names(id_columns, ' + ')}.")
            notes += [format_ignored_id_note(*item) for item in ignored_columns.items()]
            # A column such as `farm` is kept even where --group-column makes it the id.
            used_columns += [column for column in id_columns if column.role == "group"]
        for name in {normalize_column_name(column.header) for column in used_columns}:
            for path in paths:
                export.columns[path].pop(name, None)
    export.summary.extend(f"  {note}" for note in dict.fromkeys(notes))


def _create_columns(export: ExportContents, paths: list[str]) -> list[Column]:
    rows = [export.attributes[path] for path in paths]
    headers = dict.fromkeys(header for row in rows for header in row)
    return [
        Column(index, header, [row.get(header, "") for row in rows])
        for index, header in enumerate(headers)
    ]


def _select_role_column(columns: list[Column], role: Role) -> list[Column]:
    """Return at most one column with `role`. `split` outranks `set`, and a name its number."""
    candidates = [column for column in columns if column.role == role and column.values]
    candidates.sort(key=lambda column: (get_subject(column.header) != role, column.is_numeric))
    return candidates[:1]


def _read_domains(export: ExportContents, paths: list[str], columns: list[Column]) -> list[Column]:
    selected = _select_role_column(columns, "domain")
    for column in selected:
        export.domains.update(item for item in zip(paths, column.cells, strict=True) if item[1])
    return selected


def _read_splits(export: ExportContents, paths: list[str], columns: list[Column]) -> list[Column]:
    selected = [
        column
        for column in _select_role_column(columns, "split")
        if all(map(parse_split_name, column.distinct_values))
    ]
    for column in selected:
        for path, cell in zip(paths, column.cells, strict=True):
            if cell:
                splits = (parse_split_name(cell), export.splits.get(path, ""))
                export.splits[path] = max(splits, key=SPLIT_PRECEDENCE.index)
    return selected


def _select_id_columns(
    export: ExportContents, paths: list[str], columns: list[Column], options: IdOptions
) -> tuple[list[Column], dict[Column, str]]:
    """Return the id columns, and the reason for each column with an id header that is not used."""
    if options.requested:
        return select_id_columns("the export", columns, options.requested), {}
    columns = [column for column in columns if get_role(column.header) == "group"]
    # The limits on a group's size count photos, so the boxes of one photo and id are one row.
    row_indices = {
        (export.get_photo_path(path), *(column.cells[index] for column in columns)): index
        for index, path in enumerate(paths)
    }.values()
    originals = {
        Column(column.index, column.header, [column.cells[index] for index in row_indices]): column
        for column in columns
    }
    labels = [export.labels[paths[index]] for index in row_indices]
    dataset_size = options.dataset_size if options.paths_without_ids.isdisjoint(paths) else 0
    selected, ignored = infer_id_columns(
        list(originals), labels, [True] * len(labels), dataset_size
    )
    return [originals[column] for column in selected], ignored


def _record_ids(
    export: ExportContents, paths: list[str], columns: list[Column], options: IdOptions
) -> None:
    first_photos: dict[str, str] = {}
    for path, leaf_id in zip(paths, read_ids(columns), strict=bool(columns)):
        if leaf_id:
            photo_path = export.get_photo_path(path)
            scope = options.get_scope(photo_path)
            if options.is_replaceable:  # tells a replaced file from one that was appended to
                scope += f"\n{first_photos.setdefault(leaf_id, photo_path)}"
            export.leaf_ids[path] = create_scoped_id(leaf_id, scope)
