"""`Source`, the read-only view of a directory, archive or S3 prefix, and its directory backend."""

import os
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from plantmodels.common.errors import PlantlabError
from plantmodels.common.parallel import map_in_threads
from plantmodels.data.crops import ExportContents
from plantmodels.data.decoding.decoder import UnreadableImageError

MAX_FILE_BYTES = 200 * 2**20
# The thumbnail, recycle and snapshot entries of operating systems and NAS devices, in lower case
IGNORED_NAMES = {
    *("__macosx", "network trash folder", "temporary items"),  # macOS
    *("thumbs.db", "ehthumbs.db", "desktop.ini"),  # Windows
    *("$recycle.bin", "recycler", "system volume information"),  # Windows volumes
    *("@eadir", "@tmp", "@sharebin", "@sharesnap", "#recycle", "#snapshot"),  # Synology, Asustor
    *("@__thumb", "@recycle", "@recently-snapshot", "@transcode", "network recycle bin"),  # QNAP
    *("recycle bin", "recycle-bin", "trashbox"),  # Netgear, Zyxel, Buffalo
    *("~snapshot", "lost+found"),  # NetApp, Linux
}
# Hidden files, Office's lock files, and Synology's thumbnails outside their directory
IGNORED_PREFIXES = (".", "~$", "synofile_thumb", "synophoto_thumb", "synophoto:thumb")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".webp"),
    *(".tif", ".tiff", ".bmp", ".gif", ".heic", ".heif", ".hif", ".avif"),
)
# Marks a stored rejection reason as temporary.
UNAVAILABLE_PREFIX = "unavailable: "

FileReader = Callable[[], bytes]


class UnavailableFileError(UnreadableImageError):
    """A file may become readable with no change to its fingerprint, as an archived object does."""

    def __str__(self) -> str:
        return UNAVAILABLE_PREFIX + super().__str__()


class FileMetadata(NamedTuple):
    """What a directory or bucket listing reports about a file."""

    fingerprint: str  # changes whenever the file does
    arrival_time: float  # of the last write, in seconds since the epoch
    location: str  # the absolute path or URL, without Unicode normalization


@dataclass(frozen=True)
class Source:
    """A set of files to ingest, keyed by POSIX path relative to `origin`."""

    origin: str
    # In the order that is fastest to read. A reader may raise `UnreadableImageError`.
    files: Mapping[str, FileReader]
    max_concurrent_reads: int = 1
    file_metadata: Mapping[str, FileMetadata] = field(default_factory=dict)
    # The SHA-256 of each file that need not be read again
    hashes: Mapping[str, str] = field(default_factory=dict)
    export: ExportContents | None = None  # set if `files` has crops in place of annotated photos


def create_directory_source(directory: Path, include_metadata: bool = False) -> Source:
    """List `directory` recursively. `include_metadata` fills `Source.file_metadata`."""
    file_paths = {
        format_path(file_path.relative_to(directory).as_posix()): file_path
        for file_path in walk_files(directory)
    }
    file_metadata = {}
    if include_metadata:
        for path, file_path in file_paths.items():
            try:
                file_metadata[path] = _read_file_metadata(file_path)
            except FileNotFoundError:  # an upload's temporary file may have been renamed
                continue
            except OSError as error:  # reading the file reports the cause
                file_metadata[path] = FileMetadata(f"errno {error.errno}", 0.0, str(file_path))
    files = {path: partial(read_file_bytes, file_path) for path, file_path in file_paths.items()}
    return Source(format_path(directory.resolve()), files, file_metadata=file_metadata)


