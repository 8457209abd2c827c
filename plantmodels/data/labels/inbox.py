"""Collect the annotations of an inbox, whose upload batches may each have a different layout."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import PurePosixPath

from plantmodels.common.errors import PlantlabError
from plantmodels.data.crops import ExportContents
from plantmodels.data.labels.annotation_files import (
    AnnotationFile,
    has_header,
    has_image_references,
)
from plantmodels.data.labels.annotations import apply_group_file, apply_label_file
from plantmodels.data.labels.declarations import ClassCandidates, ClassPolicy, assign_classes
from plantmodels.data.labels.directories import infer_directory_splits, list_class_candidates
from plantmodels.data.labels.directory_columns import apply_directory_columns
from plantmodels.data.labels.exports import apply_export, link_roboflow_copies
from plantmodels.data.labels.leaf_ids import list_paths_without_ids
from plantmodels.data.labels.masks import MASK_REASON, find_masks
from plantmodels.data.labels.multi_label import is_same_label
from plantmodels.data.labels.paths import PathIndex
from plantmodels.data.labels.source_annotations import SourceAnnotations
from plantmodels.data.labels.tables import JSON_SUFFIXES
from plantmodels.data.sources import Source, is_image_path

WORKBOOK_SUFFIXES = {".xlsx", ".xls", ".ods"}
ANNOTATION_SUFFIXES = {".csv", ".tsv", ".txt", *JSON_SUFFIXES, *WORKBOOK_SUFFIXES}
NO_MATCHING_IMAGE_REASON = "it has labels, but names no photo under its folder"
NO_LABEL_HEADER_REASON = "it names photos, but has no column headed label"


def collect_inbox_annotations(source: Source, policy: ClassPolicy) -> SourceAnnotations:
    """Determine the class, leaf ids, domain and supplied split of each image in an inbox.

    An annotation file applies to the images under its directory. An image with neither a row nor
    a directory is recorded in `unlabeled_files`. `source` is the result of `expand_inbox_exports`.
    """
    config = policy.config
    export = source.export or ExportContents({})
    photo_files = {path: read for path, read in source.files.items() if path not in export.crops}
    # With JPEG masks, every poll would download samples.
    mask_paths = find_masks(replace(source, files=photo_files), include_jpeg=False)
    image_paths = [path for path in source.files if is_image_path(path) and path not in mask_paths]
    is_first_version = not policy.manifest.all_records
    annotations = SourceAnnotations(
        supplied_splits=infer_directory_splits(source, is_first_version),
        rejected_files=dict.fromkeys(mask_paths, MASK_REASON),
    )
    photo_paths = [path for path in {*image_paths, *export.photos} if path not in export.crops]
    file_labels = _apply_annotation_files(annotations, source, photo_paths, policy)
    export_labels = apply_export(annotations, export, is_first_version)
    candidates = list_class_candidates(image_paths, config.class_folder, policy.declared_names)
    _reject_label_conflicts(annotations, file_labels, candidates, policy)
    candidates |= {path: (name,) for path, name in file_labels.items()} | export_labels

    usable_paths = [path for path in image_paths if path not in annotations.rejected_files]
    for path in usable_paths:
        if path not in candidates:
            annotations.unlabeled_files[path] = "no label"
            annotations.domains.setdefault(path, config.domain)
    candidates = {path: candidates[path] for path in usable_paths if path in candidates}
    assign_classes(annotations, candidates, policy)
    apply_directory_columns(annotations, usable_paths, policy, bool(source.export))
    link_roboflow_copies(annotations, source, usable_paths)
    return annotations


def list_annotation_files(source: Source) -> list[str]:
    """Return the sorted paths of the annotation files in `source`.

    Per-image sidecar files, which some apps write, are left out: every poll would download them.
    """
    image_paths = list(filter(is_image_path, source.files))
    sidecar_stems = {*image_paths, *(path.rpartition(".")[0] for path in image_paths)}
    return sorted(
        path
        for path in source.files
        if is_annotation_path(path) and path.rpartition(".")[0] not in sidecar_stems
    )


def is_annotation_path(path: str) -> bool:
    """Return whether `path` has the suffix of a supported annotation format."""
    return PurePosixPath(path).suffix.lower() in ANNOTATION_SUFFIXES


def get_directory_prefix(path: str) -> str:
    """Return the directory of `path` with a trailing slash; empty for a top-level file."""
    return path[: path.rfind("/") + 1]


def can_contain_annotations(source: Source, path: str) -> bool:
    """Return whether the partly uploaded file at `path` may turn out to have labels or ids.

    A log or a sidecar file does not, so the images beside it need not wait for it.
    """
    try:
        file = AnnotationFile(path, source.files[path]())
        return not file.data or has_header(file, "label") or has_header(file, "group")
    except PlantlabError:
        return _is_workbook_path(path)


def _is_workbook_path(path: str) -> bool:
    return PurePosixPath(path).suffix.lower() in WORKBOOK_SUFFIXES


def _apply_annotation_files(
    annotations: SourceAnnotations, source: Source, image_paths: list[str], policy: ClassPolicy
) -> dict[str, str]:
    """Apply each annotation file of `source`, and return their class names by image path.

    An invalid file is rejected, as is an image that two files label differently.
    """

    @cache
    def get_path_index(prefix: str) -> PathIndex:
        return PathIndex(path for path in image_paths if path.startswith(prefix))

    paths_without_ids = list_paths_without_ids(policy.manifest, source.origin)
    file_labels: dict[str, str] = {}
    for file_path in list_annotation_files(source):
        try:
            file = AnnotationFile(
                file_path,
                source.files[file_path](),
                location=f"{source.origin}/{file_path}",
                on_summary=annotations.summaries[file_path].extend,
            )
            path_index = get_path_index(get_directory_prefix(file_path))
            names = _apply_annotation_file(annotations, file, path_index, policy, paths_without_ids)
        except PlantlabError as error:
            annotations.rejected_files[file_path] = str(error)
            continue
        for path, name in names.items():
            first_name = file_labels.setdefault(path, name)
            if not is_same_label(first_name, name):
                annotations.rejected_files[path] = f"two sheets label it {first_name} and {name}"
    return file_labels


def _apply_annotation_file(
    annotations: SourceAnnotations,
    file: AnnotationFile,
    path_index: PathIndex,
    policy: ClassPolicy,
    paths_without_ids: set[str],
) -> dict[str, str]:
    """Apply `file` as labels or as ids, whichever it has, and return its class names by path.

    A text file that cannot be parsed or refers to no image, such as a note, is ignored.
    """
    try:
        has_label_header = has_header(file, "label")
    except PlantlabError:
        if _is_workbook_path(file.name):
            raise
        return {}
    if not has_image_references(file, path_index):
        if has_label_header:
            raise PlantlabError(NO_MATCHING_IMAGE_REASON)
        return {}

    dataset_size = len(policy.manifest.all_records)
    if has_label_header:
        return apply_label_file(annotations, file, path_index, dataset_size, paths_without_ids)
    # Without a header, a column is taken for labels if most of its values are declared classes.
    with suppress(PlantlabError):
        silent_file = replace(file, on_summary=None)
        names = set(apply_label_file(SourceAnnotations(), silent_file, path_index).values())
        if 2 * len(policy.select_declared(names)) > len(names):
            return apply_label_file(annotations, file, path_index, dataset_size, paths_without_ids)
    if not has_header(file, "group"):
        raise PlantlabError(NO_LABEL_HEADER_REASON)
    apply_group_file(annotations, file, path_index)
    return {}


def _reject_label_conflicts(
    annotations: SourceAnnotations,
    file_labels: dict[str, str],
    directory_candidates: dict[str, ClassCandidates],
    policy: ClassPolicy,
) -> None:
    """Reject each image whose directory names one class and whose annotation file another."""
    directory_annotations = SourceAnnotations()
    candidates = {
        path: directory_candidates[path] for path in file_labels if path in directory_candidates
    }
    assign_classes(directory_annotations, candidates, policy)
    file_resolution = policy.resolve_names(Counter(file_labels.values()))
    for path, directory_class in directory_annotations.labels.items():
        file_label = file_labels[path]
        if directory_class not in file_resolution.get_classes(file_label):
            directory_label = directory_annotations.source_labels[path]
            annotations.rejected_files[path] = (
                f"its folder says {directory_label}, and a sheet says {file_label}"
            )
