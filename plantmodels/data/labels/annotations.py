"""Record an annotation file's labels, ids, domains and splits in `SourceAnnotations`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence, Set

from plantmodels.common.errors import PlantlabError
from plantmodels.common.iterables import group_by
from plantmodels.data.labels.annotation_files import (
    AnnotationFile,
    AnnotationRow,
    read_annotation_file,
)
from plantmodels.data.labels.directories import SPLIT_PRECEDENCE, parse_split_name
from plantmodels.data.labels.healthy_classes import find_healthy_classes
from plantmodels.data.labels.multi_label import join_labels, split_label_list
from plantmodels.data.labels.names import normalize_name
from plantmodels.data.labels.paths import PathIndex
from plantmodels.data.labels.source_annotations import SourceAnnotations
from plantmodels.data.user_columns import get_value_key

# The supplied split for the values that only `plantlab data list` writes
EXPORTED_SPLIT_ALIASES = {"gate": "val", "excluded": ""}


def apply_group_file(
    annotations: SourceAnnotations, file: AnnotationFile, path_index: PathIndex
) -> None:
    """Record the leaf ids of `file` in `annotations`. Raise if a row matches several images."""
    rows = read_annotation_file(file, "group", path_index)
    for row in rows:
        if len(row.paths) > 1:
            raise PlantlabError(f"{row.format_ambiguity(file)}.")
    _record_leaf_ids(annotations, rows)
    _record_columns(annotations, rows)
    annotations.unmatched_ids = [row.file_reference for row in rows if not row.paths]


def apply_label_file(
    annotations: SourceAnnotations,
    file: AnnotationFile,
    path_index: PathIndex,
    dataset_size: int = 0,
    paths_without_ids: Set[str] = frozenset(),
) -> dict[str, str]:
    """Return the class names of `file` by path, which the caller has yet to resolve to classes.

    Several classes of one image are joined as by `join_labels`. The file's ids, columns, domains,
    splits and rejected rows are recorded in `annotations`. For `dataset_size` and
    `paths_without_ids`, see `read_annotation_file`.
    """
    rows = read_annotation_file(file, "label", path_index, dataset_size, paths_without_ids)
    _record_leaf_ids(annotations, rows)
    _record_columns(annotations, rows)

    rejected_files = annotations.rejected_files
    splits_by_path: dict[str, set[str]] = defaultdict(set)
    labeled_rows: dict[str, list[AnnotationRow]] = defaultdict(list)
    for row in rows:
        position = f"line {row.line_number} of {file.name}"
        if not row.paths:
            rejected_files[row.file_reference] = f"no such file, though {position} names it"
        elif len(row.paths) > 1:
            rejected_files.update(dict.fromkeys(row.paths, row.format_ambiguity(file)))
        elif "label" not in row.values:
            rejected_files[row.paths[0]] = f"{position} gives it no class that is in use"
        else:
            path = row.paths[0]
            labeled_rows[path].append(row)
            if "domain" in row.values:
                annotations.domains[path] = row.values["domain"]
            if "split" in row.values:
                splits_by_path[path].add(_parse_split_cell(row.values["split"], position))

    # An image that one row holds out stays held out, whatever another row specifies.
    for path, splits in splits_by_path.items():
        annotations.supplied_splits[path] = max(splits, key=SPLIT_PRECEDENCE.index)

    names = {name for row in rows for name in split_label_list(row.values.get("label", ""))}
    healthy_names = set(find_healthy_classes(sorted(names)))
    source_labels = {}
    for path, image_rows in labeled_rows.items():
        label = _combine_labels(image_rows, healthy_names)
        if label:
            rejected_files.pop(path, None)
            source_labels[path] = label
        else:
            labels = dict.fromkeys(row.values["label"] for row in image_rows)
            rejected_files[path] = f"{file.name} labels it {' and '.join(labels)}"
    return source_labels


def _combine_labels(rows: Sequence[AnnotationRow], healthy_names: Set[str]) -> str:
    """Return the label that one image's `rows` give together; empty if they contradict.

    Two annotators must agree. An image is not both healthy and diseased, but one of its boxes may
    be healthy. The class on most rows is predominant, and then the first in alphabetical order.
    """
    names_by_row = [split_label_list(row.values["label"]) for row in rows]
    keys_by_annotator = defaultdict(set)
    spellings: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for row, row_names in zip(rows, names_by_row, strict=True):
        for name in row_names:
            key = normalize_name(name)
            keys_by_annotator[row.annotator].add(key)
            counts[spellings.setdefault(key, name)] += 1
    names = list(counts)
    if len(names) == 1:
        return names[0]
    if not rows[0].is_box and any(keys != spellings.keys() for keys in keys_by_annotator.values()):
        return ""
    if len({row.values["label"] for row in rows}) == 1 and healthy_names.isdisjoint(names):
        return rows[0].values["label"]
    names.sort(key=lambda name: (-counts[name], normalize_name(name)))
    diseases = [name for name in names if name not in healthy_names]
    if len(diseases) < len(names) and not rows[0].is_box:
        return ""
    return join_labels(diseases or names)


def _record_columns(annotations: SourceAnnotations, rows: Iterable[AnnotationRow]) -> None:
    """Record each image's columns, except those in which its rows have different values."""
    matched_rows = (row for row in rows if len(row.paths) == 1 and row.columns)
    for path, image_rows in group_by(matched_rows, lambda row: row.paths[0]).items():
        columns = {}
        for name in {name for row in image_rows for name in row.columns}:
            values = [row.columns[name] for row in image_rows if row.columns.get(name)]
            if len(set(map(get_value_key, values))) <= 1:
                columns[name] = next(iter(values), "")
        annotations.update_columns(path, columns)


def _record_leaf_ids(annotations: SourceAnnotations, rows: Iterable[AnnotationRow]) -> None:
    for row in rows:
        if "group" in row.values and len(row.paths) == 1:
            annotations.leaf_ids[row.paths[0]].add(row.values["group"])


def _parse_split_cell(value: str, position: str) -> str:
    if value in EXPORTED_SPLIT_ALIASES:
        return EXPORTED_SPLIT_ALIASES[value]
    split = parse_split_name(value)
    if not split:
        raise PlantlabError(
            f"The split '{value}' in {position} is not train, val or test; change the value, or "
            "rename its column."
        )
    return split
