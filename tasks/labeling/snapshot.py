"""The dataset and the review queue at one time, and how a decision relates to them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

from plantmodels.data.config import DataConfig
from plantmodels.data.labels.declarations import ClassPolicy
from plantmodels.data.labels.healthy_classes import find_healthy_classes
from plantmodels.data.manifest import ImageRecord, Manifest
from plantmodels.data.store import DatasetStore
from tasks.common.workspace import Workspace
from tasks.config.loader import load_settings_without_code
from tasks.datasets.review.entry import ReviewEntry
from tasks.datasets.review.queue import ReviewQueue
from tasks.labeling.decisions import Decision, ReviewDraft


class DecisionStatus(Enum):
    """Whether a stored decision still applies."""

    OPEN = auto()  # the image is as the reviewer saw it
    APPLIED = auto()  # by an interrupted save, or by another command with the same result
    CONFLICTING = auto()  # the dataset has since given the image another label
    OBSOLETE = auto()  # the image has left both the dataset and the queue


@dataclass(frozen=True)
class ReviewSnapshot:
    """What a workspace held when it was read. Reading takes no lock."""

    store: DatasetStore
    manifest: Manifest
    queue: ReviewQueue
    config: DataConfig

    @classmethod
    def load(cls, workspace: Workspace) -> "ReviewSnapshot":
        """Read the latest local dataset version, the queue and the settings."""
        store = DatasetStore(workspace.dataset_directory)
        config = load_settings_without_code(workspace.params_path).data
        return cls(store, store.load_manifest(), ReviewQueue(workspace), config)

    @cached_property
    def records(self) -> dict[str, ImageRecord]:
        """The dataset's images, by hash."""
        return {record.sha256: record for record in self.manifest.records}

    @cached_property
    def entries(self) -> dict[str, ReviewEntry]:
        """The queue's pending and discarded images, by hash."""
        return self.queue.get_unlabeled(self.manifest)

    def select_healthy_classes(self, classes: Sequence[str]) -> set[str]:
        """Return those of `classes` that denote no disease, and thus share no image."""
        aliases = self.manifest.class_renames | self.config.aliases
        return set(find_healthy_classes(classes, self.config.healthy, aliases))

    def create_policy(self, draft: ReviewDraft) -> ClassPolicy:
        """Return the policy that declares the new classes of `draft` too."""
        config = replace(self.config, classes=(*self.config.classes, *draft.new_classes))
        return ClassPolicy(self.manifest, config)

    def read_image(self, sha256: str) -> bytes:
        """Return the file of an image in `records` or `entries`."""
        if sha256 in self.records:
            return self.store.read_image(self.records[sha256])
        return self.queue.read_image(sha256)

    def get_status(self, sha256: str, decision: Decision) -> DecisionStatus:
        """Compare `decision` with the current state of its image."""
        record = self.records.get(sha256)
        if record is None:
            if decision.base_label and decision.action == "discard":
                return DecisionStatus.APPLIED
            if decision.base_label or sha256 not in self.entries:
                return DecisionStatus.OBSOLETE
            return DecisionStatus.OPEN
        renames = self.manifest.class_renames
        if record.label == renames.get(decision.base_label, decision.base_label):
            return DecisionStatus.OPEN
        if decision.action in ("skip", "restore"):
            return DecisionStatus.OBSOLETE
        labels = [renames.get(label, label) for label in decision.labels]
        if labels and labels[0] == record.label and set(labels) <= set(record.labels):
            return DecisionStatus.APPLIED
        return DecisionStatus.CONFLICTING

    def select_decisions(
        self, draft: ReviewDraft, *statuses: DecisionStatus
    ) -> dict[str, Decision]:
        """Return the decisions of `draft` that have one of `statuses`, by hash."""
        return {
            sha256: decision
            for sha256, decision in draft.decisions.items()
            if self.get_status(sha256, decision) in statuses
        }
