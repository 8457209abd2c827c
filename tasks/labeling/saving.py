"""Apply a draft's decisions to the dataset and the review queue.

Each step is idempotent, and a decision leaves the draft only after the push. An interrupted save
is thus completed by the next one.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from plantmodels.data import edits
from plantmodels.data.ingestion import NoUsableFileError, UnusableIdsError
from plantmodels.data.labels.declarations import ClassPolicy
from plantmodels.data.labels.multi_label import join_labels
from plantmodels.data.labels.source_annotations import SourceAnnotations
from plantmodels.data.manifest import ImageRecord, Manifest
from tasks.common.workspace import Workspace
from tasks.datasets.ingester import Ingester
from tasks.datasets.review.entry import annotate_entries
from tasks.datasets.transactions import open_dataset_transaction
from tasks.labeling.decisions import Decision, edit_draft, load_draft
from tasks.labeling.snapshot import DecisionStatus, ReviewSnapshot


@dataclass(frozen=True)
class SaveResult:
    """What a save changed."""

    previous_manifest: Manifest
    manifest: Manifest
    discarded_count: int
    restored_count: int
    problems: list[str]  # why each decision that is not applied was refused

    def format_summary(self) -> str:
        """Return one sentence with the counts and the dataset version."""
        previous_labels = {record.sha256: record.label for record in self.previous_manifest.records}
        labels = {record.sha256: record.label for record in self.manifest.records}
        kept_hashes = labels.keys() & previous_labels.keys()
        counts = {
            "added": len(labels) - len(kept_hashes),
            "corrected": sum(labels[key] != previous_labels[key] for key in kept_hashes),
            "removed": len(previous_labels) - len(kept_hashes),
            "discarded": self.discarded_count,
            "restored": self.restored_count,
        }
        changes = ", ".join(f"{count} {verb}" for verb, count in counts.items() if count)
        version = f" The dataset version is {self.manifest.id}." if labels else ""
        return f"Saved: {changes or 'no photo changed'}.{version}"


def save_decisions(workspace: Workspace) -> SaveResult:
    """Commit the draft's decisions in one dataset transaction, and update the review queue."""
    with open_dataset_transaction(workspace) as transaction:
        snapshot = ReviewSnapshot.load(workspace)
        draft = load_draft(workspace)
        policy = snapshot.create_policy(draft)
        decisions = snapshot.select_decisions(draft, DecisionStatus.OPEN)
        errors = _find_undeclared_labels(decisions, policy)
        decisions = {key: decisions[key] for key in decisions if key not in errors}
        discard_flags = {
            sha256: decision.action == "discard"
            for sha256, decision in decisions.items()
            if decision.action in ("discard", "restore") and not decision.base_label
        }
        if discard_flags:
            snapshot.queue.set_discarded(discard_flags)
        _commit_corrections(snapshot, decisions, policy)
        ingester = Ingester(transaction, policy.config)
        errors |= _ingest_labeled_entries(ingester, snapshot, decisions, policy)
        ingester.release_held_images()  # also rewrites the queue's page and sheet
        manifest = transaction.store.load_manifest()

    conflicts = snapshot.select_decisions(draft, DecisionStatus.CONFLICTING)
    errors |= dict.fromkeys(conflicts, "its label was changed elsewhere; see “Check labels”")
    skipped_hashes = {sha256 for sha256, row in decisions.items() if row.action == "skip"}
    finished_decisions = {
        sha256: decision
        for sha256, decision in draft.decisions.items()
        if sha256 not in errors and sha256 not in skipped_hashes
    }
    _clear_decisions(workspace, finished_decisions, manifest)
    images = snapshot.entries | snapshot.records
    discarded_count = sum(discard_flags.values())
    return SaveResult(
        previous_manifest=snapshot.manifest,
        manifest=manifest,
        discarded_count=discarded_count,
        restored_count=len(discard_flags) - discarded_count,
        problems=[f"{images[sha256].path}: {reason}" for sha256, reason in errors.items()],
    )


