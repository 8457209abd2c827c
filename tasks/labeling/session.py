"""The operations of the review page. Each validates its input, and is durable when it returns."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from plantmodels.common.errors import PlantlabError
from tasks.common.workspace import Workspace
from tasks.labeling.analysis import BackgroundAnalysis
from tasks.labeling.classes import describe_classes, inspect_class_name, list_classes
from tasks.labeling.decisions import Decision, ReviewDraft, edit_draft, load_draft
from tasks.labeling.items import describe_items
from tasks.labeling.saving import save_decisions
from tasks.labeling.snapshot import DecisionStatus, ReviewSnapshot

logger = logging.getLogger(__name__)


class StaleViewError(PlantlabError):
    """An image or its decision has changed since the page loaded it."""


@dataclass(frozen=True)
class DecisionChange:
    """A compare-and-swap of one image's decision. None stands for no decision."""

    expected: Decision | None
    decision: Decision | None


class ReviewSession:
    """Serves any number of tabs. All that they change is on disk, so it holds only caches."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.analysis = BackgroundAnalysis(workspace)
        self.snapshot = ReviewSnapshot.load(workspace)

    def load_state(self) -> dict[str, Any]:
        """Read the workspace again, and return everything that the page shows."""
        is_analyzing = self.analysis.is_running  # before its results, or the last could be missed
        draft = load_draft(self.workspace)
        snapshot = self.snapshot = ReviewSnapshot.load(self.workspace)
        decisions = snapshot.select_decisions(draft, DecisionStatus.OPEN, DecisionStatus.APPLIED)
        return {
            "classes": describe_classes(snapshot, draft),
            "items": describe_items(snapshot, draft, self.analysis.suspects),
            "decisions": {sha256: decision.to_dict() for sha256, decision in decisions.items()},
            "notes": dict(self.analysis.notes),
            "is_analyzing": is_analyzing,
        }

    def change_decisions(self, changes: Mapping[str, DecisionChange]) -> None:
        """Store all of `changes`, which are keyed by hash, or none. A repeat changes nothing."""
        snapshot = self.snapshot
        with edit_draft(self.workspace) as draft:
            classes = list_classes(snapshot, draft)
            draft.class_order = classes
            for sha256, change in changes.items():
                _validate_expected_decision(snapshot, draft, sha256, change)
                if change.decision is None:
                    draft.decisions.pop(sha256, None)
                else:
                    _validate_decision(snapshot, classes, sha256, change.decision)
                    draft.decisions[sha256] = change.decision

    def inspect_class(self, name: str) -> dict[str, Any]:
        """Return what `add_class` would do with `name`."""
        return inspect_class_name(self.snapshot, load_draft(self.workspace), name)

    def add_class(self, name: str) -> dict[str, Any]:
        """Declare `name` in the draft, unless it denotes a class already."""
        with edit_draft(self.workspace) as draft:
            result = inspect_class_name(self.snapshot, draft, name)
            if result["is_new"]:
                draft.class_order = [*list_classes(self.snapshot, draft), result["label"]]
                draft.new_classes.append(result["label"])
        return result

    def remove_class(self, name: str) -> None:
        """Take back a new class that no decision uses."""
        with edit_draft(self.workspace) as draft:
            use_count = sum(name in decision.labels for decision in draft.decisions.values())
            if use_count:
                raise PlantlabError(
                    f"“{name}” is the label of unsaved photos ({use_count}); change those first."
                )
            draft.new_classes = [other for other in draft.new_classes if other != name]

    def save_draft(self) -> dict[str, Any]:
        """Apply the draft, and return a summary with the decisions that were refused."""
        result = save_decisions(self.workspace)
        summary = result.format_summary()
        logger.info("%s", summary)
        self.snapshot = ReviewSnapshot.load(self.workspace)
        if result.manifest != result.previous_manifest or result.restored_count:
            self.analysis.request_update()
        return {"summary": summary, "problems": result.problems}


def _validate_expected_decision(
    snapshot: ReviewSnapshot, draft: ReviewDraft, sha256: str, change: DecisionChange
) -> None:
    stored = draft.decisions.get(sha256)
    if stored and snapshot.get_status(sha256, stored) is not DecisionStatus.OPEN:
        return  # it has no effect left, so any decision may replace it
    if stored not in (change.expected, change.decision):
        raise StaleViewError("Another tab has just changed this photo, so yours was not recorded.")


def _validate_decision(
    snapshot: ReviewSnapshot, classes: list[str], sha256: str, decision: Decision
) -> None:
    if snapshot.get_status(sha256, decision) is not DecisionStatus.OPEN:
        raise StaleViewError("This photo has just been saved or removed elsewhere.")
    entry = snapshot.entries.get(sha256)
    is_discarded = entry is not None and entry.is_discarded
    if decision.action != "skip" and is_discarded != (decision.action == "restore"):
        raise StaleViewError("This photo has just been discarded or restored elsewhere.")
    label_counts = [0]
    if decision.action == "label":
        label_counts = [1] if decision.base_label else [1, 2]
    if len(decision.labels) not in label_counts or len(set(decision.labels)) < len(decision.labels):
        raise PlantlabError(
            f"The action '{decision.action}' takes {' or '.join(map(str, label_counts))} "
            f"different classes here, not {list(decision.labels)}."
        )
    if len(decision.labels) > 1 and snapshot.select_healthy_classes(classes) & {*decision.labels}:
        raise PlantlabError(f"A healthy photo has one class, not {list(decision.labels)}.")
    for label in decision.labels:
        if label not in classes:
            raise PlantlabError(f"“{label}” is not a class; add it with “New class” first.")
