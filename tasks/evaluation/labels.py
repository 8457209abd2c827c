"""Label the images of an evaluated source, by the rules of `plantlab data add`."""

import hashlib
import posixpath
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePosixPath

from plantmodels.common.errors import PlantlabError
from plantmodels.data.config import DataConfig
from plantmodels.data.decoding.decoder import UnreadableImageError
from plantmodels.data.labels.annotations import apply_group_file
from plantmodels.data.labels.declarations import ClassPolicy
from plantmodels.data.labels.directories import get_parent_directories, list_class_candidates
from plantmodels.data.labels.masks import MASK_REASON
from plantmodels.data.labels.names import normalize_name
from plantmodels.data.labels.paths import PathIndex
from plantmodels.data.labels.source_annotations import SourceAnnotations
from plantmodels.data.manifest import ImageRecord, Manifest
from plantmodels.data.sources import Source, is_image_path
from plantmodels.data.user_columns import ColumnUpdater
from plantmodels.evaluation.image_results import ImageResult
from tasks.datasets.additions import AddRequest
from tasks.datasets.ingester import log_unmatched_ids
from tasks.datasets.locations import open_annotation_files

HELD_PREFIX = "held, since "  # an evaluation holds no image for review


def create_class_policy(
    manifest: Manifest, config: DataConfig, model_classes: Iterable[str]
) -> ClassPolicy:
    """Declare `model_classes` too, since the dataset may no longer have them."""
    return ClassPolicy(manifest, replace(config, classes=(*config.classes, *model_classes)))


def resolve_model_classes(policy: ClassPolicy, model_classes: Collection[str]) -> dict[str, str]:
    """Return the current name of each of `model_classes`, after renames and aliases.

    The target of an alias is not mapped again, since aliases may shift or swap a source's names.
    """
    alias_targets = set(policy.config.aliases.values()).intersection(model_classes)
    unaliased_policy = replace(policy, config=replace(policy.config, aliases={}))
    return (
        {name: name for name in model_classes}
        | policy.select_declared(model_classes)
        | unaliased_policy.select_declared(alias_targets)
    )


def label_source(
    source: Source, request: AddRequest, policy: ClassPolicy, require_labels: bool = True
) -> list[ImageResult]:
    """Return a result without predictions for each image, in the order of `source.files`.

    The label file's rows that name no file come last. Without `require_labels`, a source with no
    label file and no directory of a declared class is unlabeled.
    """
    image_paths = list(filter(is_image_path, source.files))
    is_flat = bool(image_paths) and not any(map(get_parent_directories, image_paths))
    if require_labels and is_flat and not (request.labels or source.export):
        raise PlantlabError(
            f"The images in {source.origin} have no class; put them in one subdirectory per "
            "class, or pass --labels or --masks. `plantlab predict` takes unlabelled photos."
        )
    if require_labels or request.labels or _has_class_directories(source, policy):
        annotations = request.collect_annotations(
            source, policy.manifest, policy.config, require_trainable=False
        )
    else:
        annotations = SourceAnnotations()
        _, id_file = open_annotation_files(None, request.groups, request.options, source)
        if id_file:
            apply_group_file(annotations, id_file, PathIndex(source.files))
    log_unmatched_ids(annotations.unmatched_ids)

    labels = annotations.labels | _name_undeclared_labels(source, annotations.held_files, policy)
    notes = annotations.unlabeled_files | annotations.rejected_files
    paths = [
        path
        for path in source.files
        if (path in labels or is_image_path(path)) and notes.get(path) != MASK_REASON
    ]
    paths += [path for path in annotations.rejected_files if path not in source.files]
    column_updater = ColumnUpdater(policy.manifest.records)
    photo_hashes = _hash_cropped_photos(source)
    return [
        ImageResult(
            ImageRecord(
                sha256="",
                origin=source.origin,
                path=path,
                label=labels.get(path, ""),
                domain=annotations.domains.get(path, policy.config.domain),
                leaf_ids=tuple(sorted(annotations.leaf_ids.get(path, ()))),
                additional_labels=annotations.additional_labels.get(path, ()),
                columns=column_updater.update_columns((), annotations.columns.get(path, {})),
                photo_sha256=photo_hashes.get(path, ""),
            ),
            note=notes.get(path, "").removeprefix(HELD_PREFIX),
        )
        for path in paths
    ]


def _hash_cropped_photos(source: Source) -> dict[str, str]:
    """Return the SHA-256 of the photo of each crop of `source`, by the crop's path."""
    if not source.export:
        return {}
    hashes = {}
    for photo_path, read_photo in source.export.photos.items():
        with suppress(UnreadableImageError):  # reading its crops reports that
            hashes[photo_path] = hashlib.sha256(read_photo()).hexdigest()
    return {path: hashes.get(crop.photo_path, "") for path, crop in source.export.crops.items()}


def _has_class_directories(source: Source, policy: ClassPolicy) -> bool:
    candidates = list_class_candidates(
        source.files, policy.config.class_folder, policy.declared_names
    )
    return bool(policy.select_declared({name for names in candidates.values() for name in names}))


def _name_undeclared_labels(
    source: Source, candidates_by_path: Mapping[str, Collection[str]], policy: ClassPolicy
) -> dict[str, str]:
    """Return a label for each path of which no candidate name is a declared class.

    Any level of nested directories could be the class, so the label has all those that not every
    image shares, as in `potato/healthy`. A path that names two declared classes has no label.
    """
    declared_names = policy.select_declared(
        {name for names in candidates_by_path.values() for name in names}
    )
    image_parents = [get_parent_directories(path) for path in source.files if is_image_path(path)]
    outer_directories = ["/".join(parents[:-1]) for parents in image_parents if parents]
    shared_depth = len(PurePosixPath(posixpath.commonpath(outer_directories or [""])).parts)
    spellings: dict[str, str] = {}
    labels = {}
    for path, names in candidates_by_path.items():
        if declared_names.keys().isdisjoint(names):
            label = next(iter(names))
            if len(names) > 1:
                label = "/".join(get_parent_directories(path)[shared_depth:]) or label
            labels[path] = spellings.setdefault(normalize_name(label), label)
    return labels