def walk_files(directory: Path) -> Iterator[Path]:
    """Yield the files under `directory` in a deterministic order, following symbolic links.

    Names that `is_ignored_file` matches are skipped.
    """
    root = directory.resolve()

    def raise_listing_error(error: OSError) -> None:
        raise PlantlabError(
            f"The directory {error.filename} cannot be listed ({error.strerror}); check its path "
            "and permissions."
        )

    def filter_names(names: list[str]) -> list[str]:
        return sorted(name for name in names if not is_ignored_file(name))

    def is_internal_link(path: Path) -> bool:
        """Return whether `path` links to a directory that the walk reaches by its real path."""
        target = path.resolve()
        if not path.is_symlink() or not target.is_relative_to(root):
            return False
        return not any(map(is_ignored_file, target.relative_to(root).parts))

    visited_directories = set()
    entries = os.walk(directory, onerror=raise_listing_error, followlinks=True)
    for parent, directory_names, file_names in entries:
        real_parent = os.path.realpath(parent)
        if real_parent in visited_directories:  # symbolic links can form a cycle
            directory_names.clear()
            continue
        visited_directories.add(real_parent)
        directory_names[:] = [
            name
            for name in filter_names(directory_names)
            if not is_internal_link(Path(parent, name))
        ]
        yield from (Path(parent, name) for name in filter_names(file_names))


def read_file_bytes(path: Path) -> bytes:
    """Return the content of `path`.

    Raises:
        UnreadableImageError: if the file is missing, unreadable or above `MAX_FILE_BYTES`.
    """
    try:
        if not path.is_file():
            raise UnreadableImageError("no such file")
        validate_file_size(path.stat().st_size)
        return path.read_bytes()
    except OSError as error:
        raise UnreadableImageError(f"cannot be read ({error.strerror})") from error


def validate_file_size(byte_count: int) -> None:
    """Raise `UnreadableImageError` if `byte_count` exceeds `MAX_FILE_BYTES`."""
    if byte_count > MAX_FILE_BYTES:
        raise UnreadableImageError(f"larger than {MAX_FILE_BYTES // 2**20} MB")


def format_path(path: Path | str) -> str:
    """Return `path` as NFC-normalized text, with bytes that are not UTF-8 backslash-escaped."""
    return unicodedata.normalize("NFC", os.fsencode(path).decode(errors="backslashreplace"))


def is_ignored_file(name: str) -> bool:
    """Return whether the file or directory `name` is hidden, or belongs to an OS or a NAS."""
    return name.lower().startswith(IGNORED_PREFIXES) or name.lower() in IGNORED_NAMES


def is_image_path(path: str) -> bool:
    """Return whether `path` has one of `IMAGE_SUFFIXES`, in any case."""
    return PurePosixPath(path).suffix.lower() in IMAGE_SUFFIXES


def find_restored_addresses(source: Source, reasons: Mapping[str, str]) -> list[str]:
    """Return the addresses that were rejected as unavailable, and whose rejection has expired.

    `reasons` is keyed by address, which is `<source.origin>/<path>`. A rejection expires when the
    file can be read, or is no longer listed: it may be uploaded again with the same fingerprint.
    """

    def is_restored(address: str) -> bool:
        read_file = source.files.get(address.removeprefix(f"{source.origin}/"))
        try:
            if read_file:
                read_file()
        except UnavailableFileError:
            return False
        except UnreadableImageError:  # rejected for another reason, which the next read records
            pass
        return True

    addresses = [
        address for address, reason in reasons.items() if reason.startswith(UNAVAILABLE_PREFIX)
    ]
    results = map_in_threads(is_restored, addresses, source.max_concurrent_reads)
    return [address for address, restored in zip(addresses, results, strict=True) if restored]


def _read_file_metadata(path: Path) -> FileMetadata:
    status = path.stat()
    # The inbox stores this string, so its format is fixed. It includes the permissions, so that
    # a file is retried once it becomes readable.
    fingerprint = (
        f"({status.st_size}, {status.st_mtime_ns}, {status.st_mode}, "
        f"{status.st_uid}, {status.st_gid})"
    )
    # Copying tools preserve the camera's mtime, but cannot preserve ctime.
    return FileMetadata(fingerprint, arrival_time=status.st_ctime, location=str(path))
