"""What a poll finds in an inbox and ingests, without a champion or any training."""

import os
import shutil
import time
from collections import Counter
from contextlib import ExitStack
from unittest.mock import Mock

import pytest

from plantmodels.data import edits
from plantmodels.data.labels.leaf_ids import strip_scope
from tasks.retraining import scanner
from tests.support.inbox_harness import InboxHarness


@pytest.fixture
def inbox(tmp_path, monkeypatch):
    with ExitStack() as exit_stack:
        yield InboxHarness(tmp_path, monkeypatch, exit_stack)


class TestMixedLayouts:
    RUST_PATHS = ("rust/a.jpg", "2027-01-02/Rust/b.jpg", "anna/rust/c.jpg", "rust/day 2/g.jpg")
    UNLABELED_PATHS = (
        "i.jpg",
        "DCIM/100CANON/j.jpg",
        "3 Jan 2027/k.jpg",
        "batch_2/l.jpg",
        "Unlabeled/m.jpg",
        "north/f.jpg",
    )

    @pytest.fixture(autouse=True)
    def write_layouts(self, inbox):
        inbox.write_images(*self.RUST_PATHS, *self.UNLABELED_PATHS)
        inbox.write_images("anna/mildew/d.jpg", "north/e.jpg", "south/images/e.jpg")
        inbox.write_images("rust/h.jpg.part")
        inbox.write_text("north/labels.csv", "Photo;Disease;Leaf ID\nE.JPG;mildew;7\n")
        inbox.write_text("south/sheet.csv", "file,label,domain\ne.jpg,rust,greenhouse\n")
        inbox.write_text("ids.csv", "path,leaf\nrust/a.jpg,3\n")
        inbox.write_text("README.txt", "Photos from the north field.")

    def test_labels_come_from_directories_and_annotation_files(self, inbox):
        assert inbox.get_new_labels() == {
            **dict.fromkeys([*self.RUST_PATHS, "south/images/e.jpg"], "rust"),
            **dict.fromkeys(["anna/mildew/d.jpg", "north/e.jpg"], "mildew"),
        }
        assert inbox.get_unlabeled_paths() == set(self.UNLABELED_PATHS)
        assert inbox.get_rejection_reasons() == []

    def test_leaf_ids_and_domains_reach_the_dataset(self, inbox):
        inbox.ingest_images()

        records = {record.path: record for record in inbox.store.load_manifest().records}
        assert strip_scope(*records["rust/a.jpg"].leaf_ids) == "3"
        assert strip_scope(*records["north/e.jpg"].leaf_ids) == "7"
        assert records["rust/a.jpg"].domain == "field"
        assert records["south/images/e.jpg"].domain == "greenhouse"


@pytest.mark.parametrize(
    ("content", "expected_reason"),
    [
        ("file,label,class\na.jpg,x,y\n", "not clear which column"),
        ("filename,photographer\na.jpg,Anna\n", "no column headed label"),
        ("path,label,confidence,status,error\na.jpg,rust,0.9,ok,\n", "a model's predictions"),
        ("file,label\n0001,rust\n", "names no photo"),
    ],
)
def test_unusable_annotation_file_labels_nothing_and_blocks_nothing(
    inbox, content, expected_reason
):
    inbox.write_images("north/a.jpg", "rust/b.jpg")
    inbox.write_text("north/labels.csv", content)
    inbox.write_text("upload.json", '{"device": "x"}')

    assert inbox.get_new_labels() == {"rust/b.jpg": "rust"}
    assert inbox.get_unlabeled_paths() == {"north/a.jpg"}
    assert expected_reason in " ".join(inbox.get_rejection_reasons())


def test_only_a_single_declared_class_in_the_path_is_a_label(inbox):
    inbox.write_images("anna/rust/a.jpg", "anna/mildew/b.jpg")
    first_labels = inbox.ingest_images()
    unlabeled_paths = {
        "anna/c.jpg",
        "unlabelled/ben/e.jpg",
        "WhatsApp Images/f.jpg",
        "anna/canker/g.jpg",
        "tomato/healthy/j.jpg",
        "potato/wilt/l.jpg",
        "rust/mildew/m.jpg",
    }
    inbox.write_images(*unlabeled_paths, "scab/leaf1/h.jpg")

    assert inbox.ingest_images() == first_labels | {"scab/leaf1/h.jpg": "scab"}
    assert inbox.get_unlabeled_paths() == unlabeled_paths


def test_conflict_between_directory_and_annotation_file_rejects_the_image(inbox):
    inbox.write_images("rust/a.jpg")
    inbox.write_text("old.csv", "file,label\na.jpg,mildew\n")

    assert inbox.get_new_labels() == {}
    assert inbox.get_unlabeled_paths() == set()
    (reason,) = inbox.get_rejection_reasons()
    assert "rust" in reason
    assert "mildew" in reason


