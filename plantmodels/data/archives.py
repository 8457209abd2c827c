"""Zip and tar files as sources. Members are read into memory, and never extracted to disk."""

import lzma
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from plantmodels.common.errors import PlantlabError
from plantmodels.common.files import decode_text, detect_encoding
from plantmodels.data.decoding.decoder import UnreadableImageError
from plantmodels.data.sources import (
    FileReader,
    Source,
    format_path,
    is_ignored_file,
    validate_file_size,
)

MAX_MEMBERS = 2_000_000
# Of uncompressed to compressed size. Camera images are near 1, and uniform BMPs reach about 20.
MAX_EXPANSION_RATIO = 100
# The ratio is not enforced below this uncompressed size.
ALWAYS_ALLOWED_BYTES = 2**30
CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    OSError,
)
ZIP_UTF8_FLAG = 0x800
ZIP_ENCRYPTED_FLAG = 0x1
SUPPORTED_ZIP_COMPRESSIONS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)


class ArchiveMember(NamedTuple):
    """An entry of a zip or tar file, other than a directory."""

    name: str
    size: int  # uncompressed, as the header declares it
    read: FileReader
    is_link: bool


@contextmanager
def open_archive_source(path: Path, origin: str, encoding: str | None = None) -> Iterator[Source]:
    """Yield the zip or tar file at `path` as a source, whose readers work until the block ends.

    Args:
        path: the archive on local disk.
        origin: the location that the user gave, for `Source.origin` and error messages.
        encoding: of the zip member names that are not flagged as UTF-8; detected if None.
    """
    with _translate_corruption_errors(origin):
        archive = _open_archive(path, origin)
    with archive:
        with _translate_corruption_errors(origin):
            if isinstance(archive, tarfile.TarFile):
                members = _iterate_tar_members(archive)
            else:
                members = _iterate_zip_members(archive, encoding)
            max_total_bytes = max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION_RATIO * path.stat().st_size)
            files = _create_readers(members, origin, max_total_bytes)
        yield Source(origin, files)


def _open_archive(path: Path, origin: str) -> tarfile.TarFile | zipfile.ZipFile:
    if tarfile.is_tarfile(path):
        return tarfile.open(path)
    if zipfile.is_zipfile(path):
        return zipfile.ZipFile(path)
    raise PlantlabError(
        f"{origin} is not a directory or a complete zip or tar file; pass one of those."
    )


@contextmanager
def _translate_corruption_errors(origin: str) -> Iterator[None]:
    try:
        yield
    except (*CORRUPTION_ERRORS, UnicodeDecodeError) as error:
        raise PlantlabError(f"{origin} cannot be read ({error}); copy it again.") from error


def _create_readers(
    members: Iterable[ArchiveMember], origin: str, max_total_bytes: int
) -> dict[str, FileReader]:
    """Return a reader for each member by path, enforcing the limits from the headers alone."""
    readers: dict[str, FileReader] = {}
    total_bytes = 0
    for member_count, member in enumerate(members, 1):
        total_bytes += member.size
        if total_bytes > max_total_bytes:
            raise PlantlabError(
                f"{origin} expands to over {MAX_EXPANSION_RATIO} times its size (at least "
                f"{total_bytes:,} bytes); if you trust it, extract it and add the directory."
            )
        if member_count > MAX_MEMBERS:
            raise PlantlabError(f"{origin} has over {MAX_MEMBERS:,} files; split it.")
        member_path = PureWindowsPath(format_path(member.name))  # accepts both separators
        if any(is_ignored_file(part) for part in member_path.parts if part != ".."):
            continue
        is_outside_root = bool(member_path.root) or ".." in member_path.parts
        if member_path.as_posix() in readers:  # an archive can have duplicate names
            unique_name = f"{member_path.stem} ({member_count}){member_path.suffix}"
            member_path = member_path.parent / unique_name
        readers[member_path.as_posix()] = partial(_read_member, member, is_outside_root)
    return readers


def _read_member(member: ArchiveMember, is_outside_root: bool) -> bytes:
    if is_outside_root:
        raise UnreadableImageError("its path leads out of the archive")
    if member.is_link:
        raise UnreadableImageError("a link, not a file")
    validate_file_size(member.size)
    try:
        return member.read()
    except CORRUPTION_ERRORS as error:
        raise UnreadableImageError(f"damaged in the archive ({error})") from error


def _iterate_tar_members(archive: tarfile.TarFile) -> Iterator[ArchiveMember]:
    def read_content(info: tarfile.TarInfo) -> bytes:
        file = archive.extractfile(info)
        return file.read() if file else b""

    for info in archive:
        if not info.isdir():
            reader = partial(read_content, info)
            yield ArchiveMember(info.name, info.size, reader, is_link=not info.isfile())


def _iterate_zip_members(archive: zipfile.ZipFile, encoding: str | None) -> Iterator[ArchiveMember]:
    def read_content(info: zipfile.ZipInfo) -> bytes:
        with archive.open(info) as file:
            return file.read(info.file_size)  # bounded, in case the header understates the size

    infos = [info for info in archive.infolist() if not info.filename.endswith(("/", "\\"))]
    decoded_names = _decode_member_names(infos, encoding)
    for info in infos:
        if info.flag_bits & ZIP_ENCRYPTED_FLAG:
            raise PlantlabError(
                f"{archive.filename} is password-protected; extract it and add the directory."
            )
        if info.compress_type not in SUPPORTED_ZIP_COMPRESSIONS:
            raise PlantlabError(
                f"{archive.filename} uses zip compression method {info.compress_type}, and only "
                "deflate is supported; extract it and add the directory."
            )
        yield ArchiveMember(
            name=decoded_names.get(info) or info.filename,
            size=info.file_size,
            read=partial(read_content, info),
            is_link=stat.S_ISLNK(info.external_attr >> 16),
        )


def _decode_member_names(
    infos: list[zipfile.ZipInfo], encoding: str | None
) -> dict[zipfile.ZipInfo, str]:
    """Return the non-ASCII names that macOS and Windows write without stating their encoding."""
    raw_names = {
        info: info.orig_filename.encode("cp437")  # reverses the decoding of zipfile
        for info in infos
        if not info.flag_bits & ZIP_UTF8_FLAG and not info.orig_filename.isascii()
    }
    if not raw_names:
        return {}
    if not encoding:
        # A directory's name repeats for each of its files, which would skew the detector.
        parts = dict.fromkeys(part for name in raw_names.values() for part in name.split(b"/"))
        encoding = detect_encoding(b"\n".join(part for part in parts if not part.isascii()))
    return {
        info: decode_text(name, f"The zip member '{info.filename}'", encoding)
        for info, name in raw_names.items()
    }
