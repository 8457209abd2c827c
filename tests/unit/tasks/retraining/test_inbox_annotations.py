"""Crops, columns and hold-out rules in the inbox and the review queue."""

from contextlib import ExitStack

import pytest

from plantlab.datasets import add_data
from plantmodels.common.errors import PlantlabError
from tasks.datasets.queued_images import list_held_out_hashes
from tasks.datasets.review.queue import ReviewQueue
from tasks.retraining.inbox_ingestion import enqueue_unlabeled_images
from tests.support.exports import format_voc
from tests.support.inbox_harness import InboxHarness

BOXES = [("rust", 0, 0, 20, 20), ("scab", 20, 20, 40, 40), ("blight", 0, 24, 16, 48)]


@pytest.fixture
def inbox(tmp_path, monkeypatch):
    with ExitStack() as exit_stack:
        yield InboxHarness(tmp_path, monkeypatch, exit_stack)


def test_held_crop_keeps_its_photo_and_its_held_out_farm(inbox):
    inbox.write_images("rust/a.jpg", "scab/b.jpg")
    inbox.ingest_images()
    inbox.write_images("farm=hill/c.jpg")
    inbox.write_text("farm=hill/c.xml", format_voc(BOXES, size=(48, 48)))
    assert len(inbox.ingest_images()) == 4
    [queued_hash] = enqueue_unlabeled_images(inbox.scan_inbox())
    assert inbox.get_new_labels() == {}

    manifest = add_data(inbox.workspace, hold_out="farm=hill")
    assert list_held_out_hashes(ReviewQueue(inbox.workspace), manifest) == {queued_hash}
    manifest = add_data(inbox.workspace, accepted_classes=["blight"])

    crops = [record for record in manifest.records if record.photo_sha256]
    assert sorted(record.label for record in crops) == ["blight", "rust", "scab"]
    assert {(record.group, record.split) for record in crops} == {(crops[0].group, "test")}

    inbox.write_text("farm=hill/c.xml", format_voc(BOXES[1:], size=(48, 48)))
    labels = inbox.ingest_images()
    assert sorted(label for path, label in labels.items() if "#" in path) == ["blight", "scab"]


def test_options_that_cannot_apply_are_refused(inbox):
    with pytest.raises(PlantlabError, match="omit --labels"):
        add_data(inbox.workspace, "photos", boxes="a.json", labels="a.csv")
    with pytest.raises(PlantlabError, match="NAME=VALUE"):
        add_data(inbox.workspace, hold_out="hill")