def _find_undeclared_labels(
    decisions: Mapping[str, Decision], policy: ClassPolicy
) -> dict[str, str]:
    """Return, by hash, an error for each decision whose class has since been undeclared."""
    classes = policy.select_declared(label for row in decisions.values() for label in row.labels)
    return {
        sha256: f"'{label}' is no longer a class; add it again, or choose another"
        for sha256, decision in decisions.items()
        for label in decision.labels
        if label not in classes
    }


def _commit_corrections(
    snapshot: ReviewSnapshot, decisions: Mapping[str, Decision], policy: ClassPolicy
) -> None:
    """Relabel and remove the dataset's images that `decisions` concern."""
    corrections = {key: decision for key, decision in decisions.items() if decision.base_label}
    labels = {key: decision.labels[0] for key, decision in corrections.items() if decision.labels}
    classes = policy.select_declared(labels.values())
    healthy_classes = snapshot.select_healthy_classes(
        [*snapshot.manifest.classes, *classes.values()]
    )

    def correct_labels(record: ImageRecord, label: str) -> str:
        """Replace the predominant class, and keep any other unless the image is healthy."""
        return (
            label if label in healthy_classes else join_labels([label, *record.additional_labels])
        )

    labels = {
        sha256: correct_labels(snapshot.records[sha256], classes[label])
        for sha256, label in labels.items()
        if classes[label] != snapshot.records[sha256].label
    }
    removed_records = [
        snapshot.records[key] for key, row in corrections.items() if row.action == "discard"
    ]
    if not (labels or removed_records):
        return
    declared_classes = [*snapshot.manifest.classes, *classes.values()]
    manifest = edits.relabel_images(
        snapshot.manifest, labels, {}, declared_classes=declared_classes
    )
    manifest = edits.remove_images(manifest, removed_records)
    description = f"review: relabel {len(labels)} and remove {len(removed_records)} photos"
    snapshot.store.commit_manifest(manifest, description)


def _ingest_labeled_entries(
    ingester: Ingester,
    snapshot: ReviewSnapshot,
    decisions: Mapping[str, Decision],
    policy: ClassPolicy,
) -> dict[str, str]:
    """Ingest the queue's images that `decisions` label, and return the errors by hash."""
    queue = snapshot.queue
    hashes = {
        queue.entries[sha256].path: sha256
        for sha256, decision in decisions.items()
        if decision.labels and not decision.base_label
    }
    if not hashes:
        return {}
    annotations = SourceAnnotations()
    entries = {path: queue.entries[sha256] for path, sha256 in hashes.items()}
    classes = policy.select_declared(name for row in decisions.values() for name in row.labels)
    candidate_labels = {}
    for path, sha256 in hashes.items():
        label, *other_labels = decisions[sha256].labels
        candidate_labels[path] = (label,)
        if other_labels:
            annotations.additional_labels[path] = tuple(classes[name] for name in other_labels)
    annotate_entries(annotations, entries, candidate_labels, policy)
    source = queue.create_source(queue.origin, hashes)
    try:
        reasons = ingester.ingest_partial_source(source, annotations).rejected_files
    except NoUsableFileError as error:
        reasons = error.rejected_files
    except UnusableIdsError as error:
        reasons = dict.fromkeys(hashes, error.reason)
    return {sha256: reasons[path] for path, sha256 in hashes.items() if path in reasons}


def _clear_decisions(
    workspace: Workspace, finished_decisions: Mapping[str, Decision], manifest: Manifest
) -> None:
    """Remove `finished_decisions` from the draft, except any that changed during the save."""
    with edit_draft(workspace) as draft:
        for sha256, decision in finished_decisions.items():
            if draft.decisions.get(sha256) == decision:
                del draft.decisions[sha256]
                if decision.base_label and decision.labels:
                    draft.checked_labels[sha256] = decision.labels[0]
        draft.new_classes = [name for name in draft.new_classes if name not in manifest.classes]
