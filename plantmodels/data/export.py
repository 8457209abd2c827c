"""Export of a dataset version as plain files, with one directory per class."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from plantmodels.data.labels.multi_label import join_labels
from plantmodels.data.manifest import ImageRecord, Manifest
from plantmodels.data.store import DatasetStore

MAX_NAME_BYTES = 200
MAX_SUFFIX_LENGTH = 11
REJECT_DIRECTORY = ".reject"  # hidden, so that it is no class when the export is added again


def export_images(
    store: DatasetStore, manifest: Manifest, output_directory: Path
) -> Iterator[tuple[str, ImageRecord]]:
    """Write each labeled image under the empty `output_directory`, and yield its relative path.

    The reject examples are written to `REJECT_DIRECTORY`, and are not yielded.
    """
    list(_write_images(store, manifest.reject_examples, output_directory / REJECT_DIRECTORY))
    yield from _write_images(store, manifest.records, output_directory)


def _write_images(
    store: DatasetStore, records: Sequence[ImageRecord], output_directory: Path
) -> Iterator[tuple[str, ImageRecord]]:
    used_paths: set[str] = set()
    for record, data in store.read_images(records):
        directories = [join_labels(record.labels)] if record.label else []
        relative_path = allocate_unique_path(directories, record.path, record.sha256, used_paths)
        output_path = output_directory / relative_path
        output_path.parent.mkdir(exist_ok=True)
        output_path.write_bytes(data)
        yield relative_path, record


def allocate_unique_path(
    directories: Sequence[str], original_path: str, sha256: str, used_paths: set[str]
) -> str:
    """Return a relative path under `directories` for the file name of `original_path`.

    The path cannot leave its root directory. It gets a part of `sha256` if it is already in
    `used_paths`, to which it is then added, case-folded.
    """
    original = PurePosixPath(original_path)
    stem = "/".join(map(_sanitize_name, [*directories, original.stem]))
    # The temporary prefix keeps the suffix's dot from being replaced as a leading one.
    suffix = _sanitize_name(f"x{original.suffix}")[1:][:MAX_SUFFIX_LENGTH]
    path = stem + suffix
    if path.casefold() in used_paths:
        path = f"{stem}-{sha256[:12]}{suffix}"
    used_paths.add(path.casefold())
    return path


def _sanitize_name(name: str) -> str:
    """Return `name` as one path component: no separator, control character or leading dot."""
    sanitized_name = re.sub(r"[/\\\x00-\x1f]|^\.", "_", name)
    return sanitized_name.encode()[:MAX_NAME_BYTES].decode(errors="ignore")
