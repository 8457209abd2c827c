"""List the boxes of photos on disk, for prediction. The crops are those that training uses."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from plantmodels.common.errors import PlantlabError
from plantmodels.data.crops import PixelBox, Region
from plantmodels.data.decoding.decoder import UnreadableImageError
from plantmodels.data.exports.expansion import (
    create_cropper_cache,
    format_empty_export_error,
    read_export,
)
from plantmodels.data.exports.yolo import is_name_file
from plantmodels.data.labels.multi_label import join_labels
from plantmodels.data.sources import (
    FileReader,
    Source,
    format_path,
    is_image_path,
    read_file_bytes,
    walk_files,
)

SIDECAR_SUFFIXES = (".xml", ".json", ".txt")


class PhotoBox(NamedTuple):
    """One box of a photo. If `box` is None, `read_crop` raises with the reason."""

    photo_path: Path
    box: PixelBox | None
    label: str  # as the annotations spell it; may be empty
    read_crop: FileReader  # returns an image file, or raises `UnreadableImageError`


def iterate_photo_boxes(
    photos: Iterable[Path], boxes: Path | None = None, encoding: str | None = None
) -> Iterator[PhotoBox]:
    """Yield the boxes of `photos`, which are files or directories, one photo after another.

    The annotations are in the file or directory `boxes`, or else among the photos. A photo without
    a box, and an annotation without a photo, each yield one item whose `box` is None. Reading the
    crops in this order decodes each photo once.

    Raises:
        PlantlabError: if no photo has an annotation.
    """
    photos = list(photos)
    paths = _list_files(photos)
    source = _create_source(", ".join(map(str, photos)), paths)
    box_source = None
    if boxes:
        if not boxes.exists():
            raise PlantlabError(f"--boxes {boxes} does not exist; give a file or a directory.")
        box_source = _create_source(str(boxes), _list_files([boxes]))
    export = read_export(source, box_source, encoding)
    if not export.annotations:
        raise PlantlabError(format_empty_export_error(source.origin, export))
    get_cropper = create_cropper_cache(source.files)

    def create_box(key: str, region: Region, label: str) -> PhotoBox:
        try:
            box = get_cropper(key).locate_region(region)
        except UnreadableImageError as error:
            return _create_failure(paths[key], str(error), label)
        return PhotoBox(paths[key], box, label, lambda: get_cropper(key).encode_crop(box))

    for key in filter(is_image_path, paths):
        labels_by_region: dict[Region, list[str]] = {}
        for shape in export.annotations[key].shapes if key in export.annotations else ():
            labels_by_region.setdefault(shape.region, []).extend(filter(None, shape.labels))
        for region, labels in labels_by_region.items():
            yield create_box(key, region, join_labels(sorted(map(str.strip, labels))))
        if not labels_by_region:
            yield _create_failure(paths[key], "it has no box")
    if any(path.is_dir() for path in photos):  # single files select some of the annotated photos
        for key, reason in export.errors.items():
            yield _create_failure(paths.get(key, Path(key)), reason)


def _list_files(locations: Iterable[Path]) -> dict[str, Path]:
    """Return the files at `locations`, with each single file's sidecars, by absolute path."""
    paths: list[Path] = []
    parent_directories = set()
    for location in locations:
        if location.is_dir():
            paths += walk_files(location)
        elif is_image_path(location.name):
            paths += [location, *filter(Path.is_file, map(location.with_suffix, SIDECAR_SUFFIXES))]
        else:
            paths.append(location)
        parent_directories.add(location.absolute().parent)
    if any(path.suffix == ".txt" for path in paths):  # YOLO's names are beside its `labels`
        for directory in sorted(parent_directories):
            paths += sorted(path for path in directory.glob("*") if is_name_file(path.name))
    return {format_path(path.absolute().as_posix()): path for path in paths}


def _create_source(origin: str, paths: dict[str, Path]) -> Source:
    return Source(origin, {key: partial(read_file_bytes, path) for key, path in paths.items()})


def _create_failure(photo_path: Path, reason: str, label: str = "") -> PhotoBox:
    def raise_error() -> bytes:
        raise UnreadableImageError(reason)

    return PhotoBox(photo_path, None, label, raise_error)
