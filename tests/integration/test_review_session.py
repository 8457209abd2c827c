"""Decisions on the review page reach the dataset once, whatever interrupts or overtakes them."""

import os
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from plantmodels.common.errors import PlantlabError
from plantmodels.data.splitting.hold_outs import create_hold_out
from plantmodels.data.store import DatasetStore
from tasks.datasets.review.queue import DISCARDED_REASON, ReviewQueue
from tasks.labeling import saving
from tasks.labeling.analysis import NO_CHAMPION_NOTE, BackgroundAnalysis, find_training_suspects
from tasks.labeling.classes import assign_number_keys
from tasks.labeling.decisions import ReviewDraft
from tasks.labeling.intake import enqueue_source
from tasks.labeling.items import describe_items
from tasks.labeling.session import StaleViewError
from tests.support.labeling import LabelingDriver
from tests.support.waiting import wait_until
from tests.support.workspace_driver import WorkspaceDriver, write_images


@pytest.fixture
def driver(tmp_path, monkeypatch):
    return LabelingDriver(tmp_path / "workspace", monkeypatch)


def count_versions(driver):
    return len(DatasetStore(driver.workspace.dataset_directory).read_history())


def dispute_label(driver, path, predicted_label):
    record = driver.session.snapshot.records[driver.find_hash(path)]
    suspect = SimpleNamespace(record=record, predicted_label=predicted_label, confidence=0.9)
    driver.session.analysis.suspects.append(suspect)


def test_save_makes_one_version_and_updates_the_queue_and_its_sheet(driver):
    driver.record_decision("a.jpg", "label", "rust")
    driver.record_decision("b.jpg", "label", "healthy")
    skip = driver.record_decision("c.jpg", "skip")
    driver.restart_session()

    result = driver.session.save_draft()

    assert result["summary"].startswith("Saved: 2 added.")
    assert driver.get_field_labels() == {"a.jpg": "rust", "b.jpg": "healthy"}
    assert count_versions(driver) == 2
    assert list(driver.session.load_state()["decisions"].values()) == [skip.to_dict()]
    assert [row["path"] for row in driver.read_review_sheet()] == ["c.jpg"]


def test_second_class_is_stored_and_outlasts_a_check_and_a_correction(driver):
    driver.session.add_class("scab")
    driver.record_decision("a.jpg", "label", "rust", "scab")
    driver.record_decision("b.jpg", "label", "rust", "scab")
    driver.session.save_draft()
    dispute_label(driver, "a.jpg", "scab")
    assert driver.list_paths("check") == []

    driver.session.add_class("mildew")
    driver.record_decision("a.jpg", "label", "rust", base_label="rust")
    driver.record_decision("b.jpg", "label", "mildew", base_label="rust")
    driver.session.save_draft()

    labels = {record.path: record.labels for record in driver.get_records()}
    assert (labels["a.jpg"], labels["b.jpg"]) == (("rust", "scab"), ("mildew", "scab"))


def test_held_images_keep_their_columns_and_second_label(driver, tmp_path):
    directory = write_images(tmp_path / "upload", "x.jpg", "y.jpg")
    rows = "path,label,farm\nx.jpg,rust;scab,Nakuru\ny.jpg,not sure,Meru\n"
    (directory / "labels.csv").write_text(rows)
    enqueue_source(driver.workspace, str(directory), driver.get_manifest())
    driver.restart_session()
    driver.session.add_class("scab")
    driver.record_decision("y.jpg", "label", "healthy")

    driver.session.save_draft()

    assert {
        (record.labels, record.get_column("farm"))
        for record in driver.get_records()
        if record.domain == "field"
    } == {(("rust", "scab"), "Nakuru"), (("healthy",), "Meru")}


def test_discarded_image_is_kept_stays_out_and_can_be_restored(driver):
    driver.record_decision("a.jpg", "discard")
    driver.session.save_draft()
    os.utime(driver.inbox_directory / "a.jpg", (0, 0))
    (driver.inbox_directory / "again.jpg").write_bytes(
        (driver.workspace.review_images_directory / "a.jpg").read_bytes()
    )
    inbox = driver.poll_inbox()

    assert driver.list_paths() == ["b.jpg", "c.jpg"]
    assert len(driver.list_paths("discarded")) == 1
    with pytest.raises(PlantlabError, match=DISCARDED_REASON):
        inbox.queue.exclude_discarded(inbox.batches[0].source).files["again.jpg"]()

    driver.record_decision("a.jpg", "restore")
    assert driver.session.save_draft()["summary"].startswith("Saved: 1 restored.")
    assert len(driver.list_paths()) == 3


