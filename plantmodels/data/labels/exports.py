"""Decide whether a source is read as an export, and record what the export specifies."""

import posixpath
import re
from collections.abc import Collection, Iterable
from functools import cache
from pathlib import PurePosixPath

from plantmodels.common.errors import PlantlabError
from plantmodels.common.iterables import group_by, group_by_keys
from plantmodels.data.crops import ExportContents
from plantmodels.data.exports.expansion import expand_source, format_empty_export_error, read_export
from plantmodels.data.exports.matching import MatchedExport
from plantmodels.data.exports.photo_lookup import MASK_DIRECTORY_PATTERN
from plantmodels.data.exports.split_names import remove_split_names
from plantmodels.data.labels.attribute_roles import IdOptions, assign_attribute_roles
from plantmodels.data.labels.declarations import ClassCandidates, ClassPolicy
from plantmodels.data.labels.directories import get_parent_directories
from plantmodels.data.labels.leaf_ids import create_copy_id, list_paths_without_ids
from plantmodels.data.labels.multi_label import split_label_list
from plantmodels.data.labels.names import normalize_name
from plantmodels.data.labels.source_annotations import SourceAnnotations
from plantmodels.data.sources import Source, is_image_path

# Roboflow exports `leaf.jpg`, and each augmented copy of it, as `leaf_jpg.rf.<hash>.jpg`.
ROBOFLOW_NAME_PATTERN = re.compile(r"([^/]+)\.rf\.[0-9a-zA-Z]{16,}\.\w+$")
MAX_ROBOFLOW_COPIES = 50  # more files than this share a generic name such as `image`
NO_BOX_REASON = "no annotation file gives it a box or a label"


def expand_export(
    source: Source,
    policy: ClassPolicy,
    boxes: Source | None = None,
    label_attribute: str | None = None,
    encoding: str | None = None,
    id_attribute: str | None = None,
) -> Source:
    """Return the crops of `source` if it is an export or `boxes` annotates it; else `source`.

    Photos in class directories stay whole, unless `boxes` is given. `id_attribute` is the value of
    `--group-column`; the ids are inferred if it is None.
    """
    if source.export:
        return source
    export = read_export(source, boxes, encoding)
    whole_paths: set[str] = set()
    unannotated_paths: set[str] = set()
    if not boxes:
        image_paths = list(filter(is_image_path, source.files))
        if not _is_export(source.origin, image_paths, export, policy):
            return source
        whole_paths = {
            path
            for path in _list_classified_photos(image_paths, policy)
            if not _is_labeled_whole(export, path)
        }
        for path in whole_paths & export.annotations.keys():
            _remove_annotation(export, path)
        unannotated_paths = _list_unannotated_photos(source, export) - whole_paths
    source = expand_source(source, export, label_attribute, unannotated_paths)
    assert source.export
    source.export.directory_labeled_paths.update(whole_paths)
    _assign_roles(source, export, policy, (boxes or source).origin, id_attribute)
    return source


def expand_inbox_exports(source: Source, policy: ClassPolicy) -> Source:
    """Return `source` with crops in place of the photos that have boxes.

    A photo stays whole if it is in a class directory, or if the inbox has already added it so.
    """
    export = read_export(source)
    whole_paths = _list_classified_photos(export.annotations, policy, _list_categories(export)) | {
        record.path for record in policy.manifest.records if record.origin == source.origin
    }
    for path, annotation in list(export.annotations.items()):
        # The inbox reads a file without boxes as a sheet, where it has that format.
        is_sheet = not annotation.shapes and export.files[path].format.name == "Label Studio"
        if is_sheet or (path in whole_paths and annotation.shapes):
            _remove_annotation(export, path)
    if not export.annotations:
        return source
    source = expand_source(source, export)
    _assign_roles(source, export, policy, source.origin, is_inbox=True)
    return source


def apply_export(
    annotations: SourceAnnotations, export: ExportContents, is_first_version: bool
) -> dict[str, ClassCandidates]:
    """Record the ids, domains, columns, splits and errors of `export`; return its labels by path.

    A crop also takes the ids, columns and domain that `annotations` has for its photo.
    """
    annotations.rejected_files |= export.rejected_files
    annotations.domains |= export.domains
    for path, leaf_id in export.leaf_ids.items():
        annotations.leaf_ids[path].add(leaf_id)
    for path, columns in export.columns.items():
        annotations.update_columns(path, columns)
    # As for directories, one held-out part with no other is taken for an arbitrary name.
    has_unmarked_images = not export.labels.keys() <= export.splits.keys()
    if not is_first_version or has_unmarked_images or len(set(export.splits.values())) > 1:
        annotations.supplied_splits |= export.splits
    for path, (photo_path, _) in export.crops.items():
        annotations.leaf_ids[path].update(annotations.leaf_ids.get(photo_path, ()))
        annotations.add_default_columns(path, annotations.columns.get(photo_path, {}))
        if photo_path in annotations.domains:
            annotations.domains[path] = annotations.domains[photo_path]
        if annotations.supplied_splits.get(photo_path):
            annotations.supplied_splits[path] = annotations.supplied_splits[photo_path]
    return {path: (label,) for path, label in export.labels.items()}


