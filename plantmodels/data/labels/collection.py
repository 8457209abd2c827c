"""Collect the annotations of a source from its directory names and annotation files."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from plantmodels.common.errors import PlantlabError
from plantmodels.data.config import DataConfig
from plantmodels.data.decoding.decoder import UnreadableImageError
from plantmodels.data.labels.annotation_files import AnnotationFile
from plantmodels.data.labels.annotations import apply_group_file, apply_label_file
from plantmodels.data.labels.declarations import ClassCandidates, ClassPolicy, assign_classes
from plantmodels.data.labels.detection import reject_detection_layout
from plantmodels.data.labels.directories import (
    get_parent_directories,
    infer_directory_splits,
    list_class_candidates,
    parse_split_name,
    validate_class_directories,
)
from plantmodels.data.labels.directory_columns import apply_directory_columns, get_class_level
from plantmodels.data.labels.directory_labels import infer_directory_labels
from plantmodels.data.labels.exports import NO_BOX_REASON, apply_export, link_roboflow_copies
from plantmodels.data.labels.leaf_ids import list_paths_without_ids
from plantmodels.data.labels.masks import MASK_REASON, find_masks
from plantmodels.data.labels.names import normalize_name
from plantmodels.data.labels.paths import PathIndex
from plantmodels.data.labels.source_annotations import SourceAnnotations
from plantmodels.data.manifest import Manifest
from plantmodels.data.sources import Source, is_image_path


def collect_annotations(
    source: Source,
    manifest: Manifest,
    config: DataConfig,
    labels: AnnotationFile | None = None,
    groups: AnnotationFile | None = None,
    *,
    accepted_classes: Sequence[str] = (),
    declare_all: bool = False,
) -> SourceAnnotations:
    """Determine the class, leaf ids, domain and supplied split of each file of `source`.

    Args:
        source: the files to be added. For an export, the result of `expand_export`.
        manifest: the dataset version that they are added to.
        config: the `data` section of params.yaml.
        labels: the `--labels` file. If None, directory names give the classes.
        groups: the `--groups` file.
        accepted_classes: classes to declare for this source.
        declare_all: whether to declare every class of the source, as for a public dataset.
    """
    if not any(map(is_image_path, source.files)):
        raise PlantlabError(
            f"{source.origin} contains no images; pass a directory with one subdirectory per class."
        )
    if declare_all:
        policy = ClassPolicy(manifest, config, "accept")
    else:
        policy = ClassPolicy.for_command(manifest, config, accepted_classes)
    annotations = SourceAnnotations(
        supplied_splits=infer_directory_splits(source, is_first_version=not manifest.all_records)
    )
    export = source.export
    if groups:
        index = PathIndex([*source.files, *(export.photos if export else ())])
        apply_group_file(annotations, groups, index)
    if export:
        candidates = apply_export(annotations, export, is_first_version=not manifest.all_records)
        if export.directory_labeled_paths:
            files = {path: source.files[path] for path in sorted(export.directory_labeled_paths)}
            whole_source = replace(source, files=files)
            candidates |= _read_directory_candidates(annotations, whole_source, policy)
        unlabeled_reason = NO_BOX_REASON
    elif labels:
        candidates = _read_label_file_candidates(annotations, source, labels, manifest)
        unlabeled_reason = f"not in {labels.name}"
    else:
        candidates = _read_directory_candidates(annotations, source, policy)
        unlabeled_reason = "not in a class's folder"

    annotation_names = {file.name for file in (labels, groups) if file}
    paths = [path for path in source.files if path.rpartition("/")[2] not in annotation_names]
    if export:  # it has notes and lists that are no failed images
        paths = list(filter(is_image_path, paths))
    annotations.unlabeled_files = {
        path: unlabeled_reason for path in paths if path not in candidates
    }
    candidates = {path: candidates[path] for path in paths if path in candidates}
    assign_classes(annotations, candidates, policy)
    _restore_stored_labels(annotations, source, manifest)
    apply_directory_columns(
        annotations, list(filter(is_image_path, candidates)), policy, bool(export)
    )
    link_roboflow_copies(annotations, source, candidates)
    return annotations


def _read_label_file_candidates(
    annotations: SourceAnnotations, source: Source, file: AnnotationFile, manifest: Manifest
) -> dict[str, ClassCandidates]:
    source_labels = apply_label_file(
        annotations,
        file,
        PathIndex(source.files),
        dataset_size=len(manifest.all_records),
        paths_without_ids=list_paths_without_ids(manifest, source.origin),
    )
    # Like a source named `test`, a file named `test.csv` holds nothing out of a first version.
    file_split = parse_split_name(PurePosixPath(file.name).stem)
    if manifest.all_records and file_split in ("val", "test"):
        for path in source_labels:
            if not annotations.supplied_splits.get(path):
                annotations.supplied_splits[path] = file_split
    return {path: (name,) for path, name in source_labels.items()}


def _read_directory_candidates(
    annotations: SourceAnnotations, source: Source, policy: ClassPolicy
) -> dict[str, ClassCandidates]:
    mask_paths = find_masks(source)
    annotations.rejected_files |= dict.fromkeys(mask_paths, MASK_REASON)
    files = {path: reader for path, reader in source.files.items() if path not in mask_paths}
    source = replace(source, files=files)

    class_level: str = policy.config.class_folder
    candidates = list_class_candidates(source.files, class_level, policy.declared_names)
    directory_names = {
        name for path, names in candidates.items() if is_image_path(path) for name in names
    }
    if policy.new_classes != "accept" and not policy.select_declared(directory_names):
        reject_detection_layout(source, directory_names)
        _reject_segmentation_layout(source, mask_paths, directory_names)
    if policy.new_classes == "hold":
        validate_class_directories(source)
        return candidates
    class_level = get_class_level(class_level, policy.config.folder_columns)
    source_labels = infer_directory_labels(source, class_level, policy.declared_names)
    return {path: (name,) for path, name in source_labels.items()}


def _reject_segmentation_layout(
    source: Source, mask_paths: set[str], directory_names: set[str]
) -> None:
    """Allow masks only within two or more of the images' directories, as in `rust/masks`."""
    mask_directories = {name for path in mask_paths for name in get_parent_directories(path)}
    if mask_paths and len(mask_directories & directory_names) < 2:
        raise PlantlabError(
            f"{source.origin} is a segmentation dataset (with masks such as {min(mask_paths)}), "
            "whose directories are not classes; give each image's class in a --labels file, or "
            "list the directories that are classes under data.classes in params.yaml."
        )


def _restore_stored_labels(
    annotations: SourceAnnotations, source: Source, manifest: Manifest
) -> None:
    """Release each held image that `manifest` already has under the same source label.

    Its class may since have been corrected or removed, which ingestion preserves.
    """
    records_by_hash = {record.sha256: record for record in manifest.all_records}
    stored_labels = {record.source_label for record in records_by_hash.values()}
    stored_keys = set(map(normalize_name, stored_labels))
    for path, candidates in list(annotations.held_files.items()):
        matching_keys = stored_keys.intersection(map(normalize_name, candidates))
        if not matching_keys:
            continue
        try:
            data = source.files[path]()
        except UnreadableImageError:
            continue
        record = records_by_hash.get(hashlib.sha256(data).hexdigest())
        if record and normalize_name(record.source_label) in matching_keys:
            del annotations.held_files[path]
            del annotations.rejected_files[path]
            annotations.source_labels[path] = record.source_label
            annotations.labels[path] = record.label
            if record.additional_labels:
                annotations.additional_labels[path] = record.additional_labels
