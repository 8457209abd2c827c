"""Decide whether a poll versions the inbox, and whether it trains a challenger."""

from dataclasses import dataclass

from plantmodels.data.manifest import Manifest
from tasks.retraining.inbox import InboxScan
from tasks.retraining.session import PollSession, find_latest_challenger


@dataclass(frozen=True)
class ChangeSummary:
    """What has changed since the gate last evaluated a challenger."""

    dataset_version: str
    change_count: int  # in that version, plus the inbox's new labeled images
    min_change_count: int
    classes: tuple[str, ...]  # of the dataset, once the inbox is ingested
    is_forced: bool

    @property
    def has_enough_changes(self) -> bool:
        return self.change_count >= self.min_change_count

    @property
    def should_train(self) -> bool:
        return self.is_forced or (self.has_enough_changes and len(self.classes) > 1)


def summarize_changes(session: PollSession, manifest: Manifest) -> ChangeSummary:
    """Count the unevaluated changes in the dataset version `manifest` and in the inbox."""
    options = session.options
    images = session.inbox.list_labeled_images()
    inbox_classes = {image.label for image in images if image.label is not None}
    is_manual = options.force or options.accept
    return ChangeSummary(
        dataset_version=manifest.id,
        change_count=len(images) + count_unevaluated_changes(session, manifest),
        min_change_count=1 if is_manual else session.settings.retrain.min_photos,
        classes=tuple(sorted(inbox_classes.union(manifest.classes))),
        is_forced=options.force,
    )


def count_unevaluated_changes(session: PollSession, manifest: Manifest) -> int:
    """Count the images added, removed or changed since the gate last evaluated a challenger.

    Reject examples count too. The count follows from the dataset and the registry alone, so no
    crash can lose a batch.
    """
    model_versions = [find_latest_challenger(session.registry)]
    if session.champion_version:
        model_versions.append(session.registry.get_version(session.champion_version))
    dataset_versions = {
        version.tags.get("dataset_version", "") for version in model_versions if version
    }
    evaluated_manifests = [
        session.store.load_manifest(version)
        for version in dataset_versions
        if session.store.has_version(version)
    ]
    change_counts = [
        len(
            manifest.find_changed_hashes(previous)
            | (manifest.reject_hashes ^ previous.reject_hashes)
        )
        for previous in evaluated_manifests
    ]
    change_count = min(change_counts, default=len(manifest.records))
    if session.champion_version:
        return change_count
    # Images from `data add` do not start a first sweep by themselves.
    inbox_count = sum(record.origin.startswith(session.inbox.origin) for record in manifest.records)
    return min(change_count, inbox_count)


def should_version_inbox(inbox: InboxScan, changes: ChangeSummary) -> bool:
    """Return whether to add the inbox's labeled images to the dataset now.

    Images from the review queue do not wait for `retrain.min_photos`: a person has just acted.
    """
    return changes.should_train or inbox.has_labels_for_queue()


def has_unranked_images(session: PollSession) -> bool:
    """Return whether the review queue has an image that the champion has not ranked."""
    if not session.champion_version:
        return False
    inbox = session.inbox
    return bool(inbox.queue.list_unranked_hashes(session.champion_version, inbox.manifest))


def has_pending_work(session: PollSession, changes: ChangeSummary) -> bool:
    """Return whether the poll has images to queue, rank or version, or a model to train."""
    return (
        should_version_inbox(session.inbox, changes)
        or bool(session.inbox.list_unlabeled_images())
        or has_unranked_images(session)
    )
