"""Directories and archives skip the files of operating systems and NAS devices."""

import shutil

import pytest

from plantmodels.data.archives import open_archive_source
from plantmodels.data.sources import create_directory_source, is_image_path

IMAGE_PATHS = {"rust/1.jpg", "rust/2.AVIF", "@home/#3.jpg", "recycled/4.heic"}
IGNORED_PATHS = {
    "rust/@eaDir/1.jpg/SYNOFILE_THUMB_M.jpg",
    "rust/SYNOPHOTO_THUMB_XL.jpg",
    "rust/.@__thumb/s1001.jpg",
    "#recycle/rust/5.jpg",
    "#snapshot/GMT+01-2024.01.01/rust/1.jpg",
    "@Recycle/rust/6.jpg",
    "@Recently-Snapshot/rust/1.jpg",
    "$RECYCLE.BIN/S-1-5-21/$R1.jpg",
}


@pytest.fixture
def source_directory(tmp_path):
    for path in IMAGE_PATHS | IGNORED_PATHS:
        (tmp_path / "source" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "source" / path).touch()
    return tmp_path / "source"


def test_directory_skips_nas_files(source_directory):
    assert (
        set(filter(is_image_path, create_directory_source(source_directory).files)) == IMAGE_PATHS
    )


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_archive_skips_nas_files(source_directory, tmp_path, archive_format):
    path = shutil.make_archive(tmp_path / "archive", archive_format, source_directory)
    with open_archive_source(tmp_path / path, "archive") as source:
        assert set(source.files) == IMAGE_PATHS
