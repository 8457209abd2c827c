"""Open the source or annotation file at a location: on disk, in an archive, or on S3."""

import logging
import posixpath
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from plantmodels.common.errors import PlantlabError
from plantmodels.data.archives import open_archive_source
from plantmodels.data.decoding.decoder import UnreadableImageError
from plantmodels.data.exports.formats import ANNOTATION_SUFFIXES, WORKBOOK_SUFFIXES
from plantmodels.data.exports.yolo import is_name_file
from plantmodels.data.labels.annotation_files import AnnotationFile, has_column
from plantmodels.data.labels.paths import PathIndex
from plantmodels.data.sources import Source, create_directory_source, format_path, read_file_bytes

if TYPE_CHECKING:
    from tasks.storage.s3_location import S3Location

logger = logging.getLogger(__name__)

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


@dataclass(frozen=True)
class AnnotationOptions:
    """The command-line options that control how annotation files are read."""

    label_column: str | None = None
    group_column: str | None = None
    file_column: str | None = None
    encoding: str | None = None


def is_s3_url(location: str) -> bool:
    """Return whether `location` is on S3."""
    return location.lower().startswith("s3://")


def resolve_location(location: str, base_directory: Path) -> str:
    """Make a local `location` absolute against `base_directory`. An S3 URL is unchanged."""
    if is_s3_url(location):
        return location
    return str(base_directory / Path(location).expanduser())


def check_source_exists(location: str) -> None:
    """Raise `PlantlabError` if `location` is local, and neither a directory nor a file."""
    if not (is_s3_url(location) or Path(location).is_dir() or Path(location).is_file()):
        raise PlantlabError(
            f"{location} is not a folder; give one with a sub-folder a class, a zip or tar file, "
            "or an s3:// prefix."
        )


def open_s3_location(url: str) -> "S3Location":
    """Return the object or prefix at `url`. Only a command that calls this imports boto3."""
    from tasks.storage.s3_location import S3Location

    return S3Location(url)


@contextmanager
def open_source(
    location: str, temporary_directory: Path, name_encoding: str | None = None
) -> Iterator[Source]:
    """Yield the directory, archive or S3 prefix at `location`.

    An archive on S3 is downloaded to `temporary_directory`. `name_encoding` is that of a zip file's
    member names, and is detected if None.
    """
    if is_s3_url(location):
        if not location.lower().endswith(ARCHIVE_SUFFIXES):
            yield open_s3_location(location).list_source()
            return
        archive_path = open_s3_location(location).download(temporary_directory / "archive")
        origin = location
    else:
        if Path(location).is_dir():
            yield create_directory_source(Path(location), include_metadata=True)
            return
        check_source_exists(location)
        archive_path = Path(location)
        origin = format_path(archive_path.resolve())
    with open_archive_source(archive_path, origin, name_encoding) as source:
        yield source


@contextmanager
def open_box_source(location: str, source: Source) -> Iterator[Source]:
    """Yield the annotations at `location`: a file, also one within `source`, or any source."""
    if location.lower().endswith((*ANNOTATION_SUFFIXES, *WORKBOOK_SUFFIXES)):
        file = open_annotation_file(location, source)
        yield Source(file.location, {posixpath.join(file.directory, file.name): lambda: file.data})
        return
    if not (is_s3_url(location) or Path(location).exists()):
        raise PlantlabError(f"--boxes {location} does not exist; give a file or a directory.")
    with (
        tempfile.TemporaryDirectory() as directory,
        open_source(location, Path(directory)) as boxes,
    ):
        # YOLO's class names are beside its directory of labels.
        name_files = {path: read for path, read in source.files.items() if is_name_file(path)}
        has_names = any(map(is_name_file, boxes.files))
        yield boxes if has_names else replace(boxes, files=name_files | dict(boxes.files))


def open_annotation_files(
    labels: str | None, groups: str | None, options: AnnotationOptions, source: Source | None = None
) -> tuple[AnnotationFile | None, AnnotationFile | None]:
    """Return the annotation files at the locations `labels` and `groups`."""

    def open_file(
        location: str, value_column: str | None, id_column: str | None = None
    ) -> AnnotationFile:
        return replace(
            open_annotation_file(location, source),
            value_column=value_column,
            id_column=id_column,
            file_column=options.file_column,
            encoding=options.encoding,
            is_replaceable=False,
            on_summary=lambda lines: log_summary_once(location, *lines),
        )

    id_column = "none" if groups else options.group_column  # `groups` overrides ids in `labels`
    label_file = open_file(labels, options.label_column, id_column) if labels else None
    id_file = open_file(groups, options.group_column) if groups else None
    if label_file and id_file and options.file_column:
        # The two files may have different headers for their file columns.
        if not has_column(id_file, options.file_column):
            id_file = replace(id_file, file_column=None)
        elif not has_column(label_file, options.file_column):
            label_file = replace(label_file, file_column=None)
    return label_file, id_file


def open_annotation_file(location: str, source: Source | None = None) -> AnnotationFile:
    """Return the annotation file at `location`: on S3, on disk, or else within `source`."""
    name = PurePosixPath(format_path(location)).name
    source_prefix = f"{source.origin.rstrip('/')}/" if source else ""
    member_path = None
    if source and not is_s3_url(location) and not Path(location).exists():
        member_path = _find_in_source(location, source)
    try:
        if is_s3_url(location):
            with tempfile.TemporaryDirectory() as temporary_directory:
                download_path = Path(temporary_directory, "annotations")
                data = read_file_bytes(open_s3_location(location).download(download_path))
        elif source and member_path:
            name = posixpath.basename(member_path)
            data = source.files[member_path]()
            location = source_prefix + member_path
        else:
            data = read_file_bytes(Path(location))
            location = format_path(Path(location).resolve())
    except UnreadableImageError as error:
        raise PlantlabError(f"The sheet {location} cannot be used: {error}.") from error
    directory = ""
    if source and location.startswith(source_prefix):
        directory = posixpath.dirname(location.removeprefix(source_prefix))
    return AnnotationFile(name, data, location=location, directory=directory)


@cache
def log_summary_once(location: str, *lines: str) -> None:
    """Log a summary of the file at `location`, which a flow reads in its preflight check too."""
    for line in lines:
        logger.info("%s", line)


def _find_in_source(location: str, source: Source) -> str | None:
    """Return the path of the only file of `source` that `location` can mean."""
    index = PathIndex(source.files)
    file_name = PurePosixPath(format_path(location)).name
    paths = index.find_paths(location) or index.find_paths(file_name)
    return paths[0] if len(paths) == 1 else None