def test_reused_file_names_do_not_relabel_earlier_images(inbox):
    names = [f"IMG_{number}.jpg" for number in range(8)]
    for label in ("rust", "mildew"):
        inbox.write_images(*names)
        inbox.write_text(
            "labels.csv", "file,label\n" + "".join(f"{name},{label}\n" for name in names)
        )
        inbox.ingest_images()
    inbox.write_images("scab/a.jpg")
    inbox.ingest_images()

    label_counts = Counter(record.label for record in inbox.store.load_manifest().records)
    assert label_counts == {"rust": 8, "mildew": 8, "scab": 1}


def test_archive_takes_labels_from_the_annotation_file_beside_it(inbox):
    inbox.write_images("x/a.jpg", "x/b.jpg")
    shutil.make_archive(inbox.directory / "re\u0301colte", "zip", inbox.directory / "x")
    shutil.rmtree(inbox.directory / "x")
    inbox.write_text("labels.csv", "file,label\na.jpg,rust\nb.jpg,mildew\n")
    inbox.write_text("rust/empty.jpg", "")  # a batch with no usable file blocks no other

    assert inbox.ingest_images() == {"a.jpg": "rust", "b.jpg": "mildew"}
    assert inbox.get_new_labels() == {}
    assert inbox.get_rejection_reasons() == ["empty file"]


def test_batch_with_an_oversized_leaf_id_is_held(inbox):
    labels = {f"plot/{index}.jpg": ("rust", "mildew")[index % 2] for index in range(24)}
    inbox.write_images(*labels)
    rows = "".join(f"{path},{label},7\n" for path, label in labels.items())
    inbox.write_text("plot/labels.csv", f"file,label,plot_id\n{rows}")

    assert inbox.ingest_images() == {}
    (batch,) = inbox.scan_inbox().state.held_batches
    assert "'7'" in batch.reason
    assert len(batch.fingerprints) == len(labels)


def test_file_is_read_again_only_if_it_or_its_label_changes(inbox):
    inbox.write_images("rust/a.jpg", "b.jpg", "mildew/truncated.jpg")
    truncated_path = inbox.directory / "mildew/truncated.jpg"
    complete_data = truncated_path.read_bytes()
    truncated_path.write_bytes(complete_data[:900])
    inbox.write_text("labels.csv", "file,label\nb.jpg,rust\n")
    assert len(inbox.ingest_images()) == 2
    assert inbox.get_new_labels() == {}

    truncated_path.write_bytes(complete_data)
    inbox.write_text("labels.csv", "file,label\nb.jpg,mildew\n")
    shutil.copy(inbox.directory / "rust/a.jpg", inbox.directory / "mildew/copy.jpg")
    labels = inbox.ingest_images()

    assert sorted(inbox.read_paths) == ["b.jpg", "mildew/copy.jpg", "mildew/truncated.jpg"]
    assert labels == {"rust/a.jpg": "rust", "b.jpg": "mildew", "mildew/truncated.jpg": "mildew"}
    assert "mildew and rust" in " ".join(inbox.get_rejection_reasons())


def test_batch_that_a_checkout_removed_is_not_ingested_again(inbox):
    inbox.write_images("rust/a.jpg")
    inbox.ingest_images()
    first_manifest = inbox.store.load_manifest()
    inbox.write_images("rust/b.jpg")
    inbox.ingest_images()
    restored = edits.restore_version(inbox.store.load_manifest(), first_manifest)
    inbox.store.commit_manifest(restored, "checkout")

    inbox.write_images("rust/c.jpg")

    assert sorted(inbox.ingest_images()) == ["rust/a.jpg", "rust/c.jpg"]


class TestHeldBatch:
    @pytest.fixture(autouse=True)
    def hold_batch(self, inbox):
        inbox.write_images("rust/a.jpg", "rust/b.jpg")
        scan = inbox.scan_inbox()
        scan.hold_images(scan.list_labeled_images(), "swapped")

    def test_later_images_are_not_blocked(self, inbox):
        inbox.write_images("rust/c.jpg")
        assert list(inbox.get_new_labels()) == ["rust/c.jpg"]

    def test_change_to_one_file_releases_the_batch(self, inbox):
        (inbox.directory / "rust/a.jpg").unlink()
        assert list(inbox.get_new_labels()) == ["rust/b.jpg"]


def test_fresh_copy_waits_whatever_its_modification_time(inbox):
    inbox.overrides = ["retrain.settle=60"]
    inbox.write_images("rust/a.jpg")
    os.utime(inbox.directory / "rust/a.jpg", (0, 0))

    assert inbox.get_new_labels() == {}
    assert inbox.scan_inbox().unsettled_count == 1


@pytest.mark.parametrize(
    ("path", "content", "expected_paths"),
    [("sync.txt", "copied rust/a.jpg", ["rust/a.jpg"]), ("labels.csv", "file,label\na.j", [])],
)
def test_images_wait_only_for_an_unsettled_annotation_file(
    inbox, monkeypatch, path, content, expected_paths
):
    inbox.overrides = ["retrain.settle=60"]
    inbox.write_images("rust/a.jpg")
    scan_time = time.time() + 60
    monkeypatch.setattr(scanner, "time", Mock(time=lambda: scan_time))
    time.sleep(0.05)  # file times are coarser than the clock

    inbox.write_text(path, content)

    assert list(inbox.get_new_labels()) == expected_paths
