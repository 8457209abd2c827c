"""Add images to a dataset: validate the options, and select the kind of addition."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from plantlab.workspaces import Location, WorkspaceLike, open_workspace, resolve_location
from plantmodels.common.errors import PlantlabError
from plantmodels.data.manifest import REMOVED, ROLLED_BACK, Manifest
from plantmodels.data.splitting.hold_outs import create_hold_out
from plantmodels.data.user_columns import (
    normalize_column_name,
    normalize_column_value,
    parse_assignment,
)
from tasks.config.loader import load_settings_without_code
from tasks.datasets.additions import (
    AddRequest,
    add_hold_outs,
    add_images,
    add_reject_examples,
    import_leaf_ids,
)
from tasks.datasets.configured_source import should_read_source
from tasks.datasets.locations import AnnotationOptions
from tasks.datasets.review_requests import accept_classes, add_reviewed_images, is_review_request
from tasks.datasets.transactions import open_store

logger = logging.getLogger(__name__)


def add_data(
    workspace: WorkspaceLike = None,
    source: Location | None = None,
    *,
    labels: Location | None = None,
    boxes: Location | None = None,
    groups: Location | None = None,
    domain: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    file_column: str | None = None,
    encoding: str | None = None,
    columns: Mapping[str, str] | None = None,
    folder_columns: Sequence[str] = (),
    hold_out: str | Sequence[str] = (),
    accepted_classes: Sequence[str] = (),
    restore: bool = False,
    reject: bool = False,
) -> Manifest:
    """Add `source` as a new dataset version, as `plantlab data add`, and return that version.

    Args:
        source: A directory, an archive or an s3:// prefix. By default, `data.source`.
        labels: A sheet with each photo's class and other columns.
        boxes: Box annotations that are not inside `source`.
        groups: A sheet of leaf ids.
        domain: Where the photos were taken, such as `field`.
        label_column: The header of the sheet's classes. `group_column` and `file_column` are those
            of its ids and file names, and `encoding` is its text encoding.
        columns: Values for every photo, such as `{"season": "2027"}`.
        folder_columns: Column names for the directory levels that are not the class.
        hold_out: Rules such as `farm=hill`, whose photos stay in the test split for good.
        accepted_classes: New classes to declare.
        restore: Bring back photos that were removed.
        reject: Add unlabelled examples of what to reject.
    """
    workspace = open_workspace(workspace)
    if isinstance(folder_columns, str):
        folder_columns = folder_columns.replace("/", ",").split(",")
    if isinstance(accepted_classes, str):
        accepted_classes = [accepted_classes]
    source, labels, boxes, groups = map(resolve_location, (source, labels, boxes, groups))
    if boxes:
        _reject_options({"--labels": labels}, "--boxes labels crops, and not whole photos")
    rule_texts = [hold_out] if isinstance(hold_out, str) else hold_out
    hold_outs = tuple(create_hold_out(*parse_assignment(text, "--hold-out")) for text in rule_texts)
    source_options: dict[str, object] = {
        "--boxes": boxes,
        "--column": columns,
        "--folder-columns": folder_columns,
    }
    if reject:
        if not source:
            raise PlantlabError("--reject needs a SOURCE: a folder, an archive or an s3:// prefix.")
        label_options = {
            "--labels": labels,
            "--groups": groups,
            "--label-column": label_column,
            "--group-column": group_column,
            "--file-column": file_column,
            "--accept-class": accepted_classes,
            "--hold-out": hold_outs,
        }
        reason = f"--reject takes every photo of {source}, with no class or id"
        _reject_options(label_options | source_options, reason)
    config = load_settings_without_code(workspace.params_path).data
    config = replace(
        config,
        domain=(domain or config.domain).strip(),
        folder_columns=tuple(folder_columns) or config.folder_columns,
    )
    store = open_store(workspace)
    previous_manifest = store.load_manifest()

    restored_states: tuple[str, ...] = ()  # `dvc repro` has no source, and must not undo a checkout
    if restore:
        restored_states = (REMOVED, ROLLED_BACK)
    elif source:
        restored_states = (ROLLED_BACK,)
    default_request = AddRequest.for_source(workspace, config, source)
    request = AddRequest(
        source=default_request.source,
        labels=None if boxes else labels or default_request.labels,
        boxes=boxes,
        groups=groups or default_request.groups,
        options=AnnotationOptions(label_column, group_column, file_column, encoding),
        restore=restored_states,
        accepted_classes=parse_class_names(accepted_classes),
        columns=tuple(
            (normalize_column_name(name), normalize_column_value(str(value)))
            for name, value in (columns or {}).items()
        ),
        hold_outs=hold_outs,
    )

    if reject:
        return add_reject_examples(workspace, request, config)
    if labels and is_review_request(workspace, request, has_source=bool(source)):
        _reject_options(
            source_options | {"--hold-out": hold_outs},
            f"{labels} labels photos of the review queue",
        )
        request = replace(request, groups=groups, restore=(*request.restore, ROLLED_BACK))
        return add_reviewed_images(workspace, request, config)
    if groups and not (source or labels) and store.read_history():
        _reject_options(source_options, "--groups without a SOURCE only assigns ids")
        return import_leaf_ids(workspace, groups, request.options, config, hold_outs)
    has_source_options = any((source, labels, accepted_classes, restore, *source_options.values()))
    if hold_outs and not has_source_options and previous_manifest.records:
        return add_hold_outs(workspace, hold_outs, config)
    if source or labels or should_read_source(workspace, config, previous_manifest):
        manifest = add_images(workspace, request, config)
        if domain and manifest == previous_manifest:
            logger.info(
                "Photos keep their first domain; `plantlab data relabel --domain` changes it."
            )
        return manifest
    _reject_options(source_options | {"--hold-out": hold_outs}, "There is no SOURCE to read")
    if request.source:
        logger.info("data.source (%s) is not in this checkout, so it was not read.", request.source)
    return accept_classes(workspace, config, request.accepted_classes)


def parse_class_names(names: Iterable[str]) -> tuple[str, ...]:
    """Return `names` trimmed. Raises `PlantlabError` if one is blank."""
    class_names = tuple(name.strip() for name in names)
    if not all(class_names):
        raise PlantlabError(f"A class needs a name, and {list(class_names)} has an empty one.")
    return class_names


def _reject_options(values_by_option: Mapping[str, object], reason: str) -> None:
    for option, value in values_by_option.items():
        if value:
            raise PlantlabError(f"{reason}; omit {option}.")
