"""Read columns from the directory levels that name neither a class nor a split."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from functools import cache
from itertools import combinations
from posixpath import commonprefix

from plantmodels.data.exports.split_names import parse_split_directory
from plantmodels.data.labels.declarations import ClassPolicy
from plantmodels.data.labels.directories import get_parent_directories, parse_column_directory
from plantmodels.data.labels.headers import get_role
from plantmodels.data.labels.multi_label import split_label_list
from plantmodels.data.labels.names import normalize_name
from plantmodels.data.labels.source_annotations import SourceAnnotations
from plantmodels.data.user_columns import (
    UNNAMED_LEVEL_PREFIX,
    normalize_column_name,
    normalize_column_value,
)

SKIPPED_LEVEL = "-"


def apply_directory_columns(
    annotations: SourceAnnotations,
    paths: Sequence[str],
    policy: ClassPolicy,
    is_export: bool = False,
) -> None:
    """Record the columns that the directories of `paths` give, unless a sheet has given them.

    `farm=hill` names its own column. `data.folder_columns` names the other levels, outermost
    first; one without a name is `folder_<position>`, and is kept only if it has several values.
    """
    directories = {path: get_parent_directories(path) for path in paths}
    class_names = policy.select_declared({name for names in directories.values() for name in names})
    config = policy.config
    level_names = [name for name in config.folder_columns if get_role(name) != "label"]
    is_class_outer = get_class_level(config.class_folder, config.folder_columns) == "outer"

    @cache
    def list_levels(names: tuple[str, ...], label: str) -> list[str]:
        levels = [
            name
            for name in names
            if not parse_column_directory(name) and not (is_export and parse_split_directory(name))
        ]
        return _remove_class_levels(levels, label, class_names, len(level_names), is_class_outer)

    levels_by_path = {
        path: list_levels(tuple(names), annotations.source_labels.get(path, ""))
        for path, names in directories.items()
    }
    for path, columns in _name_levels(levels_by_path, level_names).items():
        for directory in path.split("/")[:-1]:
            pair = parse_column_directory(directory)
            if pair and directory != annotations.source_labels.get(path):
                columns[pair[0]] = pair[1]
        annotations.add_default_columns(
            path,
            {
                normalize_column_name(name): normalize_column_value(columns[name])
                for name in columns
            },
        )


def get_class_level(class_folder: str, folder_columns: Sequence[str]) -> str:
    """Return `class_folder`, or in place of `auto` the level that `folder_columns` implies."""
    if class_folder != "auto" or not folder_columns:
        return class_folder
    return "outer" if get_role(folder_columns[0]) == "label" else "inner"


def _remove_class_levels(
    levels: list[str], label: str, class_names: Container[str], min_count: int, is_class_outer: bool
) -> list[str]:
    """Return `levels` without the one, or the pair as in `tomato/rust`, that spells `label`.

    Any other level that names a class is removed only while over `min_count` levels remain.
    """
    indices = sorted(range(len(levels)), reverse=not is_class_outer)
    label_key = normalize_name(label)
    spellings = (
        selection
        for count in (1, 2)
        for selection in combinations(indices, count)
        if normalize_name(" ".join(levels[index] for index in sorted(selection))) == label_key
    )
    class_indices = set(next(spellings, ()))
    label_keys = {label_key, *map(normalize_name, split_label_list(label))}
    for index in indices:
        is_class = levels[index] in class_names or normalize_name(levels[index]) in label_keys
        if is_class and len(levels) - len(class_indices) > min_count:
            class_indices.add(index)
    return [name for index, name in enumerate(levels) if index not in class_indices]


def _name_levels(
    levels_by_path: Mapping[str, list[str]], level_names: Sequence[str]
) -> dict[str, dict[str, str]]:
    """Return each path's levels by column name. Surplus outer levels that all share are skipped."""
    nested_levels = list(filter(None, levels_by_path.values()))
    wrapper_count = 0
    if level_names and nested_levels:
        surplus_count = max(0, min(map(len, nested_levels)) - len(level_names))
        wrapper_count = min(surplus_count, len(commonprefix(nested_levels)))
    values_by_position = defaultdict(set)
    for levels in nested_levels:
        for position, value in enumerate(levels[wrapper_count:]):
            values_by_position[position].add(value)
    names_by_position = {
        position: f"{UNNAMED_LEVEL_PREFIX}{position + 1}"
        for position, values in values_by_position.items()
        if len(values) > 1
    } | dict(enumerate(level_names))
    return {
        path: {
            names_by_position[position]: value
            for position, value in enumerate(levels[wrapper_count:])
            if names_by_position.get(position, SKIPPED_LEVEL) != SKIPPED_LEVEL
        }
        for path, levels in levels_by_path.items()
    }
