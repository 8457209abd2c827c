"""Atomic writes, format version checks and text decoding."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from plantmodels.common.errors import PlantlabError


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block raises no exception.

    Creates the parent directories, and syncs the file to disk before the rename.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def validate_empty_directory(directory: Path) -> None:
    """Raise `PlantlabError` unless `directory` is empty or does not exist."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise PlantlabError(f"{directory} already holds files; name a new or empty directory.")


def validate_format_version(version: int, max_version: int, path: Path) -> None:
    """Raise `PlantlabError` if `version`, the format of `path`, is above `max_version`."""
    if version > max_version:
        raise PlantlabError(
            f"{path} has format {version} and this plantlab reads up to {max_version}; "
            "upgrade plantlab."
        )


def detect_encoding(data: bytes) -> str | None:
    """Return the name of the most likely text encoding of `data`; None if it is binary."""
    import chardet

    return chardet.detect(data, max_bytes=len(data) + 1, prefer_superset=True)["encoding"]


def decode_text(data: bytes, name: str, encoding: str | None = None) -> str:
    """Decode `data` with `encoding`, which is detected if None. `name` is for error messages."""
    encoding = encoding or detect_encoding(data)
    if not encoding:
        raise PlantlabError(f"{name} is not text or a workbook; save it as CSV or Excel.")
    try:
        return data.decode(encoding)
    except LookupError as error:
        raise PlantlabError(
            f"'{encoding}' is not a text encoding; give --encoding one such as gbk or cp1252."
        ) from error
    except UnicodeError as error:
        raise PlantlabError(
            f"{name} is not {encoding} text ({error}); give its encoding with --encoding, or save "
            "it as UTF-8."
        ) from error
