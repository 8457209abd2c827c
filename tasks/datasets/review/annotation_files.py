"""Recognize and read a review sheet: the annotation file that a person has filled in."""

from collections.abc import Mapping
from dataclasses import replace

from plantmodels.common.errors import PlantlabError
from plantmodels.data.labels.annotation_files import (
    AnnotationFile,
    has_column,
    read_annotation_file,
)
from plantmodels.data.labels.annotations import apply_label_file
from plantmodels.data.labels.declarations import ClassPolicy
from plantmodels.data.labels.multi_label import is_same_label
from plantmodels.data.labels.names import normalize_name
from plantmodels.data.labels.paths import PathIndex
from plantmodels.data.labels.source_annotations import SourceAnnotations
from plantmodels.data.labels.tables import Table
from plantmodels.data.sources import Source, create_directory_source
from tasks.datasets.review.entry import (
    HASH_PREFIX_LENGTH,
    ID_HEADER,
    REVIEW_ID_PATTERN,
    annotate_entries,
)
from tasks.datasets.review.queue import ReviewQueue


def has_review_ids(file: AnnotationFile, queue: ReviewQueue) -> bool:
    """Return whether `file` is a review sheet, by its content. An unreadable file is not."""
    try:
        rows = _read_rows(file)
    except PlantlabError:
        return False
    matches = (REVIEW_ID_PATTERN.fullmatch(cell) for row in rows for cell in row)
    hash_prefixes = {match["hash_prefix"].lower() for match in matches if match}
    if not hash_prefixes:
        return False
    queue_prefixes = {sha256[:HASH_PREFIX_LENGTH] for sha256 in queue.entries}
    return bool(hash_prefixes & queue_prefixes) or has_column(file, ID_HEADER)


def list_path_cells(file: AnnotationFile) -> list[str]:
    """Return the values under the header `path`, for a review sheet that has no ids."""
    return _list_column_values(_read_rows(file), "path") or []


def collect_review_annotations(
    files: list[AnnotationFile], queue: ReviewQueue, policy: ClassPolicy
) -> tuple[Source, SourceAnnotations, dict[str, str]]:
    """Return the queue's images, their annotations in `files`, and errors by file name."""
    if queue.image_directory.is_dir():
        source = create_directory_source(queue.image_directory)
    else:
        source = Source(queue.origin, {})
    annotations = SourceAnnotations()
    labels: dict[str, str] = {}
    errors = {}
    dataset_size = len(policy.manifest.all_records)
    for file in files:
        try:
            file_labels = _apply_review_sheet(annotations, file, queue, source, dataset_size)
        except PlantlabError as error:
            errors[file.name] = str(error)
            continue
        for path, label in file_labels.items():
            first_label = labels.setdefault(path, label)
            if not is_same_label(first_label, label):
                annotations.rejected_files[path] = f"two sheets label it {first_label} and {label}"
    candidate_labels = {
        path: (label,) for path, label in labels.items() if path not in annotations.rejected_files
    }
    entries = {entry.path: entry for entry in queue.entries.values()}
    annotate_entries(annotations, entries, candidate_labels, policy)
    return source, annotations, errors


def _apply_review_sheet(
    annotations: SourceAnnotations,
    file: AnnotationFile,
    queue: ReviewQueue,
    source: Source,
    dataset_size: int,
) -> dict[str, str]:
    """Record the filled-in rows of `file` in `annotations`, and return their labels by path."""
    rows = _read_rows(file)
    if not file.value_column and _list_column_values(rows, "label") == []:
        raise PlantlabError(
            f"{file.name} has no label filled in; fill in its label column, or if you filled in a "
            "downloaded copy, give that file to `plantlab data add --labels`."
        )
    # A row's key is its review id, or its path if the file has no ids.
    paths_by_key = _resolve_review_ids(file.name, rows, queue)
    if not paths_by_key:
        paths_by_key = {path: path for path in source.files}
    index = PathIndex(paths_by_key)
    file = replace(file, file_column=None)
    annotations_by_key = SourceAnnotations()
    labels_by_key = apply_label_file(annotations_by_key, file, index, dataset_size)

    # Only a row that has a label can be rejected: most rows are left empty.
    for row in read_annotation_file(replace(file, on_summary=None), "label", index, dataset_size):
        for key in row.paths or [row.file_reference]:
            if "label" in row.values and key in annotations_by_key.rejected_files:
                reason = annotations_by_key.rejected_files[key]
                annotations.rejected_files[paths_by_key.get(key) or key] = reason

    labels = {}
    for key, label in labels_by_key.items():
        path = paths_by_key[key]
        if path not in source.files:
            reason = f"{file.name} labels it, but it is not in the review queue"
            annotations.rejected_files[key] = reason
            continue
        labels[path] = label
        annotations.leaf_ids[path].update(annotations_by_key.leaf_ids.get(key, ()))
        if key in annotations_by_key.domains:
            annotations.domains[path] = annotations_by_key.domains[key]
        if key in annotations_by_key.supplied_splits:
            annotations.supplied_splits[path] = annotations_by_key.supplied_splits[key]
        columns = annotations_by_key.columns.get(key, {}).items()
        annotations.update_columns(
            path, {name: value for name, value in columns if not REVIEW_ID_PATTERN.fullmatch(value)}
        )
    return labels


def _resolve_review_ids(file_name: str, rows: Table, queue: ReviewQueue) -> Mapping[str, str]:
    """Return the queue's path for each review id in `rows`; empty for an id that it lacks."""
    paths_by_prefix = {
        sha256[:HASH_PREFIX_LENGTH]: entry.path for sha256, entry in queue.entries.items()
    }
    queue_paths = set(paths_by_prefix.values())
    paths_by_id = {}
    for row in rows:
        for match in filter(None, map(REVIEW_ID_PATTERN.fullmatch, row)):
            review_id = match[0]
            path = paths_by_prefix.get(match["hash_prefix"].lower(), "")
            paths_by_id[review_id] = path
            # A spreadsheet's encoding may corrupt a path, but never turns it into another image's.
            other_paths = queue_paths.intersection(row) - {path}
            if path and other_paths:
                raise PlantlabError(
                    f"In {file_name}, the row of {review_id} ({path}) has the path "
                    f"{min(other_paths)}, as if only some columns had been sorted; delete "
                    "whichever of the columns path and review_id does not go with your labels."
                )
    if paths_by_id and not any(paths_by_id.values()):
        raise PlantlabError(
            f"No photo of {file_name} is in the review queue of {queue.workspace.root}; add it in "
            "the workspace that wrote it."
        )
    return paths_by_id


def _read_rows(file: AnnotationFile) -> Table:
    return [row for table in file.tables.values() for row in table]


def _list_column_values(rows: Table, header: str) -> list[str] | None:
    """Return the non-empty cells below `header`, or None if no column has it."""
    for row_index, row in enumerate(rows):
        headers = list(map(normalize_name, row))
        if header in headers:
            column_index = headers.index(header)
            body_rows = rows[row_index + 1 :]
            cells = (cells[column_index] for cells in body_rows if column_index < len(cells))
            return [cell for cell in cells if cell]
    return None
