"""The ingestion state and the review queue in their stored formats 1 and 2."""

import json
import shutil
from pathlib import Path

import pytest

from plantmodels.data.manifest import Manifest
from tasks.datasets.ingestion_state import IngestionState
from tasks.datasets.review.entry import ReviewEntry
from tasks.datasets.review.queue import ReviewQueue
from tests.support.workspace_driver import WorkspaceDriver

FIXTURE_DIRECTORY = Path(__file__).with_name("retraining-format-1")


@pytest.fixture
def driver(tmp_path, monkeypatch):
    driver = WorkspaceDriver(tmp_path / "workspace", monkeypatch)
    workspace = driver.workspace
    shutil.copytree(
        FIXTURE_DIRECTORY / "records",
        workspace.get_state_directory("retraining"),
        dirs_exist_ok=True,
    )
    shutil.copytree(FIXTURE_DIRECTORY / "queue", workspace.review_directory, dirs_exist_ok=True)
    return driver


def test_ingestion_state_keeps_its_files(driver):
    expected = json.loads((FIXTURE_DIRECTORY / "records/inbox.json").read_text())["taken"]
    driver.poll_inbox()
    assert len(expected) == 2
    assert IngestionState.load(driver.workspace).fingerprints == expected


def test_queue_entries_get_ids_and_keep_their_domain(driver):
    ReviewQueue(driver.workspace).publish(Manifest([]))
    rows = driver.read_review_sheet()
    assert [(row["path"], row["domain"], row["review_id"][:3]) for row in rows] == [
        ("a.jpg", "field", "r1-"),
        ("test/b.jpg", "field", "r2-"),
    ]


def test_downloaded_sheet_without_ids_is_accepted(driver, tmp_path):
    text = (FIXTURE_DIRECTORY / "queue/to-label-1.csv").read_text("utf-8-sig")
    sheet_path = tmp_path / "to-label-1 (2).csv"
    sheet_path.write_text(text.replace("a.jpg,", "a.jpg,rust").replace("b.jpg,", "b.jpg,scab"))
    driver.set_data_config("{classes: [rust, scab]}")
    driver.run("data", "add", "--labels", sheet_path)
    assert {
        (record.path, record.label, record.domain, record.supplied_splits)
        for record in driver.get_records()
    } == {
        ("a.jpg", "rust", "field", ()),
        ("test/b.jpg", "scab", "field", ("test",)),
    }


def test_format_2_ingestion_state_is_saved_as_it_was_read(driver):
    expected = {
        "format": 2,
        "taken": {"inbox/a.jpg": "fingerprint a"},
        "hashes": {"inbox/b.jpg": "hash b"},
        "queued": {"inbox/c.jpg": "hash c"},
        "refused": {"inbox/d.jpg": "empty file"},
        "held": [{"reason": "swapped", "marks": {"inbox/e.jpg": "e"}, "hashes": ["hash e"]}],
        "accepted": ["304e5d6e78bb"],
    }
    path = driver.workspace.get_state_directory("retraining") / "inbox.json"
    path.write_text(json.dumps(expected))
    IngestionState.load(driver.workspace).save(driver.workspace)
    assert json.loads(path.read_text()) == expected


def test_format_2_queue_entry_is_saved_as_it_was_read():
    expected = {
        "path": "scab/a.jpg",
        "number": 3,
        "origin": "/inbox",
        "source_path": "north/scab/a.jpg",
        "candidates": ["scab"],
        "is_reviewed": True,
        "domain": "field",
        "split": "test",
        "leaf_ids": ["7"],
        "version": "2",
        "guess": "rust",
        "confidence": 0.75,
        "margin": 0.5,
        "status": "unsure",
    }
    # The order of the keys is part of the hash that tells whether the page is up to date.
    assert list(ReviewEntry.from_dict(expected).to_dict().items()) == list(expected.items())
