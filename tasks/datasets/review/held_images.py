"""The review queue's images that are held for an undeclared class, and their release."""

from collections import Counter
from collections.abc import Container

from plantmodels.common.iterables import group_by
from plantmodels.data.labels.classes import find_similar_class
from plantmodels.data.labels.declarations import MAX_DISPLAYED_NAMES, ClassPolicy
from plantmodels.data.labels.source_annotations import SourceAnnotations
from plantmodels.data.manifest import Manifest
from plantmodels.data.sources import Source
from tasks.datasets.review.entry import annotate_entries
from tasks.datasets.review.queue import ReviewQueue


def list_released_images(
    queue: ReviewQueue, policy: ClassPolicy, excluded_hashes: Container[str] = ()
) -> list[tuple[Source, SourceAnnotations]]:
    """List, for each origin, the held images whose class `policy` declares."""
    held_hashes = [
        sha256
        for sha256, entry in queue.get_pending(policy.manifest).items()
        if entry.candidate_labels and sha256 not in excluded_hashes
    ]

    def get_origin(sha256: str) -> str:
        entry = queue.entries[sha256]
        return queue.origin if entry.is_reviewed else entry.origin

    batches = []
    for origin, origin_hashes in group_by(held_hashes, get_origin).items():
        hashes = _index_by_path(queue, origin, origin_hashes)
        annotations = SourceAnnotations()
        entries = {path: queue.entries[sha256] for path, sha256 in hashes.items()}
        candidate_labels = {path: tuple(entry.candidate_labels) for path, entry in entries.items()}
        annotate_entries(annotations, entries, candidate_labels, policy)
        annotations.held_files.clear()
        annotations.rejected_files.clear()
        if annotations.labels:
            released_hashes = {path: hashes[path] for path in annotations.labels}
            batches.append((queue.create_source(origin, released_hashes), annotations))
    return batches


def count_held_images(queue: ReviewQueue, manifest: Manifest) -> Counter[str]:
    """Count the held images by their first candidate label."""
    entries = queue.get_pending(manifest).values()
    return Counter(entry.candidate_labels[0] for entry in entries if entry.candidate_labels)


def format_held_summary(queue: ReviewQueue, manifest: Manifest) -> str:
    """Summarize the held images and the remedies; empty if there are none."""
    counts = count_held_images(queue, manifest)
    if not counts:
        return ""

    def format_name(name: str, count: int) -> str:
        similar_class = find_similar_class(name, manifest.classes)
        detail = f", close to the class '{similar_class}'" if similar_class else ""
        return f"'{name}' ({count}{detail})"

    most_common = counts.most_common(MAX_DISPLAYED_NAMES)
    names = ", ".join(format_name(name, count) for name, count in most_common)
    if len(counts) > MAX_DISPLAYED_NAMES:
        names += " and more; see `plantlab data classes`"
    return (
        f"{counts.total()} photos are held under names that are not classes: {names}. Map another "
        "name for a class under data.aliases in params.yaml; declare a new disease or condition "
        f"with `plantlab data accept NAME`; label any other photos with `plantlab review`."
    )


def _index_by_path(queue: ReviewQueue, origin: str, hashes: list[str]) -> dict[str, str]:
    """Key `hashes` by their paths in `origin` if those are unique, or else by their copies'."""
    hashes_by_source_path = {queue.entries[sha256].source_path: sha256 for sha256 in hashes}
    # An inbox may have held different images at one path.
    if origin != queue.origin and len(hashes_by_source_path) == len(hashes):
        return hashes_by_source_path
    return {queue.entries[sha256].path: sha256 for sha256 in hashes}