def link_roboflow_copies(
    annotations: SourceAnnotations, source: Source, paths: Iterable[str]
) -> None:
    """Give a shared id to those of `paths` that are augmented copies of one photo, or its crops.

    Copies have the same original name and a class in common. Class directories often reuse names,
    and an augmentation may lose some of a photo's boxes, so there is one id for each class.
    """
    export = source.export or ExportContents({})
    paths_by_photo = group_by((path for path in paths if ".rf." in path), export.get_photo_path)

    def list_class_keys(path: str) -> Iterable[str]:
        if path in annotations.labels:
            return map(normalize_name, annotations.get_labels(path))
        return map(normalize_name, split_label_list(annotations.held_files.get(path, ("",))[0]))

    def list_copy_keys(photo_path: str) -> set[str]:
        match = ROBOFLOW_NAME_PATTERN.search(photo_path)
        if not match:
            return set()
        image_paths = paths_by_photo[photo_path]
        return {f"{match[1]}/{key}" for path in image_paths for key in list_class_keys(path)}

    for key, photo_paths in group_by_keys(paths_by_photo, list_copy_keys).items():
        if 1 < len(photo_paths) <= MAX_ROBOFLOW_COPIES:
            for photo_path in photo_paths:
                for path in paths_by_photo[photo_path]:
                    annotations.leaf_ids[path].add(create_copy_id(key, source.origin))


def _is_export(
    origin: str, image_paths: list[str], export: MatchedExport, policy: ClassPolicy
) -> bool:
    """Return whether `export` labels the source, and not the directories of `image_paths` alone."""
    directories = {name for path in image_paths for name in get_parent_directories(path)}
    if export.errors and not export.annotations and len(directories) < 2:
        raise PlantlabError(format_empty_export_error(origin, export))
    if not export.annotations or (policy.select_declared(directories) and not _has_labels(export)):
        return False
    classified_paths = _list_classified_photos(image_paths, policy, _list_categories(export))
    if 2 * len(classified_paths & export.annotations.keys()) >= len(export.annotations):
        return False
    # With no declared class, only the layout of the whole source can give the directories' classes.
    infers_classes = policy.new_classes != "hold" and not policy.select_declared(directories)
    photo_count = sum(not MASK_DIRECTORY_PATTERN.search(path) for path in classified_paths)
    return not (infers_classes and photo_count > len(export.annotations))


def _assign_roles(
    source: Source,
    export: MatchedExport,
    policy: ClassPolicy,
    location: str,
    id_attribute: str | None = None,
    is_inbox: bool = False,
) -> None:
    """Give the attributes of `source.export` their roles. `location` is that of the annotations."""

    @cache
    def get_file_scope(file_path: str, is_per_photo: bool) -> str:
        if is_per_photo:  # the directories of an inbox are separate uploads
            file_path = posixpath.dirname(file_path) if is_inbox else ""
        return f"{location}/{remove_split_names(file_path)}"

    def get_scope(photo_path: str) -> str:
        file = export.files[photo_path]
        return get_file_scope(file.path, file.format.is_per_photo)

    assert source.export
    paths_without_ids = list_paths_without_ids(policy.manifest, source.origin)
    dataset_size = len(policy.manifest.all_records)
    options = IdOptions(get_scope, id_attribute, dataset_size, paths_without_ids, is_inbox)
    assign_attribute_roles(source.export, options)


def _remove_annotation(export: MatchedExport, photo_path: str) -> None:
    del export.annotations[photo_path], export.files[photo_path]
    export.repeated_paths.discard(photo_path)


def _is_labeled_whole(export: MatchedExport, photo_path: str) -> bool:
    annotation = export.annotations.get(photo_path)
    return bool(annotation and annotation.tags and not annotation.shapes)


def _list_unannotated_photos(source: Source, export: MatchedExport) -> set[str]:
    """Return the photos that no file describes, except those whose file may only be unusable."""
    if not export.is_complete:
        return set()
    used_paths = {file.path for file in export.files.values()}
    photo_paths = set(filter(is_image_path, source.files))
    unused_stems = {
        PurePosixPath(path).stem.casefold()
        for path in source.files.keys() - photo_paths - used_paths
    }
    return {
        path
        for path in photo_paths - export.annotations.keys()
        if PurePosixPath(path).stem.casefold() not in unused_stems
    }


def _has_labels(export: MatchedExport) -> bool:
    return any(
        annotation.tags or any(not shape.problem for shape in annotation.shapes)
        for annotation in export.annotations.values()
    )


def _list_categories(export: MatchedExport) -> set[str]:
    return {
        str(name)
        for annotation in export.annotations.values()
        for labels in (annotation.tags, *(shape.labels for shape in annotation.shapes))
        for name in labels
    }


def _list_classified_photos(
    paths: Collection[str], policy: ClassPolicy, categories: Iterable[str] = ()
) -> set[str]:
    """Return the `paths` under a directory that is a declared class or one of `categories`."""
    category_keys = set(map(normalize_name, categories))
    directories = {name for path in paths for name in get_parent_directories(path)}
    class_directories = {name for name in directories if normalize_name(name) in category_keys}
    class_directories.update(policy.select_declared(directories))
    return {path for path in paths if class_directories.intersection(get_parent_directories(path))}
