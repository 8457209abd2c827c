"""Move images from the review queue to the dataset: by a filled-in review sheet, or by class."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from plantmodels.common.errors import PlantlabError, format_suggestion
from plantmodels.data.config import DataConfig
from plantmodels.data.labels.annotations import apply_group_file
from plantmodels.data.labels.declarations import (
    ClassPolicy,
    format_names,
    validate_multiple_classes,
)
from plantmodels.data.labels.names import normalize_name
from plantmodels.data.labels.paths import PathIndex
from plantmodels.data.manifest import Manifest
from tasks.common.workspace import Workspace
from tasks.datasets.additions import AddRequest, add_released_images
from tasks.datasets.ingester import Ingester
from tasks.datasets.locations import is_s3_url, open_annotation_files
from tasks.datasets.review.annotation_files import (
    collect_review_annotations,
    has_review_ids,
    list_path_cells,
)
from tasks.datasets.review.held_images import count_held_images, list_released_images
from tasks.datasets.review.queue import ReviewQueue
from tasks.datasets.transactions import open_dataset_transaction, open_store


def is_review_request(workspace: Workspace, request: AddRequest, has_source: bool) -> bool:
    """Return whether `request.labels` is a review sheet.

    `has_source` is whether the command line gave a source.
    """
    if not request.labels or not (is_s3_url(request.labels) or Path(request.labels).is_file()):
        return False
    label_file, _ = open_annotation_files(request.labels, None, request.options)
    assert label_file
    queue = ReviewQueue(workspace)
    if has_review_ids(label_file, queue):
        return True
    if has_source:
        return Path(request.source).resolve() == queue.image_directory.resolve()
    if Path(request.labels).resolve().parent == workspace.review_directory.resolve():
        return True

    # Without ids, the file must name only images that the queue has and `data.source` lacks.
    paths = set(list_path_cells(label_file))
    queue_paths = {entry.path for entry in queue.entries.values()}

    def is_only_in_queue(path: str) -> bool:
        if request.source and Path(request.source, path).exists():
            return False
        return path in queue_paths or (queue.image_directory / path).is_file()

    return bool(paths & queue_paths) and all(map(is_only_in_queue, paths))


def add_reviewed_images(workspace: Workspace, request: AddRequest, config: DataConfig) -> Manifest:
    """Add the queue's images that the review sheet `request.labels` labels."""
    label_file, id_file = open_annotation_files(request.labels, request.groups, request.options)
    assert label_file
    with open_dataset_transaction(workspace) as transaction:
        manifest = transaction.store.load_manifest()
        policy = ClassPolicy.for_command(manifest, config, request.accepted_classes)
        queue = ReviewQueue(workspace)
        source, annotations, errors = collect_review_annotations([label_file], queue, policy)
        if errors:
            raise PlantlabError(errors[label_file.name])
        if not annotations.labels and not annotations.rejected_files:
            raise PlantlabError(f"{label_file.name} labels no photo; fill in its label column.")
        if id_file:
            apply_group_file(annotations, id_file, PathIndex(source.files))
        validate_multiple_classes(annotations, policy)
        ingester = Ingester(transaction, policy.config, restorable_reasons=request.restore)
        return ingester.add_source(source, annotations)


def accept_classes(workspace: Workspace, config: DataConfig, names: Sequence[str]) -> Manifest:
    """Declare the classes `names`, and add the queue's images of every declared class."""
    config = replace(config, classes=(*config.classes, *names))
    store = open_store(workspace)
    queue = ReviewQueue(workspace)
    policy = ClassPolicy(store.load_manifest(), config)
    _validate_accepted_names(queue, policy, names)
    if names or list_released_images(queue, policy):
        add_released_images(workspace, config)
    return store.load_manifest()


def count_images_by_class(workspace: Workspace, config: DataConfig) -> list[tuple[str, str, int]]:
    """Return the name, status and image count of each class, and of each name that is held."""
    manifest = open_store(workspace).load_manifest()
    configured_names = [*config.classes, *config.aliases.values()]
    declared_classes = ClassPolicy(manifest, config).select_declared(configured_names).values()
    counts = Counter(label for record in manifest.records for label in record.labels)
    held_counts = count_held_images(ReviewQueue(workspace), manifest)
    class_rows = [(name, "declared", counts[name]) for name in sorted({*counts, *declared_classes})]
    held_rows = [(name, "held", count) for name, count in sorted(held_counts.items())]
    return class_rows + held_rows


def _validate_accepted_names(queue: ReviewQueue, policy: ClassPolicy, names: Sequence[str]) -> None:
    """Refuse any of `names` that releases no image, unless it is a class already."""
    classes = set(policy.manifest.classes)
    for _, annotations in list_released_images(queue, policy):
        classes.update(*map(annotations.get_labels, annotations.labels))
    normalized_classes = set(map(normalize_name, classes))
    resolved_names = policy.select_declared(names)
    unknown_names = [
        name for name in names if normalize_name(resolved_names[name]) not in normalized_classes
    ]
    if not unknown_names:
        return
    entries = queue.get_pending(policy.manifest).values()
    held_names = {name for entry in entries for name in entry.candidate_labels}
    suggestion = format_suggestion(unknown_names[0], held_names) if held_names else "it holds none."
    raise PlantlabError(
        f"No photo in the review queue is held under {format_names(unknown_names, ' or ')}; "
        f"{suggestion} To declare a class in advance, list it under data.classes in params.yaml."
    )