def test_new_class_releases_its_held_images_except_the_decided_ones(driver):
    write_images(driver.inbox_directory, *(f"blight/{index}.jpg" for index in range(3)))
    driver.poll_inbox()
    driver.restart_session()
    driver.record_decision("blight/0.jpg", "label", "rust")
    driver.record_decision("blight/1.jpg", "discard")

    assert "(1)" in driver.session.inspect_class("blight")["warnings"][0]
    driver.session.add_class(" blight ")
    driver.session.save_draft()
    driver.poll_inbox()  # reads the three files again, now that their directory is a class

    assert driver.get_field_labels() == {"blight/0.jpg": "rust", "blight/2.jpg": "blight"}
    keys = {row["label"]: row["key"] for row in driver.session.load_state()["classes"]}
    assert keys == {"healthy": "1", "rust": "2", "blight": "3"}


def test_class_names_are_checked(driver):
    assert driver.session.add_class("RUST") == {"label": "rust", "is_new": False, "warnings": []}
    assert "healthy" in driver.session.inspect_class("healty")["warnings"][0]
    assert "skip" in driver.session.inspect_class("not sure")["warnings"][0]
    for name in (" ", "__", "a\x00", "a" * 101):
        with pytest.raises(PlantlabError, match="not a class name"):
            driver.session.add_class(name)
    with pytest.raises(PlantlabError, match="several classes"):
        driver.session.add_class("rust;scab")
    with pytest.raises(PlantlabError, match="is not a class"):
        driver.record_decision("a.jpg", "label", "scab")
    driver.session.add_class("scab")
    driver.record_decision("a.jpg", "label", "scab")
    with pytest.raises(PlantlabError, match="unsaved photos"):
        driver.session.remove_class("scab")


def test_number_keys_have_one_width_and_match_numeric_names():
    assert assign_number_keys(["0", "1", "2", "other"]) == ["0", "1", "2", "3"]
    assert assign_number_keys(list("abcdefghij"))[::9] == ["01", "10"]


