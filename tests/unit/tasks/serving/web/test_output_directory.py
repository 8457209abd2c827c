"""A web export replaces an earlier one, and no other file."""

import hashlib
import json
from unittest.mock import patch

import pytest

from plantmodels.common.errors import PlantlabError
from tasks.serving.web.output_directory import INVENTORY_FILENAME, write_files

FIRST_EXPORT = {"model/a.bin": b"a", "index.html": b"first"}
SECOND_EXPORT = {"model/b.bin": b"b", "index.html": b"second"}


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.name != INVENTORY_FILENAME)
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in paths
        if path.is_file()
    }


def test_export_replaces_the_earlier_one_and_keeps_other_files(tmp_path):
    write_files(tmp_path, FIRST_EXPORT)
    (tmp_path / "model" / "notes.txt").write_bytes(b"notes")

    write_files(tmp_path, SECOND_EXPORT)

    assert read_files(tmp_path) == SECOND_EXPORT | {"model/notes.txt": b"notes"}


def test_unrelated_directory_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_bytes(b"notes")
    with pytest.raises(PlantlabError, match="already holds files"):
        write_files(tmp_path, FIRST_EXPORT)
    assert read_files(tmp_path) == {"notes.txt": b"notes"}


@pytest.mark.parametrize("name", SECOND_EXPORT)
def test_edited_or_foreign_file_is_not_replaced(tmp_path, name):
    write_files(tmp_path, FIRST_EXPORT)
    (tmp_path / name).write_bytes(b"edited")

    with pytest.raises(PlantlabError, match="was edited"):
        write_files(tmp_path, SECOND_EXPORT)

    assert read_files(tmp_path) == FIRST_EXPORT | {name: b"edited"}


def test_interrupted_export_can_be_replaced(tmp_path):
    write_files(tmp_path, FIRST_EXPORT)
    with (
        patch("pathlib.Path.resolve", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        write_files(tmp_path, SECOND_EXPORT)

    write_files(tmp_path, {"index.html": b"third"})

    assert read_files(tmp_path) == {"index.html": b"third"}


def test_file_outside_the_directory_is_not_deleted(tmp_path):
    (tmp_path / "notes.txt").write_bytes(b"notes")
    (tmp_path / "site").mkdir()
    entry = {"path": "../notes.txt", "sha256": hashlib.sha256(b"notes").hexdigest()}
    (tmp_path / "site" / INVENTORY_FILENAME).write_text(json.dumps({"format": 1, "files": [entry]}))

    write_files(tmp_path / "site", FIRST_EXPORT)

    assert (tmp_path / "notes.txt").exists()


@pytest.mark.parametrize(("text", "message"), [("{", "damaged"), ('{"format": 2}', "upgrade")])
def test_unreadable_inventory_is_refused(tmp_path, text, message):
    (tmp_path / INVENTORY_FILENAME).write_text(text)
    with pytest.raises(PlantlabError, match=message):
        write_files(tmp_path, FIRST_EXPORT)
