"""A reviewer's unsaved decisions, in one file that is replaced atomically at each change."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from plantmodels.common.errors import PlantlabError
from plantmodels.common.files import validate_format_version, write_atomically
from tasks.common.locks import create_file_lock
from tasks.common.workspace import Workspace

FORMAT_VERSION = 1
FILE_NAME = "decisions.json"

Action = Literal["label", "skip", "discard", "restore"]


@dataclass(frozen=True)
class Decision:
    """What a reviewer chose for one image."""

    action: Action
    labels: tuple[str, ...] = ()  # for `label`: the class, and any second one
    # The image's label in the dataset when it was shown; empty for an image of the queue. A
    # decision applies only while that holds, so it never overwrites a later change.
    base_label: str = ""

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form, which the page uses too."""
        return {"action": self.action, "labels": list(self.labels), "base_label": self.base_label}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Decision":
        """Read the stored form."""
        return cls(values["action"], tuple(values["labels"]), values["base_label"])


@dataclass
class ReviewDraft:
    """The decisions that await a save, and the choices that outlast one."""

    decisions: dict[str, Decision] = field(default_factory=dict)  # by hash, oldest first
    new_classes: list[str] = field(default_factory=list)  # that the dataset lacks so far
    class_order: list[str] = field(default_factory=list)  # keeps each class's number key
    # By hash, the dataset labels that a reviewer has confirmed or corrected
    checked_labels: dict[str, str] = field(default_factory=dict)


def load_draft(workspace: Workspace) -> ReviewDraft:
    """Return the stored draft; an empty one before the first decision."""
    path = _get_path(workspace)
    if not path.exists():
        return ReviewDraft()
    try:
        values = json.loads(path.read_text())
        validate_format_version(values["format"], FORMAT_VERSION, path)
        return ReviewDraft(
            decisions={key: Decision.from_dict(row) for key, row in values["decisions"].items()},
            new_classes=values["new_classes"],
            class_order=values["class_order"],
            checked_labels=values["checked_labels"],
        )
    except (ValueError, KeyError, TypeError) as error:
        raise PlantlabError(
            f"{path} is damaged ({error!r}); restore it from a backup, or move it away to start "
            "without the unsaved decisions."
        ) from error


@contextmanager
def edit_draft(workspace: Workspace) -> Iterator[ReviewDraft]:
    """Yield the draft under a lock, and write it to disk unless the block raises."""
    with create_file_lock(workspace, "review-decisions"):
        draft = load_draft(workspace)
        yield draft
        values = {
            "format": FORMAT_VERSION,
            "decisions": {key: decision.to_dict() for key, decision in draft.decisions.items()},
            "new_classes": draft.new_classes,
            "class_order": draft.class_order,
            "checked_labels": draft.checked_labels,
        }
        with write_atomically(_get_path(workspace)) as temporary_path:
            temporary_path.write_text(json.dumps(values))


def _get_path(workspace: Workspace) -> Path:
    return workspace.get_state_directory("retraining") / FILE_NAME
