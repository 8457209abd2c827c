"""The images that the page shows, in its three lists."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from plantmodels.data.manifest import ImageRecord
from tasks.datasets.queued_images import list_held_out_hashes
from tasks.datasets.review.entry import ReviewEntry, sort_by_priority
from tasks.labeling.decisions import ReviewDraft
from tasks.labeling.snapshot import DecisionStatus, ReviewSnapshot

if TYPE_CHECKING:
    from plantmodels.audit.probes import SuspectLabel


def describe_items(
    snapshot: ReviewSnapshot, draft: ReviewDraft, suspects: Sequence["SuspectLabel"]
) -> dict[str, list[dict[str, Any]]]:
    """Return the `queue`, the dataset images to `check`, and the `discarded` images."""
    entries = snapshot.entries
    hashes = sort_by_priority(entries)
    # Without a model, a random order samples every farm and day, which the order of paths does not.
    hashes.sort(key=lambda sha256: "" if entries[sha256].model_version else sha256)
    items: dict[str, list[dict[str, Any]]] = {
        "queue": [],
        "check": _describe_checks(snapshot, draft, suspects),
        "discarded": [],
    }
    held_out_hashes = list_held_out_hashes(snapshot.queue, snapshot.manifest)
    for sha256 in hashes:
        entry = entries[sha256]
        if sha256 in held_out_hashes:
            entry = replace(entry, split="test")
        item = _describe_entry(sha256, entry, snapshot.manifest.class_renames)
        items["discarded" if entry.is_discarded else "queue"].append(item)
    return items


def _describe_entry(sha256: str, entry: ReviewEntry, renames: Mapping[str, str]) -> dict[str, Any]:
    item = {
        "id": sha256,
        "path": entry.source_path or entry.path,
        "label": "",
        "additional_labels": [],
        "columns": entry.columns,
        "held_names": entry.held_names,
    }
    # A label that the model has prompted would favor it where it is scored.
    if entry.predicted_label and entry.split in ("", "train"):
        item["suggestion"] = {
            "label": renames.get(entry.predicted_label, entry.predicted_label),
            "confidence": entry.confidence,
            "status": entry.status,
        }
    return item


def _describe_checks(
    snapshot: ReviewSnapshot, draft: ReviewDraft, suspects: Sequence["SuspectLabel"]
) -> list[dict[str, Any]]:
    """Return the images with a conflicting decision, the suspects, and other decided images."""
    items = {}
    for sha256, decision in snapshot.select_decisions(draft, DecisionStatus.CONFLICTING).items():
        items[sha256] = _describe_record(snapshot.records[sha256])
        items[sha256]["conflict"] = decision.to_dict()
    for suspect in suspects:
        record = snapshot.records.get(suspect.record.sha256)
        if (
            record
            and record.label == suspect.record.label
            and suspect.predicted_label not in record.labels
            and draft.checked_labels.get(record.sha256) != record.label
        ):
            item = items.setdefault(record.sha256, _describe_record(record))
            item["suggestion"] = {
                "label": suspect.predicted_label,
                "confidence": suspect.confidence,
            }
    for sha256, decision in snapshot.select_decisions(draft, DecisionStatus.OPEN).items():
        if decision.base_label and decision.action != "skip":
            items.setdefault(sha256, _describe_record(snapshot.records[sha256]))
    return list(items.values())


def _describe_record(record: ImageRecord) -> dict[str, Any]:
    return {
        "id": record.sha256,
        "path": record.path,
        "label": record.label,
        "additional_labels": record.additional_labels,
        "columns": dict(record.columns),
        "held_names": [],
    }
