import os
import time

import pytest

from plantmodels.data.sources import create_directory_source
from tasks.common.workspace import Workspace
from tasks.datasets import hash_cache
from tasks.datasets.hash_cache import SourceHashCache

HASHES = {"a.jpg": "hash-a", "b.jpg": "hash-b"}


@pytest.fixture
def directory(tmp_path):
    directory = tmp_path / "source"
    directory.mkdir()
    for name in HASHES:
        (directory / name).write_text(name)
    return directory


def open_cache(directory):
    source = create_directory_source(directory, include_metadata=True)
    return SourceHashCache(Workspace(directory.parent), source)


def test_file_that_is_rewritten_with_its_size_and_mtime_is_a_miss(directory, monkeypatch):
    monkeypatch.setattr(hash_cache, "MIN_FILE_AGE_SECONDS", 0)
    open_cache(directory).save_hashes(HASHES)
    path = directory / "a.jpg"
    status = path.stat()
    time.sleep(0.02)  # longer than a tick of the kernel's clock
    path.write_text("c.jpg")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    assert open_cache(directory).load_hashes() == {"b.jpg": "hash-b"}


def test_file_that_was_just_written_is_not_cached(directory, monkeypatch):
    open_cache(directory).save_hashes(HASHES)
    monkeypatch.setattr(hash_cache, "MIN_FILE_AGE_SECONDS", 0)

    assert open_cache(directory).load_hashes() == {}


def test_symbolic_link_cycle_does_not_stop_the_listing(directory):
    (directory / "cycle.jpg").symlink_to("cycle.jpg")

    source = create_directory_source(directory, include_metadata=True)

    assert source.file_metadata.keys() == {*HASHES, "cycle.jpg"}
