"""Keep the columns of each queued image, and the photo of each crop, until it is ingested."""

import hashlib
from collections.abc import Iterable
from functools import cache

from plantmodels.data.crops import ExportContents
from plantmodels.data.labels.source_annotations import SourceAnnotations
from plantmodels.data.manifest import Manifest
from plantmodels.data.record_builder import QueuedImage
from plantmodels.data.sources import Source
from plantmodels.data.splitting.hold_outs import DOMAIN_COLUMN
from plantmodels.data.user_columns import get_value_key
from tasks.common.locks import acquire_workspace_lock
from tasks.common.workspace import Workspace
from tasks.datasets.review.entry import ReviewEntry
from tasks.datasets.review.queue import EnqueueResult, ReviewQueue
from tasks.datasets.state_files import QUEUED_IMAGES, read_state_file, write_state_file


def load_queued_images(workspace: Workspace) -> dict[str, QueuedImage]:
    """Return, by SHA-256, the queued images that have columns or are crops."""
    entries = read_state_file(workspace, QUEUED_IMAGES).get("images", {})
    return {
        sha256: QueuedImage(values["columns"], values["photo"])
        for sha256, values in entries.items()
    }


def list_held_out_hashes(queue: ReviewQueue, manifest: Manifest) -> set[str]:
    """Return the queued images that a hold-out rule matches, or whose photo is not in `train`."""
    held_out_photos = {record.sha256 for record in manifest.all_records if record.split != "train"}
    images = load_queued_images(queue.workspace)

    def is_held_out(sha256: str, entry: ReviewEntry) -> bool:
        image = images.get(sha256, QueuedImage({}, ""))
        values = image.columns | entry.columns | {DOMAIN_COLUMN: entry.domain}
        return image.photo_sha256 in held_out_photos or any(
            (name, get_value_key(value)) in manifest.hold_outs for name, value in values.items()
        )

    return {sha256 for sha256, entry in queue.entries.items() if is_held_out(sha256, entry)}


def enqueue_images(
    queue: ReviewQueue,
    source: Source,
    annotations: SourceAnnotations,
    paths: Iterable[str],
    manifest: Manifest,
) -> EnqueueResult:
    """Call `queue.add_images`, and record what its entries have no field for."""
    result = queue.add_images(source, annotations, paths, manifest)
    export = source.export or ExportContents({})

    @cache
    def hash_photo(photo_path: str) -> str:
        return hashlib.sha256(export.photos[photo_path]()).hexdigest()

    new_images = {
        sha256: QueuedImage(
            annotations.columns.get(path, {}),
            hash_photo(export.crops[path].photo_path) if path in export.crops else "",
        )
        for path, sha256 in result.hashes.items()
    }
    new_images = {sha256: image for sha256, image in new_images.items() if any(image)}
    if new_images:
        _save_queued_images(queue.workspace, new_images)
    return result


def _save_queued_images(workspace: Workspace, new_images: dict[str, QueuedImage]) -> None:
    holder_description = "another command that is changing the review queue"
    with acquire_workspace_lock(workspace, "review", holder_description):
        images = load_queued_images(workspace)
        for sha256, image in new_images.items():
            previous = images.get(sha256, image)
            images[sha256] = QueuedImage(
                previous.columns | image.columns, image.photo_sha256 or previous.photo_sha256
            )
        entries = {
            sha256: {"columns": image.columns, "photo": image.photo_sha256}
            for sha256, image in images.items()
        }
        write_state_file(workspace, QUEUED_IMAGES, {"images": entries})