@pytest.mark.parametrize(
    "step", ["_ingest_labeled_entries", "Ingester.release_held_images", "_clear_decisions"]
)
def test_interrupted_save_is_completed_once(driver, step):
    driver.record_decision("a.jpg", "label", "rust")
    driver.record_decision("b.jpg", "discard")
    driver.record_decision("rust/0.jpg", "label", "healthy", base_label="rust")
    driver.set_data_config("{classes: [rust]}")
    with (
        patch(f"tasks.labeling.saving.{step}", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        driver.session.save_draft()
    driver.restart_session()

    assert len(driver.session.load_state()["decisions"]) == 3
    assert driver.session.save_draft()["problems"] == []
    expected = {"a.jpg": "rust", "healthy/0.jpg": "healthy", "rust/0.jpg": "healthy"}
    assert driver.get_labels() == expected
    assert count_versions(driver) == 3
    assert driver.list_paths() == ["c.jpg"]
    assert driver.session.load_state()["decisions"] == {}


def test_decision_made_during_a_save_is_kept(driver):
    driver.record_decision("a.jpg", "label", "rust")
    with patch.object(
        saving.Ingester,
        "release_held_images",
        side_effect=lambda: driver.record_decision("b.jpg", "label", "rust"),
    ):
        driver.session.save_draft()
    assert list(driver.session.load_state()["decisions"]) == [driver.find_hash("b.jpg")]


def test_second_tab_cannot_overwrite_a_decision_that_it_has_not_seen(driver):
    first = driver.record_decision("a.jpg", "label", "rust")
    driver.record_decision("a.jpg", "label", "rust")  # a repeated request
    with pytest.raises(StaleViewError):
        driver.record_decision("a.jpg", "discard")
    driver.record_decision("a.jpg", "label", "healthy", expected=first)
    driver.session.save_draft()
    with pytest.raises(StaleViewError):
        driver.record_decision("a.jpg", "label", "rust")
    assert driver.get_field_labels() == {"a.jpg": "healthy"}


def test_label_that_a_poll_sets_first_is_shown_as_a_conflict(driver):
    driver.record_decision("a.jpg", "label", "rust")
    driver.record_decision("b.jpg", "label", "healthy")
    (driver.inbox_directory / "labels.csv").write_text("path,label\na.jpg,healthy\nb.jpg,healthy\n")
    driver.poll_inbox()

    (problem,) = driver.session.save_draft()["problems"]

    assert problem.startswith("a.jpg: its label was changed elsewhere")
    (item,) = driver.session.load_state()["items"]["check"]
    assert (item["label"], item["conflict"]["labels"]) == ("healthy", ["rust"])
    driver.record_decision("a.jpg", "label", "rust", base_label="healthy")
    driver.session.save_draft()
    driver.poll_inbox()
    assert driver.get_field_labels() == {"a.jpg": "rust", "b.jpg": "healthy"}


def test_damaged_copy_keeps_its_decision_and_blocks_no_other(driver):
    driver.record_decision("a.jpg", "label", "rust")
    driver.record_decision("b.jpg", "label", "rust")
    (driver.workspace.review_images_directory / "a.jpg").write_text("no image")
    assert driver.session.save_draft()["problems"] == ["a.jpg: not an image"]
    assert driver.get_field_labels() == {"b.jpg": "rust"}
    assert list(driver.session.load_state()["decisions"]) == [driver.find_hash("a.jpg")]


def test_checked_label_is_not_disputed_again(driver):
    dispute_label(driver, "healthy/0.jpg", "rust")
    dispute_label(driver, "rust/0.jpg", "healthy")
    assert driver.list_paths("check") == ["healthy/0.jpg", "rust/0.jpg"]
    driver.record_decision("healthy/0.jpg", "label", "healthy", base_label="healthy")
    driver.record_decision("rust/0.jpg", "discard", base_label="rust")
    assert driver.session.save_draft()["summary"].startswith("Saved: 1 removed.")
    assert driver.list_paths("check") == []


def test_healthy_photo_has_no_other_class(driver):
    with pytest.raises(PlantlabError, match="one class"):
        driver.record_decision("a.jpg", "label", "rust", "healthy")


def test_photo_that_a_rule_holds_out_gets_no_suggestion(driver):
    snapshot = driver.session.snapshot
    for sha256, entry in snapshot.queue.entries.items():
        columns = {"farm": "Hill"} if entry.path == "a.jpg" else {}
        snapshot.queue.entries[sha256] = replace(entry, predicted_label="rust", columns=columns)
    manifest = replace(snapshot.manifest, hold_outs=(create_hold_out("farm", "hill"),))

    items = describe_items(replace(snapshot, manifest=manifest), ReviewDraft(), [])

    assert {item["path"] for item in items["queue"] if "suggestion" in item} == {"b.jpg", "c.jpg"}


def test_held_out_images_take_no_part_in_the_label_check(driver):
    manifest = driver.get_manifest()
    records = [
        replace(record, group=f"{split}{index}", split=split)
        for record in manifest.records
        for split in ("train", "val", "gate", "test")
        for index in range(10)
    ]
    with patch("plantmodels.audit.probes.find_suspect_labels") as find_suspect_labels:
        find_training_suspects(driver.workspace, replace(manifest, records=records))
    assert {record.split for record in find_suspect_labels.call_args.args[0]} == {"train"}


def test_analysis_says_why_it_has_no_result(driver):
    analysis = BackgroundAnalysis(driver.workspace)
    analysis.request_update()
    wait_until(lambda: not analysis.is_running, interval_seconds=0.01)
    assert analysis.notes["queue"] == NO_CHAMPION_NOTE
    assert analysis.notes["check"].startswith("The labels were not checked.")


def test_command_queues_a_directory_in_an_empty_workspace(tmp_path, monkeypatch):
    driver = WorkspaceDriver(tmp_path / "workspace", monkeypatch)
    directory = write_images(tmp_path / "photos", "a.jpg", "DCIM/b.jpg")
    (tmp_path / "empty").mkdir()
    refusals = {
        (): "plantlab review FOLDER",
        (tmp_path / "empty",): "no readable photo",
        (driver.root,): "overlaps the review queue",
        ("--domain", "lab"): "SOURCE",
    }
    for arguments, message in refusals.items():
        with pytest.raises(PlantlabError, match=message):
            driver.run("review", *arguments)

    with patch("tasks.labeling.app.serve_review") as serve_review:
        driver.run("review", directory, "--domain", "farm")

    entries = ReviewQueue(driver.workspace).entries.values()
    assert {(row.path, row.domain) for row in entries} == {
        ("a.jpg", "farm"),
        ("DCIM/b.jpg", "farm"),
    }
    assert len(serve_review.call_args.args[0].load_state()["items"]["queue"]) == 2
