"""One image of the review queue."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from plantmodels.common.iterables import interleave_by_key
from plantmodels.data.labels.declarations import ClassCandidates, ClassPolicy, assign_classes
from plantmodels.data.labels.multi_label import split_label_list
from plantmodels.data.labels.source_annotations import SourceAnnotations

# The number is for people and the hash for matching. No spreadsheet parses this as a number.
REVIEW_ID_PATTERN = re.compile(r"r\d+-(?P<hash_prefix>[0-9a-f]{10})", re.IGNORECASE)
HASH_PREFIX_LENGTH = 10
ID_HEADER = "review_id"


@dataclass(frozen=True)
class ReviewEntry:
    """A queued image, with its source's annotations and the champion's prediction."""

    path: str  # of the copy, under the queue's directory
    number: int = 0  # permanent, from the first time that it is published
    # The annotations of its source
    origin: str = ""
    source_path: str = ""
    # The names that could be its label. One may list several classes, as `rust;scab` does.
    candidate_labels: list[str] = field(default_factory=list)
    is_reviewed: bool = False  # whether `candidate_labels` comes from a review sheet
    domain: str = ""
    split: str = ""
    leaf_ids: list[str] = field(default_factory=list)
    columns: dict[str, str] = field(default_factory=dict)
    is_discarded: bool = False  # by a reviewer; its copy is kept
    # The prediction of `model_version`
    model_version: str = ""
    predicted_label: str = ""
    confidence: float = 0.0
    margin: float = 0.0  # over the second most probable class
    status: str = ""
    rank: int = 0  # in the labeling order, from 1; 0 if it has none

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form. The keys that format 2 lacks are omitted while empty."""
        optional_values = {
            "columns": self.columns,
            "is_discarded": self.is_discarded,
            "rank": self.rank,
        }
        return {
            "path": self.path,
            "number": self.number,
            "origin": self.origin,
            "source_path": self.source_path,
            "candidates": self.candidate_labels,
            "is_reviewed": self.is_reviewed,
            "domain": self.domain,
            "split": self.split,
            "leaf_ids": self.leaf_ids,
            "version": self.model_version,
            "guess": self.predicted_label,
            "confidence": self.confidence,
            "margin": self.margin,
            "status": self.status,
            **{key: value for key, value in optional_values.items() if value},
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "ReviewEntry":
        """Read the stored form. Format 1 has only the path and the prediction."""
        return cls(
            path=values["path"],
            number=values.get("number", 0),
            origin=values.get("origin", ""),
            source_path=values.get("source_path", ""),
            candidate_labels=values.get("candidates", []),
            is_reviewed=values.get("is_reviewed", False),
            domain=values.get("domain", ""),
            split=values.get("split", ""),
            leaf_ids=values.get("leaf_ids", []),
            columns=values.get("columns", {}),
            is_discarded=values.get("is_discarded", False),
            model_version=values.get("version", ""),
            predicted_label=values.get("guess", ""),
            confidence=values.get("confidence", 0.0),
            margin=values.get("margin", 0.0),
            status=values.get("status", ""),
            rank=values.get("rank", 0),
        )

    @property
    def held_names(self) -> list[str]:
        """The distinct class names in `candidate_labels`."""
        names = (name for label in self.candidate_labels for name in split_label_list(label))
        return list(dict.fromkeys(names))

    def format_id(self, sha256: str) -> str:
        """Return the review id of this entry, whose image has the hash `sha256`."""
        return f"r{self.number}-{sha256[:HASH_PREFIX_LENGTH]}"

    def with_annotations(
        self, origin: str, annotations: SourceAnnotations, path: str, is_duplicate: bool
    ) -> "ReviewEntry":
        """Return a copy with the `annotations` of `path`, without overriding a reviewer's label.

        With `is_duplicate`, the same source has this image at another path too.
        """
        entry = self._with_metadata(annotations, path)
        if self.is_reviewed:
            return entry
        earlier_labels = self.candidate_labels if is_duplicate else []
        candidate_labels = [*earlier_labels, *annotations.held_files.get(path, ())]
        return replace(
            entry,
            origin=origin,
            source_path=path,
            candidate_labels=list(dict.fromkeys(candidate_labels)),
            domain=annotations.domains[path],
        )

    def with_review(self, annotations: SourceAnnotations, path: str) -> "ReviewEntry":
        """Return a copy with a reviewer's label that is not a declared class."""
        return replace(
            self._with_metadata(annotations, path),
            candidate_labels=list(annotations.held_files[path]),
            is_reviewed=True,
            domain=annotations.domains[path],
        )

    def with_prediction(self, other: "ReviewEntry") -> "ReviewEntry":
        """Return a copy with the prediction and the rank of `other`."""
        return replace(
            self,
            model_version=other.model_version,
            predicted_label=other.predicted_label,
            confidence=other.confidence,
            margin=other.margin,
            status=other.status,
            rank=other.rank,
        )

    def copy_to_annotations(self, annotations: SourceAnnotations, path: str) -> None:
        """Give `path` this entry's leaf ids, and each other annotation that `path` lacks."""
        annotations.domains.setdefault(path, self.domain)
        annotations.supplied_splits.setdefault(path, self.split)
        annotations.leaf_ids[path].update(self.leaf_ids)
        annotations.add_default_columns(path, self.columns)

    def _with_metadata(self, annotations: SourceAnnotations, path: str) -> "ReviewEntry":
        """Add the annotations of `path` besides its label and domain. A test split is permanent."""
        leaf_ids = sorted({*self.leaf_ids, *annotations.leaf_ids.get(path, ())})
        split = self.split
        if split != "test":
            split = annotations.supplied_splits.get(path) or split
        columns = {
            name: value for name, value in annotations.columns.get(path, {}).items() if value
        }
        return replace(self, leaf_ids=leaf_ids, split=split, columns=self.columns | columns)


def annotate_entries(
    annotations: SourceAnnotations,
    entries: Mapping[str, ReviewEntry],
    candidate_labels: Mapping[str, ClassCandidates],
    policy: ClassPolicy,
) -> None:
    """Assign `candidate_labels`, with the stored annotations of `entries`. Keys are paths."""
    for path in candidate_labels.keys() & entries.keys():
        entries[path].copy_to_annotations(annotations, path)
    assign_classes(annotations, candidate_labels, policy)


def sort_by_priority(entries: Mapping[str, ReviewEntry]) -> list[str]:
    """Return the keys of `entries` by rank.

    Those without one follow by increasing margin, with their predicted classes interleaved.
    """
    keys_by_margin = sorted(entries, key=lambda key: (entries[key].margin, entries[key].path))
    keys = interleave_by_key(keys_by_margin, lambda key: entries[key].predicted_label)
    return sorted(keys, key=lambda key: entries[key].rank or math.inf)
